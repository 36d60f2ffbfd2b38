"""One index serves a whole call, and any queries within its workload in any order."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.algorithms.dbscan import find_cores, label_clusters, link_cores
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.planning.execution import activate_device, run_with_index
from gpudbscan.planning.validated_input import validate_options
from tests import reference
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters


@pytest.fixture
def indexed_row_counts(monkeypatch):
    """The row count of each index that is built."""
    row_counts, initialize = [], NeighborIndex.__init__

    def record(index, device, metric, points):
        row_counts.append(points.X.shape[0])
        initialize(index, device, metric, points)

    monkeypatch.setattr(NeighborIndex, "__init__", record)
    return row_counts


@pytest.mark.parametrize(("eps", "border"), [(0.4, "nearest"), ("auto", "first"), ("auto", "nearest")])
@pytest.mark.parametrize("backend_name", ["numpy", "cpu-tree", "cpu-dense"])
def test_a_fit_builds_one_index(backend_name, eps, border, request, indexed_row_counts):
    X = make_gaussian_clusters(0, 500, 2)
    result = gpudbscan.fit(X, eps, border=border, **select_backend(request, backend_name))
    assert indexed_row_counts == [500]
    squares = reference.compute_squared_distances(X)
    adjacency = squares <= result.eps * result.eps
    labels, core_mask = reference.run_dbscan(adjacency, 5)
    labels = reference.compute_border_labels(adjacency, labels, core_mask, squares if border == "nearest" else None)
    reference.assert_same_clustering(result, (labels, core_mask))


def test_a_suggestion_from_a_sample_indexes_the_whole_input_once(request, indexed_row_counts):
    X, options = make_gaussian_clusters(0, 30_000, 2), select_backend(request, "cpu-tree")
    result = gpudbscan.fit(X, "auto", **options)
    assert indexed_row_counts == [30_000, 20_000]
    np.testing.assert_array_equal(result.labels, gpudbscan.fit(X, result.eps, **options).labels)


def test_a_suggestion_beyond_the_diameter_keeps_groups_apart(native_backend):
    X, groups = [[0, 0], [0, 0], [1e-3, 0], [1e-3, 0]], [0, 0, 1, 1]
    result = gpudbscan.fit(X, "auto", 2, groups=groups, **native_backend)
    assert (result.eps, result.labels.tolist()) == (1.0, [0, 0, 1, 1])


def test_a_kept_index_answers_interleaved_queries(native_backend):
    X = make_gaussian_clusters(3, 600, 2)
    data, squares = validate_options(X, **native_backend), reference.compute_squared_distances(X)
    index, _ = run_with_index(data, Workload(name="test", reduced_eps=None, k=4), lambda index: index)
    eps_values = 0.3, 0.6
    with activate_device(index.device, data.settings):
        core_states = [find_cores(index, data.make_predicate(eps), CoreThreshold(5)) for eps in eps_values]
        np.testing.assert_array_equal(to_host(index.find_kth_nearest(4, stride=1)), np.sort(squares)[:, 3])
    with activate_device(index.device, data.settings):
        components = [link_cores(index, core_state) for core_state in core_states]
        counts = to_host(index.count_neighbors(data.make_predicate(0.5)))
        np.testing.assert_array_equal(counts, (squares <= 0.25).sum(axis=1))
        for eps, component_state in reversed(list(zip(eps_values, components, strict=True))):
            labels = to_host(label_clusters(index, component_state, attach_borders=True).labels)
            np.testing.assert_array_equal(labels, reference.run_dbscan(squares <= eps * eps, 5)[0])

"""The hierarchy's inputs, limits, outputs and plot."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gpudbscan
from tests.algorithms.hierarchy.test_hierarchy import make_blobs, make_case
from tests.state import FREE_STARTUP, replace_process_state


def test_dask_input_is_refused_with_advice():
    array = pytest.importorskip("dask.array").from_array(make_blobs())
    for call in gpudbscan.build_hierarchy, gpudbscan.HDBSCAN().fit:
        with pytest.raises(TypeError, match=r"gpudbscan\.fit"):
            call(array)


def test_input_beyond_max_memory_is_refused_with_advice():
    with pytest.raises(MemoryError, match=r"gpudbscan\.fit"):
        gpudbscan.build_hierarchy(make_blobs(50_000), max_memory="1MB", device="cpu")


def test_asymmetric_distances_are_refused():
    distances = np.array([[0, 1, 2], [1, 0, 3], [2, 4, 0.0]])
    with pytest.raises(ValueError, match="symmetric"):
        gpudbscan.build_hierarchy(distances, 2, metric="precomputed")


def test_a_distance_may_be_an_array_of_no_dimensions():
    """An element of `edge_weights` is one in CuPy and PyTorch."""
    hierarchy = gpudbscan.build_hierarchy([[0], [1], [3], [4], [20], [21]], 1)
    assert hierarchy.extract_dbscan(np.array(2.0)).labels.tolist() == [0, 0, 0, 0, 1, 1]
    assert hierarchy.extract_hdbscan(2, "leaf", epsilon=np.array(3.0)).labels.tolist() == [0, 0, 0, 0, 1, 1]
    with pytest.raises(TypeError, match="eps must be a number"):
        hierarchy.extract_dbscan(np.array([2.0]))


def test_one_row_is_noise():
    hierarchy = gpudbscan.build_hierarchy([[1.0, 2.0]], 1)
    assert hierarchy.edges.shape == (0, 2)
    assert hierarchy.extract_hdbscan().labels.tolist() == [-1]
    assert hierarchy.extract_dbscan(1).labels.tolist() == [0]


def test_results_predict_and_summarize():
    X = make_blobs()
    hierarchy = gpudbscan.build_hierarchy(X)
    np.testing.assert_array_equal(hierarchy.extract_dbscan(1).predict(X + 0.3), gpudbscan.fit(X, 1).predict(X + 0.3))
    result = hierarchy.extract_hdbscan(10)
    expected = [X[result.labels == label].mean(axis=0) for label in range(result.n_clusters)]
    np.testing.assert_allclose(result.summarize(X).centroids, expected)
    X[0] += 1
    with pytest.raises(ValueError, match="modified"):
        result.predict(X)


def test_cupy_input_gives_cupy_results(emulated_device):
    import cupy

    X = make_blobs()
    hierarchy = gpudbscan.build_hierarchy(cupy.asarray(X), algorithm="brute", device="cuda")
    result, expected = hierarchy.extract_hdbscan(), gpudbscan.build_hierarchy(X).extract_hdbscan()
    for array in hierarchy.edges, hierarchy.core_distances, result.sizes, hierarchy.extract_dbscan(1).labels:
        assert isinstance(array, cupy.ndarray)
    np.testing.assert_array_equal(result.predict(cupy.asarray(X)).get(), expected.predict(X))
    model = gpudbscan.HDBSCAN(algorithm="brute", device="cuda").fit(cupy.asarray(X))
    np.testing.assert_array_equal(model.probabilities_.get(), expected.probabilities)


def test_a_small_call_does_not_load_the_compiler():
    script = (
        "import sys, numpy, gpudbscan; X = numpy.random.default_rng(0).random((2000, 2));"
        "hierarchy = gpudbscan.build_hierarchy(X); hierarchy.extract_dbscan(0.02);"
        "hierarchy.extract_hdbscan().predict(X[:9]); print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).strip() == b"False"


def test_cosine_in_many_columns_stays_within_max_memory(monkeypatch):
    replace_process_state(monkeypatch, startup_costs=FREE_STARTUP)
    X = make_blobs(4000, 768).astype(np.float32)
    options = {"metric": "cosine", "device": "cpu", "algorithm": "brute", "max_memory": "32MB"}
    gpudbscan.build_hierarchy(X, **options)  # loads the kernels
    tracemalloc.start()
    gpudbscan.build_hierarchy(X, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 32e6  # a quarter of the matrix of distances


@pytest.mark.parametrize("name", ["blobs", "duplicates", "equal", "few", "groups", "tiny-groups"])
def test_the_condensed_tree_has_a_finite_outline_for_each_cluster(name):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X, min_samples, groups = make_case(name)
    result = gpudbscan.build_hierarchy(X, min_samples, groups=groups).extract_hdbscan()
    ax = gpudbscan.plot_condensed_tree(result, ax=figure.subplots())
    outlines = [path.vertices for path in ax.collections[0].get_paths()]
    assert [np.ptp(outline[:, 0]) for outline in outlines] == result.condensed_tree.sizes.tolist()
    assert all(np.isfinite(outline).all() and (outline[:, 1] > 0).all() for outline in outlines)
    figure.draw_without_rendering()

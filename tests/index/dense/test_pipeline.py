"""The dense pipeline: its batches, windows and error bounds, against the pair-by-pair reference."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import gpudbscan
from gpudbscan.devices.cpu import CPU
from gpudbscan.index.base import NeighborPredicate
from gpudbscan.index.dense import dense_index
from gpudbscan.index.dense.dense_index import DenseIndex
from gpudbscan.index.dense.edge_generator import EdgeQuery
from gpudbscan.index.dense.kernel_edges import KernelEdges, KernelUnionFind
from gpudbscan.index.dense.product_generator import ProductGenerator
from gpudbscan.index.dense.row_sums import compute_row_sums
from gpudbscan.index.projection import Projector, find_pca_basis
from gpudbscan.inputs.arrays import to_host
from gpudbscan.kernels.dense.adjacency import EdgeList
from gpudbscan.metrics.metric import Metric, Points
from tests import reference
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters


def build_index(device, X, eps):
    metric, points = Metric("norm"), Points(device.copy_to_device(X))
    generator = ProductGenerator(device, metric, points, find_pca_basis(device, points, eps), eps * eps)
    return DenseIndex(device, metric, points, generator)


def count_neighbors(index, eps):
    return to_host(index.count_neighbors(NeighborPredicate(reduced_eps=eps * eps)))


def make_near_threshold_rows():
    """Return many pairs at almost exactly distance 1, and a few far rows that clipping makes nearly equal."""
    rng = np.random.default_rng(0)
    shell = rng.normal(size=(700, 40))
    shell *= (1 + rng.normal(0, 1e-5, (700, 1))) / np.linalg.norm(shell, axis=1, keepdims=True)
    return np.concatenate([np.zeros((500, 40)), shell, np.arange(3, 11)[:, None] * np.ones(40)])


def test_accepted_pairs_are_neighbors(device):
    X = make_near_threshold_rows()
    index = build_index(device, X, 1.0)
    assert index.generator.plan.accepts
    np.testing.assert_array_equal(count_neighbors(index, 1.0), reference.compute_adjacency(X, 1).sum(axis=1))


@pytest.mark.parametrize("magnitude", [1e-100, 1.0, 1e13, 1e140])
def test_rare_rows_among_duplicates_are_clipped_at_any_magnitude(device, magnitude):
    """The sample has no spread, so the scale is as large as it can be and the other rows' squares overflow."""
    X = np.zeros((600, 20))
    X[:4] = magnitude * np.random.default_rng(0).normal(size=(4, 20))
    X[3] *= 1e160
    with np.errstate(over="ignore"):
        expected = reference.compute_adjacency(X, magnitude).sum(axis=1)
    np.testing.assert_array_equal(count_neighbors(build_index(device, X, magnitude), magnitude), expected)


def test_filter_misses_and_invents_edges_without_its_rounding_margin(monkeypatch):
    monkeypatch.setattr(ProductGenerator, "get_rounding_error_bound", lambda self: 0.0)
    X = make_near_threshold_rows()
    errors = count_neighbors(build_index(CPU, X, 1.0), 1.0) - reference.compute_adjacency(X, 1).sum(axis=1)
    assert errors.min() < 0 < errors.max()


@pytest.mark.parametrize("max_batch_pairs", [1, 3, 64])
@pytest.mark.parametrize("upper_only", [True, False])
def test_scan_yields_each_edge_once_when_batches_overflow(device, max_batch_pairs, upper_only):
    """Sparse blocks come between dense ones, so speculative batches both succeed and overflow."""
    rng = np.random.default_rng(0)
    X = np.arange(1400.0)[:, None] * [0.4, 0, 0] + rng.normal(0, 0.1, (1400, 3))
    X[600:750], X[1100:1230] = X[600], X[1100]
    index, limits = build_index(device, X, 1.0), rng.choice([-1.0, 0.5, 1.0], 1400)
    generator, order = index.generator, to_host(index.layout.order)
    generator.max_batch_edges, generator.max_batch_pairs = 3000, max_batch_pairs
    query = EdgeQuery(limits=device.copy_to_device(limits), upper_only=upper_only)
    counts = np.zeros((1400, 1400), int)
    for edges in generator.scan(index.layout, index.layout, lambda: query):
        edge_count = int(edges.edge_list.count[0])
        queries, targets = to_host(edges.edge_list.queries)[:edge_count], to_host(edges.edge_list.targets)[:edge_count]
        assert (np.diff(queries) >= 0).all()
        np.add.at(counts, (queries, targets), 1)
    expected = reference.compute_squared_distances(X[order]) <= limits[:, None]
    np.testing.assert_array_equal(counts, np.triu(expected, 1) if upper_only else expected)


def test_queries_are_exact_when_rows_span_windows(device):
    X = make_gaussian_clusters(0, 700, 12)
    index, distances = build_index(device, X, 5.5), reference.compute_squared_distances(X)
    index.generator.max_batch_edges = 5000
    adjacency, predicate = distances <= 5.5 * 5.5, NeighborPredicate(reduced_eps=5.5 * 5.5)
    assert adjacency.sum() > 40_000
    np.testing.assert_array_equal(count_neighbors(index, 5.5), adjacency.sum(axis=1))
    pairs = np.sort(to_host(index.list_neighbors(predicate, device.copy_to_device(np.array([adjacency.sum()])))))
    np.testing.assert_array_equal([pairs >> 32, pairs & 0xFFFFFFFF], np.nonzero(adjacency))
    np.testing.assert_array_equal(to_host(index.find_kth_nearest(9, 1)), np.sort(distances, axis=1)[:, 8])


@pytest.mark.parametrize("seed", range(6))
def test_fit_scans_again_when_no_edges_are_retained(dense_backend, seed, monkeypatch):
    monkeypatch.setattr(dense_index, "MAX_RETAINED_EDGES_PER_POINT", 0)
    X, eps = make_gaussian_clusters(seed, 600, [2, 20][seed % 2]), [0.45, 4.7][seed % 2]
    result = gpudbscan.fit(X, eps, 12, **dense_backend)
    reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps), 12))
    assert result.border_mask.any()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("core_fraction", [0.1, 0.8])
def test_borders_are_scanned_from_either_side(dense_backend, core_fraction, is_weighted, monkeypatch):
    monkeypatch.setattr(dense_index, "MAX_RETAINED_EDGES_PER_POINT", 0)
    X = make_gaussian_clusters(0, 600, 3)
    weights = np.random.default_rng(0).integers(3, size=len(X)) if is_weighted else None
    eps = float(np.quantile(np.sort(cdist(X, X), axis=1)[:, 11], core_fraction))
    result = gpudbscan.fit(X, eps, 12, sample_weight=weights, **dense_backend)
    reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps), 12, weights))
    assert result.border_mask.any()


def test_union_find_is_correct_under_root_contention(device):
    """A star, so that each edge is needed. The leaves have descending numbers, so the root keeps changing."""
    xp, leaf_count = device.xp, 2048
    order = xp.arange(leaf_count + 1, dtype=np.int32)
    union_find = KernelUnionFind(device, order, xp.ones(leaf_count + 1, np.int64), max_retained_edges=0)
    edge_list = EdgeList(
        capacity=leaf_count,
        count=xp.full(1, leaf_count, np.int64),
        queries=xp.full(leaf_count, leaf_count, np.int32),
        targets=order[:-1][::-1].copy(),
    )
    union_find.join_selected(KernelEdges(device, edge_list), min_weight=1)
    assert not union_find.get_component_ids(min_weight=1, unselected_id=-1).any()


@pytest.mark.parametrize("squared", [False, True])
def test_row_sums_add_in_column_order(device, squared):
    X = np.random.default_rng(0).standard_t(1, (70, 200))
    expected = np.zeros(70)
    for column in X.T:
        expected += column * column if squared else column
    np.testing.assert_array_equal(to_host(compute_row_sums(device, device.copy_to_device(X), squared)), expected)


def test_projection_keeps_its_error_bound_across_chunks(device):
    X = np.random.default_rng(0).normal(size=(300, 90)) + 1000
    points = Points(device.copy_to_device(X))
    basis = find_pca_basis(device, points, 1.0)
    projector = Projector(
        device, basis, axis_count=20, scale=3.0, clip_radius=29.0, dtype=device.matmul_dtype, chunk_bytes=50_000
    )
    chunks = [to_host(chunk.coordinates).copy() for chunk in projector.iterate_chunks(points, 20)]
    centered = (X - basis.center).astype(np.longdouble) * 3
    lengths = np.sqrt((centered * centered).sum(axis=1, keepdims=True))
    assert len(chunks) > 1 and lengths.min() < 29 < lengths.max()
    errors = np.concatenate(chunks) - (centered * np.minimum(1, 29 / lengths)) @ basis.axes[:, :20]
    assert np.sqrt((errors * errors).sum(axis=1)).max() <= 29 * projector.relative_error_bound


@pytest.mark.parametrize("outlier_fraction", [0.01, 0.05, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("scales", [[1e4], [1e3, 1e6, 1e12]], ids=str)
def test_outliers_do_not_coarsen_the_filter(outlier_fraction, scales):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 128))
    outlier_count = int(outlier_fraction * len(X))
    X[:outlier_count] *= rng.choice(scales, (outlier_count, 1))
    reach_rule = build_index(CPU, X, 10.0).generator.reach_rule
    assert reach_rule.margin < 0.05 * 10.0 * reach_rule.scale


def test_emulated_queries_copy_nothing_to_the_host_inside_a_round(emulated_device):
    """The first eight batches of a scan share one wait for the device."""
    from gpudbscan.devices.gpus import open_gpu
    from tests.emulation.cupy_array import host_syncs

    X, predicate = np.random.default_rng(0).normal(size=(1200, 12)), NeighborPredicate(reduced_eps=4.0)
    with open_gpu(0).activate() as device:
        index = build_index(device, X, 2.0)
        targets = index.prepare_targets(device.copy_to_device(np.arange(1200) % 3 - 1))
        index.generator.max_batch_pairs = 4
        queries = [
            lambda: index.count_neighbors(predicate),
            lambda: index.find_kth_nearest(3, 1),
            lambda: index.assign(predicate, targets, None, nearest_only=True),
            lambda: index.assign(predicate, targets, None, nearest_only=False),
        ]
        for run_query in queries:
            host_syncs.clear(), emulated_device.launches.clear()
            run_query()
            batch_count = sum(launch.name == "select_block_pairs" for launch in emulated_device.launches)
            assert set(host_syncs) == {"get"} and host_syncs.total() <= 1 + max(0, batch_count - 8) < batch_count


@pytest.mark.parametrize("magnitude", [1e-42, 1e-21, 1.0, 1e19, 1e37])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_float32_rows_near_eps_are_decided_as_float64_rows(request, metric, magnitude):
    """Rounding to float32 scatters the distances from row 0 around eps, by about the error of a float32 sum."""
    rng, options = np.random.default_rng(0), select_backend(request, "cpu-dense") | {"metric": metric}
    center, offsets = rng.normal(size=200), rng.normal(size=(600, 200))
    offsets -= np.outer(offsets @ center, center) / (center @ center)
    offsets /= np.linalg.norm(offsets, axis=1, keepdims=True)
    X = (np.vstack([center, center + offsets]) * magnitude).astype(np.float32)
    eps = float(np.median(cdist(X[:1], X, metric)))
    expected = gpudbscan.neighbor_counts(X.astype(np.float64), eps, **options)
    assert 200 < expected[0] < 400
    np.testing.assert_array_equal(gpudbscan.neighbor_counts(X, eps, **options), expected)

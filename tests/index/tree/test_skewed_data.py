"""The tree on data of many scales: its tiles stay tight, its coordinates float32, and its labels exact."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices.cpu import CPU
from gpudbscan.index.tree.tree_index import TreeIndex
from gpudbscan.metrics.metric import Metric, Points
from tests import reference


def make_nested_cubes(row_count, column_count, scales):
    """Uniform cubes at the origin, each of one of the sizes `scales`, in shuffled order."""
    rng = np.random.default_rng(0)
    return rng.uniform(-1, 1, (row_count, column_count)) * rng.choice(scales, (row_count, 1))


def build_tree(X, radius):
    with CPU.activate():
        return TreeIndex(CPU, Metric("norm"), Points(X=X), radius, 0.0)


@pytest.mark.parametrize("column_count", [2, 3])
def test_tiles_are_tight_at_every_scale(column_count):
    scales = 10.0 ** -np.arange(0, 60, 12)
    X = make_nested_cubes(20_000, column_count, scales)
    tiling = build_tree(X, 0.01).tiling
    tiles = X[tiling.slot_rows.reshape(-1, 32)]
    np.testing.assert_array_equal(np.unique(tiling.slot_rows), np.arange(len(X)))
    magnitudes, widths = abs(tiles).max(axis=(1, 2)), np.ptp(tiles, axis=1).max(axis=1)
    for scale in scales:  # in input order, a tile would be nearly 2 * scale wide
        assert np.median(widths[(magnitudes <= scale) & (magnitudes > scale / 100)]) < 0.6 * scale


@pytest.mark.parametrize("eps", [0.1, 5e-14])
def test_nested_scales_with_duplicates_give_the_reference_labels(backend, eps):
    X = make_nested_cubes(2400, 2, [1, 1e-12, 1e-12, 1e-24, 0])
    expected = reference.run_dbscan(reference.compute_adjacency(X, eps), 5)
    reference.assert_same_clustering(gpudbscan.fit(X, eps, 5, **backend), expected)


def test_a_far_outlier_leaves_the_coordinates_float32():
    X = np.random.default_rng(0).random((5000, 3))
    X[1234] = 1e12
    assert build_tree(X, 0.05).variant.real == "float32"


def test_points_beyond_the_clamp_limit_give_the_reference_labels(backend):
    """Clamping maps the far points of one direction to the same coordinates."""
    X = np.random.default_rng(0).random((1500, 2))
    X[[101, 102, 103, 104, 105]] = 1e6 + np.array([[0, 0], [0, 0.02], [0, 5], [7, 7], [1e30, 1e30]])
    expected = reference.run_dbscan(reference.compute_adjacency(X, 0.03), 2)
    reference.assert_same_clustering(gpudbscan.fit(X, 0.03, 2, **backend), expected)


@pytest.mark.parametrize("distinct_count", [1, 50, 10**9])
def test_the_radix_sort_orders_all_keys_that_are_a_tile_apart(distinct_count):
    rng, row_bits, key_count = np.random.default_rng(0), 16, 50_000
    codes = (rng.integers(distinct_count, size=key_count) << 17) >> rng.choice([0, 9, 17], key_count)
    keys = codes << row_bits | np.arange(key_count)
    with CPU.activate():
        sorted_keys = CPU.sort_morton_keys(keys.copy(), row_bits)
    np.testing.assert_array_equal(np.sort(sorted_keys), np.sort(keys))
    sorted_codes = sorted_keys >> row_bits
    assert (np.maximum.accumulate(sorted_codes)[:-32] <= sorted_codes[32:]).all()


def test_wide_rows_are_refined_on_the_columns_that_vary():
    X = np.zeros((8000, 40))
    X[:, [17, 31]] = make_nested_cubes(len(X), 2, [1, 1e-20])
    tiles = X[build_tree(X, 0.01).tiling.slot_rows.reshape(-1, 32)]
    magnitudes, widths = abs(tiles).max(axis=(1, 2)), np.ptp(tiles, axis=1).max(axis=1)
    assert np.median(widths[magnitudes <= 1e-20]) < 0.6e-20

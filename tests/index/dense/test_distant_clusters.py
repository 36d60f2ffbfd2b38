"""Clusters far from each other: the filter resolves each, and the results stay exact."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices.cpu import CPU
from gpudbscan.index.gaps import Gap, GapMap
from gpudbscan.index.projection import compute_squared_distances, find_pca_basis
from gpudbscan.metrics.metric import Points
from tests import reference

WIDTH, EPS = 24, 4.6


def make_distant_clusters(shares, distance, row_count=900):
    rng = np.random.default_rng(0)
    centers = distance * rng.normal(size=(len(shares), WIDTH))
    return centers[rng.choice(len(shares), row_count, p=shares)] + rng.normal(size=(row_count, WIDTH))


@pytest.mark.parametrize("distance", [1e3, 1e6, 1e8])
@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.9, 0.1], [0.25] * 4], ids=str)
def test_the_filter_resolves_each_cluster(shares, distance):
    basis = find_pca_basis(CPU, Points(make_distant_clusters(shares, distance, 10_000)), EPS)
    passes = compute_squared_distances(basis.sample) <= (EPS / basis.radius + 0.001) ** 2
    assert basis.radius < 20 * EPS and passes.mean() < 0.03


@pytest.mark.parametrize("distance", [1e4, 1e9, 1e14])
def test_queries_are_exact_within_and_across_gaps(dense_backend, distance):
    X = make_distant_clusters([0.5, 0.3, 0.2], distance, 600)
    X[:40] = X[40] + np.linspace(0, 1, 40)[:, None] * (X[X[:, 0].argmin()] - X[X[:, 0].argmax()])
    X[40:60] = X[20] + np.random.default_rng(1).normal(0, 0.6, (20, WIDTH))
    X[60] *= 1e250
    squares = reference.compute_squared_distances(X)
    result = gpudbscan.fit(X, EPS, 4, **dense_backend)
    reference.assert_same_clustering(result, reference.run_dbscan(squares <= EPS * EPS, 4))
    assert result.n_clusters >= 4
    expected = np.sqrt(np.sort(squares, axis=1)[:, 3])
    np.testing.assert_allclose(gpudbscan.k_distances(np.delete(X, 60, 0), 4, **dense_backend), np.delete(expected, 60))


def test_closing_gaps_moves_no_two_rows_farther_apart():
    rng = np.random.default_rng(0)
    X, directions = rng.normal(size=(300, 3)), np.array([[1, 0, 0], [0.6, 0.8, 0]])
    gaps = tuple(Gap(direction=direction, start=-0.5, width=1.0) for direction in directions)
    closed = GapMap(origin=np.zeros(3), gaps=gaps).close(X)
    changes = reference.compute_squared_distances(closed) - reference.compute_squared_distances(X)
    assert changes.max() < 1e-12 and changes.min() < -1


def test_closing_gaps_keeps_its_error_bound():
    X = make_distant_clusters([0.5, 0.3, 0.2], 1e8)
    basis = find_pca_basis(CPU, Points(X), EPS)
    gap_map, expected = basis.gap_map, X.astype(np.longdouble) - basis.gap_map.origin
    for gap in gap_map.gaps:
        direction = gap.direction / np.sqrt((gap.direction.astype(np.longdouble) ** 2).sum())
        expected -= (expected @ direction - gap.start).clip(0, gap.width)[:, None] * direction
    max_error = np.sqrt(((gap_map.close(X) - expected) ** 2).sum(axis=1)).max()
    assert 0 < max_error <= basis.radius * gap_map.bound_relative_error(basis.center, basis.radius) < 0.01 * EPS

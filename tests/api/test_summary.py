"""`summarize`, against means and distances that are computed cluster by cluster."""

import sys
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import gpudbscan
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters

ARRAY_NAMES = "sizes", "core_counts", "centroids", "lower_bounds", "upper_bounds", "representatives"


@pytest.fixture(params=["numpy", "cpu-tree", "emulated-tree", pytest.param("gpu-tree", marks=pytest.mark.gpu)])
def summarize(request):
    """Fit and summarize on one device, and return the result and the summary's arrays on the host."""
    device = select_backend(request, request.param)["device"]

    def fit_and_summarize(X, eps, min_samples, **options):
        points = sys.modules["cupy"].asarray(X) if device == "cuda" else X
        result = gpudbscan.fit(points, eps, min_samples, device=device, **options)
        summary = result.summarize(points)
        for name in ARRAY_NAMES:
            assert type(getattr(summary, name)) is type(points)
            if device == "cuda":
                setattr(summary, name, getattr(summary, name).get())
        return (result.labels.get() if device == "cuda" else result.labels), summary

    return fit_and_summarize


@pytest.fixture
def numpy_only(request):
    select_backend(request, "numpy")


def list_members(labels):
    return [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]


def find_lowest_nearest(distances, rows):
    return rows[np.flatnonzero(distances <= distances.min() * (1 + 1e-11))[0]]


def assert_same_summary(summary, expected):
    for name in (*ARRAY_NAMES, "groups"):
        np.testing.assert_array_equal(getattr(summary, name), getattr(expected, name), name)


def test_literal_summary(summarize):
    X = np.array([[9, 9], [0, 0], [50, 50], [1, 0], [2, 0], [9, 8], [9, 7], [9, 6]], np.float64)
    _, summary = summarize(X, 1, 3)
    assert (summary.sizes.tolist(), summary.core_counts.tolist()) == ([3, 4], [1, 2])
    assert summary.centroids.tolist() == [[1, 0], [9, 7.5]]
    assert (summary.lower_bounds.tolist(), summary.upper_bounds.tolist()) == ([[0, 0], [9, 6]], [[2, 0], [9, 9]])
    assert summary.representatives.tolist() == [3, 5]
    assert summary.groups is summary.start_times is summary.end_times is None


def test_no_clusters(summarize):
    _, summary = summarize(np.array([[0.0, 0], [5, 5]]), 1, 2)
    assert len(summary) == 0 and summary.centroids.shape == (0, 2) and summary.to_pandas().shape == (0, 10)


def test_every_device_gives_the_bits_of_numpy(summarize, request):
    X = make_gaussian_clusters(1, 700, 2) - 3
    labels, summary = summarize(X, 0.4, 3)
    for cluster, rows in enumerate(list_members(labels)):
        np.testing.assert_allclose(summary.centroids[cluster], X[rows].mean(axis=0), atol=1e-13, rtol=0)
        assert summary.representatives[cluster] == find_lowest_nearest(cdist(X[rows], [X[rows].mean(0)])[:, 0], rows)
    select_backend(request, "numpy")
    assert_same_summary(summary, gpudbscan.fit(X, 0.4, 3, device="cpu").summarize(X))


@pytest.mark.parametrize("options", [{}, {"boxsize": 7.0}, {"metric": "cosine"}, {"metric": "geographic"}], ids=str)
def test_threads_and_kernels_do_not_change_a_bit(request, options):
    X = make_gaussian_clusters(2, 3000, 2).repeat(40, axis=0)
    X += np.random.default_rng(0).normal(0, 1e-3, X.shape)
    eps = {"cosine": 1e-7, "geographic": 30_000}.get(options.get("metric"), 0.2)
    select_backend(request, "cpu-tree")
    first, second = (gpudbscan.fit(X, eps, 50, n_jobs=n_jobs, device="cpu", **options) for n_jobs in (1, 3))
    summary = first.summarize(X)
    assert len(summary) > 3
    assert_same_summary(second.summarize(X), summary)
    select_backend(request, "numpy")
    assert_same_summary(second.summarize(X), summary)


def test_a_pair_is_represented_by_its_first_row(summarize):
    rng = np.random.default_rng(0)
    X = (rng.random((100, 1, 2)) * 1000 + rng.random((100, 2, 2)) / 100).reshape(-1, 2)
    assert summarize(X, 0.1, 2)[1].representatives.tolist() == list(range(0, 200, 2))


def test_data_far_from_the_origin_loses_no_precision(summarize):
    X = 1e15 + np.random.default_rng(0).integers(0, 64, (600, 2)) / 8
    _, summary = summarize(X, 2, 3)
    exact_mean = [sum(map(Fraction, column)) / len(X) for column in X.T]
    assert summary.centroids.tolist() == [list(map(float, exact_mean))]
    distances = [sum((Fraction(value) - mean) ** 2 for value, mean in zip(row, exact_mean, strict=True)) for row in X]
    assert summary.representatives.tolist() == [distances.index(min(distances))]


def test_periodic_clusters_cross_the_edge(summarize):
    long_chain = [[x % 10, 7] for x in np.arange(8, 16.1, 0.5)]  # over half the box, through its edge and its middle
    X = np.array([[9.75, 1], [0.25, 1], [10.75, 1], *long_chain, [4, -0.25], [4, 0.25]])
    _, summary = summarize(X, 0.6, 2, boxsize=10)
    assert summary.centroids.tolist() == [[0.25, 1], [2, 7], [4, 0]]
    assert summary.lower_bounds.tolist() == [[9.75, 1], [8, 7], [4, 9.75]]
    assert summary.upper_bounds.tolist() == [[0.75, 1], [6, 7], [4, 0.25]]
    assert summary.representatives.tolist() == [1, 11, 20]


def test_geographic_clusters_cross_the_date_line_and_the_pole(summarize):
    date_line, pole = [[10, 179.9], [10, -179.9], [10, 180.3]], [[89.9, 0], [89.9, 120], [89.9, -120]]
    _, summary = summarize(np.array([*date_line, *pole, [1.1, 2.2]]), 30_000, 1, metric="geographic")
    np.testing.assert_allclose(summary.centroids[0], [10, -179.9], atol=1e-4)
    np.testing.assert_allclose(summary.centroids[1, 0], 90, atol=1e-9)
    assert summary.centroids[2].tolist() == [1.1, 2.2]
    np.testing.assert_allclose([summary.lower_bounds[0], summary.upper_bounds[0]], [[10, 179.9], [10, -179.7]])
    assert summary.representatives.tolist() == [1, 3, 6]


def test_geographic_centroids_are_the_mean_unit_vector_on_every_device(summarize, request):
    rng = np.random.default_rng(0)
    X = (rng.uniform([-89, -179], [89, 179], (60, 1, 2)) + rng.uniform(-0.01, 0.01, (60, 3, 2))).reshape(-1, 2)
    _, summary = summarize(X, 5000, 1, metric="geographic")
    latitude, longitude = np.radians(X.T).reshape(2, 60, 3)
    x, y, z = np.mean([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 2)
    expected = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]).T
    np.testing.assert_allclose(summary.centroids, expected, rtol=0, atol=1e-12)
    select_backend(request, "numpy")
    assert_same_summary(summary, gpudbscan.fit(X, 5000, 1, metric="geographic", device="cpu").summarize(X))


@pytest.mark.parametrize("scale", [1e-140, 1e140])
def test_extreme_scales(numpy_only, scale):
    X = np.array([[-1, 0, 5], [0, 0, 5], [4, 1e-30, 5]]) * scale
    summary = gpudbscan.fit(X, 9 * scale, 1).summarize(X)
    np.testing.assert_allclose(summary.centroids, [X.mean(axis=0)], rtol=1e-15)


def test_cosine_uses_directions(summarize):
    X = np.array([[3000.0, 4000], [0.4, 0.3], [1, 1], [0, 0], [-2, 0]])
    _, summary = summarize(X, 0.02, 1, metric="cosine")
    np.testing.assert_allclose(summary.centroids, [[0.5**0.5] * 2, [0, 0], [-1, 0]])
    np.testing.assert_allclose([summary.lower_bounds[0], summary.upper_bounds[0]], [[0.6, 0.6], [0.8, 0.8]])
    assert summary.representatives.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("metric", "eps", "reference_metric"),
    [
        ("manhattan", 1.5, "cityblock"),
        ("chebyshev", 0.8, "chebyshev"),
        ("seuclidean", 0.3, "seuclidean"),
        ("mahalanobis", 0.4, "mahalanobis"),
        ("canberra", 0.4, "euclidean"),
    ],
)
def test_the_representative_is_nearest_in_the_metric(numpy_only, metric, eps, reference_metric):
    X = make_gaussian_clusters(3, 400, 3) * [1, 1, 3]
    result = gpudbscan.fit(X, eps, 3, metric=metric)
    summary = result.summarize(X)
    parameters = {"seuclidean": {"V": X.var(axis=0, ddof=1)}, "mahalanobis": {"VI": np.linalg.inv(np.cov(X.T))}}
    assert len(summary) > 2
    for cluster, rows in enumerate(list_members(result.labels)):
        mean = X[rows].mean(axis=0)
        np.testing.assert_allclose(summary.centroids[cluster], mean, atol=1e-12)
        np.testing.assert_array_equal(summary.upper_bounds[cluster], X[rows].max(axis=0))
        distances = cdist(X[rows], [mean], reference_metric, **parameters.get(metric, {}))[:, 0]
        assert summary.representatives[cluster] == find_lowest_nearest(distances, rows)


def test_ties_among_bit_rows_select_the_lowest(numpy_only):
    rng = np.random.default_rng(0)
    X = (rng.random((30, 1, 200)) < 0.3) ^ (rng.random((30, 3, 200)) < 0.01)
    summary = gpudbscan.fit(X.reshape(90, 200), 0.3, 1, metric="jaccard").summarize(X.reshape(90, 200))
    exact_distances = ((3 * X - X.sum(axis=1, keepdims=True)) ** 2).sum(axis=2)
    np.testing.assert_array_equal(summary.representatives, 3 * np.arange(30) + exact_distances.argmin(axis=1))


@pytest.mark.parametrize(("metric", "eps"), [("euclidean", 1.2), ("manhattan", 2.0), ("cosine", 0.02)])
def test_sparse_input_gives_the_dense_summary(numpy_only, metric, eps):
    X = make_gaussian_clusters(4, 400, 5)
    X[abs(X) < 2] = 0
    X[:, 0] += 1e9 * (metric != "cosine")
    matrix = scipy.sparse.csr_matrix(X)
    summary, expected = (gpudbscan.fit(points, eps, 2, metric=metric).summarize(points) for points in (matrix, X))
    assert len(summary) > 5 and list(summary.to_pandas()) == ["cluster", "size", "core_count", "representative"]
    np.testing.assert_array_equal(summary.representatives, expected.representatives)
    for name in "centroids", "lower_bounds", "upper_bounds":
        np.testing.assert_allclose(getattr(summary, name).toarray(), getattr(expected, name), rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"metric": "geographic"}, {"boxsize": 9}], ids=str)
def test_all_noise(numpy_only, options):
    X = np.eye(2)
    for points in [X, scipy.sparse.csr_array(X)][: 1 + (options == {"metric": "cosine"})]:
        assert gpudbscan.fit(points, 0.1, 2, **options).summarize(points).centroids.shape == (0, 2)


def test_missing_values_are_left_out():
    X = np.array([[0, np.nan, np.nan], [1, 4, np.nan], [2, 5, np.nan], [90, 0, 0]])
    summary = gpudbscan.fit(X, 2, 2, metric="nan_euclidean").summarize(X)
    np.testing.assert_array_equal(summary.centroids, [[1, 4.5, np.nan]])
    np.testing.assert_array_equal(summary.lower_bounds, [[0, 4, np.nan]])
    assert summary.representatives.tolist() == [1]


def test_a_table_keeps_its_names_its_column_order_and_its_groups():
    frame = pd.DataFrame({"lon": [20.0, 20.0, 30, 30], "lat": [1.0, 1.0, 2, 2]})
    result = gpudbscan.fit(frame, "1 km", 2, metric="geographic", groups=["b", "b", "a", "a"])
    first_row = result.summarize(frame).to_pandas().iloc[0].to_dict()
    assert first_row == {"cluster": 0, "size": 2, "core_count": 2, "group": "b", "representative": 0} | {
        f"{prefix}_{name}": frame[name][0] for prefix in ("centroid", "lower", "upper") for name in frame
    }
    assert result.summarize(frame.to_numpy()).centroids.tolist() == [[20, 1], [30, 2]]


def test_another_input_is_refused():
    frame = pd.DataFrame(make_gaussian_clusters(0, 50, 2), columns=["a", "b"])
    result = gpudbscan.fit(frame, 1.0, 2)
    for other, message in [
        (frame[:49], r"shape \(49, 2\), but the fit had \(50, 2\)"),
        (frame["a"].to_numpy(), r"shape \(50,\)"),
        (frame[["b", "a"]], r"columns \('b', 'a'\), but the fit had \('a', 'b'\)"),
        (frame[::-1], "another row order"),
    ]:
        with pytest.raises(ValueError, match=message):
            result.summarize(other)
    assert_same_summary(result.summarize(frame.to_numpy().tolist()), result.summarize(frame))


def test_precomputed_is_refused():
    distances = np.zeros((3, 3))
    with pytest.raises(ValueError, match="'precomputed' has no coordinates"):
        gpudbscan.fit(distances, 1, 2, metric="precomputed").summarize(distances)

"""Weights, periodic boxes, groups, border rules, cluster sizes and predict, against the reference."""

import numpy as np
import pytest

import gpudbscan
from tests import reference
from tests.samples import make_edge_case_input, make_gaussian_clusters


def make_column(*values):
    return np.array(values, np.float64)[:, None]


def test_a_negative_weight_undoes_a_core(backend):
    assert gpudbscan.fit(make_column(0, 1, 10), 1, 3, sample_weight=[5, -3, 3], **backend).labels.tolist() == [
        -1,
        -1,
        0,
    ]


@pytest.mark.parametrize(
    ("weight", "copies", "min_samples"), [(0.1, 10, 1), (1 / 3, 3, 1), (0.7, 10, 7), (1e300, 1, 9)]
)
def test_weights_that_add_up_to_min_samples_reach_it(backend, weight, copies, min_samples):
    X = make_column(*[0] * copies, *[9] * (copies - 1))
    result = gpudbscan.fit(X, 1, min_samples, sample_weight=weight, **backend)
    assert result.core_mask.tolist() == [True] * copies + [False] * (copies - 1)


@pytest.mark.parametrize(("low", "eps", "min_samples"), [(0, 1.5, 6), (-4, 1.5, 4), (0, 4, 120), (-4, 4, 80)])
def test_weights(backend, low, eps, min_samples):
    X, weights = make_gaussian_clusters(0, 1200), np.random.default_rng(0).integers(low, 9, 1200) / 4
    result = gpudbscan.fit(X, eps, min_samples, sample_weight=weights, **backend)
    reference.assert_same_clustering(
        result, reference.run_dbscan(reference.compute_adjacency(X, eps), min_samples, weights)
    )
    assert result.border_mask.any()


def test_points_on_and_beyond_the_edge_of_a_box(backend):
    result = gpudbscan.fit(make_column(0.25, 9.75, 10, -0.25, 20.25, 5), 0.5, 2, boxsize=10, **backend)
    assert result.labels.tolist() == [0, 0, 0, 0, 0, -1]


def test_two_images_of_a_neighbor_count_once(backend):
    assert gpudbscan.fit(make_column(0, 0.5), 0.6, 3, boxsize=1, **backend).labels.tolist() == [-1, -1]


@pytest.mark.parametrize("box", [[4, 4, 4, 4], [4, 0, 8, 0], [1, 2, 16, 4]])
@pytest.mark.parametrize(("eps", "min_samples"), [(0.625, 1), (0.75, 5), (2.5, 300)])
def test_periodic_boxes(backend, box, eps, min_samples):
    X = np.random.default_rng(0).integers(-8, 40, (1100, 4)) / 8
    near = reference.compute_squared_distances(X, box=box) <= eps * eps
    reference.assert_same_clustering(
        gpudbscan.fit(X, eps, min_samples, boxsize=box, **backend), reference.run_dbscan(near, min_samples)
    )


def test_k_distances_and_predict_in_a_periodic_box(native_backend):
    X, box = np.random.default_rng(1).integers(64, size=(700, 4)) / 16, [4, 4, 0, 4]
    squares, options = reference.compute_squared_distances(X, box=box), {"boxsize": box, **native_backend}
    np.testing.assert_allclose(gpudbscan.k_distances(X, 5, **options), np.sqrt(np.sort(squares)[:, 4]), rtol=1e-15)
    result = gpudbscan.fit(X[:500], 0.75, border="nearest", **options)
    expected = reference.compute_border_labels(
        squares[500:, :500] <= 0.75**2, result.labels, result.core_mask, squares[500:, :500]
    )
    np.testing.assert_array_equal(result.predict(X[500:] - [8, 0, 0, 4]), expected)


@pytest.mark.parametrize("count", [1, 3, 150])
def test_groups_are_clustered_apart_and_numbered_together(backend, count):
    X, groups = make_gaussian_clusters(1, 1100, 4), np.random.default_rng(0).integers(count, size=1100) * 7 - 9
    eps, same = 0.8 * count**0.25, groups[:, None] == groups
    result = gpudbscan.fit(X, eps, 3, groups=groups, **backend)
    reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps) & same, 3))
    new, new_groups = make_gaussian_clusters(1, 1200, 4)[:300], groups[:300] + (np.arange(300) % 9 == 0)
    near = reference.compute_adjacency(new, eps, X) & (new_groups[:, None] == groups)
    expected = reference.compute_border_labels(near, result.labels, result.core_mask)
    np.testing.assert_array_equal(result.predict(new, new_groups), expected)
    kth = np.sqrt(np.sort(np.where(same, reference.compute_squared_distances(X), np.inf))[:, 5])
    np.testing.assert_allclose(gpudbscan.k_distances(X, 6, groups=groups, **backend), kth, rtol=1e-15)


@pytest.mark.parametrize("fitted", ["M8[D]", "M8[ns]", object])
def test_dates_are_the_same_group_in_any_unit(fitted):
    days = np.array(["2020-01-02", "2020-01-01", "2020-01-03"], "M8[D]")
    result = gpudbscan.fit([[0], [0]], 1, 1, groups=days[:2].astype(fitted))
    for unit in "M8[D]", "M8[us]", "M8[ns]", object:
        assert result.predict([[0]] * 3, groups=days.astype(unit)).tolist() == [0, 1, -1]


@pytest.mark.parametrize("query_groups", [["7"], np.array([7], "M8[D]")])
def test_groups_of_another_kind_than_the_fits_are_refused(query_groups):
    with pytest.raises(TypeError, match="the fit's kind"):
        gpudbscan.fit([[0]], 1, 1, groups=[7]).predict([[0]], groups=query_groups)


def test_groups_may_be_text():
    result = gpudbscan.fit(make_column(0, 0, 0, 0), 1, 2, groups=["b", "a", "b", "a"])
    assert result.labels.tolist() == [0, 1, 0, 1]
    assert result.predict(make_column(0, 0, 0), ["a", "b", "c"]).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("middle", "border", "label"), [(21, "first", 0), (21, "nearest", 1), (20, "nearest", 0), (21, "noise", -1)]
)
def test_border_rules(backend, middle, border, label):
    result = gpudbscan.fit(make_column(0, 1, 2, 10, middle, 30, 38, 39, 40), 11, 4, border=border, **backend)
    assert result.labels.tolist() == [0, 0, 0, 0, label, 1, 1, 1, 1]


@pytest.mark.parametrize("border", ["first", "nearest", "noise"])
def test_borders_and_predictions_on_edge_case_inputs(backend, border):
    for seed in range(20, 28 if backend["device"] == "cuda" else 50):
        points, eps, min_samples = make_edge_case_input(seed, widths=(1, 5, 17))
        X, new = points[: len(points) * 2 // 3 + 1], points[::-2]
        labels, core = reference.run_dbscan(reference.compute_adjacency(X, eps), min_samples)

        def apply_border_rule(queries, labels=labels, core=core, X=X, eps=eps):
            squares = reference.compute_squared_distances(queries, X)
            return reference.compute_border_labels(
                squares <= eps * eps, labels, core, squares if border == "nearest" else None
            )

        result = gpudbscan.fit(X, eps, min_samples, border=border, **backend)
        reference.assert_same_clustering(
            result, (np.where(core, labels, -1) if border == "noise" else apply_border_rule(X), core)
        )
        np.testing.assert_array_equal(result.predict(new), apply_border_rule(new))


def test_predict_builds_its_index_once(native_backend):
    result = gpudbscan.fit(make_gaussian_clusters(2), 1.5, **native_backend)
    np.testing.assert_array_equal(result.predict(make_gaussian_clusters(2)), result.labels)
    target_index = result.predictor.target_index
    np.testing.assert_array_equal(result.predict(make_gaussian_clusters(2)[:9]), result.labels[:9])
    assert result.predictor.target_index is target_index


def test_a_zero_row_is_predicted_by_its_distance_of_one(native_backend):
    X, new = [[1, 0], [1, 0], [-1, 0], [-1, 0]], [[0, 0], [-5, 0.1]]
    for eps, labels in (0.9, [-1, 1]), (1, [0, 1]):
        result = gpudbscan.fit(np.array(X, float), eps, 2, metric="cosine", border="nearest", **native_backend)
        assert result.predict(new).tolist() == labels


def test_small_clusters_become_noise_and_borders_count(backend):
    X = make_column(0, 1, 2, 10, 11, 12, 13, 20, 21, 22, 30, 31, 32, 33, 34)
    result = gpudbscan.fit(X, 1, 3, min_cluster_size=4, **backend)
    assert result.labels.tolist() == [-1] * 3 + [0] * 4 + [-1] * 3 + [1] * 5
    assert np.flatnonzero(result.core_mask).tolist() == [4, 5, 11, 12, 13]
    assert result.sizes.tolist() == [4, 5]
    assert result.predict(make_column(1, 32)).tolist() == [-1, 1]
    assert gpudbscan.fit(X, 1, 3, min_cluster_size=6, **backend).n_clusters == 0


def test_max_cluster_size_counts_borders_and_renumbers(backend):
    X = make_column(0, 1, 2, 3, 4, 10, 11, 12, 13, 20, 21, 22)
    result = gpudbscan.fit(X, 1, 3, max_cluster_size=4, **backend)
    assert result.labels.tolist() == [-1] * 5 + [0] * 4 + [1] * 3
    assert np.flatnonzero(result.core_mask).tolist() == [6, 7, 10]
    assert result.predict(make_column(2, 21)).tolist() == [-1, 1]
    (swept,) = gpudbscan.sweep(X, [1], 3, min_cluster_size=4, max_cluster_size=4, **backend)
    assert swept.labels.tolist() == [-1] * 5 + [0] * 4 + [-1] * 3
    model = gpudbscan.DBSCAN(1, min_samples=3, max_cluster_size=3, **backend).fit(X)
    assert model.labels_.tolist() == [-1] * 9 + [0] * 3


@pytest.mark.parametrize(
    ("max_cluster_size", "message"), [(0, "at least 1"), (2.5, "an integer"), (2, "at least min_cluster_size, 3")]
)
def test_invalid_max_cluster_size_is_refused(max_cluster_size, message):
    with pytest.raises((TypeError, ValueError), match=f"max_cluster_size must be {message}"):
        gpudbscan.fit(make_column(0, 1), 1, min_cluster_size=3, max_cluster_size=max_cluster_size)

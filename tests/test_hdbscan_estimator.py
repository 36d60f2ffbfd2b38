"""`gpudbscan.HDBSCAN` as a drop-in for scikit-learn's."""

import inspect
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from scipy.sparse import csr_array
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpudbscan
from tests.algorithms.hierarchy import reference
from tests.algorithms.hierarchy.test_hierarchy import make_blobs, renumber

STORED_PICKLE = Path(__file__).parent / "data" / "hdbscan-0.2.0.pickle"


@parametrize_with_checks([gpudbscan.HDBSCAN()])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


def test_signature_includes_sklearn_parameters_in_order():
    actual, expected = (inspect.signature(module.HDBSCAN).parameters for module in (gpudbscan, sklearn.cluster))
    assert list(actual)[: len(expected)] == list(expected)
    assert all(actual[name].default == parameter.default for name, parameter in expected.items())


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "infinity", "canberra"])
def test_fitted_attributes_match_sklearn(metric):
    X = pd.DataFrame(make_blobs(200, 3), columns=[*"abc"])
    options = {"min_cluster_size": 10, "min_samples": 2, "metric": metric}
    options |= {} if metric == "infinity" else {"store_centers": "both"}
    actual, expected = gpudbscan.HDBSCAN(**options).fit(X), sklearn.cluster.HDBSCAN(**options).fit(X)
    np.testing.assert_array_equal(actual.labels_, renumber(expected.labels_), strict=True)
    np.testing.assert_allclose(actual.probabilities_, expected.probabilities_)
    np.testing.assert_array_equal(actual.feature_names_in_, expected.feature_names_in_)
    order = list(dict.fromkeys(expected.labels_[expected.labels_ >= 0]))
    for name in ("centroids_", "medoids_") if "store_centers" in options else ():
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name)[order])
    for cut_distance, size in (0.3, 1), (0.8, 5), (np.inf, 5):
        expected_labels = renumber(expected.dbscan_clustering(cut_distance, size))
        np.testing.assert_array_equal(actual.dbscan_clustering(cut_distance, size), expected_labels)


def test_dbscan_clustering_leaves_out_an_edge_at_the_cut():
    model = gpudbscan.HDBSCAN(2, 1).fit([[0], [1], [3], [4]])
    assert model.dbscan_clustering(2, 2).tolist() == [0, 0, 1, 1]
    assert model.dbscan_clustering(2.001, 2).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("alpha", [0.5, 2**0.5])
def test_alpha_divides_distances_but_not_core_distances(native_backend, alpha):
    X = make_blobs()
    distances = reference.compute_distances(X)
    core_distances = np.sort(distances, axis=1)[:, 4]
    weights = np.maximum(distances / alpha, np.maximum(core_distances[:, None], core_distances))
    expected = reference.run_hdbscan(reference.compute_minimax(weights), 5)
    model = gpudbscan.HDBSCAN(alpha=alpha, **native_backend).fit(X)
    np.testing.assert_array_equal(model.labels_, expected.labels)
    np.testing.assert_allclose(model.probabilities_, expected.probabilities)


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_non_finite_rows_get_sklearns_labels(convert):
    X = make_blobs(100)
    X[[0, 5, 6, 99]] = [np.inf, 1], [np.nan, 1], [np.nan, np.inf], [1, -np.inf]
    model = gpudbscan.HDBSCAN(5, 2, store_centers="both").fit(convert(X))
    expected = sklearn.cluster.HDBSCAN(5, 2).fit(X)
    assert model.labels_[[0, 5, 6, 99]].tolist() == [-2, -3, -3, -2]
    np.testing.assert_array_equal(model.labels_[model.labels_ > -2], renumber(expected.labels_[expected.labels_ > -2]))
    np.testing.assert_allclose(model.probabilities_, expected.probabilities_)
    np.testing.assert_array_equal(model.outlier_scores_[[0, 5]], [1, np.nan])
    assert np.isfinite(model.centroids_).all()
    assert model.dbscan_clustering(1.0)[[0, 5]].tolist() == [-2, -3]
    assert model.predict(convert(X[[0, 5, 1]])).tolist() == [-2, -3, model.labels_[1]]
    assert model.predict(convert(X[:1])).tolist() == [-2]


def test_groups_follow_the_finite_rows():
    X = np.vstack([[np.nan], np.tile(np.arange(4.0), 2)[:, None]])
    model = gpudbscan.HDBSCAN(3).fit(X, groups=[*"aaaaabbbb"])
    assert model.labels_.tolist() == [-3, 0, 0, 0, 0, 1, 1, 1, 1]
    assert model.predict(X[:4], groups=[*"abac"]).tolist() == [-3, 1, 0, -1]


def test_infinite_precomputed_distances_are_missing_pairs():
    X = make_blobs(100)
    distances = reference.compute_distances(X)
    distances[distances > 4] = np.inf
    weights, _ = reference.compute_reachability(distances, 5)
    expected = reference.run_hdbscan(reference.compute_minimax(weights))
    np.testing.assert_array_equal(gpudbscan.HDBSCAN(metric="precomputed").fit_predict(distances), expected.labels)


def test_predict_uses_its_own_copy_of_the_rows():
    X = make_blobs()
    queries, model = X.copy(), gpudbscan.HDBSCAN(10).fit(X)
    expected = gpudbscan.build_hierarchy(queries, 10).extract_hdbscan(10).predict(queries)
    X[:] = 0
    np.testing.assert_array_equal(model.predict(queries), expected)


def test_latitude_and_longitude_are_found_by_name():
    frame = pd.DataFrame(make_blobs() * [1, 5] + [60, 100], columns=["lat", "lon"])
    expected = gpudbscan.HDBSCAN(metric="geographic").fit(frame.to_numpy())
    model = gpudbscan.HDBSCAN(metric="geographic").fit(frame[["lon", "lat"]])
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_array_equal(model.predict(frame[["lon", "lat"]]), expected.predict(frame.to_numpy()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_cluster_size": 1}, "min_cluster_size must be at least 2"),
        ({"min_samples": 21}, "at most the 20 rows"),
        ({"alpha": 0}, "alpha must be positive"),
        ({"cluster_selection_epsilon": -1}, "epsilon must be a finite number"),
        ({"cluster_selection_method": "best"}, "method must be one of"),
        ({"store_centers": "mean"}, "store_centers must be one of"),
        ({"store_centers": "both", "metric": "precomputed"}, "precomputed"),
        ({"store_centers": "both", "boxsize": 5}, "wrap around"),
    ],
)
def test_invalid_parameters_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gpudbscan.HDBSCAN(**options).fit(make_blobs(20))


def fit_stored_model():
    X = [[0, 0], [0, 1], [1, 0], [9, 9], [9, 11], [11, 9], [40, 40], [np.nan, 0]]
    return gpudbscan.HDBSCAN(3, 2, store_centers="centroid").fit(X, groups=[*"aaaaaaaa"])


def test_a_pickle_holds_no_class_of_the_package_but_the_estimator():
    model = fit_stored_model()
    model.predict([[0, 0]], groups=["a"])
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model)) if isinstance(argument, str)}
    assert {text for text in strings if text.startswith("gpudbscan")} == {"gpudbscan.hdbscan_estimator"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_pickle_still_works():
    """The file is `pickle.dumps(fit_stored_model())` in the first release that had the estimator."""
    model = pickle.loads(STORED_PICKLE.read_bytes())
    assert model.labels_.tolist() == [0, 0, 0, 1, 1, 1, -1, -3]
    assert model.predict([[10, 10], [1, 1], [90, 90], [1, 1]], groups=[*"aaab"]).tolist() == [1, 0, -1, -1]
    assert model.dbscan_clustering(1.5, 3).tolist() == [0, 0, 0, -1, -1, -1, -1, -3]
    np.testing.assert_array_equal(model.outlier_scores_, fit_stored_model().outlier_scores_)

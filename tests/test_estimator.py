"""The scikit-learn estimator and function."""

import inspect
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from sklearn.base import clone
from sklearn.cluster.tests import test_dbscan as sklearn_tests
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpudbscan
from tests.samples import make_gaussian_clusters


@parametrize_with_checks([gpudbscan.DBSCAN()])
def test_scikit_learns_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(autouse=True)
def patch_sklearn_tests(monkeypatch):
    monkeypatch.setattr(sklearn_tests, "DBSCAN", gpudbscan.DBSCAN)
    monkeypatch.setattr(sklearn_tests, "dbscan", gpudbscan.dbscan)


# scikit-learn's own tests, as it installs them, become this module's.
globals().update(
    {f"test_sklearn_{name[5:]}": test for name, test in vars(sklearn_tests).items() if name[:5] == "test_"}
)


@pytest.mark.parametrize("name", ["DBSCAN", "dbscan"])
def test_signature_includes_sklearn_parameters_and_defaults(name):
    actual, expected = (inspect.signature(getattr(module, name)).parameters for module in (gpudbscan, sklearn.cluster))
    for key, parameter in expected.items():
        assert (actual[key].default, actual[key].kind) == (parameter.default, parameter.kind)


def test_fitted_attributes_match_sklearn():
    X = pd.DataFrame(make_gaussian_clusters(0).astype(np.float32), columns=[*"abcde"])
    actual, expected = gpudbscan.DBSCAN(1.5).fit(X), sklearn.cluster.DBSCAN(1.5).fit(X)
    for name in (name for name in vars(expected) if name.endswith("_")):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)
    with pytest.raises(ValueError, match="feature names"):
        actual.predict(X[[*"edcba"]])


def test_in_a_pipeline():
    actual, expected = (
        clone(make_pipeline(StandardScaler(), kind(0.5))) for kind in (gpudbscan.DBSCAN, sklearn.cluster.DBSCAN)
    )
    np.testing.assert_array_equal(
        actual.fit_predict(make_gaussian_clusters(1)), expected.fit_predict(make_gaussian_clusters(1))
    )
    np.testing.assert_array_equal(actual.predict(make_gaussian_clusters(1)), expected[-1].labels_)


def test_predicts_from_its_own_copy_and_its_fitted_settings():
    X = make_gaussian_clusters(2)
    model = gpudbscan.DBSCAN("auto").fit(X)
    assert model.eps_ == gpudbscan.suggest_eps(X)
    X[:] = 0
    np.testing.assert_array_equal(
        model.set_params(eps=99, metric="cosine").predict(make_gaussian_clusters(2)), model.labels_
    )


def test_a_pickle_holds_plain_arrays_and_parameters(backend):
    X, groups = make_gaussian_clusters(3), np.arange(400) % 2
    model = gpudbscan.DBSCAN(0.8, metric="seuclidean", **backend).fit(X, groups=groups)
    model.predict(X, groups)
    stored = pickle.dumps(model)
    names = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    assert {name for name in names if name.startswith(("gpudbscan", "cupy"))} == {"gpudbscan.estimator"}
    np.testing.assert_array_equal(pickle.loads(stored).set_params(device="cpu").predict(X, groups), model.labels_)


def test_the_first_stored_format_opens():
    model = gpudbscan.DBSCAN.__new__(gpudbscan.DBSCAN)
    parameters = {"eps": 1.0, "min_samples": 2, "metric": "euclidean", "metric_params": None, "algorithm": "auto"}
    parameters |= {"leaf_size": 30, "p": None, "n_jobs": None, "boxsize": None, "border": "first"}
    parameters |= {"min_cluster_size": 1, "device": "auto", "max_memory": None, "progress": "auto"}
    fitted = {"labels_": np.array([0, 0, -1]), "core_sample_indices_": np.array([0, 1]), "eps_": 1.0}
    fitted |= {"components_": np.array([[0.0], [1.0]]), "n_features_in_": 1, "_predictors": {}}
    spec = {"metric": "euclidean", "p": None, "metric_params": None, "boxsize": None}
    fitted["_rule"] = {"spec": spec, "border": "first", "group_keys": None, "group": None}
    model.__setstate__(parameters | fitted)
    assert model.predict([[1.5], [9.0]]).tolist() == [0, -1]
    assert clone(model).fit([[0.0], [1.0], [9.0]]).labels_.tolist() == model.labels_.tolist()


@pytest.mark.parametrize("request_setter", ["set_fit_request", "set_predict_request"])
def test_groups_are_routed_through_a_pipeline(request_setter):
    X, groups = np.zeros((4, 1)), ["b", "a", "b", "a"]
    with sklearn.config_context(enable_metadata_routing=True):
        model = getattr(gpudbscan.DBSCAN(min_samples=2), request_setter)(groups=True)
        pipeline = clone(make_pipeline(StandardScaler(), model))
        assert pipeline.fit_predict(X, groups=groups).tolist() == [0, 1, 0, 1]
        assert pipeline.predict(X, groups=groups).tolist() == [0, 1, 0, 1]


def test_groups_are_not_routed_without_a_request():
    with sklearn.config_context(enable_metadata_routing=True), pytest.raises(ValueError, match="groups"):
        make_pipeline(gpudbscan.DBSCAN()).fit_predict(np.zeros((2, 1)), groups=[0, 1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_pickled_by_version_0_1_0_predict_the_same():
    """Each case is a fitted estimator, the arguments of `predict`, and what version 0.1.0 returned for them."""
    cases = pickle.loads((Path(__file__).parent / "data" / "estimators-0.1.0.pickle").read_bytes())
    assert [model.metric for model, *_ in cases] == ["mahalanobis", "seuclidean", "geographic"]
    for model, arguments, expected in cases:
        if hasattr(model, "feature_names_in_"):
            arguments["X"] = pd.DataFrame(arguments["X"], columns=model.feature_names_in_)
        assert {-1, 0, 1} <= set(expected)
        assert model.predict(**arguments).tolist() == expected
        assert clone(model).max_cluster_size is None
        assert model.metric in repr(model) and "max_cluster_size" in model._repr_html_()

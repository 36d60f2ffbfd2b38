"""`times` and `time_eps` on every index and device, against the rules written out pair by pair."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

import gpudbscan
from gpudbscan.inputs.arrays import to_host
from tests import reference
from tests.samples import make_visits

EPS = 2.0


def compute_expected(X, times, time_eps, min_samples=5, weights=None):
    adjacency = reference.compute_adjacency(X, EPS) & reference.compute_time_adjacency(times, time_eps)
    return reference.run_dbscan(adjacency, min_samples, weights)


@pytest.mark.parametrize("kind", ["nanoseconds", "floats"])
def test_fit_matches_the_reference_with_ties_at_time_eps(backend, kind):
    X, times, time_eps = make_visits(700, kind)
    expected = compute_expected(X, times, time_eps)
    just_below = time_eps - np.timedelta64(1, "ns") if kind == "nanoseconds" else np.nextafter(time_eps, 0)
    expected_below = compute_expected(X, times, just_below)
    assert (expected[0] != expected_below[0]).any()
    for threshold, clustering in (time_eps, expected), (just_below, expected_below):
        reference.assert_same_clustering(gpudbscan.fit(X, EPS, times=times, time_eps=threshold, **backend), clustering)


@pytest.mark.parametrize("min_samples", [40, 300])
def test_whole_boxes_count_only_within_time_eps(native_backend, min_samples):
    rng = np.random.default_rng(0)
    X, times = rng.random((4000, 2)), (rng.standard_normal(4000) * 100).astype(np.int64)
    time_eps = min_samples // 15
    result = gpudbscan.fit(X, EPS, min_samples, times=times, time_eps=time_eps, **native_backend)
    reference.assert_same_clustering(result, compute_expected(X, times, time_eps, min_samples))
    assert 0 < result.core_mask.sum() < len(X)


@pytest.mark.parametrize("time_eps", [0, 3, 2**62, 2**63 - 1])
def test_integer_times_do_not_overflow(backend, time_eps):
    rng = np.random.default_rng(1)
    X = rng.integers(4, size=(300, 2)).astype(float)
    times = rng.choice([-(2**63), -(2**62), -3, 2**62, 2**63 - 8], 300) + rng.integers(8, size=300)
    adjacency = reference.compute_adjacency(X, EPS) & reference.compute_time_adjacency(times, time_eps)
    counts = gpudbscan.neighbor_counts(X, EPS, times=times, time_eps=time_eps, **backend)
    np.testing.assert_array_equal(counts, adjacency.sum(axis=1))


@pytest.mark.parametrize("time_eps", [0.0, 1e-320, 1e300])
def test_float_times_may_span_the_whole_range(native_backend, time_eps):
    rng = np.random.default_rng(2)
    X = rng.integers(4, size=(600, 2)).astype(float)
    times = rng.choice([-1.7e308, -1e300, -0.0, 0.0, 1e-320, 1.0, 1e300, 1.7e308], 600)
    result = gpudbscan.fit(X, EPS, 40, times=times, time_eps=time_eps, **native_backend)
    reference.assert_same_clustering(result, compute_expected(X, times, time_eps, 40))


@pytest.mark.parametrize("border", ["first", "nearest", "noise"])
def test_fit_and_predict_with_groups_weights_and_a_box(native_backend, border):
    X, times, time_eps = make_visits(1500)
    rng, box = np.random.default_rng(3), [9.0, 0.0]
    groups, weights = rng.integers(2, size=1500), rng.integers(3, size=1500)
    distances = reference.compute_squared_distances(X, box=box)
    adjacency = (distances <= EPS**2) & reference.compute_time_adjacency(times, time_eps) & (groups[:, None] == groups)
    old, new = slice(1200), slice(1200, None)
    labels, core_mask = reference.run_dbscan(adjacency[old, old], 5, weights[old])
    border_labels = reference.compute_border_labels(
        adjacency[:, old], labels, core_mask, distances[:, old] if border == "nearest" else None
    )
    labels = np.where(core_mask, labels, -1 if border == "noise" else border_labels[old])
    options = {"boxsize": box, "border": border, "time_eps": time_eps, **native_backend}
    result = gpudbscan.fit(X[old], EPS, sample_weight=weights[old], groups=groups[old], times=times[old], **options)
    reference.assert_same_clustering(result, (labels, core_mask))
    np.testing.assert_array_equal(result.predict(X[new], groups[new], times[new]), border_labels[new])


def test_neighborhood_functions(backend):
    X, times, time_eps = make_visits(600)
    options = {"times": times, "time_eps": time_eps, **backend}
    is_timely = reference.compute_time_adjacency(times, time_eps)
    graph = gpudbscan.radius_graph(X, EPS, **options)
    np.testing.assert_array_equal(graph.toarray() > 0, reference.compute_adjacency(X, EPS) & is_timely)
    distances = np.where(is_timely, np.sqrt(reference.compute_squared_distances(X)), np.inf)
    expected = np.sort(distances, axis=1)[:, 19]
    assert 0 < np.isinf(expected).sum() < len(X)
    np.testing.assert_allclose(gpudbscan.k_distances(X, 20, **options), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("metric", "eps"), [("cityblock", 5.5), ("cosine", 0.31), ("jaccard", 0.51), ("canberra", 5.5)]
)
def test_other_metrics(native_backend, metric, eps):
    if metric in ("jaccard", "canberra"):
        native_backend |= {"algorithm": "brute"}
    _, times, time_eps = make_visits(700)
    X = (np.random.default_rng(4).random((700, 20)) < 0.45).astype(float)
    is_timely, distances = reference.compute_time_adjacency(times, time_eps), cdist(X, X, metric)
    options = {"metric": metric, "times": times, "time_eps": time_eps, **native_backend}
    expected = reference.run_dbscan((distances <= eps) & is_timely, 3)
    assert max(expected[0]) > 1
    reference.assert_same_clustering(gpudbscan.fit(X, eps, 3, **options), expected)
    expected_distances = np.sort(np.where(is_timely, distances, np.inf), axis=1)[:, 3]
    np.testing.assert_allclose(gpudbscan.k_distances(X, 4, **options), expected_distances, atol=1e-12)


def test_sparse_rows():
    X, times, time_eps = make_visits(1500)
    result = gpudbscan.fit(csr_array(X), EPS, times=times, time_eps=time_eps)
    reference.assert_same_clustering(result, compute_expected(X, times, time_eps))
    options = {"times": times, "time_eps": time_eps}
    expected = gpudbscan.k_distances(X, 4, **options)
    np.testing.assert_array_equal(gpudbscan.k_distances(csr_array(X), 4, **options), expected)


def test_a_row_of_zeros_ranks_only_rows_within_time_eps():
    distances = gpudbscan.k_distances([[0, 0], [1, 0], [1, 0]], 2, metric="cosine", times=[0, 9, 9], time_eps=1)
    assert distances.tolist() == [np.inf, 0, 0]


def test_predict_compares_other_units_exactly(native_backend):
    seconds = np.datetime64("2024-01-01T00:00:00") + np.arange(3)
    result = gpudbscan.fit(np.zeros((3, 2)), 1, 2, times=seconds, time_eps="1.5 s", **native_backend)
    last = seconds[-1].astype("M8[ns]") + np.array([1_500_000_000, 1_500_000_001])
    days = np.array(["2024-01-01", "2024-01-02"], "M8[D]")
    for times in last, days, last:
        assert result.predict(np.zeros((2, 2)), times=times).tolist() == [0, -1]


def test_predict_in_batches_and_after_times_changed():
    X, times, time_eps = make_visits(3000)
    result = gpudbscan.fit(X, EPS, times=(fitted_times := times.copy()), time_eps=time_eps)
    fitted_times[:] = times[0]
    np.testing.assert_array_equal(result.predict(X, times=times), result.labels)
    model = gpudbscan.DBSCAN(EPS, time_eps=time_eps).fit(X, times=times)
    model.set_params(max_memory=400_000, algorithm="tree", device="cpu")
    np.testing.assert_array_equal(model.predict(X, times=times), result.labels)


def test_sweep_and_suggestion():
    X, times, time_eps = make_visits(700)
    results = gpudbscan.sweep(X, [1.0, EPS], times=times, time_eps=time_eps)
    reference.assert_same_clustering(results[1], compute_expected(X, times, time_eps))
    with pytest.raises(ValueError, match="no row has 5 rows, itself included, within time_eps=1;"):
        gpudbscan.suggest_eps(X, times=np.arange(700), time_eps=1)


def test_suggestion_from_a_sample_finds_short_visits():
    """A uniform sample would leave too few rows of each visit."""
    rng, visits = np.random.default_rng(5), np.arange(120_000) // 12
    X = rng.uniform(0, 1000, (10_000, 2))[visits] + rng.standard_normal((120_000, 2))
    result = gpudbscan.fit(X, "auto", times=visits * 10 + rng.integers(3, size=120_000), time_eps=3, device="cpu")
    assert 9500 < result.n_clusters < 10_100 and result.eps < 30


def test_summary_has_each_clusters_time_range():
    X, times, time_eps = make_visits(700)
    result = gpudbscan.fit(X, EPS, times=times, time_eps=time_eps)
    summary = result.summarize(X)
    members = [times[result.labels == label] for label in range(result.n_clusters)]
    np.testing.assert_array_equal(summary.start_times, [values.min() for values in members])
    np.testing.assert_array_equal(summary.end_times, [values.max() for values in members])


def test_estimator_pickles_plain_values():
    X, times, time_eps = make_visits(500)
    model = gpudbscan.DBSCAN(EPS, time_eps=time_eps)
    labels = model.fit_predict(X, times=times)
    np.testing.assert_array_equal(labels, compute_expected(X, times, time_eps)[0])
    pickled = pickle.dumps(model)
    assert pickled.count(b"gpudbscan") == 1
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X, times=times), labels)


def test_pipeline_routes_times():
    import sklearn
    from sklearn.pipeline import make_pipeline

    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(gpudbscan.DBSCAN(1, min_samples=2, time_eps=1).set_fit_request(times=True))
        assert pipeline.fit_predict(np.zeros((3, 1)), times=[0, 1, 5]).tolist() == [0, 0, -1]
        assert pipeline.predict(np.zeros((2, 1)), times=[2, 3]).tolist() == [0, -1]


@pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_times_on_a_gpu(request, device):
    request.getfixturevalue(f"{device}_device")
    import cupy as xp

    X, times, time_eps = make_visits(400)
    ticks, gpu_X = xp.asarray(times.view(np.int64)), xp.asarray(X)
    result = gpudbscan.fit(gpu_X, EPS, times=ticks, time_eps=int(time_eps.astype(int)), device="cuda")
    reference.assert_same_clustering(result, compute_expected(X, times, time_eps))
    np.testing.assert_array_equal(to_host(result.predict(gpu_X, times=ticks)), to_host(result.labels))


def test_unsupported_and_incomplete_calls_are_errors():
    X = np.zeros((2, 2))
    with pytest.raises(ValueError, match="do not apply to metric='precomputed'"):
        gpudbscan.fit(X, metric="precomputed", times=[0, 1], time_eps=1)
    with pytest.raises(ValueError, match="build_hierarchy does not support times"):
        gpudbscan.build_hierarchy(X, 2, times=[0, 1], time_eps=1)
    for max_memory in None, "1GB":
        with pytest.raises(ValueError, match="times needs time_eps"):
            gpudbscan.fit(X, times=[0, 1], max_memory=max_memory)
        with pytest.raises(ValueError, match="time_eps=1 needs times"):
            gpudbscan.fit(X, time_eps=1, max_memory=max_memory)
    with pytest.raises(ValueError, match="predict needs times if the fit had times"):
        gpudbscan.fit(X, times=[0, 1], time_eps=1).predict(X)
    with pytest.raises(ValueError, match="predict needs times if the fit had times"):
        gpudbscan.fit(X).predict(X, times=[0, 1])

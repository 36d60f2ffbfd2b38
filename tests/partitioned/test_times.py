"""Partitioned fits with `times`."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError
from tests import reference
from tests.partitioned.fitting import assert_same_result, fit_on_dask, fit_partitioned
from tests.samples import make_visits


@pytest.mark.parametrize("kind", ["nanoseconds", "floats"])
def test_partitions_match_the_reference(native_backend, kind):
    X, times, time_eps = make_visits(1200, kind)
    groups = np.arange(1200) % 2 if kind == "floats" else None
    adjacency = reference.compute_adjacency(X, 2) & reference.compute_time_adjacency(times, time_eps)
    adjacency &= True if groups is None else groups[:, None] == groups
    result = fit_partitioned(X, 200, eps=2, groups=groups, times=times, time_eps=time_eps, **native_backend)
    assert result.plan.parts > 5
    reference.assert_same_clustering(result, reference.run_dbscan(adjacency, 5))


@pytest.mark.parametrize("border", ["first", "nearest"])
@pytest.mark.parametrize("metric", ["euclidean", "canberra"])
def test_borders_from_several_batches_of_halos(numpy_backend, border, metric):
    rng = np.random.default_rng(0)
    X, times = rng.integers(1, 6, size=(700, 5)).astype(float), rng.integers(5, size=700)
    options = {"eps": 1.8 if metric == "euclidean" else 0.55, "min_samples": 12, "metric": metric, "border": border}
    options |= {"times": times, "time_eps": 1, **numpy_backend}
    expected = gpudbscan.fit(X, **options)
    assert expected.n_clusters > 1
    assert_same_result(fit_partitioned(X, 70, **options), expected)


def test_visits_to_one_place_are_split_by_time(numpy_backend):
    X, times = np.zeros((2000, 2)), np.random.default_rng(0).permutation(2000)
    result = fit_partitioned(X, 250, times=times, time_eps=2, **numpy_backend)
    assert result.n_clusters == 1
    assert result.plan.halo_rows <= 4 * result.plan.parts


def test_predict_and_summarize_after_a_partitioned_fit(numpy_backend):
    pd = pytest.importorskip("pandas")
    X, times, time_eps = make_visits(600)
    zoned = pd.Series(times).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    result = fit_partitioned(X, 150, eps=2, times=zoned, time_eps=time_eps, **numpy_backend)
    np.testing.assert_array_equal(result.predict(X, times=zoned), result.labels)
    assert result.summarize(X).to_pandas()["start_time"][0] == zoned[result.labels == 0].min()

    result = fit_partitioned(X, 150, eps=2, times=times, time_eps=time_eps, **numpy_backend)
    times[0] = times[1] + time_eps
    with pytest.raises(ValueError, match="times was modified after the fit"):
        result.predict(X, times=times)


def test_shuffled_dask_frame_with_a_time_zone(threaded_scheduler, numpy_backend):
    import dask.dataframe as dd
    import pandas as pd

    X, times, time_eps = make_visits(600)
    table = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "t": pd.to_datetime(times, utc=True), "row": np.arange(600)})
    frame = dd.from_pandas(table, npartitions=4).shuffle("row")
    result = fit_on_dask(frame[["x", "y"]], eps=2, times=frame["t"], time_eps=time_eps, **numpy_backend)
    labeled = frame.assign(label=result.labels, is_core=result.core_mask).compute().sort_values("row")
    adjacency = reference.compute_adjacency(X, 2) & reference.compute_time_adjacency(times, time_eps)
    labels, core_mask = reference.run_dbscan(adjacency, 5)
    np.testing.assert_array_equal(labeled["is_core"], core_mask)
    assert len(set(zip(labeled["label"][core_mask], labels[core_mask], strict=True))) == max(labels) + 1
    summary = result.summarize(frame[["x", "y"]]).to_pandas()
    assert summary["end_time"].tolist() == labeled[labeled["label"] >= 0].groupby("label")["t"].max().tolist()


def test_a_missing_time_in_a_dask_array_has_its_row(threaded_scheduler):
    import dask.array as da

    times = np.arange(400.0)
    times[321] = np.nan
    with pytest.raises(InvalidValueError, match="times is missing at row 321"):
        fit_on_dask(da.zeros((400, 2), chunks=100), times=da.from_array(times, 70), time_eps=1)

"""Dask input, on worker processes on loopback."""

import os
import signal
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, WorkerPlugin

import gpudbscan
from gpudbscan.partitioned import tasks
from tests import reference
from tests.partitioned.cases import CASES, make_blobs
from tests.partitioned.fitting import assert_same_result, fit_on_dask


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


def make_uneven_chunks(X, seed=0):
    """With an empty chunk at each end and one between, and a chunk for each column."""
    first, second = np.sort(np.random.default_rng(seed).integers(1, len(X), 2)).tolist()
    return da.from_array(X, chunks=((0, first, 0, second - first, len(X) - second, 0), 1))


WORKER_CASES = [
    "one cluster spans every partition",
    "borders between clusters of different partitions",
    "points on the splits",
    "eps is wider than a partition",
    "all points are identical",
    "small clusters are dropped",
    "one weight for all",
]


@pytest.mark.parametrize(("seed", "case"), list(enumerate(WORKER_CASES)))
def test_workers_give_the_labels_of_an_unpartitioned_fit_in_the_input_chunks(seed, case, client):
    X, options = CASES[case]
    result = fit_on_dask(chunked := make_uneven_chunks(X, seed), **options)
    assert result.plan.parts >= 4
    assert result.labels.chunks == result.core_mask.chunks == result.border_mask.chunks == chunked.chunks[:1]
    assert_same_result(result, gpudbscan.fit(X, **options))


@pytest.mark.filterwarnings("ignore:Dask currently has limited support")
def test_a_dataframe_with_weights_and_groups_in_a_periodic_box(client):
    rng, X = np.random.default_rng(0), make_blobs(900)
    table = pd.DataFrame(X, columns=["x", "y"]).assign(w=rng.random(900) * 2, g=rng.choice(["one", "two"], 900))
    frame, table = dd.from_pandas(table, npartitions=3), table[table.w > 0.2]
    frame, options = frame[frame.w > 0.2], {"eps": 0.4, "boxsize": 8}
    result = fit_on_dask(frame[["x", "y"]], sample_weight=frame.w, groups=frame.g, **options)
    assert_same_result(result, gpudbscan.fit(table[["x", "y"]], sample_weight=table.w, groups=table.g, **options))


class KillOncePlugin(WorkerPlugin):
    """Kills the first worker that is about to run a task of that name."""

    def __init__(self, task_name, marker_path):
        self.task_name, self.marker_path = task_name, marker_path

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith(self.task_name):
            try:
                self.marker_path.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_dies_during_the_fit_does_not_change_the_labels(client, tmp_path):
    X, options = CASES["blobs"]
    initial_pids = set(client.run(os.getpid).values())
    client.register_plugin(KillOncePlugin(tasks.attach_borders.__name__, tmp_path / "died"), name="die")
    result = fit_on_dask(da.from_array(X, chunks=(200, 2)), **options)
    assert_same_result(result, gpudbscan.fit(X, **options))
    client.wait_for_workers(2)
    assert (tmp_path / "died").exists() and set(client.run(os.getpid).values()) != initial_pids
    client.unregister_worker_plugin("die")


@pytest.mark.parametrize("to_dask", [make_uneven_chunks, partial(dd.from_array, chunksize=250)], ids=["array", "frame"])
def test_the_estimator_keeps_its_attributes_lazy(to_dask, threaded_scheduler):
    model, expected = gpudbscan.DBSCAN(0.35).fit(to_dask(make_blobs())), gpudbscan.DBSCAN(0.35).fit(make_blobs())
    for name in "labels_", "core_sample_indices_", "components_":
        np.testing.assert_array_equal(getattr(model, name).compute(), getattr(expected, name))
    with pytest.raises(ValueError, match="not available after a fit of Dask input"):
        model.predict(make_blobs())


def test_the_estimator_refuses_weights_that_are_all_zero(threaded_scheduler):
    with pytest.raises(ValueError, match="at least one non-zero"):
        gpudbscan.DBSCAN().fit(da.ones((9, 2)), sample_weight=da.zeros(9))


def test_the_estimator_keeps_the_column_order_of_a_geographic_frame(threaded_scheduler):
    table = pd.DataFrame(make_blobs() + np.array([120, 0]), columns=["lon", "lat"])
    expected = gpudbscan.DBSCAN("40 km", metric="geographic").fit(table)
    model = gpudbscan.DBSCAN("40 km", metric="geographic").fit(dd.from_pandas(table, npartitions=3))
    np.testing.assert_array_equal(model.components_.compute(), expected.components_)


def test_an_array_of_unknown_length_and_its_summary(threaded_scheduler):
    X, lazy = make_blobs(), da.from_array(make_blobs(), chunks=(170, 2))
    result, expected = gpudbscan.fit(lazy[lazy[:, 0] > 2], 0.35), gpudbscan.fit(X[X[:, 0] > 2], 0.35)
    reference.assert_same_clustering(result, (expected.labels, expected.core_mask))
    assert repr(result).splitlines()[:3] == repr(expected).splitlines()[:3]
    with pytest.raises(ValueError, match="not available after a fit of Dask input"):
        result.predict(X)


@pytest.mark.parametrize(
    ("X", "options", "error", "message"),
    [
        (da.ones((9, 9)), {"metric": "precomputed"}, ValueError, "cannot be partitioned"),
        (da.ones((9, 2)), {"eps": "auto"}, ValueError, "needs all the rows"),
        (da.ones(9), {}, ValueError, "must be 2-D"),
        (da.ones((0, 2)), {}, ValueError, "at least one row"),
        (da.ones((9, 2)), {"groups": da.ones(8)}, ValueError, "each of the 9 rows"),
        (da.concatenate([da.ones((700, 2)), da.full((1, 2), np.nan)]), {}, ValueError, "NaN at row 700"),
        (da.ones((9, 2)), {"max_memory": 100}, MemoryError, "at least"),
    ],
)
def test_invalid_input_is_refused(X, options, error, message, threaded_scheduler):
    with pytest.raises(error, match=message):
        gpudbscan.fit(X, **options)

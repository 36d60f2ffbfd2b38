"""Columns of one Dask DataFrame stay aligned with each other, and the labels with their rows."""

from itertools import count

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn.metrics import adjusted_rand_score

import gpudbscan
from tests.partitioned.fitting import assert_same_result

ROW_COUNT = 1200
OPTIONS = {"eps": 1, "min_samples": 2, "border": "noise"}  # without borders, row order changes only the numbering


def make_table():
    rng = np.random.default_rng(0)
    columns = {
        "row": np.arange(ROW_COUNT),
        "x": rng.uniform(0, 250, ROW_COUNT),
        "group": rng.choice(list("abcd"), ROW_COUNT),
        "weight": rng.choice([0.5, 1.0, 2.0], ROW_COUNT),
        "key": rng.integers(40, size=ROW_COUNT),
        "rank": rng.permutation(ROW_COUNT),
    }
    return pd.DataFrame(columns)


def merge_with_keys(frame):
    keys = dd.from_pandas(pd.DataFrame({"key": np.arange(35), "value": 1}), npartitions=4)
    return frame.merge(keys, on="key", broadcast=False)


OPERATIONS = {
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": merge_with_keys,
    "sort_values": lambda frame: frame.sort_values("key"),
    "set_index": lambda frame: frame.set_index("key"),
    "sample": lambda frame: frame.sample(frac=0.7),
    "filter": lambda frame: frame[frame.key > 5],
    "shuffle, filter": lambda frame: frame.shuffle("key").loc[lambda shuffled: shuffled["rank"] > 100],
    "drop_duplicates": lambda frame: frame.drop_duplicates("row", split_out=4),
}


def fit_columns(frame):
    return gpudbscan.fit(frame[["x"]], groups=frame.group, sample_weight=frame.weight, **OPTIONS)


def assert_labels_describe_their_rows(frame):
    result = fit_columns(frame)
    labeled = frame.assign(cluster=result.labels, core=result.core_mask, noise=result.noise_mask).compute()
    expected = fit_columns(labeled)
    assert result.n_clusters == expected.n_clusters > 50
    assert adjusted_rand_score(labeled.cluster, expected.labels) == 1
    np.testing.assert_array_equal(labeled.core, expected.core_mask)
    np.testing.assert_array_equal(labeled.noise, expected.noise_mask)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_labels_can_be_assigned_to_their_rows(operation, threaded_scheduler):
    assert_labels_describe_their_rows(OPERATIONS[operation](dd.from_pandas(make_table(), npartitions=8)))


@pytest.mark.parametrize("operation", ["merge", "sort_values"])
def test_labels_can_be_assigned_to_their_rows_on_workers(operation, cluster):
    with Client(cluster):
        assert_labels_describe_their_rows(OPERATIONS[operation](dd.from_pandas(make_table(), npartitions=8)))


@pytest.mark.parametrize("operation", ["sort_values", "set_index"])
def test_a_defined_row_order_gives_the_labels_of_the_computed_frame(operation, threaded_scheduler):
    frame = getattr(dd.from_pandas(make_table(), npartitions=8), operation)("rank")
    assert_same_result(fit_columns(frame), fit_columns(frame.compute()))


@pytest.fixture
def parquet_frame(tmp_path, threaded_scheduler):
    dd.from_pandas(make_table(), npartitions=8).to_parquet(tmp_path)
    return dd.read_parquet(tmp_path)


def test_selected_columns_of_a_parquet_directory(parquet_frame):
    result = gpudbscan.fit(parquet_frame[["x", "weight"]], 1)
    expected = gpudbscan.fit(make_table()[["x", "weight"]], 1)
    assert_same_result(result, expected)
    np.testing.assert_array_equal(parquet_frame.assign(cluster=result.labels).compute().cluster, expected.labels)


@pytest.mark.parametrize("operation", ["filter", "merge"])
def test_labels_of_a_parquet_directory_can_be_assigned_to_their_rows(operation, parquet_frame):
    frame = OPERATIONS[operation](parquet_frame)
    assert_labels_describe_their_rows(frame)
    result = fit_columns(frame)
    frame["cluster"] = result.labels
    narrow = frame[["row", "cluster"]].compute().sort_values("row")
    np.testing.assert_array_equal(narrow.cluster, frame.compute().sort_values("row").cluster)


def test_labels_stay_aligned_when_the_fitted_columns_are_dropped(threaded_scheduler):
    frame = dd.from_pandas(make_table()[["x", "key"]], npartitions=8).merge(
        dd.from_pandas(pd.DataFrame({"key": np.arange(40)}), npartitions=4), on="key", broadcast=False
    )
    labeled = frame.assign(cluster=gpudbscan.fit(frame, 0.9, 2).labels)[["key", "cluster"]].compute()
    keys_per_cluster = labeled[labeled.cluster >= 0].groupby("cluster").key.nunique()
    assert len(keys_per_cluster) > 50 and (keys_per_cluster == 1).all()


def test_the_estimator_keeps_the_rows_that_were_fitted(threaded_scheduler):
    frame = dd.from_pandas(make_table(), npartitions=8).shuffle("key")
    model = gpudbscan.DBSCAN(**OPTIONS).fit(frame[["x"]], groups=frame.group)
    labeled = frame.assign(cluster=model.labels_).compute()
    expected = gpudbscan.fit(labeled[["x"]], groups=labeled.group, **OPTIONS)
    assert adjusted_rand_score(labeled.cluster, expected.labels) == 1
    core_labels = model.labels_.compute()[model.core_sample_indices_.compute()]
    np.testing.assert_array_equal(labeled.set_index("x").cluster[model.components_.compute()[:, 0]], core_labels)


def test_each_block_is_computed_once(threaded_scheduler):
    seeds, blocks = count(), {}

    def make_random_block(index):
        blocks[index] = np.random.default_rng(next(seeds)).integers(0, 40, (200, 3))
        return blocks[index]

    lazy = da.concatenate([da.from_delayed(dask.delayed(make_random_block)(i), (200, 3), np.int64) for i in range(3)])
    result = gpudbscan.fit(lazy[:, :2], groups=lazy[:, 2] % 2, **OPTIONS)
    X = np.concatenate([blocks[index] for index in range(3)])
    assert_same_result(result, gpudbscan.fit(X[:, :2], groups=X[:, 2] % 2, **OPTIONS))
    assert next(seeds) == 3


@pytest.mark.filterwarnings("ignore:Dask currently has limited support")
def test_arrays_from_separate_runs_of_a_shuffle_are_refused(threaded_scheduler):
    frame = dd.from_pandas(make_table(), npartitions=8).shuffle("rank")
    with pytest.raises(ValueError, match="X and groups come from separate runs of a Dask shuffle"):
        gpudbscan.fit(frame[["x"]].values, groups=frame.key.values, **OPTIONS)
    values = frame[["x", "key"]].to_dask_array(lengths=True)
    expected = gpudbscan.fit(make_table()[["x"]], groups=make_table().key, **OPTIONS)
    assert gpudbscan.fit(values[:, :1], groups=values[:, 1], **OPTIONS).n_clusters == expected.n_clusters


def add_unseeded_noise(table):
    return table.assign(x=table.x + np.random.default_rng().random(len(table)))


def test_assigning_labels_to_other_rows_is_an_error(threaded_scheduler):
    frame = dd.from_pandas(make_table(), npartitions=8).shuffle("key")
    changing = frame.map_partitions(add_unseeded_noise)
    with pytest.raises(ValueError, match="different rows each time"):
        changing.assign(cluster=fit_columns(changing).labels).compute()
    with pytest.raises(ValueError, match="only X's own DataFrame"):
        frame.shuffle("rank").assign(cluster=fit_columns(frame).labels)

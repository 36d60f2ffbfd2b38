"""Partitioned and Dask fits accept and refuse exactly the input that an unpartitioned fit does."""

import numpy as np
import pandas as pd
import pytest

import gpudbscan
from tests.partitioned.cases import make_blobs, replace_rows
from tests.partitioned.fitting import assert_same_result, fit_on_dask, fit_partitioned

X = make_blobs()
ONES = np.ones(600)
LARGE_INTEGERS = replace_rows((X * 10).astype(np.int64), 432, 2**60 + 1)
MIXED_TABLE = pd.DataFrame({"x": X[:, 0], "time": LARGE_INTEGERS[:, 1]})

INVALID_INPUTS = {
    "NaN": (replace_rows(X, 456, np.nan), {}),
    "text": (X.astype(str), {}),
    "integer that float64 rounds": (LARGE_INTEGERS, {}),
    "integer that float64 rounds, in a table": (MIXED_TABLE, {}),
    "latitude": (replace_rows(X, 555, 91), {"metric": "geographic"}),
    "constant column": (X * [1, 0], {"metric": "seuclidean"}),
    "infinite weight": (X, {"sample_weight": replace_rows(ONES, 321, np.inf)}),
    "too few weights": (X, {"sample_weight": ONES[1:]}),
    "weight range": (X, {"sample_weight": replace_rows(ONES * 0.99, 599, -1e14), "min_samples": 1}),
    "rounding errors that add up across chunks": (
        make_blobs(20_000),
        {"sample_weight": replace_rows(np.full(20_000, 2.0**-50), 0, -(2.0**17)), "min_samples": 1},
    ),
    "missing group": (X, {"groups": replace_rows(ONES, 222, np.nan)}),
    "missing text group": (X, {"groups": ["a"] * 598 + [np.nan] * 2}),
    "numbers and text in different chunks": (X, {"groups": [1] * 300 + ["1"] * 300}),
    "eps": (X, {"eps": -1}),
    "border": (X, {"border": "last"}),
}
VALID_INPUTS = {
    "large integer groups": (X, {"groups": [5] * 300 + [2**63 + 1, 2**63 + 2] * 150}),
    "integer and float groups": (X, {"groups": [2**53 + 1] * 300 + [2.0**53] * 300}),
    "date groups": (X, {"groups": pd.Series(pd.to_datetime(np.arange(600) // 250))}),
    "large integers that float64 holds": (replace_rows(LARGE_INTEGERS, 432, 2**60), {"eps": 4}),
    "large integer weights": (X, {"sample_weight": np.full(600, 2**51 + 1), "min_samples": 5 * 2**51 + 5}),
    "nullable columns": (pd.DataFrame(X).astype("Float64"), {}),
}


@pytest.fixture(params=["local", "dask"])
def fit_in_chunks(request, numpy_backend):
    if request.param == "local":
        return lambda X, **options: fit_partitioned(X, len(X) // 6, **options, **numpy_backend)
    request.getfixturevalue("threaded_scheduler")
    import dask.array as da
    import dask.dataframe as dd

    def fit(X, **options):
        lazy = dd.from_pandas(X, npartitions=4) if isinstance(X, pd.DataFrame) else da.from_array(X, chunks=len(X) // 4)
        return fit_on_dask(lazy, **options, **numpy_backend)

    return fit


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_the_error_of_an_unpartitioned_fit(case, fit_in_chunks):
    X, options = INVALID_INPUTS[case]
    with pytest.raises((TypeError, ValueError)) as expected:
        gpudbscan.fit(X, **options)
    with pytest.raises(expected.type) as error:
        fit_in_chunks(X, **options)
    assert str(error.value) == str(expected.value)


@pytest.mark.parametrize("case", VALID_INPUTS)
def test_valid_input_gives_the_labels_of_an_unpartitioned_fit(case, fit_in_chunks):
    X, options = VALID_INPUTS[case]
    expected = gpudbscan.fit(X, **options)
    assert expected.n_clusters > 1
    assert_same_result(fit_in_chunks(X, **options), expected)


def test_column_names_decide_the_order_of_latitude_and_longitude(threaded_scheduler):
    import dask.dataframe as dd

    table = pd.DataFrame(np.random.default_rng(0).random((60_000, 2)) + np.array([120, 60]), columns=["lon", "lat"])
    options = {"eps": "400 m", "metric": "geographic", "algorithm": "tree"}
    expected = gpudbscan.fit(table[["lat", "lon"]].to_numpy(), **options)
    local_result = gpudbscan.fit(table, max_memory="3MB", **options)
    assert local_result.plan.parts > 1
    assert_same_result(local_result, expected)
    assert_same_result(gpudbscan.fit(dd.from_pandas(table, npartitions=3), **options), expected)

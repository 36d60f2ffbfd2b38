"""Distinct groups are never merged, and missing ones are refused."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.groups import merge_group_keys

X = np.zeros((3, 1))
NANOSECONDS = pd.to_datetime([1_700_000_000_000_000_001, 1_700_000_000_000_000_002, 5], utc=True)
DISTINCT_GROUPS = {
    "above int64": [2**63 + 1, 2**63 + 2, 5],
    "above uint64": [2**70 + 1, 2**70 + 2, -1],
    "integers and floats": [2**53 + 1, 2.0**53, 0.5],
    "NumPy scalars": [np.int64(2**53 + 1), np.float64(2**53), np.uint64(2**53 + 2)],
    "uint64": np.array([2**63 + 1, 2**63 + 2, 5], np.uint64),
    "decimals": [Decimal("0.10000000000000000001"), Decimal("0.1"), 0.1],
    "trailing NUL": ["a", "a\0", "b"],
    "nullable pandas": pd.Series([2**62 + 1, 2**62 + 2, 5], dtype="Int64"),
    "categorical": pd.Series([2**62 + 1, 2**62 + 2, 5], dtype="category"),
    "time zone": pd.Series(NANOSECONDS),
    "Arrow": pa.chunked_array([[2**62 + 1], [2**62 + 2, 5]]),
}
MISSING_GROUPS = {
    "NaN among text": ["a", np.nan, np.nan],
    "None": ["a", None, "b"],
    "None among numbers": [1, None, 2],
    "NA": [1, pd.NA, 2],
    "NaT": [pd.Timestamp(0), pd.NaT, pd.NaT],
    "datetime64": np.array(["2020", "NaT", "2021"], "M8[D]"),
    "decimal NaN": [Decimal(1), Decimal("NaN"), Decimal(2)],
    "masked text": np.ma.array(["a", "b", "c"], mask=[0, 1, 0]),
    "NumPy strings": np.array(["a", None, "b"], np.dtypes.StringDType(na_object=None)),
    "pandas strings": pd.Series(["a", None, "b"], dtype="string"),
    "pandas booleans": pd.Series([True, None, False], dtype="boolean"),
    "nullable pandas": pd.Series([2**62, None, 2], dtype="Int64"),
    "categorical": pd.Series(["a", None, "b"], dtype="category"),
    "Arrow": pa.array(["a", None, "b"]),
}


@pytest.mark.parametrize("case", DISTINCT_GROUPS)
def test_distinct_groups_stay_apart(case):
    result = gpudbscan.fit(X, 1, 1, groups=DISTINCT_GROUPS[case])
    assert result.labels.tolist() == result.predict(X, DISTINCT_GROUPS[case]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("case", MISSING_GROUPS)
def test_a_missing_group_is_refused(case):
    with pytest.raises(InvalidValueError, match="groups is missing at row 1"):
        gpudbscan.fit(X, 1, 1, groups=MISSING_GROUPS[case])
    with pytest.raises(InvalidValueError, match="groups is missing at row 1"):
        gpudbscan.fit(X, 1, 1, groups=["a"] * 3).predict(X, MISSING_GROUPS[case])


def test_groups_that_are_all_none_are_refused():
    with pytest.raises(InvalidValueError, match="groups is missing at row 0"):
        gpudbscan.fit(X, 1, 1, groups=[None] * 3)


@pytest.mark.parametrize("groups", [[1, "1", 1], ["a", b"a", "a"], pd.Series([1, "1", 1])])
def test_mixed_types_are_refused(groups):
    with pytest.raises(TypeError, match="all numbers or all text"):
        gpudbscan.fit(X, 1, 1, groups=groups)


def test_predict_compares_numbers_of_different_dtypes_exactly():
    result = gpudbscan.fit(X, 1, 1, groups=np.array([2**53 + 1, 2**53, 5]))
    assert result.predict(X, np.array([2.0**53, 5.0, 5.5])).tolist() == [1, 2, -1]
    assert result.predict(X, [2**53 + 1, 2**63 + 1, 5]).tolist() == [0, -1, 2]


def test_keys_of_chunks_merge_without_promotion():
    merged = merge_group_keys([np.array([-1, 2**62 + 1]), np.array([2**62 + 1, 2**62 + 2], np.uint64)])
    assert merged.tolist() == [-1, 2**62 + 1, 2**62 + 2]
    with pytest.raises(TypeError, match="all numbers or all text"):
        merge_group_keys([np.array([1]), np.array(["1"])])

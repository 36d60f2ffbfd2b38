"""Integers that float64 cannot hold are refused, in whatever container they come."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import gpudbscan
from gpudbscan.errors import InvalidValueError
from tests.partitioned.fitting import fit_partitioned

START = 1_700_000_000_000_000_000  # float64 holds it, and the next value that it holds is 256 above
TIMES = [START, START + 100, START + 200]
COLUMNS = {"value": [0.0] * 3, "time": TIMES}
ROWS = [[0, time] for time in TIMES]
FORMS = {
    "int64": lambda: np.array(ROWS),
    "negative": lambda: -np.array(ROWS),
    "uint64": lambda: np.array(ROWS, np.uint64),
    "largest int64": lambda: np.array([[0, 0], [0, 2**63 - 1]]),
    "largest uint64": lambda: np.array([[0, 0], [0, 2**64 - 1]], np.uint64),
    "lists": lambda: ROWS,
    "lists with floats": lambda: [[0.5, time] for time in TIMES],
    "least rounded integer": lambda: [[0.5, 2**53], [0.5, 2**53 + 1]],
    "above uint64": lambda: [[0, 2**70], [0, 2**70 + 1]],
    "objects": lambda: np.array(ROWS, object),
    "NumPy scalars": lambda: [[0.5, np.int64(time)] for time in TIMES],
    "decimals": lambda: [[0, Decimal(time)] for time in TIMES],
    "long double": lambda: np.array(ROWS, np.longdouble),
    "sparse": lambda: sparse.csr_array(np.array(ROWS)),
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "nullable pandas": lambda: pd.DataFrame(COLUMNS, dtype="Int64"),
    "Arrow": lambda: pa.table(COLUMNS),
    "Polars": lambda: pytest.importorskip("polars").DataFrame(COLUMNS),
}
CALLS = {
    "fit": lambda X: gpudbscan.fit(X, 10, 2),
    "predict": lambda X: gpudbscan.fit([[0, 0]], 10, 1).predict(X),
    "estimator": lambda X: gpudbscan.DBSCAN(10).fit(X),
    "estimator predict": lambda X: gpudbscan.DBSCAN(10).fit([[0, 0]]).predict(X),
}


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("form", FORMS)
def test_a_rounded_integer_is_refused(form, call):
    if form == "long double" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is float64 on this platform")
    with pytest.raises(InvalidValueError, match="subtract an offset") as caught:
        CALLS[call](FORMS[form]())
    assert (caught.value.row, caught.value.column) == (1, 1)


@pytest.mark.parametrize("convert", [np.array, list, pd.DataFrame, lambda rows: np.array(rows, object)])
@pytest.mark.parametrize("value", [0, 0.5])
def test_large_values_that_float64_holds_are_accepted(convert, value):
    X = convert([[value, START + offset] for offset in (0, 256, 1024)])
    assert gpudbscan.fit(X, 256, 2).labels.tolist() == [0, 0, -1]


def test_fractions_round_to_float64():
    assert gpudbscan.fit([[Decimal("0.1")], [Decimal(1) / 3], [Decimal(9)]], 1, 2).labels.tolist() == [0, 0, -1]


def test_a_precomputed_distance_may_be_the_largest_integer():
    distances = np.where(np.eye(2), 0, np.iinfo(np.int64).max)
    assert gpudbscan.fit(distances, 1, 1, metric="precomputed").labels.tolist() == [0, 1]


@pytest.mark.parametrize("form", ["int64", "pandas", "Arrow", "Polars"])
def test_a_partitioned_fit_refuses_a_rounded_integer(form):
    with pytest.raises(InvalidValueError, match="subtract an offset"):
        fit_partitioned(FORMS[form](), 2, eps=10)

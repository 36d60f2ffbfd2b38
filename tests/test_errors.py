"""Errors carry their data, also across processes."""

import pickle

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError, MemoryLimitError


def test_an_invalid_value_error_has_its_row_and_column():
    with pytest.raises(InvalidValueError) as caught:
        gpudbscan.fit([[0, 0], [0, 0], [0, np.nan]])
    error = pickle.loads(pickle.dumps(caught.value)).with_row_offset(10)
    assert (error.row, error.column) == (12, 1)
    assert str(error) == "X has NaN at row 12, column 1; drop or impute it"


def test_a_memory_limit_error_has_a_limit_that_works():
    X = np.arange(200.0).reshape(-1, 2)
    with pytest.raises(MemoryLimitError) as caught:
        gpudbscan.neighbor_counts(X, 1, max_memory=1000, device="cpu", algorithm="tree")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.consumer) == (str(caught.value), "the tree index")
    counts = gpudbscan.neighbor_counts(X, 1, max_memory=error.required_bytes, device="cpu", algorithm="tree")
    assert counts.tolist() == [1] * 100

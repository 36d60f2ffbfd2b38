"""`predict` gives the fit's answer or an error, and stays within `max_memory`."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import gpudbscan
from gpudbscan.errors import MemoryLimitError
from tests import reference
from tests.conftest import select_backend


def swap_two_rows(X):
    X[[3, 4]] = X[[4, 3]]


def change_one_bit(X):
    X[-1, -1] = np.nextafter(X[-1, -1], X.dtype.type(2))


MODIFICATIONS = {
    "shift": lambda X: np.add(X, 5, out=X),
    "negate": lambda X: np.negative(X, out=X),
    "shuffle": lambda X: np.random.default_rng(0).shuffle(X),
    "swap columns": lambda X: np.copyto(X, X[:, ::-1].copy()),
    "swap rows": swap_two_rows,
    "one bit": change_one_bit,
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize(("row_count", "dtype"), [(50, np.float64), (20_001, np.float32), (300_000, np.float64)])
def test_predict_refuses_an_input_that_was_modified(modification, row_count, dtype, request):
    X = np.random.default_rng(0).random((row_count, 2)).astype(dtype)
    original, result = X.copy(), gpudbscan.fit(X, 0.001, 1, **select_backend(request, "cpu-tree"))
    MODIFICATIONS[modification](X)
    with pytest.raises(ValueError, match="X was modified after the fit"):
        result.predict(original[:5])
    X[:] = original
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).predict(X[:5]), result.labels[:5])


def test_predict_refuses_a_sparse_input_that_was_modified():
    X = sparse.csr_array([[1.0, 0], [1, 0], [0, 9]])
    result = gpudbscan.fit(X, 0.5, 2)
    X.data += 5
    with pytest.raises(ValueError, match="X was modified after the fit"):
        result.predict([[1, 0]])


@pytest.mark.parametrize("name", ["X", "groups"])
def test_predict_refuses_an_input_that_was_modified_after_a_partitioned_fit(name, request):
    X, groups = np.asfortranarray(np.random.default_rng(0).random((60_000, 2))), np.arange(60_000) % 2
    result = gpudbscan.fit(X, 0.006, groups=groups, max_memory="5MB", **select_backend(request, "cpu-tree"))
    assert result.plan.parts > 1
    modified = X if name == "X" else groups
    modified[7] *= 2
    with pytest.raises(ValueError, match=f"{name} was modified after the fit"):
        result.predict(X[:50], groups[:50])
    modified[7] = modified[7] / 2
    np.testing.assert_array_equal(result.predict(X[:50], groups[:50]), result.labels[:50])


def test_later_changes_do_not_affect_predict():
    X, boxsize = np.array([[0.0], [0.1], [5], [5.1]]), np.array([10.0])
    result = gpudbscan.fit(X, 0.5, 2, boxsize=boxsize)
    boxsize *= 2
    assert result.predict([[0], [5], [9.9]]).tolist() == [0, 1, 0]
    X += 3
    assert result.predict([[0], [5], [9.9]]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("border", ["first", "nearest"])
@pytest.mark.parametrize("group_count", [1, 3])
def test_cores_that_exceed_max_memory_are_searched_in_batches(border, group_count, request):
    rng, options = np.random.default_rng(0), select_backend(request, "cpu-tree")
    X, queries = rng.integers(150, size=(3000, 2)) * 1.0, rng.integers(150, size=(1200, 2)) * 1.0
    groups, query_groups = rng.integers(group_count, size=3000), rng.integers(group_count + 1, size=1200)
    model = gpudbscan.DBSCAN(3, min_samples=2, border=border, **options).fit(X, groups=groups)
    squares, core_mask = reference.compute_squared_distances(queries, X), model.labels_ >= 0
    adjacency = (squares <= 9) & (query_groups[:, None] == groups)
    expected = reference.compute_border_labels(
        adjacency, model.labels_, core_mask, squares if border == "nearest" else None
    )
    with pytest.raises(MemoryLimitError) as refusal:
        model.set_params(max_memory=1000).predict(queries, query_groups)
    for max_memory in refusal.value.required_bytes, 300_000:
        labels = model.set_params(max_memory=max_memory).predict(queries, query_groups)
        np.testing.assert_array_equal(labels, expected)

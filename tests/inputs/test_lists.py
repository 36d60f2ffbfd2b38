"""A column of equal-length lists is a matrix, in every library and for every public function."""

import numpy as np
import pytest
from sklearn.cluster import DBSCAN

import gpudbscan
from gpudbscan.errors import InvalidValueError

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
pl = pytest.importorskip("polars")

X = np.random.default_rng(0).uniform(0, 9, (300, 3))
EXPECTED_LABELS = DBSCAN(1, min_samples=4, algorithm="kd_tree").fit(X).labels_
VARIABLE_LENGTH = {
    "pandas lists": pd.Series,
    "pandas arrays": lambda rows: pa.array(rows).to_pandas(),
    "pandas Arrow": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.array(rows).type)),
    "pandas table": lambda rows: pd.DataFrame({"vector": rows}, index=range(len(rows), 0, -1)),
    "Polars": pl.Series,
    "Polars table": lambda rows: pl.DataFrame({"vector": rows}),
    "Arrow slice": lambda rows: pa.array([[1], *rows, None])[1:-1],
    "Arrow view": lambda rows: pa.array(rows, pa.large_list_view(pa.array(rows).type.value_type)),
    "Arrow chunks": lambda rows: pa.chunked_array([pa.array(rows)[:1], pa.array(rows)[1:]]),
    "Arrow table": lambda rows: pa.table({"vector": rows}),
}
FIXED_LENGTH = {
    "Polars array": lambda rows: pl.Series(rows, dtype=pl.Array(pl.Float64, 3)),
    "Arrow fixed size": lambda rows: pa.array([[1, 1, 1], *rows], pa.list_(pa.float64(), 3))[1:],
    "Arrow tensor": lambda rows: pa.fixed_shape_tensor(pa.float64(), [3]).wrap_array(
        pa.array(rows, pa.list_(pa.float64(), 3))
    ),
}
CONTAINERS = VARIABLE_LENGTH | FIXED_LENGTH


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_fit_of_lists_is_that_of_the_matrix(container):
    column = CONTAINERS[container](X.tolist())
    result = gpudbscan.fit(column, 1, 4)
    np.testing.assert_array_equal(result.labels, EXPECTED_LABELS)
    np.testing.assert_array_equal(result.predict(column), EXPECTED_LABELS)
    estimator = gpudbscan.DBSCAN(1, min_samples=4).fit(column)
    assert estimator.n_features_in_ == 3
    np.testing.assert_array_equal(estimator.predict(column), EXPECTED_LABELS)


@pytest.mark.parametrize("container", ["pandas lists", "Arrow table"])
@pytest.mark.parametrize(
    "call",
    [
        lambda X: gpudbscan.fit(X, 1, 4, max_memory="100MB").labels,
        lambda X: gpudbscan.fit(X, 1, 4).summarize(X).centroids,
        lambda X: gpudbscan.dbscan(X, 1, min_samples=4)[1],
        lambda X: gpudbscan.sweep(X, [1], 4)[0].labels,
        lambda X: gpudbscan.suggest_eps(X, 4),
        lambda X: gpudbscan.k_distances(X, 4),
        lambda X: gpudbscan.neighbor_counts(X, 1),
        lambda X: gpudbscan.radius_graph(X, 1).toarray(),
        lambda X: gpudbscan.build_hierarchy(X, 4).extract_hdbscan().predict(X),
        lambda X: gpudbscan.HDBSCAN().fit(X).predict(X),
        lambda X: gpudbscan.plot(X, gpudbscan.fit(X, 1, 4)).get_xlim(),
    ],
)
def test_every_public_function_takes_lists(container, call):
    np.testing.assert_array_equal(call(CONTAINERS[container](X.tolist())), call(X))


@pytest.mark.parametrize(
    ("container", "row", "problem"),
    [
        *((container, None, "a null") for container in CONTAINERS),
        *((container, [1.0, None, 1.0], "NaN") for container in CONTAINERS),
        *((container, [1.0, 1.0], "a list of length 2") for container in VARIABLE_LENGTH),
        *((container, [], "an empty list") for container in VARIABLE_LENGTH),
    ],
)
def test_the_error_for_an_invalid_list_names_its_row(container, row, problem):
    rows = [[0.0, 0.0, 0.0], [1.0, 1.0, 1.0], row, [2.0, 2.0, 2.0]]
    with pytest.raises(InvalidValueError, match=f"X has {problem} at row 2"):
        gpudbscan.fit(CONTAINERS[container](rows), 1, 2)


@pytest.mark.parametrize("container", VARIABLE_LENGTH)
def test_a_large_integer_in_a_list_is_not_rounded(container):
    with pytest.raises(InvalidValueError, match="float64 cannot hold"):
        gpudbscan.fit(VARIABLE_LENGTH[container]([[2**60], [2**60 + 1]]), 0.5, 2)

"""The accepted input types, and the errors for invalid points and options."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import gpudbscan
from tests import reference

GRID = np.random.default_rng(0).integers(9, size=(300, 4))
EXPECTED = reference.run_dbscan(reference.compute_adjacency(GRID, 2), 5)
COLUMNS = {name: GRID[:, index] for index, name in enumerate("abcd")}


def make_read_only(X):
    X.flags.writeable = False
    return X


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


FORMS = {
    "Fortran order": np.asfortranarray(GRID, np.float64),
    "strided": GRID.astype(np.float64).repeat(2, axis=1)[::-1, ::2][::-1],
    "read-only": make_read_only(GRID.astype(np.float64)),
    "big-endian": GRID.astype(">f8"),
    "unaligned": np.frombuffer(b"x" + GRID.astype(np.float64).tobytes(), np.float64, offset=1).reshape(GRID.shape),
    "long double": GRID.astype(np.longdouble),
    "objects": GRID.astype(object),
    "lists": GRID.astype(np.float64).tolist(),
    "pandas": pd.DataFrame(COLUMNS, dtype=np.float64),
    "nullable pandas": pd.DataFrame(COLUMNS, dtype="Int64"),
    "Arrow": pa.table({name: column.astype(np.float64) for name, column in COLUMNS.items()}),
    "DLPack": OnlyDlpack(GRID.astype(np.float64)),
    "unmasked": np.ma.array(GRID.astype(np.float64)),
}


@pytest.mark.parametrize("form", FORMS)
def test_layouts_and_tables(backend, form):
    result = gpudbscan.fit(FORMS[form], 2, **backend)
    assert type(result.labels) is np.ndarray
    reference.assert_same_clustering(result, EXPECTED)


def test_a_polars_frame(backend):
    pl = pytest.importorskip("polars")
    reference.assert_same_clustering(gpudbscan.fit(pl.DataFrame(COLUMNS).cast(pl.Float64), 2, **backend), EXPECTED)
    with pytest.raises(ValueError, match="NaN at row 1, column 0"):
        gpudbscan.fit(pl.DataFrame({"x": [1, None]}), 1, **backend)


def test_a_memory_map(native_backend, tmp_path):
    np.save(tmp_path / "X.npy", GRID.astype(np.float64))
    reference.assert_same_clustering(gpudbscan.fit(np.load(tmp_path / "X.npy", "r"), 2, **native_backend), EXPECTED)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4"])
def test_dtypes_are_read_correctly_at_their_extreme_values(native_backend, dtype):
    X, eps = GRID.astype(dtype), 2.0
    if X.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        X[100:200] = min(limits.max, 2**53) - X[100:200]
        X[200:] += X.dtype.type(max(limits.min, -(2**53)))
    elif X.dtype.kind == "f":
        X, eps = (X - 4) * np.finfo(dtype).smallest_normal / 2, float(np.finfo(dtype).smallest_normal)
    else:
        X, eps = GRID > 6, 0.5
    reference.assert_same_clustering(
        gpudbscan.fit(X, eps, 3, **native_backend), reference.run_dbscan(reference.compute_adjacency(X, eps), 3)
    )


def test_torch_input_gives_torch_results():
    torch = pytest.importorskip("torch")
    for X in torch.tensor(GRID, dtype=torch.float32, requires_grad=True), torch.tensor(GRID, dtype=torch.bfloat16):
        result = gpudbscan.fit(X, 2)
        reference.assert_same_clustering(result, EXPECTED)
        outputs = result.labels, result.border_mask, result.sizes, result.predict(X), gpudbscan.k_distances(X, 2)
        assert all(isinstance(output, torch.Tensor) for output in outputs)
        assert isinstance(gpudbscan.DBSCAN(2).fit(X).components_, torch.Tensor)


def make_points_with_value(value, row=17, column=2, row_count=30):
    X = np.zeros((row_count, 3))
    X[row, column] = X[-1, 0] = value
    return X


INVALID_POINTS = [
    (make_points_with_value(np.nan), ValueError, "NaN at row 17, column 2"),
    (make_points_with_value(-np.inf), ValueError, "infinity at row 17, column 2"),
    (make_points_with_value(np.nan, 199_000, 1, 200_000), ValueError, "NaN at row 199000, column 1"),
    (sparse.csr_array(make_points_with_value(np.inf)), ValueError, "infinity at row 17, column 2"),
    (np.ma.masked_equal(make_points_with_value(1), 1), ValueError, "NaN at row 17, column 2"),
    (pd.DataFrame({"x": [1, None]}, dtype="Int64"), ValueError, "NaN at row 1, column 0"),
    ([[1, None]], ValueError, "NaN at row 0, column 1"),
    (np.zeros((0, 2)), ValueError, "at least one row and one column"),
    (np.zeros((2, 0)), ValueError, "at least one row and one column"),
    (np.zeros(5), ValueError, r"X.reshape\(-1, 1\)"),
    (np.zeros((2, 2, 2)), ValueError, "must be 2-D"),
    (None, ValueError, "must be 2-D"),
    ([[1, 2], [3]], ValueError, "equal lengths"),
    (np.zeros((2, 2), complex), TypeError, "complex numbers; pass real"),
    ([["1", "2"]], TypeError, "text; pass real"),
    (pd.DataFrame({"x": [1.0], "name": ["a"]}), TypeError, "text"),
    (np.zeros((2, 2), "M8[s]"), TypeError, "dates"),
    (np.broadcast_to(0.0, (2**31, 2)), ValueError, "the limit for one array is 1,000,000,000"),
]


@pytest.mark.parametrize(("X", "error", "message"), INVALID_POINTS)
def test_invalid_points(X, error, message):
    with pytest.raises(error, match=message):
        gpudbscan.neighbor_counts(X, 1)
    if getattr(X, "shape", (0,))[0] < 2**31:  # `fit` partitions those
        with pytest.raises(error, match=message):
            gpudbscan.fit(X)


INVALID_OPTIONS = [
    *[({"eps": eps}, "eps must be positive and finite") for eps in (0, -1, np.nan, np.inf)],
    *[({"eps": eps}, "eps must be between .* Rescale") for eps in (1e-151, 1e151, 10**400)],
    *[({"eps": eps}, "eps must be a number") for eps in ("2 km", None, True, [1])],
    *[({"min_samples": count}, "min_samples must be") for count in (0, 2.5, "5", True)],
    ({"eps": "5 parsec", "metric": "geographic"}, "in cm, m, km, mi, ft; got '5 parsec'"),
    ({"eps": 1e100, "metric": "minkowski", "p": 5}, "out of float64's range"),
    ({"eps": "auto", "min_samples": 9}, "min_samples=9 is more than the 3 rows"),
    ({"min_cluster_size": 0}, "min_cluster_size must be at least 1"),
    ({"device": "gpu"}, "device must be"),
    ({"algorithm": "grid"}, "algorithm must be one of"),
    ({"border": "last"}, "border must be one of"),
    ({"progress": "yes"}, "progress must be one of"),
    ({"n_jobs": 0}, "n_jobs must be"),
    ({"max_memory": "lots"}, "max_memory must be"),
    ({"metric": "euclid"}, "metric must be a callable or one of .*euclidean"),
    ({"metric": "minkowski", "p": 0}, "p must be above 0"),
    ({"metric_params": {"w": [1, 1]}}, r"takes nothing in metric_params; got \['w'\]"),
    ({"metric": "minkowski", "metric_params": {"w": [1]}}, r"w must be finite and have shape \(2,\)"),
    ({"metric": "seuclidean", "metric_params": {"V": [1, 0]}}, "column 1 has variance 0"),
    ({"metric": "mahalanobis", "metric_params": {"VI": [[1, 0], [0, -1]]}}, "positive semi-definite"),
    ({"metric": "mahalanobis", "metric_params": {"V": [[1, 1], [1, 1]]}}, "has an inverse"),
    ({"metric": "haversine"}, "look like degrees"),
    ({"metric": "geographic"}, r"latitude 100 at row 2; .* \(latitude, longitude\)"),
    ({"metric": "precomputed"}, "a column for each of the 3 points"),
    ({"metric": "cosine", "boxsize": 1}, "boxsize needs"),
    ({"boxsize": [1, 2, 3]}, r"boxsize must be finite and have shape \(2,\)"),
    ({"boxsize": -1}, "boxsize must be a length"),
    ({"metric": "canberra", "algorithm": "tree"}, "the tree engine cannot take metric='canberra'"),
    ({"metric": "yule", "device": "cuda"}, "runs only on the CPU"),
    ({"sample_weight": [1, 2]}, "one value for each of the 3 rows"),
    ({"sample_weight": [1, np.nan, 1]}, "sample_weight is nan at row 1"),
    ({"sample_weight": [1, -1e30, 1]}, "too large to add exactly"),
    ({"groups": [1, np.nan, 1]}, "groups is missing at row 1"),
    ({"groups": ["a", 1, "b"]}, "all numbers or all text"),
]


@pytest.mark.parametrize(("options", "message"), INVALID_OPTIONS)
def test_invalid_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gpudbscan.fit([[48.85, 2.35], [48.86, 2.35], [100, 3]], **options)


def test_invalid_sparse_and_precomputed_input():
    with pytest.raises(ValueError, match="sparse X needs metric"):
        gpudbscan.fit(sparse.eye_array(3), metric="chebyshev")
    with pytest.raises(ValueError, match=r"negative; got -1\.0 at row 0, column 1"):
        gpudbscan.fit([[0, -1.0], [1, 0]], metric="precomputed")


def test_invalid_queries():
    with pytest.raises(ValueError, match="X has 3 columns, and the fit had 4"):
        gpudbscan.fit(GRID, 2).predict(GRID[:, :3])
    with pytest.raises(ValueError, match="predict needs groups"):
        gpudbscan.fit(GRID, 2, groups=GRID[:, 0]).predict(GRID)
    with pytest.raises(ValueError, match="at most the 300 rows"):
        gpudbscan.k_distances(GRID, 301)

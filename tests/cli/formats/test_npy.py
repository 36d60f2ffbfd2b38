"""NumPy arrays, compared with scikit-learn's labels."""

import numpy as np
import pytest

from gpudbscan.cli.formats.npy import NpyReader
from gpudbscan.cli.messages import InputError
from tests.cli.formats.points import OPTIONS, X, compute_expected


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 256)


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4"), (X * 2).astype(np.uint8), X[:, 0] * 30])
def test_npy_gives_labels_or_labeled_rows(run, array):
    np.save("in.npy", array)
    points = array.reshape(300, -1)
    run(f"fit in.npy {OPTIONS} -o out.npy")
    assert np.load("out.npy").tolist() == compute_expected(points)[0]
    run(f"fit in.npy {OPTIONS} -o out.csv")
    written = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=range(points.shape[1]), ndmin=2)
    np.testing.assert_array_equal(written.astype(array.dtype), points)


def test_npy_columns_are_chosen_by_position(run):
    np.save("in.npy", X)
    run(f"fit in.npy {OPTIONS} --columns 3,1 -o out.npy")
    assert np.load("out.npy").tolist() == compute_expected(X[:, [2, 0]])[0]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.where(X[299, 1] == X, np.nan, X), "row 300, column column2: nan is not a finite number"),
        (np.zeros((2, 2, 2)), "one row for each point"),
        (np.array([["a"]]), "save real numbers"),
        (np.array([{}]), "cannot read in.npy"),
        (np.zeros((0, 2)), "no rows"),
    ],
)
def test_an_invalid_array_is_refused(run, array, message):
    np.save("in.npy", array)
    assert message in run("fit in.npy --eps 1", status=1).err


def test_arrays_appended_to_one_file_are_refused(run):
    with open("in.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    assert "after its first array" in run("fit in.npy --eps 1", status=1).err


def test_skipped_rows_are_not_validated_and_errors_count_them(tmp_path):
    array = X.copy()
    array[[0, 200], [0, 1]] = np.nan
    np.save(tmp_path / "in.npy", array)
    reader = NpyReader(tmp_path / "in.npy", "in.npy")
    reader.skip_rows(np.arange(300) < 100, "first reason")
    with pytest.raises(InputError, match="row 201, column column2"):
        reader.read_numeric_columns([0, 1])
    reader.skip_rows(np.arange(300) == 200, "second reason")
    np.testing.assert_array_equal(reader.read_numeric_columns([0, 1]), np.delete(X, [*range(100), 200], 0)[:, :2])

""".npz archives as input."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from tests.cli.formats.points import OPTIONS, X, compute_expected, compute_expected_with_skipped_rows

pq = pytest.importorskip("pyarrow.parquet")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("points", [X, np.asfortranarray(X), X.astype(">f4")], ids=["C", "Fortran", "big-endian"])
def test_arrays_of_one_length_are_columns(run, monkeypatch, save, points):
    monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 200)
    others = {"name": np.array(["a\0b", "é"] * 150), "time": np.arange(300).astype("M8[ms]")}
    save("in.npz", points=points, **others)
    run(f"fit in.npz {OPTIONS} --where 'points[3] > 1' -o out.parquet")
    table = pq.read_table("out.parquet").to_pydict()
    assert (table.pop("cluster"), table.pop("kind")) == compute_expected_with_skipped_rows(points, points[:, 2] <= 1)
    assert table == {name: values.tolist() for name, values in {"points": points, **others}.items()}


def test_columns_selects_among_arrays_of_different_lengths(run):
    np.savez("in.npz", train=X[:200], test=X[200:], scale=2.0)
    assert "train (200, 3), test (100, 3). Name the points with --columns" in run("fit in.npz", status=1).err
    assert "Ignoring train, scale" in run(f"fit in.npz --columns test {OPTIONS} -o out.npy").err
    assert np.load("out.npy").tolist() == compute_expected(X[200:])[0]
    assert "cannot keep train, scale" in run("fit in.npz --columns test -o out.csv", status=1).err


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_an_object_array_is_never_loaded(run):
    objects = np.array([CreatesFileWhenUnpickled()] * 300)
    np.savez("in.npz", points=X, objects=objects)
    assert "Ignoring objects" in run(f"fit in.npz {OPTIONS}").err
    np.savez("in.npz", objects=objects)
    assert "objects (object, (300,))" in run(f"fit in.npz {OPTIONS}", status=1).err
    assert not Path("unpickled").exists()


def test_a_sparse_matrix_a_corrupt_archive_and_npz_output_are_errors(run, write):
    scipy.sparse.save_npz("sparse.npz", scipy.sparse.csr_array(X))
    assert "SciPy sparse matrix" in run("fit sparse.npz", status=1).err
    np.savez("in.npz", X)
    assert "only an input format" in run("fit in.npz -o out.npz", status=1).err
    write(Path("in.npz").read_bytes().replace(X[250].tobytes(), bytes(24)), "corrupt.npz")
    assert "CRC" in run("fit corrupt.npz --eps 1", status=1).err

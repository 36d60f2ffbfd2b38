"""The table of file formats. A format is one entry here and one module, which is imported only when it is used.

The module defines two functions:

- `open_reader(path, name, args) -> TableReader`. `name` is the input as the user gave it, and `path` is a regular file.
- `prepare_writer(reader, output) -> Writer`, which runs before the fit. It raises `InputError` if the file `output`
  cannot keep everything that `reader` holds. The writer gets a `Labeling` and a buffered binary file, which
  is readable and seekable unless it is standard output.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import BinaryIO, NamedTuple

from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.messages import InputError

STANDARD_STREAM = "-"

Writer = Callable[[Labeling, BinaryIO], None]


class FileFormat(NamedTuple):
    module_name: str  # in this package
    suffixes: tuple[str, ...]
    signature: bytes | None = None  # the first bytes, which identify a stream or a file with another suffix
    head_pattern: bytes | None = None  # a regular expression for the same purpose, which may match text too

    def load_module(self) -> ModuleType:
        return import_module(f"{__package__}.{self.module_name}")


TEXT = FileFormat(module_name="text", suffixes=(".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz"))
PARQUET = FileFormat(module_name="parquet", suffixes=(".parquet", ".pq", ".geoparquet"), signature=b"PAR1")
GEOJSON = FileFormat(module_name="geojson", suffixes=(".geojson",))
FORMATS = (
    TEXT,
    PARQUET,
    FileFormat(module_name="npy", suffixes=(".npy",), signature=b"\x93NUMPY"),
    FileFormat(module_name="las", suffixes=(".las", ".laz"), signature=b"LASF"),
    FileFormat(module_name="ply", suffixes=(".ply",), head_pattern=rb"ply\r?\n(format|comment) "),
    FileFormat(module_name="pcd", suffixes=(".pcd",), head_pattern=rb"(#.*\n)*(VERSION .*\n)?FIELDS .*\nSIZE "),
    FileFormat(module_name="npz", suffixes=(".npz",), head_pattern=rb"(?s)PK\x03\x04.{26}[^\x00]*\.npy"),
    FileFormat(module_name="geopackage", suffixes=(".gpkg",)),
    GEOJSON,
)
# Other suffixes are read as delimited text. These never are, even if the first bytes could be text.
UNSUPPORTED_SUFFIXES = {
    *(".bin", ".raw", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".h5", ".hdf5", ".nc", ".mat", ".pkl"),
    *(".json", ".jsonl", ".ndjson", ".geojsonl", ".xml", ".html", ".yaml", ".xls", ".xlsx", ".ods"),
    *(".shp", ".fgb", ".gpx", ".kml", ".kmz", ".e57", ".obj"),
    *(".sqlite", ".db", ".duckdb", ".zip", ".tar", ".bz2", ".xz", ".zst"),
}


def find_format(name: str) -> FileFormat | None:
    """Return the format that the suffix of `name` selects, in any letter case."""
    if name == STANDARD_STREAM:
        return TEXT
    return next((file_format for file_format in FORMATS if name.lower().endswith(file_format.suffixes)), None)


def get_output_format(name: str) -> FileFormat:
    if file_format := find_format(name):
        return file_format
    raise InputError(
        f"{name} has no suffix of an output format; end its name in {format_suffixes()}, or pass - for standard output"
    )


def format_suffixes() -> str:
    return ", ".join(suffix for file_format in FORMATS for suffix in file_format.suffixes)

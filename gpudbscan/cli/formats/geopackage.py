"""Reads and writes one layer of a GeoPackage, through pyogrio.

From a GeoPackage, the output is a copy of the whole database with two more columns, so it keeps every other layer,
style and constraint. From any other format, a value that GDAL would change is refused before the fit.
"""

import os
import shutil
import sqlite3
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyogrio

from gpudbscan.cli.formats.cells import decode_array, is_text_type
from gpudbscan.cli.formats.features import FeatureReader, FeatureSource, check_geometries, encode_wkb, find_unused_name
from gpudbscan.cli.formats.geometry import get_extension
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.formats.text_values import UnsupportedValueError
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.inputs.crs import parse_crs

SQLITE_SIGNATURE = b"SQLite format 3\0"
UNDEFINED_CRS_NAMES = ("Undefined geographic SRS", "Undefined Cartesian SRS")  # the format's ids 0 and -1
DECLARED_GEOMETRY_TYPES = ({"Point"}, {"Point Z"})  # any other layer is declared as holding every type
TIME_ZONE_SUFFIX = r"(Z|[-+]\d\d:?\d\d)$"
DAY_RANGE = -719_162, 2_932_896  # since 1970: the years 1 to 9999


class GeoPackageReader(FeatureReader):
    """The columns are the primary key, the fields and the geometry."""

    def __init__(self, path: Path, name: str, layer: str | None, default_crs: str | None) -> None:
        super().__init__(path.absolute(), name)
        with translate_read_errors(name, "GeoPackage"):
            self.table_names = _list_tables(self.path)
            self.layer = self._select_layer(layer)
            info = pyogrio.read_info(self.path, layer=self.layer, force_feature_count=True)
        self.key_name = info["fid_column"]
        self.row_count = info["features"]
        if not self.row_count:
            self.raise_empty_error()
        self.column_names = [*filter(None, [self.key_name]), *info["fields"], info["geometry_name"]]
        is_defined = info["crs"] and parse_crs(info["crs"]).name not in UNDEFINED_CRS_NAMES
        self.declare_geometry(info["crs"] if is_defined else default_crs)
        self._time_types: dict[str, pa.DataType] = {}
        if time_names := [
            name for name, kind in zip(info["fields"], info["ogr_types"], strict=True) if kind == "OFTDateTime"
        ]:
            self._time_types = self._find_time_types(time_names)

    def _select_layer(self, requested: str | None) -> str:
        layers = [name for name, geometry_type in pyogrio.list_layers(self.path) if geometry_type is not None]
        if requested in layers or (requested is None and len(layers) == 1):
            return str(requested or layers[0])
        if not layers:
            raise InputError(f"{self.name} has no layer with geometry")
        raise InputError(f"select a layer of {self.name} with --layer: {format_column_names(layers)}")

    def _find_time_types(self, names: list[str]) -> dict[str, pa.DataType]:
        """GDAL would take a time without a zone for UTC. A field that mixes both kinds stays text."""
        has_zone: dict[str, set[bool]] = {name: set() for name in names}
        for batch in self._read_batches(names):
            for name in names:
                texts = batch.column(name).drop_null()
                has_zone[name].update(pc.match_substring_regex(texts, TIME_ZONE_SUFFIX).unique().to_pylist())
        return {
            name: pa.timestamp("ms", "UTC" if True in kinds else None)
            for name, kinds in has_zone.items()
            if len(kinds) < 2
        }

    def _read_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with (
            translate_read_errors(self.name, "GeoPackage"),
            pyogrio.open_arrow(
                self.path,
                layer=self.layer,
                columns=names,
                read_geometry=self.column_names[-1] in names,
                return_fids=bool(self.key_name),
                use_pyarrow=True,
                datetime_as_string=True,
            ) as (_, batches),
        ):
            for batch in filter(len, batches):
                arrays = [batch.column(name) for name in names]
                for index, name in enumerate(names):
                    if name in self._time_types:
                        arrays[index] = arrays[index].cast(self._time_types[name])
                    elif name == self.column_names[-1]:
                        arrays[index] = decode_array(arrays[index])
                yield pa.record_batch(arrays, names)
        self.check_unchanged()

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        if columns is not None:
            return self._read_batches([self.column_names[column] for column in columns])
        return (self.finish_batch(batch, None) for batch in self._read_batches(self.column_names))

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        super().check_convertible(output, keeps_metadata)
        if other_names := [name for name in self.table_names if name != self.layer]:
            print_to_stderr(
                f"The output has only the layer {format_column_names([self.layer])} of {self.name}, and lacks "
                f"{format_column_names(other_names)}; .gpkg keeps every layer."
            )


def _connect_read_only(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True))


def _list_tables(path: Path) -> list[str]:
    """Return the vector, attribute and raster layers. SQLite rejects any other file that GDAL would open."""
    with _connect_read_only(path) as database:
        return [name for (name,) in database.execute("SELECT table_name FROM gpkg_contents")]


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def open_reader(path: Path, name: str, args: Namespace) -> GeoPackageReader:
    return GeoPackageReader(path, name, layer=args.layer, default_crs=args.crs)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if isinstance(reader, GeoPackageReader):
        with _connect_read_only(reader.path) as database:
            views = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'view'")]
        if reader.layer in views:
            raise InputError(f"the layer {reader.layer!r} is a view, which cannot get columns; write .parquet instead")
        _check_replaced_layers(output, reader.table_names)
        return partial(_write_database, partial(_copy_with_labels, reader))
    source = FeatureSource(reader, output)
    layer = Path(output).stem
    if layer.lower().startswith(("gpkg", "sqlite_")) or not layer[:1].isalnum():  # GDAL refuses such names
        layer = f"points_{layer}"
    _check_replaced_layers(output, [layer])
    type_names = check_geometries(source.reader, output)
    source.check_attributes(_convert_values, fold_name=str.casefold)
    geometry_type = type_names.pop() if type_names in DECLARED_GEOMETRY_TYPES else "Unknown"
    return partial(_write_database, partial(_create_layer, source, layer, geometry_type))


def _check_replaced_layers(output: str, new_names: list[str]) -> None:
    """Other programs add a layer to an existing GeoPackage, so its owner may not expect the file to be replaced."""
    path = Path(os.path.realpath(output))
    if not path.exists():
        return
    with path.open("rb") as file:
        if file.read(len(SQLITE_SIGNATURE)) != SQLITE_SIGNATURE:
            return
    journal = path.with_name(f"{path.name}-wal")
    if journal.exists() and journal.stat().st_size:  # SQLite would apply it to the new file
        raise InputError(f"{output} is open in another program; close it there, or use another name")
    with translate_read_errors(output, "GeoPackage"):
        lost_names = [name for name in _list_tables(path) if name not in new_names]
    if lost_names:
        raise InputError(
            f"replacing {output} would lose its layers {format_column_names(lost_names)}; remove it or use another name"
        )


def _write_database(create: Callable[[Labeling, Path], None], labeling: Labeling, file: BinaryIO) -> None:
    """SQLite writes only to a path."""
    with tempfile.TemporaryDirectory(prefix="gpudbscan-") as directory:
        path = Path(directory, "output.gpkg")
        create(labeling, path)
        with path.open("rb") as database_file:
            shutil.copyfileobj(database_file, file)


def _copy_with_labels(reader: GeoPackageReader, labeling: Labeling, path: Path) -> None:
    table, key, cluster, kind = map(
        _quote_identifier, (reader.layer, reader.key_name, labeling.cluster_name, labeling.kind_name)
    )
    with _connect_read_only(reader.path) as original, closing(sqlite3.connect(path)) as database:
        original.backup(database)
        # The spatial index's update triggers call functions that only GDAL defines, and others could change values.
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ? COLLATE NOCASE"
        triggers = database.execute(query, [reader.layer]).fetchall()
        for name, _ in triggers:
            database.execute(f"DROP TRIGGER {_quote_identifier(name)}")
        database.execute(f"ALTER TABLE {table} ADD COLUMN {cluster} INTEGER")
        database.execute(f"ALTER TABLE {table} ADD COLUMN {kind} TEXT")
        probability = _quote_identifier(labeling.probability_name)
        if labeling.probabilities is not None:
            database.execute(f"ALTER TABLE {table} ADD COLUMN {probability} REAL")
        removed_keys = []
        for batch, rows in labeling.iterate_batches_with_slices(reader.iterate_batches([0])):
            keys = batch.column(0).to_numpy()
            kinds = np.array(labeling.kind_names)[labeling.kind_codes[rows]]
            values = zip(labeling.labels[rows].tolist(), kinds.tolist(), keys.tolist(), strict=True)
            database.executemany(f"UPDATE {table} SET {cluster} = ?, {kind} = ? WHERE {key} = ?", values)
            if labeling.probabilities is not None:
                pairs = zip(labeling.probabilities[rows].tolist(), keys.tolist(), strict=True)
                database.executemany(f"UPDATE {table} SET {probability} = ? WHERE {key} = ?", pairs)
            if labeling.kept_mask is not None:
                removed_keys += keys[~labeling.kept_mask[rows], None].tolist()
        for _, definition in triggers:
            database.execute(definition)
        # The delete triggers maintain the spatial index and the feature count.
        if removed_keys:
            database.executemany(f"DELETE FROM {table} WHERE {key} = ?", removed_keys)
        database.commit()
        database.execute("PRAGMA journal_mode = DELETE")  # everything is then in the one file


def _create_layer(source: FeatureSource, layer: str, geometry_type: str, labeling: Labeling, path: Path) -> None:
    geometry_name = find_unused_name("geom", source.attribute_names)
    key_name = find_unused_name("fid", source.attribute_names)  # GDAL would sort the rows by a column of this name
    batches = (
        pa.record_batch(
            [*map(_convert_values, attributes.columns, attributes.schema), encode_wkb(geometries)],
            [*attributes.schema.names, geometry_name],
        )
        for attributes, geometries in source.iterate_features(labeling)
    )
    first_batch = next(batches)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(first_batch.schema, chain([first_batch], batches)),
            path,
            layer=layer,
            driver="GPKG",
            geometry_name=geometry_name,
            geometry_type=geometry_type,
            crs=source.crs and parse_crs(source.crs).wkt,
            layer_options={"FID": key_name, "GEOMETRY_NAME": geometry_name},
        )
    with _connect_read_only(path) as database:
        (row_count,) = database.execute(f"SELECT count(*) FROM {_quote_identifier(layer)}").fetchone()
    if row_count != labeling.output_row_count:
        raise RuntimeError(f"GDAL wrote {row_count:,} of {labeling.output_row_count:,} rows")


def _convert_values(cells: pa.Array, field: pa.Field) -> pa.Array:
    """Return `cells` in a type that GDAL stores exactly, or raise UnsupportedValueError."""
    if isinstance(cells.type, pa.JsonType):
        return cells
    if extension_name := get_extension(field)[0]:
        raise UnsupportedValueError(f"values of type {extension_name}")
    cells = decode_array(cells)
    data_type = cells.type
    if pa.types.is_null(data_type):
        return cells.cast(pa.string())
    if is_text_type(data_type):
        if pc.match_substring(cells, "\0").true_count:
            raise UnsupportedValueError("text with a NUL character")
    elif pa.types.is_floating(data_type):
        if pc.is_nan(cells.cast(pa.float64())).true_count:
            raise UnsupportedValueError("NaN")  # SQLite stores it as null
    elif pa.types.is_uint64(data_type):
        return _cast_exactly(cells, pa.int64(), "integers of 2**63 or more")
    elif pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        is_date = pa.types.is_date(data_type)
        # GDAL drops the zone of a timestamp unless it is UTC.
        stored_type = pa.date32() if is_date else pa.timestamp("ms", data_type.tz and "UTC")
        cells = _cast_exactly(cells, stored_type, "times with fractions of a millisecond")
        days = cells.drop_null().to_numpy(zero_copy_only=False).astype("datetime64[D]").view(np.int64)
        if ((days < DAY_RANGE[0]) | (days > DAY_RANGE[1])).any():
            raise UnsupportedValueError("dates outside the years 1 to 9999")
        ticks = np.zeros(0) if is_date else cells.drop_null().cast(pa.int64()).to_numpy()
        if (ticks[ticks < 0] % 1000).any():  # GDAL writes another time for these
            raise UnsupportedValueError("times before 1970 with fractions of a second")
    elif not (pa.types.is_integer(data_type) or data_type in (pa.bool_(), pa.binary(), pa.large_binary())):
        raise UnsupportedValueError(f"values of type {data_type}")
    return cells


def _cast_exactly(cells: pa.Array, data_type: pa.DataType, description: str) -> pa.Array:
    try:
        return cells.cast(data_type)
    except pa.ArrowInvalid as error:
        raise UnsupportedValueError(description) from error

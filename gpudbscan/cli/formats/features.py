"""What GeoPackage and GeoJSON share: a table with one geometry column, read from or written for any other format."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from gpudbscan.cli.formats.cells import ArrowReader, decode_array
from gpudbscan.cli.formats.geometry import decode_geometries, make_geoparquet_metadata, read_geoparquet_metadata
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.formats.text_values import UnsupportedValueError
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr

WKT_DECIMALS = 400  # enough for any float64; GEOS prints only the digits that identify the value


class FeatureReader(ArrowReader):
    """Its last column is WKB, which its batches declare as GeoParquet does. For text output, that column is WKT."""

    _yields_wkt = False

    def declare_geometry(self, crs: str | None) -> None:
        self._metadata = make_geoparquet_metadata(self.column_names[-1], crs)

    def finish_batch(self, batch: pa.RecordBatch, columns: Sequence[int] | None) -> pa.RecordBatch:
        """Turn a batch of all the columns into what `iterate_batches` yields."""
        if columns is not None:
            return batch.select(list(columns))
        if self._yields_wkt:
            geometries, _ = decode_geometries(batch.columns[-1])
            texts = pa.array(shapely.to_wkt(geometries, rounding_precision=WKT_DECIMALS), pa.string())
            batch = batch.set_column(batch.num_columns - 1, self.column_names[-1], texts)
        return batch.replace_schema_metadata(self._metadata)

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        if not keeps_metadata:
            check_geometries(self, output)
            self._yields_wkt = True
            print_to_stderr(f"Text has no metadata, so the output lacks the CRS of {self.name}; .parquet keeps it.")


class FeatureSource:
    """The rows of any table as attributes and Shapely geometries, from its geometry column or its coordinates."""

    def __init__(self, reader: TableReader, output: str) -> None:
        if not isinstance(reader, ArrowReader) or not (reader.geometry or reader.point_columns):
            raise InputError(
                f"{output} needs a geometry column, or a table with 2 or 3 coordinate columns, and {reader.name} "
                "has neither; write .parquet, .csv or .npy instead"
            )
        reader.check_convertible(output, keeps_metadata=True)
        self.reader, self.output = reader, output
        self.crs = reader.geometry.crs if reader.geometry else reader.point_crs
        schema = reader.read_first_batch().schema
        omitted_columns = []
        if reader.geometry:
            # GeoParquet's bounding box column is an index of the geometry, not an attribute.
            declared = read_geoparquet_metadata(schema).get("columns", {})
            covering = declared.get(schema.names[reader.geometry.column], {}).get("covering", {}).get("bbox", {})
            box_names = {path[0] for path in covering.values()}
            omitted_columns = [reader.geometry.column, *map(schema.get_field_index, box_names)]
        self.attribute_columns = [column for column in range(len(schema)) if column not in omitted_columns]
        self.attribute_names = [reader.column_names[column] for column in self.attribute_columns]

    def check_attributes(self, convert: Callable[[pa.Array, pa.Field], Any], fold_name: Callable[[str], str]) -> None:
        """Raise InputError if names collide after `fold_name`, or if `convert` raises UnsupportedValueError."""
        reader = self.reader
        name_counts = Counter(map(fold_name, self.attribute_names))
        if repeated := [name for name in self.attribute_names if name_counts[fold_name(name)] > 1]:
            raise InputError(f"{self.output} needs distinct column names; got {format_column_names(repeated)}")
        for batch in reader.iterate_batches(self.attribute_columns) if self.attribute_columns else ():
            for name, field, cells in zip(self.attribute_names, batch.schema, batch.columns, strict=True):
                try:
                    convert(cells, field)
                except UnsupportedValueError as error:
                    raise InputError(
                        f"column {format_column_names([name])} of {reader.name} holds {error}, which {self.output} "
                        "cannot represent; write .parquet instead"
                    ) from error

    def iterate_features(self, labeling: Labeling) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield the attributes, which end with the new columns, and the geometries."""
        column_count = len(self.reader.column_names)
        names = [*self.attribute_names, *labeling.numeric_columns]
        for batch in labeling.iterate_batches(labeling.exact_parsed_columns):
            attributes = batch.select([*self.attribute_columns, *range(column_count, batch.num_columns)])
            fields = [field.with_name(name) for field, name in zip(attributes.schema, names, strict=True)]
            yield pa.record_batch(attributes.columns, schema=pa.schema(fields)), self._get_geometries(batch)

    def _get_geometries(self, batch: pa.RecordBatch) -> np.ndarray:
        reader = self.reader
        if reader.geometry:
            return decode_geometries(decode_array(batch.column(reader.geometry.column)))[0]
        points = np.column_stack(
            [reader.convert_to_numbers(decode_array(batch.column(axis)), axis) for axis in reader.point_columns or ()]
        ).astype(np.float64)
        geometries = np.asarray(shapely.points(points))
        geometries[~np.isfinite(points).all(axis=1)] = None  # only in a skipped row
        return geometries


def check_geometries(reader: TableReader, output: str, keeps_measures: bool = True) -> set[str]:
    """Raise InputError for a geometry that `output` would lose, even a skipped one. Return the types, as "Point Z"."""
    type_names = set()
    if reader.geometry is None or not isinstance(reader, ArrowReader):
        return {"Point Z" if len(reader.point_columns or ()) == 3 else "Point"}
    start = 0
    for cells in reader.iterate_decoded_cells(reader.geometry.column):
        geometries, is_lost = decode_geometries(cells)
        problem = "a geometry that cannot be read"
        if not is_lost.any() and not keeps_measures:
            is_lost, problem = shapely.has_m(geometries), "a geometry with M values"
        if is_lost.any():
            location = reader.format_row_location(start + int(is_lost.argmax()))
            raise InputError(
                f"{reader.name}, {location} has {problem}, which {output} would lose; write the input's format"
            )
        start += len(cells)
        present = geometries[shapely.is_geometry(geometries)]
        kinds = 4 * shapely.get_type_id(present) + 2 * shapely.has_m(present) + shapely.has_z(present)
        for sample in present[np.unique(kinds, return_index=True)[1]]:
            type_names.add(f"{sample.geom_type} {'Z' * sample.has_z}{'M' * sample.has_m}".strip())
    return type_names


def encode_wkb(geometries: np.ndarray) -> pa.Array:
    return pa.array(shapely.to_wkb(geometries, flavor="iso"), pa.binary())


def convert_to_geoparquet(batch: pa.RecordBatch, reader: TableReader) -> pa.RecordBatch:
    """Replace the geometry column of a text file by WKB, and declare it."""
    assert reader.geometry is not None
    column, name = reader.geometry.column, reader.column_names[reader.geometry.column]
    batch = batch.set_column(column, name, encode_wkb(decode_geometries(batch.column(column))[0]))
    return batch.replace_schema_metadata(make_geoparquet_metadata(name, reader.geometry.crs))


def find_unused_name(name: str, used_names: Sequence[str]) -> str:
    folded_names = {used.casefold() for used in used_names}
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate.casefold() not in folded_names)

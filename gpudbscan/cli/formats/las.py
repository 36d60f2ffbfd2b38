"""Reads LAS and LAZ point clouds. Each dimension is a column, and withheld points are skipped rows."""

import base64
import filecmp
import json
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats import las_layout
from gpudbscan.cli.formats.cells import ArrowReader, convert_to_arrow
from gpudbscan.cli.formats.las_crs import make_crs_metadata, read_crs
from gpudbscan.cli.formats.las_writer import LasWriter
from gpudbscan.cli.formats.reader import TableReader, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import InputError, print_to_stderr
from gpudbscan.inputs.crs import Crs

CHUNK_POINTS = 2**19  # about ten LAZ chunks, so that several cores decompress at once
MAX_METADATA_BYTES = 2**24  # Parquet readers limit the size of a footer, and Arrow stores metadata in it twice
X_COLUMN, Y_COLUMN, Z_COLUMN = range(3)


class LasReader(ArrowReader):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "LAS"), path.open("rb") as file:
            self.layout = las_layout.read_layout(file)
            self._crs = read_crs(file, self.layout)
            file.seek(0)
            self.header = laspy.LasHeader.read_from(file)
            self._validate_point_data(file)
        # The upper-case X, Y and Z are stored integers; laspy's lower-case ones are scaled to the file's units.
        self.column_names = ["x", "y", "z", *list(self.header.point_format.dimension_names)[3:]]
        self.row_count = self.header.point_count
        self.coordinate_columns = [X_COLUMN, Y_COLUMN, Z_COLUMN]
        if not self.row_count:
            self.raise_empty_error()
        self._cached_coordinates: list[np.ndarray] = []  # see `skip_flagged_rows`
        self._table_metadata: dict[str, bytes | str] = {}

    def iterate_points(self) -> Iterator[laspy.ScaleAwarePointRecord]:
        with translate_read_errors(self.name, "LAS"), laspy.open(self.path, read_evlrs=False) as las_file:
            while las_file.points_read < self.header.point_count:
                with _suppress_native_stderr():
                    points = las_file.read_points(CHUNK_POINTS)
                if not len(points):
                    self.raise_changed_error()
                yield points

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        names = self.column_names if columns is None else [self.column_names[column] for column in columns]
        if columns and max(columns) <= Z_COLUMN and self._cached_coordinates:
            chunks, self._cached_coordinates = self._cached_coordinates, []
            scales, offsets = self.header.scales, self.header.offsets
            for stored in chunks:
                yield pa.record_batch([stored[axis] * scales[axis] + offsets[axis] for axis in columns], names)
            return
        field_metadata = self._get_field_metadata()
        for points in self.iterate_points():
            arrays = [convert_to_arrow(np.array(points[name])) for name in names]
            fields = [
                pa.field(name, array.type, metadata=field_metadata.get(name))
                for name, array in zip(names, arrays, strict=True)
            ]
            yield pa.record_batch(arrays, schema=pa.schema(fields, self._table_metadata))

    def iterate_unskipped_batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the rows for the fit, with null for a dimension's no_data."""
        no_data_values = self._get_no_data_values()
        for batch in super().iterate_unskipped_batches(columns):
            arrays = batch.columns
            for index, column in enumerate(columns):
                if (no_data := no_data_values.get(self.column_names[column])) is not None:
                    arrays[index] = _replace_with_null(arrays[index], no_data)
            yield pa.record_batch(arrays, batch.schema.names)

    def skip_flagged_rows(self) -> None:
        if self.header.version.minor == 0:
            return  # version 1.0 has no flags: those bits are part of the classification
        # Decompression can take as long as the fit, so this pass also keeps the coordinates for the next one.
        coordinate_bytes = self.header.point_count * 3 * np.dtype(np.int32).itemsize
        is_cached = self.header.are_points_compressed and coordinate_bytes <= self.max_in_memory_bytes
        masks = []
        for points in self.iterate_points():
            masks.append(np.array(points["withheld"]).astype(bool))
            if is_cached:
                self._cached_coordinates.append(np.stack([points.array[axis] for axis in "XYZ"]))
        self.skip_rows(np.concatenate(masks), "the points have the withheld flag")

    def read_crs(self) -> Crs | None:
        return self._crs

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        if self.layout.waveforms:
            raise InputError(f"{self.name} has waveforms, which a table cannot hold; write .las, .laz or .npy instead")
        evlrs = [record for record in self.layout.evlrs if record.user_id != las_layout.COPC_USER_ID]
        if not keeps_metadata:
            if evlrs or any(record.key != las_layout.LASZIP_RECORD for record in self.layout.vlrs):
                print_to_stderr(
                    f"Text has no metadata, so the output lacks the VLRs of {self.name}, such as a CRS; "
                    ".las, .laz and .parquet keep them."
                )
            return
        record_bytes = self.header.offset_to_point_data + sum(record.stop - record.start for record in evlrs)
        if record_bytes > MAX_METADATA_BYTES:
            raise InputError(
                f"{self.name} has {record_bytes:,} bytes of VLRs and EVLRs, and Parquet metadata is limited to "
                f"{MAX_METADATA_BYTES:,}; write .las, .laz or .npy instead"
            )
        with self.path.open("rb") as file:
            self._table_metadata["las:header"] = base64.b64encode(file.read(self.header.offset_to_point_data))
            if evlrs:
                self._table_metadata["las:evlrs"] = base64.b64encode(b"".join(evlr.read_bytes(file) for evlr in evlrs))
        if self._crs:
            self._table_metadata |= make_crs_metadata(self._crs)

    def _get_no_data_values(self) -> dict[str, np.ndarray]:
        """Return each extra dimension's no_data, one value for each element, scaled as the dimension is."""
        no_data_values = {}
        for record in self.header.vlrs.get("ExtraBytesVlr")[:1]:
            for descriptor in record.extra_bytes_structs:
                if descriptor.data_type and (no_data := descriptor.no_data) is not None:
                    dimension = self.header.point_format.dimension_by_name(descriptor.format_name())
                    is_scaled = dimension.scales is not None
                    no_data_values[dimension.name] = (
                        no_data * dimension.scales + dimension.offsets if is_scaled else no_data
                    )
        return no_data_values

    def _get_field_metadata(self) -> dict[str, dict[str, str]]:
        dimensions = self.header.point_format.extra_dimensions
        metadata = {dimension.name: {"description": dimension.description} for dimension in dimensions}
        for name, no_data in self._get_no_data_values().items():
            metadata[name]["no_data"] = json.dumps(no_data.squeeze().tolist())
        return metadata

    def _validate_point_data(self, file: BinaryIO) -> None:
        """Raise ValueError if the size of the point data contradicts the header."""
        start, stop = self.header.offset_to_point_data, self.layout.point_data_stop
        declared_count = self.header.point_count
        if self.header.are_points_compressed:
            if declared_count:
                _validate_chunk_table(file, self.layout, declared_count)
            return
        stored_count, remainder = divmod(stop - start, self.header.point_format.size)
        is_wrong = stored_count != declared_count
        if stored_count > declared_count and remainder:  # padding, or the points of a write that was interrupted
            excess_start = start + declared_count * self.header.point_format.size
            is_wrong = np.memmap(file, np.uint8, "r")[excess_start:stop].any()
        if is_wrong:
            raise ValueError(f"its header declares {declared_count:,} points, but it holds {stored_count:,}")


def _validate_chunk_table(file: BinaryIO, layout: las_layout.LasLayout, point_count: int) -> None:
    """Raise ValueError for sizes that lazrs would allocate unchecked. A failed allocation aborts the process."""
    payload = next((vlr.read_payload(file) for vlr in layout.vlrs if vlr.key == las_layout.LASZIP_RECORD), None)
    if payload is None:
        raise ValueError("its points are compressed, but it has no LASzip record")
    if int.from_bytes(payload[:2], "little") == 1:  # the oldest compressor, which has no chunks
        return
    file_size = os.fstat(file.fileno()).st_size
    start = las_layout.POINT_DATA_OFFSET.read_value(layout.header)
    file.seek(start)
    table_offset = int.from_bytes(file.read(8), "little", signed=True)
    if table_offset <= start:  # a writer that cannot seek stores the offset at the end
        file.seek(-8, os.SEEK_END)
        table_offset = int.from_bytes(file.read(8), "little", signed=True)
    if not start < table_offset <= file_size - 8:
        raise ValueError("it is truncated, or the offset of its chunk table is corrupt")
    file.seek(table_offset + 4)  # after the table's version
    if int.from_bytes(file.read(4), "little") > table_offset - start:
        raise ValueError("its chunk table is corrupt")
    file.seek(start)
    with _suppress_native_stderr():
        chunks = lazrs.read_chunk_table(file, lazrs.LazVlr(payload))
    if sum(byte_count for _, byte_count in chunks) > table_offset - start:
        raise ValueError("its chunk table is corrupt")
    # The last chunk may be partly filled, so the table gives a range for the number of points.
    capacities = [chunk_points for chunk_points, _ in chunks if chunk_points]
    if not sum(capacities[:-1]) <= point_count <= sum(capacities):
        raise ValueError(f"its header declares {point_count:,} points, which contradicts its chunk table")


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Discard file descriptor 2, where Rust prints a panic's message and backtrace before lazrs raises it."""
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)


def _replace_with_null(array: pa.Array, no_data: np.ndarray) -> pa.Array:
    values = (array if len(no_data) == 1 else array.flatten()).to_numpy().reshape(-1, len(no_data))
    return pc.if_else((values == no_data).any(axis=1), pa.scalar(None, array.type), array)


def open_reader(path: Path, name: str, args: Namespace) -> LasReader:
    return LasReader(path, name)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if not isinstance(reader, LasReader):
        raise InputError(f"LAS would round the values of {reader.name}; write .parquet, .csv or .npy instead")
    if reader.header.global_encoding.value & las_layout.EXTERNAL_WAVEFORM_BIT:
        # Readers find external waveforms by the file's name.
        input_waveforms, output_waveforms = reader.path.with_suffix(".wdp"), Path(output).with_suffix(".wdp")
        is_copied = (
            output_waveforms.exists() and input_waveforms.exists() and filecmp.cmp(input_waveforms, output_waveforms)
        )
        if input_waveforms.exists() and not is_copied:
            raise InputError(
                f"the waveforms of {reader.name} are in {input_waveforms}, and {output} would not find them; "
                f"copy or link that file to {output_waveforms} first"
            )
    return LasWriter(reader, is_compressed=output.lower().endswith(".laz"))

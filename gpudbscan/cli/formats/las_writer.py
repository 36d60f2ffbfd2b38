"""Writes a copy of a LAS or LAZ file in which each point has the extra dimensions `cluster` and `kind`.

HDBSCAN adds `probability`.

Every other byte of the points, the header, the records and the waveforms is copied. Only sizes and offsets change, and
a COPC index is dropped. With `--deduplicate`, the header's point counts and bounds are those of the kept points.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import lazrs
import numpy as np

from gpudbscan.cli.formats import las_layout
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.las_layout import COPC_USER_ID, EXTRA_BYTES_RECORD, LASZIP_RECORD, Record, encode_vlr
from gpudbscan.cli.messages import InputError

if TYPE_CHECKING:
    from gpudbscan.cli.formats.las import LasReader

# reserved, data type, options, name, unused and no_data, minimum, maximum, scales and offsets, description
DESCRIPTOR = struct.Struct("<2xBB32s28xq16xq16x48x32s")
UNDOCUMENTED_TYPE, UINT8_TYPE, INT32_TYPE, FLOAT64_TYPE = 0, 1, 6, 10
TYPE_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 4, 8)  # of data types 1 to 10; 11 to 30 are pairs and triples of them
HAS_MINIMUM_AND_MAXIMUM = 0b110
MAX_UNDOCUMENTED_BYTES = 7  # in one descriptor; laspy mistakes the higher bits of the size for option flags
MAX_UINT16 = 65535  # the limit of a VLR's payload and of a point's size
LABEL_FIELDS = [("cluster", "<i4"), ("kind", "u1")]
COPY_BLOCK_BYTES = 2**24


class LasWriter:
    """Constructed before the fit, when it raises InputError if the file has no space for two more dimensions."""

    def __init__(self, reader: LasReader, is_compressed: bool) -> None:
        self._reader = reader
        self._layout = reader.layout
        self._is_compressed = is_compressed
        self._descriptors = self._read_descriptors(reader.header.point_format.num_extra_bytes)
        self._configure_points(LABEL_FIELDS)

    def _configure_points(self, added_fields: list[tuple[str, str]]) -> None:
        point_format = self._reader.header.point_format
        self._point_type = np.dtype([("stored", f"V{point_format.size}"), *added_fields])
        self._point_size = self._point_type.itemsize
        if max(self._point_size, len(self._descriptors) + len(added_fields) * DESCRIPTOR.size) > MAX_UINT16:
            raise InputError(f"{self._reader.name} has too many extra dimensions for LAS to hold more; write .parquet")
        extra_byte_count = point_format.num_extra_bytes + self._point_size - point_format.size
        self._laz_vlr = (
            lazrs.LazVlr.new_for_compression(point_format.id, extra_byte_count) if self._is_compressed else None
        )

    def __call__(self, labeling: Labeling, file: BinaryIO) -> None:
        if labeling.probabilities is not None:
            self._configure_points([*LABEL_FIELDS, ("probability", "<f8")])
        header = bytearray(self._layout.header)
        with self._reader.path.open("rb") as input_file:
            vlrs = self._encode_vlrs(input_file, labeling)
            file.write(header + b"".join(vlrs) + self._layout.padding)
            las_layout.POINT_DATA_OFFSET.write_value(header, file.tell())
            self._write_points(labeling, file)
            self._copy_trailing_records(input_file, file, header)
        if labeling.kept_mask is not None:
            self._describe_kept_points(labeling, labeling.kept_mask, header)
        compression_bit = 0 if self._laz_vlr is None else 0x80
        las_layout.POINT_FORMAT.write_value(header, self._reader.header.point_format.id | compression_bit)
        las_layout.POINT_SIZE.write_value(header, self._point_size)
        las_layout.VLR_COUNT.write_value(header, len(vlrs))
        file.seek(0)
        file.write(header)

    def _read_descriptors(self, extra_byte_count: int) -> bytes:
        """Return descriptors for all existing extra bytes, since a reader locates ours by summing their sizes."""
        if not extra_byte_count:
            return b""  # a descriptor without bytes is stale, and would be taken to describe ours
        records = [record for record in self._layout.vlrs + self._layout.evlrs if record.key == EXTRA_BYTES_RECORD]
        with self._reader.path.open("rb") as file:
            descriptors = b"".join(record.read_payload(file) for record in records)
        is_whole = len(descriptors) % DESCRIPTOR.size == 0
        fields = DESCRIPTOR.iter_unpack(descriptors) if is_whole else ()
        described_byte_count = sum(_get_dimension_size(data_type, options) for data_type, options, *_ in fields)
        if not is_whole or described_byte_count > extra_byte_count:
            raise InputError(f"the extra-bytes records of {self._reader.name} do not match its points; write .parquet")
        for index, start in enumerate(range(described_byte_count, extra_byte_count, MAX_UNDOCUMENTED_BYTES)):
            size = min(extra_byte_count - start, MAX_UNDOCUMENTED_BYTES)
            name = f"ExtraBytes{index or ''}".encode()  # as laspy names them
            descriptors += DESCRIPTOR.pack(UNDOCUMENTED_TYPE, size, name, 0, 0, b"")
        return descriptors

    def _encode_vlrs(self, input_file: BinaryIO, labeling: Labeling) -> list[bytes]:
        kind_description = f"0-{len(labeling.kind_names) - 1}: {','.join(labeling.kind_names)}"
        descriptors = (
            self._descriptors
            + _encode_descriptor(INT32_TYPE, labeling.cluster_name, labeling.labels, "DBSCAN cluster, or -1")
            + _encode_descriptor(UINT8_TYPE, labeling.kind_name, labeling.kind_codes, kind_description)
        )
        if labeling.probabilities is not None:
            name = labeling.probability_name.encode()
            descriptors += DESCRIPTOR.pack(FLOAT64_TYPE, 0, name, 0, 0, b"HDBSCAN membership, 0 to 1")
        vlrs = [record.read_bytes(input_file) for record in self._layout.vlrs if _is_copied(record)]
        descriptions = (
            las_layout.VLR_HEADER.unpack_from(record.read_bytes(input_file))[-1]
            for record in self._layout.vlrs
            if record.key == EXTRA_BYTES_RECORD
        )
        vlrs.append(encode_vlr(EXTRA_BYTES_RECORD, next(descriptions, b"Extra Bytes Record"), descriptors))
        if self._laz_vlr is not None:
            vlrs.append(encode_vlr(LASZIP_RECORD, b"LASzip", self._laz_vlr.record_data()))
        return vlrs

    def _write_points(self, labeling: Labeling, file: BinaryIO) -> None:
        if self._laz_vlr is None:
            for encoded_points in self._iterate_encoded_points(labeling):
                file.write(encoded_points.data)
            return
        compressor = lazrs.ParLasZipCompressor(file, self._laz_vlr)
        for encoded_points in self._iterate_encoded_points(labeling):
            compressor.compress_many(encoded_points)
        compressor.done()

    def _iterate_encoded_points(self, labeling: Labeling) -> Iterator[np.ndarray]:
        point_type, stored_type = self._point_type, self._point_type["stored"]
        for points, rows in labeling.iterate_batches_with_slices(self._reader.iterate_points()):
            labeled_points = np.empty(len(points), point_type)
            labeled_points["stored"] = points.array.view(stored_type)
            labeled_points["cluster"] = labeling.labels[rows]
            labeled_points["kind"] = labeling.kind_codes[rows]
            if labeling.probabilities is not None:
                labeled_points["probability"] = labeling.probabilities[rows]
            yield labeling.select_kept(labeled_points, rows).view(np.uint8)

    def _describe_kept_points(self, labeling: Labeling, kept_mask: np.ndarray, header: bytearray) -> None:
        return_counts = np.zeros(1 + len(las_layout.RETURN_COUNTS), np.int64)  # by return number, which starts at 1
        lower, upper = np.full(3, np.inf), np.full(3, -np.inf)
        for points, rows in labeling.iterate_batches_with_slices(self._reader.iterate_points()):
            return_counts += np.bincount(
                np.asarray(points.return_number)[kept_mask[rows]], minlength=len(return_counts)
            )
            xyz = np.array([points.x, points.y, points.z])[:, kept_mask[rows]]
            lower, upper = (
                np.minimum(lower, xyz.min(axis=1, initial=np.inf)),
                np.maximum(upper, xyz.max(axis=1, initial=-np.inf)),
            )
        las_layout.BOUNDS.pack_into(header, las_layout.BOUNDS_OFFSET, *np.column_stack([upper, lower]).ravel())
        counts = [labeling.output_row_count, *return_counts[1:].tolist()]
        field_lists = []
        if las_layout.LEGACY_POINT_COUNT.read_value(self._layout.header):  # version 1.4 may leave these fields at 0
            field_lists.append([las_layout.LEGACY_POINT_COUNT, *las_layout.LEGACY_RETURN_COUNTS])
        if las_layout.MINOR_VERSION.read_value(self._layout.header) >= 4:
            field_lists.append([las_layout.POINT_COUNT, *las_layout.RETURN_COUNTS])
        for fields in field_lists:
            for field, count in zip(fields, counts, strict=False):
                field.write_value(header, count)

    def _copy_trailing_records(self, input_file: BinaryIO, file: BinaryIO, header: bytearray) -> None:
        """Copy the waveforms and the EVLRs, and update their offsets in `header`."""
        waveforms = self._layout.waveforms
        evlrs = [record for record in self._layout.evlrs if _is_copied(record)]
        records = [waveforms, *evlrs] if waveforms and waveforms not in evlrs else evlrs
        offsets: dict[Record | None, int] = {}
        for record in records:
            offsets[record] = file.seek(0, 2)
            input_file.seek(record.start)
            for start in range(record.start, record.stop, COPY_BLOCK_BYTES):
                file.write(input_file.read(min(COPY_BLOCK_BYTES, record.stop - start)))
        self._reader.check_unchanged()
        minor_version = las_layout.MINOR_VERSION.read_value(self._layout.header)
        if minor_version >= 3:
            las_layout.WAVEFORM_OFFSET.write_value(header, offsets.get(waveforms, 0))
        if minor_version >= 4:
            las_layout.EVLR_OFFSET.write_value(header, offsets[evlrs[0]] if evlrs else 0)
            las_layout.EVLR_COUNT.write_value(header, len(evlrs))


def _is_copied(record: Record) -> bool:
    return record.user_id != COPC_USER_ID and record.key not in (EXTRA_BYTES_RECORD, LASZIP_RECORD)


def _get_dimension_size(data_type: int, options: int) -> int:
    if data_type == UNDOCUMENTED_TYPE:
        return options
    extra_element_count, type_index = divmod(data_type - 1, len(TYPE_SIZES))
    return (extra_element_count + 1) * TYPE_SIZES[type_index]


def _encode_descriptor(data_type: int, name: str, values: np.ndarray, description: str) -> bytes:
    minimum, maximum = int(values.min()), int(values.max())
    return DESCRIPTOR.pack(data_type, HAS_MINIMUM_AND_MAXIMUM, name.encode(), minimum, maximum, description.encode())

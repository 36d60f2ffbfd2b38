"""The byte layout of a LAS or LAZ file: its header, its variable-length records and its waveform data.

laspy decodes these lossily: it rewrites extra-dimension descriptors, shortens descriptions and cannot write version
1.0. So they are located here and copied as bytes. Offsets and field sizes are those of the ASPRS LAS 1.4 specification.
"""

import io
import struct
from typing import BinaryIO, NamedTuple

LAS_1_0_HEADER_BYTES = 227
VLR_HEADER = struct.Struct("<H16sHH32s")  # reserved, user id, record id, payload length, description
EVLR_HEADER = struct.Struct("<H16sHQ32s")
INTERNAL_WAVEFORM_BIT = 2  # of the global encoding
EXTERNAL_WAVEFORM_BIT = 4

LASZIP_RECORD = (b"laszip encoded", 22204)
EXTRA_BYTES_RECORD = (b"LASF_Spec", 4)
WAVEFORM_RECORD = (b"LASF_Spec", 65535)
COPC_USER_ID = b"copc"  # a spatial index of byte offsets, which any rewrite invalidates


class HeaderField(NamedTuple):
    offset: int
    size: int

    def read_value(self, header: bytes) -> int:
        """Return the field, or 0 if the header is too short to have it."""
        return int.from_bytes(header[self.offset : self.offset + self.size], "little")

    def write_value(self, header: bytearray, value: int) -> None:
        header[self.offset : self.offset + self.size] = value.to_bytes(self.size, "little")


GLOBAL_ENCODING = HeaderField(offset=6, size=2)
MINOR_VERSION = HeaderField(offset=25, size=1)
HEADER_SIZE = HeaderField(offset=94, size=2)
POINT_DATA_OFFSET = HeaderField(offset=96, size=4)
VLR_COUNT = HeaderField(offset=100, size=4)
POINT_FORMAT = HeaderField(offset=104, size=1)
POINT_SIZE = HeaderField(offset=105, size=2)
LEGACY_POINT_COUNT = HeaderField(offset=107, size=4)
LEGACY_RETURN_COUNTS = [HeaderField(offset=111 + 4 * index, size=4) for index in range(5)]
BOUNDS_OFFSET, BOUNDS = 179, struct.Struct("<6d")  # the maximum and then the minimum, of x, y and z
WAVEFORM_OFFSET = HeaderField(offset=227, size=8)  # since version 1.3
EVLR_OFFSET = HeaderField(offset=235, size=8)  # since version 1.4
EVLR_COUNT = HeaderField(offset=243, size=4)
POINT_COUNT = HeaderField(offset=247, size=8)
RETURN_COUNTS = [HeaderField(offset=255 + 8 * index, size=8) for index in range(15)]


class Record(NamedTuple):
    """A VLR or an EVLR, as byte ranges of the file."""

    user_id: bytes
    record_id: int
    start: int
    payload_start: int
    stop: int

    @property
    def key(self) -> tuple[bytes, int]:
        return self.user_id, self.record_id

    def read_bytes(self, file: BinaryIO) -> bytes:
        file.seek(self.start)
        return file.read(self.stop - self.start)

    def read_payload(self, file: BinaryIO) -> bytes:
        return self.read_bytes(file)[self.payload_start - self.start :]


class LasLayout(NamedTuple):
    header: bytes
    vlrs: list[Record]
    padding: bytes  # between the VLRs and the points; version 1.0 has a signature there
    point_data_stop: int  # where the next section starts, or the file's size
    evlrs: list[Record]
    waveforms: Record | None  # in version 1.4, also one of `evlrs`


def read_layout(file: BinaryIO) -> LasLayout:
    """Locate the sections of `file`. Raise ValueError if one lies outside it."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header = file.read(LAS_1_0_HEADER_BYTES)
    if not header.startswith(b"LASF"):
        raise ValueError("it does not start with the signature LASF")
    header_size, point_data_offset = HEADER_SIZE.read_value(header), POINT_DATA_OFFSET.read_value(header)
    if not LAS_1_0_HEADER_BYTES <= header_size <= point_data_offset <= file_size:
        raise ValueError("its header is truncated or corrupt")
    header += file.read(header_size - len(header))
    vlrs = _read_records(file, VLR_HEADER, header_size, point_data_offset, VLR_COUNT.read_value(header))
    file.seek(vlrs[-1].stop if vlrs else header_size)
    padding = file.read(point_data_offset - file.tell())

    minor_version = MINOR_VERSION.read_value(header)
    evlr_count = EVLR_COUNT.read_value(header) if minor_version >= 4 else 0
    evlrs = _read_records(file, EVLR_HEADER, EVLR_OFFSET.read_value(header), file_size, evlr_count)
    waveform_offset = WAVEFORM_OFFSET.read_value(header) if minor_version >= 3 else 0
    waveforms = next((evlr for evlr in evlrs if evlr.start == waveform_offset or evlr.key == WAVEFORM_RECORD), None)
    has_internal_waveforms = GLOBAL_ENCODING.read_value(header) & INTERNAL_WAVEFORM_BIT
    if waveforms is None and has_internal_waveforms and point_data_offset < waveform_offset < file_size:
        # Points address their packets from this offset, so the record's own length is not relied on.
        waveforms = Record(
            user_id=WAVEFORM_RECORD[0],
            record_id=WAVEFORM_RECORD[1],
            start=waveform_offset,
            payload_start=waveform_offset + EVLR_HEADER.size,
            stop=min((evlr.start for evlr in evlrs if evlr.start > waveform_offset), default=file_size),
        )
    point_data_stop = min((record.start for record in [*evlrs, waveforms] if record), default=file_size)
    return LasLayout(
        header=header, vlrs=vlrs, padding=padding, point_data_stop=point_data_stop, evlrs=evlrs, waveforms=waveforms
    )


def _read_records(file: BinaryIO, record_header: struct.Struct, start: int, limit: int, count: int) -> list[Record]:
    records = []
    for index in range(count):
        payload_start = stop = start + record_header.size
        if payload_start <= limit:
            file.seek(start)
            _, user_id, record_id, payload_length, _ = record_header.unpack(file.read(record_header.size))
            stop += payload_length
        if stop > limit:
            raise ValueError(f"variable-length record {index + 1} of {count} is truncated or corrupt")
        user_id = user_id.partition(b"\0")[0]
        records.append(
            Record(user_id=user_id, record_id=record_id, start=start, payload_start=payload_start, stop=stop)
        )
        start = stop
    return records


def encode_vlr(key: tuple[bytes, int], description: bytes, payload: bytes) -> bytes:
    user_id, record_id = key
    return VLR_HEADER.pack(0, user_id, record_id, len(payload), description) + payload

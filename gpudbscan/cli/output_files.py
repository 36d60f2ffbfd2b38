"""Validates output paths before the fit, and writes the outputs after it.

An output is written under a temporary name and renamed only if every write succeeded. It never replaces an input file.
"""

from __future__ import annotations

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO

from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.formats.registry import PARQUET, STANDARD_STREAM, Writer, find_format, get_output_format
from gpudbscan.cli.messages import InputError, format_exception, is_library_error

if TYPE_CHECKING:
    from gpudbscan.api.result import Result

WRITEBACK_BYTES = 2**23


def prepare_output(output: str, reader: TableReader) -> Writer:
    """Raise now what would otherwise fail after the fit, and return the writer for `write_rows`."""
    return get_output_format(output).load_module().prepare_writer(reader, output)


def write_rows(output: str, writer: Writer, labeling: Labeling) -> None:
    with open_output(output) as file:
        writer(labeling, file)


def check_output_directory(output: str, input_name: str) -> None:
    """Validate the `-o` of `--scheduler`, which names a new directory."""
    if find_format(output) not in (None, PARQUET):
        raise InputError(f"with --scheduler the workers write Parquet files, so -o must name a directory; got {output}")
    if os.path.lexists(output):
        raise InputError(
            f"{output} exists, and with --scheduler -o names a new directory; remove it or use another name"
        )
    check_destination(output, input_name)


def write_directory(output: str, reader: Any, result: Result, representatives: Any) -> None:
    with _write_atomically(output) as path:
        reader.write_directory(result, path, representatives)


def check_distinct_outputs(outputs: dict[str, str | None]) -> None:
    """Raise InputError if two of `outputs`, which are by flag, name one file."""
    flags_by_path: dict[str, str] = {}
    for flag, output in outputs.items():
        if output and (other_flag := flags_by_path.setdefault(os.path.realpath(output).casefold(), flag)) != flag:
            raise InputError(f"{other_flag} and {flag} both name {output}; give each its own file")


def check_destination(output: str, input_name: str | None) -> None:
    """Raise InputError if `output` is not writable, or if writing it would change the input."""
    output_status = _get_file_status(output, sys.stdout)
    if input_name is not None:
        _check_input_is_preserved(output, output_status, input_name)
    if output == STANDARD_STREAM:
        if sys.stdout is None:
            raise InputError("cannot write standard output: it is closed")
        return
    if output_status and not stat.S_ISREG(output_status.st_mode):
        raise InputError(f"cannot write {output}: it is a directory or a device; name a regular file")
    directory = Path(os.path.realpath(output)).parent
    if not directory.is_dir():
        raise InputError(f"cannot write {output}: there is no directory {directory}")
    if not os.access(directory, os.W_OK) or (output_status and not os.access(output, os.W_OK)):
        raise InputError(f"cannot write {output}: it or its directory is read-only")


def _check_input_is_preserved(output: str, output_status: os.stat_result | None, input_name: str) -> None:
    input_paths = [input_name]
    if input_name != STANDARD_STREAM and os.path.isdir(input_name):
        from gpudbscan.cli.formats.parquet_directory import list_directory_tree

        input_paths += map(str, list_directory_tree(Path(input_name)))
    # A link in an input directory joins the dataset as soon as its target exists, so both locations count.
    link_directory = Path(os.path.realpath(os.path.dirname(output.rstrip("/")) or "."))
    ancestors = {link_directory, *link_directory.parents, *Path(os.path.realpath(output)).parents}
    ancestor_statuses = [status for ancestor in ancestors if (status := _get_file_status(str(ancestor)))]
    for input_path in input_paths:
        input_status = _get_file_status(input_path, sys.stdin)
        if input_status is None:
            continue
        if output_status and stat.S_ISREG(input_status.st_mode) and os.path.samestat(output_status, input_status):
            raise InputError(f"the output would replace the input {input_path}; give it another name")
        if output != STANDARD_STREAM and any(os.path.samestat(input_status, status) for status in ancestor_statuses):
            raise InputError(
                f"{output} is inside the input directory {input_path}, whose files it could replace or join; "
                "write it to another directory"
            )


def _get_file_status(name: str, stream: TextIO | None = None) -> os.stat_result | None:
    """Return the status of the file `name`, following links, or of `stream` if `name` is `-`."""
    with suppress(OSError):  # no such file, or a stream without a file descriptor
        return os.fstat(stream.fileno()) if name == STANDARD_STREAM and stream else os.stat(name)
    return None


@contextmanager
def open_output(output: str) -> Iterator[BinaryIO]:
    """Open standard output, or a file that becomes `output` if the block succeeds."""
    if output == STANDARD_STREAM:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with _write_atomically(output) as path, open_checked_file(path, output, is_synced=True) as file:
        yield file


class _OutputFile(io.FileIO):
    write_error: OSError | None = None
    is_synced = False  # whether `os.fsync` follows the writes
    writeback_offset = 0

    def write(self, data: Any) -> int:
        try:
            byte_count = super().write(data)
        except OSError as error:
            self.write_error = error
            raise
        if self.is_synced and hasattr(os, "posix_fadvise") and self.tell() > self.writeback_offset + WRITEBACK_BYTES:
            # On Linux this starts writeback without waiting for it, which leaves little for the final fsync.
            os.posix_fadvise(self.fileno(), self.writeback_offset, 0, os.POSIX_FADV_DONTNEED)
            self.writeback_offset = self.tell()
        return byte_count


@contextmanager
def open_checked_file(target: Path | int, name: str, is_synced: bool = False) -> Iterator[BinaryIO]:
    """Open a path or a file descriptor for buffered writing, which retries short writes. A path is also readable.

    A failed write raises an InputError that names `name` and the cause, even if a library replaces the OSError, as
    lazrs does, or ignores it. `is_synced` also waits for writeback, when some file systems first report an error.
    """
    is_descriptor = isinstance(target, int)
    raw_file = _OutputFile(target, "w" if is_descriptor else "w+")
    raw_file.is_synced = is_synced
    try:
        with io.BufferedWriter(raw_file) if is_descriptor else io.BufferedRandom(raw_file) as file:
            yield file
            if is_synced:
                file.flush()
                os.fsync(file.fileno())
    finally:
        error = raw_file.write_error
        if error and not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write {name}: {error.strerror}") from error


@contextmanager
def _write_atomically(output: str) -> Iterator[Path]:
    """Yield a temporary path on the file system of `output`, and rename it to `output` if the block succeeds."""
    target = Path(os.path.realpath(output))
    try:
        with tempfile.TemporaryDirectory(prefix=".gpudbscan-", dir=target.parent) as directory:
            temporary_path = Path(directory, Path(output).name)
            yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except BaseException as error:
        if isinstance(error, InputError) or not is_library_error(error):
            raise
        cause = getattr(error, "strerror", None) or format_exception(error)
        raise InputError(f"cannot write {output}: {cause}") from error

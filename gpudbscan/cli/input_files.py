"""Opens a command's input as a TableReader. A stream is copied to a temporary file, since it is read repeatedly."""

import gzip
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from gpudbscan.cli.formats.reader import TableReader, translate_read_errors
from gpudbscan.cli.formats.registry import (
    FORMATS,
    GEOJSON,
    PARQUET,
    STANDARD_STREAM,
    TEXT,
    UNSUPPORTED_SUFFIXES,
    FileFormat,
    find_format,
    format_suffixes,
)
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.output_files import open_checked_file

COPY_BLOCK_BYTES = 2**20
SIGNATURE_BYTES = 4096
CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")  # not whitespace, the DOS end-of-file mark or a separator
WIDE_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\x00\x00\xfe\xff")  # UTF-16 and UTF-32, which contain NUL
GEOJSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{.*"type"\s*:\s*"FeatureCollection"', re.DOTALL)
NON_TABULAR_TEXT = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{]|<\?xml)')  # JSON, XML


@contextmanager
def open_input(args: Namespace) -> Iterator[TableReader]:
    """Open `args.file`, which is a file, a directory of Parquet files, a pipe, or `-` for standard input."""
    is_stdin = args.file == STANDARD_STREAM
    path, name = Path(args.file), "standard input" if is_stdin else args.file
    is_directory = not is_stdin and path.is_dir()
    file_format = PARQUET if is_directory else None if is_stdin else find_format(name)
    if args.layer is not None and not name.lower().endswith(".gpkg"):
        raise InputError(f"--layer selects a layer of a .gpkg file, and {name} is not one")
    with ExitStack() as stack:
        if address := getattr(args, "scheduler", None):
            if file_format is not PARQUET:
                raise InputError(f"--scheduler takes a Parquet file or a directory of them, and {name} is neither")
            from gpudbscan.cli.scheduler import open_remote

            reader = stack.enter_context(open_remote(address, path, name))
            if args.output is not None:
                reader.prepare_lossless_read()
            yield reader
        elif is_directory:
            from gpudbscan.cli.formats.parquet_directory import ParquetDirectoryReader

            yield ParquetDirectoryReader(path, name)
        else:
            if is_stdin or not path.is_file():
                stream = sys.stdin.buffer if is_stdin else stack.enter_context(path.open("rb"))
                path = stack.enter_context(_copy_to_temporary_file(stream, name))
            file_format = file_format or _detect_format(path, name, args)
            yield file_format.load_module().open_reader(path, name, args)


@contextmanager
def _copy_to_temporary_file(stream: Any, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gpudbscan-") as directory:
        path = Path(directory, "input")
        with open_checked_file(path, f"a copy of {name} to {tempfile.gettempdir()} (TMPDIR)") as file:
            # `read` loops over system calls without running signal handlers, so a stalled pipe would defer SIGTERM.
            while block := stream.read1(COPY_BLOCK_BYTES):
                file.write(block)
        yield path


def _detect_format(path: Path, name: str, args: Namespace) -> FileFormat:
    """Select the format of a file whose suffix is not registered: by its signature, or else delimited text."""
    is_gzipped = name.lower().endswith(".gz")
    with translate_read_errors(name, "a table"), gzip.open(path) if is_gzipped else path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES)
    is_binary = CONTROL_CHARACTER.search(head) and not head.startswith(WIDE_BYTE_ORDER_MARKS)
    for file_format in FORMATS:
        has_signature = is_binary and file_format.signature and head.startswith(file_format.signature)
        if has_signature or (file_format.head_pattern and re.match(file_format.head_pattern, head)):
            if is_gzipped:
                raise InputError(f"{name} is not in a supported format. Unzip it; the formats are {format_suffixes()}")
            return file_format
    if args.delimiter is not None:
        return TEXT
    if GEOJSON_START.match(head) and not is_gzipped:
        return GEOJSON
    is_wide_encoding = args.encoding.startswith(("utf-16", "utf-32"))
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in UNSUPPORTED_SUFFIXES or (is_binary and not is_wide_encoding) or NON_TABULAR_TEXT.match(head):
        raise InputError(
            f"{name} is not in a supported format. Convert it to one of {format_suffixes()}, "
            "or a directory of Parquet files"
        )
    return TEXT

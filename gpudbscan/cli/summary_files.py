"""Validates and writes the file of `--summary`: a row for each cluster, as a table or with its outline."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.output_files import check_destination, open_output
from gpudbscan.metrics.traits import MetricTraits

if TYPE_CHECKING:
    import pyarrow as pa

    from gpudbscan.api.summary import Summary

# What a spreadsheet would evaluate: text that starts like a formula, and is not a signed number.
FORMULA = re.compile(r"\s*[=@]|\s*[-+](?!\d*\.?\d+([eE][-+]?\d+)?$)")


def encode_csv(table: pa.Table, file: io.BytesIO) -> None:
    import pyarrow as pa

    from gpudbscan.cli.formats.text_writer import write_text

    columns = {name: table[name].combine_chunks() for name in table.column_names}
    if "group" in columns:
        groups = columns["group"].to_pylist()
        if any(isinstance(group, str) for group in groups):
            columns["group"] = pa.array([f"'{group}" if FORMULA.match(group) else group for group in groups])
    write_text([pa.record_batch(columns)], file, ",")


def encode_parquet(table: pa.Table, file: io.BytesIO) -> None:
    import pyarrow.parquet as pq

    pq.write_table(table, file)


def encode_geoparquet(frame: Any, file: io.BytesIO) -> None:
    frame.to_parquet(file, index=False)


def encode_geojson(frame: Any, file: io.BytesIO) -> None:
    """GDAL's writer would turn text that looks like JSON into an object, and round the coordinates."""
    # GeoJSON can name only a CRS that has a code. Any other would be read as longitude and latitude.
    frame = frame if frame.crs is None else frame.set_crs(frame.crs.to_2d(), allow_override=True)
    has_code = frame.crs is None or frame.crs.to_epsg() is not None
    text = frame.to_json(drop_id=True, to_wgs84=not has_code, ensure_ascii=False, default=format_json_value)
    file.write(text.encode())


def format_json_value(value: Any) -> str:
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


class SummaryFormat(NamedTuple):
    encode: Callable[[Any, io.BytesIO], None]
    has_outlines: bool


FORMATS = {
    ".csv": SummaryFormat(encode=encode_csv, has_outlines=False),
    ".parquet": SummaryFormat(encode=encode_parquet, has_outlines=False),
    ".geoparquet": SummaryFormat(encode=encode_geoparquet, has_outlines=True),
    ".geojson": SummaryFormat(encode=encode_geojson, has_outlines=True),
}


def get_summary_format(output: str) -> SummaryFormat:
    if summary_format := FORMATS.get(Path(output).suffix.lower()):
        return summary_format
    raise InputError(f"--summary {output} has no suffix of a summary format; end its name in {', '.join(FORMATS)}")


def check_summary(output: str, input_name: str) -> None:
    """Raise now, before the input is read, what would otherwise fail after the fit."""
    import_module("pyarrow")
    if get_summary_format(output).has_outlines:
        import_module("gpudbscan.api.outlines")
    check_destination(output, input_name)


def check_summary_columns(output: str, traits: MetricTraits, column_count: int) -> None:
    if get_summary_format(output).has_outlines:
        from gpudbscan.api.outlines import check_outline_columns

        try:
            check_outline_columns(traits, column_count)
        except ValueError as error:
            raise InputError(f"cannot write {output}: {error}. Write .csv or .parquet, which have none") from error


def write_summary(output: str, summary: Summary, reader: TableReader) -> None:
    """A representative becomes an index into all of the input's rows."""
    import pyarrow as pa

    table = summary.to_columns()
    if reader.skipped_mask is not None:
        table["representative"] = np.flatnonzero(~reader.skipped_mask)[table["representative"]]
    summary_format, content = get_summary_format(output), io.BytesIO()
    if summary_format.has_outlines:
        from gpudbscan.api.outlines import make_outline_frame

        frame = make_outline_frame(table, summary.fitted_rows, None)
        summary_format.encode(summary.add_time_zone(frame), content)
    else:
        for name in summary.utc_column_names:
            table[name] = pa.array(table[name], pa.timestamp(np.datetime_data(table[name].dtype)[0], "UTC"))
        summary_format.encode(pa.table(table), content)
    with open_output(output) as file:
        file.write(content.getbuffer())

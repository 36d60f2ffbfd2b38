"""The subcommands, their flags and their help. The library validates the values that it receives."""

import argparse
import codecs
import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from gpudbscan.cli.commands.compile import run_compile
from gpudbscan.cli.commands.demo import run_demo
from gpudbscan.cli.commands.eps import run_eps
from gpudbscan.cli.commands.fit import run_fit
from gpudbscan.cli.commands.info import format_version, run_info
from gpudbscan.kernels.runtime.variant import SUPPORTED_DTYPES
from gpudbscan.precompile.warm_up import OPERATIONS

EXAMPLES = """\
examples:
  gpudbscan demo --plot demo.png
  gpudbscan fit trips.csv -o labeled.csv --plot map.png
  gpudbscan eps points.csv --columns x,y
  gpudbscan info --check

`gpudbscan COMMAND --help` lists a command's options."""

FIT_EXAMPLES = """\
examples:
  Suggest eps, label the rows and draw them:
    gpudbscan fit points.csv -o labeled.csv --plot clusters.png
  Set every main option:
    gpudbscan fit points.parquet --eps 0.2 --min-samples 5 --columns x,y -o labeled.parquet
  Columns named lat and lon, clustered by great-circle distance, separately for each driver:
    gpudbscan fit trips.csv --eps 200m --groups driver -o stops.csv
  Rows that are close in both space and time:
    gpudbscan fit trips.csv --eps 50m --time recorded_at --time-eps 5min --summary stays.csv
  Clusters of varied density:
    gpudbscan fit points.csv --method hdbscan --min-cluster-size 20 -o labeled.csv
  A laser scan:
    gpudbscan fit scan.laz --eps 0.5 --min-samples 10 -o objects.laz
  Near-duplicate embeddings:
    gpudbscan fit vectors.npy --metric cosine --eps 0.02 --min-samples 2 -o labels.npy
  A directory of Parquet files, on a Dask cluster:
    gpudbscan fit survey/ --eps 0.5 --scheduler tcp://127.0.0.1:8786 -o labeled/
  In a pipe:
    cat points.tsv | gpudbscan fit - --eps 0.2 -o - | head"""

EPS_EXAMPLES = """\
examples:
  gpudbscan eps points.csv --columns x,y
  gpudbscan eps trips.parquet --min-samples 20 --plot k-distances.png"""

DEMO_EXAMPLES = """\
examples:
  gpudbscan demo
  gpudbscan demo --points 10000000 --device cuda --plot demo.png"""

COMPILE_EXAMPLES = """\
examples:
  gpudbscan compile
  gpudbscan compile --dimensions 3 --dtypes float32 --operations fit,summarize
  gpudbscan compile --dimensions 384 --metrics cosine --device cuda"""

INFO_EXAMPLES = """\
examples:
  gpudbscan info
  gpudbscan info --check"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpudbscan",
        description="Exact DBSCAN on a CUDA GPU or the CPU.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=format_version())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, run: Any, summary: str, examples: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, help=summary, description=description, epilog=examples, formatter_class=parser.formatter_class
        )
        subparser.set_defaults(run=run)
        return subparser

    _add_fit_arguments(add_command("fit", run_fit, "cluster the rows of a file", FIT_EXAMPLES))
    _add_eps_arguments(
        add_command("eps", run_eps, "suggest eps for a file, and count the clusters at nearby values", EPS_EXAMPLES)
    )
    _add_demo_arguments(add_command("demo", run_demo, "cluster a million generated points", DEMO_EXAMPLES))
    _add_compile_arguments(add_command("compile", run_compile, "fill the kernel cache ahead of time", COMPILE_EXAMPLES))
    info = add_command("info", run_info, "list devices and versions, and why a GPU is unusable", INFO_EXAMPLES)
    info.add_argument("--check", action="store_true", help="also test each device's labels against a reference")
    return parser


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--method",
        choices=["dbscan", "hdbscan"],
        default="dbscan",
        help="hdbscan needs no eps, suits varied density, and adds a probability column (default: dbscan)",
    )
    add(
        "--eps",
        type=_parse_eps,
        default="auto",
        help="the neighborhood's radius, such as 0.2 or 500m (default: suggested)",
    )
    _add_min_samples_argument(parser)
    parser.set_defaults(min_samples=None)  # it depends on --method
    add("--border", default="first", help="a border point's cluster: first, nearest or noise (default: first)")
    add("--min-cluster-size", type=int, metavar="N", help="smaller clusters become noise")
    add("--max-cluster-size", type=int, metavar="N", help="larger clusters become noise")
    add("-o", "--output", metavar="OUT", help="write the rows with their cluster and kind; - is standard output")
    add("--deduplicate", action="store_true", help="of each cluster, write only the row nearest to its centroid")
    add("--summary", metavar="FILE", help="write a row for each cluster: .csv, .parquet, .geoparquet or .geojson")
    add("--plot", metavar="IMAGE", help="draw the clusters to a .png, .svg or .pdf file")
    add("--json", action="store_true", help="print the summary as JSON")
    add(
        "--scheduler",
        metavar="ADDRESS",
        help="cluster Parquet files on this Dask cluster; -o then names a new directory",
    )
    description = "--min-cluster-size defaults to 5, and --min-samples to --min-cluster-size."
    add = parser.add_argument_group("--method hdbscan", description).add_argument
    add(
        "--selection",
        choices=["eom", "leaf"],
        default="eom",
        help="the most stable clusters, or the smallest (default: eom)",
    )
    add(
        "--selection-epsilon",
        type=_parse_eps,
        default=0.0,
        metavar="EPS",
        help="keep clusters merged below this distance",
    )
    add("--allow-single-cluster", action="store_true", help="all rows may form one cluster")
    _add_input_arguments(parser)


def _add_eps_arguments(parser: argparse.ArgumentParser) -> None:
    _add_min_samples_argument(parser)
    parser.add_argument("--plot", metavar="IMAGE", help="draw the sorted k-distances to a .png, .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="print the suggestion and the sweep as JSON")
    _add_input_arguments(parser)


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--points", type=int, default=1_000_000, metavar="N", help="point count (default: 1000000)")
    parser.add_argument("--plot", metavar="IMAGE", help="draw the clusters to a .png, .svg or .pdf file")
    _add_device_argument(parser)


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, default: str, summary: str, parse: Callable[[str], Any]) -> None:
        parser.add_argument(
            flag,
            type=lambda text: [parse(item.strip()) for item in text.split(",")],
            default=default,
            metavar="LIST",
            help=f"{summary} (default: {default})",
        )

    dtype_names = ["bool", *(dtype.name for dtype in SUPPORTED_DTYPES)]
    add_list("--dimensions", "2,3,64", "column counts; one above 10 covers all above 3", _parse_count)
    add_list("--dtypes", "float32,float64", "dtypes of the points", partial(_parse_choice, dtype_names))
    add_list("--metrics", "euclidean", "metrics", str)
    add_list("--operations", "fit", f"any of {', '.join(OPERATIONS)}", partial(_parse_choice, OPERATIONS))
    parser.add_argument("--groups", action="store_true", help="compile for calls that pass groups")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: the CPU, and a GPU if present)")


def _parse_choice(choices: Collection[str], text: str) -> str:
    if text not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return text


def _add_min_samples_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--min-samples", type=int, default=5, metavar="N", help="neighbors of a core, itself included (default: 5)"
    )


def _add_device_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def _add_input_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the input file, the flags for reading it, and the options that `fit` and `eps` share."""
    parser.add_argument(
        "file",
        metavar="FILE",
        help="CSV, TSV (also .gz), .parquet (file or directory), .gpkg, .geojson, .npy, .npz, .las, .laz, .ply or "
        ".pcd; - is stdin",
    )

    add = parser.add_argument_group("columns", "By name, in any letter case, or by position from 1.").add_argument
    add("--columns", metavar="A,B", help="the coordinates; * matches any text (default: inferred and printed)")
    add("--sample-weight", "--weights", metavar="COLUMN", help="each row's weight toward --min-samples")
    add("--groups", metavar="COLUMN", help="rows with different values here are never neighbors")

    add = parser.add_argument_group("time", "Neighbors must then be close in time too (ST-DBSCAN).").add_argument
    add("--time", metavar="COLUMN", help="each row's date and time, duration or number")
    add(
        "--time-eps",
        type=_parse_time_eps,
        metavar="DURATION",
        help="the greatest time between neighbors: such as 5min, or a number for a column of numbers",
    )
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="the order in an ambiguous date, such as 01/02/2024")

    add = parser.add_argument_group(
        "rows", "A skipped row is left out of the fit, and kept in the output."
    ).add_argument
    add("--where", metavar="CONDITION", help='cluster only the rows that meet this SQL condition, as "z > 0 AND z < 3"')
    add(
        "--skip-invalid",
        action="store_true",
        help="skip rows with an empty or invalid coordinate, weight, group or time",
    )

    add = parser.add_argument_group("geometry").add_argument
    add("--crs", help="the CRS of coordinates that have none, such as EPSG:4326; it selects the metric and eps's unit")
    add("--layer", metavar="NAME", help="the layer of a GeoPackage that has several")
    add("--force-2d", action="store_true", help="ignore the z of 3-D geometry")

    add = parser.add_argument_group("distance").add_argument
    add("--metric", help="such as cosine or manhattan (default: geographic for degrees, else euclidean)")
    add("--p", type=float, help="the power of the minkowski metric")
    add(
        "--metric-params",
        type=_parse_json_object,
        metavar="JSON",
        help="""the metric's parameters, as '{"V": [1, 4]}'""",
    )
    add("--boxsize", type=_parse_boxsize, metavar="L[,L...]", help="the side, or sides, of a periodic box")

    add = parser.add_argument_group("CSV and TSV", "Needed only if the file is ambiguous.").add_argument
    add("--delimiter", type=_parse_delimiter, metavar="CHAR", help="one character, tab, or spaces for padded columns")
    add("--skip-rows", type=_parse_count, metavar="N", help="the number of lines above the table")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the table's first row names the columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add(
        "--quoting",
        choices=["auto", "double", "backslash", "none"],
        default="auto",
        help='a quote inside a quoted cell is "" (double) or \\" (backslash); with none, no cell is quoted',
    )
    add("--encoding", type=_parse_encoding, default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")

    resources = parser.add_argument_group("speed and memory", "None of these changes the labels.")
    _add_device_argument(resources)
    add = resources.add_argument
    add("--algorithm", default="auto", help="auto, tree or brute (default: auto)")
    add("--n-jobs", type=int, metavar="N", help="CPU threads (default: every core)")
    add(
        "--max-memory",
        type=_parse_memory,
        metavar="SIZE",
        help="working memory, such as 4GB (default: most of the available)",
    )
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="a progress bar (default: on a terminal)",
    )


def _parse_eps(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # "auto", or a length with a unit


def _parse_time_eps(text: str) -> int | float | str:
    return int(text) if text.isdecimal() else _parse_eps(text)


def _parse_memory(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def _parse_boxsize(text: str) -> float | list[float]:
    try:
        sides = [float(side) for side in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, or numbers such as 10,10,25, not {text!r}") from None
    return sides if len(sides) > 1 else sides[0]


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""expected a JSON object such as {{"V": [1, 4]}}, not {text!r}""")
    return value


def _parse_delimiter(text: str) -> str:
    if text == "spaces":
        return text
    delimiter = "\t" if text in ("tab", r"\t") else text
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected tab, spaces, or one ASCII character except a quote; got {text!r}")
    return delimiter


def _parse_encoding(text: str) -> str:
    try:
        "".encode(text)  # unlike `codecs.lookup`, this rejects binary codecs, such as hex
        return codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding; try utf-8, cp1252 or utf-16") from None

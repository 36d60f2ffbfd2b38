"""Verify gpudbscan's output, then time it against each installed peer, each in a process of its own.

examples:
  python -m benchmarks                                  a million moons points
  python -m benchmarks blobs -n 200000 -d 8 --dtype float64
  python -m benchmarks standard 2d kitti --data DIRECTORY --json run.json
  python -m benchmarks files DIRECTORY --eps 0.5 --min-samples 10
  python -m benchmarks first-call
  python -m benchmarks gpu-cost kitti embeddings --data DIRECTORY --json
  python -m benchmarks features predict sweep --scale 0.1
  python -m benchmarks survey --sample 30 --seed 1 --n 10000 --metric euclidean cosine
  python -m benchmarks hardware OUTPUT_DIRECTORY
  python -m benchmarks report run.json --chart run.png

The tables go to standard output, and progress to standard error.
The exit status is 1 if an output of gpudbscan was wrong or missing.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from benchmarks import features, first_call, gpu_cost, harness, inputs, peers, report, survey, workloads
from benchmarks.cases import BenchmarkCase, Record
from benchmarks.features.config import CORE_FRACTION
from benchmarks.hardware import driver as hardware
from benchmarks.process import Settings


def make_argument_type(
    convert: Callable[[str], Any], is_valid: Callable[[Any], object], expected: str
) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        if not is_valid(converted := convert(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return converted

    return parse_value


def make_name_list_options(names: Collection[str]) -> dict[str, Any]:
    return {"nargs": "*", "choices": names, "metavar": "NAME", "help": "any of %(choices)s"}


POSITIVE_INT = make_argument_type(int, lambda value: value > 0, "a positive integer")
POSITIVE_FLOAT = make_argument_type(float, lambda value: 0 < value < float("inf"), "a positive number")
EXISTING_PATH = make_argument_type(Path, Path.exists, "a file or directory that exists")
OUTPUT_PATH = make_argument_type(
    Path, lambda path: path.parent.is_dir() and not path.is_dir(), "a file in a directory that exists"
)
EXECUTABLE = make_argument_type(str, shutil.which, "an executable")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)

    def add_mode(name: str, description: str, time_limit: float = Settings.time_limit) -> Callable[..., Any]:
        add = modes.add_parser(name, help=description, description=description).add_argument
        add("--json", type=OUTPUT_PATH, metavar="FILE", help="save the records, after each row")
        add("--chart", type=OUTPUT_PATH, metavar="PNG", help="draw the ratios")
        if name == "report":
            return add
        if name != "first-call":
            add("--device", choices=["cpu", "cuda"], default="cpu")
        add("--peers", nargs="*", choices=peers.MODULES, help="default: all that are installed")
        add("--peer-python", type=EXECUTABLE, default=sys.executable, metavar="PATH", help="the peers' interpreter")
        add("--no-reference", action="store_true", help="check only the expected counts of clusters and noise")
        add(
            "--budget",
            type=POSITIVE_FLOAT,
            default=Settings.budget,
            metavar="S",
            help="for repeats; default: %(default)s",
        )
        add(
            "--time-limit",
            type=POSITIVE_FLOAT,
            default=time_limit,
            metavar="S",
            help="for one call; default: %(default)s",
        )
        add("--memory-limit", type=POSITIVE_FLOAT, metavar="GB", help="for one process; default: half of what is free")
        return add

    for name, column_count in [("moons", 2), ("blobs", 3)]:
        add = add_mode(name, f"points from make_{name}")
        add("-n", type=POSITIVE_INT, nargs="+", default=[10**6], help="numbers of points")
        add(
            "-d",
            type=POSITIVE_INT,
            nargs="+",
            default=[column_count],
            choices=[2] if name == "moons" else None,
            help="dimensions",
        )
        add("--dtype", choices=["float32", "float64"], default="float32")
        add("--eps", type=POSITIVE_FLOAT, help="default: one that makes most points cores")
        add("--min-samples", type=POSITIVE_INT, default=10)
        add("--seed", type=int, default=0)

    add = add_mode("standard", "the standard rows, by name or by table; default: all")
    add("names", **make_name_list_options(workloads.NAMES))
    add("--data", type=EXISTING_PATH, metavar="DIRECTORY", help="contains the real data as .npz files")

    add = add_mode("files", "the array X of each .npz file, or of those in a directory")
    add("paths", type=EXISTING_PATH, nargs="+")
    add("--eps", type=POSITIVE_FLOAT, required=True)
    add("--min-samples", type=POSITIVE_INT, default=5)
    add("--metric", default="euclidean")

    add = modes.add_parser(
        "gpu-cost",
        help="counts from the PTX interpreter; needs no GPU",
        description=gpu_cost.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument
    add("names", **make_name_list_options(gpu_cost.INPUTS))
    add("--json", action="store_true", help="print each row as a line of JSON")
    add("--data", type=EXISTING_PATH, metavar="DIRECTORY", help="contains the real data as .npz files")
    add("--scale", type=POSITIVE_FLOAT, default=1.0, help="multiplies the generated rows' points and parallelism")

    add = add_mode("first-call", "a new process, with an empty kernel cache and with a filled one")
    add("-n", type=POSITIVE_INT, default=10**6, help="points in the large input")

    add = add_mode("features", "the other functions and options, beside what a user would otherwise run; default: all")
    add("names", **make_name_list_options(features.FEATURES))
    add("--scale", type=POSITIVE_FLOAT, default=1.0, help="multiplies the number of points")

    add = add_mode("survey", "a sample from a grid of inputs and options, worst ratio first", time_limit=20.0)
    add("--sample", type=POSITIVE_INT, default=20, metavar="N", help="cells to run; default: %(default)s")
    add("--seed", type=int, default=0, help="picks the cells and their points")
    for axis, values in survey.AXES.items():
        options = (
            {"type": POSITIVE_INT, "help": "default: %(default)s"}
            if isinstance(values[0], int)
            else {"choices": values}
        )
        add(f"--{axis.replace('_', '-')}", nargs="+", default=values, **options)

    hardware.add_arguments(modes.add_parser("hardware", help="test, sanitize, time and profile the CUDA path on a GPU"))

    add_mode("report", "tables and a chart from saved records")("paths", type=EXISTING_PATH, nargs="+")
    return parser


def make_generated_cases(args: argparse.Namespace) -> Iterable[list[BenchmarkCase]]:
    for column_count in args.d:
        for row_count in args.n:
            X = (
                inputs.generate_moons(row_count, seed=args.seed)
                if args.mode == "moons"
                else inputs.generate_blobs(row_count, column_count, seed=args.seed)
            )
            X = X.astype(args.dtype)
            eps = args.eps or float(f"{inputs.choose_eps(X, args.min_samples, CORE_FRACTION):.3g}")
            name = f"{args.mode}, {args.dtype}, eps={eps:g}, min_samples={args.min_samples}"
            yield workloads.make_fit_cases(
                "Generated", name, X, args.device, {"eps": eps, "min_samples": args.min_samples}
            )


def make_case_groups(args: argparse.Namespace) -> Iterable[list[BenchmarkCase]]:
    match args.mode:
        case "standard":
            return workloads.make_standard_cases(args.names, args.data, args.device)
        case "files":
            options = {"eps": args.eps, "min_samples": args.min_samples, "metric": args.metric}
            return workloads.make_file_cases(args.paths, args.device, options)
        case "first-call":
            return first_call.make_cases(
                inputs.generate_moons(2000, 0.06), inputs.generate_moons(args.n).astype("float32")
            )
        case "features":
            return features.make_cases(args.names, args.scale, args.device)
        case "survey":
            return survey.make_cases(survey.sample_cells(vars(args), args.sample, args.seed), args.seed, args.device)
    return make_generated_cases(args)


def run_benchmarks(args: argparse.Namespace, machine: str) -> list[Record]:
    python = str(Path(shutil.which(args.peer_python) or "").absolute())  # resolving it would leave its environment
    limit = {"memory_limit": args.memory_limit * 1e9} if args.memory_limit else {}
    settings = Settings(peer_python=python, budget=args.budget, time_limit=args.time_limit, **limit)
    requested = set(peers.MODULES if args.peers is None else args.peers)
    missing = requested.difference(peers.find_installed_peers(python)) if requested else set()
    if missing:
        print(f"Not installed, so not timed: {', '.join(sorted(missing))}", file=sys.stderr)

    records = []
    try:
        for record in harness.run_cases(
            make_case_groups(args), settings, requested - missing, use_references=not args.no_reference
        ):
            records.append(record)
            print(
                f"{record.name}: {report.format_timing(record.candidate)}  {report.format_speedup(record)}",
                file=sys.stderr,
            )
            if args.json:
                report.save_records(args.json, records, machine)
    except KeyboardInterrupt:
        print(report.format_report(records, machine))
        sys.exit("Interrupted; the tables have the rows that had finished.")
    return records


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help")):
        arguments = ["moons", *arguments]
    args = parser.parse_args(arguments)
    if args.mode == "hardware":
        return hardware.run_hardware(args)
    if args.mode == "gpu-cost":
        return gpu_cost.print_costs(args)
    if args.mode == "standard" and args.device == "cpu" and any(name.startswith("gpu") for name in args.names):
        parser.error("the gpu rows need --device cuda")
    if args.chart:
        from benchmarks import chart  # now, so that a missing matplotlib is reported before the benchmarks run

    if args.mode == "report":
        try:
            records, machine = report.load_records(args.paths)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"report takes files that --json wrote: {error!r}")
        if args.json:
            report.save_records(args.json, records, machine)
    else:
        machine = report.describe_machine()
        records = run_benchmarks(args, machine)
    if not records:
        parser.error("nothing to measure: no row, file or cell matches these arguments")

    print(report.format_report(records, machine))
    if args.chart and any(record.compute_speedup() for record in records):
        chart.draw_chart(records, machine, args.chart)
    elif args.chart:
        print("No chart was drawn, because no row has a ratio.", file=sys.stderr)
    return int(any(record.candidate.failure for record in records))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

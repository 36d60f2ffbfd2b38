"""The `gpudbscan` command: parse the arguments, run one subcommand, and report a failure as one message."""

import warnings
from argparse import Namespace
from collections.abc import Sequence

from gpudbscan.cli.arguments import build_parser
from gpudbscan.cli.messages import format_exception, is_library_error, print_to_stderr
from gpudbscan.cli.process import check_stdout_writes, unwind_on_termination

EXTRA_PACKAGES = {
    "files": ("pyarrow", "duckdb", "imagecodecs", "laspy", "lazrs", "pyproj"),
    "geo": ("geopandas", "shapely", "pyogrio"),
    "plot": ("matplotlib",),
    "dask": ("dask", "distributed"),
}
SELF_DESCRIBING_ERRORS = (ValueError, TypeError, RuntimeError, MemoryError, OSError, ImportError)

# The exit statuses that a shell reports for these signals.
SIGINT_EXIT_STATUS = 130
SIGPIPE_EXIT_STATUS = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program's name; `sys.argv[1:]` by default.

    Returns
    -------
    int
        The exit status.
    """
    args = Namespace()
    try:
        with unwind_on_termination(), check_stdout_writes(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_to_stderr(f"Warning: {message}")
            args = build_parser().parse_args(argv)
            return args.run(args)
    except KeyboardInterrupt:
        print_to_stderr("Interrupted.")
        return SIGINT_EXIT_STATUS
    except BrokenPipeError:  # as after `| head`
        return SIGPIPE_EXIT_STATUS
    except BaseException as error:
        if not is_library_error(error):
            raise
        print_to_stderr(f"gpudbscan: error: {_format_error(error, getattr(args, 'file', None))}")
        return 1


def _format_error(error: BaseException, input_name: str | None) -> str:
    if isinstance(error, ImportError):
        package = (error.name or "").partition(".")[0]
        for extra, packages in EXTRA_PACKAGES.items():
            if package in packages:
                return f'{package} is not installed; run pip install ".[{extra}]" in a clone of gpudbscan'
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, SELF_DESCRIBING_ERRORS) and not type(error).__module__.startswith("pyarrow"):
        return str(error) or type(error).__name__
    cause = f"{type(error).__name__}: {format_exception(error)}"
    return f"{input_name}: {cause}" if input_name else cause

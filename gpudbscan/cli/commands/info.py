"""`gpudbscan info`: the devices, why any is unusable, and the versions that a bug report needs."""

import argparse
import platform
import textwrap
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

REQUIRED_PACKAGES = ("numpy", "numba", "scipy", "scikit-learn")
EXTRAS = {
    "cuda12": ("cupy-cuda12x", "numba-cuda"),
    "cuda13": ("cupy-cuda13x", "numba-cuda"),
    "plot": ("matplotlib",),
    "files": ("pyarrow", "duckdb", "laspy", "lazrs", "pyproj", "imagecodecs"),
    "geo": ("geopandas", "shapely", "pyproj", "pyogrio"),
    "dask": ("dask", "distributed"),
}
LABEL_WIDTH = 10


def run_info(args: argparse.Namespace) -> int:
    from gpudbscan.planning.device_report import probe_devices

    print(f"{format_version()}, Python {platform.python_version()}, {platform.platform()}")
    print("\nPackages")
    _print_row("required", _format_versions(REQUIRED_PACKAGES))
    for extra, packages in EXTRAS.items():
        is_missing = None in map(_get_version, packages)
        _print_row(
            extra, f'not installed: pip install ".[{extra}]" in a clone' if is_missing else _format_versions(packages)
        )

    print("\nDevices", flush=True)
    reports = probe_devices(args.check)
    for report in reports:
        if report.failed:
            status = "FAILED the check"
        elif report.usable:
            status = "passed the check" if args.check else "usable"
        else:
            status = "not usable"
        _print_row(report.name, f"{report.description}: {status}" if report.description else status)
        if report.problem:
            print(textwrap.indent(report.problem, " " * (2 + LABEL_WIDTH)))
    return int(args.check and any(report.failed for report in reports))


def format_version() -> str:
    return f"gpudbscan {_get_version('gpudbscan') or '(not installed)'}"


def _print_row(label: str, text: str) -> None:
    print(f"  {label:<{LABEL_WIDTH}}{text}")


def _format_versions(packages: tuple[str, ...]) -> str:
    return ", ".join(f"{package} {_get_version(package)}" for package in packages)


def _get_version(package: str) -> str | None:
    # conda-forge has one CuPy package for every CUDA version.
    for name in (package, "cupy") if package.startswith("cupy-") else (package,):
        with suppress(PackageNotFoundError):
            return version(name)
    return None

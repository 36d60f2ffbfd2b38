"""Plain fits: the standard rows, generated moons and blobs, and any .npz file."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import calls, hierarchy, peers
from benchmarks.cases import BenchmarkCase, Implementation, Target
from benchmarks.inputs import generate_blobs, generate_embeddings, generate_moons, generate_uniform

EARTH_RADIUS_KM = 6371.0088
REFERENCE_MAX_ELEMENTS = 10**8  # in X; scikit-learn would not finish on more


@dataclass(frozen=True)
class Row:
    name: str
    eps: float
    min_samples: int
    expected_counts: tuple[int, int] | None  # clusters and noise points
    generate: Callable[[], np.ndarray] | None = None  # None: the points are read from an .npz file
    select: Callable[[Any], np.ndarray] = lambda file: file["X"]
    file: str | None = None  # its stem, where that is not the row's name
    metric: str = "euclidean"
    periodic: bool = False
    target: Target | None = None  # on the CPU, where it is not the table's
    gpu_target: Target = field(default_factory=Target)
    in_mean: bool = True


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    target: Target = field(default_factory=Target)
    mean_target: float | None = None
    dtype: type | None = None  # None: integers become float64, and the rest stay as they are
    needs_gpu: bool = False
    is_hdbscan: bool = False


BLOBS_10M = Row(
    "blobs-10m",
    0.3,
    5,
    (1416, 42_047),
    lambda: generate_blobs(10**7, 2, centers=1000, half_width=300),
    gpu_target=Target(2, "dbscan-torch", seconds=0.004),
)
TWICE_DBSCAN_TORCH = Target(2, "dbscan-torch")
TWO_DIMENSION_ROWS = [
    Row("moons-1m", 0.005, 10, (260, 20_859), lambda: generate_moons(10**6), gpu_target=TWICE_DBSCAN_TORCH),
    Row(
        "moons-1m-wide",
        0.2,
        5,
        (1, 0),
        lambda: generate_moons(10**6, 0.07),
        target=Target(1, "dbscan-torch"),
        gpu_target=TWICE_DBSCAN_TORCH,
        in_mean=False,
    ),
    Row("uniform-1m", 0.0013, 5, (12_909, 49_373), lambda: generate_uniform(10**6, 2), gpu_target=TWICE_DBSCAN_TORCH),
    BLOBS_10M,
    Row("birch1", 4000, 10, (763, 37_049)),
]
LOW_DIMENSION_ROWS = [
    Row("blobs-3d", 0.15, 10, (1630, 229_413), lambda: generate_blobs(10**6, 3)),
    Row("blobs-5d", 0.6, 10, (76, 124_937), lambda: generate_blobs(500_000, 5)),
    Row("blobs-8d", 1.6, 10, (20, 16_092), lambda: generate_blobs(200_000, 8)),
    Row("blobs-16d", 3.3, 10, (20, 7782), lambda: generate_blobs(100_000, 16)),
    Row(
        "kitti",
        0.5,
        10,
        (130, 2533),
        select=lambda file: file["X"][file["frame"] == 0],
        gpu_target=Target(seconds=0.001),
    ),
    Row("lonestar", 0.1, 10, (2576, 80_732)),
    Row("covtype", 70, 10, (1356, 50_522)),
    Row("shuttle", 3, 10, (126, 8421)),
]
HIGH_DIMENSION_ROWS = [
    Row("aloi", 0.005, 5, (552, 20_868)),
    Row("blobs-64d", 9.2, 10, (20, 2518), lambda: generate_blobs(50_000, 64).astype(np.float32)),
    Row("mnist", 1300, 5, (38, 4989), select=lambda file: file["X"].astype(np.float32)),
    Row("tokens", 0.3, 5, (473, 28_962), select=lambda file: file["X"].astype(np.float32), metric="cosine"),
]
METRIC_ROWS = [
    Row(
        "geonames",
        15 / EARTH_RADIUS_KM,
        10,
        (1219, 79_897),
        select=lambda file: np.radians(file["X"]),
        metric="haversine",
        target=Target(30),
    ),
    Row("covtype-l1", 150, 10, (1374, 51_019), file="covtype", metric="manhattan", target=Target(10)),
    Row("chembl", 0.35, 5, (387, 5927), select=lambda file: file["X"][:10_000], metric="jaccard", target=Target(300)),
    Row("cobrotoxin", 2.0, 5, (81, 667), periodic=True, target=Target(3)),
]
SMALL_ROW = Row("moons-2k", 0.1, 5, None, lambda: generate_moons(2000, 0.06))
GPU_ROWS = [
    Row("gpu-blobs-10m", 0.3, 5, BLOBS_10M.expected_counts, BLOBS_10M.generate, gpu_target=BLOBS_10M.gpu_target),
    Row(
        "gpu-uniform-100m",
        0.0025,
        5,
        None,
        lambda: np.random.default_rng(0).random((10**8, 3), np.float32),
        gpu_target=Target(seconds=0.1),
    ),
    # Copies of a center lie about 0.04 apart and distinct centers about 1, so each center is one cluster.
    Row(
        "gpu-embeddings",
        0.1,
        5,
        (10_000, 0),
        lambda: generate_embeddings(10**6, 10_000),
        metric="cosine",
        gpu_target=Target(20, "cupy.matmul"),
    ),
]
HDBSCAN_ROWS = [
    replace(row, name=f"hdbscan-{row.name}", file=row.name, expected_counts=None, gpu_target=Target())
    for row in TWO_DIMENSION_ROWS + LOW_DIMENSION_ROWS + HIGH_DIMENSION_ROWS
    if row.name in ("birch1", "moons-1m", "blobs-3d", "lonestar", "blobs-5d", "covtype", "mnist")
]
TABLES = {
    "2d": Table("2-D, float32", TWO_DIMENSION_ROWS, TWICE_DBSCAN_TORCH, 5, np.float32),
    "few": Table("3 to 16 dimensions", LOW_DIMENSION_ROWS, Target(10, "Wang"), 25),
    "many": Table("Many dimensions", HIGH_DIMENSION_ROWS, Target(6), 15),
    "metrics": Table("Other metrics", METRIC_ROWS),
    "small": Table("Small input", [SMALL_ROW], Target(30, "scikit-learn")),
    "hdbscan": Table("HDBSCAN, float64", HDBSCAN_ROWS, Target(2), 3, np.float64, is_hdbscan=True),
    "gpu": Table("Large inputs", GPU_ROWS, dtype=np.float32, needs_gpu=True),
}
NAMES = [*TABLES, *(row.name for table in TABLES.values() for row in table.rows)]
MEAN_TARGETS = {table.title: table.mean_target for table in TABLES.values()}


def make_fit_cases(
    table: str, name: str, X: Any, device: str, options: dict[str, Any], **fields: Any
) -> list[BenchmarkCase]:
    """One fit against every peer that can do it. A GPU gets two cases: from a device array and from a host array."""
    baselines, reference = peers.make_cpu_baselines(X, **options)
    arguments = {"X": X, "device": device, **options}
    from_host = Implementation("gpudbscan", calls.prepare_fit, arguments)
    if device == "cpu":
        return [
            BenchmarkCase(
                table=table, name=name, candidate=from_host, baselines=baselines, references=[reference], **fields
            )
        ]

    on_cpu = Implementation(
        "gpudbscan on the CPU", calls.prepare_fit, arguments | {"device": "cpu"}, warms_up_on_all_rows=False
    )
    references = [reference, on_cpu]
    if X.size > REFERENCE_MAX_ELEMENTS:
        references = [] if fields.get("expected_counts") else [on_cpu]
    device_case = BenchmarkCase(
        table=f"{table}: GPU, device input",
        name=name,
        candidate=Implementation("gpudbscan", calls.prepare_fit_on_device, arguments),
        baselines=peers.make_gpu_baselines(X, is_on_device=True, **options),
        references=references,
        **fields,
    )
    host_case = replace(
        device_case,
        table=f"{table}: GPU, host input",
        candidate=from_host,
        baselines=peers.make_gpu_baselines(X, is_on_device=False, **options),
        target=Target(),
    )
    return [device_case, host_case]


def load_row(row: Row, table: Table, directory: Path | None) -> tuple[np.ndarray, dict[str, Any]] | None:
    """A row's points and options, unless its file is absent."""
    options: dict[str, Any] = {"eps": row.eps, "min_samples": row.min_samples}
    if row.metric != "euclidean":
        options["metric"] = row.metric
    filename = f"{row.file or row.name}.npz"
    if row.generate:
        X = row.generate()
    elif directory and (directory / filename).exists():
        with np.load(directory / filename) as file:
            X = row.select(file)
            if row.periodic:
                options["boxsize"] = file["box"].diagonal().tolist()
    else:
        print(f"{row.name}: skipped; it needs --data with a directory that contains {filename}", file=sys.stderr)
        return None
    return np.ascontiguousarray(X, table.dtype or (np.float64 if X.dtype.kind in "iu" else None)), options


def make_standard_cases(names: list[str], directory: Path | None, device: str) -> Iterator[list[BenchmarkCase]]:
    """The rows and tables in `names`; without any, all that are meant for the device."""
    names = names or [key for key, table in TABLES.items() if device != "cpu" or not table.needs_gpu]
    for key, table in TABLES.items():
        for row in table.rows:
            if {key, row.name}.isdisjoint(names) or not (loaded := load_row(row, table, directory)):
                continue
            target = (row.target or table.target) if device == "cpu" else row.gpu_target
            X, options = loaded
            if table.is_hdbscan:
                yield hierarchy.make_hdbscan_cases(table.title, row.name, X, device, target)
                continue
            yield make_fit_cases(
                table.title,
                row.name,
                X,
                device,
                options,
                expected_counts=row.expected_counts,
                target=target,
                in_mean=row.in_mean,
            )


def make_file_cases(paths: list[Path], device: str, options: dict[str, Any]) -> Iterator[list[BenchmarkCase]]:
    """The array `X` of each .npz file, and of those in each directory."""
    for path in paths:
        for filename in sorted(path.glob("*.npz")) if path.is_dir() else [path]:
            with np.load(filename) as file:
                X = file.get("X")
            if X is None or X.ndim != 2:
                print(f"{filename}: skipped; it needs a 2-D array called X", file=sys.stderr)
            else:
                yield make_fit_cases("Files", filename.stem, X, device, options)

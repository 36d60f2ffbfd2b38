"""A seeded sample from a wide grid of inputs and options, to find the cells where we are slowest."""

import random
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from benchmarks import calls, inputs, peers
from benchmarks.cases import BenchmarkCase, Implementation, Target

TABLE = "Survey, worst first"
GENERATORS = {
    "varied": inputs.generate_varied_density,
    "manifold": inputs.generate_thin_manifold,
    "tails": inputs.generate_heavy_tails,
    "grid": inputs.generate_integer_grid,
}
# Each level of eps is a multiple of the eps that makes some fraction of the points cores.
EPS_LEVELS = {"noise": (0.25, 0.0), "sparse": (1, 0.2), "typical": (1, 0.8), "dense": (2, 0.95), "whole": (1000, 1.0)}
ENTRY_POINTS = {"fit": calls.prepare_fit, "estimator": calls.prepare_estimator}
AXES: dict[str, list[Any]] = {
    "generator": [*GENERATORS],
    "order": ["shuffled", "sorted"],
    "n": [100, 10_000, 1_000_000],
    "d": [2, 3, 8, 16, 64, 256],
    "dtype": ["float32", "float64"],
    "eps": [*EPS_LEVELS],
    "min_samples": [1, 5, 50, 1000, 10_000],
    "metric": ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "haversine", "jaccard"],
    "entry_point": [*ENTRY_POINTS],
}
HIGH_DIMENSION_MIN_COLUMNS = 64  # from this width on, a fit may have to visit every pair
HIGH_DIMENSION_MAX_ROWS = 200_000
LARGE_INPUT_MIN_ROWS = 10_000  # from this size on, the target is twice the best peer's speed, and scaling is measured
ROW_NAME = "{generator} {order} {dtype} {metric} eps={eps} min_samples={min_samples} {entry_point}"


class Cell(NamedTuple):
    generator: str
    order: str
    n: int
    d: int
    dtype: str
    eps: str
    min_samples: int
    metric: str
    entry_point: str

    def is_valid(self) -> bool:
        return (
            self.min_samples <= self.n
            and (self.d < HIGH_DIMENSION_MIN_COLUMNS or self.n <= HIGH_DIMENSION_MAX_ROWS)
            and (self.metric != "haversine" or self.d == 2)
            and (self.metric != "jaccard" or self.d >= HIGH_DIMENSION_MIN_COLUMNS)
        )


def sample_cells(axes: dict[str, list[Any]], sample_size: int, seed: int) -> list[Cell]:
    grid = [cell for cell in map(Cell._make, product(*(axes[name] for name in Cell._fields))) if cell.is_valid()]
    return random.Random(seed).sample(grid, min(sample_size, len(grid)))


def make_input(cell: Cell, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
    X = GENERATORS[cell.generator](cell.n, cell.d, seed)
    if cell.order == "sorted":
        X = X[np.lexsort(X.T[::-1])]
    if cell.metric == "haversine":  # ranks spread any tails over most of the globe
        X = (rankdata(X, axis=0) / cell.n - 0.5) * [3, 6]
    X = np.greater(X, np.median(X, axis=0)) if cell.metric == "jaccard" else X.astype(cell.dtype)
    metric: dict[str, Any] = {"metric": cell.metric} | ({"p": 3} if cell.metric == "minkowski" else {})
    factor, core_fraction = EPS_LEVELS[cell.eps]
    eps = factor * inputs.choose_eps(X, cell.min_samples, core_fraction, **metric)
    if cell.metric == "haversine":  # past the antipode, scikit-learn's radius wraps around
        eps = min(eps, np.pi)
    return X, {"eps": eps, "min_samples": cell.min_samples, **metric}


def make_cases(cells: list[Cell], seed: int, device: str) -> Iterator[list[BenchmarkCase]]:
    def make_candidate(cell: Cell, X: np.ndarray, options: dict[str, Any]) -> Implementation:
        return Implementation("gpudbscan", ENTRY_POINTS[cell.entry_point], {"X": X, "device": device, **options})

    for cell in cells:
        X, options = make_input(cell, seed)
        baselines, reference = peers.make_cpu_baselines(X, **options)
        smaller, is_large = cell._replace(n=cell.n // 10), cell.n >= LARGE_INPUT_MIN_ROWS
        tenth_scale = make_candidate(smaller, *make_input(smaller, seed)) if is_large and smaller.is_valid() else None
        case = BenchmarkCase(
            table=TABLE,
            name=ROW_NAME.format(**cell._asdict()),
            candidate=make_candidate(cell, X, options),
            baselines=baselines,
            references=[reference],
            target=Target(2 if is_large else 1),
            tenth_scale=tenth_scale,
        )
        yield [case]

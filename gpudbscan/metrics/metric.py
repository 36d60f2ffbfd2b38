"""What an index needs to know about a metric, and the points as it reads them.

An index compares a pair's *reduced* distance with `reduced_eps`, a non-decreasing function of eps. For Euclidean
distance these are the sum of squares and `eps * eps`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module, iterate_row_blocks
from gpudbscan.inputs.times import Times
from gpudbscan.kernels.runtime.variant import L1, L2, LINF, LP, NO_RATIO, PLAIN_NORM
from gpudbscan.metrics.georeference import Georeference
from gpudbscan.metrics.inversion import find_least_preimage
from gpudbscan.metrics.traits import Family

NORMS = {2.0: L2, 1.0: L1, np.inf: LINF}  # by Minkowski's power
ZERO_ROW_REDUCED_DISTANCE = 2.0  # the reduced cosine distance from a row of zeros to any other row
UNDERFLOW_ERROR = 1e-307  # above what the terms of a reduced distance lose to underflow; subnormals are slow


class Spec(NamedTuple):
    """The metric arguments as the user passed them. Pickled estimators store these field names."""

    metric: Any = "euclidean"
    p: float | None = None
    metric_params: dict[str, Any] | None = None
    boxsize: Any = None
    georeference: Georeference | None = None  # set for geometry input

    def to_plain_data(self) -> dict[str, Any]:
        """Return the fields without this package's classes, for an estimator's pickle."""
        return self._asdict() | {"georeference": self.georeference and self.georeference._asdict()}

    @classmethod
    def from_plain_data(cls, fields: dict[str, Any]) -> "Spec":
        spec = cls(**fields)
        return spec._replace(georeference=Georeference(**fields["georeference"])) if spec.georeference else spec


class Points(NamedTuple):
    """Rows as `Metric.prepare` returns them."""

    X: Array
    scale: Array | None = None  # a factor for each row
    zero_row_mask: Array | None = None  # under cosine, the rows of zeros, if there are any
    undefined_distance_mask: Array | None = None  # the rows whose distances are undefined, if there are any
    group: Array | None = None  # int32. Rows of different groups are never neighbors
    times: Times | None = None  # nor are rows whose times differ by more than the threshold of their rule
    raw_rows: Array | None = None  # the rows as given, if `X` is a rounded copy and `Metric.raw_formula` reads them
    coordinate_error: float = 0.0  # the most that rounding has moved a point, as a distance; see `RawFormula`


class RawFormula(NamedTuple):
    """A scaled metric's defining formula. It reads the rows as given, and the norm of their coordinates only filters.

    Call a reduced distance's p-th root its *distance*, or for p < 1 the value itself, so that the triangle inequality
    holds. The formula's and the coordinates' distances differ by at most `relative_error / 2` of either, plus each
    point's `coordinate_error`.
    """

    kind: int = PLAIN_NORM  # PLAIN_NORM means that there is none: the coordinates define the distance
    coefficients: Any = None  # a NumPy array; see `kernels.formulas`
    relative_error: float = 0.0


def identity(value: Any) -> Any:
    return value


def raise_to_power(x: Any, p: float) -> Any:
    """`x ** p`, where an integer power is a chain of products, as in the kernels."""
    if p != int(p):
        return get_array_module(x).power(x, p)
    product = x
    for _ in range(int(p) - 1):
        product = product * x
    return product


@dataclass
class Metric:
    """By family, the reduced distance is:

    norm         the sum of `|gap| ** p` over the columns of the prepared rows, or the largest gap
    bits         `formula(shared set bits, differing bits, columns)`
    library      `formula(A, B)`, a matrix for two sets of rows
    ratio        the same, or in a kernel the formula `ratio` of `kernels.ratios`
    precomputed  the input's own entry
    """

    family: Family
    p: float = 2.0
    prepare: Callable[..., Points] = Points
    takes_row_sums: bool = False  # whether `prepare` takes a device's own `transforms.sum_columns` after X
    takes_block_map: bool = False  # whether `prepare` takes `Device.map` after X
    to_reduced_distance: Callable[[Any], Any] = identity  # of an eps, or an array of them
    estimate_eps: Callable[[Any], Any] = identity  # the inverse of `to_reduced_distance`, within a few roundings
    formula: Callable[..., Any] = identity
    period: np.ndarray | None = None
    learned_parameters: dict[str, Any] = field(default_factory=dict)  # `metric_params` that came from the data
    raw_formula: RawFormula = field(default_factory=RawFormula)
    ratio: int = NO_RATIO
    ratio_weights: Any = None  # if `ratio`: a NumPy array of one weight for each column

    @property
    def norm(self) -> int:
        return NORMS.get(self.p, LP)

    @property
    def has_raw_formula(self) -> bool:
        return self.raw_formula.kind != PLAIN_NORM

    def compute_filter_thresholds(self, reduced_eps: Any, coordinate_error: float) -> tuple[Any, Any]:
        """The reduced distances between coordinates up to which a pair surely is, and may be, within `reduced_eps`.

        `coordinate_error` is the sum of both sides'. `reduced_eps` is a non-negative number or array.
        """
        if not self.has_raw_formula:
            return reduced_eps, reduced_eps
        exponent, relative_error = max(self.p, 1.0), self.raw_formula.relative_error
        distance = (reduced_eps * np.float64(1)) ** (1 / exponent)
        with np.errstate(over="ignore"):
            inner = (distance * (1 - relative_error) - coordinate_error).clip(0) ** exponent
            outer = ((distance + coordinate_error) * (1 + relative_error)) ** exponent
        return inner - UNDERFLOW_ERROR, outer + UNDERFLOW_ERROR

    def linearize_filter_error(self, radius: float, coordinate_error: float) -> tuple[float, float]:
        """The gain and offset of `kernels.formulas.FilterError`. They hold at any distance, and are tight at `radius`.

        By convexity, `(d + e) ** q <= (1 + t) ** (q - 1) * d ** q + (e + e / t) ** (q - 1) * e` for any `t > 0`.
        """
        if not self.has_raw_formula:
            return 1.0, 0.0
        exponent, error = max(self.p, 1.0), np.float64(coordinate_error)
        with np.errstate(over="ignore", divide="ignore"):
            ratio = np.clip(error / radius, 2.0**-40, 1 / exponent)
            factor = (1 + self.raw_formula.relative_error) ** exponent
            gain = factor * (1 + ratio) ** (exponent - 1)
            offset = factor * (error + error / ratio) ** (exponent - 1) * error + UNDERFLOW_ERROR
        return float(gain), float(min(offset, np.finfo(np.float64).max))

    def compute_radius(self, reduced_eps: Any) -> Any:
        """The norm of a difference of prepared rows whose reduced distance is `reduced_eps`."""
        return reduced_eps if self.p == np.inf else reduced_eps ** (1 / self.p)

    def compute_euclidean_radius(self, reduced_eps: Any, width: int) -> Any:
        """A Euclidean distance that covers `compute_radius`."""
        return self.compute_radius(reduced_eps) * width ** max(0.0, 0.5 - 1 / self.p) * (1 + 1e-9)

    def convert_to_distances(self, reduced: Array) -> None:
        """Replace each reduced distance by the least float64 that passes it as eps."""
        if self.to_reduced_distance is identity:
            return
        for rows in iterate_row_blocks(reduced):
            with np.errstate(over="ignore", invalid="ignore"):
                estimates = self.estimate_eps(reduced[rows])
                reduced[rows] = find_least_preimage(reduced[rows], self.to_reduced_distance, estimates)

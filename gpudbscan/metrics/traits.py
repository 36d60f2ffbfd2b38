"""What can be known about a metric before any data is seen. Other modules test these traits, never a metric's name."""

from dataclasses import dataclass
from typing import Literal

Family = Literal["norm", "bits", "ratio", "library", "precomputed"]


@dataclass(frozen=True, kw_only=True)
class MetricTraits:
    """The static properties of a metric. `Metric` describes the families."""

    name: str
    family: Family = "norm"
    allows_nan: bool = False
    accepts_sparse: bool = False
    accepts_boxsize: bool = False
    is_thread_safe: bool = True  # whether several threads may evaluate its formula at once
    eps_unit: str | None = None  # if set, eps is a length in this unit, and may be given as text such as "2 km"
    measures_length: bool = False  # without weights, a distance is in the unit of the coordinates
    angle_unit: Literal["degrees", "radians"] | None = None  # if set, the columns are (latitude, longitude)
    has_zero_rows: bool = False  # a row of zeros is at ZERO_ROW_REDUCED_DISTANCE from every other row
    normalizes_rows: bool = False  # only a row's direction matters, and `Points.scale` holds a factor for each row
    copies_rows: bool = False  # `Metric.prepare` makes a float64 copy of X, even without `metric_params` or `boxsize`
    learned_statistic: Literal["variance", "covariance"] | None = None  # of X: the default of `metric_params["V"]`
    has_binary_form: bool = False  # the resolved family is "bits" if every value of X is 0 or 1

    @property
    def is_precomputed(self) -> bool:
        return self.family == "precomputed"

    @property
    def allows_rounding(self) -> bool:
        """Whether values are never subtracted or compared with each other, so that rounding merges no points."""
        return self.family in ("precomputed", "bits")

    @property
    def is_spherical(self) -> bool:
        """Whether the two columns are a position on a sphere, which `Metric.prepare` turns into three axes."""
        return self.angle_unit is not None

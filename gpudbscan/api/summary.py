"""What `summarize` returns, and the function behind it, which any result with labels can call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudbscan.api.base_result import format_count
from gpudbscan.api.fitted_rows import FittedRows
from gpudbscan.inputs.arrays import get_output_converter, is_sparse, to_host

if TYPE_CHECKING:
    from gpudbscan.api.training_data import TrainingData
    from gpudbscan.planning.execution import Plan


@dataclass(eq=False, repr=False, kw_only=True)
class Summary:
    """One entry for each cluster, in the order of the labels. Arrays are NumPy's, or X's type for CuPy and PyTorch.

    Attributes
    ----------
    sizes, core_counts : int64 arrays of shape (n_clusters,)
    groups : NumPy array of shape (n_clusters,), or None if the fit had no groups
    start_times, end_times : arrays of shape (n_clusters,), or None if the fit had no times
        Dates and durations are NumPy's. Dates that had a time zone are in UTC, and `has_time_zone` is then true.
    centroids : float64 array of shape (n_clusters, columns)
        The mean of the rows: on the sphere for latitude and longitude, across the edge of a periodic box, and as a
        unit vector under cosine and correlation. For sparse X it is a CSR array, as are the bounds.
    lower_bounds, upper_bounds : float64 arrays of shape (n_clusters, columns)
        Each column's least and greatest value; under cosine and correlation, of the unit vectors. A cluster that
        crosses the date line, or the edge of a periodic box, has a lower bound above its upper bound.
    representatives : int64 array of shape (n_clusters,)
        The index of the row nearest to the centroid; the lowest on a tie.
    column_names : tuple of str
        Those of X; for an array, "lat" and "lon", or else the column numbers.
    """

    sizes: Any
    core_counts: Any
    groups: np.ndarray | None
    start_times: Any = None
    end_times: Any = None
    has_time_zone: bool = False
    centroids: Any
    lower_bounds: Any
    upper_bounds: Any
    representatives: Any
    column_names: tuple[str, ...]
    fitted_rows: FittedRows

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        names = "sizes core_counts groups start_times end_times centroids lower_bounds upper_bounds representatives"
        present_names = [name for name in names.split() if getattr(self, name) is not None]
        return f"Summary of {format_count(len(self), 'cluster')}: {', '.join(present_names)}"

    def to_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of `to_pandas` as NumPy arrays, by name."""
        columns = {
            "cluster": np.arange(len(self)),
            "size": self.sizes,
            "core_count": self.core_counts,
            "group": self.groups,
            "start_time": self.start_times,
            "end_time": self.end_times,
            "representative": self.representatives,
        }
        if not is_sparse(self.centroids):
            names = self.column_names
            if len(set(names)) < len(names):
                names = tuple(f"{name}_{index}" for index, name in enumerate(names))
            matrices = {"centroid": self.centroids, "lower": self.lower_bounds, "upper": self.upper_bounds}
            for prefix, matrix in matrices.items():
                columns |= {f"{prefix}_{name}": values for name, values in zip(names, to_host(matrix).T, strict=True)}
        return {name: to_host(values) for name, values in columns.items() if values is not None}

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row for each cluster.

        Its columns are `cluster`, `size`, `core_count`, then `group`, `start_time` and `end_time` where they exist,
        `representative`, and for each column NAME of a dense X `centroid_NAME`, `lower_NAME` and `upper_NAME`.
        """
        import pandas as pd

        return self.add_time_zone(pd.DataFrame(self.to_columns()))

    def to_geopandas(self, crs: Any = None) -> Any:
        """Return `to_pandas` as a GeoDataFrame whose geometry is each cluster's convex hull. It needs the extra `geo`.

        The hull is of longitude and latitude, or else of the first two of at most three columns. That of identical
        or collinear rows is a point or a line. One that crosses the date line is split there.

        Parameters
        ----------
        crs : anything that `pyproj.CRS` accepts, optional
            The CRS of the coordinates. By default that of a geometry input, or WGS 84 for latitude and longitude.

        Raises
        ------
        ValueError
            If X has no such columns, or was modified after the fit.
        """
        from gpudbscan.api.outlines import make_outline_frame

        return self.add_time_zone(make_outline_frame(self.to_columns(), self.fitted_rows, crs))

    def add_time_zone(self, frame: Any) -> Any:
        for name in self.utc_column_names:
            frame[name] = frame[name].dt.tz_localize("UTC")
        return frame

    @property
    def utc_column_names(self) -> tuple[str, ...]:
        """The columns of `to_columns` that are dates in UTC."""
        return ("start_time", "end_time") if self.has_time_zone else ()


def summarize_fit(
    X: Any, training_data: TrainingData, labels: Any, core_mask: Any, cluster_count: int, plan: Plan
) -> Summary:
    """Check that `X` is the fit's input, and summarize its clusters. `labels` and `core_mask` are the result's."""
    if training_data.traits.is_precomputed:
        raise ValueError(
            "metric='precomputed' has no coordinates, so its clusters have no centroids or bounds; "
            "result.sizes has their sizes"
        )
    rows = FittedRows(
        X=training_data.match_input(X),
        training_data=training_data,
        labels=labels,
        core_mask=core_mask,
        cluster_count=cluster_count,
        was_fit_on_gpu=plan.device.startswith("cuda"),
    )
    statistics = rows.compute_statistics()
    convert_output = get_output_converter(X)

    def convert_matrix(matrix: Any) -> Any:
        return convert_output(rows.restore_column_order(matrix))

    start_times = end_times = None
    if rule := training_data.time_rule:
        ranges = training_data.find_time_ranges(rule, labels, cluster_count)
        is_numeric = rule.dtype.kind not in "Mm"
        start_times, end_times = (convert_output(times) if is_numeric else times.view(rule.dtype) for times in ranges)

    return Summary(
        sizes=convert_output(statistics.sizes),
        core_counts=convert_output(statistics.core_counts),
        groups=training_data.find_groups(statistics.representatives),
        start_times=start_times,
        end_times=end_times,
        has_time_zone=rule is not None and rule.has_time_zone,
        centroids=convert_matrix(statistics.centroids),
        lower_bounds=convert_matrix(statistics.lower_bounds),
        upper_bounds=convert_matrix(statistics.upper_bounds),
        representatives=convert_output(statistics.representatives),
        column_names=rows.column_names,
        fitted_rows=rows,
    )

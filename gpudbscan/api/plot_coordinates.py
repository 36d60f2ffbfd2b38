"""Reduce points to the coordinates that a plot shows, and choose its axis limits. It needs no matplotlib."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import sample_row_indices
from gpudbscan.metrics.traits import MetricTraits

BLOCK_ELEMENTS = 2**18  # points are projected and binned in blocks that stay in cache
PROJECTION_SAMPLE_ELEMENTS = 2**22
OUTLIER_DISTANCE_FACTOR = 10  # noise farther from the clusters than this many times their extent is out of view


class Coordinates(NamedTuple):
    """The plotted coordinates of each point, their axis labels, and a note for the title."""

    x: np.ndarray
    y: np.ndarray
    names: tuple[str, ...]
    note: str = ""
    z: np.ndarray | None = None  # the third axis; on 2-D axes, it points toward the viewer


class View(NamedTuple):
    """An orthographic view of x, y and z."""

    axes: tuple[int, int, int]  # to the right, upward, and along the line of sight
    sign: int  # 1 if the last axis points toward the viewer
    note: str


SCAN_VIEWS = {
    "top": View(axes=(0, 1, 2), sign=1, note="seen from above"),
    "front": View(axes=(0, 2, 1), sign=-1, note="seen from the front"),
    "side": View(axes=(1, 2, 0), sign=1, note="seen from the side"),
}
VIEW_NAMES = ("auto", *SCAN_VIEWS, "pca")


class Viewport(NamedTuple):
    left: float
    right: float
    bottom: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x >= self.left) & (x <= self.right) & (y >= self.bottom) & (y <= self.top)


def project_on_map(points: np.ndarray, traits: MetricTraits) -> Coordinates:
    degrees = np.degrees(points, dtype=np.float64) if traits.angle_unit == "radians" else np.asarray(points, np.float64)
    latitude, longitude = degrees.T
    if np.ptp(longitude) > 180 and 2 * np.ptp(east := longitude % 360) < np.ptp(longitude):
        longitude = east  # the points straddle the date line
    return Coordinates(longitude, latitude, ("longitude", "latitude"))


def get_coordinates(
    points: Any, traits: MetricTraits, names: Sequence[str] | None, view: str, axis_count: int
) -> Coordinates:
    """`axis_count` is 2 or 3, and `view` one of VIEW_NAMES."""
    row_count, column_count = points.shape
    if column_count < 3 and (axis_count == 3 or view != "auto"):
        subject = "3-D axes need" if axis_count == 3 else f"view={view!r} needs"
        raise ValueError(f"{subject} at least 3 columns; X has {column_count}")
    if traits.is_spherical:
        return project_on_map(points, traits)
    if view == "pca" or (view == "auto" and column_count > 2 and (column_count > 3 or traits.normalizes_rows)):
        return _project_on_principal_axes(points, traits.has_zero_rows, axis_count)
    if column_count > 3:
        raise ValueError(f"view={view!r} needs exactly 3 columns; X has {column_count}")
    if names is None or len(names) != column_count:
        names = ["x", "y", "z"] if column_count == 3 else ["column 0", "column 1"]
    points = _to_dense(points)
    if column_count == 1:
        return Coordinates(points[:, 0], np.arange(row_count, dtype=np.float64), (names[0], "row"))
    if column_count == 2:
        return Coordinates(points[:, 0], points[:, 1], (names[0], names[1]))
    return _view_scan(points, names, SCAN_VIEWS["top" if view == "auto" or axis_count == 3 else view], axis_count)


def _view_scan(points: np.ndarray, names: Sequence[str], view: View, axis_count: int) -> Coordinates:
    """Columns named x, y and z may be in any order."""
    folded_names = [name.strip().casefold() for name in names]
    columns = [folded_names.index(name) for name in "xyz"] if sorted(folded_names) == list("xyz") else [0, 1, 2]
    right, up, depth = (columns[axis] for axis in view.axes)
    return Coordinates(
        x=points[:, right],
        y=points[:, up],
        z=view.sign * points[:, depth],
        names=(names[right], names[up], names[depth]),
        note=f"{view.note}, along {names[depth]}" if axis_count == 2 else "",
    )


def _project_on_principal_axes(points: Any, normalize_rows: bool, axis_count: int) -> Coordinates:
    """The points on the principal axes of a sample. Cosine distance ignores length, hence `normalize_rows`."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    def prepare_rows(rows: Any) -> np.ndarray:
        return normalize(_to_dense(rows)) if normalize_rows else _to_dense(rows)

    row_count, column_count = points.shape
    if not isinstance(points, np.ndarray):
        points = points.tocsr()
    sample_size = max(PROJECTION_SAMPLE_ELEMENTS // max(column_count, 64), 16)
    sample = prepare_rows(points[sample_row_indices(row_count, sample_size)])
    center = sample.mean(axis=0)
    sample = sample - center
    _, singular_values, components = randomized_svd(sample, axis_count, random_state=0)
    axes = np.zeros((axis_count, column_count))
    axes[: len(components)] = components  # a single row has a single axis
    total_variance = float(np.vdot(sample, sample))
    variance_fraction = float(singular_values @ singular_values) / total_variance if total_variance else 1.0

    projected = np.empty((axis_count, row_count))
    step = max(BLOCK_ELEMENTS // column_count, 1)
    for start in range(0, row_count, step):
        projected[:, start : start + step] = axes @ (prepare_rows(points[start : start + step]) - center).T
    note = f"{column_count:,} dimensions projected on {axis_count}, which hold {variance_fraction:.1%} of the variance"
    names = tuple(f"{ordinal} principal axis" for ordinal in ("first", "second", "third"))
    return Coordinates(projected[0], projected[1], names, note, z=projected[2] if axis_count == 3 else None)


def _to_dense(rows: Any) -> np.ndarray:
    return np.asarray(rows if isinstance(rows, np.ndarray) else rows.toarray(), np.float64)


def choose_viewport(coordinates: Coordinates, labels: np.ndarray) -> tuple[Viewport, int]:
    """Return the axis limits and the number of points outside them. A few distant noise points are excluded."""
    x, y = coordinates.x, coordinates.y
    viewport = _compute_bounds(x, y)
    hidden_count = 0
    if (is_clustered := labels >= 0).any():
        left, right, bottom, top = _compute_bounds(x[is_clustered], y[is_clustered])
        margin = OUTLIER_DISTANCE_FACTOR * max(right - left, top - bottom)
        is_near = Viewport(left - margin, right + margin, bottom - margin, top + margin).contains(x, y)
        # If over 1% of the points are distant, they define the extent of the data and stay in view.
        outlier_count = len(x) - int(is_near.sum())
        if 0 < outlier_count <= max(1, len(x) // 100) and margin > 0:
            viewport, hidden_count = _compute_bounds(x[is_near], y[is_near]), outlier_count
    width, height = viewport.width, viewport.height
    fallback_extent = max(width, height) or max(abs(viewport.left), abs(viewport.bottom)) / 1000 or 1
    pad_x, pad_y = 0.03 * (width or fallback_extent), 0.03 * (height or fallback_extent)
    padded = Viewport(viewport.left - pad_x, viewport.right + pad_x, viewport.bottom - pad_y, viewport.top + pad_y)
    return padded, hidden_count


def _compute_bounds(x: np.ndarray, y: np.ndarray) -> Viewport:
    return Viewport(float(x.min()), float(x.max()), float(y.min()), float(y.max()))

"""Plots of a clustering and of the k-distances, drawn with matplotlib from the `plot` extra.

Up to MAX_MARKERS points are drawn as markers. More are one `PointImage`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudbscan.api.base_result import format_count
from gpudbscan.api.neighbors import k_distances
from gpudbscan.api.plot_coordinates import (
    VIEW_NAMES,
    Coordinates,
    Viewport,
    choose_viewport,
    get_coordinates,
)
from gpudbscan.api.plot_subjects import PlotSubject, format_eps, read_subject
from gpudbscan.api.tuning import suggest_eps
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.tables import order_coordinate_columns
from gpudbscan.inputs.validation import check_choice
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_eps_unit, get_traits
from gpudbscan.planning.geometry_input import convert_queries, resolve_input

try:
    import matplotlib
    from matplotlib.colors import hsv_to_rgb, to_rgb
    from matplotlib.lines import Line2D
    from matplotlib.ticker import FuncFormatter, PercentFormatter
    from matplotlib.transforms import ScaledTranslation

    from gpudbscan.api.plot_raster import PointImage
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'plots need matplotlib: run pip install ".[plot]" in a clone of gpudbscan', name="matplotlib"
    ) from error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MARKERS = 20_000
BOX_ZOOM = 0.9  # of 3-D axes: it leaves a margin for the tick labels
MAX_CURVE_POINTS = 2000
MAX_ASPECT_RATIO = 20  # more elongated data fills the axes instead of having equal scales

NOISE_COLOR = (0.68, 0.68, 0.68)
BORDER_BRIGHTNESS = 0.55  # in an image, a border point has its cluster's color at this brightness
BASE_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#17becf", "#e377c2", "#bcbd22", "#8c564b")
LEGEND_COLOR = np.array(to_rgb(BASE_COLORS[0]))  # the legend uses the largest cluster's color
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def plot(
    X: Any, result: Any, *, ax: Axes | None = None, names: Sequence[str] | None = None, view: str = "auto"
) -> Axes:
    """Draw the clusters in color and the noise in gray.

    Three columns are drawn as a scan from above, and more are projected on their principal axes. Latitude and
    longitude are drawn as a map.

    Parameters
    ----------
    X : array-like, table or sparse matrix of shape (n_samples, n_features)
        The points that `result` was fitted on.
    result : Result or estimator
        The return value of `fit`, or a fitted estimator such as `gpudbscan.DBSCAN`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on, which may have `projection="3d"`. By default, those of a new figure.
    names : sequence of str, optional
        The column names, for the axis labels. By default, those of X if it is a table.
    view : "auto", "top", "front", "side" or "pca"
        On 2-D axes, three columns can be seen along z, y or x. "pca" projects them on their principal axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If X and `result` differ in their number of rows, or if the metric is "precomputed".

    Examples
    --------
    >>> ax = gpudbscan.plot(X, gpudbscan.fit(X, eps=0.2))  # doctest: +SKIP
    >>> ax.figure.savefig("clusters.png")  # doctest: +SKIP
    """
    subject, view = read_subject(result), check_choice("view", view, VIEW_NAMES)
    labels, traits = subject.labels, get_traits(subject.spec.metric)
    if traits.is_precomputed:
        raise ValueError("a precomputed matrix has no coordinates to draw; fit the points themselves to plot them")
    X = convert_queries(X, subject.spec)
    if names is None and hasattr(X, "columns"):
        names = [str(name) for name in getattr(X, "column_names", X.columns)]
    points = to_host(order_coordinate_columns(X) if traits.is_spherical else X)
    if points.ndim != 2 or points.shape[0] != len(labels):
        raise ValueError(f"X has shape {points.shape}, but the result has {len(labels)} rows; pass the X that was fit")
    coordinates = get_coordinates(points, traits, names, view, axis_count=3 if _is_3d(ax) else 2)
    viewport, hidden_count = choose_viewport(coordinates, labels)

    ax = get_or_create_axes(ax)
    ax.set(xlim=viewport[:2], ylim=viewport[2:])
    if _is_3d(ax):
        _scale_3d_axes(ax, coordinates, viewport)
    elif traits.is_spherical:
        _scale_map_axes(ax, viewport)
    elif points.shape[1] > 1 and 1 / MAX_ASPECT_RATIO < viewport.width / viewport.height < MAX_ASPECT_RATIO:
        ax.set_aspect("equal")
    if coordinates.z is not None:
        _show_map_coordinates(ax)

    core_mask = labels >= 0 if subject.core_mask is None else subject.core_mask
    draw = _draw_markers if len(labels) <= MAX_MARKERS else _draw_image
    legend_handles = draw(ax, coordinates, labels, core_mask, assign_colors(np.bincount(labels + 1)[1:]))
    notes = [coordinates.note, f"{format_count(hidden_count, 'far noise point')} out of view" if hidden_count else ""]
    _annotate(ax, coordinates, subject, legend_handles, "; ".join(filter(None, notes)))
    return ax


def plot_k_distances(X: Any, k: int, *, ax: Axes | None = None, eps: float | None = None, **options: Any) -> Axes:
    """Draw every point's k-distance in ascending order, with a horizontal line at eps.

    With `min_samples=k`, the points on or below the line are the cores.

    Parameters
    ----------
    X : array-like, table or sparse matrix of shape (n_samples, n_features)
        The points.
    k : int
        The rank of the neighbor whose distance is drawn, counting the point itself.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    eps : float, optional
        The height of the line. By default, `suggest_eps(X, k, **options)`.
    **options
        Passed to `k_distances`, such as `metric`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    distances = np.sort(to_host(k_distances(X, k, **options)))
    label = "suggested eps" if eps is None else "eps"
    if eps is None:
        eps = suggest_eps(X, k, **options)
    _, spec = resolve_input(X, Spec(metric=options.get("metric"), metric_params=options.get("metric_params")))
    unit = get_eps_unit(spec)
    row_count = len(distances)
    core_fraction = np.searchsorted(distances, eps, side="right") / row_count
    ranks = np.linspace(0, row_count - 1, min(row_count, MAX_CURVE_POINTS)).round().astype(np.int64)

    ax = get_or_create_axes(ax)
    ax.plot((ranks + 1) / row_count, distances[ranks], color=BASE_COLORS[0], linewidth=2)
    label += f" {format_eps(eps, unit)}: {core_fraction:.1%} are cores"
    ax.axhline(eps, color=BASE_COLORS[3], linestyle="--", label=label)
    # A few outliers would flatten the knee of the curve.
    finite = distances[: np.searchsorted(distances, np.inf)]
    percentile_90, largest = (finite[len(finite) * 9 // 10], finite[-1]) if len(finite) else (0, 0)
    ax.set(xlim=(0, 1.01), ylim=(0, 1.15 * max(eps, percentile_90, min(largest, 4 * eps))))
    ax.set(xlabel="share of the points", ylabel=f"k-distance ({unit})" if unit else "k-distance")
    ax.set_title(f"The least eps that makes each point a core, for min_samples {k}", fontsize="medium")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(alpha=0.3)
    ax.legend(loc="upper left")
    return ax


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _is_3d(ax: Axes | None) -> bool:
    return ax is not None and ax.name == "3d"


def _scale_map_axes(ax: Axes, viewport: Viewport) -> None:
    # A degree of longitude is shorter than one of latitude by the cosine of the latitude.
    ax.set_aspect(1 / math.cos(math.radians(min(abs(viewport.bottom + viewport.top) / 2, 89))))
    if viewport.right > 180:
        ax.xaxis.set_major_formatter(FuncFormatter(lambda east, _: f"{(east + 180) % 360 - 180:.8g}"))
    ax.ticklabel_format(axis="y" if viewport.right > 180 else "both", useOffset=False)


def _scale_3d_axes(ax: Any, coordinates: Coordinates, viewport: Viewport) -> None:
    """Equal scales, except that no side of the box is too short to read."""
    z = np.asarray(coordinates.z)[viewport.contains(coordinates.x, coordinates.y)]
    padding = 0.03 * (np.ptp(z) or max(viewport.width, viewport.height, abs(z[0]) / 1000))
    ax.set_zlim(z.min() - padding, z.max() + padding)
    extents = np.array([viewport.width, viewport.height, np.ptp(ax.get_zlim())])
    sides = np.maximum(extents / extents.max(), 1 / MAX_ASPECT_RATIO)
    ax.set_box_aspect(sides, zoom=BOX_ZOOM)
    for name, side in zip("xyz", sides, strict=True):
        ax.locator_params(axis=name, nbins=max(1, round(4 * side)), prune="both" if side > 0.5 else None)
        getattr(ax, f"{name}axis").labelpad = 10
    ax.tick_params(labelsize="x-small")


def _show_map_coordinates(ax: Axes) -> None:
    """Print eastings and northings in full, where matplotlib would subtract an offset, and so with fewer ticks."""
    ax.ticklabel_format(useOffset=False, scilimits=(-5, 9))
    if max(map(abs, ax.get_xlim())) >= 1e4 and not _is_3d(ax):
        ax.locator_params(axis="x", nbins=4)


def assign_colors(sizes: np.ndarray) -> np.ndarray:
    """An RGB color for each cluster, followed by the noise color, so that every label is an index.

    The largest clusters get BASE_COLORS, which are the most distinct. For the rest, irrational steps keep consecutive
    colors far apart, and a minimum saturation keeps them distinct from gray.
    """
    rank = np.arange(len(sizes))
    hue, saturation, value = (rank * step % 1 for step in (GOLDEN_RATIO, math.sqrt(2), math.sqrt(3)))
    by_rank = hsv_to_rgb(np.column_stack([hue, 0.5 + 0.45 * saturation, 0.7 + 0.25 * value]))
    by_rank[: len(BASE_COLORS)] = np.array([to_rgb(color) for color in BASE_COLORS])[: len(sizes)]
    colors = np.full((len(sizes) + 1, 3), NOISE_COLOR)
    colors[np.argsort(-sizes, kind="stable")] = by_rank
    return colors


def _draw_markers(
    ax: Any, coordinates: Coordinates, labels: np.ndarray, core_mask: np.ndarray, colors: np.ndarray
) -> list[Line2D]:
    """Cores as discs, borders as rings and noise as crosses. Return the three legend handles."""
    area = float(np.clip(1200 / math.sqrt(len(labels)) - 6, 4, 36))
    line_width = math.sqrt(area) / 5
    order = np.arange(len(labels)) if coordinates.z is None else np.argsort(coordinates.z)  # the nearest comes last
    noise, cores, borders = (order[mask[order]] for mask in (labels < 0, core_mask, (labels >= 0) & ~core_mask))

    def scatter(rows: np.ndarray, **style: Any) -> None:
        if _is_3d(ax):
            style |= {"zs": np.asarray(coordinates.z)[rows], "depthshade": False}
        ax.scatter(coordinates.x[rows], coordinates.y[rows], **style)

    scatter(noise, s=0.7 * area, color=NOISE_COLOR, marker="x", linewidths=line_width)
    scatter(cores, s=area, c=colors[labels[cores]], linewidths=0)
    scatter(borders, s=area, facecolors="white", edgecolors=colors[labels[borders]], linewidths=line_width)
    return [
        _make_legend_handle("o", LEGEND_COLOR),
        _make_legend_handle("o", LEGEND_COLOR, "white"),
        _make_legend_handle("x", NOISE_COLOR),
    ]


def _draw_image(
    ax: Axes, coordinates: Coordinates, labels: np.ndarray, core_mask: np.ndarray, colors: np.ndarray
) -> list[Line2D]:
    """Each pixel shows a core if it has one, or else a border, or else noise. Return the three legend handles."""
    # A point's code is its row in the palette: empty, noise, each cluster's borders, each cluster's cores.
    cluster_colors = colors[:-1]
    palette = np.full((2 + 2 * len(cluster_colors), 4), 255, np.uint8)
    palette[0, 3] = 0
    palette[1:, :3] = (255 * np.concatenate([colors[-1:], BORDER_BRIGHTNESS * cluster_colors, cluster_colors])).round()
    ax.add_image(PointImage(ax, coordinates, labels + 2 + len(cluster_colors) * core_mask, palette))
    return [
        _make_legend_handle("s", LEGEND_COLOR),
        _make_legend_handle("s", BORDER_BRIGHTNESS * LEGEND_COLOR),
        _make_legend_handle("s", NOISE_COLOR),
    ]


def _make_legend_handle(marker: str, color: Any, face: str | None = None) -> Line2D:
    return Line2D([], [], linestyle="", marker=marker, color=tuple(color), markerfacecolor=face or tuple(color))


def _annotate(ax: Any, coordinates: Coordinates, subject: PlotSubject, handles: list[Line2D], note: str) -> None:
    # A column's name is the user's text: its dollar signs must not start mathtext.
    plain_text = {"parse_math": False, "usetex": False}
    ax.set_title(f"{subject.title}\n{note}" if note else subject.title, fontsize="medium", **plain_text)
    for axis, name in zip("xyz" if _is_3d(ax) else "xy", coordinates.names, strict=False):
        getattr(ax, f"set_{axis}label")(name, **plain_text)
    clustered_count = np.count_nonzero(subject.labels >= 0)
    if subject.core_mask is None:
        captions, handles = [f"{clustered_count:,} clustered"], handles[::2]
    else:
        core_count = np.count_nonzero(subject.core_mask)
        captions = [f"{core_count:,} core", f"{clustered_count - core_count:,} border"]
    captions.append(f"{len(subject.labels) - clustered_count:,} noise")
    # Below the axis label, where it hides no point, at a distance in text heights that suits axes of any size.
    inches = (1 if _is_3d(ax) else 3.2) * matplotlib.rcParams["font.size"] / 72
    below_axes = ax.transAxes + ScaledTranslation(0, -inches, ax.figure.dpi_scale_trans)
    style: dict[str, Any] = {"ncols": 3, "frameon": False, "handletextpad": 0.1, "columnspacing": 1}
    ax.legend(handles, captions, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below_axes, **style)

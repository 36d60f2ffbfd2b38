"""An image of many points, rasterized whenever it is drawn: at the output's resolution, and for the current view.

So it stays sharp at any dpi, after a zoom, and as 3-D axes turn. The time is linear in the number of points.
"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from gpudbscan.api.plot_coordinates import BLOCK_ELEMENTS, Coordinates, Viewport

DIAMETER_RANGE = 0.5, 4.0  # of a point's disc, in typographic points
DIAMETER_FACTOR = 200  # the diameter is this over the square root of the number of points in view
# A pixel shows its point with the greatest key: whether it is clustered, above its height, above its color code.
CODE_BITS, HEIGHT_BITS = 32, 30
EMPTY_CODE, NOISE_CODE = 0, 1


class PointImage(AxesImage):
    """`codes` has each point's row in the RGBA `palette`. Where heights are equal or absent, the greater code shows."""

    def __init__(self, ax: Axes, coordinates: Coordinates, codes: np.ndarray, palette: np.ndarray) -> None:
        super().__init__(ax, origin="lower", interpolation="nearest")
        self.coordinates, self.codes, self.palette = coordinates, codes, palette
        self.rasterized_view: object = None
        self.set_data(palette[None, :1])
        self.set_in_layout(False)

    def get_extent(self) -> tuple[float, float, float, float]:
        return (*self.axes.viewLim.intervalx, *self.axes.viewLim.intervaly)  # type: ignore[union-attr]

    def make_image(self, renderer: Any, magnification: float = 1.0, unsampled: bool = False) -> Any:
        """Return the pixels and their lower left corner in display coordinates, which matplotlib draws as they are."""
        ax: Any = self.axes
        left, bottom, right, top = (round(edge * magnification) for edge in ax.bbox.extents)
        pixel_box = Viewport(left=left, right=max(right, left + 1), bottom=bottom, top=max(top, bottom + 1))
        pixels_per_point = renderer.points_to_pixels(1.0) * magnification
        projection: Any = ax.get_proj() if ax.name == "3d" else None
        scales = ax.get_xscale(), ax.get_yscale()
        view = pixel_box, pixels_per_point, ax.viewLim.bounds, scales, np.ravel(projection).tolist()
        if view != self.rasterized_view:
            self.rasterized_view = view
            self.set_data(self.rasterize(pixel_box, magnification, pixels_per_point, projection))
        return np.asarray(self.get_array()), left / magnification, bottom / magnification, None

    def rasterize(self, box: Viewport, magnification: float, pixels_per_point: float, projection: Any) -> np.ndarray:
        width, height = int(box.width), int(box.height)
        keys, visible_count = np.full(height * width, EMPTY_CODE, np.int64), 0
        for start in range(0, len(self.codes), BLOCK_ELEMENTS):
            block = slice(start, start + BLOCK_ELEMENTS)
            points, heights = self.project_points(block, projection)
            x, y = self.axes.transData.transform(points).T * magnification  # type: ignore[union-attr]
            is_visible = (x >= box.left) & (x < box.right) & (y >= box.bottom) & (y < box.top)
            codes = self.codes[block][is_visible]
            levels = (codes > NOISE_CODE).astype(np.int64) << HEIGHT_BITS
            if heights is not None:
                levels |= (heights[is_visible].clip(0, 1) * ((1 << HEIGHT_BITS) - 1)).astype(np.int64)
            rows, columns = (y[is_visible] - box.bottom).astype(np.int64), (x[is_visible] - box.left).astype(np.int64)
            np.maximum.at(keys, rows * width + columns, levels << CODE_BITS | codes)
            visible_count += len(codes)
        diameter = np.clip(DIAMETER_FACTOR / math.sqrt(max(visible_count, 1)), *DIAMETER_RANGE) * pixels_per_point
        discs = dilate_to_discs(keys.reshape(height, width), max(1, round(diameter)))
        return np.asarray(self.palette[discs & ((1 << CODE_BITS) - 1)])

    def project_points(self, block: slice, projection: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the points in the axes' 2-D data coordinates, and their nearness to the viewer from 0 to 1."""
        x, y, z = self.coordinates.x[block], self.coordinates.y[block], self.coordinates.z
        if z is None:
            return np.column_stack([x, y]), None
        if projection is None:
            return np.column_stack([x, y]), compress_to_unit_interval(z[block] - z[0])
        homogeneous = projection @ np.array([x, y, z[block], np.ones(len(x))])
        x, y, depth = homogeneous[:3] / homogeneous[3]
        return np.column_stack([x, y]), compress_to_unit_interval(-depth)


def compress_to_unit_interval(values: np.ndarray) -> np.ndarray:
    """An increasing function that keeps about 18 significant bits of values of any magnitude in HEIGHT_BITS."""
    bits = np.abs(values).view(np.int64)
    return np.asarray(0.5 + np.copysign(bits * 2.0**-64, values))


def dilate_to_discs(keys: np.ndarray, diameter: int) -> np.ndarray:
    """Spread each pixel's key over a disc of `diameter` pixels, keeping the greatest."""
    if diameter == 1:
        return keys
    height, width = keys.shape
    padded = np.pad(keys, ((diameter // 2, diameter), (diameter // 2, diameter)))
    discs, center = keys.copy(), (diameter - 1) / 2
    for row, column in np.ndindex(diameter, diameter):
        if math.hypot(row - center, column - center) <= diameter / 2:
            np.maximum(discs, padded[row : row + height, column : column + width], out=discs)
    return discs

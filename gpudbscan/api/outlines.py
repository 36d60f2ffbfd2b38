"""Each cluster's convex hull, through Shapely. Every outline is a valid geometry that covers the cluster's rows.

Only the vertices of the hulls are kept between blocks, since the hull of those is the hull of all the rows.
"""

from functools import partial
from typing import Any

import numpy as np

from gpudbscan.algorithms.periodic_bounds import find_periodic_bounds
from gpudbscan.algorithms.row_blocks import Block
from gpudbscan.algorithms.summaries import Space
from gpudbscan.api.fitted_rows import FittedRows
from gpudbscan.devices.cpu import NUMPY_CPU
from gpudbscan.metrics.traits import MetricTraits

try:
    import geopandas
    import shapely
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'outlines need {error.name}: run pip install ".[geo]" in a clone of gpudbscan', name=error.name
    ) from error

LONGITUDE_LATITUDE_CRS = "EPSG:4326"
MIN_POLAR_LATITUDE = 60  # a wide cluster with rows nearer to the equator is a band, such as a continent
DATE_LINE = shapely.LineString([(180, -90), (180, 90)])


def check_outline_columns(traits: MetricTraits, column_count: int) -> None:
    if column_count not in (2, 3):
        raise ValueError(f"outlines need 2 or 3 columns, of which x and y come first; the fit has {column_count}")
    if traits.allows_nan:
        raise ValueError(f"outlines need complete coordinates, and metric={traits.name!r} allows missing ones")


def make_outline_frame(columns: dict[str, np.ndarray], rows: FittedRows, crs: Any) -> Any:
    """The outlines are in the CRS of the input, unless `crs` declares another for the fit's coordinates."""
    space = rows.space
    check_outline_columns(space.traits, rows.X.shape[1])
    rows.training_data.check_values(rows.X)
    georeference, output_crs = rows.training_data.spec.georeference, None
    if crs is None and georeference:
        crs, output_crs = georeference.fit_crs, georeference.crs
    if crs is None and space.traits.is_spherical:
        crs = LONGITUDE_LATITUDE_CRS
    outlines = shapely.orient_polygons(compute_outlines(rows, space)) if rows.cluster_count else []
    frame = geopandas.GeoDataFrame(columns, geometry=geopandas.array.from_shapely(outlines), crs=crs)
    return frame if output_crs in (None, crs) else frame.to_crs(output_crs)


def compute_outlines(rows: FittedRows, space: Space) -> np.ndarray:
    with rows.open_blocks(NUMPY_CPU) as blocks:
        blocks = blocks.transform(space.wrap_block)
        lower = None if space.period is None else find_periodic_bounds(blocks, rows.cluster_count, space.period).lower
        hulls = blocks.reduce(
            partial(compute_block_hulls, space=space, cluster_count=rows.cluster_count, lower=lower), merge_hulls
        )
    return join_hemispheres(*hulls.reshape(-1, 2).T) if space.traits.is_spherical else hulls


def compute_block_hulls(block: Block, space: Space, cluster_count: int, lower: Any) -> np.ndarray:
    """A hull continues past a periodic box's edge. On the sphere there is one for each side of the date line."""
    rows = np.flatnonzero(block.labels >= 0)
    labels, points = block.labels[rows], block.points.X[rows, :2].astype(np.float64)
    if space.traits.is_spherical:
        degrees = points if space.traits.angle_unit == "degrees" else np.degrees(points)
        is_past_date_line = points[:, 1] < lower[labels, 1]
        return compute_hulls(degrees[:, ::-1], 2 * labels + is_past_date_line, 2 * cluster_count)
    if space.period is not None:
        points += (points < lower[labels, :2]) * space.period[:2]
    return compute_hulls(points, labels, cluster_count)


def compute_hulls(points: np.ndarray, owners: np.ndarray, hull_count: int) -> np.ndarray:
    """The hull of each owner's points, or None if it has none.

    The points go into a line, which unlike a MultiPoint is a single object. A line needs two, so the first is repeated.
    """
    order = np.argsort(owners, kind="stable")
    order = np.repeat(order, 1 + (np.diff(owners[order], prepend=-1) > 0))
    lines = shapely.linestrings(points[order], indices=owners[order], out=np.full(hull_count, None))
    return np.asarray(shapely.convex_hull(lines))


def merge_hulls(*hull_arrays: np.ndarray) -> np.ndarray:
    points, owners = zip(*(shapely.get_coordinates(hulls, return_index=True) for hulls in hull_arrays), strict=True)
    return compute_hulls(np.concatenate(points), np.concatenate(owners), len(hull_arrays[0]))


def shift_longitudes(geometries: np.ndarray, degrees: float) -> np.ndarray:
    return np.asarray(shapely.transform(geometries, lambda points: points + np.array([degrees, 0])))


def join_hemispheres(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Outlines from the hulls of each cluster's rows before the date line, going east, and after it.

    A hull that crosses the line is split there, as GeoJSON requires. Each part is built from the rows' own longitudes,
    which a shift by 360 degrees and back would round.
    """
    outlines, crosses = before.copy(), ~shapely.is_missing(after)
    whole = merge_hulls(before, shift_longitudes(after, 360))
    cuts = shapely.intersection(whole[crosses], DATE_LINE)
    parts = merge_hulls(before[crosses], cuts), merge_hulls(after[crosses], shift_longitudes(cuts, -360))
    outlines[crosses] = shapely.union(*parts)

    # A plane hull of rows around a pole would leave out the pole and the centroid, so their outline is a polar cap.
    west, south, east, north = shapely.bounds(whole).T
    surrounds_pole = (east - west > 180) & ((south >= MIN_POLAR_LATITUDE) | (north <= -MIN_POLAR_LATITUDE))
    caps = shapely.box(-180, np.where(north < 0, -90, south), 180, np.where(south > 0, 90, north))
    return np.where(surrounds_pole, caps, outlines)

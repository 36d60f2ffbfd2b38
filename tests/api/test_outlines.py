"""`to_geopandas`: every outline is valid, and covers its cluster's rows."""

import numpy as np
import pytest

import gpudbscan
from tests.samples import make_gaussian_clusters

shapely = pytest.importorskip("shapely")


def make_outlines(X, eps, **options):
    return gpudbscan.fit(X, eps, 1, **options).summarize(X).to_geopandas()


def test_hulls_of_a_square_a_line_and_a_point():
    X = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0.5, 0.5, 1], [5, 5, 0], [6, 6, 0], [7, 7, 0], [20, 0, 0]]
    frame = make_outlines(X, 1.5)
    expected = [shapely.box(0, 0, 1, 1), shapely.LineString([(5, 5), (7, 7)]), shapely.Point(20, 0)]
    assert shapely.equals(frame.geometry.to_numpy(), expected).all()
    assert frame.crs is None and frame["size"].tolist() == [5, 3, 1] and frame.geometry[0].exterior.is_ccw


@pytest.mark.parametrize("block_memory", [None, 5000])
def test_outlines_are_split_at_the_date_line(block_memory):
    X = make_gaussian_clusters(0, 500, 2)
    X[:, 1] = (X[:, 1] - X[0, 1]) % 360 - 180
    result = gpudbscan.fit(X, "90 km", 1, metric="geographic")
    result.training_data.settings = result.training_data.settings._replace(max_memory=block_memory)
    frame = result.summarize(X).to_geopandas()
    outlines = frame.geometry.to_numpy()
    assert frame.crs.to_epsg() == 4326 and frame.is_valid.all() and "MultiPolygon" in set(frame.geom_type)
    assert shapely.covers(outlines[result.labels], shapely.points(X[:, ::-1])).all()
    unwrapped = np.c_[X[:, 1] % 360, X[:, 0]]
    areas = [shapely.MultiPoint(unwrapped[result.labels == label]).convex_hull.area for label in range(len(frame))]
    np.testing.assert_allclose(shapely.area(outlines), areas, atol=1e-9)


def test_degenerate_and_polar_outlines():
    X = [[0, 179.9], [0, -179.9], [40, 180], [40, -180], [-89.9, 0], [-89.9, 120], [-89.8, -120]]
    pair, one_position, polar = make_outlines(X, "40 km", metric="geographic").geometry
    assert pair.equals(shapely.MultiLineString([[(179.9, 0), (180, 0)], [(-180, 0), (-179.9, 0)]]))
    assert one_position.equals(shapely.MultiPoint([(180, 40), (-180, 40)]))
    assert polar.equals(shapely.box(-180, -90, 180, -89.8))


def test_an_outline_continues_past_a_periodic_edge():
    (outline,) = make_outlines([[9.5, 1], [0.5, 1], [9.5, 2]], 1.5, boxsize=10).geometry
    assert outline.equals(shapely.Polygon([(9.5, 1), (10.5, 1), (9.5, 2)]))


def test_no_clusters_and_a_given_crs():
    frame = gpudbscan.fit(np.eye(2), 0.1, 2).summarize(np.eye(2)).to_geopandas(crs=32633)
    assert frame.empty and frame.crs.to_epsg() == 32633


def test_wide_or_modified_input_is_refused():
    with pytest.raises(ValueError, match=r"2 or 3 columns.*has 4"):
        make_outlines(np.eye(4), 1.0)
    X = np.eye(2)
    summary = gpudbscan.fit(X, 2, 1).summarize(X)
    X += 1
    with pytest.raises(ValueError, match="modified since"):
        summary.to_geopandas()

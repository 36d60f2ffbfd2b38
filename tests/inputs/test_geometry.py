"""GeoDataFrames and GeoSeries of points as the input of the library."""

import io
import pickle

import numpy as np
import pytest
from sklearn.cluster import DBSCAN as ReferenceDBSCAN

import gpudbscan
from gpudbscan.errors import InvalidValueError

geopandas = pytest.importorskip("geopandas")
shapely = pytest.importorskip("shapely")

# At latitude 60, 0.001 degrees are 56 m to the east and 111 m to the north.
DEGREES = [[15, 60], [15.001, 60], [15, 60.001]]
LABELS_AT_60_METERS = [0, 0, -1]


def make_points(coordinates, crs=None):
    return geopandas.GeoSeries(shapely.points(coordinates), crs=crs)


@pytest.mark.parametrize("crs", [4326, "OGC:CRS84", 4258, 32633, 3857, 3395, 3035, "+proj=utm +zone=33 +units=ft"])
def test_a_length_is_measured_on_the_ground_in_any_crs(crs):
    points = make_points(DEGREES, 4326).to_crs(crs)
    frame = geopandas.GeoDataFrame({"population": [1, 500, 9]}, geometry=points)
    for X in points, points.array, frame:
        result = gpudbscan.fit(X, "60 m", 2)
        assert result.labels.tolist() == result.predict(X).tolist() == LABELS_AT_60_METERS
        assert result.crs == points.crs
    assert gpudbscan.fit(frame, "54 m", 2).n_clusters == 0
    assert gpudbscan.neighbor_counts(frame, "0.06 km").tolist() == [2, 2, 1]
    assert gpudbscan.radius_graph(frame, "60 m").nnz == 5
    assert [result.n_clusters for result in gpudbscan.sweep(frame, ["54 m", "60 m"], 2)] == [0, 1]
    assert gpudbscan.DBSCAN("60 m", min_samples=2).fit_predict(frame).tolist() == LABELS_AT_60_METERS
    assert gpudbscan.dbscan(frame, "60 m", min_samples=2)[1].tolist() == LABELS_AT_60_METERS
    outlines = result.summarize(frame).to_geopandas()
    assert outlines.crs == points.crs
    assert outlines.geometry[0].hausdorff_distance(shapely.LineString(points[:2].tolist())) < 1e-6


def test_labels_equal_scikit_learns_for_degrees_and_for_a_projection():
    degrees = np.random.default_rng(0).normal([15, 60], 0.01, (300, 2))
    points = make_points(degrees, 4326)
    expected = ReferenceDBSCAN(200 / 6_371_008.8, metric="haversine").fit_predict(np.radians(degrees[:, ::-1]))
    assert len(set(expected)) > 2
    assert (gpudbscan.fit(points, 200).labels == expected).all()
    assert (gpudbscan.fit(points, 200 / 6_371_008.8, metric="haversine").labels == expected).all()
    projected = points.to_crs(32633)
    assert (gpudbscan.fit(projected, 200, metric="geographic").labels == expected).all()
    expected = ReferenceDBSCAN(200).fit_predict(projected.get_coordinates())
    assert (gpudbscan.fit(projected, "200 m").labels == expected).all()
    assert gpudbscan.suggest_eps(projected) == gpudbscan.suggest_eps(projected.get_coordinates())


def test_a_number_is_in_the_unit_of_a_projection_and_ft_is_its_own_foot():
    points = make_points([[1e6, 2e5], [1e6 + 100, 2e5]], 2263)
    for eps in 100, "100 ft", "30.5 m":
        assert gpudbscan.fit(points, eps, 2).n_clusters == 1
    assert gpudbscan.fit(points, "30.4 m", 2).n_clusters == 0
    assert "eps=100 US survey foot" in repr(gpudbscan.fit(points, 100, 2))
    assert gpudbscan.k_distances(points, 2).tolist() == [100, 100]


def test_z_is_converted_to_the_horizontal_unit():
    points = make_points([[5e5, 5e6, 0], [5e5, 5e6, 3], [5e5, 5e6, 7]], "EPSG:26918+6360")  # z in feet
    result = gpudbscan.fit(points, "1 m", 2)
    assert result.labels.tolist() == result.predict(points).tolist() == [0, 0, -1]
    with pytest.raises(ValueError, match="converted z"):
        result.predict([[5e5, 5e6, 3]])
    with pytest.raises(ValueError, match="convert x, y and z"):
        result.predict(points.set_crs(32618, allow_override=True))


@pytest.mark.parametrize("crs", [4326, 3857])
def test_z_on_the_globe_is_ignored_only_if_it_is_constant(crs):
    points = make_points(DEGREES, 4326).to_crs(crs)
    assert gpudbscan.fit(points.force_3d(12), 60, 2).labels.tolist() == LABELS_AT_60_METERS
    with pytest.raises(ValueError, match=r"differ in z.*force_2d"):
        gpudbscan.fit(points.force_3d([0, 500, 0]), 60, 2)


@pytest.mark.parametrize(
    ("crs", "options", "message"),
    [
        (4326, {"metric": "euclidean"}, "contradicts the geographic CRS 'WGS 84'"),
        (4326, {"metric": "cosine"}, "contradicts"),
        (32633, {"metric": "precomputed"}, "holds points"),
        (32633, {"metric": "sqeuclidean", "eps": "1 m"}, "eps must be a number"),
        (32633, {"metric": "minkowski", "metric_params": {"w": [1, 2]}, "eps": "1 m"}, "eps must be a number"),
        (4807, {}, "unit: grad"),
        ("IAU_2015:49900", {}, "not the Earth's"),
        (None, {}, "no CRS, and x and y may be degrees"),
        (None, {"metric": "euclidean", "eps": "1 m"}, "eps must be a number"),
    ],
)
def test_a_metric_or_unit_that_the_crs_does_not_support_is_refused(crs, options, message):
    with pytest.raises(ValueError, match=message):
        gpudbscan.fit(make_points(DEGREES, crs), **options)


def test_without_a_crs_the_metric_decides():
    points = make_points(DEGREES)
    assert gpudbscan.fit(points, 60, 2, metric="geographic").labels.tolist() == LABELS_AT_60_METERS
    assert gpudbscan.fit(points, 0.0011, 2, metric="euclidean").labels.tolist() == [0, 0, 0]
    assert gpudbscan.fit(make_points([[1000, 0], [1001, 0]]), 1, 2).n_clusters == 1


@pytest.mark.parametrize(("crs", "metric"), [(3857, "euclidean"), ("ESRI:54009", None), (32620, None)])
def test_a_length_is_refused_where_the_projection_distorts_it(crs, metric):
    points = make_points(DEGREES, 4326).to_crs(crs)
    with pytest.raises(ValueError, match="differ from those on the ground"):
        gpudbscan.fit(points, "60 m", 2, metric=metric)
    assert gpudbscan.fit(points, 1000, 2, metric=metric).n_clusters == 1
    assert gpudbscan.fit(points, "60 m", 2, metric="geographic").labels.tolist() == LABELS_AT_60_METERS


@pytest.mark.parametrize(
    ("wkt", "message"),
    [
        (None, "missing or empty"),
        ("POINT EMPTY", "missing or empty"),
        ("POLYGON ((0 0, 1 0, 1 1, 0 0))", "Polygon.*centroids"),
        ("MULTIPOINT (0 0)", "MultiPoint.*centroids"),
        ("POINT (0 0)", "z is missing"),
    ],
)
def test_an_invalid_geometry_is_reported_with_its_row(wkt, message):
    with pytest.raises(InvalidValueError, match=message) as caught:
        gpudbscan.fit(geopandas.GeoSeries.from_wkt(["POINT Z (0 0 0)", wkt], crs=32633))
    assert caught.value.row == 1


@pytest.mark.parametrize("crs", [4326, 32633, 3857])
def test_predict_transforms_another_crs_and_refuses_a_missing_one(crs):
    points = make_points(DEGREES, 4326)
    for model in (
        gpudbscan.fit(points.to_crs(crs), "60 m", 2),
        gpudbscan.DBSCAN("60 m", min_samples=2).fit(points.to_crs(crs)),
    ):
        for query_crs in 4326, 3035, 3857:
            assert model.predict(points.to_crs(query_crs)).tolist() == LABELS_AT_60_METERS
        with pytest.raises(ValueError, match="X has no CRS"):
            model.predict(make_points(DEGREES))


def test_predict_between_arrays_and_geometry():
    points = make_points(DEGREES, 4326)
    array_result = gpudbscan.fit(np.array(DEGREES)[:, ::-1], 60, 2, metric="geographic")
    assert array_result.predict(points.to_crs(32633)).tolist() == LABELS_AT_60_METERS
    with pytest.raises(ValueError, match="ambiguous"):
        gpudbscan.fit(points, 60, 2).predict(DEGREES)
    with pytest.raises(ValueError, match="the fit had none"):
        gpudbscan.fit(DEGREES, 1, 2).predict(points)


def test_the_estimator_refuses_a_number_that_could_be_degrees_or_meters():
    points = make_points(DEGREES, 4326)
    with pytest.raises(ValueError, match="pass metric='geographic'"):
        gpudbscan.DBSCAN(60).fit(points)
    assert gpudbscan.DBSCAN(60, min_samples=2, metric="geographic").fit_predict(points).tolist() == LABELS_AT_60_METERS


def test_a_pickled_estimator_keeps_the_crs_as_plain_data():
    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert module == "gpudbscan.estimator" or module.startswith("numpy")
            return super().find_class(module, name)

    points = make_points(DEGREES, 4326)
    model = gpudbscan.DBSCAN("60 m", min_samples=2).fit(points.to_crs(32633))
    assert PlainUnpickler(io.BytesIO(pickle.dumps(model))).load().predict(points).tolist() == LABELS_AT_60_METERS


@pytest.mark.parametrize("crs", [4326, 32633])
def test_the_hierarchy_takes_geometry(crs):
    east = [0, 1, 2, 3, 100, 101, 102, 103]
    points = make_points([[15 + step / 1000, 60] for step in east], 4326)
    expected = [0] * 4 + [1] * 4
    hierarchy = gpudbscan.build_hierarchy(points.to_crs(crs), min_samples=2)
    assert hierarchy.core_distances == pytest.approx(55.7, rel=0.01)
    assert hierarchy.extract_dbscan("60 m").labels.tolist() == expected
    result = hierarchy.extract_hdbscan(min_cluster_size=3, epsilon="100 m")
    model = pickle.loads(pickle.dumps(gpudbscan.HDBSCAN(min_cluster_size=3).fit(points.to_crs(crs))))
    assert result.crs.to_epsg() == crs
    assert result.predict(points.to_crs(3857)).tolist() == model.predict(points.to_crs(3857)).tolist() == expected


def test_plots_take_geometry():
    from matplotlib.figure import Figure

    points = make_points(DEGREES, 4326)
    for clustering in gpudbscan.fit(points, 60, 2), gpudbscan.DBSCAN("60 m", min_samples=2).fit(points):
        ax = gpudbscan.plot(points, clustering, ax=Figure().subplots())
        assert ax.get_xlim()[0] < 15 < ax.get_xlim()[1] < 16
        assert "eps 60 m" in ax.get_title()
    ax = gpudbscan.plot_k_distances(points.to_crs(32633), 2, eps=60, ax=Figure().subplots())
    assert ax.get_ylabel() == "k-distance (m)"

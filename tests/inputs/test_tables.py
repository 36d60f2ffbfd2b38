"""Column names decide the order of latitude and longitude, and `predict` checks them."""

import datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest

import gpudbscan

# The first two points are 73 m apart. With the columns swapped they would be 111 m apart.
LATITUDES, LONGITUDES = [48.85, 48.85, 48.9], [2.35, 2.351, 2.4]
LONGITUDE_FIRST = {"pickup_lon": LONGITUDES, "pickup_lat": LATITUDES}
LATITUDE_FIRST = {"pickup_lat": LATITUDES, "pickup_lon": LONGITUDES}
COORDINATES = np.c_[LATITUDES, LONGITUDES]
EXPECTED = [0, 0, -1]


@pytest.fixture(params=[("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")], ids=str)
def make_table(request):
    library, constructor = request.param
    return getattr(pytest.importorskip(library), constructor)


@pytest.mark.parametrize("columns", [LONGITUDE_FIRST, LATITUDE_FIRST])
def test_names_decide_the_order_in_every_function(make_table, columns):
    table, options = make_table(columns), {"metric": "geographic"}
    for max_memory in None, "100MB":
        result = gpudbscan.fit(table, "100 m", 2, max_memory=max_memory, **options)
        assert result.labels.tolist() == EXPECTED
        assert result.predict(make_table(LONGITUDE_FIRST)).tolist() == EXPECTED
        assert result.predict(make_table(LATITUDE_FIRST)).tolist() == EXPECTED
    assert gpudbscan.sweep(table, [100], 2, **options)[0].labels.tolist() == EXPECTED
    assert gpudbscan.neighbor_counts(table, 100, **options).tolist() == [2, 2, 1]
    assert gpudbscan.radius_graph(table, 100, **options).nnz == 5
    assert gpudbscan.k_distances(table, 2, **options)[0] == pytest.approx(73.2, abs=0.1)
    assert gpudbscan.suggest_eps(table, 2, **options) == gpudbscan.suggest_eps(COORDINATES, 2, **options)
    radians = make_table({name: np.radians(values) for name, values in columns.items()})
    assert gpudbscan.fit(radians, 100 / 6_371_008.8, 2, metric="haversine").labels.tolist() == EXPECTED


@pytest.mark.parametrize("columns", [LONGITUDE_FIRST, LATITUDE_FIRST])
def test_names_decide_the_order_in_the_estimator(make_table, columns):
    table = make_table(columns)
    model = gpudbscan.DBSCAN("100 m", min_samples=2, metric="geographic").fit(table)
    assert model.labels_.tolist() == model.predict(table).tolist() == EXPECTED
    np.testing.assert_array_equal(model.components_, np.array(list(columns.values())).T[:2])


@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize(
    "fit",
    [
        lambda X: gpudbscan.fit(X, 100, 2, metric="geographic"),
        lambda X: gpudbscan.DBSCAN(100, min_samples=2, metric="geographic").fit(X),
    ],
)
def test_predict_with_names_on_one_side_only(fit):
    assert fit(COORDINATES).predict(pd.DataFrame(LONGITUDE_FIRST)).tolist() == EXPECTED
    assert fit(pd.DataFrame(LATITUDE_FIRST)).predict(COORDINATES).tolist() == EXPECTED
    with pytest.raises(ValueError, match="had the longitude first"):
        fit(pd.DataFrame(LONGITUDE_FIRST)).predict(COORDINATES)


def test_x_and_y_are_not_latitude_and_longitude(make_table):
    with pytest.raises(ValueError, match="'x' is the longitude"):
        gpudbscan.fit(make_table({"x": LONGITUDES, "y": LATITUDES}), 100, 2, metric="geographic")
    table = make_table({"y": LATITUDES, "x": LONGITUDES})
    assert gpudbscan.fit(table, 100, 2, metric="geographic").labels.tolist() == EXPECTED


def test_predict_rejects_other_column_names(make_table):
    result = gpudbscan.fit(make_table({"a": [0.0, 0.0], "b": [5.0, 5.0]}), 1, 2)
    assert result.predict([[0, 5]]).tolist() == result.predict(make_table({"a": [0], "b": [5]})).tolist() == [0]
    with pytest.raises(ValueError, match=r"expected \['a', 'b'\], got \['b', 'a'\]"):
        result.predict(make_table({"b": [5.0], "a": [0.0]}))


@pytest.mark.parametrize("value", [datetime.datetime(2024, 1, 1), datetime.timedelta(days=1)], ids=str)
def test_a_column_of_times_is_not_read_as_numbers(make_table, value):
    table = make_table({"x": [0.0, 0.0], "when": [value, value]})
    result = gpudbscan.fit(make_table({"x": [0.0, 0.0], "when": [0, 0]}), 1, 2)
    for call in partial(gpudbscan.fit, eps=1), gpudbscan.DBSCAN().fit, gpudbscan.HDBSCAN(2).fit, result.predict:
        with pytest.raises(TypeError, match="column 'when' of X holds dates, times or durations"):
            call(table)


@pytest.mark.parametrize("value", [datetime.date(2024, 1, 1), datetime.time(9)], ids=str)
def test_polars_dates_and_times_of_day_are_not_read_as_numbers(value):
    frame = pytest.importorskip("polars").DataFrame({"x": [0], "when": [value]})
    for X in frame, frame.to_struct():
        with pytest.raises(TypeError, match="column 'when'"):
            gpudbscan.fit(X, 1)


@pytest.mark.parametrize("value", [np.datetime64("2024-01-01"), np.timedelta64(1, "h")], ids=str)
def test_numpy_times_in_a_list_are_not_read_as_numbers(value):
    with pytest.raises(TypeError, match="X holds text, times"):
        gpudbscan.fit([[value, 0.5]], 1)


def test_a_null_in_an_arrow_dictionary_stays_missing():
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"value": pa.array([1.0, None]).dictionary_encode()})
    for arguments in {"X": table}, {"groups": table["value"]}, {"sample_weight": table["value"]}:
        with pytest.raises(ValueError, match="at row 1"):
            gpudbscan.fit(**{"X": [[0], [0]], "eps": 1} | arguments)
    with pytest.raises(ValueError, match="NaN"):
        gpudbscan.DBSCAN().fit(table)


@pytest.mark.parametrize("names", [("долгота", "широта"), ("经度", "纬度"), ("経度", "緯度")])
def test_names_in_other_scripts_decide_the_order(names):
    table = pd.DataFrame(COORDINATES[:, ::-1], columns=names)
    assert gpudbscan.fit(table, "100 m", 2, metric="geographic").labels.tolist() == EXPECTED

"""The plots are rendered, and their pixels are read at the expected coordinates of the points."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imread
from mpl_toolkits.mplot3d import proj3d
from scipy import sparse
from scipy.spatial import cKDTree
from scipy.spatial.distance import pdist
from sklearn.datasets import make_moons
from sklearn.exceptions import NotFittedError

import gpudbscan
from gpudbscan.api import plot_raster, plotting

# With eps 1 and min_samples 3: two chains of border, core, border, and one point of noise.
CHAINS = np.array([[0, 0], [1, 0], [2, 0], [0, 4], [1, 4], [2, 4], [5, 2]], float)


@pytest.fixture
def ax():
    figure = Figure()
    FigureCanvasAgg(figure)
    return figure.subplots()


@pytest.fixture(params=["markers", "image"])
def style(request, monkeypatch):
    if request.param == "image":
        monkeypatch.setattr(plotting, "MAX_MARKERS", 0)
        monkeypatch.setattr(plot_raster, "BLOCK_ELEMENTS", 4)
    return request.param


def get_pixel_patches(ax, points):
    """The 7 by 7 pixels around each point."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
    return [pixels[y - 3 : y + 4, x - 3 : x + 4] for x, y in ax.transData.transform(points).astype(int)]


def get_darkest_color(patch):
    colors = patch.reshape(-1, 3)
    return colors[colors.sum(axis=1).argmin()]


def get_drawn_points(ax):
    return np.concatenate([collection.get_offsets() for collection in ax.collections])


def test_clusters_differ_noise_is_gray_and_borders_differ_from_cores(ax, style):
    assert gpudbscan.plot(CHAINS, gpudbscan.fit(CHAINS, 1, 3), ax=ax) is ax
    border, core, _, _, other_core, _, noise = get_pixel_patches(ax, CHAINS)
    assert np.ptp(get_darkest_color(core)) > 80 and np.ptp(get_darkest_color(other_core)) > 80
    assert np.abs(get_darkest_color(core) - get_darkest_color(other_core)).max() > 80
    assert np.ptp(get_darkest_color(noise)) == 0 and get_darkest_color(noise)[0] < 200
    if style == "markers":
        assert border[3, 3].min() > 240 and core[3, 3].min() < 100
    else:
        assert get_darkest_color(border).sum() < 0.7 * get_darkest_color(core).sum()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["2 core", "4 border", "1 noise"]
    assert ax.get_title() == "2 clusters at eps 1, min_samples 3"
    assert len(ax.images) == (style == "image")


def test_many_clusters_each_get_a_distinct_color(ax):
    X = np.column_stack([np.arange(200.0) // 10, np.arange(200.0) % 10])
    gpudbscan.plot(X, gpudbscan.fit(X, 0.5, 1), ax=ax)
    colors = np.concatenate(
        [collection.get_facecolors() for collection in ax.collections if len(collection.get_offsets())]
    )[:, :3]
    assert len(np.unique((colors * 255).round(), axis=0)) == 200
    assert np.ptp(colors, axis=1).min() > 0.2


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_wide_data_is_projected_with_a_note_in_the_title(ax, container):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 2)))[0]
    X = CHAINS @ rotation.T + 100
    gpudbscan.plot(container(X), gpudbscan.fit(X, 1.1, 3), ax=ax)
    assert "30 dimensions projected on 2, which hold 100.0% of the variance" in ax.get_title()
    np.testing.assert_allclose(np.sort(pdist(get_drawn_points(ax))), np.sort(pdist(CHAINS)))


def test_under_cosine_length_does_not_move_a_point(ax):
    X = np.array([[1, 0, 0], [50, 0, 0], [0, 1, 0], [0, 9, 0], [0, 0, 2]], float)
    gpudbscan.plot(X, gpudbscan.fit(X, 0.01, 2, metric="cosine"), ax=ax)
    assert len(np.unique(get_drawn_points(ax).round(9), axis=0)) == 3


@pytest.mark.parametrize(("metric", "convert"), [("geographic", np.asarray), ("haversine", np.radians)])
def test_a_square_on_the_ground_is_drawn_square(ax, style, metric, convert):
    X = convert([[59.99, 10.0], [60.01, 10.04]])  # at 60 degrees north, a degree east is half a degree north
    gpudbscan.plot(X, gpudbscan.fit(X, 1, 2, metric=metric), ax=ax)
    ax.figure.canvas.draw()
    width, height = np.diff(ax.transData.transform([[10.0, 59.99], [10.04, 60.01]]), axis=0)[0]
    assert width == pytest.approx(height, rel=0.01) and width > 200
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("longitude", "latitude")


def test_points_across_the_date_line_are_drawn_together(ax):
    X = np.array([[0, 179.9], [0.1, -179.9]])
    gpudbscan.plot(X, gpudbscan.fit(X, "50 km", 2, metric="geographic"), ax=ax)
    assert np.ptp(ax.get_xlim()) < 1
    assert ax.xaxis.get_major_formatter()(180.1) == "-179.9"


def test_a_distant_noise_point_is_out_of_view_and_counted(ax, style):
    X = np.concatenate([CHAINS, [[1e30, 0]]])
    gpudbscan.plot(X, gpudbscan.fit(X, 1, 3), ax=ax)
    assert 5 < ax.get_xlim()[1] < 6
    assert "1 far noise point out of view" in ax.get_title()


@pytest.mark.parametrize("X", [[[3.0, 4.0]], [[1.0, 2.0, 3.0]], [[0, 1e18]] * 5, [[0], [1], [9]], [[0, 0], [9, 0]]])
def test_degenerate_data_is_drawn_within_the_axes(ax, style, X):
    gpudbscan.plot(X, gpudbscan.fit(X, 1, 2), ax=ax)
    ax.figure.canvas.draw()
    assert np.isfinite(ax.viewLim.bounds).all() and min(ax.viewLim.size) > 0
    if style == "markers":
        assert ax.viewLim.count_contains(get_drawn_points(ax)) == len(X)
    else:
        assert ax.images[0].get_array()[..., 3].any()


def test_a_tables_column_names_label_the_axes_as_plain_text(ax):
    table = pd.DataFrame(CHAINS, columns=[r"$\nonsense$", "cost in $ or $"])
    gpudbscan.plot(table, gpudbscan.fit(CHAINS, 1, 3), ax=ax)
    ax.figure.savefig(io.BytesIO())  # as mathtext, the first name would raise
    assert [ax.get_xlabel(), ax.get_ylabel()] == list(table.columns)


def test_without_axes_a_new_figure_is_made():
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    ax = gpudbscan.plot(CHAINS, gpudbscan.fit(CHAINS, 1, 3))
    assert ax.figure is plt.gcf()
    plt.close(ax.figure)


def test_mismatched_rows_and_a_precomputed_matrix_raise(ax):
    with pytest.raises(ValueError, match="the result has 7 rows"):
        gpudbscan.plot(CHAINS[:3], gpudbscan.fit(CHAINS, 1, 3), ax=ax)
    with pytest.raises(ValueError, match="no coordinates"):
        gpudbscan.plot(np.zeros((2, 2)), gpudbscan.fit(np.zeros((2, 2)), 1, 1, metric="precomputed"), ax=ax)


@pytest.mark.parametrize("eps", [None, 0.125])
def test_k_distances_are_drawn_in_order_with_eps_marked(ax, eps):
    X, _ = make_moons(300, noise=0.07, random_state=0)
    expected = np.sort(cKDTree(X).query(X, 5)[0][:, -1])
    curve, eps_line = gpudbscan.plot_k_distances(X, 5, ax=ax, eps=eps).lines
    expected_eps = eps or gpudbscan.suggest_eps(X, 5)
    np.testing.assert_allclose(curve.get_ydata(), expected)
    assert math.isclose(eps_line.get_ydata()[0], expected_eps) and expected_eps < ax.get_ylim()[1]
    assert eps_line.get_label().startswith("eps 0.125" if eps else "suggested eps")


@pytest.fixture
def ax_3d(ax):
    ax.figure.clear()
    return ax.figure.add_subplot(projection="3d")


def render(figure, **options):
    file = io.BytesIO()
    figure.savefig(file, format="png", **options)
    file.seek(0)
    return imread(file)[::-1, :, :3]


@pytest.mark.parametrize("estimator", [gpudbscan.DBSCAN, sklearn.cluster.DBSCAN])
def test_a_fitted_estimator_is_drawn_as_its_result_is(ax, estimator):
    gpudbscan.plot(CHAINS, gpudbscan.fit(CHAINS, 1, 3), ax=ax)
    expected = render(ax.figure)
    ax.clear()
    gpudbscan.plot(CHAINS, estimator(1, min_samples=3).fit(CHAINS), ax=ax)
    np.testing.assert_array_equal(render(ax.figure), expected)
    with pytest.raises(NotFittedError):
        gpudbscan.plot(CHAINS, estimator(), ax=ax)


def test_an_estimator_without_cores_has_a_shorter_legend(ax):
    gpudbscan.plot(CHAINS, sklearn.cluster.KMeans(2, random_state=0).fit(CHAINS), ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["7 clustered", "0 noise"]


def test_a_scan_is_drawn_from_above_in_map_coordinates(ax, style):
    floor = np.c_[CHAINS + np.array([515_000, 4_918_000]), np.zeros(7)]
    X = np.concatenate([floor[1:2] + np.array([0, 0, 30])] * 3 + [floor])  # a small cluster above the first chain
    table = pd.DataFrame(X[:, ::-1], columns=["Z", "Y", "X"])
    gpudbscan.plot(table, gpudbscan.fit(X, 1, 3), ax=ax)
    (patch,) = get_pixel_patches(ax, X[:1, :2])
    assert tuple(patch[3, 3]) == (0x1F, 0x77, 0xB4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("X", "Y") and "from above, along Z" in ax.get_title()
    assert ax.get_yticklabels()[1].get_text().startswith("4918000") and not ax.yaxis.get_offset_text().get_text()


@pytest.mark.parametrize(("view", "columns"), [("top", [0, 1]), ("front", [0, 2]), ("side", [1, 2])])
def test_a_view_selects_two_of_three_columns(ax, view, columns):
    X = np.array([[1.0, 2, 3]])
    gpudbscan.plot(X, gpudbscan.fit(X, 1, 1), ax=ax, view=view)
    np.testing.assert_array_equal(get_drawn_points(ax), X[:, columns])
    with pytest.raises(ValueError, match="needs at least 3 columns; X has 2"):
        gpudbscan.plot(CHAINS, gpudbscan.fit(CHAINS, 1, 3), ax=ax, view=view)


@pytest.mark.parametrize("column_count", [3, 5])
def test_3d_axes_show_each_point_at_its_projection(ax_3d, style, column_count):
    X = np.pad(np.c_[CHAINS, CHAINS[:, 1]], ((0, 0), (0, column_count - 3)))
    gpudbscan.plot(X, gpudbscan.fit(X, 1, 3), ax=ax_3d, names=["x", "y", "$\\z$"])
    for azimuth in -60, 20:
        ax_3d.view_init(azim=azimuth)
        ax_3d.figure.canvas.draw()
        if column_count == 3:
            cores = np.column_stack(proj3d.proj_transform(*X[[1, 4]].T, ax_3d.get_proj())[:2])
            colors = [tuple(patch[3, 3]) for patch in get_pixel_patches(ax_3d, cores)]
            assert colors == [(0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)]
    assert ax_3d.get_zlabel() == ("$\\z$" if column_count == 3 else "third principal axis")


def test_an_image_is_as_sharp_as_the_output_and_the_zoom_allow(ax):
    """Vertical lines 1/400 of the width apart merge at 100 dpi, and are distinct at 500 dpi and after a zoom."""
    X = np.mgrid[:400, :400].reshape(2, -1).T.astype(float)
    gpudbscan.plot(X, gpudbscan.fit(X, 0.5, 2, algorithm="tree"), ax=ax)

    def count_lines(dpi):
        pixels = render(ax.figure, dpi=dpi)
        is_gray = np.abs(pixels[len(pixels) // 2 - 8 : len(pixels) // 2 + 8] - plotting.NOISE_COLOR).max(axis=2) < 0.01
        return np.count_nonzero(np.diff(is_gray.any(axis=0).astype(int)) == 1)

    assert count_lines(100) < 20 and count_lines(500) == pytest.approx(400, abs=5)
    ax.set(xlim=(99.5, 129.5), ylim=(99.5, 129.5))
    assert count_lines(100) == pytest.approx(30, abs=2)
    for vector_format in "svg", "pdf":
        ax.figure.savefig(io.BytesIO(), format=vector_format)

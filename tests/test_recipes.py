"""The commands in docs/recipes.md run on the files that its Python examples save, and give the same answers."""

import re

import matplotlib
import numpy as np
import pandas as pd
import pytest

from tests.cli.conftest import run  # noqa: F401
from tests.processes import ROOT

pytest.importorskip("geopandas")
PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")


def run_recipe(run, heading):  # noqa: F811
    """Run the page's Python up to the end of that recipe, and then the recipe's commands. Return the variables."""
    matplotlib.use("agg")
    earlier_text, _, later_text = PAGE.partition(f"\n## {heading}")
    section, variables = later_text.split("\n## ")[0], {}
    exec("\n".join(re.findall(r"^(?:>>>|\.\.\.) (.*)", earlier_text + section, re.MULTILINE)), variables)
    for command in re.findall(r"^gpudbscan (.*)", section, re.MULTILINE):
        run(command)
    return variables


def test_objects_in_a_scan(run):  # noqa: F811
    expected = run_recipe(run, "Objects and boxes in a scan")["summary"].to_pandas()
    written = pd.read_csv("objects.csv", dtype=expected.dtypes.to_dict())
    pd.testing.assert_frame_equal(written.drop(columns="representative"), expected.drop(columns="representative"))


def test_stay_points_and_hot_spots(run):  # noqa: F811
    import geopandas

    variables = run_recipe(run, "Stay points and hot-spot outlines")
    written_stays = pd.read_csv("stays.csv", parse_dates=["start_time", "end_time"])
    for name in "group", "size", "start_time", "end_time":
        assert written_stays[name].tolist() == variables["stays"][name].tolist()
    outlines = geopandas.read_file("hot-spots.geojson").geometry
    assert outlines.geom_equals_exact(variables["hot_spots"].geometry, tolerance=1e-9).all()


def test_near_duplicates(run):  # noqa: F811
    variables = run_recipe(run, "Removing near-duplicates")
    np.testing.assert_array_equal(np.load("unique.npy"), variables["originals"])

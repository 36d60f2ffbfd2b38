"""What is loaded when, and which index is chosen."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.planning.norm_planner import NormIndexPlanner
from tests import processes
from tests.conftest import select_backend

SLOW_IMPORTS = "numba", "cupy", "scipy", "sklearn", "matplotlib", "dask"


def test_a_small_fit_in_a_new_process_imports_no_large_library(tmp_path):
    script = f"""
        import sys, numpy, gpudbscan
        result = gpudbscan.fit(numpy.random.default_rng(0).random((2000, 2)), 0.1)
        print(result.n_clusters, [name for name in {SLOW_IMPORTS} if name in sys.modules])
    """
    assert processes.run_script(script, NUMBA_CACHE_DIR=tmp_path) == "1 []"


@pytest.mark.parametrize(
    ("axes", "width", "eps", "engine"), [(3, 3, 0.1, "tree"), (2, 200, 0.05, "tree"), (200, 200, 16.0, "dense")]
)
def test_auto_follows_the_data_and_not_its_width(axes, width, eps, engine, request):
    rng, options = np.random.default_rng(0), select_backend(request, "cpu-tree") | {"algorithm": "auto"}
    X = rng.normal(size=(8000, axes)) @ np.linalg.qr(rng.normal(size=(width, axes)))[0].T
    plan = gpudbscan.fit(X, eps, **options).plan
    assert plan.engine == engine and f"{width} columns" in plan.reason


def test_no_tree_is_tried_where_the_sample_has_many_dimensions(monkeypatch, request):
    options = select_backend(request, "cpu-tree") | {"algorithm": "auto"}
    monkeypatch.setattr(NormIndexPlanner, "build_tree", lambda *arguments: pytest.fail("a tree was built"))
    X = np.random.default_rng(0).normal(size=(8000, 200))
    assert gpudbscan.fit(X, 17.0, **options).plan.engine == "dense"

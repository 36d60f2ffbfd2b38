"""Summaries of partitioned fits equal those of unpartitioned ones, to the bit."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import gpudbscan
from tests.api.test_summary import assert_same_summary
from tests.partitioned.fitting import fit_on_dask, fit_partitioned
from tests.samples import make_gaussian_clusters

pytestmark = pytest.mark.usefixtures("numpy_backend")
X = make_gaussian_clusters(0, 600, 2)
GROUPS = np.array(["b", "a", "a"])[np.arange(600) % 3]
OPTIONS = [
    {"eps": 0.7, "groups": GROUPS},
    {"eps": 0.4, "boxsize": 9.0},
    {"eps": 0.1, "metric": "seuclidean"},
    {"eps": 1e-4, "metric": "cosine"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: str(list(options.values())[1])[:10])
def test_memory_map_in_blocks(tmp_path, options):
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    result = fit_partitioned(mapped, 200, **options)
    result.training_data.settings = result.training_data.settings._replace(max_memory=10_000)
    assert_same_summary(result.summarize(mapped), gpudbscan.fit(X, **options).summarize(X))
    with pytest.raises(ValueError, match="another row order"):
        result.summarize(mapped[::-1])


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: str(list(options.values())[1])[:10])
def test_dask_array(threaded_scheduler, options):
    array = pytest.importorskip("dask.array").from_array(X, chunks=((100, 0, 50, 50, 150, 50, 200), 2))
    assert_same_summary(fit_on_dask(array, **options).summarize(array), gpudbscan.fit(X, **options).summarize(X))


def test_dask_frame_on_a_cluster(cluster):
    import dask.dataframe as dd

    frame = pd.DataFrame({"lon": X[:, 0] + 180, "lat": X[:, 1], "vehicle": GROUPS})
    points, distributed = frame[["lon", "lat"]], dd.from_pandas(frame, npartitions=5)
    expected = gpudbscan.fit(points, "70 km", metric="geographic", groups=GROUPS).summarize(points)
    with cluster.get_client():
        result = gpudbscan.fit(distributed[["lon", "lat"]], "70 km", metric="geographic", groups=distributed.vehicle)
        assert_same_summary(result.summarize(distributed[["lon", "lat"]]), expected)
        with pytest.raises(ValueError, match="X has the columns"):
            result.summarize(distributed)


def test_working_memory_is_within_max_memory():
    points = X.repeat(400, axis=0)
    result = gpudbscan.fit(points, "50 km", 1000, metric="geographic", algorithm="tree")
    result.training_data.settings = result.training_data.settings._replace(max_memory=1_000_000)
    result.summarize(points)  # loads the modules and the kernels
    tracemalloc.start()
    try:
        result.summarize(points)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000 < points.nbytes / 3
    finally:
        tracemalloc.stop()

import pytest

from tests.conftest import select_backend


@pytest.fixture(scope="package")
def cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def threaded_scheduler():
    import dask

    with dask.config.set(scheduler="threads"):
        yield


@pytest.fixture
def numpy_backend(request):
    return select_backend(request, "numpy")

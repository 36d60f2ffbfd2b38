"""Many threads, many processes, many calls, and a kernel cache that cannot be relied on."""

import gc
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import gpudbscan
from tests import processes, reference
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters

ONE_KERNEL = """
    import numpy as np
    from gpudbscan.devices.cpu import CPU
    from gpudbscan.kernels.tree.labeling import Numbering, count_roots

    counts, flags = np.zeros(1, np.int32), np.arange(96) % 9 == 0
    numbering = Numbering(row_count=64, chunk_size=64, flags=flags, root_counts=counts, cluster_count=None, labels=None)
    CPU.launch(count_roots, range(1), numbering)
    print(counts[0])
"""


def test_many_callers_at_once_with_more_threads_than_cores(request):
    options = select_backend(request, "cpu-tree") | {"n_jobs": 8}
    X = np.random.default_rng(0).random((30_000, 2))
    shared = gpudbscan.fit(X, 0.007, **options)

    def call(call_index):
        if call_index % 3 == 2:
            return shared.predict(X)
        return gpudbscan.fit(X, 0.007, **options | {"algorithm": ["tree", "brute"][call_index % 3]}).labels

    with ThreadPoolExecutor(12) as threads:
        for labels in threads.map(call, range(36)):
            np.testing.assert_array_equal(labels, shared.labels)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_another_thread_fits():
    script = """
        import os, signal, threading, warnings, numpy, gpudbscan
        warnings.filterwarnings("ignore", ".*fork")
        X, done = numpy.random.default_rng(0).random((3000, 12)), threading.Event()
        from tests.state import FREE_STARTUP
        gpudbscan.devices.process_state.current.startup_costs = FREE_STARTUP

        def fit():
            return gpudbscan.fit(X, 0.55, algorithm="brute", device="cpu", n_jobs=3).labels

        def keep_fitting():
            while not done.is_set():
                fit()

        expected, statuses = fit(), set()
        threading.Thread(target=keep_fitting).start()
        for _ in range(25):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(int((fit() != expected).any()))
            statuses.add(os.waitpid(child, 0)[1])
            if statuses != {0}:
                break
        done.set()
        print(statuses)
    """
    assert processes.run_script(script) == "{0}"


def test_processes_fill_one_cache_concurrently_and_repair_it(tmp_path):
    concurrent = [processes.start_script(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) for _ in range(3)]
    assert list(map(processes.wait_for_output, concurrent)) == ["8"] * 3
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(damaged := path.read_bytes()[:100])
    assert processes.run_script(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path) == "8"
    assert path.read_bytes() != damaged


def test_a_cache_that_cannot_be_written(tmp_path):
    """Permissions do not bind root, so the cache's parent is a regular file."""
    (tmp_path / "file").touch()
    assert processes.run_script(ONE_KERNEL, NUMBA_CACHE_DIR=tmp_path / "file") == "8"


@pytest.mark.parametrize(("backend_name", "call_count"), [("cpu-tree", 10_000), ("cpu-dense", 500)])
def test_many_fits_leave_no_memory_or_threads_behind(backend_name, call_count, request):
    options, X, traced_bytes = select_backend(request, backend_name), make_gaussian_clusters(0, 200, 2), []
    gpudbscan.fit(X, 0.5, **options)
    threads = threading.active_count()
    for _ in range(call_count - 400):
        gpudbscan.fit(X, 0.5, **options)
    tracemalloc.start()
    for _ in range(2):
        for _ in range(200):
            gpudbscan.fit(X, 0.5, **options)
        gc.collect()
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert traced_bytes[1] - traced_bytes[0] < 40_000 and threading.active_count() <= threads


def make_random_request(seed):
    """Points and options drawn from all that combine, and the distances that those give."""
    rng = np.random.default_rng(seed)
    n, width = int(rng.choice([3, 40, 300, 1100])), int(rng.choice([2, 3, 6, 20]))
    X = make_gaussian_clusters(seed, n, width)[rng.integers(n, size=n)]
    metric = str(rng.choice(["euclidean", "euclidean", "cityblock", "cosine"]))
    options = {"metric": metric, "min_samples": int(rng.choice([1, 3, 8, 70])), "n_jobs": int(rng.choice([1, 5]))}
    options |= {"border": str(rng.choice(["first", "nearest", "noise"])), "min_cluster_size": int(rng.choice([1, 9]))}
    distances = cdist(X, X, metric)
    if metric == "euclidean" and rng.random() < 0.3:
        options["boxsize"] = rng.choice([0, 7.0], width)
        distances = np.sqrt(reference.compute_squared_distances(X, box=options["boxsize"]))
    if rng.random() < 0.4:
        options["sample_weight"] = rng.integers(rng.choice([-4, 0]), 12, n) / 4
    steps = np.unique(np.append(distances[distances > 1e-9], [1e3, 2e3]).round(9))
    step_index = int((len(steps) - 1) * rng.random() ** 5)
    if rng.random() < 0.4:
        options["groups"] = groups = rng.integers(rng.choice([2, 30]), size=n)
        distances = np.where(groups[:, None] == groups, distances, np.inf)
    return X, options | {"eps": float(steps[step_index] + steps[step_index + 1]) / 2}, distances


def compute_expected_labels(options, distances):
    near = distances <= options["eps"]
    labels, core = reference.run_dbscan(near, options["min_samples"], options.get("sample_weight"))
    if options["border"] == "nearest":
        labels[~core] = reference.compute_border_labels(near[~core], labels, core, distances[~core])
    labels[~core & (options["border"] == "noise")] = -1
    kept = [number for number in range(labels.max() + 1) if (labels == number).sum() >= options["min_cluster_size"]]
    labels = np.array([kept.index(number) if number in kept else -1 for number in labels])
    return labels, core & (labels >= 0)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 1500), marks=pytest.mark.large)], ids=str)
def test_options_in_random_combinations(native_backend, seeds):
    for seed in seeds:
        X, options, distances = make_random_request(seed)
        reference.assert_same_clustering(
            gpudbscan.fit(X, **options, **native_backend), compute_expected_labels(options, distances)
        )

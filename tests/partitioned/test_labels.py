"""A partitioned fit gives the labels of an unpartitioned one."""

import numpy as np
import pytest

import gpudbscan
from tests import reference
from tests.conftest import EMULATED_BACKENDS, select_backend
from tests.partitioned.cases import CASES, make_blobs, make_lattice, replace_rows
from tests.partitioned.fitting import RecordingRunner, assert_same_result, fit_partitioned


@pytest.mark.parametrize("case", CASES)
def test_partitions_give_the_labels_of_an_unpartitioned_fit(case, native_backend):
    X, options = CASES[case]
    expected = gpudbscan.fit(X, **options, **native_backend)
    for rows in 60, 250:
        result = fit_partitioned(X, rows, **options, **native_backend)
        assert result.plan.parts >= len(X) / rows
        assert_same_result(result, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.1, "metric": "seuclidean"},
        {"eps": 0.1, "metric": "minkowski", "metric_params": {"w": [1, 3]}},
        {"eps": 0.1, "boxsize": 100},
        {"eps": "1 km", "metric": "geographic"},
    ],
    ids=str,
)
def test_partitions_without_halos(options, numpy_backend):
    X = np.repeat([[10.0, 10], [10, 40], [40, 10], [40, 40]], 50, axis=0)
    result = fit_partitioned(X, 60, **options, **numpy_backend)
    assert result.plan.parts > 1
    assert result.labels.tolist() == np.arange(4).repeat(50).tolist()


@pytest.mark.parametrize("backend_name", EMULATED_BACKENDS)
def test_each_stage_of_a_partition_runs_on_a_gpu(backend_name, request):
    X = make_blobs(100)
    result = fit_partitioned(X, 45, eps=2.5, min_samples=25, **select_backend(request, backend_name))
    assert result.plan.device.startswith("cuda") and result.border_mask.any()
    reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, 2.5), 25))


@pytest.mark.parametrize("seed", range(30))
def test_random_inputs_match_the_reference(seed, numpy_backend):
    rng = np.random.default_rng(seed)
    row_count, column_count, min_samples = int(rng.integers(1, 300)), int(rng.integers(1, 5)), int(rng.integers(1, 12))
    X = rng.integers(0, rng.integers(2, 40), (row_count, column_count)) * rng.choice([0.1, 1.0]) + rng.choice(
        [0.0, -3.0, 1e9]
    )
    eps, box = rng.choice([0.1, 0.2, 0.3, 1.0, 2.0, 3.0]), None
    if seed % 3 == 0:
        X, box = np.round(X * 8) / 8, rng.choice([0.0, 2.0, 16.0], column_count)
    result = fit_partitioned(
        X, 1 + row_count // rng.integers(1, 9), eps=eps, min_samples=min_samples, boxsize=box, **numpy_backend
    )
    reference.assert_same_clustering(
        result, reference.run_dbscan(reference.compute_squared_distances(X, box=box) <= eps * eps, min_samples)
    )


BITS = np.random.default_rng(0).random((6, 24)).repeat(60, axis=0) + np.random.default_rng(1).normal(0, 0.1, (360, 24))
POLES = np.c_[90 - abs(make_blobs()[:, 0]), (make_blobs()[:, 1] * 36 + 180) % 360 - 180]
METRICS = {
    "manhattan": (make_lattice(), {"eps": 2, "min_samples": 17}),
    "chebyshev": (make_lattice().astype(np.int16), {"eps": 1, "min_samples": 13}),
    "sqeuclidean": (make_blobs().astype(np.float32), {"eps": 0.12}),
    "minkowski, p below 1": (make_blobs(), {"eps": 0.8, "p": 0.5}),
    "minkowski, weighted": (make_blobs(), {"eps": 0.3, "p": 3, "metric_params": {"w": [0.01, 9]}}),
    "seuclidean": (make_blobs() * [1, 1000] + 1e6, {"eps": 0.12}),
    "mahalanobis": (make_blobs() @ [[1, 5], [0, 2]], {"eps": 0.12}),
    "cosine, rows of zeros": (
        replace_rows(make_blobs(column_count=3) - 5, [3, 300, 599], 0),
        {"eps": 0.004, "min_samples": 3},
    ),
    "cosine, rows of zeros within eps": (
        replace_rows(make_blobs(column_count=3) - 5, [3, 300], 0),
        {"eps": 1.0, "min_samples": 330},
    ),
    "correlation": (replace_rows(make_blobs(column_count=5), [7, 8, 500], 2), {"eps": 0.01}),
    "geographic": (POLES, {"eps": "60 km"}),
    "euclidean, wide": (make_blobs(column_count=40), {"eps": 3.6}),
    "euclidean, periodic": (make_blobs() - 2, {"eps": 0.35, "boxsize": [7, 0]}),
    "euclidean, on both faces of a box": (replace_rows(make_lattice() / 10, 0, -0.1), {"eps": 0.1, "boxsize": 2.1}),
    "jaccard": (BITS > 0.5, {"eps": 0.1}),
    "hamming, bits": ((BITS > 0.5) * 1.0, {"eps": 1 / 24}),
    "hamming, bits in all chunks but one": (replace_rows((BITS > 0.5) * 1.0, slice(350, 356), 0.5), {"eps": 1 / 24}),
    "canberra": (make_blobs(), {"eps": 0.08}),
}


@pytest.mark.parametrize("case", METRICS)
def test_each_metric_gives_the_labels_of_an_unpartitioned_fit(case, numpy_backend):
    X, options = METRICS[case]
    options = options | numpy_backend | {"metric": case.split(",")[0]}
    expected = gpudbscan.fit(X, **options)
    assert expected.n_clusters and expected.border_mask.any()
    assert_same_result(fit_partitioned(X, 90, **options), expected)


def test_skewed_data_gives_balanced_partitions_and_small_halos():
    X = np.random.default_rng(0).standard_t(1.2, (200_000, 2)) * [1, 100]
    plan = fit_partitioned(X, 25_000, eps=0.05, algorithm="tree").plan
    assert plan.parts == 10  # a partition that overflowed would have been split
    assert plan.halo_rows < 0.1 * len(X)
    assert plan.merge_records < 0.1 * plan.halo_rows


@pytest.mark.parametrize("X", [np.ones((6000, 2)), make_blobs(6000)], ids=["duplicates", "large eps"])
def test_task_count_is_linear_when_all_partitions_are_near_each_other(X, numpy_backend):
    runner = RecordingRunner(X)
    fit = runner.fit(X, 150, eps=100.0, **numpy_backend)
    assert fit.plan.parts >= 40 and not fit.labels.any()
    batch_count = sum(map(runner.task_names.count, ["sum_halo_weights", "link_across_partitions", "attach_borders"]))
    assert 0 < batch_count <= 2 * fit.plan.parts
    assert fit.plan.merge_records <= 2 * fit.plan.parts


class OffsetRunner(RecordingRunner):
    """Numbers the rows as if they were the last of over four billion."""

    def split_into_chunks(self, max_rows):
        chunks, row_offset = super().split_into_chunks(max_rows), 2**32 - 300
        self.chunk_offsets = [row_offset + offset for offset in self.chunk_offsets]
        return [chunk._replace(start_row=row_offset + chunk.start_row) for chunk in chunks]

    def collect_column(self, handles, dtype):
        return np.concatenate([handle() for handle in handles])


def test_row_indices_may_exceed_32_bits():
    X, options = CASES["blobs"]
    np.testing.assert_array_equal(OffsetRunner(X).fit(X, 150, **options).labels, gpudbscan.fit(X, **options).labels)


@pytest.mark.parametrize(("metric", "parameter"), [("seuclidean", "V"), ("mahalanobis", "VI")])
@pytest.mark.parametrize("partition_rows", [1100, 3000])
def test_learned_parameters_have_the_bits_of_an_unpartitioned_fit(metric, parameter, partition_rows, numpy_backend):
    X = np.random.default_rng(0).normal(1e3, 1, (7000, 3))
    options = {"eps": 0.1, "metric": metric, **numpy_backend}
    result, expected = fit_partitioned(X, partition_rows, **options), gpudbscan.fit(X, **options)
    learned = result.training_data.load().spec.metric_params[parameter]
    np.testing.assert_array_equal(learned, expected.training_data.spec.metric_params[parameter])
    np.testing.assert_allclose(learned, X.var(axis=0, ddof=1) if parameter == "V" else np.linalg.inv(np.cov(X.T)))
    assert_same_result(result, expected)


def test_predict_and_the_summary_work_after_a_partitioned_fit():
    X, options = CASES["groups"]
    result, expected = fit_partitioned(X.astype(">f8"), 100, **options), gpudbscan.fit(X, **options)
    queries, groups = make_blobs(seed=0) + 0.1, options["groups"]
    np.testing.assert_array_equal(result.predict(queries, groups), expected.predict(queries, groups))
    assert repr(result).splitlines()[:3] == repr(expected).splitlines()[:3]

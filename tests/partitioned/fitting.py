"""Fits with far smaller partitions than any `max_memory` would give."""

import numpy as np

from gpudbscan.api.partitioned_result import wrap_partitioned_fit
from gpudbscan.inputs.validation import check_settings
from gpudbscan.metrics.metric import Spec
from gpudbscan.partitioned import dispatch
from gpudbscan.partitioned.local_runner import LocalRunner
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.partitioned.sizing import PartitionSizes
from gpudbscan.progress import Progress
from tests import reference


def make_request(X, device="auto", algorithm="auto", **options):
    """Takes the arguments of `gpudbscan.fit`."""
    spec = Spec(**{name: options.pop(name) for name in Spec._fields if name in options})
    settings = check_settings(device, algorithm, None, None, False)
    defaults = {"eps": 0.5, "min_samples": 5, "border": "first", "min_cluster_size": 1}
    defaults |= {"sample_weight": None, "groups": None}
    return FitRequest(X=X, spec=spec, settings=settings, **(defaults | options))


def make_sizes(request, partition_rows):
    return PartitionSizes(
        max_partition_rows=partition_rows,
        max_chunk_rows=3 * partition_rows // 2,
        concurrency=1,
        task_settings=request.settings,
    )


def fit_partitioned(X, partition_rows, concurrency=1, **options):
    request = make_request(X, **options)
    fit = dispatch.fit_on_this_machine(request, make_sizes(request, partition_rows)._replace(concurrency=concurrency))
    return wrap_partitioned_fit(fit, request, is_distributed=False)


def fit_on_dask(X, min_partition_rows=50, **options):
    request = make_request(X, **options)
    return wrap_partitioned_fit(dispatch.fit_on_dask(request, min_partition_rows), request, is_distributed=True)


class RecordingRunner(LocalRunner):
    """Records the name of each task that it runs."""

    def __init__(self, X):
        super().__init__({"X": X}, 1, Progress(False))
        self.task_names = []

    def run_task(self, call):
        self.task_names.append(call.task_name)
        return super().run_task(call)

    def fit(self, X, partition_rows, **options):
        request = make_request(X, **options)
        try:
            return dispatch.fit_on_runner(self, request, make_sizes(request, partition_rows), "in a test")
        finally:
            self.close()


def assert_same_result(result, expected):
    reference.assert_same_clustering(result, (expected.labels, expected.core_mask))
    np.testing.assert_array_equal(result.sizes, expected.sizes)

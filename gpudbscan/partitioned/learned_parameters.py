"""The variance or covariance that a metric learns from X, computed chunk by chunk with the bits of one pass over X."""

from functools import partial
from typing import Any

import numpy as np

from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.moments import BLOCK_ROWS, add_block_sums, compute_statistic
from gpudbscan.metrics.registry import get_traits
from gpudbscan.partitioned.chunk_statistics import check_chunk_points
from gpudbscan.partitioned.runner import Runner, TaskCall, TaskResult


def add_chunk_sums(spec: Spec, total: Any, sum_block: Any, X: Any) -> TaskResult:
    return TaskResult(outputs={}, metadata=add_block_sums(check_chunk_points(spec, X), sum_block, total))


def learn_metric_parameters(runner: Runner, spec: Spec, max_chunk_rows: int) -> Spec:
    """Return `spec` with `V` in its `metric_params`, if the metric would otherwise compute that from X."""
    parameters = spec.metric_params or {}
    statistic = get_traits(spec.metric).learned_statistic
    if statistic is None or parameters.get("V") is not None or parameters.get("VI") is not None:
        return spec
    chunk_rows = max(1, max_chunk_rows // BLOCK_ROWS) * BLOCK_ROWS
    chunks = runner.slice_inputs([*range(0, runner.row_count, chunk_rows), runner.row_count])

    def sum_blocks(sum_block: Any) -> np.ndarray:
        """Run one task at a time, since a floating-point sum depends on its order."""
        total: Any = 0.0
        for chunk in chunks:
            task = partial(add_chunk_sums, spec=spec, total=total, sum_block=sum_block)
            (result,) = runner.run_tasks([TaskCall(task=task, inputs={"X": chunk.inputs["X"]})], 1)
            total = result.metadata
        return total

    return spec._replace(metric_params=parameters | {"V": compute_statistic(statistic, runner.row_count, sum_blocks)})

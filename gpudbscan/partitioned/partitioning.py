"""From input chunks to partitions: validate them, split space at sampled quantiles, and route each row to its cell."""

import math
from collections import defaultdict
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from gpudbscan.partitioned import tasks
from gpudbscan.partitioned.chunk_statistics import compute_chunk_statistics, merge_chunk_statistics
from gpudbscan.partitioned.context import FitContext
from gpudbscan.partitioned.driver import PartitionState
from gpudbscan.partitioned.kd_tree import build_kd_tree
from gpudbscan.partitioned.learned_parameters import learn_metric_parameters
from gpudbscan.partitioned.proximity import choose_partition_space
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.partitioned.runner import Runner, TaskCall, TaskResult
from gpudbscan.partitioned.sizing import PartitionSizes

TARGET_FILL = 0.8  # a cell's mean row count, relative to the maximum: the rest is a margin for sampling error
SAMPLE_ROWS_PER_CELL = 1024  # gives a cell's row count within about 3%


class PartitionedInput(NamedTuple):
    context: FitContext
    partitions: list[PartitionState]
    max_partition_rows: int


def partition_input(runner: Runner, request: FitRequest, sizes: PartitionSizes) -> PartitionedInput:
    row_count, min_count = runner.row_count, runner.min_partition_count
    cell_count = min_count * math.ceil(row_count / (TARGET_FILL * sizes.max_partition_rows * min_count))
    max_rows = min(sizes.max_partition_rows, math.ceil(row_count / (TARGET_FILL * cell_count)))
    chunks = runner.split_into_chunks(min(sizes.max_chunk_rows, math.ceil(row_count / min_count)))

    sample_fraction = min(SAMPLE_ROWS_PER_CELL * cell_count, max_rows) / row_count
    validate = partial(compute_chunk_statistics, spec=request.spec, sample_fraction=sample_fraction)
    calls = (TaskCall(task=partial(validate, start_row=chunk.start_row), inputs=chunk.inputs) for chunk in chunks)
    chunk_statistics = [result.metadata for result in runner.run_tasks(calls, len(chunks))]
    spec = learn_metric_parameters(runner, request.spec, sizes.max_chunk_rows)
    statistics = merge_chunk_statistics(request._replace(spec=spec), row_count, chunk_statistics)

    runner.progress.begin("partition")
    metric, sample, time_rule = statistics.metric, statistics.sample, statistics.reader.time_rule
    sample_points = metric.prepare(sample.X)._replace(group=sample.group, times=sample.get_times(time_rule))
    reduced_eps = float(metric.to_reduced_distance(statistics.eps))
    _, reject_threshold = metric.compute_filter_thresholds(reduced_eps, 2 * statistics.coordinate_error)
    space = choose_partition_space(metric, float(reject_threshold), sample_points)
    context = FitContext(
        spec=spec,
        metric=metric,
        eps=statistics.eps,
        min_samples=min(request.min_samples, row_count + 1),
        core_threshold=statistics.core_threshold,
        border=request.border,
        settings=sizes.task_settings,
        space=space,
        time_rule=time_rule,
        rows_per_worker=row_count // runner.worker_count,
    )
    tree = build_kd_tree(space, space.compute_coordinates(sample_points), sample.row_count / cell_count, count())
    route = partial(tasks.route_chunk, context=context, reader=statistics.reader, tree=tree, max_rows=max_rows)
    calls = (
        TaskCall(task=partial(route, start_row=chunk.start_row, group_codes=group_codes), inputs=chunk.inputs)
        for chunk, group_codes in zip(chunks, statistics.group_codes, strict=True)
    )
    routed_chunks = runner.run_tasks(calls, len(chunks))
    if (weight_encoding := statistics.reader.weight_encoding) is not None:
        weight_encoding.check_rounding([result.metadata.weight_rounding for result in routed_chunks])
    partitions = collect_fragments(routed_chunks, max_rows)
    return PartitionedInput(context=context, partitions=partitions, max_partition_rows=max_rows)


def collect_fragments(routed_chunks: list[TaskResult], max_rows: int) -> list[PartitionState]:
    """Make one partition per cell, or several in row order if the cell has more than `max_rows` rows."""
    cells: dict[int, list[PartitionState]] = defaultdict(list)
    for result in routed_chunks:
        summary: tasks.FragmentSummary = result.metadata
        fragments = zip(result.outputs.items(), summary.row_counts, summary.boxes, strict=True)
        for ((cell, _), fragment), row_count, box in fragments:
            if not cells[cell] or cells[cell][-1].row_count + row_count > max_rows:
                cells[cell].append(PartitionState(box=box))
            partition = cells[cell][-1]
            partition.row_count += row_count
            partition.box = np.stack([np.minimum(partition.box[0], box[0]), np.maximum(partition.box[1], box[1])])
            partition.fragments.append(fragment)
    partitions = [partition for cell in sorted(cells) for partition in cells[cell]]
    for index, partition in enumerate(partitions):
        partition.index = index
    return partitions

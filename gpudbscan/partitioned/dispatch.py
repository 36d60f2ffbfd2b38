"""Send a fit that may be too large for one device to Dask, to partitions on this machine, or back unpartitioned."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudbscan.errors import MemoryLimitError
from gpudbscan.inputs.arrays import get_gpu_ordinal, get_output_converter, to_host, use_gpu
from gpudbscan.inputs.groups import to_group_array
from gpudbscan.inputs.time_columns import TimeColumn, read_time_column
from gpudbscan.inputs.times import TimeRule
from gpudbscan.inputs.validation import MAX_ROWS, check_column_shape, check_points, check_shape
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_traits
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.partitioned.runner import Runner
from gpudbscan.partitioned.sizing import (
    MemoryModel,
    PartitionSizes,
    choose_partition_sizes,
    exceeds_memory_budget,
    plan_local_partitions,
)
from gpudbscan.planning.execution import Plan
from gpudbscan.progress import Progress

if TYPE_CHECKING:
    from gpudbscan.partitioned.dask_alignment import RowKeys


@dataclass(frozen=True)
class PartitionedPlan(Plan):
    parts: int  # the partition count
    halo_rows: int  # sent between partitions
    merge_records: int  # pairs of components, sent to the driver


class PartitionedFit(NamedTuple):
    labels: Any
    core_mask: Any
    cluster_sizes: Any
    eps: float
    spec: Spec  # with the parameters that were learned from X
    time_rule: TimeRule | None
    plan: PartitionedPlan
    X: Any  # not validated. For Dask input it is the `PersistedInput` whose rows the labels describe
    row_keys: "RowKeys | None" = None  # for a Dask DataFrame whose partitions or row order may change
    persisted_inputs: Any = None  # for Dask input: each `PersistedInput`, by the name of its parameter


def fit_on_runner(runner: Runner, request: FitRequest, sizes: PartitionSizes, reason: str) -> PartitionedFit:
    from gpudbscan.partitioned.driver import Driver  # imports SciPy's graph module, which most fits never need
    from gpudbscan.partitioned.partitioning import partition_input

    request = request.check_parameters()
    with closing(runner.progress):
        context, partitions, max_partition_rows = partition_input(runner, request, sizes)
        driver = Driver(runner, context, partitions, max_batch_rows=max_partition_rows)
        result = driver.cluster_partitions(request.min_cluster_size, request.max_cluster_size)
    plans = driver.plans
    plan = PartitionedPlan(
        device=" and ".join(sorted({plan.device for plan in plans})) or request.settings.device,
        engine=" and ".join(sorted({plan.engine for plan in plans})) or request.settings.algorithm,
        reason="; ".join([f"{len(partitions):,} partitions {reason}", *(plan.reason for plan in plans[:1])]),
        seconds=runner.progress.seconds,
        parts=len(partitions),
        halo_rows=sum(sum(partition.halo_sizes.values()) for partition in partitions),
        merge_records=driver.merger.record_count,
    )
    return PartitionedFit(
        labels=result.labels,
        core_mask=result.core_mask,
        cluster_sizes=result.cluster_sizes,
        eps=context.eps,
        spec=context.spec,
        time_rule=context.time_rule,
        plan=plan,
        X=request.X,
    )


def read_row_inputs(row_count: int, sample_weight: Any = None, groups: Any = None, times: Any = None) -> dict[str, Any]:
    """Return the arguments that are given as arrays. Their values are validated chunk by chunk."""
    inputs = {}
    if sample_weight is not None:
        array = to_host(sample_weight)
        inputs["sample_weight"] = np.broadcast_to(array, row_count) if isinstance(sample_weight, Real) else array
    if groups is not None:
        inputs["groups"] = to_host(to_group_array(groups))
    for name, values in inputs.items():
        check_column_shape(name, values, row_count)
    if times is not None:
        inputs["times"] = to_host(read_time_column(times, row_count).values)
    return inputs


def fit_on_dask(request: FitRequest, min_partition_rows: int | None = None) -> PartitionedFit:
    """Fit a Dask collection. `min_partition_rows` overrides the default of `DaskRunner`."""
    import dask

    from gpudbscan.partitioned.dask_alignment import find_row_keys
    from gpudbscan.partitioned.dask_input import persist_inputs, wrap_array
    from gpudbscan.partitioned.dask_runner import MIN_PARTITION_ROWS, DaskRunner

    if reason := request.get_unsupported_reason():
        raise ValueError(f"X is a Dask collection, and {reason}")
    request = request.check_parameters()
    named_inputs = {name: getattr(request, name) for name in ("X", "sample_weight", "groups", "times")}
    if isinstance(request.times, TimeColumn):  # the command line has Dask's dates in UTC, and their time zone apart
        named_inputs["times"] = request.times.values
    collections = {name: values for name, values in named_inputs.items() if dask.is_dask_collection(values)}
    inputs = persist_inputs(collections)
    shape = inputs["X"].shape
    check_shape(np.broadcast_to(0, (min(shape[0], MAX_ROWS), *shape[1:])))  # MAX_ROWS limits only a single array
    for name in collections.keys() - {"X"}:
        check_column_shape(name, inputs[name], shape[0])
    in_memory_values = {name: values for name, values in named_inputs.items() if name not in collections}
    in_memory_inputs = read_row_inputs(shape[0], **in_memory_values)
    inputs |= {name: wrap_array(values, inputs["X"].row_counts) for name, values in in_memory_inputs.items()}

    settings = request.settings
    runner = DaskRunner(inputs, Progress(settings.progress), min_partition_rows or MIN_PARTITION_ROWS)
    sizes = choose_partition_sizes(
        MemoryModel.from_request(request, shape),
        settings,
        budget=runner.get_memory_budget(settings),
        concurrency=max(runner.thread_counts),
        threads_per_task=settings.n_jobs or 1,
    )
    fit = fit_on_runner(runner, request, sizes, "on Dask")
    return fit._replace(X=inputs["X"], persisted_inputs=inputs, row_keys=find_row_keys(collections, inputs))


def fit_on_this_machine(request: FitRequest, sizes: PartitionSizes) -> PartitionedFit:
    from gpudbscan.partitioned.local_runner import LocalRunner

    X = request.X
    if get_gpu_ordinal(X) is not None:
        to_host(X[:1])  # synchronizes with the caller's stream, which other threads do not see
    inputs = {"X": X} | read_row_inputs(X.shape[0], request.sample_weight, request.groups, request.times)
    progress = Progress(request.settings.progress)
    # Partitions are host arrays, which go to the current GPU.
    with use_gpu(get_gpu_ordinal(X)), closing(LocalRunner(inputs, sizes.concurrency, progress)) as runner:
        fit = fit_on_runner(runner, request, sizes, "because the whole input exceeds the memory budget")
    convert = get_output_converter(X)
    return fit._replace(
        labels=convert(fit.labels), core_mask=convert(fit.core_mask), cluster_sizes=convert(fit.cluster_sizes)
    )


def fit_within_memory[T](request: FitRequest, fit_unpartitioned: Callable[[], T]) -> T | PartitionedFit:
    """Return `fit_unpartitioned()` if it fits in the memory budget, and else a partitioned fit.

    If neither fits, raise the error of the one that needs less memory.
    """
    if not hasattr(request.X, "shape"):
        allow_rounding = get_traits(request.spec.metric).allows_rounding
        request = request._replace(X=check_points(request.X, allow_nan=True, allow_rounding=allow_rounding))
    X = request.X
    if len(X.shape) != 2 or 0 in X.shape:
        return fit_unpartitioned()  # raises the error about the shape
    if reason := request.get_unsupported_reason():
        try:
            return fit_unpartitioned()
        except MemoryLimitError as error:
            message = f"{error}; {reason}"
            raise MemoryLimitError(message, required_bytes=error.required_bytes, consumer=error.consumer) from None

    model = MemoryModel.from_request(request, X.shape)
    errors: list[MemoryError] = []

    def try_unpartitioned() -> T | None:
        try:
            return fit_unpartitioned()
        except MemoryError as error:
            error.__cause__ = error.__context__ = None
            errors.append(error.with_traceback(None))  # the frames would keep their arrays alive
            return None

    with use_gpu(get_gpu_ordinal(X)):  # the budget is the current GPU's
        may_fit = model.row_count <= MAX_ROWS and not exceeds_memory_budget(model, X, request.settings)
        if may_fit and (result := try_unpartitioned()) is not None:
            return result
        try:
            sizes = plan_local_partitions(model, request.settings)
        except MemoryLimitError as error:
            may_need_less = not errors and model.estimate_unpartitioned_bytes(X) < error.required_bytes
            if may_need_less and (result := try_unpartitioned()) is not None:
                return result
            raise min([*errors, error], key=get_required_bytes) from None
    return fit_on_this_machine(request, sizes)


def get_required_bytes(error: MemoryError) -> float:
    """An allocation that failed, unlike an estimate, does not say how much memory would suffice."""
    return error.required_bytes if isinstance(error, MemoryLimitError) else math.inf

"""Validate the input chunk by chunk, and decide once what must be equal in all partitions: metric, weights, groups
and times.

Every check is the function that an unpartitioned fit calls, so both accept and refuse the same input.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.groups import encode_groups, merge_group_keys
from gpudbscan.inputs.time_columns import TimeColumn, read_time_column
from gpudbscan.inputs.times import TimeRule, convert_time_samples, encode_column, make_time_rule
from gpudbscan.inputs.validation import CoreThreshold, check_points
from gpudbscan.inputs.weights import (
    WeightRounding,
    check_rounding,
    choose_fraction_bits,
    quantize_weights,
    read_weights,
)
from gpudbscan.metrics.metric import Metric, Points, Spec
from gpudbscan.metrics.registry import get_traits, parse_eps, resolve_metric
from gpudbscan.partitioned.partition import Partition
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.partitioned.runner import TaskResult


class ChunkStatistics(NamedTuple):
    sample: np.ndarray
    group_keys: np.ndarray | None
    sample_group_indices: np.ndarray | None  # into this chunk's `group_keys`
    sample_times: TimeColumn | None
    weight_range: tuple[float, float] | None
    has_non_binary_values: bool  # only set under a metric that has a binary form
    needs_wrapping: bool  # into the periodic box
    magnitudes: np.ndarray | None  # each column's largest, if the metric may scale columns


@contextmanager
def offset_error_rows(start_row: int) -> Iterator[None]:
    """Convert the row index of an error from the chunk's to the whole input's."""
    try:
        yield
    except InvalidValueError as error:
        raise error.with_row_offset(start_row) from None


def check_chunk_points(spec: Spec, X: Any) -> np.ndarray:
    traits = get_traits(spec.metric)
    return to_host(check_points(X, allow_nan=traits.allows_nan, allow_rounding=traits.allows_rounding))


def compute_chunk_statistics(
    spec: Spec,
    sample_fraction: float,
    start_row: int,
    X: Any,
    sample_weight: Any = None,
    groups: Any = None,
    times: Any = None,
) -> TaskResult:
    """Task: validate a chunk, and sample about `sample_fraction` of its rows."""
    traits = get_traits(spec.metric)
    group_keys = sample_group_indices = sample_times = weight_range = magnitudes = None
    has_non_binary_values = needs_wrapping = False
    with offset_error_rows(start_row):
        X = check_chunk_points(spec, X)
        sample_rows = np.random.default_rng(start_row).integers(len(X), size=1 + int(len(X) * sample_fraction))
        if traits.has_binary_form or traits.is_spherical or spec.boxsize is not None:
            metric = resolve_metric(spec, X)
            prepared = metric.prepare(X)  # also validates latitudes
            has_non_binary_values = traits.has_binary_form and metric.family != "bits"
            needs_wrapping = metric.period is not None and prepared.X is not X
        if traits.learned_statistic or spec.metric_params:
            magnitudes = np.abs(np.array([X.min(axis=0), X.max(axis=0)], np.float64)).max(axis=0)
        if groups is not None:
            group_keys, group_indices = encode_groups(groups, len(X))
            sample_group_indices = to_host(group_indices)[sample_rows]
        if times is not None:
            column = read_time_column(times, len(X))
            sample_times = column._replace(values=to_host(column.values)[sample_rows])
        if sample_weight is not None:
            _, minimum, maximum = read_weights(sample_weight, len(X))
            weight_range = minimum, maximum
    statistics = ChunkStatistics(
        sample=X[sample_rows],
        group_keys=group_keys,
        sample_group_indices=sample_group_indices,
        sample_times=sample_times,
        weight_range=weight_range,
        has_non_binary_values=has_non_binary_values,
        needs_wrapping=needs_wrapping,
        magnitudes=magnitudes,
    )
    return TaskResult(outputs={}, metadata=statistics)


class WeightEncoding(NamedTuple):
    """The arguments of `quantize_weights`, which depend on the whole input."""

    row_count: int
    min_samples: int
    fraction_bits: int
    is_monotone: bool

    def quantize(self, sample_weight: Any, chunk_rows: int) -> tuple[CoreThreshold, WeightRounding]:
        weights, _, _ = read_weights(sample_weight, chunk_rows)
        return quantize_weights(to_host(weights), **self._asdict())

    def check_rounding(self, roundings: list[WeightRounding]) -> None:
        check_rounding(roundings, self.min_samples, self.fraction_bits)


class ChunkReader(NamedTuple):
    """Converts any chunk to the points that an unpartitioned fit of the whole input would measure."""

    spec: Spec
    prepare: Callable[[np.ndarray], Points]
    wrap_periods: np.ndarray | None  # set if any chunk needs wrapping, which also maps a coordinate of `period` to 0
    dtype: np.dtype
    weight_encoding: WeightEncoding | None
    time_rule: TimeRule | None

    def read_points(self, X: Any) -> np.ndarray:
        X = check_chunk_points(self.spec, X)
        if self.wrap_periods is not None:
            X = np.where(self.wrap_periods == X, 0, X)
        return self.prepare(X).X.astype(self.dtype, copy=False)

    def read_chunk(
        self,
        start_row: int,
        group_codes: np.ndarray | None,
        X: Any,
        sample_weight: Any = None,
        groups: Any = None,
        times: Any = None,
    ) -> tuple[Partition, WeightRounding]:
        """`group_codes` has the whole input's code for each of the chunk's own group keys."""
        weights = group = time_values = None
        rounding = WeightRounding()
        with offset_error_rows(start_row):
            X = self.read_points(X)
            if self.weight_encoding is not None:
                core_threshold, rounding = self.weight_encoding.quantize(sample_weight, len(X))
                weights = core_threshold.weights
            if group_codes is not None:
                _, group_indices = encode_groups(groups, len(X))
                group = group_codes.take(to_host(group_indices))
            if self.time_rule is not None:
                time_values = to_host(encode_column(read_time_column(times, len(X)), self.time_rule).values)
        points = Partition(
            X=X, ids=np.arange(start_row, start_row + len(X)), weights=weights, group=group, times=time_values
        )
        return points, rounding._replace(row=start_row + rounding.row)


class InputStatistics(NamedTuple):
    reader: ChunkReader
    metric: Metric  # for the points that `reader` returns
    coordinate_error: float  # a bound on `Points.coordinate_error` in any partition
    eps: float
    core_threshold: CoreThreshold  # without its weights
    group_codes: list[Any]  # per chunk: the argument of `ChunkReader.read_chunk`
    sample: Partition


def merge_chunk_statistics(request: FitRequest, row_count: int, chunks: list[ChunkStatistics]) -> InputStatistics:
    sample = np.concatenate([chunk.sample for chunk in chunks])
    has_non_binary_values = any(chunk.has_non_binary_values for chunk in chunks)  # which the sample may have missed
    metric = resolve_metric(request.spec, np.full((1, sample.shape[1]), 2.0) if has_non_binary_values else sample)
    wrap_periods = metric.period if any(chunk.needs_wrapping for chunk in chunks) else None
    prepared = metric.prepare(sample)
    prepare: Callable[[np.ndarray], Points] = Points
    dtype = sample.dtype
    if metric.has_raw_formula:  # it reads the rows as given, so partitions store those
        if magnitudes := [chunk.magnitudes for chunk in chunks if chunk.magnitudes is not None]:
            prepared = metric.prepare(np.array(magnitudes))  # their error bound covers every row's
    else:
        prepare, metric = metric.prepare, replace(metric, prepare=Points, takes_block_map=False)
        dtype = prepared.X.dtype if wrap_periods is None else np.dtype(np.float64)

    core_threshold, weight_encoding = CoreThreshold(min(request.min_samples, row_count + 1)), None
    if weight_ranges := [chunk.weight_range for chunk in chunks if chunk.weight_range is not None]:
        minimum, maximum = min(low for low, _ in weight_ranges), max(high for _, high in weight_ranges)
        fraction_bits = choose_fraction_bits(row_count, minimum, maximum, request.min_samples)
        weight_encoding = WeightEncoding(
            row_count=row_count, min_samples=request.min_samples, fraction_bits=fraction_bits, is_monotone=minimum >= 0
        )
        core_threshold = weight_encoding.quantize(0, 1)[0]._replace(weights=None)

    group_codes: list[Any] = [None] * len(chunks)
    sample_group = None
    if key_arrays := [chunk.group_keys for chunk in chunks if chunk.group_keys is not None]:
        keys = merge_group_keys(key_arrays)
        group_codes = [np.searchsorted(keys, own.astype(keys.dtype)).astype(np.int32) for own in key_arrays]
        chunk_codes = zip(chunks, group_codes, strict=True)
        sample_group = np.concatenate([codes[chunk.sample_group_indices] for chunk, codes in chunk_codes])

    time_rule = sample_times = None
    if time_samples := [chunk.sample_times for chunk in chunks if chunk.sample_times is not None]:
        time_rule = make_time_rule(time_samples, request.time_eps)
        sample_times = convert_time_samples(time_samples, time_rule.dtype)

    reader = ChunkReader(
        spec=request.spec,
        prepare=prepare,
        wrap_periods=wrap_periods,
        dtype=dtype,
        weight_encoding=weight_encoding,
        time_rule=time_rule,
    )
    return InputStatistics(
        reader=reader,
        metric=metric,
        coordinate_error=prepared.coordinate_error,
        eps=parse_eps(request.eps, request.spec, metric),
        core_threshold=core_threshold,
        group_codes=group_codes,
        sample=Partition(
            X=reader.read_points(sample), ids=np.arange(len(sample)), group=sample_group, times=sample_times
        ),
    )

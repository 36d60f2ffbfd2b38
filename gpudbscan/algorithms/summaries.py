"""Each cluster's size, bounds, centroid and representative, as a function of rows and their labels.

Three passes over the rows find the bounds, sum the offsets from the lower bounds, and find the row nearest to their
mean. Offsets keep their precision far from the origin. They add as fixed-point integers, so the result does not depend
on the device, the thread count or the blocks.
"""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudbscan.algorithms.block_reductions import (
    Bounds,
    compute_offsets,
    find_nearest_rows,
    merge_nearest_rows,
    project_to_sphere,
    sum_offsets,
)
from gpudbscan.algorithms.periodic_bounds import find_periodic_bounds, wrap_coordinates
from gpudbscan.algorithms.row_blocks import Block, RowBlocks
from gpudbscan.inputs.arrays import Array, get_array_module, to_host
from gpudbscan.metrics.metric import Metric, Points, Spec
from gpudbscan.metrics.registry import get_traits, resolve_metric
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.metrics.transforms import normalize_rows

SUM_BITS = 62  # a cluster's size times its largest fixed-point offset is below 2 ** SUM_BITS
SIGNIFICAND_BITS, EXPONENT_BIAS = 52, 1023  # float64's
MIN_EXTENT_EXPONENT = 64  # biased: it keeps a scale times a size finite


class ClusterStatistics(NamedTuple):
    sizes: Array
    core_counts: Array
    centroids: Array
    lower_bounds: Array
    upper_bounds: Array
    representatives: Array


class Space(NamedTuple):
    """How a fit's metric treats the columns of X."""

    traits: MetricTraits
    metric: Metric  # a norm: the fit's if it is one, and else the Euclidean
    period: np.ndarray | None  # for each column, or 0 where it is open
    origin: np.ndarray  # a periodic column's values are from here to one period above

    def wrap(self, X: Array) -> Points:
        return Points(X) if self.period is None else wrap_coordinates(X, self.origin, self.period)

    def wrap_block(self, block: Block) -> Points:
        return self.wrap(block.points.X)

    def prepare_block(self, block: Block) -> Points:
        """The points between which the metric is a plain norm."""
        if self.traits.is_spherical:
            return project_to_sphere(block, np.pi / 180 if self.traits.angle_unit == "degrees" else 1.0)
        return self.metric.prepare(block.points.X)


def describe_space(spec: Spec, column_count: int) -> Space:
    """`spec` must hold the parameters that the metric learned from X."""
    traits = get_traits(spec.metric)
    metric = resolve_metric(spec, np.zeros((1, column_count))) if traits.family == "norm" else Metric("norm")
    if not traits.is_spherical:
        return Space(traits=traits, metric=metric, period=metric.period, origin=np.zeros(column_count))
    period = np.array([0.0, 360.0 if traits.angle_unit == "degrees" else 2 * np.pi])
    return Space(traits=traits, metric=metric, period=period, origin=-period / 2)


def summarize_clusters(blocks: RowBlocks, cluster_count: int, space: Space) -> ClusterStatistics:
    """Every cluster below `cluster_count` must have a row. The arrays are on the blocks' device."""
    traits, metric = space.traits, space.metric
    coordinates = blocks.transform(space.prepare_block if traits.normalizes_rows else space.wrap_block)
    bounds = find_periodic_bounds(coordinates, cluster_count, space.period)

    # The representative is selected where the metric is a plain norm. On unit vectors, the row nearest to their mean
    # is also the one at the least angle to it.
    is_mapped = metric.prepare is not Points and metric.period is None and not traits.normalizes_rows
    points = coordinates.transform(space.prepare_block) if is_mapped else coordinates
    point_bounds = find_periodic_bounds(points, cluster_count, None) if is_mapped else bounds
    means = compute_mean_offsets(points, point_bounds, metric)
    task = partial(find_nearest_rows, metric=metric, lower_bounds=point_bounds.lower, means=means)
    nearest = points.reduce(task, merge_nearest_rows)

    centroids = means  # in place here and below: with many clusters and columns, a new table costs as much as a pass
    centroids += point_bounds.lower
    if traits.is_spherical:
        centroids = convert_to_angles(centroids, bounds, traits)
    elif is_mapped:
        centroids = bounds.lower + compute_mean_offsets(coordinates, bounds, metric)
    elif traits.normalizes_rows:
        centroids, scale = normalize_rows(centroids)[:2]
        centroids *= scale[:, None]  # type: ignore[index]
    elif space.period is not None:
        period = get_array_module(centroids).asarray(space.period)
        centroids -= period * (centroids >= period)
    return ClusterStatistics(
        sizes=bounds.sizes,
        core_counts=bounds.core_counts,
        centroids=centroids,
        lower_bounds=bounds.lower,
        upper_bounds=bounds.upper,
        representatives=nearest.rows,
    )


def compute_mean_offsets(blocks: RowBlocks, bounds: Bounds, metric: Metric) -> Array:
    """The error is at most the cluster's extent times its size times 2 ** -61, and typically far less."""
    sizes = bounds.sizes.astype(np.float64)[:, None]
    scales = choose_scales(sizes, compute_offsets(bounds.upper, bounds.lower, metric.period))
    sums = blocks.reduce(partial(sum_offsets, metric=metric, lower_bounds=bounds.lower, scales=scales), operator.add)
    scales *= sizes
    return get_array_module(sums).true_divide(sums, scales, out=scales)


def choose_scales(sizes: Array, extents: Array) -> Array:
    """Overwrite `extents` with the powers of two that convert offsets to fixed point, and return them.

    An extent with the biased exponent e is below 2 ** (e - 1022), so its scale is 2 ** (free_bits + 1022 - e).
    """
    xp, exponents = get_array_module(extents), extents.view(np.int64)
    free_bits = SUM_BITS - xp.frexp(sizes)[1].astype(np.int64)
    exponents >>= SIGNIFICAND_BITS
    xp.maximum(exponents, MIN_EXTENT_EXPONENT, out=exponents)
    xp.subtract(free_bits + (2 * EXPONENT_BIAS - 1), exponents, out=exponents)
    exponents <<= SIGNIFICAND_BITS
    return extents


def convert_to_angles(vectors: Array, bounds: Bounds, traits: MetricTraits) -> Array:
    """The latitude and longitude of each vector. It runs on the host, because libraries round `arctan2` differently."""
    xp, (x, y, z) = get_array_module(vectors), to_host(vectors).T
    angles = np.column_stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
    angles = xp.asarray(np.degrees(angles) if traits.angle_unit == "degrees" else angles)
    is_one_position = (bounds.lower == bounds.upper).all(axis=1, keepdims=True)
    return xp.where(is_one_position, bounds.lower, angles)

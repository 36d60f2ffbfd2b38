"""Find the principal axes of wide data from a sample, and project rows on them with a matrix product.

The sample only decides speed: any center, any radius and any orthonormal axes give a lower bound on the distance.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import make_rows_record
from gpudbscan.index.gaps import MAX_MAGNITUDE, GapMap, find_gap_between
from gpudbscan.inputs.arrays import Array, sample_row_indices, to_host
from gpudbscan.kernels.dense.projection import Centering, center_row
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import Points

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 192, 1408  # the axes are fitted to 8 in 11 of them, and evaluated on the rest
FILTER_RESOLUTION = 0.01  # of the ball's radius: about the least distance that the rounded filters tell from 0
MAX_GAP_COUNT = 16  # of more clusters, too few pairs lie within one to matter
MIN_CLUSTER_PROBES = 4  # of about 256
MIN_THREAD_PRODUCTS = 1 << 22  # multiplications that repay waking one more thread

blas_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must inherit neither another thread's hold on the lock nor its limit
    os.register_at_fork(before=blas_lock.acquire, after_in_parent=blas_lock.release, after_in_child=blas_lock.release)


@cache
def get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """BLAS's own threads ignore `n_jobs`, and spin on after a call, on the cores that the kernels need."""
    with blas_lock, get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


class Ball(NamedTuple):
    """The region that the filters resolve. Rows outside it are clipped to its surface."""

    center: np.ndarray
    radius: float

    def normalize(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` centered, clipped and in units of the radius, as float32."""
        centered = center_rows(rows, self.center)
        centered *= 1 / np.maximum(compute_lengths(centered), self.radius)[:, None]
        return centered.astype(np.float32)


class PcaBasis(NamedTuple):
    center: np.ndarray  # these two are as in `Ball`
    radius: float
    axes: np.ndarray  # width x count, orthonormal, by descending variance
    sample: np.ndarray  # normalized rows that the axes were not fitted to
    projected_sample: np.ndarray  # `sample @ axes`
    gap_map: GapMap | None = None  # if set, the other fields describe the rows after `gap_map.close`


def read_rows(points: Points, row_ids: Any) -> Array:
    """Return a copy of some rows' float64 coordinates, on their device."""
    rows = points.X[row_ids].astype(np.float64)
    if points.scale is not None:
        rows *= points.scale[row_ids][:, None]
    return rows


def sample_points(points: Points, count: int) -> np.ndarray:
    return to_host(read_rows(points, sample_row_indices(len(points.X), count)))


def center_rows(rows: np.ndarray, center: np.ndarray) -> np.ndarray:
    centered = rows - center
    return np.asarray(centered.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=centered))


def compute_lengths(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def compute_squared_distances(sample: np.ndarray) -> np.ndarray:
    """Return the approximate squared distances between the rows of a sample."""
    squared_norms = np.einsum("ij,ij->i", sample, sample)
    with use_one_blas_thread():
        return np.asarray(squared_norms + squared_norms[:, None] - 2 * (sample @ sample.T))


def compute_principal_axes(sample: np.ndarray, count: int) -> np.ndarray:
    """Approximate the leading `count` axes by one step of subspace iteration from random combinations of the rows."""
    if count >= sample.shape[1]:
        subspace = np.eye(sample.shape[1])
    else:
        combinations = sample.T @ np.random.default_rng(0).standard_normal((len(sample), count), np.float32)
        subspace = np.linalg.qr((sample.T @ (sample @ combinations)).astype(np.float64))[0]
        sample = sample @ subspace.astype(np.float32)
    return subspace @ np.linalg.eigh((sample.T @ sample).astype(np.float64))[1][:, ::-1]


def compute_trimmed_mean(sample: np.ndarray) -> np.ndarray:
    """Return the mean of all but the outliers. The columns' medians, which find those, may lie off the rows' plane."""
    deviations = abs(sample - np.sort(sample, axis=0)[len(sample) // 2]).max(axis=1)
    return np.asarray(sample[deviations <= 2 * np.sort(deviations)[len(deviations) // 2]].mean(axis=0))


def enclose_rows(sample: np.ndarray, min_radius: float) -> Ball:
    """Return a ball that holds nearly all of `sample`."""
    center = compute_trimmed_mean(sample[:: max(1, len(sample) // 63)].clip(-MAX_MAGNITUDE, MAX_MAGNITUDE))
    lengths = np.sort(compute_lengths(center_rows(sample, center)))
    return Ball(center=center, radius=max(1.25 * float(lengths[len(lengths) * 49 // 50]), min_radius))


def choose_ball(sample: np.ndarray, ball: Ball, search_radius: float) -> Ball:
    """Return the ball in which the filters pass the fewest pairs of a sample, which `ball` encloses.

    Outliers can make the ball of all rows so large that rounding merges the others. Each step then tries the ball of
    the densest region, which replaces the best so far if it at least halves the pairs that pass.
    """
    best_ball = ball
    probes, min_pair_count = sample[:: -(-len(sample) // 256)], np.inf
    while ball is not best_ball or search_radius < FILTER_RESOLUTION * ball.radius:
        reach = min(search_radius / ball.radius, 2.0) + FILTER_RESOLUTION
        pass_counts = np.count_nonzero(compute_squared_distances(ball.normalize(probes)) <= reach * reach, axis=1) - 1
        if pass_counts.sum() <= min_pair_count / 2:
            best_ball, min_pair_count = ball, pass_counts.sum()
        if min_pair_count < len(probes) ** 2 / 1000 or search_radius >= FILTER_RESOLUTION * ball.radius:
            break
        offsets = ball.normalize(sample) - ball.normalize(probes[[pass_counts.argmax()]])
        densest_rows, last_radius = sample[compute_lengths(offsets) < 8 * FILTER_RESOLUTION], ball.radius
        ball = enclose_rows(densest_rows, max(16 * search_radius, 1 / MAX_MAGNITUDE))
        if ball.radius > last_radius / 2:
            break
    return best_ball


def find_dense_cluster_pair(sample: np.ndarray, ball: Ball) -> list[np.ndarray]:
    """Return the rows of the two largest clusters that the filters would merge into points in `ball`; or fewer."""
    normalized = ball.normalize(sample)
    probes, clusters = normalized[:: -(-len(sample) // 256)], list[np.ndarray]()
    counts = np.count_nonzero(compute_squared_distances(probes) <= FILTER_RESOLUTION**2, axis=1)
    while len(clusters) < 2 and counts.max() >= MIN_CLUSTER_PROBES:
        center = probes[counts.argmax()]
        clusters.append(sample[compute_lengths(normalized - center) < 4 * FILTER_RESOLUTION])
        counts[compute_lengths(probes - center) < 16 * FILTER_RESOLUTION] = 0
    return clusters


def choose_gaps(sample: np.ndarray, ball: Ball, search_radius: float) -> GapMap | None:
    """Return the gaps between clusters that are too far apart for one ball to resolve. `ball` encloses `sample`."""
    gap_map, closed = GapMap(origin=ball.center, gaps=()), None
    while search_radius < FILTER_RESOLUTION * ball.radius and len(gap_map.gaps) < MAX_GAP_COUNT:
        if closed is None:
            closed, ball = gap_map.close(sample), ball._replace(center=np.zeros_like(ball.center))
        if len(clusters := find_dense_cluster_pair(closed, ball)) < 2:
            break
        cluster_radius = max(enclose_rows(rows, 0.0).radius for rows in clusters)
        gap = find_gap_between(clusters[0], clusters[1], search_radius)
        extended = gap_map._replace(gaps=(*gap_map.gaps, gap))
        # Most pairs of a cluster within `search_radius` are neighbors, so there is nothing to resolve.
        if cluster_radius <= search_radius / 2 or not gap.width > 4 * cluster_radius:
            break
        if extended.bound_relative_error(clusters[0][0], cluster_radius) > FILTER_RESOLUTION:
            break
        gap_map, closed = extended, extended.close(sample)
        ball = enclose_rows(closed, 1 / MAX_MAGNITUDE)
    return gap_map if gap_map.gaps else None


def find_pca_basis(device: Device, points: Points, search_radius: float, min_axis_count: int = 0) -> PcaBasis:
    """Fit a basis for searches within about the Euclidean distance `search_radius`."""
    # A larger sample and more axes filter better. They cost time on the host, which the product repays as n² grows.
    effective_row_count, width = int(points.X.shape[0] / device.host_cost_ratio), points.X.shape[1]
    sample = sample_points(points, min(MAX_SAMPLE_ROWS, max(MIN_SAMPLE_ROWS, effective_row_count // 12)))
    axis_count = min(
        width, 512, max(LANES * max(2, effective_row_count // 5000), min(min_axis_count, len(sample) // 4))
    )
    with np.errstate(over="ignore", invalid="ignore", under="ignore"), use_one_blas_thread():
        ball = enclose_rows(sample, 1 / MAX_MAGNITUDE)
        if gap_map := choose_gaps(sample, ball, search_radius):
            sample = gap_map.close(sample)
            ball = enclose_rows(sample, 1 / MAX_MAGNITUDE)
        ball = choose_ball(sample, ball, search_radius)
        sample = ball.normalize(sample)
        is_held_out = np.arange(len(sample)) % 11 < 3
        fitted, held_out = sample[~is_held_out] if len(sample) > 3 else sample, sample[is_held_out]
        axes = compute_principal_axes(fitted - fitted.mean(axis=0), axis_count)
        return PcaBasis(
            center=ball.center,
            radius=ball.radius,
            axes=axes,
            sample=held_out,
            projected_sample=held_out @ axes.astype(np.float32),
            gap_map=gap_map,
        )


class ProjectedChunk(NamedTuple):
    """Consecutive positions. The next chunk reuses its arrays."""

    positions: slice
    coordinates: Array
    squared_lengths: Array  # in all the columns, before clipping


class Projector:
    """Centers, scales and clips rows, and multiplies them with the first `axis_count` axes of a basis.

    A coordinate is a sum of `width` products of two factors rounded to `dtype`. In any order, fused or not, it errs
    by under `width + 4` roundings of the row's length, as the axis has length 1. So a projected row is within
    `relative_error_bound` times that length of its exact value. This needs a true product in `dtype`: CuPy's float32
    product may use TF32, and its float16 product rounds the result, so a GPU's `matmul_dtype` is float64.
    """

    def __init__(
        self,
        device: Device,
        basis: PcaBasis,
        *,
        axis_count: int,
        scale: float,
        clip_radius: float,
        dtype: str,
        chunk_bytes: int,
    ) -> None:
        self.device, self.dtype, self.chunk_bytes, self.gap_map = device, dtype, chunk_bytes, basis.gap_map
        self.centering = Centering(center=device.copy_to_device(basis.center), scale=scale, radius=clip_radius)
        self.axes = axes = basis.axes[:, :axis_count]
        self.relative_error_bound = axis_count**0.5 * (len(axes) + 4) * float(np.finfo(dtype).eps) / 2
        if basis.gap_map:
            self.relative_error_bound += basis.gap_map.bound_relative_error(basis.center, clip_radius / scale)
        with use_one_blas_thread():  # the largest row sum of `axes.T @ axes - I`, and its own rounding error
            gram_error = abs(axes.T @ axes - np.eye(axis_count)).sum(axis=1).max()
        self.orthonormality_error = float(gram_error) + axes.size * 2.0**-52

    def iterate_chunks(
        self, points: Points, axis_count: int | None, order: Array | None = None
    ) -> Iterator[ProjectedChunk]:
        """Yield all rows, or those of `order`, on the first `axis_count` axes, or unprojected if that is None."""
        device, rows = self.device, make_rows_record(points)
        row_bytes = (rows.width + (axis_count or 0)) * np.dtype(self.dtype).itemsize + 8
        row_bytes += 32 * rows.width if self.gap_map else 0  # float64 temporaries
        row_count = rows.row_count if order is None else len(order)
        chunk_size = max(1, min(row_count, self.chunk_bytes // row_bytes))
        centered = device.empty(chunk_size * rows.width, self.dtype).reshape(chunk_size, rows.width)
        coordinates, squared_lengths = centered, device.empty(chunk_size, np.float64)
        if axis_count is not None:
            axes = device.copy_to_device(np.ascontiguousarray(self.axes[:, :axis_count], self.dtype))
            coordinates = device.empty(chunk_size * axis_count, self.dtype).reshape(chunk_size, axis_count)
        for start in range(0, row_count, chunk_size):
            size = min(chunk_size, row_count - start)
            first_position, has_order = start, order is not None
            if self.gap_map:
                row_ids = slice(start, start + size) if order is None else order[start : start + size]
                closed = self.gap_map.close(read_rows(points, row_ids))
                rows, first_position, has_order = make_rows_record(Points(closed)), 0, False
            device.launch(
                center_row,
                range(size),
                self.centering,
                rows,
                first_position,
                has_order,
                order,
                centered,
                squared_lengths,
                variant=Variant(real=self.dtype, dtype_code=rows.dtype_code),
                work=0.01 + rows.width / 2000,
            )
            if axis_count is not None:
                self.multiply_matrices(centered[:size], axes, coordinates[:size])
            yield ProjectedChunk(
                positions=slice(start, start + size),
                coordinates=coordinates[:size],
                squared_lengths=squared_lengths[:size],
            )

    def project_all(self, points: Points, axis_count: int, dtype: str, order: Array | None = None) -> Array:
        """Return the coordinates of `iterate_chunks` as one array."""
        row_count = points.X.shape[0] if order is None else len(order)
        coordinates = self.device.empty(row_count * axis_count, dtype).reshape(row_count, axis_count)
        for chunk in self.iterate_chunks(points, axis_count, order):
            coordinates[chunk.positions] = chunk.coordinates
        return coordinates

    def multiply_matrices(self, rows: Array, axes: Array, product: Array) -> None:
        part_count = max(1, min(self.device.threads, len(rows) * axes.size // MIN_THREAD_PRODUCTS))
        part_size = -(-len(rows) // part_count)

        def multiply_part(start: int) -> None:
            part = slice(start, start + part_size)
            with np.errstate(all="ignore"):  # only unclipped rows overflow, and their lengths show it
                self.device.xp.matmul(rows[part], axes, out=product[part])

        with use_one_blas_thread():
            self.device.map(multiply_part, range(0, len(rows), part_size))


class ProjectedPoints(NamedTuple):
    """Wide rows near a few axes. Projection lowers a squared distance by at most `max_residual_distance`²."""

    coordinates: Array
    max_residual_distance: float
    rounding_error_bound: float  # rounding changes a projected distance by at most this


def project_points(device: Device, basis: PcaBasis, points: Points, axis_count: int) -> ProjectedPoints:
    xp, row_count = device.xp, points.X.shape[0]
    if basis.gap_map:  # a tree needs true distances
        basis = basis._replace(center=basis.center + basis.gap_map.origin, gap_map=None)
    projector = Projector(
        device,
        basis,
        axis_count=axis_count,
        scale=1.0,
        clip_radius=np.inf,
        dtype="float64",
        chunk_bytes=min(device.batch_bytes, (device.max_memory or 8 * device.batch_bytes) // 8),
    )
    coordinates = device.empty(row_count * axis_count, np.float64).reshape(row_count, axis_count)
    squared_lengths = device.empty(row_count, np.float64)
    for chunk in projector.iterate_chunks(points, axis_count):
        coordinates[chunk.positions], squared_lengths[chunk.positions] = chunk.coordinates, chunk.squared_lengths
    max_squared_length = float(squared_lengths.max())
    if not max_squared_length < 1e280:
        return ProjectedPoints(coordinates=coordinates, max_residual_distance=np.inf, rounding_error_bound=np.inf)
    # Doubled for the roundings of centering and of `squared_lengths`.
    relative_error = 2 * projector.relative_error_bound + projector.orthonormality_error
    squared_residuals = squared_lengths - xp.sum(coordinates * coordinates, axis=1)
    max_squared_residual = float(squared_residuals.max()) + 4 * relative_error * max_squared_length
    return ProjectedPoints(
        coordinates=coordinates,
        max_residual_distance=2 * max(max_squared_residual, 0.0) ** 0.5,
        rounding_error_bound=2 * relative_error * max_squared_length**0.5,
    )

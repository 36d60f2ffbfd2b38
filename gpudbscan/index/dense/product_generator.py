"""The kernel generator for norms. Its filter multiplies rows that are projected, scaled and rounded to int16."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import FLOAT32_UNIT_ROUNDOFF, make_chunk_range, make_filter_error_record
from gpudbscan.index.dense.edge_generator import EdgeQuery, HeapSet, sort_by_group_and_time
from gpudbscan.index.dense.kernel_edges import KernelEdges, make_edges, make_heaps_record
from gpudbscan.index.dense.kernel_generator import BITMAP_BYTES_PER_EDGE, Filter, KernelGenerator, KernelLayout
from gpudbscan.index.dense.ordering import fit_key_encoding, sort_by_key
from gpudbscan.index.dense.suggestions import MIN_SUGGESTION_WINDOW, SUGGESTION_AXES, suggest_within_windows
from gpudbscan.index.projection import PcaBasis, Projector, compute_squared_distances
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.kernels.dense import ranking
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.projection import pack_row
from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE, MAX_REACH, PANEL_RADIUS, QueryState, ReachRule
from gpudbscan.kernels.dense.verification import ACCEPT_ALL, ACCEPT_MARKED, ACCEPT_NONE, Acceptance
from gpudbscan.kernels.formulas import FilterError
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import Metric, Points

MAX_BOX_AXES = 16
MAX_KEPT_CHUNKS = 4  # of `Projector.chunk_bytes`; twice that is within the budget reserved for a batch of edges
DEPTH_STEP = 16  # the axes that a tensor core multiplies at once
MIN_ADAPTING_QUERIES = 64  # fewer do not repay packing another panel
MAX_FALSE_POSITIVE_RATE = 0.25  # rechecks then cost thrice a filter on all the columns, though limits fall in a scan
FLOAT16_LENGTH_ERROR = 16  # the most that `Device.finish_panel` changes a row's length by


class FilterPlan(NamedTuple):
    cycles_per_pair: float  # on a CPU
    depth: int  # how many axes are multiplied
    is_projected: bool  # whether those are principal axes, or else all the columns
    accepts: bool  # whether the filter also proves pairs to be neighbors, which then skip the float64 test


def choose_filter_plan(
    basis: PcaBasis, radius: float, row_count: int, required_edges: float, device: Device, is_euclidean: bool
) -> FilterPlan:
    """Return the cheapest plan for a sample, where a point requires at most `required_edges` of its edges."""
    width, threshold = len(basis.center), min(radius / basis.radius, 2.0) ** 2
    full_depth, recheck_cycles = -(-width // DEPTH_STEP) * DEPTH_STEP, (100 + 1.2 * width) * device.filter_speed

    def get_pass_rate(squared_distances: np.ndarray) -> float:
        pass_count = int(np.count_nonzero(squared_distances <= threshold)) - len(squared_distances)
        return max(0, pass_count) / squared_distances.size

    edge_rate = get_pass_rate(compute_squared_distances(basis.sample))
    # The first round fills the device, and has no components yet by which to skip edges.
    first_round_fraction = 2 * device.parallelism * LANES * BLOCK_SIZE / row_count**2
    recheck_rate = min(edge_rate, max(2 * required_edges / row_count, edge_rate * first_round_fraction))
    edge_cycles = recheck_rate * recheck_cycles
    accepts = is_euclidean and basis.gap_map is None
    full_cycles = full_depth / device.filter_axes_per_cycle + (0 if accepts else edge_cycles)
    plans = [FilterPlan(cycles_per_pair=full_cycles, depth=full_depth, is_projected=False, accepts=accepts)]
    squared_distances = np.zeros((1, 1), np.float32)
    for depth in range(DEPTH_STEP, min(full_depth, basis.axes.shape[1] + DEPTH_STEP), DEPTH_STEP):
        added_axes = basis.projected_sample[:, depth - DEPTH_STEP : depth]
        squared_distances = squared_distances + compute_squared_distances(added_axes)
        false_positive_cycles = (get_pass_rate(squared_distances) - edge_rate) * recheck_cycles
        projection_cycles = 6 * width * -(-depth // LANES) / row_count
        cycles = depth / device.filter_axes_per_cycle + false_positive_cycles + projection_cycles + edge_cycles
        plans.append(FilterPlan(cycles_per_pair=cycles, depth=depth, is_projected=True, accepts=False))
        if false_positive_cycles < DEPTH_STEP / device.filter_axes_per_cycle:
            break
    return min(plans)


def compute_block_boxes(coordinates: Array) -> tuple[Array, Array]:
    """Return each block's float64 bounds. Two steps are faster than one, because the first reduces long rows."""
    axis_count = coordinates.shape[1]
    groups, shape = coordinates.reshape(-1, BLOCK_SIZE // 16, 16 * axis_count), (-1, 16, axis_count)
    lower_bounds = groups.min(axis=1).reshape(shape).min(axis=1)
    upper_bounds = groups.max(axis=1).reshape(shape).max(axis=1)
    return lower_bounds.astype(np.float64), upper_bounds.astype(np.float64)


@dataclass(kw_only=True)
class PanelLayout(KernelLayout):
    panel: Array  # as in `Panels`
    squared_norms: Array


class ProductGenerator(KernelGenerator[PanelLayout]):
    def __init__(
        self,
        device: Device,
        metric: Metric,
        points: Points,
        basis: PcaBasis,
        reduced_eps: float,
        required_edges: float = np.inf,
    ) -> None:
        row_count, width = points.X.shape
        radius, is_euclidean = (
            metric.compute_euclidean_radius(reduced_eps, width),
            metric.p == 2 and metric.period is None,
        )
        self.plan = plan = choose_filter_plan(basis, radius, row_count, required_edges, device, is_euclidean)
        super().__init__(device, metric, points, panel_row_bytes=2 * plan.depth)
        self.basis, self.radius = basis, metric.compute_radius(reduced_eps)
        self.box_axis_count = min(MAX_BOX_AXES, basis.axes.shape[1])
        self.suggestion_axis_count = min(SUGGESTION_AXES, basis.axes.shape[1])
        self.panel_axis_count = min(plan.depth, basis.axes.shape[1]) if plan.is_projected else None
        clip_radius = PANEL_RADIUS - plan.depth**0.5  # leaves room for the roundings
        scale = clip_radius / basis.radius
        self.projector = Projector(
            device,
            basis,
            axis_count=max(self.suggestion_axis_count, self.panel_axis_count or 0),
            scale=scale,
            clip_radius=clip_radius,
            dtype=device.matmul_dtype,
            chunk_bytes=BITMAP_BYTES_PER_EDGE * self.max_batch_edges,
        )
        error_bound = self.get_rounding_error_bound()
        self.reach_rule = ReachRule(
            p=metric.p,
            scale=metric.compute_euclidean_radius(1.0, width) * scale * (1 + self.projector.orthonormality_error),
            margin=2 * error_bound if metric.period is None else MAX_REACH,  # the projection ignores periodic images
            # With all the columns in the panel, only rounding separates its distances from the true ones.
            accept_scale=scale * (1 - 1e-9) if plan.accepts else 0.0,
        )
        leading_sample = basis.projected_sample[:, : self.box_axis_count] * clip_radius
        self.key_encoding = fit_key_encoding(device, leading_sample)
        # A clipped row is longer than this even as rounded.
        self.max_unclipped_squared_norm = int(max(0, clip_radius - error_bound - FLOAT16_LENGTH_ERROR - 1) ** 2)

    def get_rounding_error_bound(self) -> float:
        """Bound the distance from a row of the panel, or a point of a box, to its exact value.

        After the projection's own error, a box's coordinates are rounded to float32 and a panel's to integers.
        """
        relative_error = self.projector.relative_error_bound + FLOAT32_UNIT_ROUNDOFF + 1e-9
        return float(relative_error * PANEL_RADIUS + self.plan.depth**0.5 / 2)

    def build_layout(self, points: Points, order: Array | None = None) -> PanelLayout:
        device, row_count, axis_count, depth = self.device, points.X.shape[0], self.box_axis_count, self.plan.depth
        # Projected coordinates that fit a few chunks are kept, which saves a second pass over the rows.
        kept_bytes = row_count * depth * np.dtype(device.matmul_dtype).itemsize
        if self.panel_axis_count and kept_bytes <= MAX_KEPT_CHUNKS * self.projector.chunk_bytes:
            kept = self.projector.project_all(points, self.panel_axis_count, device.matmul_dtype)
            leading = kept[:, :axis_count].astype(np.float32, order="C")
        else:
            kept, leading = None, self.projector.project_all(points, axis_count, "float32")
        if order is None:
            order = sort_by_group_and_time(points, sort_by_key(device, self.key_encoding, leading))
        block_count = -(-row_count // BLOCK_SIZE)
        padded_order = device.xp.concatenate([order, device.xp.repeat(order[-1:], -row_count % BLOCK_SIZE)])
        lower_bounds, upper_bounds = compute_block_boxes(leading.take(padded_order, axis=0))
        del leading, padded_order

        panel = device.empty(block_count * BLOCK_SIZE * depth, np.int16)
        panel.fill(0)
        squared_norms = device.xp.zeros(block_count * BLOCK_SIZE, np.int32)
        if kept is None:
            for chunk in self.projector.iterate_chunks(points, self.panel_axis_count, order):
                self.pack_rows(chunk.coordinates, chunk.positions.start, panel, squared_norms)
        else:
            self.pack_rows(kept.take(order, axis=0), 0, panel, squared_norms)
        device.finish_panel(panel, squared_norms, depth)
        return PanelLayout(
            points=points,
            order=order,
            axis_count=axis_count,
            lower_bounds=lower_bounds,
            upper_bounds=upper_bounds,
            panel=panel,
            squared_norms=squared_norms,
        )

    def pack_rows(self, coordinates: Array, first_position: int, panel: Array, squared_norms: Array) -> None:
        (row_count, axis_count), depth = coordinates.shape, self.plan.depth
        arguments = coordinates, axis_count, first_position, depth, panel, squared_norms
        variant = Variant(real=self.device.matmul_dtype)
        self.device.launch(pack_row, range(row_count), *arguments, variant=variant, work=0.01 + depth / 1000)

    def create_filter(self, queries: PanelLayout, targets: PanelLayout, query: EdgeQuery, state: QueryState) -> Filter:
        mode = ACCEPT_MARKED if self.plan.accepts else ACCEPT_NONE
        if query.nearest_count:  # `update_heaps` bounds every candidate, so a test here would be a second sum
            mode = ACCEPT_ALL
        panels = Panels(
            depth=self.plan.depth,
            queries=queries.panel,
            targets=targets.panel,
            query_squared_norms=queries.squared_norms,
            target_squared_norms=targets.squared_norms,
            reach=state.reach,
            accepts=mode == ACCEPT_MARKED,
            accept_reach=state.accept_reach,
            is_symmetric=query.is_symmetric,
        )
        acceptance = Acceptance(
            mode=mode,
            max_unclipped_squared_norm=self.max_unclipped_squared_norm,
            query_squared_norms=queries.squared_norms,
            target_squared_norms=targets.squared_norms,
        )
        return Filter(
            mark_candidates=lambda batch, max_pair_count: self.device.mark_candidates(batch, max_pair_count, panels),
            acceptance=acceptance,
        )

    def get_filter_error(self, queries: PanelLayout, targets: PanelLayout) -> FilterError:
        return make_filter_error_record(self.metric, self.radius, queries.points, targets.points)

    def adapt_filter(self, layout: PanelLayout, limits: Array) -> tuple["ProductGenerator", PanelLayout]:
        """Deepen a projected filter that passes many pairs at limits far beyond the radius that it was chosen for.

        Both panels stay in memory, and `max_memory` allows for only one.
        """
        device, metric, basis = self.device, self.metric, self.basis
        if not self.plan.is_projected or device.max_memory or len(limits := limits[limits >= 0]) < MIN_ADAPTING_QUERIES:
            return self, layout
        quantiles = to_host(device.xp.sort(limits)[len(limits) // 16 :: len(limits) // 8]).tolist()
        radii = np.array([metric.compute_euclidean_radius(limit, len(basis.center)) for limit in quantiles])
        thresholds = (radii.clip(max=2 * basis.radius)[:, None, None] / basis.radius) ** 2
        is_candidate = compute_squared_distances(basis.projected_sample[:, : self.plan.depth]) <= thresholds
        false_positive_rates = (is_candidate & (compute_squared_distances(basis.sample) > thresholds)).mean(axis=(1, 2))
        if false_positive_rates.mean() > MAX_FALSE_POSITIVE_RATE:
            limit = quantiles[false_positive_rates.argmax()]
            with suppress(MemoryLimitError):
                generator = ProductGenerator(device, metric, layout.points, basis, limit, required_edges=0)
                return generator, generator.build_layout(layout.points, layout.order)
        return self, layout

    def suggest_nearest(self, layout: PanelLayout, positions: slice, k: int) -> Array:
        device, points, count = self.device, layout.points, k + k // 4 + 2  # each point suggests itself too
        window_size = min(max(MIN_SUGGESTION_WINDOW, 4 * k), layout.point_count)
        if count >= window_size or (device.max_memory and window_size**2 > 4 * self.max_batch_edges):
            return super().suggest_nearest(layout, positions, k)
        start = min(positions.start, layout.point_count - window_size)
        rows = layout.order[start : max(positions.stop, start + window_size)]
        suggestions = suggest_within_windows(
            device,
            self.projector.project_all(points, self.suggestion_axis_count, "float32", rows),
            None if points.group is None else points.group[rows],
            keeps_order=points.group is not None or points.times is not None,
            window_size=window_size,
            count=count,
            max_bytes=min(device.batch_bytes, 16 * self.max_batch_edges),
        )
        return suggestions[positions.start - start : positions.stop - start] + np.int32(start)

    def bound_distances(self, layout: PanelLayout, left: Array, right: Array) -> Array:
        return self.bound_edges(layout, layout, make_edges(self.device, left, right), k=1)

    def bound_edges(self, queries: PanelLayout, targets: PanelLayout, edges: KernelEdges, k: int) -> Array:
        bounds = self.device.empty(edges.max_edge_count, np.float64)
        edges.launch_per_edge(
            ranking.bound_edges,
            edges.edge_list,
            self.make_source_record(queries, targets),
            self.get_filter_error(queries, targets),
            k,
            bounds,
            variant=self.get_variant(queries, targets),
            work=0.004 + targets.point_set.rows.width / 4000,
        )
        return bounds

    def can_scan_symmetrically(self, layout: PanelLayout) -> bool:
        """`find_eligible_targets` rules out rows of zeros by the query's limit alone."""
        return self.device.has_symmetric_filter and layout.points.zero_row_mask is None

    def make_ranking_record(self, heaps: HeapSet[PanelLayout]) -> ranking.Ranking:
        return ranking.Ranking(
            source=self.make_source_record(heaps.queries, heaps.targets),
            error=self.get_filter_error(heaps.queries, heaps.targets),
            first_position=heaps.first_position,
            heaps=make_heaps_record(heaps.entries),
            skips_self=heaps.queries is heaps.targets,
        )

    def update_heaps(self, heaps: HeapSet[PanelLayout], edges: KernelEdges) -> None:
        record, variant = self.make_ranking_record(heaps), self.get_variant(heaps.queries, heaps.targets)
        bounds = self.bound_edges(heaps.queries, heaps.targets, edges, record.heaps.size)
        edges.launch_per_query(ranking.insert_targets, bounds, record, variant=variant)
        if heaps.is_symmetric:
            item_count = 1 << (self.device.threads - 1).bit_length()
            arguments, work = (item_count - 1, edges.edge_list, bounds, record), len(bounds) / item_count / 50 + 0.01
            self.device.launch(ranking.insert_queries, range(item_count), *arguments, variant=variant, work=work)

    def measure_heaps(self, heaps: HeapSet[PanelLayout], measures_all: bool) -> None:
        heap_count, k = heaps.entries.rows.shape
        self.device.launch(
            ranking.measure_heaps,
            make_chunk_range(heap_count, LANES),
            heap_count,
            measures_all,
            self.make_ranking_record(heaps),
            variant=self.get_variant(heaps.queries, heaps.targets),
            work=LANES * (k if measures_all else 1) * (0.004 + heaps.targets.point_set.rows.width / 1000),
        )

"""A tree's stored coordinates, and the setup of searches on them.

Float32 coordinates only filter pairs. A search that they would filter badly converts the tree to float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import (
    UNBOUNDED_WEIGHT,
    NeighborIndex,
    NeighborPredicate,
    get_time_type,
    make_filter_error_record,
    make_norm_record,
    make_rows_record,
    make_time_threshold_record,
)
from gpudbscan.index.projection import ProjectedPoints
from gpudbscan.index.tree.groups import choose_group_spacing, get_covering_reduced_eps
from gpudbscan.index.tree.memory import estimate_fit_bytes
from gpudbscan.index.tree.precision import (
    MAX_FLOAT32_COORDINATE,
    FilterThresholds,
    Float32Storage,
    plan_float32_storage,
)
from gpudbscan.index.tree.search import RECHECK_COUNT, STATUS_SIZE, PreparedSearch
from gpudbscan.index.tree.tiling import Tiling
from gpudbscan.kernels.formulas import MAX_FLOAT64
from gpudbscan.kernels.rows import Rows
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.tree.search import Search, StorageError
from gpudbscan.metrics.metric import Metric, Points

SPECIALIZED_DIMS = 2, 3  # worth a compilation of their own
FLOAT64_STORAGE_ERROR = StorageError()
MAX_RECHECKS_PER_ROW = 16  # in a search whose radius shrinks. A lattice has about this many ties


class StoredTree(NeighborIndex):
    """`radius` is the scale of the searches, and the groups lie `group_spacing` apart on an extra axis.

    Coordinates are float32 where that filters well, unless `needs_float64`. With `projected`, they are its coordinates.
    """

    def __init__(
        self,
        device: Device,
        metric: Metric,
        points: Points,
        radius: float,
        group_spacing: float,
        needs_float64: bool = False,
        projected: ProjectedPoints | None = None,
    ) -> None:
        super().__init__(device, metric, points)
        self.radius, self.group_spacing = radius, group_spacing
        self.rows, self.norm = make_rows_record(points, group_spacing), make_norm_record(device, metric)
        stored_rows = self.rows
        if projected:
            stored_rows = make_rows_record(Points(X=projected.coordinates, group=points.group), group_spacing)
        self.tiling = Tiling(device, stored_rows, radius, points.times)
        storage = None if needs_float64 else plan_float32_storage(metric, stored_rows, self.tiling, radius, projected)
        self.store_coordinates(stored_rows if storage else self.rows, storage)

    def store_coordinates(self, rows: Rows, float32_storage: Float32Storage | None) -> None:
        self.float32_storage = float32_storage
        self.variant = Variant(
            dim=rows.dim if rows.dim in SPECIALIZED_DIMS else 0,
            real="float32" if float32_storage else "float64",
            norm=self.metric.norm,
            periodic=self.metric.period is not None,
            formula=self.metric.raw_formula.kind,
            time=get_time_type(self.points.times),
        )
        if rows.dim > len(self.tiling.medians):  # the projection is abandoned
            self.device.check_memory_budget(
                estimate_fit_bytes(self.row_count, rows.dim + (self.points.times is not None)), "the tree index"
            )
        self.tiling.fill(rows, self.variant, float32_storage.clamp_limit if float32_storage else math.inf)
        self.tile_work = 0.25 + rows.dim**2 / 16 if rows.dim < 16 else rows.dim  # microseconds to search from a tile

    def require_float64(self) -> None:
        """Store the coordinates as the defining formula reads them, so that no pair is uncertain."""
        if self.float32_storage:
            self.store_coordinates(self.rows, None)

    def widen_group_spacing(self, group_spacing: float) -> None:
        if group_spacing > self.group_spacing:
            self.group_spacing, self.rows = group_spacing, make_rows_record(self.points, group_spacing)
            self.store_coordinates(self.rows, None)

    def prepare_search(
        self, predicate: NeighborPredicate, query_tiling: Tiling | None = None, queries: Points | None = None
    ) -> PreparedSearch:
        """Without `queries` and their tiling, the tree searches for its own points."""
        reduced_eps, storage = predicate.reduced_eps, self.float32_storage
        queries, query_tiling = queries or self.points, query_tiling or self.tiling
        coordinate_error = queries.coordinate_error + self.points.coordinate_error
        accept, reject = self.metric.compute_filter_thresholds(reduced_eps, coordinate_error)
        float64_thresholds = FilterThresholds(accept=float(accept), reject=float(reject))
        thresholds = storage and storage.compute_filter_thresholds(self.metric, float64_thresholds)
        if not thresholds:
            self.require_float64()
            thresholds = float64_thresholds
        return self.make_search(predicate, query_tiling, queries, thresholds, recheck_budget=self.row_count // 2 + 64)

    def make_search(
        self,
        predicate: NeighborPredicate,
        query_tiling: Tiling,
        queries: Points,
        thresholds: FilterThresholds,
        storage_error: StorageError = FLOAT64_STORAGE_ERROR,
        *,
        recheck_budget: int,
    ) -> PreparedSearch:
        """Only a search whose radius shrinks reads `storage_error`, and only float32 lanes have a `recheck_budget`."""
        status = self.device.xp.zeros(STATUS_SIZE + len(self.tiling.nodes), np.int64)
        record = Search(
            tree=self.tiling.tree,
            queries=query_tiling.tree,
            norm=self.norm,
            reduced_eps=predicate.reduced_eps,
            time_threshold=make_time_threshold_record(self.points.times),
            accept_threshold=thresholds.accept,
            reject_threshold=min(thresholds.reject, MAX_FLOAT64),  # an empty box is infinitely far
            rows=self.rows,
            query_rows=self.rows if queries is self.points else make_rows_record(queries, self.group_spacing),
            filter_error=make_filter_error_record(self.metric, self.radius, queries, self.points),
            storage_error=storage_error,
            recheck_budget=recheck_budget if self.float32_storage else UNBOUNDED_WEIGHT,
            recheck_count=status,
        )
        return PreparedSearch(
            predicate=predicate, record=record, variant=self.variant, status=status, arrivals=status[STATUS_SIZE:]
        )

    def run_with_float64_fallback(
        self, predicate: NeighborPredicate, launch_kernels: Callable[[PreparedSearch], None]
    ) -> None:
        """Call `launch_kernels`.

        If its float64 rechecks exceed `recheck_budget`, as with many duplicate points at distance `eps`, convert the
        tree's coordinates to float64 and call it again.
        """
        search = self.prepare_search(predicate)
        launch_kernels(search)
        if self.float32_storage and int(search.status[RECHECK_COUNT]) > search.record.recheck_budget:
            self.require_float64()
            launch_kernels(self.prepare_search(predicate))

    def launch_per_tile(
        self, stage: Stage, search: PreparedSearch, *arguments: Any, weighted: bool = False, relative_work: float = 1.0
    ) -> None:
        variant = search.variant._replace(weighted=True) if weighted else search.variant
        tiles, work = range(search.record.queries.tile_count), self.tile_work * relative_work
        self.device.launch(stage, tiles, search.record, *arguments, variant=variant, work=work)

    def run_shrinking_search[T](
        self, launch_kernels: Callable[[PreparedSearch], T], queries: Points | None = None
    ) -> T:
        """Call `launch_kernels` for a search that covers each query's group. It repeats in float64 as a fit does."""
        storage = self.float32_storage
        if storage and (queries is not None or self.tiling.measure_max_coordinate() > MAX_FLOAT32_COORDINATE):
            self.require_float64()
            storage = None
        query_tiling = self.tiling
        if queries is not None:
            self.widen_group_spacing(choose_group_spacing(self.metric, self.points, None, queries))
            query_tiling = self.build_query_tiling(queries)
        reduced_eps = min(get_covering_reduced_eps(self.metric, self.group_spacing), MAX_FLOAT64)
        storage_error = storage.describe_error(self.metric) if storage else FLOAT64_STORAGE_ERROR
        search = self.make_search(
            NeighborPredicate(reduced_eps=reduced_eps),
            query_tiling,
            queries or self.points,
            FilterThresholds(accept=0.0, reject=min(2 * reduced_eps, storage_error.max_lane_distance)),
            storage_error,
            recheck_budget=min(MAX_RECHECKS_PER_ROW * self.row_count, 2**30),
        )
        query_dtype_code = search.record.query_rows.dtype_code
        variant = search.variant._replace(dtype_code=self.rows.dtype_code, query_dtype_code=query_dtype_code)
        result = launch_kernels(search._replace(variant=variant))
        if storage and int(search.status[RECHECK_COUNT]) > search.record.recheck_budget:
            del result, search
            self.require_float64()
            return self.run_shrinking_search(launch_kernels)
        return result

    def build_query_tiling(self, queries: Points) -> Tiling:
        """The tree's coordinates must be float64."""
        rows = make_rows_record(queries, self.group_spacing)
        axis_count = rows.dim + (queries.times is not None)
        self.device.check_memory_budget(
            estimate_fit_bytes(self.row_count + rows.row_count, axis_count), "the tree index"
        )
        tiling = Tiling(self.device, rows, self.radius, queries.times)
        tiling.fill(rows, self.variant)
        return tiling

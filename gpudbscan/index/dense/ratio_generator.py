"""The kernel generator for Bray-Curtis and Canberra. Boxes prune, and the defining formula decides all other pairs."""

from dataclasses import dataclass

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import make_rows_record
from gpudbscan.index.dense.edge_generator import EdgeQuery, sort_by_group_and_time
from gpudbscan.index.dense.kernel_edges import launch_strided
from gpudbscan.index.dense.kernel_generator import Filter, KernelGenerator, KernelLayout
from gpudbscan.index.dense.ordering import fit_key_encoding, sort_by_key
from gpudbscan.index.projection import sample_points
from gpudbscan.inputs.arrays import Array, get_array_module
from gpudbscan.kernels.dense.ratio_filter import Boxes, RatioPanels, mark_ratio_neighbors, pack_tile
from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE, BLOCK_TILES, Batch, QueryState, ReachRule
from gpudbscan.kernels.dense.verification import ACCEPT_ALL, Acceptance
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import CANBERRA, Variant
from gpudbscan.metrics.metric import Metric, Points

PANEL_COLUMN_BYTES = 9  # for each row: a float64, and its share of the boxes
SAMPLE_ROWS = 256
MAX_KEY_COLUMNS = 16
KEY_CHUNK_ROWS = 1024  # their float64 temporaries stay in a core's cache
KEY_RANGE = 1e4  # of the sample's widest key coordinate; `fit_key_encoding` needs at least 1
LINEAR_FRACTION = 0.25  # of the median magnitude: a key coordinate is linear below that, and logarithmic above


def compress_values(values: Array, linear_ranges: Array) -> Array:
    """Return signed logarithms. Both metrics measure relative differences, which these make about uniform."""
    xp = get_array_module(values)
    with np.errstate(over="ignore"):
        logarithms = xp.log(1 + xp.minimum(abs(values) / linear_ranges, 1e300))
    return xp.where(values < 0, -logarithms, logarithms)


class RatioOrdering:
    """Orders rows by a Morton key of the columns that vary most. The order affects speed only, never a result."""

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        sample, weights = sample_points(points, SAMPLE_ROWS), metric.ratio_weights
        weights = weights / max(weights.max(), 1e-300)
        sorted_magnitudes = np.sort(abs(sample), axis=0)
        nonzero_middles = (np.count_nonzero(sample == 0, axis=0) + len(sample) - 1) // 2
        medians = sorted_magnitudes[nonzero_middles, np.arange(len(weights))]
        if metric.ratio == CANBERRA:
            factors = weights
        else:  # a column's differences are relative to the whole row's magnitude
            factors = np.ones(len(weights))
            with np.errstate(over="ignore"):
                medians = (weights * medians).max() / weights.clip(1e-300)
        linear_ranges = (LINEAR_FRACTION * medians).clip(1e-300)
        compressed = compress_values(sample, linear_ranges)
        columns = np.argsort(-factors * compressed.std(axis=0))[:MAX_KEY_COLUMNS]
        compressed, factors = compressed[:, columns], factors[columns]
        origins = compressed.min(axis=0)
        factors = factors * (KEY_RANGE / max(((compressed - origins) * factors).max(), 1e-20))
        self.device, self.columns = device, device.copy_to_device(columns)
        self.transform = device.copy_to_device(np.array([linear_ranges[columns], origins, factors]))
        self.encoding = fit_key_encoding(device, (compressed - origins) * factors)

    def sort_rows(self, X: Array) -> Array:
        device, linear_ranges, origins, factors = self.device, *(self.transform[index] for index in range(3))
        coordinates = device.empty(len(X) * len(self.columns), np.float32).reshape(len(X), -1)
        chunk_rows = KEY_CHUNK_ROWS * max(1, device.parallelism >> 8)
        for start in range(0, len(X), chunk_rows):
            values = X[start : start + chunk_rows].take(self.columns, axis=1).astype(np.float64)
            coordinates[start : start + chunk_rows] = (compress_values(values, linear_ranges) - origins) * factors
        return sort_by_key(device, self.encoding, coordinates)


@dataclass(kw_only=True)
class RatioLayout(KernelLayout):
    panel: Array  # as in `RatioPanels`
    tile_boxes: Boxes


class RatioGenerator(KernelGenerator[RatioLayout]):
    reach_rule = ReachRule(p=2.0, scale=0.0, margin=0.0, accept_scale=0.0)  # the filter reads the limits themselves

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        self.width = points.X.shape[1]
        super().__init__(device, metric, points, panel_row_bytes=PANEL_COLUMN_BYTES * self.width)
        self.ordering = RatioOrdering(device, metric, points)

    def build_layout(self, points: Points) -> RatioLayout:
        device, width, rows = self.device, self.width, make_rows_record(points)
        order = sort_by_group_and_time(points, self.ordering.sort_rows(points.X))
        tile_count = -(-rows.row_count // BLOCK_SIZE) * BLOCK_TILES
        panel = device.empty(tile_count * width * LANES, np.float64)
        lower_bounds, upper_bounds = (device.empty(tile_count * width, np.float64) for _ in range(2))
        boxes = Boxes(lower_bounds=lower_bounds, upper_bounds=upper_bounds)
        variant = Variant(dtype_code=rows.dtype_code)
        device.launch(pack_tile, range(tile_count), rows, order, panel, boxes, variant=variant, work=width / 20)
        return RatioLayout(
            points=points,
            order=order,
            axis_count=width,
            lower_bounds=lower_bounds.reshape(-1, BLOCK_TILES, width).min(axis=1),
            upper_bounds=upper_bounds.reshape(-1, BLOCK_TILES, width).max(axis=1),
            panel=panel,
            tile_boxes=boxes,
        )

    def create_filter(self, queries: RatioLayout, targets: RatioLayout, query: EdgeQuery, state: QueryState) -> Filter:
        panels = RatioPanels(
            width=self.width,
            weights=self.norm.coefficients,
            queries=queries.panel,
            targets=targets.panel,
            block_boxes=Boxes(lower_bounds=targets.lower_bounds, upper_bounds=targets.upper_bounds),
            tile_boxes=targets.tile_boxes,
            limits=state.limits,
        )
        variant, work = self.get_variant(queries, targets), self.width / 2

        def mark_candidates(batch: Batch, max_pair_count: int) -> None:
            strip_count = max_pair_count * BLOCK_TILES
            launch_strided(self.device, mark_ratio_neighbors, strip_count, batch, panels, variant=variant, work=work)

        return Filter(mark_candidates=mark_candidates, acceptance=Acceptance(mode=ACCEPT_ALL))

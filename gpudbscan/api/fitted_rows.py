"""A fit's rows with their labels, read in blocks on X's device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudbscan.algorithms.incomplete_summaries import summarize_incomplete_clusters
from gpudbscan.algorithms.row_blocks import MAX_BLOCK_ROWS, Block, LocalBlocks, RowBlocks, run_on_cpu, run_on_gpu
from gpudbscan.algorithms.sparse_summaries import summarize_sparse_clusters
from gpudbscan.algorithms.summaries import ClusterStatistics, Space, describe_space, summarize_clusters
from gpudbscan.devices.base import Device
from gpudbscan.devices.cpu import CPU, NUMPY_CPU
from gpudbscan.devices.gpus import open_gpu
from gpudbscan.inputs.arrays import Array, get_gpu_ordinal, is_sparse, to_array, to_host, use_device_of
from gpudbscan.inputs.tables import is_longitude_first
from gpudbscan.inputs.validation import check_points
from gpudbscan.metrics.metric import Points
from gpudbscan.planning.execution import activate_device

if TYPE_CHECKING:
    from gpudbscan.api.training_data import TrainingData

MAX_HOST_BLOCK_ELEMENTS, MAX_GPU_BLOCK_ELEMENTS = 1 << 23, 1 << 27
WORKING_BYTES_PER_ELEMENT = 96  # of a block, at most: for latitudes and longitudes that become unit vectors


@dataclass(eq=False, kw_only=True)
class FittedRows:
    X: Any  # from `TrainingData.match_input`
    training_data: TrainingData
    labels: Any
    core_mask: Any
    cluster_count: int
    was_fit_on_gpu: bool

    @property
    def space(self) -> Space:
        return describe_space(self.training_data.spec, self.X.shape[1])

    @property
    def column_names(self) -> tuple[str, ...]:
        default_names = ("lat", "lon") if self.training_data.traits.is_spherical else map(str, range(self.X.shape[1]))
        return self.training_data.column_names or tuple(default_names)

    def restore_column_order(self, matrix: Array) -> Array:
        """A fit puts the latitude first, whatever a table's order is."""
        if not (self.training_data.traits.is_spherical and is_longitude_first(self.training_data.column_names)):
            return matrix
        with use_device_of(matrix):
            return matrix[:, ::-1].copy()

    def compute_statistics(self) -> ClusterStatistics:
        if is_sparse(self.X):
            labels, core_mask = to_host(self.labels), to_host(self.core_mask)
            return summarize_sparse_clusters(self.X, labels, core_mask, self.cluster_count, self.space)
        if self.training_data.traits.allows_nan:
            with self.open_blocks(NUMPY_CPU) as blocks:
                return summarize_incomplete_clusters(blocks, self.cluster_count)

        def summarize(device: Device) -> ClusterStatistics:
            with self.open_blocks(device) as blocks:
                return summarize_clusters(blocks, self.cluster_count, self.space)

        if self.training_data.is_distributed:
            return summarize(CPU)  # each worker chooses between its kernels and NumPy
        ordinal = get_gpu_ordinal(self.X)
        if ordinal is None or not self.was_fit_on_gpu:  # a summary starts no GPU that the fit did not use
            return run_on_cpu(summarize, self.X.shape)
        if self.training_data.settings.device == "auto":
            return run_on_gpu(summarize, self.X.shape, open_gpu(ordinal))
        return summarize(open_gpu(ordinal))

    @contextmanager
    def open_blocks(self, device: Device) -> Iterator[RowBlocks]:
        if self.training_data.is_distributed:
            from gpudbscan.partitioned.dask_blocks import DaskBlocks

            yield DaskBlocks(X=self.X, labels=self.labels, core_mask=self.core_mask, allows_kernels=device.compiled)
            return
        labels, core_mask = to_array(self.labels), to_array(self.core_mask)

        def read_block(rows: slice) -> Block:
            return Block(
                device=device,
                points=Points(device.copy_to_device(self.read_rows(rows))),
                labels=device.copy_to_device(labels[rows]),
                core_mask=device.copy_to_device(core_mask[rows]),
                start_row=rows.start,
            )

        with activate_device(device, self.training_data.settings):
            yield LocalBlocks(read_block=read_block, row_count=len(labels), block_rows=self.choose_block_rows(device))

    def read_rows(self, rows: slice) -> Array:
        block = self.X[rows]
        if is_sparse(block):
            return block.toarray()
        return check_points(block, allow_nan=True, allow_rounding=True) if self.training_data.is_deferred else block

    def choose_block_rows(self, device: Device) -> int:
        """Each block fills a table as large as the summary, so a block is at least twice that large."""
        element_count = MAX_HOST_BLOCK_ELEMENTS if device.xp is np else MAX_GPU_BLOCK_ELEMENTS
        if max_memory := self.training_data.settings.max_memory:
            element_count = min(element_count, max_memory // WORKING_BYTES_PER_ELEMENT)
        return int(min(MAX_BLOCK_ROWS, max(1, 2 * self.cluster_count, element_count // self.X.shape[1])))

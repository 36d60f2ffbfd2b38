"""DBSCAN over partitions: find and link each partition's cores, merge across partitions, number, attach borders.

If a partition's halos are small, each stage processes them in one batch. If not, as in many dimensions or with a
large eps, it processes one batch per round, and skips the batches that earlier rounds have made redundant.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.algorithms.cluster_sizes import select_by_size
from gpudbscan.partitioned import tasks
from gpudbscan.partitioned.component_merger import ComponentMerger
from gpudbscan.partitioned.context import FitContext
from gpudbscan.partitioned.proximity import Box
from gpudbscan.partitioned.runner import Handle, Runner, TaskCall, TaskResult
from gpudbscan.partitioned.tasks import BOUNDARY_CORES, ComponentSummary, LookupTable
from gpudbscan.planning.execution import Plan

MAX_CLUSTERS = 2**31 - 2  # the indexes' labels are 32-bit


@dataclass(eq=False, kw_only=True)
class PartitionState:
    """The driver's record of one partition."""

    box: Box
    index: int = -1
    row_count: int = 0
    fragments: list[Handle] = field(default_factory=list)
    point_outputs: dict[Any, Handle] = field(default_factory=dict)  # of `extract_halos`
    core_outputs: dict[Any, Handle] = field(default_factory=dict)  # of `link_within_partition`
    halo_sizes: dict[int, int] = field(default_factory=dict)  # incoming rows, by the sender's index
    stage_state: Handle = None  # carried between the rounds of the current stage
    summary: ComponentSummary = field(init=False)
    component_labels: np.ndarray = field(init=False)
    border_counts: LookupTable | None = None  # by cluster label

    def get_halo(self, receiver: "PartitionState") -> Handle:
        """Return the halo for `receiver`, or all the points if no halos were extracted."""
        return self.point_outputs.get(receiver.index, self.point_outputs["points"])

    def get_core_halo_key(self, receiver: "PartitionState") -> int | str:
        return receiver.index if receiver.index in self.point_outputs else BOUNDARY_CORES

    def get_core_halo(self, receiver: "PartitionState") -> Handle:
        return self.core_outputs[self.get_core_halo_key(receiver)]


class DriverResult(NamedTuple):
    labels: Any
    core_mask: Any
    cluster_sizes: np.ndarray


class Driver:
    def __init__(
        self, runner: Runner, context: FitContext, partitions: list[PartitionState], max_batch_rows: int
    ) -> None:
        self.runner = runner
        self.context = context
        self.partitions = partitions
        self.max_batch_rows = max_batch_rows
        self.merger = ComponentMerger()
        self.plans: list[Plan] = []  # of the partitions' own fits

    def cluster_partitions(self, min_cluster_size: int, max_cluster_size: int | None) -> DriverResult:
        begin_stage = self.runner.progress.begin
        begin_stage("exchange halos")
        self.exchange_halos()
        begin_stage("find cores")
        self.sum_halo_weights_in_batches()
        self.link_within_partitions()
        begin_stage("link cores")
        self.link_across_partitions()
        begin_stage("number clusters")
        cluster_count = self.number_clusters()
        begin_stage("attach borders")
        if self.context.border != "noise":
            self.attach_borders()
        begin_stage("write labels")
        sizes = self.count_cluster_sizes(cluster_count)
        new_labels = None
        is_kept = select_by_size(sizes, min_cluster_size, max_cluster_size)
        if not is_kept.all():
            new_labels = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)
            sizes = sizes[is_kept]
        labels, core_mask = self.write_labels(new_labels)
        return DriverResult(labels=labels, core_mask=core_mask, cluster_sizes=sizes)

    def run_per_partition(
        self, partitions: list[PartitionState], make_call: Callable[[PartitionState], TaskCall]
    ) -> list[tuple[PartitionState, TaskResult]]:
        results = self.runner.run_tasks(map(make_call, partitions), len(partitions))
        return list(zip(partitions, results, strict=True))

    def pop_batch(self, pending_sizes: dict[int, int]) -> list[PartitionState]:
        """Remove and return the first senders in `pending_sizes` whose halos total at most `max_batch_rows`."""
        senders, total_rows = [], 0
        for sender_index, size in pending_sizes.items():
            total_rows += size
            if total_rows > self.max_batch_rows:
                break
            senders.append(self.partitions[sender_index])
        for sender in senders:
            del pending_sizes[sender.index]
        return senders

    def bind_task(
        self, task: Callable[..., TaskResult], partition: PartitionState, senders: list[PartitionState], **rest: Any
    ) -> partial[TaskResult]:
        sender_boxes = [sender.box for sender in senders]
        return partial(task, context=self.context, box=partition.box, sender_boxes=sender_boxes, **rest)

    def get_core_halo_sizes(self, partition: PartitionState) -> dict[int, int]:
        """Return the row counts of a partition's non-empty incoming halos of cores, by the sender's index."""
        sizes = {}
        for sender_index in partition.halo_sizes:
            sender = self.partitions[sender_index]
            if size := sender.summary.halo_core_counts.get(sender.get_core_halo_key(partition)):
                sizes[sender_index] = size
        return sizes

    def exchange_halos(self) -> None:
        boxes = np.array([partition.box for partition in self.partitions])

        def find_receivers(partition: PartitionState) -> list[int]:
            near_indices = self.context.space.find_boxes_near_box(boxes, partition.box).tolist()
            return [index for index in near_indices if index != partition.index]

        def make_call(partition: PartitionState) -> TaskCall:
            fragments, partition.fragments = partition.fragments, []
            receiver_boxes = {index: boxes[index] for index in find_receivers(partition)}
            task = partial(tasks.extract_halos, context=self.context, box=partition.box, receiver_boxes=receiver_boxes)
            return TaskCall(task=task, inputs={"fragments": fragments})

        for partition, result in self.run_per_partition(self.partitions, make_call):
            partition.point_outputs = result.outputs
            sizes = result.metadata
            if sizes is None:
                sizes = dict.fromkeys(find_receivers(partition), partition.row_count)
            for receiver_index, size in sizes.items():
                self.partitions[receiver_index].halo_sizes[partition.index] = size
        for partition in self.partitions:  # senders with close indices are close in space, and decide the most points
            sender_indices = sorted(partition.halo_sizes, key=lambda index: abs(index - partition.index))
            partition.halo_sizes = {index: partition.halo_sizes[index] for index in sender_indices}

    def sum_halo_weights_in_batches(self) -> None:
        """Sum the neighbor weights in the partitions that cannot be clustered together with their halos.

        That is so if the halos exceed one batch, or if a negative weight could make a halo point a false core.
        """
        max_halo_rows = self.max_batch_rows if self.context.core_threshold.is_monotone else 0
        pending = {
            partition: dict(partition.halo_sizes)
            for partition in self.partitions
            if sum(partition.halo_sizes.values()) > max_halo_rows
        }

        def make_call(partition: PartitionState) -> TaskCall:
            senders = self.pop_batch(pending[partition])
            inputs = {
                "points": partition.point_outputs["points"],
                "halos": [sender.get_halo(partition) for sender in senders],
                "weight_sums": partition.stage_state,
            }
            return TaskCall(task=self.bind_task(tasks.sum_halo_weights, partition, senders), inputs=inputs)

        while pending:
            for partition, result in self.run_per_partition(list(pending), make_call):
                partition.stage_state = result.outputs["state"]
                undecided_count = result.metadata
                if not undecided_count or not pending[partition]:
                    del pending[partition]

    def link_within_partitions(self) -> None:
        def make_call(partition: PartitionState) -> TaskCall:
            sender_indices = list(partition.halo_sizes) if partition.stage_state is None else []
            inputs = {
                "points": partition.point_outputs["points"],
                "halo_rows": partition.point_outputs["halo_rows"],
                "halos": [self.partitions[index].get_halo(partition) for index in sender_indices],
                "weight_sums": partition.stage_state,
            }
            return TaskCall(task=partial(tasks.link_within_partition, context=self.context), inputs=inputs)

        for partition, result in self.run_per_partition(self.partitions, make_call):
            partition.core_outputs = result.outputs
            partition.summary = result.metadata
            partition.stage_state = None
            if partition.summary.plan is not None:
                self.plans.append(partition.summary.plan)

    def link_across_partitions(self) -> None:
        """Link each partition with the later ones, skipping a pair whose boundary cores are all in one set already."""
        active = [partition for partition in self.partitions if BOUNDARY_CORES in partition.core_outputs]
        pending = {}
        for partition in active:
            sizes = self.get_core_halo_sizes(partition)
            pending[partition] = {index: size for index, size in sizes.items() if index > partition.index}

        def make_call(partition: PartitionState) -> TaskCall:
            senders = self.pop_batch(pending[partition])
            inputs = {
                "boundary_cores": partition.core_outputs[BOUNDARY_CORES],
                "halos": [sender.get_core_halo(partition) for sender in senders],
            }
            return TaskCall(task=self.bind_task(tasks.link_across_partitions, partition, senders), inputs=inputs)

        while active := [partition for partition in active if pending[partition]]:
            self.merger.merge_records([result.metadata for _, result in self.run_per_partition(active, make_call)])
            roots = [self.merger.find_common_root(partition.summary.boundary_ids) for partition in self.partitions]
            for partition in active:
                if (root := roots[partition.index]) is not None:
                    sizes = pending[partition]
                    pending[partition] = {index: size for index, size in sizes.items() if roots[index] != root}

    def number_clusters(self) -> int:
        """Number the merged components by their lowest cores, and return the cluster count."""
        ids_per_partition = [partition.summary.component_ids for partition in self.partitions]
        lowest_cores = np.concatenate([ids[self.merger.find_roots(ids) == ids] for ids in ids_per_partition])
        if len(lowest_cores) > MAX_CLUSTERS:
            raise ValueError(f"the cluster count exceeds the limit of {MAX_CLUSTERS:,}; raise min_samples or eps")
        lowest_cores.sort()
        for partition in self.partitions:
            roots = self.merger.find_roots(partition.summary.component_ids)
            partition.component_labels = np.searchsorted(lowest_cores, roots).astype(np.int32)
        return len(lowest_cores)

    def attach_borders(self) -> None:
        pending = {}
        for partition in self.partitions:
            sizes = self.get_core_halo_sizes(partition)
            if partition.summary.border_candidate_count and (sizes or len(partition.component_labels)):
                pending[partition] = sizes

        def make_call(partition: PartitionState) -> TaskCall:
            senders = self.pop_batch(pending[partition])
            task = self.bind_task(
                tasks.attach_borders,
                partition,
                senders,
                halo_labels=build_boundary_label_table(senders),
                component_labels=partition.component_labels,
                is_last_batch=not pending[partition],
            )
            inputs = {
                "points": partition.point_outputs["points"],
                "components": partition.core_outputs["components"],
                "halos": [sender.get_core_halo(partition) for sender in senders],
                "best_cores": partition.stage_state,
            }
            return TaskCall(task=task, inputs=inputs)

        while pending:
            for partition, result in self.run_per_partition(list(pending), make_call):
                partition.stage_state = result.outputs["state"]
                partition.border_counts = result.metadata
                if not pending[partition]:
                    del pending[partition]

    def count_cluster_sizes(self, cluster_count: int) -> np.ndarray:
        sizes = np.zeros(cluster_count + 1, np.int64)  # the last element counts label -1
        for partition in self.partitions:
            np.add.at(sizes, partition.component_labels, partition.summary.core_counts)
            if partition.border_counts is not None:
                sizes[partition.border_counts.keys] += partition.border_counts.values
        return sizes[:-1]

    def write_labels(self, new_labels: np.ndarray | None) -> tuple[Any, Any]:
        """Return the labels and the core mask in input order. `new_labels` maps each label, and -1 last, to another."""
        chunk_offsets = np.array(self.runner.chunk_offsets)
        for partition in self.partitions:  # release everything else, to free memory for the result
            partition.point_outputs = {"row_indices": partition.point_outputs["row_indices"]}
            partition.core_outputs = {"components": partition.core_outputs["components"]}
            del partition.summary

        def make_call(partition: PartitionState) -> TaskCall:
            component_labels, border_relabeling = partition.component_labels, None
            if new_labels is not None:
                component_labels = new_labels[component_labels]
                if (counts := partition.border_counts) is not None:
                    border_relabeling = LookupTable(keys=counts.keys, values=new_labels[counts.keys])
            task = partial(
                tasks.split_labels_by_chunk,
                chunk_offsets=chunk_offsets,
                component_labels=component_labels,
                border_relabeling=border_relabeling,
            )
            inputs = {
                "row_indices": partition.point_outputs.pop("row_indices"),
                "components": partition.core_outputs.pop("components"),
                "border_labels": partition.stage_state,
            }
            return TaskCall(task=task, inputs=inputs)

        fragments_by_chunk = defaultdict(list)
        for _, result in self.run_per_partition(self.partitions, make_call):
            for chunk_index, fragment in result.outputs.items():
                fragments_by_chunk[chunk_index].append(fragment)
        calls = (
            TaskCall(
                task=partial(tasks.assemble_chunk, start_row=start_row, stop_row=stop_row),
                inputs={"fragments": fragments_by_chunk.pop(chunk_index)},
            )
            for chunk_index, (start_row, stop_row) in enumerate(pairwise(self.runner.chunk_offsets))
        )
        chunks = [result.outputs for result in self.runner.run_tasks(calls, len(fragments_by_chunk))]
        labels = self.runner.collect_column([chunk["labels"] for chunk in chunks], np.int64)
        return labels, self.runner.collect_column([chunk["core_mask"] for chunk in chunks], bool)


def build_boundary_label_table(partitions: list[PartitionState]) -> LookupTable:
    """Map the ID of each boundary component of `partitions` to its cluster label."""
    ids, labels = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for partition in partitions:
        summary = partition.summary
        ids.append(summary.boundary_ids)
        labels.append(partition.component_labels[np.searchsorted(summary.component_ids, summary.boundary_ids)])
    keys = np.concatenate(ids)
    order = np.argsort(keys)
    return LookupTable(keys=keys[order], values=np.concatenate(labels)[order])

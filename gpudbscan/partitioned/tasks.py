"""The work on one chunk or one partition. The driver binds a task's first parameters; the rest are earlier outputs.

A partition's *halos* are the points of other partitions that are near its box. They arrive in batches no larger than
a partition. Until the clusters are numbered, the *component ID* of connected cores is their lowest input row index.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.inputs.weights import WeightRounding
from gpudbscan.partitioned.chunk_statistics import ChunkReader
from gpudbscan.partitioned.context import FitContext
from gpudbscan.partitioned.kd_tree import Split
from gpudbscan.partitioned.partition import Partition, concatenate_partitions
from gpudbscan.partitioned.proximity import Box
from gpudbscan.partitioned.row_scans import find_rows_outside_box, sort_rows_by_cell
from gpudbscan.partitioned.runner import TaskResult
from gpudbscan.planning.execution import Plan

NOISE = -1  # in place of a component index: no core is within eps of the point
BORDER_CANDIDATE = -2  # in place of a component index: a core may be
MAX_HALO_RATIO = 2  # of a partition's outgoing halo rows to its own. Above it, each receiver reads the whole partition
BOUNDARY_CORES = "boundary_cores"  # the output key of the cores that are in any outgoing halo


class LookupTable(NamedTuple):
    keys: np.ndarray  # int64, sorted
    values: np.ndarray

    def get_values(self, keys: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.keys, keys)]


class FragmentSummary(NamedTuple):
    """One entry per fragment, which is the rows that one chunk contributes to one partition."""

    row_counts: list[int]
    boxes: np.ndarray
    weight_rounding: WeightRounding  # of the whole chunk


class ComponentSummary(NamedTuple):
    """What the driver needs to know about a partition's cores."""

    component_ids: np.ndarray  # ascending
    core_counts: np.ndarray  # per component
    boundary_ids: np.ndarray  # of the components that have a core in another partition's halo
    halo_core_counts: dict[Any, int]  # by the receiver's index, and for `BOUNDARY_CORES`
    border_candidate_count: int
    plan: Plan | None  # of the partition's own fit, if it needed one


class LabelFragment(NamedTuple):
    """The labels that one partition contributes to one chunk."""

    row_low_bits: np.ndarray  # a chunk has far fewer than 2**32 rows, so the low 32 bits identify a row in it
    labels: np.ndarray
    core_mask: np.ndarray


def route_chunk(context: FitContext, reader: ChunkReader, tree: Split | int, max_rows: int, **chunk: Any) -> TaskResult:
    """Split a chunk into fragments of one cell and at most `max_rows` rows, keyed by (cell, offset)."""
    points, weight_rounding = reader.read_chunk(**chunk)
    sorted_cells = sort_rows_by_cell(context, points, tree)
    order = sorted_cells.order
    sorted_points = Partition(
        X=sorted_cells.X,
        ids=order + points.ids[0],  # a chunk's row indices are consecutive
        weights=None if points.weights is None else points.weights.take(order),
        group=None if points.group is None else points.group.take(order),
        times=None if points.times is None else points.times.take(order),
    )
    cell_ranges = pairwise([0, *sorted_cells.row_counts.cumsum().tolist()])
    fragments, boxes = {}, []
    for cell, (start, stop), box in zip(sorted_cells.cells.tolist(), cell_ranges, sorted_cells.boxes, strict=True):
        for offset in range(start, stop, max_rows):
            fragments[cell, offset] = sorted_points.slice_rows(slice(offset, min(stop, offset + max_rows)))
            boxes.append(box)
    summary = FragmentSummary(
        row_counts=[fragment.row_count for fragment in fragments.values()],
        boxes=np.array(boxes),
        weight_rounding=weight_rounding,
    )
    return TaskResult(outputs=fragments, metadata=summary)


def extract_halos(
    context: FitContext, box: Box, receiver_boxes: dict[int, Box], fragments: list[Partition]
) -> TaskResult:
    """Concatenate a partition's fragments, and extract a halo for each receiver.

    The metadata is each halo's row count, or None if together they exceed `MAX_HALO_RATIO`.
    """
    points = concatenate_partitions(fragments)
    interior = context.space.compute_interior_box(box, list(receiver_boxes.values()))
    if interior is None:
        candidate_rows, candidates = np.arange(points.row_count), points
    else:
        candidate_rows = find_rows_outside_box(context, points, interior)
        candidates = points.take_rows(candidate_rows)
    outputs: dict[Any, Any] = {"points": points, "row_indices": points.ids, "halo_rows": None}
    if not candidates.row_count:  # a metric cannot prepare zero rows
        return TaskResult(outputs=outputs | {"halo_rows": {}}, metadata={})
    coordinates = context.compute_coordinates(candidates)
    halo_rows, total_rows = {}, 0
    for receiver, receiver_box in receiver_boxes.items():
        rows = candidate_rows[context.space.find_points_near_box(coordinates, box, receiver_box)]
        total_rows += len(rows)
        if total_rows > MAX_HALO_RATIO * points.row_count:
            return TaskResult(outputs=outputs)
        if len(rows):
            halo_rows[receiver] = rows.astype(np.int32)
    outputs["halo_rows"] = halo_rows
    outputs |= {receiver: points.take_rows(rows) for receiver, rows in halo_rows.items()}
    return TaskResult(outputs=outputs, metadata={receiver: len(rows) for receiver, rows in halo_rows.items()})


def filter_halos(context: FitContext, box: Box, halos: list[Partition]) -> Partition:
    """Concatenate a non-empty batch of halos, and drop the points that are not near `box`."""
    batch = concatenate_partitions(halos)
    return batch.take_rows(context.find_points_near_boxes(batch, [box]))


def get_weights(points: Partition) -> np.ndarray:
    return np.ones(points.row_count, np.int64) if points.weights is None else points.weights


def sum_halo_weights(
    context: FitContext,
    box: Box,
    sender_boxes: list[Box],
    points: Partition,
    halos: list[Partition],
    weight_sums: np.ndarray | None,
) -> TaskResult:
    """Add a batch of halos to each point's neighbor weight. The metadata counts the points that are undecided."""
    threshold = context.core_threshold
    early_exit_weight = threshold.min_weight if threshold.is_monotone else np.iinfo(np.int64).max
    if weight_sums is None:
        weight_sums = context.sum_neighbor_weights(points, get_weights(points))
    else:
        weight_sums = weight_sums.copy()
    rows = context.find_points_near_boxes(points, sender_boxes)
    rows = rows[weight_sums[rows] < early_exit_weight]
    if len(rows) and (halo := filter_halos(context, box, halos)).row_count:
        weights = np.append(np.zeros(len(rows), np.int64), get_weights(halo))  # own weights are already in the sums
        combined = concatenate_partitions([points.take_rows(rows), halo])
        weight_sums[rows] += context.sum_neighbor_weights(combined, weights)[: len(rows)]
    return TaskResult(outputs={"state": weight_sums}, metadata=np.count_nonzero(weight_sums < early_exit_weight))


def link_within_partition(
    context: FitContext,
    points: Partition,
    halo_rows: dict[int, np.ndarray] | None,
    halos: list[Partition],
    weight_sums: np.ndarray | None,
) -> TaskResult:
    """Find a partition's cores and their components, from `weight_sums` if given, and else from all its `halos`.

    A halo point may be a core without being detected as one here, but never the reverse. So every link found is
    correct, and every missed link crosses into another partition. The partition's own points come first and in input
    order, so their components are numbered first and in the order of their lowest cores.
    """
    plan = None
    if weight_sums is None:
        clusters, plan = context.cluster_points(concatenate_partitions([points, *halos]))
        core_rows = np.flatnonzero(clusters.core_mask[: points.row_count])
        core_components = clusters.labels.take(core_rows)
        is_clustered = clusters.labels[: points.row_count] >= 0
        components = is_clustered * np.int32(BORDER_CANDIDATE - NOISE) + np.int32(NOISE)  # faster than `np.where`
    else:
        core_rows = np.flatnonzero(weight_sums >= context.core_threshold.min_weight)
        core_components = core_rows[:0]
        components = np.full(points.row_count, BORDER_CANDIDATE, np.int32)
        if len(core_rows):
            clusters, plan = context.link_cores(points.take_rows(core_rows))
            core_components = clusters.labels
    core_counts = np.bincount(core_components)
    first_cores = np.searchsorted(np.maximum.accumulate(core_components), np.arange(len(core_counts)))
    component_ids = points.ids[core_rows[first_cores]]

    boundary_mask = np.full(points.row_count, halo_rows is None)
    for rows in (halo_rows or {}).values():
        boundary_mask[rows] = True
    components[boundary_mask] = BORDER_CANDIDATE
    components[core_rows] = core_components
    boundary_rows = np.flatnonzero(boundary_mask & (components >= 0))
    outgoing_rows: dict[Any, np.ndarray] = {key: rows[components[rows] >= 0] for key, rows in (halo_rows or {}).items()}
    outgoing_rows[BOUNDARY_CORES] = boundary_rows
    core_halos = {
        key: points.take_rows_with_ids(rows, component_ids[components[rows]])
        for key, rows in outgoing_rows.items()
        if len(rows)
    }
    summary = ComponentSummary(
        component_ids=component_ids,
        core_counts=core_counts.astype(np.int32),
        boundary_ids=component_ids[np.bincount(components[boundary_rows], minlength=len(component_ids)) > 0],
        halo_core_counts={key: halo.row_count for key, halo in core_halos.items()},
        border_candidate_count=int(np.count_nonzero(components == BORDER_CANDIDATE)),
        plan=plan,
    )
    return TaskResult(outputs=core_halos | {"components": components}, metadata=summary)


def link_across_partitions(
    context: FitContext, box: Box, sender_boxes: list[Box], boundary_cores: Partition, halos: list[Partition]
) -> TaskResult:
    """Find the components that a batch of halo cores connects.

    The metadata is a 2-row array of merge records: one per distinct pair of component IDs, not per pair of cores.
    """
    own_cores = boundary_cores.take_rows(context.find_points_near_boxes(boundary_cores, sender_boxes))
    cores = concatenate_partitions([own_cores, filter_halos(context, box, halos)])
    if not cores.row_count:
        return TaskResult(outputs={}, metadata=np.zeros((2, 0), np.int64))
    clusters, _ = context.link_cores(cores)
    component_ids, id_indices = np.unique(cores.ids, return_inverse=True)
    lowest_indices = np.full(clusters.cluster_count, len(component_ids))
    np.minimum.at(lowest_indices, clusters.labels, id_indices)
    root_indices = lowest_indices[clusters.labels]
    pair_keys = (id_indices * len(component_ids) + root_indices)[id_indices != root_indices]
    pairs = np.stack(np.divmod(np.unique(pair_keys), len(component_ids)))
    return TaskResult(outputs={}, metadata=component_ids[pairs])


def attach_borders(
    context: FitContext,
    box: Box,
    sender_boxes: list[Box],
    halo_labels: LookupTable,
    component_labels: np.ndarray,
    is_last_batch: bool,
    points: Partition,
    components: np.ndarray,
    halos: list[Partition],
    best_cores: Partition | None,
) -> TaskResult:
    """Label the border candidates from the partition's own cores and a batch of halo cores.

    Before the last batch, the output is each candidate's best core so far, which competes with the next batch. After
    it, the output is the candidates' labels, and the metadata is the number of candidates with each label.
    """
    candidate_rows = np.flatnonzero(components == BORDER_CANDIDATE)
    queries = points.take_rows_with_ids(candidate_rows, np.full(len(candidate_rows), NOISE))
    if best_cores is None:
        core_rows = np.flatnonzero(components >= 0)
        core_labels = component_labels.astype(np.int64).take(components.take(core_rows))
        cores = points.take_rows_with_ids(core_rows, core_labels)
        best_cores, query_rows = queries, np.arange(queries.row_count)
    else:
        query_rows = context.find_points_near_boxes(queries, sender_boxes)
        queries = queries.take_rows(query_rows)
        cores = best_cores.take_rows(query_rows[best_cores.ids[query_rows] >= 0])
    if halos:
        halo = filter_halos(context, box, halos)
        cores = concatenate_partitions([cores, halo._replace(ids=halo_labels.get_values(halo.ids))])
    labels = best_cores.ids.copy()
    if is_last_batch:
        labels[query_rows] = context.assign_queries(cores, cores.ids, queries)
        distinct_labels, border_counts = np.unique(labels, return_counts=True)
        return TaskResult(outputs={"state": labels}, metadata=LookupTable(keys=distinct_labels, values=border_counts))
    cores = cores.take_rows(np.argsort(cores.ids))  # so that the lowest index has the lowest label
    chosen_cores = context.assign_queries(cores, np.arange(cores.row_count), queries)
    query_rows, chosen_cores = query_rows[chosen_cores >= 0], chosen_cores[chosen_cores >= 0]
    X = best_cores.X.copy()
    X[query_rows] = cores.X[chosen_cores]
    labels[query_rows] = cores.ids[chosen_cores]
    if best_cores.times is not None and cores.times is not None:
        times = best_cores.times.copy()
        times[query_rows] = cores.times[chosen_cores]
        best_cores = best_cores._replace(times=times)
    return TaskResult(outputs={"state": best_cores._replace(X=X, ids=labels)})


def split_labels_by_chunk(
    chunk_offsets: np.ndarray,
    component_labels: np.ndarray,
    border_relabeling: LookupTable | None,
    row_indices: np.ndarray,
    components: np.ndarray,
    border_labels: np.ndarray | None,
) -> TaskResult:
    """Split a partition's labels into fragments, keyed by the index of the chunk that each belongs to."""
    labels = np.append(component_labels, [-1, -1]).astype(np.int32).take(components)  # NOISE and BORDER_CANDIDATE
    core_mask = labels >= 0
    if border_labels is not None:
        if border_relabeling is not None:
            border_labels = border_relabeling.get_values(border_labels)
        labels[np.flatnonzero(components == BORDER_CANDIDATE)] = border_labels
    offsets = np.searchsorted(row_indices, chunk_offsets)
    low_bits = row_indices.astype(np.uint32)
    fragments = {}
    for chunk in np.flatnonzero(np.diff(offsets)).tolist():
        rows = slice(offsets[chunk], offsets[chunk + 1])
        fragments[chunk] = LabelFragment(row_low_bits=low_bits[rows], labels=labels[rows], core_mask=core_mask[rows])
    return TaskResult(outputs=fragments)


def assemble_chunk(start_row: int, stop_row: int, fragments: list[LabelFragment]) -> TaskResult:
    """Scatter label fragments into one chunk of the result."""
    labels = np.empty(stop_row - start_row, np.int64)
    core_mask = np.empty(stop_row - start_row, bool)
    for fragment in fragments:
        rows = (fragment.row_low_bits - np.uint32(start_row % 2**32)).astype(np.intp)
        labels[rows] = fragment.labels
        core_mask[rows] = fragment.core_mask
    return TaskResult(outputs={"labels": labels, "core_mask": core_mask})

"""Choose between the tree and the dense index for a norm, from the shape, a sample and a trial."""

import math

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.dense.dense_index import DenseIndex
from gpudbscan.index.dense.numpy_generators import (
    reduce_columns,
)
from gpudbscan.index.dense.product_generator import ProductGenerator
from gpudbscan.index.projection import (
    PcaBasis,
    ProjectedPoints,
    find_pca_basis,
    project_points,
    sample_points,
    use_one_blas_thread,
)
from gpudbscan.index.tree.groups import choose_group_spacing, get_covering_reduced_eps
from gpudbscan.index.tree.memory import estimate_tree_bytes
from gpudbscan.index.tree.tree_index import TreeIndex
from gpudbscan.index.workload import Workload
from gpudbscan.metrics.metric import Metric, Points
from gpudbscan.planning import costs
from gpudbscan.planning.costs import LOW_DIMENSION_MAX_COLUMNS
from gpudbscan.planning.preparation import (
    reaches_zero_rows,
)
from gpudbscan.planning.validated_input import ValidatedInput

EARLY_TRIAL_MAX_COLUMNS = 32  # up to this many, building a tree costs about as much as finding the principal axes
NEGLIGIBLE_TRIAL_FRACTION = 0.02  # of the dense index's time: so cheap a trial is run whatever the sample suggests
LINKING_NEIGHBOR_COUNT = 5  # at any `min_samples`, linking searches at least as far as counting this many neighbors
MAX_PROJECTED_AXES = 8  # wide data that lies on at most this many principal axes goes into a tree on those
MAX_RESIDUAL_FRACTION = 0.1  # of eps: how far from those axes a sampled point may lie
RANKING_AXES = 160  # a ranking filters every ordered pair out to its k-distance, which repays more principal axes
PROBE_COUNT, MIN_PROBED_ROWS, MAX_PROBED_ELEMENTS = 32, 2048, 1 << 22  # of `estimate_reduced_k_distances`

IndexChoice = tuple[NeighborIndex, str]  # the index, and the reason for it


def estimate_typical_reduced_eps(metric: Metric, points: Points) -> float:
    """Return the median reduced distance between nearest points of a small sample: a scale, where there is no eps."""
    columns = sample_points(points, costs.SAMPLE_ROWS).T
    with np.errstate(over="ignore"):
        reduced = reduce_columns(metric, columns[:, :, None], columns[:, None])
    nearest = np.sort(np.where(reduced > 0, reduced, np.inf).min(axis=1))
    median = float(nearest[len(nearest) // 2])
    return median if math.isfinite(median) else 1.0


def estimate_reduced_k_distances(device: Device, points: Points, k: int) -> tuple[float, float]:
    """Return about the median and the upper quartile of the squared Euclidean k-distances; zeros if they are unknown.

    They are those of a few probes among a large sample.
    """
    row_count, column_count = points.X.shape
    max_elements = min(MAX_PROBED_ELEMENTS, (device.max_memory or 32 * MAX_PROBED_ELEMENTS) // 32)
    sample_size = min(max(MIN_PROBED_ROWS, row_count // 8), max_elements // (column_count + PROBE_COUNT))
    sample = sample_points(points, max(2, sample_size))
    with np.errstate(all="ignore"), use_one_blas_thread():
        sample -= sample[len(sample) // 2].copy()
        squared_norms, probes = np.einsum("ij,ij->i", sample, sample), slice(None, None, -(-len(sample) // PROBE_COUNT))
        squares = squared_norms[probes, None] + squared_norms - 2 * (sample[probes] @ sample.T)
    rank = min(len(sample) - 1, -(-k * len(sample) // row_count))
    k_squares = np.sort(np.partition(squares, rank, axis=1)[:, rank])
    median, upper = float(k_squares[len(squares) // 2]), float(k_squares[len(squares) * 3 // 4])
    if not 1e-12 * np.sort(squared_norms)[len(sample) // 2] < median < math.inf:  # else it is only rounding
        return 0.0, 0.0
    return median, upper if upper < math.inf else median


class NormIndexPlanner:
    """Chooses between the tree and the dense index, for a metric that both support."""

    def __init__(self, device: Device, data: ValidatedInput, workload: Workload, points: Points) -> None:
        self.device, self.data, self.workload, self.points = device, data, workload, points
        self.metric = metric = data.metric
        self.row_count, self.column_count = points.X.shape
        reduced_eps = workload.reduced_eps
        is_wide_euclidean = self.column_count > LOW_DIMENSION_MAX_COLUMNS and metric.p == 2 and metric.period is None
        # The choice of an index and of a filter for a ranking depends on how far its searches really reach.
        self.ranks_wide_rows = reduced_eps is None and workload.k > 0 and is_wide_euclidean
        scale = upper_scale = 0.0
        if self.ranks_wide_rows:
            scale, upper_scale = estimate_reduced_k_distances(device, points, workload.k)
        self.reduced_eps = (
            (scale or estimate_typical_reduced_eps(metric, points)) if reduced_eps is None else reduced_eps
        )
        self.radius = metric.compute_radius(self.reduced_eps)
        self.filter_reduced_eps = upper_scale or self.reduced_eps  # the farthest searches have most false positives
        self.has_shrinking_radius = reduced_eps is None or workload.query_count > 0  # from the first query on

    def choose_index(self) -> IndexChoice:
        if reaches_zero_rows(self.data.traits, self.workload) and (
            self.points.zero_row_mask is not None or self.workload.query_count
        ):
            return self.build_dense(self.find_basis()), "rows of zeros are within eps of the others"
        if self.data.settings.algorithm == "brute":
            return self.build_dense(self.find_basis()), "algorithm='brute'"
        if self.column_count <= LOW_DIMENSION_MAX_COLUMNS:
            return self.build_tree(), f"{self.column_count} columns are few"
        if self.metric.p != 2 or self.metric.period is not None:
            return self.build_tree(), "products cannot filter this metric"
        return self.choose_by_data()

    def choose_by_data(self) -> IndexChoice:
        device, algorithm = self.device, self.data.settings.algorithm
        row_count, column_count = self.row_count, self.column_count
        tree_size = self.estimate_tree_bytes(column_count)
        tree_fits_limit = tree_size <= (device.max_memory or math.inf)
        if algorithm != "auto" and not tree_fits_limit:
            device.check_memory_budget(tree_size, "the tree index")

        ranking_seconds = costs.estimate_dense_ranking_overhead(row_count, self.workload.k) * self.ranks_wide_rows

        # A tree that beats the dense index's overhead alone is taken without finding the principal axes.
        trial_tree = None
        if algorithm == "auto" and column_count <= EARLY_TRIAL_MAX_COLUMNS and device.fits_memory_budget(tree_size):
            trial_tree = self.build_tree()
            dense_overhead = ranking_seconds + costs.estimate_dense_overhead(row_count, column_count)
            if self.estimate_tree_seconds(trial_tree, dense_overhead) < dense_overhead:
                return trial_tree, "a trial of the tree found little to search"

        # A projected tree stores all the columns once a query needs float64. `assign` always does. Other queries
        # seldom do, so only an explicit `max_memory` has to allow for that.
        basis = self.find_basis()
        may_project = device.fits_memory_budget(tree_size) if self.workload.assigns_own_points else tree_fits_limit
        if may_project and not self.has_shrinking_radius and (projected := self.project_points(basis)):
            trial_tree = None  # free it first
            return self.build_tree(
                projected
            ), f"the {column_count} columns lie on {projected.coordinates.shape[1]} axes"
        if algorithm != "auto":
            return self.build_tree(), f"algorithm={algorithm!r}"

        pairs_per_row = 2 * self.workload.query_count or costs.compute_mean_group_size(row_count, self.data.group)
        dense_seconds = ranking_seconds + costs.estimate_dense_seconds(
            basis, self.radius, row_count, pairs_per_row, self.workload.early_exit_count, device
        )
        tree_overhead = costs.estimate_tree_overhead(row_count, column_count)
        tree_may_win = tree_overhead < 0.75 * dense_seconds
        if tree_may_win and trial_tree is None and tree_overhead > NEGLIGIBLE_TRIAL_FRACTION * dense_seconds:
            tree_may_win = not costs.is_high_dimensional(basis, self.radius)
        if tree_may_win and device.fits_memory_budget(tree_size):
            trial_tree = trial_tree or self.build_tree()
            slowdown = dense_seconds / self.estimate_tree_seconds(trial_tree, dense_seconds)
            if slowdown > 1:
                return trial_tree, f"by a trial, the dense engine would take {slowdown:.1f} times as long"
        trial_tree = None
        try:
            return self.build_dense(basis), f"a tree prunes too little in these {column_count} columns"
        except MemoryLimitError as error:
            if error.required_bytes <= tree_size:
                raise
        return self.build_tree(), "the dense engine needs more memory"

    def estimate_tree_bytes(self, column_count: int) -> float:
        axis_count = column_count + (self.points.group is not None) + (self.points.times is not None)
        return estimate_tree_bytes(self.device, self.row_count, axis_count, self.workload)

    def estimate_tree_seconds(self, tree: TreeIndex, dense_seconds: float) -> float:
        """Search from a sample of tiles, and stop once the tree is sure to take twice `dense_seconds`."""
        test_seconds = costs.estimate_lane_test_seconds(self.column_count)
        neighbor_count = max(self.workload.early_exit_count, LINKING_NEIGHBOR_COUNT)
        if self.ranks_wide_rows:  # a ranking must rule out every point within its radius, so it has no early exit
            neighbor_count = self.row_count + 1
        test_count = tree.estimate_lane_tests(self.reduced_eps, neighbor_count, 2 * dense_seconds / test_seconds)
        return costs.estimate_tree_overhead(self.row_count, self.column_count) + test_count * test_seconds

    def project_points(self, basis: PcaBasis) -> ProjectedPoints | None:
        """Return the points on a few principal axes, if the sample and then every row lie close enough to those."""
        max_axis_count = min(MAX_PROJECTED_AXES, self.column_count // 2)
        squared_norms = np.einsum("ij,ij->i", basis.sample, basis.sample, dtype=np.float64)
        explained_squares = np.cumsum(basis.projected_sample[:, :max_axis_count].astype(np.float64) ** 2, axis=1)
        residual_squares = (squared_norms[:, None] - explained_squares).max(axis=0)
        max_residual = MAX_RESIDUAL_FRACTION * self.radius
        is_sufficient = residual_squares <= min(max_residual / basis.radius, 0.1) ** 2 + 1e-6  # float32's noise
        if not is_sufficient.any():
            return None
        projected = project_points(self.device, basis, self.points, max(2, int(is_sufficient.argmax()) + 1))
        return projected if projected.max_residual_distance <= 4 * max_residual else None

    def build_tree(self, projected: ProjectedPoints | None = None) -> TreeIndex:
        device, metric, points = self.device, self.metric, self.points
        stored_column_count = projected.coordinates.shape[1] if projected else self.column_count
        device.check_memory_budget(self.estimate_tree_bytes(stored_column_count), "the tree index")
        group_spacing = choose_group_spacing(metric, points, self.workload.reduced_eps)
        radius = self.radius
        if self.workload.reduced_eps is None:  # from the sample's nearest points to the k-th nearest among all
            neighbor_fraction = costs.SAMPLE_ROWS * max(self.workload.k, 1) / self.row_count
            dimension_count = max(1, stored_column_count - (points.scale is not None))  # scaled rows lie on a sphere
            radius *= min(1.0, neighbor_fraction) ** (1 / dimension_count)
        tree = TreeIndex(device, metric, points, radius, group_spacing, self.workload.query_count > 0, projected)
        if self.workload.reduced_eps is None:
            tree.saturating_reduced_eps = get_covering_reduced_eps(metric, group_spacing)
        return tree

    def find_basis(self) -> PcaBasis:
        return find_pca_basis(self.device, self.points, self.radius, RANKING_AXES if self.ranks_wide_rows else 0)

    def build_dense(self, basis: PcaBasis) -> NeighborIndex:
        device, metric, points = self.device, self.metric, self.points
        # A search whose radius shrinks measures its edges anyway.
        only_shrinks = self.has_shrinking_radius and not self.workload.selects_points
        early_exit_count = 0 if only_shrinks else self.workload.early_exit_count
        generator = ProductGenerator(device, metric, points, basis, self.filter_reduced_eps, early_exit_count)
        return DenseIndex(device, metric, points, generator)

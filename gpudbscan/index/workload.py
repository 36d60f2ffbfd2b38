"""The queries that an index is built for. They determine its kind, its precision and its memory estimate."""

from typing import NamedTuple

from gpudbscan.inputs.validation import MAX_ROWS


class Workload(NamedTuple):
    name: str  # if `precompile.warm_up` has this operation, the background compiler runs it
    reduced_eps: float | None  # the largest in any query; None for no bound, which `find_kth_nearest` needs
    query_count: int = 0  # the external points of the first `assign`
    relative_cost: float = 1.0  # compared with one fit
    early_exit_count: int = MAX_ROWS + 1  # the neighbor count at which a point's search may stop
    k: int = 0  # the largest in `find_kth_nearest` or `find_nearest`
    keeps_lists: bool = False  # `find_nearest`, and without `query_count` also `find_spanning_forest`
    selects_points: bool = False  # `select_by_weight`, and the queries that follow it
    is_weighted: bool = False
    assigns_own_points: bool = False  # `assign` with `queries=None`
    reaches_zero_rows: bool = False  # rows of zeros may be neighbors, although `reduced_eps` is None

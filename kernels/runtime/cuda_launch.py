"""The calling convention and the launch dimensions of GPU kernels. Importing this loads no compiler.

A kernel takes one struct of 8-byte words by value: its first item, the end of its items, and then its arguments as
`records` describes them. A stage runs each item on one warp. The CUDA C kernels of `filter.cu`, whose signatures are
declared here, run each item on one thread block.
"""

from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.records import Int16s, Int32s, Int64s, Masks, Stage

MIN_ARCHITECTURE = 75  # compute capability 7.5
MIN_TENSOR_CORE_ARCHITECTURE = 80  # the first with `mma.m16n8k16`
WARPS_PER_BLOCK = 2  # items differ widely in cost, and a block holds its registers until its last warp exits
SQUARE = 4  # tiles along each side of a square of `mark_candidates`
SQUARES_PER_PAIR = 4  # of blocks


def convert_to_float16(tile: int, depth: int, panel: Int16s, squared_norms: Int32s) -> None:
    """Round a tile of a panel to float16 in place, lay it out for `mark_candidates`, and recompute its norms."""


def mark_candidates(
    item: int,
    item_count: int,
    turn_count: int,
    pair_count: Int64s,
    pairs: Int32s,
    occupancy: Masks,
    candidates: Masks,
    accepted: Masks,
    depth: int,
    queries: Int16s,
    targets: Int16s,
    query_squared_norms: Int32s,
    target_squared_norms: Int32s,
    reach: Int64s,
    accepts: int,
    accept_reach: Int64s,
    slack: float,
) -> None:
    """The product filter, on one run of a batch's squares. The arguments are fields of `Batch` and `Panels`."""


def get_summation_slack(depth: int) -> float:
    """Bound the error of the filter's sums, relative to their terms' magnitudes. `filter.cu` has the proof."""
    slack = (depth + 16) * 2.0**-22
    return slack if slack < 0.75 else 2.0**20  # so large that every pair is marked


CUDA_C_THREADS_PER_BLOCK: dict[Stage, int] = {convert_to_float16: LANES, mark_candidates: SQUARE * LANES}


def get_launch_dimensions(stage: Stage, item_count: int) -> tuple[int, int]:
    """Return a launch's number of blocks, and of threads per block."""
    if stage in CUDA_C_THREADS_PER_BLOCK:
        return item_count, CUDA_C_THREADS_PER_BLOCK[stage]
    return -(-item_count // WARPS_PER_BLOCK), WARPS_PER_BLOCK * LANES

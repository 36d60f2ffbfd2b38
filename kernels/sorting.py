"""Sort many short segments in one launch, where a GPU library's segmented sort would take several and synchronize."""

from numpy import int32

from gpudbscan.kernels.runtime.lanes import (
    LANES,
    count_ones,
    distribute_range,
    load_invariant,
    reduce_sum,
    set_bit_where,
    splat,
    to_index,
)
from gpudbscan.kernels.runtime.records import Float64s


def rank_value(index: int, length: int, values: Float64s, sorted_values: Float64s) -> None:
    """Stage: write one value at its rank in its segment, whose `length` is a power of two from 32 to 1024.

    Equal values all write the whole range of ranks that they share.
    """
    value, start = values[index], index & -length
    less_bits = not_greater_bits = splat(int32(0))
    for block in range(to_index(length >> 5)):
        others = load_invariant(values, start + block * LANES)
        less_bits = set_bit_where(others < value, less_bits, block)
        not_greater_bits = set_bit_where(others <= value, not_greater_bits, block)
    for rank in distribute_range(reduce_sum(count_ones(less_bits)), reduce_sum(count_ones(not_greater_bits))):
        sorted_values[start + rank] = value

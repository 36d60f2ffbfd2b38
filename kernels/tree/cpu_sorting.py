"""The CPU's sort of Morton keys: a radix sort from the highest bit down, which stops at buckets that fit a tile.

The order within such a bucket makes no difference to the tree, and leaving it unsorted halves the work of a full sort.
"""

from gpudbscan.kernels.runtime.cpu_lanes import allocate_counters
from gpudbscan.kernels.runtime.lanes import LANES, find_highest_bit
from gpudbscan.kernels.runtime.records import Int32s, Int64s, Record

MAX_DIGIT_BITS = 11  # so that a pass's counters, and the cache lines that it writes to, stay in a core's own caches
TOP_DIGIT_BITS = 10
TOP_SHIFT, TOP_BUCKET_COUNT = 63 - TOP_DIGIT_BITS, 1 << TOP_DIGIT_BITS
MEAN_BUCKET_BITS = 1  # a pass aims at buckets of 2 to 4 keys, since real data fills few of them


class RadixSort(Record):
    key_count: int
    row_bits: int  # the low bits, which are not sorted by
    chunk_size: int
    keys: Int64s  # the input, and afterwards scratch
    sorted_keys: Int64s
    cursors: Int32s  # chunks x TOP_BUCKET_COUNT: first the counts of the top digits, then their offsets
    stacks: Int64s  # key_count / 32 + 1: each bucket's pending ranges, as `start << 32 | stop`


def count_top_digits(chunk: int, sort: RadixSort) -> None:
    """Stage: add a chunk's keys to its zeroed counts."""
    for index in range(chunk * sort.chunk_size, min(sort.key_count, (chunk + 1) * sort.chunk_size)):
        sort.cursors[chunk * TOP_BUCKET_COUNT + (sort.keys[index] >> TOP_SHIFT)] += 1


def scatter_top_digits(chunk: int, sort: RadixSort) -> None:
    """Stage: move a chunk's keys to their buckets."""
    for index in range(chunk * sort.chunk_size, min(sort.key_count, (chunk + 1) * sort.chunk_size)):
        key = sort.keys[index]
        cursor = chunk * TOP_BUCKET_COUNT + (key >> TOP_SHIFT)
        position = sort.cursors[cursor]
        sort.sorted_keys[position], sort.cursors[cursor] = key, position + 1


def sort_range(sort: RadixSort, start: int, stop: int) -> None:
    """Sort a range of `sorted_keys`. Pending ranges are disjoint and over 32 long, so they fit its `stacks`."""
    keys, scratch, cursors = sort.sorted_keys, sort.keys, allocate_counters()
    stack_base = stack_top = start >> 5
    while stop - start > LANES:
        differing_bits = 0
        for index in range(start, stop):
            differing_bits |= keys[index] ^ keys[start]
            scratch[index] = keys[index]
        if differing_bits >> sort.row_bits:
            bit_count = find_highest_bit(differing_bits) + 1
            digit_bits = min(find_highest_bit(stop - start) - MEAN_BUCKET_BITS, MAX_DIGIT_BITS, bit_count)
            shift, digit_mask = bit_count - digit_bits, (1 << digit_bits) - 1
            for digit in range(digit_mask + 1):
                cursors[digit] = 0
            for index in range(start, stop):
                cursors[scratch[index] >> shift & digit_mask] += 1
            position = start
            for digit in range(digit_mask + 1):
                count, cursors[digit] = cursors[digit], position
                if count > LANES:
                    sort.stacks[stack_top] = position << 32 | position + count
                    stack_top += 1
                position += count
            for index in range(start, stop):
                key = scratch[index]
                position = cursors[key >> shift & digit_mask]
                keys[position], cursors[key >> shift & digit_mask] = key, position + 1
        if stack_top == stack_base:
            return
        stack_top -= 1
        start, stop = sort.stacks[stack_top] >> 32, sort.stacks[stack_top] & (1 << 32) - 1


def sort_bucket(bucket: int, sort: RadixSort, last_chunk: int) -> None:
    """Stage: sort one top-level bucket. After the scatter, the last chunk's cursors are the buckets' ends."""
    end = last_chunk * TOP_BUCKET_COUNT + bucket
    sort_range(sort, sort.cursors[end - 1] if bucket else 0, sort.cursors[end])

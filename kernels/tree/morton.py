"""Sort keys that keep near points together: a Morton code in the high bits, and the row number in the low bits.

Each axis is first *compressed*: a gap in a sample that is far wider than the median gap shrinks to a fixed width, so
that outliers and distant clusters do not use up the key's bits. Keys affect speed only, never a result.
"""

from numpy import inf, int32

from gpudbscan.kernels.rows import Rows, read_ordering_coordinate
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    ballot,
    count_ones,
    distribute_range,
    find_first_lane,
    int64,
    load_invariant,
    maximum,
    minimum,
    reduce_sum,
    set_bit_where,
    splat,
    sync_lanes,
    to_index,
)
from gpudbscan.kernels.runtime.records import Float64s, Int64s, Record

GATHER_CHUNK_SIZE = 512
DIGIT_BITS, DIGIT_COUNT = 7, 3  # a cell number is interleaved by table lookups, 7 bits at a time
CELL_BITS, TABLE_SIZE = DIGIT_BITS * DIGIT_COUNT, DIGIT_COUNT << DIGIT_BITS
WIDE_GAP_FACTOR = 256.0  # times the median gap; the tails of a Gaussian sample stay below it
MAX_GAP = 1e300  # keeps the sums below finite
TRIMMED_FRACTION_SHIFT = 8  # `TRIMMED_EXTENT` ignores one sample in 2**8 at each end of each axis

# An axis's segment of `MortonEncoding.maps` holds these values, then its knots, their positions and their slopes.
COMPRESSED_WIDTH, KNOT_COUNT, CELLS_PER_UNIT, HEADER_SIZE = range(4)
# `MortonEncoding.extents` holds the largest distance of a sampled coordinate from its median, in these two forms.
EXTENT, TRIMMED_EXTENT = range(2)


class MortonEncoding(Record):
    rows: Rows
    axis_count: int  # `rows.dim`, and one more if there are times
    sample_count: int  # a power of two from 32 to 1024
    samples: Float64s  # axes x sample_count, sorted along each axis, and 1 element of padding
    maps: Float64s  # axes x (HEADER_SIZE + 6 * sample_count): piecewise-linear maps to compressed positions
    tables: Int64s  # axes x TABLE_SIZE
    medians: Float64s  # of each axis's samples
    extents: Float64s
    row_bits: int
    margin: float  # a few times eps: no gap is compressed to less


def get_map_offset(encoding: MortonEncoding, axis: int) -> int:
    return axis * (HEADER_SIZE + 6 * encoding.sample_count)


def sample_coordinates(item: int, rows: Rows, sample_count: int, samples: Float64s) -> None:
    """Stage: gather one axis of 32 evenly scattered rows."""
    axis = item * LANES // sample_count
    for index in distribute_range(item * LANES, (item + 1) * LANES):
        row = (index & sample_count - 1) * 2654435761 % rows.row_count  # a prime above any row count
        samples[index] = read_ordering_coordinate(rows, row, axis)


def gather_axis(chunk: int, rows: Rows, axis: int, count: int, row_ids: Int64s, values: Float64s) -> None:
    """Stage: read one coordinate of each row in a chunk of `row_ids`."""
    for index in distribute_range(chunk * GATHER_CHUNK_SIZE, min(count, (chunk + 1) * GATHER_CHUNK_SIZE)):
        values[index] = read_ordering_coordinate(rows, row_ids[index], axis)


def find_median_gap(encoding: MortonEncoding, start: int) -> float:
    """Return the median gap of one axis's samples, rounded up to a power of two times the smallest that matters."""
    gap, step = encoding.margin / (2 * WIDE_GAP_FACTOR), 2.0**32
    for _ in range(6):  # bisect the exponent
        narrow_bits = splat(int32(0))
        for block in range(to_index(encoding.sample_count >> 5)):
            index = start + block * LANES
            gaps = load_invariant(encoding.samples, index + 1) - load_invariant(encoding.samples, index)
            narrow_bits = set_bit_where(gaps <= gap * step, narrow_bits, block)
        narrow_count = reduce_sum(count_ones(narrow_bits))
        if 2 * narrow_count <= encoding.sample_count:
            gap *= step
        step **= 0.5
    return 2 * gap


def write_knot(encoding: MortonEncoding, index: int, knot: float, position: float, slope: float) -> None:
    encoding.maps[index] = knot
    encoding.maps[index + 2 * encoding.sample_count] = position
    encoding.maps[index + 4 * encoding.sample_count] = slope


def compress_axis_gaps(axis: int, encoding: MortonEncoding) -> None:
    """Stage: write the map of one axis. Its slope is 1 except in wide gaps, each of which has a knot at both ends."""
    samples, start, header = encoding.samples, axis * encoding.sample_count, get_map_offset(encoding, axis)
    last, first_knot = start + encoding.sample_count - 1, header + HEADER_SIZE
    max_gap = min(max(WIDE_GAP_FACTOR * find_median_gap(encoding, start), encoding.margin), MAX_GAP)
    write_knot(encoding, first_knot, samples[start] - encoding.margin, 0.0, 1.0)
    knot_count, knot, position = 1, samples[start], encoding.margin
    for block in range(start, last, LANES):
        wide_mask = ballot(load_invariant(samples, block + 1) - load_invariant(samples, block) > max_gap)
        while wide_mask:
            index = block + find_first_lane(wide_mask)
            wide_mask &= wide_mask - 1
            if index < last:
                position += samples[index] - knot
                knot = samples[index + 1]
                write_knot(
                    encoding, first_knot + knot_count, samples[index], position, max_gap / (knot - samples[index])
                )
                position += max_gap
                write_knot(encoding, first_knot + knot_count + 1, knot, position, 1.0)
                knot_count += 2
    position += samples[last] - knot
    while knot_count & (knot_count - 1):  # pad to a power of two, for a branchless binary search
        write_knot(encoding, first_knot + knot_count, inf, position, 0.0)
        knot_count += 1
    encoding.maps[header + COMPRESSED_WIDTH] = position + encoding.margin
    encoding.maps[header + KNOT_COUNT] = knot_count
    encoding.medians[axis] = samples[start + encoding.sample_count // 2]


def measure_extent(encoding: MortonEncoding, trimmed_count: int) -> float:
    extent = 0.0
    for axis in range(encoding.rows.dim):
        lowest = encoding.samples[axis * encoding.sample_count + trimmed_count]
        highest = encoding.samples[(axis + 1) * encoding.sample_count - 1 - trimmed_count]
        extent = max(extent, encoding.medians[axis] - lowest, highest - encoding.medians[axis])
    return extent


def allocate_morton_bits(axis: int, encoding: MortonEncoding) -> None:
    """Stage: write an axis's tables. Cells are cubes, so an axis gets key bits only once they are narrower than it."""
    cell_width = 0.0
    for other_axis in range(encoding.axis_count):
        cell_width = max(cell_width, encoding.maps[get_map_offset(encoding, other_axis) + COMPRESSED_WIDTH])
    cells_per_unit, key_bit, has_bits = (1 << CELL_BITS) / cell_width, 63, False
    for entry in distribute_range(0, TABLE_SIZE):
        encoding.tables[axis * TABLE_SIZE + entry] = 0
    for halving_count in range(CELL_BITS):
        cell_bit = CELL_BITS - 1 - halving_count
        cell_width /= 2
        for other_axis in range(encoding.axis_count):
            if key_bit <= encoding.row_bits:
                break
            if encoding.maps[get_map_offset(encoding, other_axis) + COMPRESSED_WIDTH] > cell_width:
                key_bit -= 1
                if other_axis == axis:
                    has_bits = True
                    table = axis * TABLE_SIZE + (cell_bit // DIGIT_BITS << DIGIT_BITS)
                    for digit in distribute_range(0, 1 << DIGIT_BITS):
                        encoding.tables[table + digit] |= (digit >> cell_bit % DIGIT_BITS & 1) << key_bit
                    sync_lanes()
    encoding.maps[get_map_offset(encoding, axis) + CELLS_PER_UNIT] = cells_per_unit if has_bits else 0.0
    if axis == 0:
        encoding.extents[EXTENT] = measure_extent(encoding, 0)
        encoding.extents[TRIMMED_EXTENT] = measure_extent(encoding, encoding.sample_count >> TRIMMED_FRACTION_SHIFT)


def add_axis_to_keys(encoding: MortonEncoding, axis: int, start: int, stop: int, keys: Int64s) -> None:
    maps, header, stride = encoding.maps, get_map_offset(encoding, axis), 2 * encoding.sample_count
    knot_count, cells_per_unit = int64(maps[header + KNOT_COUNT]), maps[header + CELLS_PER_UNIT]
    last_cell = min(maps[header + COMPRESSED_WIDTH] * cells_per_unit, (1 << CELL_BITS) - 1.0)
    first_knot = header + HEADER_SIZE
    origin, offset, slope = maps[first_knot], maps[first_knot + stride], maps[first_knot + 2 * stride]
    for row in distribute_range(start, stop):
        x = read_ordering_coordinate(encoding.rows, row, axis)
        position = offset + (x - origin) * slope
        if knot_count > 1:
            knot, step = first_knot, knot_count >> 1
            while step:
                knot += step * (maps[knot + step] <= x)
                step >>= 1
            position = maps[knot + stride] + (x - maps[knot]) * maps[knot + 2 * stride]
        cell = int64(minimum(maximum(position * cells_per_unit, 0.0), last_cell))  # an overflow's NaN becomes 0
        key = keys[row]
        for digit_index in range(DIGIT_COUNT):
            digit = cell >> digit_index * DIGIT_BITS & (1 << DIGIT_BITS) - 1
            key |= encoding.tables[axis * TABLE_SIZE + (digit_index << DIGIT_BITS) + digit]
        keys[row] = key


def make_keys(chunk: int, encoding: MortonEncoding, chunk_size: int, keys: Int64s) -> None:
    """Stage: write the keys of a chunk of rows."""
    start, stop = chunk * chunk_size, min(encoding.rows.row_count, (chunk + 1) * chunk_size)
    for row in distribute_range(start, stop):
        keys[row] = row
    for axis in range(encoding.axis_count):
        if encoding.maps[get_map_offset(encoding, axis) + CELLS_PER_UNIT] > 0:
            add_axis_to_keys(encoding, axis, start, stop, keys)

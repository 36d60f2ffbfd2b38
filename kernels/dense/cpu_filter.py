"""The product filter on the CPU: products of int16 panels, with the threshold fused in.

Integer products are exact, and take half the time of float32's on any x86 processor.
"""

from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numpy import int32

from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import BLOCK_TILES, Batch, locate_strip
from gpudbscan.kernels.runtime.cpu_vectors import (
    I1,
    I32,
    I64,
    Vector,
    cast_to_lanes,
    emit_shuffle,
    get_vector_pointer,
    primitive,
)
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    find_first_lane,
    load,
    replace_lane,
    splat,
    store,
    store_scalar,
    view,
)


def has_avx512() -> bool:
    settings = vars(config)  # Numba sets these as it starts
    if settings["CPU_NAME"] is not None:
        return "+avx512bw" in (settings["CPU_FEATURES"] or "")
    return bool(llvm.get_host_cpu_features().get("avx512bw"))


QUERY_GROUP = 8 if has_avx512() else 2  # queries whose 32 sums each fill half the registers
GROUP_SUMS = types.UniTuple(Vector(types.int32), QUERY_GROUP)
ALL_LANES = (1 << LANES) - 1
LAST_LANE_MASK = 1 << LANES - 1  # the last lane fills a group once a mask has no more


def multiply_pairs(builder: Any, x: Any, y: Any) -> Any:
    """Emit the sum of each lane's two int16 products: the pattern that LLVM turns into one instruction."""
    narrow_type, wide_type = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(I32, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(value, narrow_type), wide_type) for value in (x, y)))
    return builder.add(*(emit_shuffle(builder, products, range(parity, 2 * LANES, 2)) for parity in (0, 1)))


@primitive(lambda queries, query_start, lanes, targets, target_start, steps: GROUP_SUMS)
def compute_dot_products(
    context: Any,
    builder: Any,
    signature: Any,
    queries: Any,
    query_start: Any,
    lanes: Any,
    targets: Any,
    target_start: Any,
    steps: Any,
) -> Any:
    """Multiply the first QUERY_GROUP `lanes` of the tile at the word `query_start` with that at `target_start`."""
    vector, query_words = signature.return_type.dtype, []
    for _ in range(QUERY_GROUP):
        lane = builder.cttz(builder.or_(lanes, I64(LAST_LANE_MASK)), I1(1))
        query_words.append(builder.gep(queries, [builder.add(query_start, lane)]))
        lanes = builder.and_(lanes, builder.sub(lanes, I64(1)))
    sums = [cgutils.alloca_once_value(builder, context.get_value_type(vector)(None)) for _ in range(QUERY_GROUP)]
    with cgutils.for_range(builder, steps) as loop:
        step = builder.mul(loop.index, I64(LANES))
        tile = builder.load(get_vector_pointer(builder, targets, builder.add(target_start, step)), align=1)
        for words, row_sum in zip(query_words, sums, strict=True):
            word = builder.load(builder.gep(words, [step]))
            term = multiply_pairs(builder, tile, cast_to_lanes(context, builder, word, types.int32, vector))
            builder.store(builder.add(builder.load(row_sum), term), row_sum)
    return context.make_tuple(builder, signature.return_type, [builder.load(row_sum) for row_sum in sums])


def get_threshold(squared_norm: int, reach: int) -> int32:
    """|a|² + |b|² - 2ab <= reach is tested as ab - |b|²/2 >= (|a|² - reach)/2, rounded in favor of passing."""
    return int32(max((squared_norm - reach) >> 1, -(2**31)))


def load_thresholds(panels: Panels, first_query: int) -> Lanes:
    thresholds = splat(int32(0))
    for lane in range(LANES):
        threshold = get_threshold(panels.query_squared_norms[first_query + lane], panels.reach[first_query + lane])
        thresholds = replace_lane(thresholds, lane, threshold)
    return thresholds


def pop_lane(lanes: Mask) -> tuple[int, Mask]:
    """Return the next lane of a group, as `compute_dot_products` picks it, and the remaining lanes."""
    return find_first_lane(lanes | LAST_LANE_MASK), lanes & lanes - 1


def mark_candidates(strip: int, batch: Batch, panels: Panels) -> None:
    """Stage: filter one strip. It marks no pair whose squared distance is more than 2 beyond the reach.

    Only the queries that have a reach are multiplied, so a scan from few points costs little.
    """
    query_tile, first_target_tile, first_tile_pair = locate_strip(batch, strip)
    queries, targets, steps = view(panels.queries, int32), view(panels.targets, int32), panels.depth >> 1
    first_query = query_tile * LANES
    active_lanes = ALL_LANES if panels.is_symmetric else ballot(load(panels.reach, first_query) >= 0)
    for offset in range(BLOCK_TILES):
        first_target, first_word = (first_target_tile + offset) * LANES, (first_tile_pair + offset) * LANES
        half_norms, remaining = load(panels.target_squared_norms, first_target) >> 1, active_lanes
        store(view(batch.candidates, int32), first_word, splat(int32(0)))
        target_thresholds = load_thresholds(panels, first_target) if panels.is_symmetric else half_norms
        while remaining:
            group, any_marks = remaining, 0
            products = compute_dot_products(queries, first_query * steps, group, targets, first_target * steps, steps)
            for row in range(QUERY_GROUP):
                lane, remaining = pop_lane(remaining)
                squared_norm = panels.query_squared_norms[first_query + lane]
                threshold = get_threshold(squared_norm, panels.reach[first_query + lane])
                marks = ballot(products[row] - half_norms >= threshold)
                if panels.is_symmetric:
                    marks |= ballot(products[row] - (squared_norm >> 1) >= target_thresholds)
                store_scalar(batch.candidates, first_word + lane, marks)
                any_marks |= marks
            if panels.accepts and any_marks:
                for row in range(QUERY_GROUP):
                    lane, group = pop_lane(group)
                    squared_norm = panels.query_squared_norms[first_query + lane]
                    threshold = get_threshold(squared_norm, panels.accept_reach[first_query + lane])
                    store_scalar(batch.accepted, first_word + lane, ballot(products[row] - half_norms >= threshold))
    for tile_pair in range(first_tile_pair, first_tile_pair + BLOCK_TILES):
        store_scalar(batch.occupancy, tile_pair, ballot(load(batch.candidates, tile_pair * LANES) != 0))

// The product filter on a GPU: products of float16 panels in shared memory, with the threshold fused in, so that only
// the nonzero parts of a bitmap reach memory. cuda_launch.py declares the kernels, and scheduling.py the bitmap.
//
// Every pair of integer rows x, y with |x - y|^2 <= reach must be marked. It is, for these reasons.
//
// Inputs. A row is at most 32,100 long, so no coordinate overflows a float16 and none is subnormal. Rounding gives
// integer rows a and b, each within 32,100 * 2^-11 < 15.7 of its own. With r = sqrt(reach) + 32, then,
//     T = r^2/2 - |a|^2/2 - |b|^2/2 + ab  >  0.
// Sums. The products are exact in float32, and the magnitudes of T's terms add up to at most S = r^2/2 + |a|^2 + |b|^2.
// We compute T + slack * S, and mark unless that is negative. A tensor core adds 16 products to a sum in any order, and
// may truncate each of the 17 terms, and the result, to 24 bits of the largest. No partial sum exceeds (1 + slack) * S,
// so a step errs by under 18 * 2^-23 of that. The roundings of the initial value err by under 12 * 2^-23 of it. In all,
// that is below slack * S = (2 * depth + 32) * 2^-23 * S while slack < 3/4. A flushed subnormal errs by only 2^-126.
// Without tensor cores each product rounds once, which errs less.
//
// Only pairs with |x - y|^2 <= accept_reach may be accepted. Let s = sqrt(accept_reach) - 32 be positive, and let
// M = r^2/2 + 2 * 32,200^2, which is at least S. The computed sum is at most T + 2 * slack * M. We accept where it
// reaches (r^2 - s^2)/2 + 3 * slack * M, whose third share of slack covers that threshold's own roundings. Then
// T >= (r^2 - s^2)/2, so |a - b| <= s and |x - y| < s + 32.

typedef long long int64;

constexpr int LANES = 32;
constexpr int SQUARE = 4;  // tiles along each side of a square: the pairs that a thread block computes at once
constexpr int BLOCK_TILES = 8;
constexpr int SQUARES_PER_PAIR = 4;
constexpr int SIDE = SQUARE * LANES;
constexpr int STEP = 16;   // axes in one product
constexpr int STAGES = 4;  // steps in shared memory: one is multiplied while the others are copied
constexpr float ROUNDING = 32.0f;
constexpr float MAX_SQUARED_NORM = 32200.0f * 32200.0f;
constexpr float HUGE_TERM = 1e30f;  // exceeds every sum
constexpr unsigned WHOLE_WARP = 0xFFFFFFFFu;

// A float16 panel is tiles x (depth / 8) x 32 points x 8 axes. One step of one tile is thus a contiguous kilobyte, and
// any 8 consecutive points of it cover each bank of shared memory once.
struct TileStep {
    uint4 points[2][LANES];
};

struct Stage {
    TileStep queries[SQUARE], targets[SQUARE];
};

// Addresses are in bytes and 32 bits wide where possible, since their arithmetic competes with the products.
constexpr unsigned POINT_BYTES = sizeof(uint4), HALF_STEP_BYTES = LANES * POINT_BYTES, TILE_BYTES = sizeof(TileStep);
constexpr unsigned STAGE_BYTES = sizeof(Stage), TARGETS_OFFSET = SQUARE * TILE_BYTES;

// A warp takes 64 queries by 64 targets. A lane holds the queries 8 * i + lane / 4, and for each of them the targets
// 8 * j + 2 * (lane % 4) and the next, in the accumulator layout of `mma.m16n8k16`.
struct Sums {
    float values[8][8][2];
};

__device__ inline unsigned short to_half(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

__device__ inline float from_half(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

#if __CUDA_ARCH__ >= 800

typedef unsigned SharedAddress;

__device__ inline SharedAddress get_shared_address(void* pointer) {
    unsigned address = __cvta_generic_to_shared(pointer);
    asm("" : "+r"(address));  // keeps the compiler from recomputing it in every step
    return address;
}

__device__ inline void start_copy(SharedAddress destination, const char* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(__cvta_generic_to_global(source))
                 : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ inline void wait_for_oldest_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
}

// Four 8 x 8 matrices, whose rows the lanes name in order. Of each, a lane gets two axes of the row lane / 4.
__device__ inline uint4 load_matrices(SharedAddress row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(row)
                 : "memory");
    return m;
}

__device__ inline void mma(float (&upper)[2], float (&lower)[2], uint4 a, unsigned b_low, unsigned b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

// The offsets of a lane's rows in its first load. A's registers go by points and then axes, and B's the other way.
__device__ inline unsigned get_query_offset(unsigned lane) {
    return lane / 16 * HALF_STEP_BYTES + lane % 16 * POINT_BYTES;
}

__device__ inline unsigned get_target_offset(unsigned lane) {
    return lane / 8 % 2 * HALF_STEP_BYTES + (lane / 16 * 8 + lane % 8) * POINT_BYTES;
}

__device__ inline void multiply_step(Sums& sums, SharedAddress queries, SharedAddress targets) {
    uint4 a[4], b[4];  // 16 points each
#pragma unroll
    for (int i = 0; i < 4; i++) {
        a[i] = load_matrices(queries + i / 2 * TILE_BYTES + i % 2 * 16 * POINT_BYTES);
        b[i] = load_matrices(targets + i / 2 * TILE_BYTES + i % 2 * 16 * POINT_BYTES);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            mma(sums.values[2 * i][2 * j], sums.values[2 * i + 1][2 * j], a[i], b[j].x, b[j].y);
            mma(sums.values[2 * i][2 * j + 1], sums.values[2 * i + 1][2 * j + 1], a[i], b[j].z, b[j].w);
        }
    }
}

#else

typedef char* SharedAddress;

__device__ inline SharedAddress get_shared_address(void* pointer) { return (char*)pointer; }

__device__ inline void start_copy(SharedAddress destination, const char* source) {
    *(uint4*)destination = *(const uint4*)source;
}

__device__ inline void commit_copies() {}

__device__ inline void wait_for_oldest_copies() {}

// The offsets of a lane's first query and first target.
__device__ inline unsigned get_query_offset(unsigned lane) { return lane / 4 * POINT_BYTES; }

__device__ inline unsigned get_target_offset(unsigned lane) { return lane % 4 * 2 * POINT_BYTES; }

__device__ inline float2 load_axes(SharedAddress first, unsigned point, unsigned pair) {
    const unsigned offset = point / LANES * TILE_BYTES + point % LANES * POINT_BYTES + pair / 4 * HALF_STEP_BYTES;
    const unsigned word = ((const unsigned*)(first + offset))[pair % 4];
    return {from_half(word), from_half(word >> 16)};
}

__device__ inline void multiply_step(Sums& sums, SharedAddress queries, SharedAddress targets) {
#pragma unroll 1
    for (unsigned pair = 0; pair < STEP / 2; pair++) {
        float2 a[8];
#pragma unroll
        for (int i = 0; i < 8; i++) a[i] = load_axes(queries, 8 * i, pair);
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const float2 b = load_axes(targets, j / 2 * 8 + j % 2, pair);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float& sum = sums.values[i][j / 2][j % 2];
                sum = fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum));
            }
        }
    }
}

#endif

// Whether any sum of one of the warp's 2 x 2 tile pairs is not negative.
__device__ inline bool has_candidates(const Sums& sums, int query_tile, int target_tile) {
    int signs = -1;
#pragma unroll
    for (int i = 4 * query_tile; i < 4 * query_tile + 4; i++) {
#pragma unroll
        for (int j = 4 * target_tile; j < 4 * target_tile + 4; j++) {
            signs &= __float_as_int(sums.values[i][j][0]) & __float_as_int(sums.values[i][j][1]);
        }
    }
    return __ballot_sync(WHOLE_WARP, signs >= 0) != 0;
}

// For the lane's query in one tile pair, the mask of the targets whose sums reach its threshold, or else 0.
template <bool HAS_THRESHOLDS>
__device__ inline unsigned make_mask(const Sums& sums, int query_tile, int target_tile, const float* thresholds,
                                     unsigned lane) {
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float threshold = HAS_THRESHOLDS ? thresholds[8 * i + lane / 4] : 0.0f;
        unsigned signs = 0;
#pragma unroll
        for (int j = 3; j >= 0; j--) {
            const float(&values)[2] = sums.values[4 * query_tile + i][4 * target_tile + j];
            signs = __funnelshift_l(__float_as_uint(values[1] - threshold), signs << 6, 1);
            signs = __funnelshift_l(__float_as_uint(values[0] - threshold), signs, 1);
        }
        signs <<= lane % 4 * 2;
        signs |= __shfl_xor_sync(WHOLE_WARP, signs, 1);
        signs |= __shfl_xor_sync(WHOLE_WARP, signs, 2);
        mask = lane % 4 == i ? ~signs : mask;  // four lanes know the same four masks, and each keeps one
    }
    return __shfl_sync(WHOLE_WARP, mask, lane % 8 * 4 + lane / 8);
}

struct FilterArguments {
    int64 start, stop, item_count, turn_count;
    const int64* pair_count;
    const int* pairs;
    unsigned *occupancy, *candidates, *accepted;
    int64 depth;
    const TileStep *queries, *targets;
    const int *query_squared_norms, *target_squared_norms;
    const int64* reach;
    int64 accepts;
    const int64* accept_reach;
    double slack;
};

// The first query tile, target tile and tile pair of a square.
struct Square {
    int query_tile, target_tile, tile_pair;
};

__device__ inline Square locate_square(const FilterArguments& arguments, unsigned index) {
    const int* entry = arguments.pairs + index / SQUARES_PER_PAIR * 3;
    const int query_offset = index / 2 % 2 * SQUARE, target_offset = index % 2 * SQUARE;
    return {entry[0] * BLOCK_TILES + query_offset, entry[1] * BLOCK_TILES + target_offset,
            entry[2] + query_offset * (int)arguments.turn_count * BLOCK_TILES + target_offset};
}

// What a thread reads for its one query and one target of a square.
struct PointValues {
    int64 reach, accept_reach;
    int query_squared_norm, target_squared_norm;
};

__device__ inline PointValues load_point_values(const FilterArguments& arguments, Square square) {
    const unsigned query = square.query_tile * LANES + threadIdx.x, target = square.target_tile * LANES + threadIdx.x;
    return {arguments.reach[query], arguments.accepts ? arguments.accept_reach[query] : -1,
            arguments.query_squared_norms[query], arguments.target_squared_norms[target]};
}

// Stores the masks of those of a warp's 2 x 2 tile pairs that have a candidate.
template <bool ACCEPTS>
__device__ inline void store_masks(const FilterArguments& arguments, const Sums& sums, unsigned first_tile_pair,
                                   unsigned row_length, const float* thresholds, unsigned lane) {
#pragma unroll
    for (int tile = 0; tile < 4; tile++) {
        const int row = tile / 2, column = tile % 2;
        if (!has_candidates(sums, row, column)) continue;
        const unsigned tile_pair = first_tile_pair + row * row_length + column, word = tile_pair * LANES + lane;
        const unsigned mask = make_mask<false>(sums, row, column, nullptr, lane);
        const unsigned occupancy = __ballot_sync(WHOLE_WARP, mask != 0);
        arguments.candidates[word] = mask;
        if (ACCEPTS) arguments.accepted[word] = make_mask<true>(sums, row, column, thresholds + row * LANES, lane);
        if (lane == 0) arguments.occupancy[tile_pair] = occupancy;
    }
}

// Copies the steps of a run of squares into the stages in turn. Each warp copies one tile of each side.
struct Copier {
    const FilterArguments& arguments;
    unsigned next_square, stop, step_count;
    SharedAddress destination;
    unsigned stage_offset = 0, remaining_steps = 0;
    const char *query_source = nullptr, *target_source = nullptr;

    __device__ const char* locate_source(const TileStep* panel, unsigned first_tile) const {
        const TileStep* tile = panel + (int64)(first_tile + threadIdx.x / LANES) * step_count;
        return (const char*)&tile->points[0][threadIdx.x % LANES];
    }

    __device__ void copy_next_step() {
        if (remaining_steps == 0 && next_square < stop) {
            const Square square = locate_square(arguments, next_square++);
            query_source = locate_source(arguments.queries, square.query_tile);
            target_source = locate_source(arguments.targets, square.target_tile);
            remaining_steps = step_count;
        }
        if (remaining_steps) {
#pragma unroll
            for (unsigned half = 0; half < TILE_BYTES; half += HALF_STEP_BYTES) {
                start_copy(destination + stage_offset + half, query_source + half);
                start_copy(destination + stage_offset + TARGETS_OFFSET + half, target_source + half);
            }
            query_source += TILE_BYTES, target_source += TILE_BYTES, remaining_steps--;
            stage_offset = (stage_offset + STAGE_BYTES) % (STAGES * STAGE_BYTES);
        }
        commit_copies();
    }
};

// Each of `item_count` thread blocks takes a run of consecutive squares, which mostly share their queries. Its loads
// run ahead into its next square, so that the tensor cores do not wait at the start of each.
extern "C" __global__ void __launch_bounds__(SIDE, 2) mark_candidates(const FilterArguments arguments) {
    __shared__ Stage stages[STAGES];
    __shared__ float query_terms[SIDE], target_terms[SIDE];
    __shared__ float accept_thresholds[2][SIDE];  // a slow warp may still read the last square's

    const unsigned lane = threadIdx.x % LANES, warp = threadIdx.x / LANES, step_count = arguments.depth / STEP;
    const unsigned square_count = *arguments.pair_count * SQUARES_PER_PAIR, item_count = arguments.item_count;
    const unsigned run_length = (square_count + item_count - 1) / item_count;
    unsigned index = ((unsigned)arguments.start + blockIdx.x) * run_length;
    const unsigned stop = min(index + run_length, square_count);
    if (index >= stop) return;

    Copier copier{arguments, index, stop, step_count, get_shared_address(&stages[0].queries[warp].points[0][lane])};
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) copier.copy_next_step();
    PointValues values = load_point_values(arguments, locate_square(arguments, index));

    const unsigned first_row = warp / 2 * 2, first_column = warp % 2 * 2;  // of the 2 x 2 tile pairs of this warp
    const SharedAddress queries = get_shared_address((char*)&stages[0].queries[first_row] + get_query_offset(lane));
    const SharedAddress targets = get_shared_address((char*)&stages[0].targets[first_column] + get_target_offset(lane));
    const float slack = arguments.slack;
#pragma unroll 1
    for (unsigned parity = 0, stage_offset = 0; index < stop; index++, parity ^= 1) {
        const float r = sqrtf(fabsf((float)values.reach)) + ROUNDING;
        const float query_term = r * r * (0.5f + 0.5f * slack) + values.query_squared_norm * (slack - 0.5f);
        query_terms[threadIdx.x] = values.reach < 0 ? -HUGE_TERM : query_term;
        target_terms[threadIdx.x] = values.target_squared_norm * (slack - 0.5f);
        if (arguments.accepts) {
            const float s = sqrtf(fmaxf((float)values.accept_reach, 0.0f)) - ROUNDING;
            const float threshold = 0.5f * (r * r - s * s) + 3 * slack * (0.5f * r * r + 2 * MAX_SQUARED_NORM);
            accept_thresholds[parity][threadIdx.x] = s > 0 && slack < 0.75f ? threshold : HUGE_TERM;
        }
        const unsigned first_tile_pair = locate_square(arguments, index).tile_pair;
        if (index + 1 < stop) values = load_point_values(arguments, locate_square(arguments, index + 1));
        __syncthreads();

        Sums sums;
#pragma unroll
        for (int i = 0; i < 8; i++) {
#pragma unroll
            for (int j = 0; j < 16; j++) {
                sums.values[i][j / 2][j % 2] = query_terms[first_row * LANES + 8 * i + lane / 4] +
                                               target_terms[first_column * LANES + j / 2 * 8 + lane % 4 * 2 + j % 2];
            }
        }

#pragma unroll 1
        for (unsigned step = 0; step < step_count; step++) {
            wait_for_oldest_copies();
            __syncthreads();  // this step has arrived for all, and all have read the stage that the next copy reuses
            multiply_step(sums, queries + stage_offset, targets + stage_offset);
            stage_offset = (stage_offset + STAGE_BYTES) % (STAGES * STAGE_BYTES);
            copier.copy_next_step();
        }

        const float* thresholds = &accept_thresholds[parity][first_row * LANES];
        const unsigned row_length = (unsigned)arguments.turn_count * BLOCK_TILES;
        const unsigned tile_pair = first_tile_pair + first_row * row_length + first_column;
        if (arguments.accepts) {  // a test for each tile pair would spill registers before sm_90
            store_masks<true>(arguments, sums, tile_pair, row_length, thresholds, lane);
        } else {
            store_masks<false>(arguments, sums, tile_pair, row_length, thresholds, lane);
        }
    }
}

struct ConversionArguments {
    int64 start, stop, depth;
    uint4* panel;
    int* squared_norms;
};

// Two int16s as float16s. Their squares, as rounded, are added to `squared_norm`.
__device__ inline unsigned round_pair(unsigned pair, int& squared_norm) {
    const unsigned short low = to_half((short)pair), high = to_half((short)(pair >> 16));
    const int x = from_half(low), y = from_half(high);
    squared_norm += x * x + y * y;
    return low | (unsigned)high << 16;
}

// Eight axes of a tile take the same 512 bytes in both layouts, so a warp can rearrange them in place.
extern "C" __global__ void __launch_bounds__(LANES) convert_to_float16(const ConversionArguments arguments) {
    const int64 tile = arguments.start + blockIdx.x, part_count = arguments.depth / 8;
    int squared_norm = 0;
    for (int64 part = tile * part_count; part < (tile + 1) * part_count; part++) {
        const unsigned* pairs = (const unsigned*)(arguments.panel + part * LANES) + threadIdx.x;
        const uint4 halves = {round_pair(pairs[0], squared_norm), round_pair(pairs[LANES], squared_norm),
                              round_pair(pairs[2 * LANES], squared_norm), round_pair(pairs[3 * LANES], squared_norm)};
        __syncwarp();
        arguments.panel[part * LANES + threadIdx.x] = halves;
    }
    arguments.squared_norms[tile * LANES + threadIdx.x] = squared_norm;
}

// Instructions that exchange values within a warp, as the PTX manual defines them.
//
// All 32 lanes must reach the same instruction, which is stricter than the manual. Their member masks may differ.
#include <algorithm>
#include <cmath>
#include <functional>

#include "interpreter.h"

namespace {

void check_member_masks(const u64* member_masks) {
    u32 intersection = ALL_LANES;
    for (int lane = 0; lane < LANES; lane++) intersection &= member_masks[lane];
    if (intersection == ALL_LANES) return;
    for (int lane = 0; lane < LANES; lane++) {
        const u32 mask = member_masks[lane];
        require(mask >> lane & 1, "a lane is not in its own member mask");
        FOR_EACH_LANE(member, mask) require(u32(member_masks[member]) == mask, "the members' masks differ");
    }
}

enum ShuffleMode { UP, DOWN, BUTTERFLY, INDEXED };

// Operands: d, a, b, c, the member mask, and the optional predicate result.
template <ShuffleMode mode>
void shuffle(Warp& warp, const Instruction& instruction) {
    const s32* operands = instruction.operands;
    const u64* member_masks = warp[operands[4]];
    check_member_masks(member_masks);
    const Register values = warp.registers[operands[1]];
    for (int lane = 0; lane < LANES; lane++) {
        const int b = warp[operands[2]][lane] % LANES;
        const int clamp = warp[operands[3]][lane] % LANES, segment_mask = (warp[operands[3]][lane] >> 8) % LANES;
        const int min_lane = lane & segment_mask, max_lane = min_lane | (clamp & ~segment_mask);
        const int candidates[] = {lane - b, lane + b, lane ^ b, min_lane | (b & ~segment_mask)};
        const bool is_in_range = mode == UP ? candidates[mode] >= max_lane : candidates[mode] <= max_lane;
        const int source = is_in_range ? candidates[mode] : lane;
        require(member_masks[lane] >> source & 1, "a shuffle reads a lane outside the member mask");
        warp[operands[0]][lane] = values.lanes[source];
        if (instruction.operand_count > 5) warp[operands[5]][lane] = is_in_range;
    }
}

// Operands of the next three: d, a and the member mask.
template <class Result>
void vote(Warp& warp, const Instruction& instruction) {
    const u64* member_masks = warp[instruction.operands[2]];
    check_member_masks(member_masks);
    const u32 votes = get_predicate_mask(warp, instruction.operands[1]);
    for (int lane = 0; lane < LANES; lane++) {
        warp[instruction.operands[0]][lane] = Result{}(votes & member_masks[lane], member_masks[lane]);
    }
}

template <class T>
void match_any(Warp& warp, const Instruction& instruction) {
    const u64* member_masks = warp[instruction.operands[2]];
    check_member_masks(member_masks);
    const Register values = warp.registers[instruction.operands[1]];
    for (int lane = 0; lane < LANES; lane++) {
        u64 matches = 0;
        for (u64 other = 0; other < LANES; other++) {
            matches |= u64(T(values.lanes[other]) == T(values.lanes[lane])) << other;
        }
        warp[instruction.operands[0]][lane] = matches & u32(member_masks[lane]);
    }
}

template <class T, class Combine>
void reduce(Warp& warp, const Instruction& instruction) {
    check_member_masks(warp[instruction.operands[2]]);
    const Register values = warp.registers[instruction.operands[1]];
    const Register member_masks = warp.registers[instruction.operands[2]];
    for (u32 unreduced = ALL_LANES; unreduced;) {
        const u32 members = member_masks.lanes[std::countr_zero(unreduced)];
        T result = values.lanes[std::countr_zero(members)];
        FOR_EACH_LANE(lane, members & (members - 1)) result = Combine{}(result, T(values.lanes[lane]));
        FOR_EACH_LANE(lane, members) warp[instruction.operands[0]][lane] = result;
        unreduced &= ~members;
    }
}

template <class T>
void define_reductions(const std::string& type) {
    define("redux.sync.add." + type, COLLECTIVE, reduce<u32, std::plus<u32>>);
    define("redux.sync.min." + type, COLLECTIVE, reduce<T, decltype([](T x, T y) { return std::min(x, y); })>);
    define("redux.sync.max." + type, COLLECTIVE, reduce<T, decltype([](T x, T y) { return std::max(x, y); })>);
}

// Lanes 8 * m to 8 * m + 7 give the row addresses of matrix m, and each four consecutive lanes receive one row.
void load_matrices(Warp& warp, const Instruction& instruction) {
    const Register addresses = warp.registers[instruction.operands[0]];
    for (int matrix = 0; matrix < 4; matrix++) {
        for (int lane = 0; lane < LANES; lane++) {
            const u64 row_address = addresses.lanes[8 * matrix + lane / 4] + instruction.offset;
            require(row_address % 16 == 0, "misaligned access");
            const char* pointer = resolve_shared_read(warp, lane, row_address + lane % 4 * sizeof(u32), sizeof(u32));
            warp[instruction.operands[1 + matrix]][lane] = *reinterpret_cast<const u32*>(pointer);
        }
    }
}

// The unit in the last place of a float32 of this magnitude. Subnormals are flushed.
f32 compute_ulp(f32 magnitude) {
    return std::max(from_bits<f32>(to_bits(magnitude) & 0x7F800000) * 0x1p-23f, 0x1p-126f);
}

// The least accurate tensor core that filter.cu allows for: each term, and the sum, is rounded down to 24 bits of the
// largest. The layout is that of "Matrix Fragments for mma.m16n8k16 with floating point type" in the manual.
void multiply_matrices(Warp& warp, const Instruction& instruction) {
    const s32 *d = instruction.operands, *a = d + 4, *b = a + 4, *c = b + 2;
    f32 A[16][16], B[16][8], C[16][8];
    auto get_half = [&](const s32* fragment, int lane, int index) {
        return f32(from_bits<f16>(warp[fragment[index / 2]][lane] >> index % 2 * 16));
    };
    for (int lane = 0; lane < LANES; lane++) {
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++) A[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = get_half(a, lane, i);
        for (int i = 0; i < 4; i++) B[pair + i % 2 + i / 2 * 8][group] = get_half(b, lane, i);
        for (int i = 0; i < 4; i++) C[group + i / 2 * 8][pair + i % 2] = from_bits<f32>(warp[c[i]][lane]);
    }
    for (int row = 0; row < 16; row++) {
        for (int column = 0; column < 8; column++) {
            f32 largest_term = std::abs(C[row][column]);
            for (int k = 0; k < 16; k++) largest_term = std::max(largest_term, std::abs(A[row][k] * B[k][column]));
            const f32 ulp = compute_ulp(largest_term), inverse_ulp = 1 / ulp;
            s32 sum_in_ulps = std::floor(C[row][column] * inverse_ulp);
            for (int k = 0; k < 16; k++) sum_in_ulps += s32(std::floor(A[row][k] * B[k][column] * inverse_ulp));
            const int excess_bits = std::max(0, 8 - std::countl_zero(u32(std::abs(sum_in_ulps))));
            C[row][column] = f32(sum_in_ulps >> excess_bits << excess_bits) * ulp;
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        for (int i = 0; i < 4; i++) warp[d[i]][lane] = to_bits(C[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
}

}  // namespace

#define VOTE(name, ...) define(name, COLLECTIVE, vote<decltype([](u32 votes, u32 members) { return __VA_ARGS__; })>);

void define_collectives() {
    define("bar.warp.sync", COLLECTIVE, [](Warp& warp, const Instruction& instruction) {
        require(u32(warp[instruction.operands[0]][0]) == ALL_LANES, "the interpreter lacks partial warp barriers");
        warp.unsynchronized_writes.clear();
    });
    define("shfl.sync.up.u32", COLLECTIVE, shuffle<UP>);
    define("shfl.sync.down.u32", COLLECTIVE, shuffle<DOWN>);
    define("shfl.sync.bfly.u32", COLLECTIVE, shuffle<BUTTERFLY>);
    define("shfl.sync.idx.u32", COLLECTIVE, shuffle<INDEXED>);
    VOTE("vote.sync.ballot.u32", votes)
    VOTE("vote.sync.any.pred", votes != 0)
    VOTE("vote.sync.all.pred", votes == members)
    VOTE("vote.sync.uni.pred", votes == 0 || votes == members)
    define("match.any.sync.u32", COLLECTIVE, match_any<u32>);
    define("match.any.sync.u64", COLLECTIVE, match_any<u64>);
    define_reductions<s32>("s32"), define_reductions<u32>("u32");
    define("redux.sync.and.u32", COLLECTIVE, reduce<u32, std::bit_and<u32>>);
    define("redux.sync.or.u32", COLLECTIVE, reduce<u32, std::bit_or<u32>>);
    define("redux.sync.xor.u32", COLLECTIVE, reduce<u32, std::bit_xor<u32>>);
    define("ldmatrix.sync.aligned.m8n8.x4.shared.u16", COLLECTIVE, load_matrices);
    define("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", COLLECTIVE, multiply_matrices);
}

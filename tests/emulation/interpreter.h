// The state that an instruction operates on: a warp's registers, its active lanes, and bounds-checked memory.
#pragma once
#include <bit>
#include <cstdint>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "write_log.h"

using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using f16 = _Float16;
using f32 = float;
using f64 = double;

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr int POISON = 0xCB;  // the bytes of uninitialized memory

// Every register has 64 bits, and a narrower read ignores the high ones. Constants are registers too.
struct alignas(64) Register {
    u64 lanes[LANES];
};

enum Ordering : s32 {  // of a memory access; ptx.py has the same values
    WEAK,
    STRONG,        // atom, red, and ld or st with .relaxed, .acquire, .release or .volatile
    NON_COHERENT,  // ld.global.nc
};

struct Instruction {  // INSTRUCTION in ptx.py has the same layout
    s64 offset;       // added to an address, or the target of a branch
    s32 operation;    // an index into get_operations()
    s32 guard;        // a predicate register, or -1
    s32 guard_value;
    Ordering ordering;
    s32 operand_count;
    s32 operands[14];  // register indices
};

struct Allocation {
    u64 start, stop;
};

struct Memory {
    std::vector<Allocation> allocations;
    Allocation last_accessed{};
    const char* parameters;
    u64 parameter_bytes;
    bool logs_warp_writes, logs_launch_writes;
    WriteLog launch_writes;  // which ld.global.nc must not read
};

struct AsyncCopy {
    char *destination, *source;
};

struct Warp {
    Register* registers;
    u32 active_mask;  // the lanes that execute the instruction
    Register active;  // the same, as all ones or all zeros in each lane
    Memory* memory;
    std::vector<char>* shared_memory;
    WriteLog unsynchronized_writes;                         // weak stores since the warp's last barrier or fence
    std::deque<std::vector<AsyncCopy>> copy_groups[LANES];  // the last group is not committed yet

    u64* operator[](s32 index) { return registers[index].lanes; }
};

enum Kind {
    PER_LANE,
    BRANCH,
    EXIT,
    COLLECTIVE,     // all lanes of the warp converge, and it executes once
    BLOCK_BARRIER,  // all warps of the block converge, and then it executes for each
};

using Execute = void (*)(Warp&, const Instruction&);

struct Operation {
    std::string name;
    Kind kind;
    Execute execute;
};

enum Space { GLOBAL, SHARED, PARAMETER };

void define(std::string name, Kind kind, Execute execute);
void define_arithmetic();
void define_memory_accesses();
void define_collectives();

// The host pointer for `size` bytes that `lane` reads from shared memory, after the checks that every load gets.
const char* resolve_shared_read(Warp& warp, int lane, u64 address, u64 size);

inline void require(bool condition, const char* message) {
    if (!condition) throw std::runtime_error(message);
}

#define FOR_EACH_LANE(lane, mask) \
    for (u32 remaining = (mask), lane; lane = std::countr_zero(remaining), remaining; remaining &= remaining - 1)

template <class T>
T from_bits(u64 bits) {
    if constexpr (std::is_integral_v<T>) return T(bits);
    else if constexpr (sizeof(T) == 8) return std::bit_cast<T>(bits);
    else if constexpr (sizeof(T) == 4) return std::bit_cast<T>(u32(bits));
    else return std::bit_cast<T>(u16(bits));
}

template <class T>
u64 to_bits(T value) {
    if constexpr (std::is_integral_v<T>) return u64(value);
    else if constexpr (sizeof(T) == 8) return std::bit_cast<u64>(value);
    else if constexpr (sizeof(T) == 4) return std::bit_cast<u32>(value);
    else return std::bit_cast<u16>(value);
}

// Bit `lane` of the result is that lane's value of the predicate register.
inline u32 get_predicate_mask(Warp& warp, s32 predicate) {
    u64 mask = 0;
    for (u64 lane = 0; lane < LANES; lane++) mask |= (warp[predicate][lane] & 1) << lane;
    return mask;
}

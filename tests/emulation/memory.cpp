// Loads, stores, atomics, fences and asynchronous copies. Each access is checked for alignment, bounds and races.
//
// Memory here is sequentially consistent, where a GPU's is not. So two reads that could return a stale value on a GPU
// are faults: of another lane's weak store with no barrier or fence between them (a shuffle or a vote orders no
// memory), and through ld.global.nc of anything that the launch has written.
#include <algorithm>

#include "interpreter.h"

namespace {

// GLOBAL includes generic addresses, which are host pointers and may point into the block's shared memory.
template <Space space>
char* resolve_address(Warp& warp, u64 address, u64 size) {
    Memory& memory = *warp.memory;
    std::vector<char>& shared_memory = *warp.shared_memory;
    require((address & (size - 1)) == 0, "misaligned access");
    if constexpr (space == SHARED) {
        require(u32(address) + size <= shared_memory.size(), "access outside shared memory");
        return shared_memory.data() + u32(address);
    } else if constexpr (space == PARAMETER) {
        require(address + size <= memory.parameter_bytes, "read outside the kernel's parameters");
        return const_cast<char*>(memory.parameters) + address;
    }
    auto contains_access = [&](Allocation allocation) {
        return allocation.start <= address && address < allocation.stop && size <= allocation.stop - address;
    };
    const u64 shared_start = u64(shared_memory.data());
    const Allocation shared_window{shared_start, shared_start + shared_memory.size()};
    if (!contains_access(memory.last_accessed) && !contains_access(shared_window)) {
        const auto found = std::ranges::find_if(memory.allocations, contains_access);
        require(found != memory.allocations.end(), "access outside this GPU's arrays");
        memory.last_accessed = *found;
    }
    return reinterpret_cast<char*>(address);
}

void check_read(Warp& warp, int lane, const char* pointer, u64 size, Ordering ordering) {
    require(!warp.unsynchronized_writes.is_written_by_others(pointer, size, 1u << lane),
            "a lane reads another lane's store with no bar.warp.sync between them");
    require(ordering != NON_COHERENT || !warp.memory->launch_writes.is_written_by_others(pointer, size, 0),
            "ld.global.nc reads memory that this launch has written");
}

void record_write(Warp& warp, int lane, const char* pointer, u64 size, Ordering ordering) {
    Memory& memory = *warp.memory;
    if (memory.logs_warp_writes && ordering == WEAK) warp.unsynchronized_writes.record(pointer, size, 1u << lane);
    if (memory.logs_launch_writes) memory.launch_writes.record(pointer, size, ALL_LANES);
}

// Operands of both: the address, and then one register for each element.
template <class T, Space space>
void load(Warp& warp, const Instruction& instruction) {
    const u64 element_count = instruction.operand_count - 1, size = element_count * sizeof(T);
    FOR_EACH_LANE(lane, warp.active_mask) {
        const u64 address = warp[instruction.operands[0]][lane] + instruction.offset;
        const char* pointer = resolve_address<space>(warp, address, size);
        if (space != PARAMETER) check_read(warp, lane, pointer, size, instruction.ordering);
        for (u64 index = 0; index < element_count; index++) {
            warp[instruction.operands[1 + index]][lane] = reinterpret_cast<const T*>(pointer)[index];
        }
    }
}

template <class T, Space space>
void store(Warp& warp, const Instruction& instruction) {
    const u64 element_count = instruction.operand_count - 1, size = element_count * sizeof(T);
    FOR_EACH_LANE(lane, warp.active_mask) {
        char* pointer = resolve_address<space>(warp, warp[instruction.operands[0]][lane] + instruction.offset, size);
        record_write(warp, lane, pointer, size, instruction.ordering);
        for (u64 index = 0; index < element_count; index++) {
            reinterpret_cast<T*>(pointer)[index] = warp[instruction.operands[1 + index]][lane];
        }
    }
}

template <class T>
void define_loads_and_stores(const std::string& type) {
    define("ld.global." + type, PER_LANE, load<T, GLOBAL>);
    define("ld.shared." + type, PER_LANE, load<T, SHARED>);
    define("ld.param." + type, PER_LANE, load<T, PARAMETER>);
    define("st.global." + type, PER_LANE, store<T, GLOBAL>);
    define("st.shared." + type, PER_LANE, store<T, SHARED>);
}

// Operands: the address, the register for the old value, and then b and c. ptx.py turns red into atom.
template <class T, Space space, class Update>
void update_atomically(Warp& warp, const Instruction& instruction) {
    const s32* operands = instruction.operands;
    FOR_EACH_LANE(lane, warp.active_mask) {
        char* pointer = resolve_address<space>(warp, warp[operands[0]][lane] + instruction.offset, sizeof(T));
        check_read(warp, lane, pointer, sizeof(T), STRONG);
        record_write(warp, lane, pointer, sizeof(T), STRONG);
        T& word = *reinterpret_cast<T*>(pointer);
        const T updated = Update{}(word, from_bits<T>(warp[operands[2]][lane]), from_bits<T>(warp[operands[3]][lane]));
        warp[operands[1]][lane] = to_bits(std::exchange(word, updated));
    }
}

#define ATOMIC(name, ...)                                                                          \
    {                                                                                              \
        auto update = [](T old, T b, T c) { return T(__VA_ARGS__); };                              \
        define("atom.global." name "." + type, PER_LANE, update_atomically<T, GLOBAL, decltype(update)>); \
        define("atom.shared." name "." + type, PER_LANE, update_atomically<T, SHARED, decltype(update)>); \
    }

template <class T>
void define_integer_atomics(const std::string& type) {
    ATOMIC("add", u64(old) + u64(b)) ATOMIC("min", std::min(old, b)) ATOMIC("max", std::max(old, b))
    if constexpr (std::is_unsigned_v<T>) {
        ATOMIC("and", old & b) ATOMIC("or", old | b) ATOMIC("xor", old ^ b)
        ATOMIC("exch", b) ATOMIC("cas", old == b ? c : old)
        ATOMIC("inc", old >= b ? 0 : old + 1) ATOMIC("dec", old == 0 || old > b ? b : old - 1)
    }
}

// A copy poisons its destination when it starts, and completes as late as the manual allows.
void define_async_copies() {
    constexpr u64 COPY_BYTES = 16;
    define("cp.async.cg.shared.global", PER_LANE, [](Warp& warp, const Instruction& instruction) {
        FOR_EACH_LANE(lane, warp.active_mask) {
            char* destination = resolve_address<SHARED>(warp, warp[instruction.operands[0]][lane], COPY_BYTES);
            char* source = resolve_address<GLOBAL>(warp, warp[instruction.operands[1]][lane], COPY_BYTES);
            memset(destination, POISON, COPY_BYTES);
            warp.copy_groups[lane].back().push_back({destination, source});
        }
    });
    define("cp.async.commit_group", PER_LANE, [](Warp& warp, const Instruction&) {
        FOR_EACH_LANE(lane, warp.active_mask) warp.copy_groups[lane].emplace_back();
    });
    define("cp.async.wait_group", PER_LANE, [](Warp& warp, const Instruction& instruction) {
        FOR_EACH_LANE(lane, warp.active_mask) {
            const u64 max_pending_groups = warp[instruction.operands[0]][lane];
            for (auto& groups = warp.copy_groups[lane]; groups.size() > max_pending_groups + 1; groups.pop_front()) {
                for (const AsyncCopy& copy : groups.front()) memcpy(copy.destination, copy.source, COPY_BYTES);
            }
        }
    });
}

template <int sign>
void convert_shared_address(Warp& warp, const Instruction& instruction) {
    const u64 shared_start = u64(warp.shared_memory->data());
    FOR_EACH_LANE(lane, warp.active_mask) {
        warp[instruction.operands[0]][lane] = warp[instruction.operands[1]][lane] + sign * shared_start;
    }
}

}  // namespace

const char* resolve_shared_read(Warp& warp, int lane, u64 address, u64 size) {
    const char* pointer = resolve_address<SHARED>(warp, address, size);
    check_read(warp, lane, pointer, size, WEAK);
    return pointer;
}

void define_memory_accesses() {
    define_loads_and_stores<s8>("s8"), define_loads_and_stores<s16>("s16"), define_loads_and_stores<s32>("s32");
    define_loads_and_stores<u8>("u8"), define_loads_and_stores<u16>("u16"), define_loads_and_stores<u32>("u32");
    define_loads_and_stores<u64>("u64");
    define_integer_atomics<s32>("s32"), define_integer_atomics<s64>("s64");
    define_integer_atomics<u32>("u32"), define_integer_atomics<u64>("u64");
    define_async_copies();
    define("cvta.shared.u64", PER_LANE, convert_shared_address<1>);
    define("cvta.to.shared.u64", PER_LANE, convert_shared_address<-1>);
    // Release and acquire patterns are not modeled: a fence in any lane counts as publishing the whole warp's stores.
    define("fence", PER_LANE, [](Warp& warp, const Instruction&) { warp.unsynchronized_writes.clear(); });
}

// Runs a kernel in a random order that CUDA allows, so that a dependence on scheduling changes its result.
//
// Blocks start in a random order, and several are resident. Between two collectives a warp runs as groups of lanes, one
// after another, and groups that diverge at a branch reconverge only at the next collective. Warps get time slices of
// random length, which may end after any group and after any strong memory access.
#include <algorithm>
#include <numeric>
#include <random>

#include "interpreter.h"

constexpr int RESIDENT_WARPS = 8;
constexpr u64 MAX_BLOCK_INSTRUCTIONS = u64(1) << 29;  // beyond this, a block is taken to be in an infinite loop
constexpr s64 EXITED = -1, SUSPENDED = -2;            // in place of an instruction index

enum SpecialRegister {  // the first registers; SPECIAL_REGISTERS in ptx.py has the same order
    THREAD_INDEX, BLOCK_INDEX, THREAD_COUNT, BLOCK_COUNT, LANE_INDEX,
    LANEMASK_EQ, LANEMASK_LT, LANEMASK_LE, LANEMASK_GT, LANEMASK_GE,
    BARRIER_VOTES,  // not in PTX: how many threads passed a true predicate to the last bar.red
};

struct Launch {  // Launch in ptx.py has the same layout
    const Instruction* program;
    const u64* constants;  // pairs of a register index and its value
    const Allocation* allocations;
    const char* parameters;
    u64 constant_count, allocation_count, parameter_bytes, register_count, shared_bytes;
    u64 block_count, thread_count, seed;
    u64 detects_races;  // 0: lanes separate only at branches, and no writes are logged
    u64 has_non_coherent_loads;
    u64 last_instruction, instruction_count, max_block_instructions;  // these and `error` are outputs
    char error[200];
};

struct LaneGroup {
    u32 mask;
    s64 next_instruction;
};

struct WarpContext {
    Warp warp;
    s64 next_instruction = 0;               // where the lanes start when there are no pending groups
    s64 convergence_point = SUSPENDED;      // where the first group stopped
    std::vector<LaneGroup> pending_groups;  // the lanes that have not reached it yet
    enum { READY, AT_BARRIER, DONE } state = DONE;
};

struct Block {
    std::vector<WarpContext> contexts;
    std::vector<char> shared_memory;
    u64 instruction_count = 0;

    bool has_warp_in(int state) const {
        return std::ranges::any_of(contexts, [&](const WarpContext& context) { return context.state == state; });
    }
};

static std::vector<Operation> operations;

void define(std::string name, Kind kind, Execute execute) { operations.push_back({name, kind, execute}); }

// Operands of bar.red: the result, the barrier and the predicate.
static void define_control_flow() {
    define("bra", BRANCH, nullptr);
    define("ret", EXIT, nullptr);
    define("exit", EXIT, nullptr);
    define("trap", PER_LANE, [](Warp&, const Instruction&) { require(false, "the kernel executed trap"); });
    define("bar.sync", BLOCK_BARRIER, [](Warp&, const Instruction& instruction) {
        require(instruction.operand_count == 1, "the interpreter lacks barriers for part of a block");
    });
    define("bar.red.popc.u32", BLOCK_BARRIER, [](Warp& warp, const Instruction& instruction) {
        std::fill_n(warp[instruction.operands[0]], LANES, warp[BARRIER_VOTES][0]);
    });
    define("bar.red.or.pred", BLOCK_BARRIER, [](Warp& warp, const Instruction& instruction) {
        std::fill_n(warp[instruction.operands[0]], LANES, warp[BARRIER_VOTES][0] > 0);
    });
    define("bar.red.and.pred", BLOCK_BARRIER, [](Warp& warp, const Instruction& instruction) {
        std::fill_n(warp[instruction.operands[0]], LANES, warp[BARRIER_VOTES][0] == warp[THREAD_COUNT][0]);
    });
}

static const std::vector<Operation>& get_operations() {
    static const bool is_defined =
        (define_control_flow(), define_arithmetic(), define_memory_accesses(), define_collectives(), true);
    return operations;
}

class Scheduler {
    Launch& launch;
    const std::vector<Operation>& operations = get_operations();
    std::mt19937_64 random;
    Memory memory;
    std::vector<Block> resident_blocks;
    std::vector<u32> queued_blocks;

    static void activate_lanes(Warp& warp, u32 mask) {
        if (warp.active_mask == mask) return;
        warp.active_mask = mask;
        for (u64 lane = 0; lane < LANES; lane++) warp.active.lanes[lane] = -(u64(mask) >> lane & 1);
    }

    static u32 apply_guard(Warp& warp, const Instruction& instruction, u32 mask) {
        if (instruction.guard < 0) return mask;
        const u32 true_lanes = get_predicate_mask(warp, instruction.guard);
        return mask & (instruction.guard_value ? true_lanes : ~true_lanes);
    }

    // Returns the index of the collective or barrier at which the group stopped, or EXITED, or SUSPENDED.
    s64 run_group(Block& block, WarpContext& context, LaneGroup group) {
        Warp& warp = context.warp;
        for (;;) {
            const s64 index = launch.last_instruction = group.next_instruction++;
            const Instruction& instruction = launch.program[index];
            const Operation& operation = operations[instruction.operation];
            const u32 mask = apply_guard(warp, instruction, group.mask);
            require(block.instruction_count++ < MAX_BLOCK_INSTRUCTIONS, "the kernel does not terminate");
            if (!mask) continue;
            if (operation.kind == PER_LANE) {
                activate_lanes(warp, mask);
                operation.execute(warp, instruction);
                if (instruction.ordering != STRONG) continue;
                context.pending_groups.insert(context.pending_groups.begin(), group);  // it resumes after the others
                return SUSPENDED;
            }
            if (mask != group.mask) context.pending_groups.push_back({group.mask & ~mask, group.next_instruction});
            if (operation.kind != BRANCH) return operation.kind == EXIT ? EXITED : index;
            group = {mask, instruction.offset};
        }
    }

    void split_warp(WarpContext& context) {
        const u32 choices[] = {ALL_LANES, 1, ~1u, u32(random()) | 2};
        const u32 first_mask = choices[launch.detects_races ? random() % 4 : 0];
        if (first_mask != ALL_LANES) context.pending_groups.push_back({~first_mask, context.next_instruction});
        context.pending_groups.push_back({first_mask, context.next_instruction});
        context.convergence_point = SUSPENDED;
    }

    void run_next_group(Block& block, WarpContext& context) {
        if (context.pending_groups.empty()) split_warp(context);
        const LaneGroup group = context.pending_groups.back();
        context.pending_groups.pop_back();
        const s64 stop = run_group(block, context, group);
        if (stop == SUSPENDED) return;
        if (context.convergence_point == SUSPENDED) context.convergence_point = stop;
        require(stop == context.convergence_point, "the lanes of a warp do not converge at one instruction");
        if (!context.pending_groups.empty()) return;

        if (stop == EXITED) {
            context.state = WarpContext::DONE;
            return;
        }
        context.next_instruction = stop + 1;
        const Operation& operation = operations[launch.program[stop].operation];
        if (operation.kind == COLLECTIVE) {
            activate_lanes(context.warp, ALL_LANES);
            operation.execute(context.warp, launch.program[stop]);
        } else {
            context.state = WarpContext::AT_BARRIER;
        }
    }

    void release_barrier(Block& block) {
        const s64 index = block.contexts[0].convergence_point;
        for (const WarpContext& context : block.contexts) {
            const bool has_arrived = context.state == WarpContext::AT_BARRIER && context.convergence_point == index;
            require(has_arrived, "the warps of a block do not converge at one barrier");
        }
        const Instruction& barrier = launch.program[index];
        u64 vote_count = 0;
        for (WarpContext& context : block.contexts) {
            vote_count += std::popcount(get_predicate_mask(context.warp, barrier.operands[barrier.operand_count - 1]));
        }
        for (WarpContext& context : block.contexts) {
            context.warp[BARRIER_VOTES][0] = vote_count;
            operations[barrier.operation].execute(context.warp, barrier);
            context.warp.unsynchronized_writes.clear();
            context.state = WarpContext::READY;
        }
    }

    void start_next_block(Block& block) {
        block.shared_memory.assign(launch.shared_bytes, char(POISON));
        block.instruction_count = 0;
        u64 thread_index = 0;
        for (WarpContext& context : block.contexts) {
            Warp& warp = context.warp;
            context.next_instruction = 0;
            context.state = WarpContext::READY;
            warp.unsynchronized_writes.clear();
            for (int lane = 0; lane < LANES; lane++) {
                warp[THREAD_INDEX][lane] = thread_index++;
                warp[BLOCK_INDEX][lane] = queued_blocks.back();
                warp.copy_groups[lane].resize(1);
                warp.copy_groups[lane][0].clear();
            }
        }
        queued_blocks.pop_back();
    }

    // Runs a time slice of one of the block's warps. Returns false once this slot has no more work.
    bool run_time_slice(Block& block) {
        WarpContext& context = block.contexts[random() % block.contexts.size()];
        for (u64 groups = u64(1) << random() % 8; groups && context.state == WarpContext::READY; groups--) {
            run_next_group(block, context);
        }
        if (block.has_warp_in(WarpContext::READY)) return true;
        if (block.has_warp_in(WarpContext::AT_BARRIER)) {
            release_barrier(block);
            return true;
        }
        launch.instruction_count += block.instruction_count;
        launch.max_block_instructions = std::max(launch.max_block_instructions, block.instruction_count);
        if (queued_blocks.empty()) return false;
        start_next_block(block);
        return true;
    }

    void initialize_constants(Warp& warp) {
        for (u32 lane = 0; lane < LANES; lane++) {
            const u32 own = 1u << lane, lower = own - 1;
            warp[THREAD_COUNT][lane] = launch.thread_count;
            warp[BLOCK_COUNT][lane] = launch.block_count;
            warp[LANE_INDEX][lane] = lane;
            warp[LANEMASK_EQ][lane] = own;
            warp[LANEMASK_LT][lane] = lower;
            warp[LANEMASK_LE][lane] = lower | own;
            warp[LANEMASK_GT][lane] = ~(lower | own);
            warp[LANEMASK_GE][lane] = ~lower;
        }
        for (u64 index = 0; index < launch.constant_count; index++) {
            std::fill_n(warp[launch.constants[2 * index]], LANES, launch.constants[2 * index + 1]);
        }
    }

public:
    explicit Scheduler(Launch& launch) : launch(launch), random(launch.seed), queued_blocks(launch.block_count) {
        // It is not cleared between launches, so an uninitialized register has an arbitrary value.
        static thread_local std::vector<Register> register_file;
        const u64 warp_count = launch.thread_count / LANES;
        memory.allocations.assign(launch.allocations, launch.allocations + launch.allocation_count);
        memory.parameters = launch.parameters;
        memory.parameter_bytes = launch.parameter_bytes;
        memory.logs_warp_writes = launch.detects_races;
        memory.logs_launch_writes = launch.detects_races && launch.has_non_coherent_loads;
        std::iota(queued_blocks.begin(), queued_blocks.end(), 0);
        std::shuffle(queued_blocks.begin(), queued_blocks.end(), random);
        resident_blocks.resize(std::min(launch.block_count, std::max<u64>(2, RESIDENT_WARPS / warp_count)));
        const u64 register_count = resident_blocks.size() * warp_count * launch.register_count;
        register_file.resize(std::max<u64>(register_file.size(), register_count));
        Register* registers = register_file.data();
        for (Block& block : resident_blocks) {
            block.contexts.resize(warp_count);
            for (WarpContext& context : block.contexts) {
                context.warp.registers = std::exchange(registers, registers + launch.register_count);
                context.warp.memory = &memory;
                context.warp.shared_memory = &block.shared_memory;
                context.warp.active_mask = 0;
                initialize_constants(context.warp);
            }
        }
    }

    void run() {
        std::vector<Block*> running_blocks;
        for (Block& block : resident_blocks) start_next_block(*running_blocks.emplace_back(&block));
        while (!running_blocks.empty()) {
            const auto chosen = running_blocks.begin() + random() % running_blocks.size();
            if (!run_time_slice(**chosen)) running_blocks.erase(chosen);
        }
    }
};

extern "C" int find_operation(const char* name) {
    const auto found = std::ranges::find(get_operations(), name, &Operation::name);
    return found == operations.end() ? -1 : found - operations.begin();
}

extern "C" int run_kernel(Launch* launch) {
    try {
        Scheduler(*launch).run();
        return 0;
    } catch (const std::runtime_error& error) {
        strncpy(launch->error, error.what(), sizeof launch->error - 1);
        return 1;
    }
}

"""The PTX interpreter follows the manual, and faults on what a GPU leaves undefined.

Where a test takes `run_cuda`, the `gpu` run checks the same expected values on hardware.
"""

import numpy as np
import pytest

from gpudbscan.devices.binaries import assemble, compile_cuda
from tests import emulation

LANES = np.arange(32)
NOT_FOUND = 0xFFFFFFFF
MMA = """
    const unsigned *a = job.a + 4 * lane, *b = job.b + 2 * lane;
    float* c = (float*)job.c + 4 * lane;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
"""
# "Matrix Fragments for mma.m16n8k16 with floating point type": the row and column of each element of a fragment,
# relative to its lane's first. That one is at (lane / 4, lane % 4 * 2) in A and C, and at the transpose in B.
A_OFFSETS = [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9)]
B_OFFSETS = [(0, 0), (1, 0), (8, 0), (9, 0)]
C_OFFSETS = [(0, 0), (0, 1), (8, 0), (8, 1)]
FIRST_ELEMENTS = np.column_stack([LANES // 4, LANES % 4 * 2])


def compile_body(body, array_count):
    """PTX of a kernel whose arrays are `job.a`, `job.b` and `job.c`, as pointers to unsigned."""
    source = f"""struct Job {{ unsigned {", ".join("*" + name for name in "abc"[:array_count])}; }};
        extern "C" __global__ void test(const Job job) {{ const unsigned lane = threadIdx.x; {body} }}"""
    return compile_cuda(source, 80)


def interpret(body, *arrays, thread_count=32, block_count=1, **options):
    emulation.require_emulator()
    from tests.emulation.ptx import Kernel

    pointers = np.array([array.ctypes.data for array in arrays], np.uint64).tobytes()
    kernel = Kernel(compile_body(body, len(arrays)).decode(), "test")
    return kernel.launch(block_count, thread_count, pointers, arrays, **options)


def expect_fault(message):
    from tests.emulation.ptx import KernelFault

    return pytest.raises(KernelFault, match=message)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def run_cuda(request, tmp_path):
    """A function like `interpret`, which updates the arrays in place."""
    if request.param == "emulated":
        return interpret
    cupy = request.getfixturevalue("gpu_device").xp
    if (architecture := int(cupy.cuda.Device().compute_capability)) < 80:
        pytest.skip("these kernels need compute capability 8.0")

    def run_on_gpu(body, *arrays, thread_count=32, block_count=1, dynamic_shared_bytes=0):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.cubin"  # CuPy caches modules by path
        path.write_bytes(assemble(compile_body(body, len(arrays)), architecture)[0])
        device_arrays = [cupy.asarray(array) for array in arrays]
        pointers = np.array([array.data.ptr for array in device_arrays], np.uint64)
        kernel = cupy.RawModule(path=str(path)).get_function("test")
        kernel(
            (block_count,), (thread_count,), (pointers.view(f"V{pointers.nbytes}"),), shared_mem=dynamic_shared_bytes
        )
        for array, device_array in zip(arrays, device_arrays, strict=True):
            array[...] = device_array.get()

    return run_on_gpu


def multiply_matrices(run_cuda, A, B, C):
    layouts = [(FIRST_ELEMENTS, A_OFFSETS), (FIRST_ELEMENTS[:, ::-1], B_OFFSETS), (FIRST_ELEMENTS, C_OFFSETS)]
    a_indices, b_indices, c_indices = (
        tuple((first[:, None] + offsets).transpose(2, 0, 1)) for first, offsets in layouts
    )
    accumulators, D = C[c_indices].astype(np.float32, order="C"), np.empty(C.shape)
    run_cuda(MMA, A[a_indices].astype(np.float16, order="C"), B[b_indices].astype(np.float16, order="C"), accumulators)
    D[c_indices] = accumulators
    return D


def test_mma_has_the_documented_fragment_layout(run_cuda):
    A, B, C = (np.random.default_rng(size).integers(-99, 99, (16, size + 8))[:, :size] for size in (16, 8, 8))
    np.testing.assert_array_equal(multiply_matrices(run_cuda, A, B, C[::-1]), A @ B + C[::-1])


def test_mma_has_the_largest_rounding_error_that_the_bound_allows():
    A, B, C = np.full((16, 16), 127), np.ones((16, 8)), np.full((16, 8), 2.0**30)  # whose ulp is 128
    assert (multiply_matrices(interpret, A, B, C) == 2**30).all()
    assert (multiply_matrices(interpret, -np.sign(A), B, C) == 2**30 - 16 * 128).all()


def test_ldmatrix_gives_each_four_lanes_a_row_of_each_matrix(run_cuda):
    rows, fragments = np.arange(32 * 8, dtype=np.uint16).reshape(32, 8), np.zeros((32, 4, 2), np.uint16)
    body = """__shared__ uint4 rows[32];
        rows[lane] = ((uint4*)job.a)[lane];
        __syncwarp();
        unsigned* d = job.b + 4 * lane;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
            : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
            : "r"((unsigned)__cvta_generic_to_shared(rows + 31 - lane)) : "memory");"""
    run_cuda(body, rows, fragments)
    for matrix in range(4):
        np.testing.assert_array_equal(fragments[:, matrix].reshape(8, 8), rows[::-1][8 * matrix : 8 * matrix + 8])


VALUES = np.random.default_rng(0).integers(-(2**31), 2**31, 32) | 0x0F0
UNSIGNED, RESIDUES = VALUES % 2**32, VALUES % 3
SAME_RESIDUE = RESIDUES[:, None] == RESIDUES
COLLECTIVES = {
    "__reduce_add_sync(~0u, x)": VALUES.sum(),
    "__reduce_min_sync(~0u, x)": VALUES.min(),
    "__reduce_max_sync(~0u, x)": VALUES.max(),
    "__reduce_min_sync(~0u, unsigned(x))": UNSIGNED.min(),
    "__reduce_max_sync(~0u, unsigned(x))": UNSIGNED.max(),
    "__reduce_and_sync(~0u, x)": np.bitwise_and.reduce(VALUES),
    "__reduce_or_sync(~0u, x & 1 << lane)": np.bitwise_or.reduce(VALUES & 1 << LANES),
    "__reduce_xor_sync(~0u, x)": np.bitwise_xor.reduce(VALUES),
    "__match_any_sync(~0u, (x % 3 + 3) % 3)": SAME_RESIDUE @ (1 << LANES),
    "__match_any_sync(~0u, (x % 3 + 3ull) % 3 << 40)": SAME_RESIDUE @ (1 << LANES),
    "__reduce_add_sync(__match_any_sync(~0u, (x % 3 + 3) % 3), x)": SAME_RESIDUE @ VALUES,
    "__shfl_up_sync(~0u, x, 3)": VALUES[np.where(LANES < 3, LANES, LANES - 3)],
    "__shfl_up_sync(~0u, x, 3, 8)": VALUES[np.where(LANES % 8 < 3, LANES, LANES - 3)],
    "__shfl_down_sync(~0u, x, 3)": VALUES[np.where(LANES > 28, LANES, LANES + 3)],
    "__shfl_down_sync(~0u, x, 3, 8)": VALUES[np.where(LANES % 8 > 4, LANES, LANES + 3)],
    "__shfl_xor_sync(~0u, x, 5)": VALUES[LANES ^ 5],
    "__shfl_sync(~0u, x, 10, 8)": VALUES[LANES // 8 * 8 + 2],
    "__ballot_sync(~0u, x < 0)": (VALUES < 0) @ (1 << LANES),
    "__any_sync(~0u, x == job.a[7]) + 2 * __any_sync(~0u, x == 0)": 1,
    "__all_sync(~0u, x != 0) + 2 * __all_sync(~0u, x != job.a[7])": 1,
    "__uni_sync(~0u, x == 0) + 2 * __uni_sync(~0u, x < 0)": 1,
    "__syncthreads_count(x < 0)": (VALUES < 0).sum(),
    "__syncthreads_or(x < 0) + 2 * __syncthreads_and(x < 0) + 4 * __syncthreads_and(x != 0)": 5,
}


@pytest.mark.parametrize("expression", COLLECTIVES)
def test_collective_matches_numpy(run_cuda, expression):
    results = np.zeros(32, np.uint32)
    run_cuda(f"const int x = job.a[lane]; job.b[lane] = {expression};", VALUES.astype(np.int32), results)
    np.testing.assert_array_equal(results, np.broadcast_to(COLLECTIVES[expression] % 2**32, 32))


def test_shuffle_predicate_says_whether_the_source_is_in_range(run_cuda):
    results = np.zeros(32, np.uint32)
    instructions = "{ .reg .pred p; shfl.sync.up.b32 %0|p, %1, 3, 0, -1; selp.u32 %0, %0, 99, p; }"
    run_cuda(f'asm volatile("{instructions}" : "=r"(job.a[lane]) : "r"(lane));', results)
    np.testing.assert_array_equal(results, np.where(LANES < 3, 99, LANES - 3))


@pytest.mark.parametrize(
    ("opcode", "cases"),
    [
        ("bfind.u32", {(0,): NOT_FOUND, (1,): 0, (0x50,): 6, (0xFFFFFFFF,): 31}),
        ("bfind.s32", {(0,): NOT_FOUND, (0x50,): 6, (0xFFFFFFFF,): NOT_FOUND, (0xFFFFFF0F,): 7}),
        ("bfind.shiftamt.u32", {(0,): NOT_FOUND, (1,): 31, (0x80000000,): 0}),
        ("brev.b32", {(1,): 0x80000000, (0x12345678,): 0x1E6A2C48}),
        ("fns.b32", {(0xAAAAAAAA, 3, 1): 3, (0xAAAAAAAA, 3, -1): 3, (0xAAAAAAAA, 2, 1): 3, (0xAAAAAAAA, 2, -1): 1}),
        ("fns.b32", {(0xAA, 0, 4): 7, (0xAA, 0, 5): NOT_FOUND, (0xAA, 1, 0): 1, (0xAA, 2, 0): NOT_FOUND}),
        ("prmt.b32", {(0x33221100, 0xF7665544, 0x0527): 0x005522F7, (0x33221100, 0xF7665544, 0x1EF3): 0x1100FF33}),
        ("bfe.u32", {(0xF0000A50, 4, 8): 0xA5, (0xF0000A50, 28, 8): 0xF, (0xF0000A50, 40, 8): 0}),
        ("bfe.s32", {(0xF0000A50, 4, 8): -0x5B, (0x70000A50, 28, 8): 7, (0xF0000A50, 40, 8): -1, (-1, 4, 0): 0}),
    ],
)
def test_bit_instruction_matches_the_manual(run_cuda, opcode, cases):
    operands, results = np.array(list(cases)).astype(np.uint32), np.zeros(len(cases), np.uint32)
    count = operands.shape[1]
    placeholders = ", ".join(f"%{index}" for index in range(count + 1))
    inputs = ", ".join(f'"r"(job.a[lane * {count} + {index}])' for index in range(count))
    run_cuda(
        f'if (lane < {len(cases)}) asm("{opcode} {placeholders};" : "=r"(job.b[lane]) : {inputs});', operands, results
    )
    assert results.tolist() == [expected % 2**32 for expected in cases.values()]


@pytest.mark.parametrize("instruction", ["atom", "red"])
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize(
    ("operation", "ufunc"),
    [
        ("add.u", np.add),
        ("min.s", np.minimum),
        ("min.u", np.minimum),
        ("max.s", np.maximum),
        ("max.u", np.maximum),
        ("and.b", np.bitwise_and),
        ("or.b", np.bitwise_or),
        ("xor.b", np.bitwise_xor),
    ],
)
def test_per_lane_atomics_match_ufunc_at(run_cuda, instruction, bits, operation, ufunc):
    dtype = np.dtype(f"{'int' if operation.endswith('s') else 'uint'}{bits}")
    words, terms = (
        np.frombuffer(np.random.default_rng(size).bytes(size * bits // 8), dtype).copy() for size in (19, 64)
    )
    expected = words.copy()
    ufunc.at(expected, np.arange(64) % 19, terms)
    c_type, constraint = ("unsigned", "r") if bits == 32 else ("unsigned long long", "l")
    operands = "%0, [%1], %2" if instruction == "atom" else "[%1], %2"
    body = f"""{c_type} old;
        asm volatile("{instruction}.relaxed.gpu.{operation}{bits} {operands};" : "={constraint}"(old)
            : "l"(({c_type}*)job.a + lane % 19), "{constraint}"((({c_type}*)job.b)[lane]) : "memory");"""
    run_cuda(body, words, terms, thread_count=64)
    np.testing.assert_array_equal(words, expected)


@pytest.mark.parametrize("c_type", ["unsigned", "unsigned long long"])
def test_exchange_and_compare_and_swap_return_the_old_value(run_cuda, c_type):
    words, old_values = np.zeros(2, np.uint64), np.zeros(64, np.uint32)
    body = f"""{c_type} *last = ({c_type}*)job.a, *counter = ({c_type}*)(job.a + 2);
        job.b[lane] = atomicExch(last, lane + 1);
        {c_type} expected = 0, seen;
        while ((seen = atomicCAS(counter, expected, expected + 1)) != expected) expected = seen;"""
    run_cuda(body, words, old_values, thread_count=64)
    assert sorted([*old_values, words[0]]) == list(range(65)) and words[1] == 64


@pytest.mark.parametrize("thread_count", [32, 96, 1024])
def test_last_block_sums_the_partial_sums_of_blocks_of_any_size(run_cuda, thread_count):
    """It uses the launch geometry, dynamic and static shared memory, shared atomics and a fence."""
    terms, partial_sums, totals = np.arange(5000, dtype=np.uint32), np.zeros(3, np.uint32), np.zeros(2, np.uint32)
    body = """extern __shared__ unsigned sums[];
        __shared__ unsigned block_sum;
        unsigned sum = 0;
        for (unsigned i = blockIdx.x * blockDim.x + lane; i < 5000; i += gridDim.x * blockDim.x) {
            sum += __ldg(job.a + i);
        }
        sums[lane] = sum;
        if (lane == 0) block_sum = 0;
        __syncthreads();
        atomicAdd(&block_sum, sums[blockDim.x - 1 - lane]);
        __syncthreads();
        if (lane == 0) {
            job.b[blockIdx.x] = block_sum;
            __threadfence();
            if (atomicAdd(job.c + 1, 1) == gridDim.x - 1) {
                for (unsigned i = 0; i < gridDim.x; i++) job.c[0] += ((volatile unsigned*)job.b)[i];
            }
        }"""
    run_cuda(
        body,
        terms,
        partial_sums,
        totals,
        thread_count=thread_count,
        block_count=3,
        dynamic_shared_bytes=4 * thread_count,
    )
    assert totals.tolist() == [terms.sum(), 3]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("job.a[lane + 1] = 0;", "outside this GPU's arrays"),
        ("*(unsigned*)((char*)job.a + 2) = 0;", "misaligned"),
        ("extern __shared__ volatile unsigned words[]; words[lane] = 1;", "outside shared memory"),
        ("if (lane > 3) job.a[lane] = __ballot_sync(~0u, job.a[0]);", "lanes of a warp do not converge"),
        ("if (lane % 2) job.a[0] = __ballot_sync(~0u, 1); else __syncwarp();", "lanes of a warp do not converge"),
        ("if (lane < 32) __syncthreads();", "warps of a block do not converge"),
        ("job.a[lane] = __ballot_sync(1, job.a[lane]);", "not in its own member mask"),
        ("job.a[lane] = __shfl_sync(lane & 16 ? 0xFFFF0000 : 0xFFFF, lane, 0);", "outside the member mask"),
        ("job.a[lane] = 1; __syncthreads(); job.a[lane] = __ldg(job.a + (lane ^ 1));", "ld.global.nc reads memory"),
    ],
)
def test_undefined_behavior_is_a_fault(body, message):
    with expect_fault(message):
        interpret(body, np.zeros(64, np.uint32), thread_count=64)


@pytest.mark.parametrize("c_type", ["unsigned char", "unsigned", "uint4"])
def test_only_a_barrier_lets_a_lane_read_the_store_of_another_lane(c_type):
    def exchange(between, distance):
        source, copy, result = np.arange(128, dtype=np.uint32), np.zeros(128, np.uint32), np.zeros(128, np.uint32)
        body = f"""(({c_type}*)job.b)[lane] = (({c_type}*)job.a)[lane];
            {between}; asm volatile("" ::: "memory");
            (({c_type}*)job.c)[lane] = (({c_type}*)job.b)[lane ^ {distance}];"""
        interpret(body, source, copy, result)
        assert result.any()

    shuffle = "job.a[0] = __shfl_sync(~0u, lane, 0)"  # the lanes converge, but no memory is ordered
    exchange("__syncwarp()", distance=1)
    exchange(shuffle, distance=0)
    with expect_fault("no bar.warp.sync"):
        exchange(shuffle, distance=1)


@pytest.mark.parametrize(("barrier", "has_race"), [("__syncwarp()", True), ("__syncthreads()", False)])
def test_missing_block_barrier_changes_the_result(barrier, has_race):
    written, observed = np.zeros((2, 16 * 64), np.uint32)
    body = f"const unsigned i = blockIdx.x * 64 + lane; job.a[i] = 1; {barrier}; job.b[i] = job.a[i ^ 32];"
    interpret(body, written, observed, thread_count=64, block_count=16)
    assert observed.all() != has_race


@pytest.mark.parametrize(
    "increment",
    [
        "unsigned seen = *job.a; __syncwarp(); *job.a = seen + 1; __syncwarp();",
        "if (lane == 0) *(volatile unsigned*)job.a += 1;",
    ],
    ids=["at collectives", "at strong accesses"],
)
def test_warps_interleave(increment):
    counter = np.zeros(1, np.uint32)
    interpret(f"for (int i = 0; i < 100; i++) {{ {increment} }}", counter, block_count=8)
    assert 0 < counter[0] < 800


def test_instructions_are_counted_once_for_each_warp():
    body, words = "job.a[lane] = __shfl_sync(~0u, lane, 3);", np.zeros(64, np.uint32)
    launch = interpret(body, words, thread_count=64, block_count=5, detects_races=False)
    statements = compile_body(body, 1).decode().rpartition("{")[2].split(";")[:-1]
    instruction_count = sum(not statement.strip().startswith(".") for statement in statements)
    assert (launch.max_block_instructions, launch.instruction_count) == (2 * instruction_count, 10 * instruction_count)

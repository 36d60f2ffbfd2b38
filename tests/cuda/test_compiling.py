"""Every kernel becomes a cubin for each architecture, with the instructions that exactness and speed depend on."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudbscan import kernels
from gpudbscan.devices import binaries, cache
from gpudbscan.kernels import formulas
from gpudbscan.kernels.dense import components, projection, verification
from gpudbscan.kernels.runtime import cuda_launch, lanes
from gpudbscan.kernels.runtime.binding import narrow_variant
from gpudbscan.kernels.runtime.records import WORD_BYTES, get_word_types
from gpudbscan.kernels.runtime.variant import LINF, LP, Variant
from gpudbscan.kernels.summaries import reductions, sphere
from gpudbscan.kernels.tree import assignment, cores, counting, filling, linking
from tests import emulation

ARCHITECTURES = 75, 80, 90, 120
DEFAULT_VARIANT = Variant(dim=2, real="float32", dtype_code=1, query_dtype_code=1)


def find_all_stages():
    names = [module.name for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    modules = [importlib.import_module(name) for name in names if not re.search(r"\.(cpu|cuda)_", name)]
    functions = {function for module in modules for _, function in inspect.getmembers(module, inspect.isfunction)}
    return sorted((function for function in functions if (function.__doc__ or "").startswith("Stage")), key=repr)


def choose_variant(stage):
    if stage is counting.estimate_tile_cost:  # the planner runs a trial only on wide rows
        return DEFAULT_VARIANT._replace(dim=0)
    return Variant(dim=2) if stage.__module__ == assignment.__name__ else DEFAULT_VARIANT


KERNELS = [(stage, choose_variant(stage)) for stage in find_all_stages()]
KERNELS += [
    (cuda_launch.mark_candidates, Variant()),
    (cores.find_cores, Variant(norm=LP, periodic=True, weighted=True)),
    (verification.verify_candidates, Variant(norm=LINF, periodic=True, dtype_code=2, query_dtype_code=9)),
    (filling.fill_tile, Variant(dim=3, dtype_code=2)),
]


@pytest.fixture(autouse=True)
def compilers():
    emulation.require_compilers()


def get_ptx(stage, variant=DEFAULT_VARIANT, architecture=90):
    return binaries.get_ptx(stage, narrow_variant(stage, variant), architecture).decode()


def test_every_primitive_has_a_cuda_version():
    from gpudbscan.kernels.runtime.cuda_entry import import_numba_cuda

    with import_numba_cuda():
        from gpudbscan.kernels.runtime import cuda_lanes
    primitives = {name for name, _ in inspect.getmembers(lanes, inspect.isfunction) if not name.startswith("_")}
    assert primitives <= set(vars(cuda_lanes))
    assert {cores.find_cores, verification.verify_candidates, projection.pack_row} <= set(find_all_stages())


@pytest.mark.parametrize(("stage", "variant"), KERNELS, ids=[stage.__name__ for stage, _ in KERNELS])
def test_a_kernel_assembles_without_local_memory(stage, variant):
    for architecture in ARCHITECTURES:
        ptx = get_ptx(stage, variant, architecture)
        cubin, log = binaries.assemble(ptx.encode(), architecture, "-Xptxas=-v", "-verbose", "-no-cache")
        assert cubin.startswith(b"\x7fELF") and f".text.{stage.__name__}\0".encode() in cubin
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}, log
        assert f"{stage.__name__}_param_0[{WORD_BYTES * (2 + len(get_word_types(stage)))}]" in ptx


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("stage", [cores.find_cores, linking.link_subtrees])
def test_searching_and_linking_fit_in_64_registers_on_sm_90(stage, dim):
    ptx = get_ptx(stage, DEFAULT_VARIANT._replace(dim=dim))
    log = binaries.assemble(ptx.encode(), 90, "-Xptxas=-v", "-verbose", "-no-cache")[1]
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64 and " 0 bytes spill stores" in log, log


def test_the_filter_uses_tensor_cores_from_sm_80_on():
    assert "mma.sync" not in get_ptx(cuda_launch.mark_candidates, architecture=75)
    assert get_ptx(cuda_launch.mark_candidates, architecture=80).count("mma.sync.aligned.m16n8k16") == 32


@pytest.mark.parametrize("stage", [cores.find_cores, counting.count_neighbors, linking.link_subtrees])
def test_float32_lanes_are_not_promoted(stage):
    """Float64 belongs to the defining test alone, which ends in no ballot."""
    ptx = get_ptx(stage)
    ballot_predicates = re.findall(r"vote\.sync\.ballot\.b32\s+%r\d+, (%p\d+)", ptx)
    comparison_types = {result: kind for kind, result in re.findall(r"setp\.\w+\.(\w+)\s+(%p\d+)", ptx)}
    assert "f32" in map(comparison_types.get, ballot_predicates) and "f64" not in map(
        comparison_types.get, ballot_predicates
    )


@pytest.mark.parametrize(
    ("stage", "variant"),
    [
        (formulas.measure_pairs, DEFAULT_VARIANT),
        (verification.verify_candidates, DEFAULT_VARIANT),
        (cores.find_cores, Variant(dim=2)),
        (filling.fill_tile, DEFAULT_VARIANT),
        (reductions.sum_offsets, Variant(dim=2, dtype_code=1)),
        (reductions.find_nearest_rows, Variant(dim=2, dtype_code=1)),
        (sphere.project_rows, Variant(dtype_code=1)),
    ],
)
def test_the_defining_arithmetic_cannot_fuse(stage, variant):
    """The assembler may fuse a plain `mul` with an addition, but never a `mul.rn`."""
    ptx = get_ptx(stage, variant)
    assert "mul.rn.f64" in ptx and "fma.rn.f64" not in ptx and ".ftz" not in ptx
    for product in re.findall(r"mul\.f64\s+(%fd\d+)", ptx):
        assert not re.search(rf"(add|sub)\.f64\s[^;]*{product}\b", ptx)


@pytest.mark.parametrize("stage", [components.join_edges, linking.link_subtrees])
def test_the_union_find_is_read_and_written_atomically(stage):
    ptx = get_ptx(stage)
    assert all(access in ptx for access in ("ld.relaxed.gpu", "st.relaxed.gpu", "atom.relaxed.gpu.global.cas"))


def test_a_compile_error_gives_the_compilers_message():
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        binaries.compile_cuda("__global__ void broken() { nonsense(); }", 75)


def test_a_warm_process_loads_no_compiler():
    cubin = binaries.get_cubin(components.write_component_ids, Variant(), 90)
    script = (
        "import sys; from gpudbscan.devices import binaries; from gpudbscan.kernels.dense import components;"
        "from gpudbscan.kernels.runtime import variant;"
        "print(len(binaries.get_cubin(components.write_component_ids, variant.Variant(), 90)),"
        "any(name in sys.modules for name in ('numba', 'cuda.bindings.nvjitlink')))"
    )
    root = Path(__file__).parents[2]
    completed = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True)
    assert completed.stdout.split() == [str(len(cubin)), "False"]


@pytest.mark.parametrize("corrupt", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_corrupt_cache_file_is_rebuilt(monkeypatch, tmp_path, corrupt):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert (
        cache.load_or_build("kernel", lambda: b"first") == cache.load_or_build("kernel", lambda: b"unused") == b"first"
    )
    (path,) = tmp_path.rglob("kernel")
    path.write_bytes(corrupt(path.read_bytes()))
    assert (
        cache.load_or_build("kernel", lambda: b"second")
        == cache.load_or_build("kernel", lambda: b"unused")
        == b"second"
    )


def test_nothing_depends_on_a_writable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert cache.load_or_build("kernel", lambda: b"made") == b"made"

"""Compile GPU kernels from source to PTX, and from PTX to a cubin.

Both are cached on disk, so that a later process loads no compiler. Nothing here needs a GPU or its driver.
"""

import hashlib
import re
import sys
from functools import cache
from importlib.metadata import version
from typing import Any

from gpudbscan.devices.cache import load_or_build
from gpudbscan.kernels.runtime import binding
from gpudbscan.kernels.runtime.cuda_launch import (
    CUDA_C_THREADS_PER_BLOCK,
    MIN_ARCHITECTURE,
    MIN_TENSOR_CORE_ARCHITECTURE,
)
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant

FILTER_SOURCE_PATH = binding.KERNELS_DIRECTORY / "dense" / "filter.cu"
# The searches fit in 64 registers here. On other architectures that limit makes them spill, so it is lifted.
REGISTER_LIMIT_ARCHITECTURE = 90


@cache
def get_toolchain_digest() -> str:
    """Hash the CUDA packages: environments share the cache directory, and their binaries may be incompatible."""
    identity = sys.prefix, version("numba-cuda"), version("cuda-bindings")
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


def compile_cuda(source: str, architecture: int) -> bytes:
    """Compile CUDA C++ to PTX."""
    from cuda.bindings import nvrtc

    def check_status(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    program = check_status(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"-std=c++17", b"-arch=compute_%d" % architecture])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(check_status(*nvrtc.nvrtcGetProgramLogSize(program)))
            check_status(*nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed with {status.name}: {log[:-1].decode()}")
        ptx = bytearray(check_status(*nvrtc.nvrtcGetPTXSize(program)))
        check_status(*nvrtc.nvrtcGetPTX(program, ptx))
        return bytes(ptx[:-1])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assemble(ptx: bytes, architecture: int, *extra_options: str) -> tuple[bytes, str]:
    """Assemble PTX, and return the cubin and the assembler's log."""
    from cuda.bindings import nvjitlink

    options = [f"-arch=sm_{architecture}", *extra_options]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "kernel.ptx")
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
        return bytes(cubin), log.decode()
    finally:
        nvjitlink.destroy(linker)


def get_module_name(stage: Stage, variant: Variant) -> str:
    return (
        f"filter_{binding.get_source_version('dense')}"
        if stage in CUDA_C_THREADS_PER_BLOCK
        else binding.get_kernel_name(stage, variant)
    )


def get_ptx(stage: Stage, variant: Variant, architecture: int) -> bytes:
    """Return PTX with a kernel of the stage's name, for a narrowed variant."""
    target = (
        MIN_TENSOR_CORE_ARCHITECTURE
        if stage in CUDA_C_THREADS_PER_BLOCK and architecture >= MIN_TENSOR_CORE_ARCHITECTURE
        else MIN_ARCHITECTURE
    )

    def build_ptx() -> bytes:
        if stage in CUDA_C_THREADS_PER_BLOCK:
            return compile_cuda(FILTER_SOURCE_PATH.read_text("utf-8"), target)
        from gpudbscan.kernels.runtime.cuda_entry import compile_stage

        return compile_stage(stage, variant).encode()

    ptx = load_or_build(f"cuda-{get_toolchain_digest()}/{get_module_name(stage, variant)}.{target}.ptx", build_ptx)
    if stage in CUDA_C_THREADS_PER_BLOCK or architecture == REGISTER_LIMIT_ARCHITECTURE:
        return ptx
    return re.sub(rb"\.minnctapersm \d+", b".minnctapersm 1", ptx)  # the launch bound that limits the registers


def get_cubin_name(stage: Stage, variant: Variant, architecture: int) -> str:
    return f"cuda-{get_toolchain_digest()}/{get_module_name(stage, variant)}.{architecture}.cubin"


def get_cubin(stage: Stage, variant: Variant, architecture: int) -> bytes:
    name = get_cubin_name(stage, variant, architecture)
    return load_or_build(name, lambda: assemble(get_ptx(stage, variant, architecture), architecture)[0])

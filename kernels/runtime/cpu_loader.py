"""Describe the target processor, and load a kernel's object file. Importing this loads LLVM, but not Numba."""

import ctypes
import hashlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding as llvm

ENTRY_NAME = "run_batches"  # the one symbol that a kernel's object file exports
PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@cache
def get_processor() -> tuple[str, str]:
    """Return LLVM's name and feature list for the processor: the host's, unless Numba's variables name another."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if name:
        return name, features or ""
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every platform; the name then implies them
            features = ""
    return llvm.get_host_cpu_name(), features


@cache
def get_target_digest() -> str:
    """Hash what an object file depends on besides the kernels' sources."""
    identity = llvm.get_process_triple(), get_processor(), llvmlite.__version__
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


def create_target_machine() -> Any:
    """Use the relocation and code models that LLVM's run-time linker needs, as Numba does."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target, (name, features) = llvm.Target.from_triple(llvm.get_process_triple()), get_processor()
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def load_object_code(object_code: bytes) -> Callable[..., int]:
    """Return the kernel's `cpu_entry.run_batches`, which runs without the GIL."""
    target_machine = create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY_NAME)
    engine.detach()  # never free the machine code: a daemon thread may run it until the process ends
    return PROTOTYPE(address)

"""Turn a stage, written once in plain Python, into a function that one device's compiler can inline.

The stage and everything it calls are copied with other globals: each primitive of `lanes` becomes the device's own, and
each constant of `variant` takes its value.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gpudbscan.kernels.runtime import lanes
from gpudbscan.kernels.runtime.records import Stage, get_element_type, get_word_types
from gpudbscan.kernels.runtime.variant import Variant

KERNELS_DIRECTORY = Path(__file__).parents[1]
KERNELS_PACKAGE = __name__.removesuffix("runtime.binding")


@cache
def get_source_version(subpackage: str | None = None) -> str:
    """Hash the sources that the kernels of `subpackage` can depend on, or all kernel sources if it is None.

    Compilers' own caches miss a change in a file that a kernel only calls into. A subpackage imports only from
    itself, from `runtime` and from the top-level modules; import-linter checks that.
    """
    patterns = ["**/*"] if subpackage is None else ["*", "runtime/*", f"{subpackage}/*"]
    paths = {path for pattern in patterns for path in KERNELS_DIRECTORY.glob(pattern) if path.suffix in (".py", ".cu")}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def find_callees(function: Any) -> dict[str, FunctionType]:
    """Return the kernel functions and declared primitives that `function` refers to, by name."""
    referenced = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {
        name: value
        for name, value in referenced.items()
        if isinstance(value, FunctionType)
        and value.__module__.startswith(KERNELS_PACKAGE)
        and not hasattr(value, "is_primitive")
    }


@cache
def find_variant_fields(function: Any) -> frozenset[str]:
    """Return the fields of `Variant` whose constants `function` reads, directly or through its callees."""
    direct_fields = {field for field in Variant._fields if field.upper() in function.__code__.co_names}
    return frozenset(direct_fields).union(*map(find_variant_fields, find_callees(function).values()))


def restrict_variant(variant: Variant, fields: frozenset[str]) -> Variant:
    return Variant(**{field: getattr(variant, field) for field in fields})


def narrow_variant(stage: Stage, variant: Variant) -> Variant:
    """Return `variant` with defaults in the fields that make no difference to `stage`."""
    has_real_arrays = "REAL" in map(get_element_type, get_word_types(stage))
    return restrict_variant(variant, find_variant_fields(stage) | ({"real"} if has_real_arrays else set()))


def get_kernel_name(function: Any, variant: Variant) -> str:
    subpackage = function.__module__.removeprefix(KERNELS_PACKAGE).partition(".")[0]
    return "_".join(map(str, (function.__name__, *variant, get_source_version(subpackage))))


def copy_function(function: Any, name: str, replacements: dict[str, Any]) -> FunctionType:
    """Return a copy of `function` called `name`, in which the globals `replacements` take precedence."""
    copy = FunctionType(function.__code__, function.__globals__ | replacements, name)
    copy.__qualname__ = name
    return copy


@cache
def bind_function(function: Any, variant: Variant, device_lanes: ModuleType) -> Callable[..., Any]:
    """Return `function` as a device function of `device_lanes`, which is `cpu_lanes` or `cuda_lanes`."""
    if function.__module__ == lanes.__name__:
        return getattr(device_lanes, function.__name__)
    replacements = {field.upper(): value for field, value in variant._asdict().items()}
    replacements |= {"REAL": getattr(np, variant.real), "LANES_ARE_THREADS": device_lanes.LANES_ARE_THREADS}
    replacements["count_upwards"] = device_lanes.count_upwards
    for name, callee in find_callees(function).items():
        replacements[name] = bind_function(callee, restrict_variant(variant, find_variant_fields(callee)), device_lanes)
    copy = copy_function(function, get_kernel_name(function, variant), replacements)
    # Numba refuses a global called `range`, so the code refers to the device's version under another name.
    names = tuple("count_upwards" if name == "range" else name for name in copy.__code__.co_names)
    copy.__code__ = copy.__code__.replace(co_names=names)
    return device_lanes.compile_device_function(copy)

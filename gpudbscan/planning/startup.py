"""Choose between a device's kernels and a slower fallback that needs no start-up. Both give the same result.

A process takes the fallback until its time there, with the current call's, would have paid for starting the device.
That is the ski-rental rule: it never spends more than twice the optimum. From then on each call tries the kernels.
If it reaches one that is not compiled, it hands that to the background compiler and takes the fallback, unless the
fallback would outlast compiling. So nothing here knows which kernels a call needs.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter

from gpudbscan.devices import process_state
from gpudbscan.devices.compilation import KernelNotCompiledError, KernelRequest, WarmUpRequest, may_compile
from gpudbscan.progress import DeadlineExceededError, Progress


def run_or_fall_back[T](
    device_kind: str,
    run: Callable[[], T],
    fall_back: Callable[[], T],
    fallback_seconds: float,
    *,
    relative_compile_cost: float = 1.0,
    describe_warm_up: Callable[[], WarmUpRequest | None] | None = None,
    progress: Progress | None = None,
) -> T:
    """Return the result of `run` or of `fall_back`. `run` may be abandoned at any launch.

    `device_kind` is a key of `startup_costs`, `fallback_seconds` is the predicted time of `fall_back`, and
    `relative_compile_cost` compares the kernels of `run` with those of a fit. The request from `describe_warm_up` lets
    the background compiler continue past the missing kernel without waiting for the next call. With the
    `progress` that `fall_back` reports to, a fallback that does outlast compiling is abandoned for `run`.
    """
    state = process_state.current
    costs = state.startup_costs[device_kind]
    if fallback_seconds < costs.per_call:
        return fall_back()
    total_seconds = state.fallback_seconds.get(device_kind, 0.0) + fallback_seconds - costs.per_call
    if total_seconds < costs.loading and device_kind not in state.started_device_kinds:
        state.fallback_seconds[device_kind] = total_seconds
        return fall_back()

    # Without a background compiler, the ski-rental rule decides when to compile too.
    avoidable_seconds = fallback_seconds if state.compiles_in_background else total_seconds
    compile_seconds = relative_compile_cost * costs.compiling
    state.started_device_kinds.add(device_kind)
    token = may_compile.set(avoidable_seconds >= compile_seconds)
    try:
        return run()
    except KernelNotCompiledError as error:
        if state.compiles_in_background:
            request_kernels(error.requests, describe_warm_up() if describe_warm_up else None)
    finally:
        may_compile.reset(token)

    state.fallback_seconds[device_kind] = total_seconds
    if progress is None:
        return fall_back()
    progress.deadline = perf_counter() + compile_seconds
    try:
        with suppress(DeadlineExceededError):
            return fall_back()
    finally:
        progress.deadline = math.inf
    return run()


def request_kernels(requests: Sequence[KernelRequest], warm_up: WarmUpRequest | None) -> None:
    from gpudbscan.devices.background import background_compiler

    background_compiler.submit([*requests, warm_up] if warm_up else requests, requests[0].entry_name)

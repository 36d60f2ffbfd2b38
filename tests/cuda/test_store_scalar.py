"""`store_scalar` needs a warp barrier on each side of its store, and the interpreter detects the loss of either."""

import re

import numpy as np
import pytest

from gpudbscan.kernels.runtime import cuda_launch
from gpudbscan.kernels.runtime.lanes import LANES, load, reduce_sum, splat, store, store_scalar
from gpudbscan.kernels.runtime.records import Int32s
from gpudbscan.kernels.runtime.variant import Variant
from tests import emulation

ITEM_COUNT = 16
WARP_BARRIER = r"bar\.warp\.sync[^;]*;"


def increment_counter(item: int, counters: Int32s, values: Int32s) -> None:
    store_scalar(counters, item, counters[item] + 1)
    total = reduce_sum(load(values, item * LANES))  # it reconverges the warp, but orders no memory
    store(values, item * LANES, splat(counters[item] + total))


@pytest.fixture(scope="module")
def ptx():
    emulation.require_emulator()
    from gpudbscan.kernels.runtime.cuda_entry import compile_stage

    return compile_stage(increment_counter, Variant())


def interpret_stage(ptx):
    from tests.emulation.ptx import Kernel

    counters, values = np.arange(ITEM_COUNT, dtype=np.int32), np.ones((ITEM_COUNT, LANES), np.int32)
    parameters = np.array([0, ITEM_COUNT, counters.ctypes.data, values.ctypes.data], np.int64).tobytes()
    dimensions = cuda_launch.get_launch_dimensions(increment_counter, ITEM_COUNT)
    Kernel(ptx, "increment_counter").launch(*dimensions, parameters, [counters, values])
    return values


def test_emulated_lanes_all_read_the_stored_value(ptx):
    assert (interpret_stage(ptx) == np.arange(ITEM_COUNT)[:, None] + 1 + LANES).all()


@pytest.mark.parametrize("index", [0, 1], ids=["before the store", "after the store"])
def test_emulated_dropped_barrier_is_a_fault(ptx, index):
    from tests.emulation.ptx import KernelFault

    barrier = list(re.finditer(WARP_BARRIER, ptx))[index]
    with pytest.raises(KernelFault, match=r"no bar\.warp\.sync"):
        interpret_stage(ptx[: barrier.start()] + ptx[barrier.end() :])

"""The primitives that stages are written in.

A stage processes one item with 32 lanes: a SIMD vector on the CPU, a warp on a GPU. Scalars and masks are *uniform*,
that is, equal in every lane; only `Lanes` values differ. Arithmetic and comparisons work lane by lane, and accept a
scalar on either side.

A `Mask` has one bit for each lane, and each device picks its width: an int64 on the CPU, 32 bits on a GPU. It supports
the bitwise operators, shifts, `==`, `!=`, truth tests, `-mask` and `mask - 1`, and an integer that it is combined with
becomes a mask.

A `range` must have a positive step.

The functions here are declarations. `binding` replaces each with its namesake in `cpu_lanes` or `cuda_lanes`.

A warp stays converged if a stage follows these rules:

1. No `if` or `while` tests a `Lanes` value: use `ballot` or `select`.
2. A word that other items modify during the launch is read with `atomic_load`. A `load` of it may be stale, and so
   only serves to skip work.
3. A scalar that the item also reads is written with `store_scalar` or an atomic. Any other may be assigned.
4. In a *per-lane loop*, over `distribute_range` or `get_own_lanes`, each lane runs independently. It assigns to arrays
   directly and uses the `lane_` atomics. It calls nothing that involves other lanes, and until the next `sync_lanes` or
   `store_scalar` it reads only what it wrote itself.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import Any

import numpy as np

LANES = 32

Lanes = Any  # 32 numbers of one type
Mask = int
Pointer = Any  # the first element of a flat array; unchecked
int64: Any = np.int64  # what the compilers make of `int`

LANES_ARE_THREADS = False  # `binding` sets it: True on a GPU, where a per-lane loop costs one iteration


def to_mask(value: int) -> Mask:
    """Convert an integer below 2**32 to a mask."""


def to_int32(mask: Mask) -> int:
    """Convert a mask to an int32, to combine it with int32 lanes."""


def to_index(value: int) -> int:
    """Convert an integer that fits an int32 to the device's fastest index type. Arithmetic on it has 64 bits."""


def make_state[T: tuple[Any, ...]](fields: T) -> Any:
    """Copy a named tuple into a mutable local record, which is passed by reference and lives in registers.

    Each field keeps the type of its initial value.
    """


def copy_opaque[T](record: T) -> T:
    """Copy a record so that nothing computed from the copy can be hoisted above this call.

    A rarely taken branch uses it to keep its set-up out of the registers of the enclosing loops.
    """


def prevent_hoisting(index: int) -> int:
    """Return an int32 so that, on a GPU, loads that depend on it stay in their loop and hold no outer registers."""


def load(array: Pointer, index: int) -> Lanes:
    """Read the 32 elements from `index` on."""


def load_invariant(array: Pointer, index: int) -> Lanes:
    """`load` of elements that nothing writes during the launch, so that the compiler may reuse the values."""


def read_invariant(array: Pointer, index: int) -> Any:
    """`array[index]`, for an element that nothing writes during the launch."""


def store(array: Pointer, index: int, values: Lanes) -> None:
    """Write 32 elements from `index` on."""


def splat(value: Any) -> Lanes:
    """Return `value` in every lane."""


def select(mask: Mask, chosen: Lanes, others: Any) -> Lanes:
    """Return `chosen` in the lanes of `mask`, and `others` (lanes or a scalar) in the rest."""


def replace_lane(values: Lanes, lane: int, value: Any) -> Lanes:
    """Return `values` with the scalar `value` in one lane."""


def set_bit_where(condition: Lanes, words: Lanes, bit: int) -> Lanes:
    """Return the int32 `words`, with bit number `bit` set in the lanes in which `condition` holds."""


def broadcast_lane(values: Lanes, lane: int) -> Any:
    """Return one lane's value as a uniform scalar."""


def make_uniform(value: Any) -> Any:
    """Return the first lane's copy of a scalar that the lanes computed independently."""


def ballot(condition: Lanes) -> Mask:
    """Return the mask of the lanes in which `condition` holds."""


def reduce_min(values: Lanes) -> Any:
    """Return the minimum of the 32 values."""


def reduce_max(values: Lanes) -> Any:
    """Return the maximum of the 32 values."""


def reduce_sum(values: Lanes) -> Any:
    """Return the sum of 32 integers."""


def maximum(x: Lanes, y: Any) -> Lanes:
    """Return the maximum in the type of `x`, which may be a scalar if `y` is. A NaN `x` gives `y`."""


def minimum(x: Lanes, y: Any) -> Lanes:
    """Return the minimum in the type of `x`, which may be a scalar if `y` is. A NaN `x` gives `y`."""


def absolute(x: Any) -> Any:
    """Return the absolute value of a float or of float lanes."""


def multiply(x: Any, y: Any) -> Any:
    """Multiply floats or float lanes. A float64 product is rounded by itself, and never fused with an addition."""


def power(x: Any, p: float) -> Any:
    """Apply the math library's `pow` to a float64 or to float64 lanes."""


def estimate_sqrt(x: Any) -> float:
    """Return the square root of a normal float32, with a relative error of at most 2**-22."""


def replace_low_byte(x: Any, byte: int) -> Any:
    """Return a float, or float lanes, with `byte` as the low 8 bits of the significand."""


def get_low_byte(x: float) -> int:
    """Return the low 8 bits of a float's significand."""


def count_ones(words: Lanes) -> Lanes:
    """Count the set bits in each lane's int32."""


def popcount(mask: Mask) -> int:
    """Count the lanes of a mask."""


def find_first_lane(mask: Mask) -> int:
    """Return the lowest lane of a nonempty mask."""


def find_last_lane(mask: Mask) -> int:
    """Return the highest lane of a nonempty mask."""


def find_highest_bit(word: int) -> int:
    """Return the position of the highest set bit of a positive int64."""


def distribute_range(start: int, stop: int) -> Iterable[int]:
    """A per-lane loop over `range(start, stop)`: lane i takes `start + i`, `start + i + 32` and so on."""


def get_own_lanes(mask: Mask) -> Iterable[int]:
    """A per-lane loop over the lanes of `mask`: each lane takes its own number."""


def get_lane_value(values: Lanes, lane: int) -> Any:
    """In a per-lane loop whose variable is the lane's own number: that lane's value."""


def accumulate(partial: float, term: float) -> float:
    """In a per-lane loop: `partial + term`, where the terms may be added in any order."""


def reduce_partial_sums(partial: float) -> float:
    """After a per-lane loop: the sum of what the lanes accumulated."""


def reduce_partial_maxima(partial: float) -> float:
    """After a per-lane loop: the maximum of the lanes' own maxima."""


def reduce_partial_masks(partial: Mask) -> Mask:
    """After a per-lane loop in which each lane may have set its own bit of an empty mask: the union of those bits."""


def sync_lanes() -> None:
    """Wait for all lanes. Each then sees what the others wrote."""


def store_scalar(array: Pointer, index: int, value: Any) -> None:
    """Write one element that belongs to this item, with `sync_lanes` before and after."""


def atomic_load(array: Pointer, index: int) -> int:
    """Read an int32 that other items may be modifying."""


def fetch_add(array: Pointer, index: int, amount: int) -> int:
    """Atomically add to an int64, and return its previous value."""


def count_arrival(counters: Pointer, index: int) -> int:
    """Atomically increment an int64, and return its new value.

    The caller then sees whatever the items that arrived earlier wrote before their arrival.
    """


def lane_atomic_load(array: Pointer, index: int) -> int:
    """Read an int32 that other items may be modifying. Each lane may see a different value."""


def lane_atomic_store(array: Pointer, index: int, value: int) -> None:
    """Write, from each lane, an int32 that other items may be reading or writing."""


def lane_compare_and_swap(array: Pointer, index: int, old: int, new: int) -> bool:
    """In a per-lane loop: atomically replace an int32 or int64 if it equals `old`, and return whether it did."""


def lane_atomic_add(array: Pointer, index: int, amount: int) -> None:
    """In a per-lane loop: atomically add to an int64."""


def lane_atomic_min(array: Pointer, index: int, value: int) -> None:
    """In a per-lane loop: atomically lower an int32 or an int64 to `value`, if that is smaller."""


def prefetch(array: Pointer, index: int) -> None:
    """Hint that an element will be needed soon."""


def view(array: Pointer, dtype: type) -> Pointer:
    """Return the same memory as elements of another type."""

"""CuPy's array, on NumPy. Wherever the two differ, it is as strict as CuPy or stricter.

Each rule here follows CuPy's source, and only names that the installed CuPy has are offered.
"""

import threading
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import cupy as real_cupy
import numpy as np

POISON = 0xCB
ATOMIC_TYPES = {"add": "iIqQefd", "minimum": "iIqQfd", "maximum": "iIqQfd"}
METHODS = {  # the keywords of the methods that need no rule of their own
    **dict.fromkeys(["all", "any", "min", "max"], ("axis", "keepdims")),
    **dict.fromkeys(["argmin", "argmax", "sum", "prod", "mean"], ("axis", "dtype", "keepdims")),
    **dict.fromkeys(["ravel", "flatten", "reshape"], ("order",)),
    **dict.fromkeys(["repeat", "take", "squeeze"], ("axis",)),
    **dict.fromkeys(["transpose", "swapaxes", "nonzero"], ()),
    "astype": ("order", "copy"),
    "cumsum": ("axis", "dtype"),
    "clip": ("min", "max"),
    "partition": ("axis",),
    "view": ("dtype",),
}
VIEWS = {"reshape", "transpose", "swapaxes", "squeeze", "view"}  # these launch nothing


class State(threading.local):
    def __init__(self):
        self.devices = [0]  # the last is the current one


state = State()
host_syncs = Counter()  # by cause
operations = Counter()  # by name: the CuPy calls that compute on the GPU
copies = Counter()  # by kind: the CuPy calls that only move data to or within the GPU
busy_ordinals = set()  # the GPUs with work queued since their last synchronization
exposed_allocations = [
    weakref.WeakValueDictionary(),
    weakref.WeakValueDictionary(),
]  # allocations whose addresses were taken


def record_sync(cause, ordinal=None):
    host_syncs[cause] += 1
    busy_ordinals.discard(state.devices[-1] if ordinal is None else ordinal)


class Device:
    def __init__(self, device=None):
        self.id = state.devices[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __enter__(self):
        if not 0 <= self.id < len(exposed_allocations):
            raise real_cupy.cuda.runtime.CUDARuntimeError(101)
        state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        state.devices.pop()


def unwrap(value):
    """An operand as NumPy's. It must be a scalar, or an array on the current GPU."""
    if isinstance(value, ndarray):
        if value.ordinal != state.devices[-1]:
            raise ValueError(f"the array is on GPU {value.ordinal}, and the current one is {state.devices[-1]}")
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was passed to CuPy")
    if type(value) in (tuple, list):
        return type(value)(map(unwrap, value))
    return value


def wrap(value, ordinal=None):
    """A result as CuPy's, where even a scalar is an array."""
    if isinstance(value, tuple | list):
        return tuple(wrap(part, ordinal) for part in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if ordinal is None:
        busy_ordinals.add(ordinal := state.devices[-1])
    return ndarray(np.asarray(value), ordinal)


def compute(function, *arguments, **options):
    operations[function.__name__] += 1
    with np.errstate(all="ignore"):
        return wrap(function(*unwrap(arguments), **{name: unwrap(value) for name, value in options.items()}))


class Ufunc:
    def __init__(self, name):
        self.name, self.function = name, getattr(np, name)
        assert isinstance(getattr(real_cupy, name), real_cupy.ufunc)

    def __call__(self, *operands, out=None, dtype=None, casting="same_kind"):
        for operand in operands:
            if not isinstance(operand, ndarray | np.generic | int | float):
                raise TypeError(f"Unsupported type {type(operand)}")
        if out is None:
            return compute(self.function, *operands, dtype=dtype, casting=casting)
        compute(self.function, *operands, out=out, dtype=dtype, casting=casting)
        return out

    def at(self, array, indices, values):
        if not any(array.dtype == code for code in ATOMIC_TYPES[self.name]):
            raise TypeError(f"cupy.{self.name}.at does not take {array.dtype}")
        operations[f"{self.name}.at"] += 1
        self.function.at(unwrap(array), array.index(indices), np.asarray(unwrap(values)).astype(array.dtype))


class Pointer:
    def __init__(self, array):
        self.array, self.device_id = array.host, array.ordinal

    @property
    def ptr(self):
        owner = self.array if self.array.base is None else self.array.base
        exposed_allocations[self.device_id][id(owner)] = owner
        return self.array.ctypes.data


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host, ordinal):
        if host.dtype.kind not in "biufc" or not host.dtype.isnative:
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self.host, self.ordinal = host, ordinal

    data = property(Pointer)
    device = property(lambda self: Device(self.ordinal))
    T = property(lambda self: self.transpose())

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self.host.flags.c_contiguous, f_contiguous=self.host.flags.f_contiguous)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides"):
            return getattr(self.host, name)
        if name not in METHODS:
            raise AttributeError(f"CuPy's array has no {name}, or tests/emulation does not implement it")
        return partial(self.call, name)

    def call(self, name, *arguments, **options):
        assert hasattr(real_cupy.ndarray, name)
        if unknown := set(options) - set(METHODS[name]):
            raise TypeError(f"CuPy's {name} takes no {unknown}")
        if name == "astype" and not options.get("copy", True):
            converted = unwrap(self).astype(*arguments, **options)
            operations[name] += converted is not self.host
            return wrap(converted)
        if name in VIEWS:
            return wrap(getattr(self.host, name)(*arguments, **options), self.ordinal)
        result = compute(getattr(np.ndarray, name), self, *arguments, **options)
        if name == "nonzero":
            record_sync(name)
        return result

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        assert method == "__call__"
        return Ufunc(ufunc.__name__)(*operands, **options)

    def __dlpack__(self, **options):
        raise BufferError("no other library can read an emulated GPU's memory")

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __reduce__(self):
        return wrap, (self.get(),)

    def __repr__(self):
        return repr(self.host)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def get(self):
        assert self.ordinal == state.devices[-1] or self.ordinal not in busy_ordinals, (
            "get() uses the current GPU's stream"
        )
        record_sync("get", self.ordinal)
        return self.host.copy()

    def set(self, source, stream=None):
        """With a stream the copy is asynchronous: it reads `source` only when the host waits for it."""
        assert isinstance(source, np.ndarray) and (source.dtype, source.shape) == (self.dtype, self.shape)
        copies["upload"] += 1
        if stream is None:
            self.host[...] = source
        else:
            stream.pending_copies.append((self.host, source))

    def copy(self, order="C"):
        """Copy to the current GPU, from any GPU."""
        if self.ordinal != state.devices[-1] and self.ordinal in busy_ordinals:
            raise AssertionError("a copy between GPUs does not wait for the source GPU's work")
        copies["copy"] += 1
        return wrap(self.host.copy(order))

    def fill(self, value):
        copies["fill"] += 1
        unwrap(self).fill(unwrap(value))

    def sort(self, axis=-1, kind=None):
        if not self.host.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        compute(np.ndarray.sort, self, axis, check_sort_kind(kind))

    def argsort(self, axis=-1, kind=None):
        return compute(np.argsort, self, axis, check_sort_kind(kind))

    def index(self, key):
        """An index may come from the host. One out of range is an error here, where CuPy would wrap it around."""
        parts = [
            part if isinstance(part, np.ndarray) else unwrap(part) for part in (key if type(key) is tuple else [key])
        ]
        arrays = [part for part in parts if isinstance(part, np.ndarray | list)]
        if arrays:
            unwrap(self)
        if any(np.asarray(part).dtype == bool for part in arrays):
            record_sync("mask")
        return tuple(parts)

    def __getitem__(self, key):
        key = self.index(key)
        if any(isinstance(part, np.ndarray | list) for part in key):
            copies["gather"] += 1
        return wrap(self.host[key if any(part is ... for part in key) else (*key, ...)], self.ordinal)

    def __setitem__(self, key, value):
        key, value, target = self.index(key), unwrap(value), unwrap(self)
        busy_ordinals.add(self.ordinal)
        copies["assign"] += 1
        with np.errstate(all="ignore"):
            if any(isinstance(part, np.ndarray) and part.dtype != bool for part in key) and np.ndim(value):
                target[key] = value
                if not np.array_equal(target[key], np.broadcast_to(value, target[key].shape).astype(self.dtype), True):
                    raise AssertionError("in CuPy, which of several writes to one element wins is undefined")
            else:
                target[key] = value


def check_sort_kind(kind):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return "stable"


def define_operators():
    binary = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide", "floordiv": "floor_divide"}
    binary |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
    binary |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
    others = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
    others |= {"ne": "not_equal", "neg": "negative", "abs": "absolute", "invert": "invert"}
    for name, ufunc in (binary | others).items():
        setattr(ndarray, f"__{name}__", lambda *operands, ufunc=Ufunc(ufunc): ufunc(*operands))  # noqa: B008
    for name, ufunc in binary.items():
        setattr(ndarray, f"__r{name}__", lambda x, y, ufunc=ufunc: Ufunc(ufunc)(y, x))
        setattr(ndarray, f"__i{name}__", lambda x, y, ufunc=ufunc: Ufunc(ufunc)(x, y, out=x))
    for name in "__int__", "__float__", "__bool__", "__format__", "item", "tolist":  # CuPy has no __index__
        setattr(ndarray, name, lambda self, *arguments, name=name: getattr(self.get(), name)(*arguments))


define_operators()

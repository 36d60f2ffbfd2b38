"""Convert other libraries' arrays and tables to ours, and results back to the input's array type.

Inside the package an array is NumPy's or CuPy's, and sparse input is SciPy's CSR. No library is imported here that
the input does not come from.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from gpudbscan.inputs.upload import upload_array

Array = Any  # NumPy's or CuPy's
DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged
HOST_BLOCK_ELEMENTS = 1 << 18  # about a core's cache
GPU_BLOCK_ELEMENTS = 1 << 26  # enough to hide the latency of a launch


def is_library_instance(value: Any, library: str, class_name: str) -> bool:
    """`isinstance`, without importing `library`."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name, ()))


def is_sparse(X: Any) -> bool:
    return type(X) is not np.ndarray and "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(X)


def is_sparse_on_gpu(X: Any) -> bool:
    return "cupyx.scipy.sparse" in sys.modules and sys.modules["cupyx.scipy.sparse"].issparse(X)


def is_on_gpu(X: Any) -> bool:
    return type(X) is not np.ndarray and is_library_instance(X, "cupy", "ndarray")


def get_array_module(X: Array) -> ModuleType:
    """NumPy or CuPy, whichever `X` belongs to."""
    return sys.modules["cupy"] if is_on_gpu(X) else np


def import_cupy() -> ModuleType:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise TypeError(
            "X is on a GPU, and reading it there needs CuPy; in a clone of gpudbscan, "
            'pip install ".[cuda13]" or ".[cuda12]", or move X to the CPU'
        ) from error


def get_gpu_ordinal(X: Any) -> int | None:
    """The ordinal of the GPU that any library's dense array is on; None on the host."""
    if is_library_instance(X, "torch", "Tensor"):
        return X.device.index if X.is_cuda else None
    if not hasattr(X, "__dlpack_device__") or is_library_instance(X, "pyarrow", "Array"):
        return None
    device_type, ordinal = X.__dlpack_device__()
    return int(ordinal) if device_type in DLPACK_CUDA_DEVICE_TYPES else None


def get_current_gpu() -> int | None:
    """The ordinal that this thread has selected; None for GPU 0, on which every new thread starts."""
    with suppress(KeyError, RuntimeError):
        return sys.modules["cupy"].cuda.runtime.getDevice() or None
    return None


@contextmanager
def use_gpu(ordinal: int | None) -> Iterator[None]:
    """Make a GPU current. Restoring the previous one creates its context; a failure of that must not lose a result."""
    device = (nullcontext if ordinal is None else import_cupy().cuda.Device)(ordinal)
    device.__enter__()
    try:
        yield
    finally:
        with suppress(RuntimeError):
            device.__exit__(None, None, None)


def to_array(X: Any) -> Array:
    """`X` as a NumPy, CuPy or SciPy array, on its own device, and without a copy if its library allows."""
    if type(X) is np.ndarray or is_on_gpu(X) or is_sparse(X):
        return X
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        return np.ma.filled(X.astype(np.float64), np.nan)
    if is_library_instance(X, "torch", "Tensor"):
        X = X.detach()
        X = X.float() if X.dtype == sys.modules["torch"].bfloat16 else X
        if X.is_cuda:
            return convert_torch_cuda_tensor(X)
        return X.numpy(force=True)
    if is_sparse_on_gpu(X):
        with use_device_of(X.data):
            return X.get()
    if is_library_instance(X, "pandas", "DataFrame") and all(dtype.kind in "biuf" for dtype in X.dtypes):
        has_numpy_numbers = all(isinstance(dtype, np.dtype) and dtype.kind != "b" for dtype in X.dtypes)
        return X.to_numpy() if has_numpy_numbers else X.to_numpy(np.float64, na_value=np.nan)
    if is_library_instance(X, "pyarrow", "ChunkedArray"):
        return np.asarray(decode_arrow_dictionary(X))
    if (ordinal := get_gpu_ordinal(X)) is not None:
        with use_gpu(ordinal):
            return import_cupy().from_dlpack(X)
    if hasattr(X, "__dlpack_device__") and not hasattr(X, "__array__"):
        return np.from_dlpack(X)
    return np.asarray(X)


def decode_arrow_dictionary(column: Any) -> Any:
    """`column` without dictionary encoding. Arrow converts a null in such a ChunkedArray to some other row's value."""
    is_encoded = is_library_instance(column.type, "pyarrow", "DictionaryType")
    return column.cast(column.type.value_type) if is_encoded else column


def convert_torch_cuda_tensor(X: Any) -> Array:
    """DLPack makes CuPy's current stream on that device wait for PyTorch's."""
    with sys.modules["torch"].cuda.device(X.device), use_gpu(X.device.index):
        return import_cupy().from_dlpack(X)


def to_host(X: Any) -> Any:
    """`X` as a NumPy array, or as SciPy's if it is sparse."""
    if type(X) is np.ndarray or not is_on_gpu(X := to_array(X)):
        return X
    with use_device_of(X):  # `get` copies on the current GPU's stream, even for an array on another GPU
        return X.get()


def get_output_converter(X: Any) -> Callable[[Array], Any]:
    """The function that converts a result to the array type and the device of `X`."""
    if is_library_instance(X, "torch", "Tensor"):
        return partial(to_torch, X.device)
    if is_on_gpu(X):
        return partial(to_cupy, X.device.id)
    return to_host


def to_torch(device: Any, array: Array) -> Any:
    torch = import_module("torch")
    if not is_on_gpu(array):
        return torch.from_numpy(array).to(device)
    with use_device_of(array):
        return torch.from_dlpack(array).to(device)


def to_cupy(ordinal: int, array: Array) -> Array:
    """`array` on that GPU. CuPy does not order a copy between two GPUs with the source GPU's queued work."""
    cupy = import_cupy()
    with use_gpu(ordinal):
        if not is_on_gpu(array):
            return upload_array(cupy, array)
        if array.device.id == ordinal:
            return array
        with use_device_of(array):
            array = cupy.ascontiguousarray(array)
            cupy.cuda.get_current_stream().synchronize()
        copy = array.copy()
        cupy.cuda.get_current_stream().synchronize()  # the caller may now change or free `array`
        return copy


def use_device_of(X: Any) -> AbstractContextManager[Any]:
    """CuPy computes on the current GPU, which need not be the one that `X` is on."""
    return use_gpu(X.device.id) if is_on_gpu(X) else nullcontext()


def iterate_row_blocks(X: Array) -> Iterator[slice]:
    """Slices of rows whose float64 temporaries stay small."""
    block_elements = GPU_BLOCK_ELEMENTS if is_on_gpu(X) else HOST_BLOCK_ELEMENTS
    row_elements = max(1, X.size // max(1, len(X)))
    block_rows = max(1, block_elements // row_elements)
    return (slice(start, start + block_rows) for start in range(0, len(X), block_rows))


def get_value_range(array: Array) -> tuple[Any, Any]:
    """The minimum and maximum as Python numbers, or NaN if `array` has one. On a GPU it takes one sync."""
    if is_on_gpu(array):
        return tuple(get_array_module(array).stack([array.min(), array.max()]).tolist())
    return array.min().item(), array.max().item()


def take_rows(X: Any, rows: Array) -> Any:
    """`X[rows]`, on the device of `X` wherever `rows` is. On narrow rows `take` is faster than indexing."""
    if not is_on_gpu(X):
        rows = to_host(rows)
        return X[rows] if is_sparse(X) else X.take(rows, axis=0)
    with use_device_of(X):
        return X.take(to_cupy(X.device.id, to_array(rows)), axis=0)


def sample_row_indices(row_count: int, sample_size: int) -> np.ndarray:
    """Up to `sample_size` distinct rows, in order: a sample that is the same on every run."""
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(row_count, min(row_count, sample_size), replace=False, shuffle=False))

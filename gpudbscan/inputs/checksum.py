"""Detect that an array was modified in place, for about the cost of reading it once.

The checksum views the array's bytes as a matrix of unsigned integers, and holds its row sums and column sums modulo
2**64. Like a two-dimensional parity code, it detects every change to at most three words, and it depends on the
words' positions, so it detects reordered rows too. It guards against accidents, not against an adversary.

It is computed on the array's own device, with no host synchronization.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module, is_on_gpu, is_sparse, to_array, to_host, use_device_of

Checksum = list[Array]
MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

# Primes, so that a matrix column cycles through the columns of X. A GPU needs many columns to fill its processors.
HOST_MATRIX_WIDTH, GPU_MATRIX_WIDTH = 1021, 65_521
CACHED_MATRIX_ROWS = 128  # 1 MB, which the second sum reads from the core's cache
SEGMENT_WORDS = 4 * CACHED_MATRIX_ROWS * HOST_MATRIX_WIDTH  # one thread's task
# Up to this size the checksum is a copy, which costs less than the calls that compute the sums.
MAX_HOST_COPY_BYTES, MAX_GPU_COPY_BYTES = 120 << 10, 16 << 20
TABLE_BLOCK_ELEMENTS = 1 << 17


def compute_checksum(X: Any, map_function: MapFunction = map) -> Checksum:
    """`X` is a 2-D array, table or CSR matrix. Any but a C-contiguous array is converted in bounded blocks of rows."""
    if type(X) is np.ndarray and X.nbytes <= MAX_HOST_COPY_BYTES and not X.dtype.hasobject:
        return [np.frombuffer(X.tobytes(), np.uint8)]
    if is_sparse(X):
        return [sums for array in (X.data, X.indices, X.indptr) for sums in sum_words(array, map_function)]
    if (isinstance(X, np.ndarray) or is_on_gpu(X)) and X.flags.c_contiguous:
        return sum_words(to_array(X), map_function)
    block_rows = max(1, TABLE_BLOCK_ELEMENTS // X.shape[1])
    blocks = (to_array(X[start : start + block_rows]) for start in range(0, X.shape[0], block_rows))
    return [sums for block in blocks for sums in sum_words(block, map_function, max_gpu_copy_bytes=0)]


def matches_checksum(X: Any, checksum: Checksum, map_function: MapFunction = map) -> bool:
    new_checksum = compute_checksum(X, map_function)
    return len(new_checksum) == len(checksum) and all(map(are_equal, new_checksum, checksum))


def are_equal(new: Array, old: Array) -> bool:
    if new.shape != old.shape:
        return False
    if is_on_gpu(new) and is_on_gpu(old) and new.device.id == old.device.id:
        with use_device_of(new):
            return bool((new == old).all())
    return np.array_equal(to_host(new), to_host(old))


def sum_words(array: Array, map_function: MapFunction, max_gpu_copy_bytes: int = MAX_GPU_COPY_BYTES) -> Checksum:
    if is_on_gpu(array):
        with use_device_of(array):
            # Only the array's own item size is sure to be aligned.
            words = get_array_module(array).ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
            return [words.copy()] if words.nbytes <= max_gpu_copy_bytes else sum_gpu_words(words)
    array = np.ascontiguousarray(array, np.float64 if array.dtype.hasobject else None)
    data = array.reshape(-1).view(np.uint8)
    matrix_bytes = len(data) - len(data) % (8 * HOST_MATRIX_WIDTH)
    words = data[:matrix_bytes].view(np.uint64)
    segments = [words[start : start + SEGMENT_WORDS] for start in range(0, len(words), SEGMENT_WORDS)]
    return [*map_function(sum_host_words, segments), data[matrix_bytes:].copy()]


def sum_host_words(words: np.ndarray) -> np.ndarray:
    """Return the column sums, followed by the row sums."""
    matrix = words.reshape(-1, HOST_MATRIX_WIDTH)
    sums = np.zeros(HOST_MATRIX_WIDTH + len(matrix), np.uint64)
    column_sums, row_sums = sums[:HOST_MATRIX_WIDTH], sums[HOST_MATRIX_WIDTH:]
    for start in range(0, len(matrix), CACHED_MATRIX_ROWS):
        rows = slice(start, start + CACHED_MATRIX_ROWS)
        matrix[rows].sum(axis=1, out=row_sums[rows])
        column_sums += matrix[rows].sum(axis=0)
    return sums


def sum_gpu_words(words: Array) -> Checksum:
    matrix_words = len(words) - len(words) % GPU_MATRIX_WIDTH
    matrix = words[:matrix_words].reshape(-1, GPU_MATRIX_WIDTH)
    return [matrix.sum(axis=0, dtype=np.uint64), matrix.sum(axis=1, dtype=np.uint64), words[matrix_words:].copy()]

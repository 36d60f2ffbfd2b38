"""Latitudes and longitudes as unit vectors, by polynomials: unlike a library's sine, they round alike everywhere."""

import math
from typing import Any

from gpudbscan.kernels.rows import Rows, read_element
from gpudbscan.kernels.runtime.lanes import distribute_range, multiply
from gpudbscan.kernels.runtime.records import Float64s
from gpudbscan.kernels.runtime.variant import DTYPE_CODE

ITEM_ROWS = 256
# Taylor's coefficients in the squared angle, from the highest. Up to pi / 2, the remainders are below 2e-17.
SINE_COEFFICIENTS = tuple((-1) ** order / math.factorial(2 * order + 1) for order in range(10, -1, -1))
COSINE_COEFFICIENTS = tuple((-1) ** order / math.factorial(2 * order) for order in range(10, -1, -1))


def compute_unit_vector(latitude: Any, longitude: Any, radians_per_unit: float) -> tuple[Any, Any, Any]:
    """Of scalars or, with NumPy's `multiply`, of arrays. `longitude` is at most half a turn from 0."""
    angle, half_angle = multiply(latitude, radians_per_unit), multiply(longitude, radians_per_unit / 2)
    square, half_square = multiply(angle, angle), multiply(half_angle, half_angle)
    sine = cosine = half_sine = half_cosine = 0.0
    for index in range(len(SINE_COEFFICIENTS)):
        sine = multiply(sine, square) + SINE_COEFFICIENTS[index]
        cosine = multiply(cosine, square) + COSINE_COEFFICIENTS[index]
        half_sine = multiply(half_sine, half_square) + SINE_COEFFICIENTS[index]
        half_cosine = multiply(half_cosine, half_square) + COSINE_COEFFICIENTS[index]
    half_sine = multiply(half_sine, half_angle)
    x = multiply(half_cosine - half_sine, half_cosine + half_sine)
    y = multiply(half_sine + half_sine, half_cosine)
    return multiply(cosine, x), multiply(cosine, y), multiply(sine, angle)


def project_rows(item: int, rows: Rows, row_count: int, radians_per_unit: float, vectors: Float64s) -> None:
    """Stage: write each row's unit vector."""
    for row in distribute_range(item * ITEM_ROWS, min(row_count, (item + 1) * ITEM_ROWS)):
        latitude = read_element(rows.data, DTYPE_CODE, 2 * row)
        longitude = read_element(rows.data, DTYPE_CODE, 2 * row + 1)
        x, y, z = compute_unit_vector(latitude, longitude, radians_per_unit)
        vectors[3 * row] = x
        vectors[3 * row + 1] = y
        vectors[3 * row + 2] = z

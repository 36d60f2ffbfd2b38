"""The constants that a kernel is specialized for.

Stages import the constants below, and `binding` replaces them with the fields of a `Variant` of the same name in
lower case. Each variant costs the user seconds of compiling, so a stage is compiled only for the fields it reads.
"""

from typing import Any, NamedTuple

import numpy as np

L2, L1, LINF, LP = range(4)
PLAIN_NORM, WEIGHTED_SUM, STANDARDIZED_SUM, QUADRATIC_FORM, COSINE = range(5)  # see `kernels.formulas`
NO_RATIO, BRAY_CURTIS, CANBERRA = range(3)  # see `kernels.ratios`
NO_TIME, INTEGER_TIME, FLOAT_TIME = range(3)  # the type of the points' times; see `kernels.times`

# Constants of the cosine formula, which NumPy evaluates too.
MIN_DIRECT_COSINE_DISTANCE = 1 / 16  # below this, 1 - cos would lose over 4 bits to cancellation
GRID_OFFSET_FACTOR = 9.5e7  # just above 2 ** 26.5

# Every dtype that kernels read in place. A dtype code is an index into this list.
SUPPORTED_DTYPES = [np.dtype(code) for code in ("f4", "f8", "f2", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8")]


class Variant(NamedTuple):
    dim: int = 0  # the tree's number of axes, or 0 where it is known only at run time
    real: str = "float64"  # the type of the tree's coordinates
    norm: int = L2
    periodic: bool = False
    formula: int = PLAIN_NORM
    ratio: int = NO_RATIO  # if set, it replaces the norm and the formula
    time: int = NO_TIME
    weighted: bool = False
    dtype_code: int = 0  # of the indexed rows
    query_dtype_code: int = 0  # of the query rows


DIM = 0
REAL: Any = np.float64
NORM = L2
PERIODIC = False
FORMULA = PLAIN_NORM
RATIO = NO_RATIO
TIME = NO_TIME
WEIGHTED = False
DTYPE_CODE = 0
QUERY_DTYPE_CODE = 0

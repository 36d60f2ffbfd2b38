"""The emulated CuPy rejects what the real one rejects or leaves undefined."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda cupy, x: x + np.ones(4), TypeError),
        (lambda cupy, x: np.asarray(x), TypeError),
        (lambda cupy, x: np.ones(4)[x], (TypeError, IndexError)),
        (lambda cupy, x: range(x.sum()), TypeError),
        (lambda cupy, x: x.__setitem__(slice(None), np.ones(4)), TypeError),
        (lambda cupy, x: x.__setitem__(x // 2, x), AssertionError),
        (lambda cupy, x: x[::2].sort(), NotImplementedError),
        (lambda cupy, x: cupy.argsort(x, kind="quicksort"), ValueError),
        (lambda cupy, x: cupy.add.at(x.astype(np.int16), x, 1), TypeError),
        (lambda cupy, x: cupy.minimum.reduceat, AttributeError),
        (lambda cupy, x: x.max(initial=0), TypeError),
        (lambda cupy, x: cupy.concatenate([x, np.ones(4)]), TypeError),
    ],
)
def test_misuse_raises_as_in_cupy(cupy, misuse, error):
    with pytest.raises(error):
        misuse(cupy, cupy.arange(4))


def test_arrays_of_different_gpus_do_not_mix(cupy):
    x = cupy.arange(4)
    with cupy.cuda.Device(1):
        with pytest.raises(ValueError, match="on GPU 0"):
            x + 1
        with pytest.raises(AssertionError, match="does not wait"):
            cupy.asarray(x)
    assert cupy.empty(4, np.int32).all()

"""On a Python that numba-cuda does not support, a user who has a GPU is told so once."""

from tests import processes

SCRIPT = """
    import warnings
    import numpy as np
    import gpudbscan
    from gpudbscan.devices import gpus, process_state
    from tests.state import FREE_STARTUP

    gpus.query_driver, gpus.MAX_CUDA_PYTHON_VERSION = lambda: (1, 13_000), (3, 10)
    process_state.current.startup_costs = FREE_STARTUP
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            print(gpudbscan.fit(np.array([[0.0, 0], [0, 1], [5, 5]]), 1, 2).labels)
    print(*(warning.message for warning in caught), sep="|")
"""


def test_an_unsupported_python_gives_one_warning_and_the_cpu_labels():
    *labels, messages = processes.run_script(SCRIPT).splitlines()
    assert labels == ["[ 0  0 -1]"] * 2
    assert "CUDA needs Python 3.10" in messages and "|" not in messages

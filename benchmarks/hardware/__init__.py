"""`python -m benchmarks hardware`: test, sanitize, time and profile the CUDA path on this machine's GPU.

`driver` runs each step in a process of its own, so that one failure does not stop the rest. `workloads` defines the
calls, and `worker` checks, times and profiles them.
"""

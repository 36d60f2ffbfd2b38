"""Verify gpudbscan's output, then time it against baselines. Run `python -m benchmarks --help`.

A mode (`workloads`, `first_call`, `features`, `survey`) only lists cases. `harness` runs every case in the same way: it
has `process` start a `worker` for each implementation, and returns records, which `report` and `chart` format. Every
time comes from `timing`. `gpu_cost` counts instructions instead, and `hardware` tests and profiles a GPU.
"""

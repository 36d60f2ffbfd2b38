"""DBSCAN on partitions of the input: on Dask workers, or on one machine that processes a few partitions at a time.

- `dispatch` is the entry point, and `sizing` chooses the partition size from the memory budget.
- `chunk_statistics` validates the input, and `partitioning` assigns its rows to the cells of a `kd_tree`.
- `driver` is the algorithm, `tasks` its work on one partition, and `context` the calls into the neighbor index.
- `row_scans` has the two passes over every row, as kernels and in NumPy.
- A `runner` executes the tasks and stores their outputs: `local_runner` or `dask_runner`.

Any assignment of points to partitions gives the same labels: only the tests in `proximity` have to be exact.
"""

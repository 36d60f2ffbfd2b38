"""Distance metrics.

`registry` has one entry for each metric: its `traits`, and its function in `builders`, which returns the `Metric` that
indexes use. `transforms` and `scaling` turn rows into coordinates, and `formulas` measures the rows themselves.
"""

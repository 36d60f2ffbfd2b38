"""The tree index, for low-dimensional data."""

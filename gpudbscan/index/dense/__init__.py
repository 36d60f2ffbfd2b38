"""The dense index, for high-dimensional data and arbitrary metrics."""

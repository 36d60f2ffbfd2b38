"""The algorithms, each a short function over a `NeighborIndex`."""

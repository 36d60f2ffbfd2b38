"""The neighbor indexes. Each implements `base.NeighborIndex`, and is written once for all devices."""

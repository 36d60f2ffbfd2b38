"""Choose a device and an index for a workload. No choice changes a result."""

"""Devices: arrays, sorting, launches and memory. This is the only place that knows a CPU from a GPU."""

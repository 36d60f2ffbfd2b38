"""Fill the kernel cache outside the calls that use it: in the background, or with `gpudbscan compile`."""

"""Make the top-level kernels/ directory importable as gpudbscan.kernels, in a checkout and in a wheel alike."""

from pathlib import Path

__path__ = [str(next(p / "kernels" for p in Path(__file__).parents[:2] if (p / "kernels" / "runtime").is_dir()))]

"""Makes `python -m gpudbscan` the same as the `gpudbscan` command."""

import sys

from gpudbscan.cli import main

if __name__ == "__main__":
    sys.exit(main())

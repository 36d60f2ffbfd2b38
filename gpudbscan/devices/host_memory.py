"""The memory that this process can still allocate: the least of what the host and each enclosing cgroup have left."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class CgroupLayout(NamedTuple):
    """The file names of one version of Linux's memory controller."""

    mount_point: str
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, str]  # in memory.stat. The usage includes these bytes, which the kernel can reclaim


CGROUP_V1 = CgroupLayout(
    mount_point="sys/fs/cgroup/memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    page_cache_keys=("total_inactive_file", "total_active_file"),
)
CGROUP_V2 = CgroupLayout(
    mount_point="sys/fs/cgroup",
    limit_file="memory.max",
    usage_file="memory.current",
    page_cache_keys=("inactive_file", "active_file"),
)
UNLIMITED_BYTES = 1 << 62  # version 1 reports no limit as nearly 2**63; version 2 as "max"


def get_available_memory(filesystem_root: Path = Path("/")) -> int:
    """Return the available bytes. `filesystem_root` is the directory that holds `proc` and `sys`."""
    import psutil

    available_bytes = int(psutil.virtual_memory().available)
    for directory, layout in iterate_memory_cgroups(filesystem_root):
        with suppress(OSError):  # the cgroup is not mounted here, or has no memory controller
            available_bytes = min(available_bytes, read_cgroup_available_bytes(directory, layout))
    return available_bytes


def iterate_memory_cgroups(filesystem_root: Path) -> Iterator[tuple[Path, CgroupLayout]]:
    """Yield the process's cgroup and its ancestors. A container may have its own cgroup mounted as the root."""
    try:
        memberships = (filesystem_root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            layout, path = CGROUP_V1 if controllers else CGROUP_V2, PurePosixPath(name.lstrip("/"))
            for ancestor in path, *path.parents:
                yield filesystem_root / layout.mount_point / ancestor, layout


def read_cgroup_available_bytes(directory: Path, layout: CgroupLayout) -> int:
    limit = (directory / layout.limit_file).read_text().strip()
    if limit == "max" or int(limit) >= UNLIMITED_BYTES:
        return UNLIMITED_BYTES
    usage_bytes = int((directory / layout.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    page_cache_bytes = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
    return max(0, int(limit) - max(0, usage_bytes - page_cache_bytes))

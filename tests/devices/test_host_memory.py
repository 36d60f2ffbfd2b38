"""A container's memory limit bounds the available memory."""

import pytest

from gpudbscan.devices.host_memory import get_available_memory

V2_FILES = {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "active_file 50\ninactive_file 100\n"}
V1_FILES = {
    "memory.limit_in_bytes": "1000\n",
    "memory.usage_in_bytes": "700\n",
    "memory.stat": "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 100\n",
}


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    ("membership", "directory", "files"),
    [
        ("0::/", "", V2_FILES),
        ("0::/pods/pod/container", "pods/pod/container", V2_FILES),
        ("0::/pods/pod/container", "pods", V2_FILES),
        ("5:cpu,cpuacct:/other\n4:memory:/jobs/7\n0::/", "memory/jobs/7", V1_FILES),
        ("4:memory:/docker/abc", "memory", V1_FILES),
    ],
    ids=["v2 namespace", "v2 nested", "v2 ancestor", "v1", "v1 mounted as the root"],
)
def test_the_limit_less_unreclaimable_usage_is_available(tmp_path, membership, directory, files):
    write_files(tmp_path / "proc/self", {"cgroup": membership + "\n"})
    write_files(tmp_path / "sys/fs/cgroup/pods/pod", {"memory.max": "max\n"})
    write_files(tmp_path / "sys/fs/cgroup" / directory, files)
    assert get_available_memory(tmp_path) == 450


def test_without_a_limit_the_host_decides(tmp_path):
    assert get_available_memory(tmp_path) > 10**7
    write_files(tmp_path / "proc/self", {"cgroup": "4:memory:/\n0::/\n"})
    write_files(tmp_path / "sys/fs/cgroup", V2_FILES | {"memory.max": "max\n"})
    write_files(tmp_path / "sys/fs/cgroup/memory", V1_FILES | {"memory.limit_in_bytes": "9223372036854771712\n"})
    assert 10**7 < get_available_memory(tmp_path) < 2**60

"""The host's resources: the memory limit and CPU quota from Linux cgroups v1 and v2, and glibc's allocator."""

import ctypes
import math
import platform
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")

# The limit file, the usage file, and the prefix of hierarchical keys in memory.stat: for v2, then v1.
_MEMORY_INTERFACES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

# mallopt parameters, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def configure_allocator() -> None:
    """Stop glibc from returning each freed tensor to the kernel, which must then zero its pages again.

    The setting is process-wide, so only commands call this, never library functions.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        # The arenas of other threads would return their memory regardless.
        libc.mallopt(_M_ARENA_MAX, 1)


def get_memory_headroom() -> float:
    """Return the bytes that can be allocated before a limit is reached, or infinity if there is none."""
    headroom = math.inf
    for directory in _find_directories("memory"):
        for limit_name, usage_name, prefix in _MEMORY_INTERFACES:
            match _read_fields(directory / limit_name) + _read_fields(directory / usage_name):
                case [limit, usage] if limit.isdigit():
                    fields = _read_fields(directory / "memory.stat")
                    statistics = dict(zip(fields[::2], fields[1::2], strict=True))
                    # The usage includes the page cache, which the kernel reclaims before it kills a process.
                    cache = sum(int(statistics.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                    headroom = min(headroom, int(limit) - int(usage) + cache)
    return max(0, headroom)


def get_cpu_quota() -> float:
    """Return the number of cores that the quota amounts to, or infinity if there is none."""
    core_count = math.inf
    for directory in _find_directories("cpu"):
        v1_fields = _read_fields(directory / "cpu.cfs_quota_us") + _read_fields(directory / "cpu.cfs_period_us")
        match _read_fields(directory / "cpu.max") or v1_fields:
            # No quota is written as "max" in v2, and as -1 in v1.
            case [quota, period] if quota.isdigit():
                core_count = min(core_count, int(quota) / int(period))
    return core_count


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, whose limits all apply. A container may mount only one."""
    for line in _read_text(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = MOUNT_DIRECTORY / controller if controllers else MOUNT_DIRECTORY
            cgroup = Path(path.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""

"""The cores and the memory that this process may use, and its clock."""

import math
import os
import sys
import time
from pathlib import Path


def _container_limit(name: str) -> list[int]:
    """The numbers in one of the container's cgroup files, or none where it sets no such limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


MEMORY = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limit("memory.max")])
_CPU_QUOTA = _container_limit("cpu.max")  # time allowed, and the period that it is allowed in


def usable_cores() -> int:
    """Within the limits that containers, and schedulers such as joblib, set."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    if _CPU_QUOTA:
        limits.append(math.ceil(_CPU_QUOTA[0] / _CPU_QUOTA[1]))
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        setting = os.environ.get(name, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            limits.append(int(setting))
    return min(limits)


def clock() -> float:
    """The one that kernels read."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)

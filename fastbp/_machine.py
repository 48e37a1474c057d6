"""The cores and the memory that this process may use."""

import _thread
import ctypes
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path


def _container_limit(name: str) -> list[int]:
    """The numbers in one of the container's cgroup files, or none where it sets no such limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


MEMORY = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limit("memory.max")])
_CPU_QUOTA = _container_limit("cpu.max")  # time allowed, and the period that it is allowed in
_LIBC = ctypes.PyDLL(None)  # its calls keep the GIL, so a new thread cannot end before it is placed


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


def start_on_other_cores(function: Callable[[int], None], count: int) -> None:
    """Start threads that call `function(1)` to `function(count)`, without waiting for them as `Thread.start` would.

    Linux may queue a new thread behind its busy parent for milliseconds while another core idles, above all in a
    virtual machine. So there the threads are kept off the caller's core.
    """
    others = os.sched_getaffinity(0) - {_LIBC.sched_getcpu()} if sys.platform == "linux" else set()
    mask = sum(1 << core for core in others).to_bytes(max(others, default=0) // 64 * 8 + 8, "little")
    for number in range(1, count + 1):
        thread = _thread.start_new_thread(function, (number,))
        if others:
            _LIBC.pthread_setaffinity_np(ctypes.c_void_p(thread), ctypes.c_size_t(len(mask)), mask)

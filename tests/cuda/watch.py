"""Checks of what the simulator would hide: races, stray addresses, and barriers that threads do not share."""

import bisect
import sys
import threading
import weakref

import numpy as np
from numba.cuda.simulator import kernel as simulator

from fastbp._cuda import doubles, kernels, launch, memory, optimize, primitives, tables, tiles


class Watch:
    """Two threads race if they touch one number, one of them writing, with no barrier of theirs between."""

    def __init__(self):
        self.starts, self.arrays = [], {}
        self.begin_launch()

    def begin_launch(self):
        self.writes, self.reads, self.barriers = {}, {}, {}

    def allow(self, array):
        start = array.__array_interface__["data"][0]
        for stale in [s for s in self.starts if start <= s < start + array.nbytes or self.arrays[s][0]() is None]:
            self.starts.remove(stale)
        bisect.insort(self.starts, start)
        self.arrays[start] = (weakref.ref(array), start + array.nbytes)
        return array

    def touch(self, address, size, writes):
        thread = threading.current_thread()
        block, phase = thread.blockIdx.x, getattr(thread, "phase", 0)
        shared = simulator._get_kernel_context().shared._dynshared
        if 0 <= address - shared.ctypes.data <= shared.size - size:
            key = (block, address)
        else:
            array, end = self.arrays[self.starts[bisect.bisect(self.starts, address) - 1]]
            assert self.starts[0] <= address <= end - size and array() is not None, "outside every allocation"
            key = address
        assert address % size == 0, "misaligned"
        me = (block, thread.thread_id, phase)
        for other in (*self.writes.get(key, ()), *(tuple(self.reads.get(key, {}).values()) if writes else ())):
            assert other[0] == block and (other[1] == me[1] or other[2] != phase), f"{me} races with {other}"
        if writes:
            self.writes[key] = (me,)
        else:
            self.reads.setdefault(key, {})[me[:2]] = me

    def arrive(self, thread):
        frame, place = sys._getframe(2), []
        while frame:
            place += [(frame.f_code, frame.f_lineno)] if "fastbp._cuda" in frame.f_globals["__name__"] else []
            frame = frame.f_back
        thread.phase = getattr(thread, "phase", 0) + 1
        assert self.barriers.setdefault((thread.blockIdx.x, thread.phase), place) == place, "barriers differ"


WATCH = Watch()


class _Pointer:
    def __init__(self, address, sample, plain=primitives.pointer):
        self.address, self.numbers, self.size = int(address), plain(address, sample), sample.itemsize

    def __getitem__(self, index):
        WATCH.touch(self.address + int(index) * self.size, self.size, False)
        return self.numbers[index]

    def __setitem__(self, index, value):
        WATCH.touch(self.address + int(index) * self.size, self.size, True)
        self.numbers[index] = value


class _Task:
    """The one record that kernels write."""

    def __init__(self, address, index):
        vars(self).update(record=(record := tables.task_at(address, index)), start=np.frombuffer(record).ctypes.data)

    def __getattr__(self, name):
        WATCH.touch(self.start + getattr(tables.Task, name).offset, 8, False)
        return getattr(self.record, name)

    def __setattr__(self, name, value):
        WATCH.touch(self.start + getattr(tables.Task, name).offset, 8, True)
        setattr(self.record, name, value)


def install():
    empty, start = memory.empty, launch._start

    def poisoned(shape, dtype=np.uint8):
        array = empty(shape, dtype)
        array._ary.reshape(-1).view(np.uint8)[:] = 0xFF  # NaN, as a GPU's memory does not start at zero
        return WATCH.allow(array)

    def watched_start(kernel, blocks, shared, *arguments):
        assert blocks > 0 and shared <= 48 * 1024
        WATCH.begin_launch()
        start(kernel, blocks, shared, *arguments)

    def run_block(manager, point, *arguments):
        """In place of the simulator's own, which polls, and lets threads leave while others wait at a barrier."""
        simulator._get_kernel_context().shared._dynshared[:] = -1
        barrier = manager.barrier = threading.Barrier(int(np.prod(manager._block_dim)), timeout=30)
        errors = []

        def work():
            try:
                with np.errstate(all="ignore"):
                    manager._f(*arguments)
            except BaseException as error:
                errors.append(error)
                barrier.abort()

        threads = [simulator.BlockThread(work, manager, point, at, False) for at in np.ndindex(*manager._block_dim)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        if errors:
            raise errors[0]

    def syncthreads(thread):
        WATCH.arrive(thread)
        thread._manager.barrier.wait()

    memory.empty, launch._start = poisoned, watched_start
    simulator.BlockManager.run, simulator.BlockThread.syncthreads = run_block, syncthreads
    kernels.task_at = _Task
    for module in (doubles, kernels, optimize, tiles):
        module.pointer = _Pointer

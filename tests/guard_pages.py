"""Memory that lies hard against a page that would end the process, with poison in the rest of its own pages."""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

PAGE, PROT_NONE = mmap.PAGESIZE, 0
GUARD = 2**20  # bytes; one row too many could jump over a single page
CORRUPTED = 77  # the exit status after a write into a margin
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def stop(reason):
    """An exception would be lost in a finaliser, or in a callback from compiled code."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(CORRUPTED)


class Region:
    """`size` bytes of poison, as near to the guard before or after them as `alignment` allows."""

    def __init__(self, size, alignment, at_end, poison):
        room = -(-max(size, 1) // PAGE) * PAGE
        self.pages = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
        self.size, self.poison = size, poison
        self.start = GUARD + ((room - size) & -alignment) * at_end
        self.address = self.pages.ctypes.data + self.start
        self.pages[GUARD:-GUARD] = poison
        for guard in (self.pages[:GUARD], self.pages[-GUARD:]):
            self._forbid(guard)

    @staticmethod
    def _forbid(pages):
        if _mprotect(pages.ctypes.data, pages.size, PROT_NONE):
            stop("mprotect failed")

    def check_margins(self):
        margins = self.pages[GUARD : self.start].tobytes() + self.pages[self.start + self.size : -GUARD].tobytes()
        if margins.count(self.poison) != len(margins):
            stop(f"something wrote outside a buffer of {self.size} bytes")

    def close(self):
        """Any later use ends the process."""
        self.check_margins()
        self._forbid(self.pages)


class Guards:
    """Hands out regions, all against the same end and with the same poison until those are changed."""

    def __init__(self):
        self.at_end, self.poison = False, 0xFF
        self.open, self.closed = {}, []  # closed regions keep their addresses, so that nothing else gets them

    def reserve(self, size, alignment):
        region = Region(size, alignment, self.at_end, self.poison)
        self.open[region.address] = region
        return region.address

    def release(self, address):
        if address not in self.open:
            stop("something freed memory that it did not hold")
        self.closed.append(self.open.pop(address))
        self.closed[-1].close()

    def holds(self, address):
        return any(0 <= address - start <= region.size for start, region in self.open.copy().items())

    def empty(self, shape, dtype, alignment=None):
        """An array of poison, whose region closes when the last view of it goes."""
        dtype = np.dtype(dtype)
        size = int(np.prod(shape)) * dtype.itemsize
        address = self.reserve(size, alignment or dtype.alignment)
        owner = (ctypes.c_char * size).from_address(address)
        weakref.finalize(owner, self.release, address).atexit = False
        return np.frombuffer(owner, dtype).reshape(shape)

    def copy(self, array, alignment=None, backwards=False):
        """`backwards` gives the copy a negative stride."""
        copy = self.empty(array.shape, array.dtype, alignment)
        copy = copy[..., ::-1] if backwards and array.ndim else copy
        copy[...] = array
        return copy

    def forget_closed(self):
        self.closed.clear()

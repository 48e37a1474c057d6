"""Device memory, and copies to and from it. Every copy is synchronous."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

from fastbp._cuda.primitives import SIMULATED

_ALIGNMENT = 16


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def c_strides(shape: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def interface_of(value: Any) -> dict[str, Any] | None:
    """The CUDA array interface, if `value` is an array on the device."""
    if SIMULATED and hasattr(value, "__cuda_ndarray__"):
        return value.__array_interface__
    return getattr(value, "__cuda_array_interface__", None)


def address_on_device(array: Any) -> int:
    return (interface_of(array) or {})["data"][0]


def wait_for_streams() -> None:
    """Waits for all of them, because PyTorch's arrays do not say which stream writes them."""
    cuda.synchronize()


@contextlib.contextmanager
def needing(what: str) -> Iterator[None]:
    """Turn running out of device memory into a `MemoryError`."""
    try:
        yield
    except Exception as error:
        # Numba and cuda.core, which launches for it, have their own classes of error; both give the driver's name.
        if not isinstance(error, MemoryError) and "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
            raise
        raise MemoryError(
            f"the GPU cannot give {what}; the network keeps the weights that it had. "
            "Try less data, fewer trainers at a time, or bptt=Chunks(length)"
        ) from error


def empty(shape: Any, dtype: Any = np.uint8) -> Any:
    with needing(f"{int(np.prod(shape)) * np.dtype(dtype).itemsize // 10**6:,} MB more"):
        return cuda.device_array(shape, dtype)


def download(address: int, size: int) -> np.ndarray:
    """Bytes of someone else's memory."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    if not size:
        return np.empty(0, np.uint8)
    if SIMULATED:
        return np.array(SimpleNamespace(__array_interface__=interface))
    return cuda.from_cuda_array_interface(interface).copy_to_host()


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Buffer:
    """Holds several arrays at a time, which travel in one copy. It grows as needed."""

    def __init__(self) -> None:
        self.array: Any = None
        self.offsets = [0]

    def lay_out(self, sizes: Sequence[int]) -> list[int]:
        """Make room for so many bytes each, and return their addresses."""
        self.offsets = [0, *itertools.accumulate(map(aligned, sizes))]
        if self.array is None or self.array.size < self.offsets[-1]:
            self.array = None  # first, so that the two need not fit together
            self.array = empty(max(self.offsets[-1], _ALIGNMENT))
        start = address_on_device(self.array)
        return [start + offset for offset in self.offsets[:-1]]

    def send(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """Copy the arrays in C order, and return their addresses."""
        addresses = self.lay_out([array.nbytes for array in arrays])
        if len(arrays) == 1:
            packed = _bytes_of(arrays[0])
        else:
            packed = np.zeros(self.offsets[-1], np.uint8)
            for offset, array in zip(self.offsets, arrays, strict=False):
                packed[offset : offset + array.nbytes] = _bytes_of(array)
        if packed.size:
            self.array[: packed.size].copy_to_device(packed)
        return addresses

    def fetch(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy back into arrays like those that were sent."""
        packed = self.array[: max(self.offsets[-1], 1)].copy_to_host()
        for offset, array in zip(self.offsets, arrays, strict=False):
            array[...] = packed[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)

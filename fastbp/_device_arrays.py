"""The caller's arrays on a GPU: those that are there already, and those that must be copied there."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from fastbp._cuda import memory
from fastbp._native import bridge
from fastbp._native.bridge import Array, Axis

_KINDS = {np.dtype("float32"): bridge.FLOAT32, np.dtype("float64"): bridge.FLOAT64, np.dtype("int64"): bridge.INT64}


class OnDevice:
    """An array with the CUDA array interface."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        if interface.get("mask") is not None:
            raise ValueError('device="cuda" cannot read a masked device array; mark missing targets with NaN')
        self.owner, self.dtype, self.shape = owner, np.dtype(interface["typestr"]), tuple(interface["shape"])
        self.address, self.is_read_only = interface["data"]
        self.strides = tuple(interface.get("strides") or memory.c_strides(self.shape, self.dtype))
        steps = [stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        # On a GPU a misaligned read is an error that no later call in the process survives.
        if self.dtype in _KINDS and any(offset % self.dtype.itemsize for offset in (self.address, *steps)):
            raise ValueError(f'device="cuda" cannot read a misaligned device array of {self.dtype}; pass a copy of it')

    def on_host(self) -> np.ndarray:
        outline = as_strided(np.empty(1, self.dtype), self.shape, self.strides)  # for its bounds; it is never read
        if not outline.size:
            return np.empty(self.shape, self.dtype)
        low, high = (bound - outline.ctypes.data for bound in byte_bounds(outline))
        return np.ndarray(self.shape, self.dtype, memory.download(self.address + low, high - low), -low, self.strides)


class _StandIn:
    """The base of a host array that has a device array's shape and dtype, and none of its numbers."""

    def __init__(self, original: OnDevice) -> None:
        self.original, self.zero = original, np.zeros((), original.dtype)
        self.__array_interface__ = np.broadcast_to(self.zero, original.shape).__array_interface__


def on_device(value: Any) -> OnDevice | None:
    """If `value` is on the device, its description, once whatever writes it has finished."""
    if isinstance(value, list | tuple) and value and memory.interface_of(value[0]):
        raise TypeError('device="cuda" cannot take a list of device arrays; pass one array, or a list of host arrays')
    if (interface := memory.interface_of(value)) is None:
        return None
    memory.wait_for_streams()
    return OnDevice(value, interface)


def readable(value: Any) -> Any:
    """`value` as the CPU's checks can read it."""
    array = on_device(value)
    return value if array is None else array.on_host()


def stand_in(value: Any) -> Any:
    """`value` as the CPU's checks of shapes can take it. A device array is copied only to convert its dtype."""
    if (array := on_device(value)) is None:
        return value
    return np.asarray(_StandIn(array)) if has_kernel_dtype(array) else array.on_host()


def original_of(array: Any) -> OnDevice | None:
    """The device array that `array` is, or stands in for."""
    if isinstance(getattr(array, "base", None), _StandIn):
        return array.base.original
    return array if isinstance(array, OnDevice) else None


def has_kernel_dtype(array: OnDevice) -> bool:
    return array.dtype in _KINDS


def _describe(array: np.ndarray | OnDevice, address: int, strides: Any, writable: bool) -> Array:
    described = Array(_KINDS.get(array.dtype, bridge.UNREADABLE), writable, address, 0, 0, len(array.shape))
    for name, size, stride in zip(("axes", "second_axis", "third_axis"), array.shape, strides, strict=False):
        setattr(described, name, Axis(size, stride))
    return described


class Residents:
    """Copies each host array to the device once, however often it is asked for."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[Any, Array, list[np.ndarray], memory.Buffer, memory.Buffer]] = {}

    def argument(self, array: Any, copies: bool = True) -> np.ndarray | None:
        """What an entry takes in place of `array`, with the device's addresses. A result needs no copy."""
        if array is None:
            return None
        if original := original_of(array):
            described = _describe(original, original.address, original.strides, not original.is_read_only)
        else:
            described = (self._placed.get(id(array)) or self._place(array, copies))[1]
        return np.frombuffer(memoryview(described), bridge.DESCRIBED)

    def _place(self, array: np.ndarray, copies: bool) -> tuple[Any, ...]:
        is_ragged, numbers, starts = array.dtype == bridge.DESCRIBED, memory.Buffer(), memory.Buffer()
        parts = [*array.base] if is_ragged else [array]  # type: ignore[misc]
        addresses = numbers.send(parts) if copies else numbers.lay_out([part.nbytes for part in parts])
        if is_ragged:
            described = Array.from_buffer_copy(array.tobytes())
            described.starts = starts.send([np.array(addresses, np.int64)])[0]  # type: ignore[assignment]
        else:
            described = _describe(
                array, addresses[0], memory.c_strides(array.shape, array.dtype), array.flags.writeable
            )
        self._placed[id(array)] = (array, described, parts, numbers, starts)
        return self._placed[id(array)]

    def bring_back(self, array: Any) -> None:
        """If `array` is the host's, fill it from its place on the device."""
        if id(array) in self._placed:
            _, _, parts, numbers, _ = self._placed[id(array)]
            numbers.fetch(parts)

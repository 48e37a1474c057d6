"""Threads, barriers and raw memory, each for a GPU and for Numba's simulator.

Kernels are handed addresses, so one compiled kernel serves every network and every layout of data.
They learn their precision from an argument `zero`.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

SIMULATED = bool(cuda.config.ENABLE_CUDASIM)
THREADS = 3 if SIMULATED else 128  # in a block; the simulator starts a Python thread for each


def kernel(function: Callable[..., None]) -> Any:
    # Not lineinfo=True: with it NVVM refuses these kernels, for a "symbol name with unsupported characters".
    return cuda.jit(function) if SIMULATED else cuda.jit(function, launch_bounds=THREADS)


def device(function: Callable[..., Any]) -> Any:
    """A device function that does not name `cuda`; the simulator can then call it as it is."""
    return function if SIMULATED else cuda.jit(function, device=True)


@cuda.jit(device=True)
def barrier() -> None:
    cuda.syncthreads()


@cuda.jit(device=True)
def in_any_thread(condition: bool) -> bool:
    """Also a barrier."""
    return cuda.syncthreads_or(1 if condition else 0) != 0


def _simulated_pointer(address: int, sample: Any) -> Any:
    return np.frombuffer(memoryview((ctypes.c_char * 2**40).from_address(int(address))), type(sample))


def _simulated_records(record: Any) -> Any:
    return lambda address, index: record.from_address(int(address + index * ctypes.sizeof(record)))


if SIMULATED:
    pointer, records = _simulated_pointer, _simulated_records

    def like(sample: Any, value: Any) -> Any:
        return type(sample)(value)

    def start_of(array: Any) -> int:
        return array.__array_interface__["data"][0]

else:
    from numba.cuda import types
    from numba.cuda.extending import intrinsic
    from numba.cuda.np.numpy_support import from_dtype

    @intrinsic
    def pointer(typing: Any, address: Any, sample: Any) -> Any:
        """The numbers at an address, which are of `sample`'s type."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(sample)(types.int64, sample), emit

    @intrinsic
    def like(typing: Any, sample: Any, value: Any) -> Any:
        """`value` in `sample`'s type. A bare literal would widen float32."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return context.cast(builder, values[1], value, sample)

        return sample(sample, value), emit

    @intrinsic
    def start_of(typing: Any, array: Any) -> Any:
        """An array's generic address, whether it is in global, shared or local memory."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(array)(context, builder, values[0]).data
            return builder.ptrtoint(data, context.get_value_type(types.int64))

        return types.int64(array), emit

    def records(record: Any) -> Any:
        """A device function `(address, index)` that gives a record of a table by reference."""
        kind, size = from_dtype(np.dtype(record)), ctypes.sizeof(record)

        @intrinsic
        def record_at(typing: Any, address: Any, index: Any) -> Any:
            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                start = builder.add(values[0], builder.mul(values[1], values[1].type(size)))
                return builder.inttoptr(start, context.get_value_type(kind))

            return kind(types.int64, types.int64), emit

        return record_at


SINGLE, DOUBLE, INTEGER = np.float32(0), np.float64(0), np.int64(0)  # samples for `pointer` and `like`

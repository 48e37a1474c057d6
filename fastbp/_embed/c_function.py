"""`step` behind a plain C function pointer."""

import ctypes
from typing import Any

from fastbp._cpu.entries import Entries
from fastbp._cpu.sample_calls import fill_with_nan, step_for
from fastbp._native.bridge import ABSENT, FLOAT64, Array, Call
from fastbp._native.compiler import Kernel, inline, kernel_factory
from fastbp._native.records import NULL
from fastbp._native.system import unset
from fastbp._tables import Model

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


@inline
def _describe(array: Array, address: int, size: int) -> None:
    array.kind, array.address, array.starts = FLOAT64 if address else ABSENT, address, NULL
    array.writable, array.ndim, array.axes.size, array.axes.stride = 1, 1, size, 8


@kernel_factory
def _function_for(is_recurrent: bool) -> Kernel[Any, None]:
    step = step_for(is_recurrent)

    def step_from_c(model: Model, x: int, out: int, state: int) -> None:
        call = unset(Call)
        _describe(call.arrays[0], x, model.inputs)
        _describe(call.arrays[1], out, model.outputs)
        _describe(call.arrays[2], state, model.state_size)
        if step(model, call):  # a null pointer; C has no exceptions
            fill_with_nan(call.arrays[1])

    return Kernel(step_from_c, "_recurrent" * is_recurrent)


class CFunction:
    """`void (*)(void *context, const double *x, double *out, double *state)`. Keeps its network alive."""

    def __init__(self, network: object, model: int, entries: Entries) -> None:
        self.address: int = _function_for(entries.is_recurrent).address(entries.precision)
        self.context: int = model
        self.ctypes = _SIGNATURE(self.address)
        self.ctypes.network = network  # type: ignore[attr-defined]

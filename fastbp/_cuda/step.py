"""`step` for one thread of the user's own kernel."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import cuda

from fastbp._cuda.doubles import physical, scaled
from fastbp._cuda.layers import Work, at, carry_of, forward
from fastbp._cuda.memory import Buffer
from fastbp._cuda.primitives import pointer, start_of
from fastbp._cuda.tables import as_bytes, links_of, model_at, model_on_device
from fastbp._plan import Plan
from fastbp._tables import Model

MOST_LOCAL_BYTES = 64 * 1024  # CUDA reserves a thread's local memory for every thread that the GPU can hold


def packed_network(plan: Plan, model: Model, weights: np.ndarray, units: Sequence[np.ndarray]) -> Any:
    """One device array that starts with the model, and holds all that the model points to."""
    buffer, arrays = Buffer(), [links_of(plan), weights, *units]
    _, *addresses = buffer.lay_out([ctypes.sizeof(Model), *(array.nbytes for array in arrays)])
    buffer.send([as_bytes(model_on_device(model, arrays[0], units, addresses)), *arrays])
    return buffer.array


@functools.cache
def step_function(width: int, dtype: np.dtype) -> Any:
    """The device function for networks whose workspace has `width` numbers in a row."""
    if width * dtype.itemsize > MOST_LOCAL_BYTES:
        raise ValueError(
            f"device_step would need {width * dtype.itemsize:,} bytes for each thread, and the limit is "
            f'{MOST_LOCAL_BYTES:,}; for a network this wide use predict(x, device="cuda")'
        )
    real, zero = dtype.type, dtype.type(0)

    @cuda.jit(device=True)
    def device_step(weights: Any, x: Any, out: Any, state: Any) -> None:
        model, memory = model_at(start_of(weights), 0), cuda.local.array(width, real)
        work = Work(0, 1, pointer(model.weights, zero), pointer(start_of(memory), zero), 1, zero)
        state_size = 0
        if state is not None:
            state_size = len(state)
        fits = len(x) == model.inputs and len(out) == model.outputs and state_size == model.state_size
        if not fits or model.forward_width > width:  # a kernel cannot raise
            for column in range(len(out)):
                out[column] = np.nan
            return
        for column in range(model.inputs):
            work.memory[at(work, model.x, 0) + column] = scaled(model.input_units, column, x[column])
        if state is not None:
            for column in range(state_size):
                work.memory[carry_of(work, model, 0, column)] = state[column]
        forward(work, model, 0, 1, 1)
        for column in range(model.outputs):
            out[column] = physical(model.output_units, column, work.memory[at(work, model.y, 0) + column])
        if state is not None:
            for column in range(state_size):
                state[column] = work.memory[carry_of(work, model, 0, column)]

    return device_step

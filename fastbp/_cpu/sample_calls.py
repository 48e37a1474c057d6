"""The entries that take one sample: `step` and `jacobian`. Their scratch is on the stack, so they are re-entrant."""

import math

from fastbp import _faults as faults
from fastbp._cpu.binding import attach, bind_vector, check_kind
from fastbp._cpu.gather import move_states, read_inputs, write_outputs
from fastbp._cpu.matrix import fill
from fastbp._cpu.passes import backward, clear_carries, forward, no_steps
from fastbp._cpu.sources import Source, locate, steps_from, write_number
from fastbp._cpu.time_loop import Steps
from fastbp._cpu.workspace import Rows, one_row, view
from fastbp._formulas.losses import GIVEN
from fastbp._native.bridge import ABSENT, Array, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import ALIGNMENT, Record
from fastbp._native.system import (
    align,
    allocate,
    as_ints,
    as_reals,
    free,
    itemsize,
    padded,
    stack_bytes,
    unset,
)
from fastbp._tables import Model

STACK_LIMIT = 256 * 1024  # bytes; half of the smallest stack that common systems give a thread


class Offsets(Record):
    """One step in the middle of a sequence, so that its state is neither taken from the carry nor left there."""

    unused: int
    this_step: int
    next_step: int
    end: int


class Scratch(Record):
    """One sample's workspace. The caller gives it `stack_bytes(on_stack(...))`, as only the caller can."""

    offsets: Offsets
    size: int
    heap: int


@inline
def on_stack(scratch: Scratch, model: Model, width: int) -> int:
    scratch.size = width * itemsize() * (2 if model.state_size else 1)  # a second row for the next state
    return scratch.size if scratch.size <= STACK_LIMIT else 0


@inline
def open_scratch(scratch: Scratch, model: Model, stack: int) -> Rows:
    """The rows' memory is null if there is none to be had."""
    scratch.heap = 0
    if scratch.size > STACK_LIMIT:
        scratch.heap = allocate(scratch.size + ALIGNMENT)
        stack = align(scratch.heap)
    return one_row(as_reals(stack), 2 if model.state_size else 1, 0)


@inline
def close_scratch(scratch: Scratch) -> None:
    if scratch.heap:
        free(scratch.heap)


@inline
def one_step(scratch: Scratch, saves: bool) -> Steps:
    scratch.offsets.unused, scratch.offsets.this_step, scratch.offsets.next_step, scratch.offsets.end = 0, 0, 1, 2
    return Steps(as_ints(scratch.offsets), 1, 2, saves)


@inline
def forward_sample(model: Model, scratch: Scratch, rows: Rows, state: Source, saves: bool) -> None:
    """From the inputs in the workspace. `store_state` fetches the next state."""
    if model.state_size:
        _forward_step(model, rows, one_step(scratch, saves), state)
    else:
        forward(model, one_row(rows.memory, 1, 0), no_steps())


@kernel
def _forward_step(model: Model, rows: Rows, steps: Steps, state: Source) -> None:
    rows = one_row(rows.memory, 2, 0)
    move_states(model, steps_from(state, 0, 0), rows, False)
    forward(model, rows, steps)


@kernel
def store_state(model: Model, rows: Rows, state: Source) -> None:
    move_states(model, steps_from(state, 0, 0), one_row(rows.memory, 2, 1), True)


@inline
def _bind_sample(model: Model, call: Call, x: Source, state: Source, advances: bool) -> int:
    code = bind_vector(call, faults.X, call.arrays[0], x, model.inputs, False)
    if code:
        return code
    if call.arrays[2].kind != ABSENT:
        return bind_vector(call, faults.STATE, call.arrays[2], state, model.state_size, advances)
    return refuse(call, faults.NO_STATE, faults.STATE, 0, 0, 0) if model.state_size else faults.OK


@kernel
def step(model: Model, call: Call) -> int:
    """Takes x, out and state."""
    x, out, state, scratch = unset(Source), unset(Source), unset(Source), unset(Scratch)
    code = _bind_sample(model, call, x, state, True)
    if not code:
        code = bind_vector(call, faults.OUT, call.arrays[1], out, model.outputs, True)
    if code:
        return code
    rows = open_scratch(scratch, model, stack_bytes(on_stack(scratch, model, model.forward_width)))
    if not rows.memory:
        return refuse(call, faults.TOO_LARGE, faults.X, scratch.size // 10**6, 0, 0)
    read_inputs(model, steps_from(x, 0, 0), 0, rows)
    forward_sample(model, scratch, rows, state, False)
    if model.state_size:
        store_state(model, rows, state)
    write_outputs(model, rows, steps_from(out, 0, 0))
    close_scratch(scratch)
    return faults.OK


@inline
def _bind_jacobian(model: Model, call: Call, array: Array, out: Source) -> int:
    code = check_kind(call, faults.OUT, array, True)
    rows, columns = model.outputs + model.state_size, model.inputs + model.state_size
    if not code and (array.ndim != 2 or array.axes[0].size != rows or array.axes[1].size != columns):
        return refuse(call, faults.JACOBIAN_SHAPE, faults.OUT, rows, columns, 0)
    if not code:
        attach(array, out, 0, 1)
    return code


@inline
def _seed(model: Model, rows: Rows, target: int) -> None:
    """Set the delta of one output, or of one number of the next state, to 1, and all others to 0."""
    dy = view(rows, model.dy)
    fill(dy, 0.0)
    if target < model.outputs:
        dy.data[target] = 1.0
    clear_carries(model, rows)
    for index in range(model.stage_count):
        stage = model.stages[index]
        place, units = target - model.outputs - stage.state_at, stage.carry.columns
        if 0 <= place < stage.sections * units:
            view(rows, stage.carry).data[place // units * padded(units) + place % units] = 1.0


@inline
def _write_derivatives(model: Model, rows: Rows, out: Source, target: int) -> None:
    factor = model.output_units.scale[target] if model.output_units.active and target < model.outputs else 1.0
    at, dx = locate(out, 0, target), view(rows, model.dx).data
    for column in range(model.inputs):
        per_unit = model.input_units.reciprocal[column] if model.input_units.active else 1.0
        write_number(out.kind, at, dx[column] * factor * per_unit)
        at += out.column_stride
    for index in range(model.stage_count):
        carry = view(rows, model.stages[index].carry)
        for section in range(model.stages[index].sections):
            for unit in range(carry.columns):
                write_number(out.kind, at, carry.data[section * padded(carry.columns) + unit] * factor)
                at += out.column_stride


@kernel
def jacobian(model: Model, call: Call) -> int:
    """Takes x, out and state. Each row is one backward pass."""
    x, out, state, scratch = unset(Source), unset(Source), unset(Source), unset(Scratch)
    code = _bind_sample(model, call, x, state, False)
    if not code:
        code = _bind_jacobian(model, call, call.arrays[1], out)
    if code:
        return code
    rows = open_scratch(scratch, model, stack_bytes(on_stack(scratch, model, model.width)))
    if not rows.memory:
        return refuse(call, faults.TOO_LARGE, faults.X, scratch.size // 10**6, 0, 0)
    read_inputs(model, steps_from(x, 0, 0), 0, rows)
    for target in range(model.outputs + model.state_size):
        if not target or model.state_size:  # a cell's deltas replace what its forward pass saved
            forward_sample(model, scratch, rows, state, True)
        _seed(model, rows, target)
        backward(model, model.whole, as_reals(0), rows, one_step(scratch, True), GIVEN, True)
        _write_derivatives(model, rows, out, target)
    close_scratch(scratch)
    return faults.OK


@kernel
def fill_with_nan(array: Array) -> None:
    """Mark a refused call's `out`, since `prange` can lose the exception."""
    if array.ndim > 3 or check_kind(unset(Call), faults.OUT, array, True):
        return
    for axis in range(array.ndim, 3):
        array.axes[axis].size, array.axes[axis].stride = 1, 0
    first, second, third = array.axes[0], array.axes[1], array.axes[2]
    for i in range(first.size):
        for j in range(second.size):
            for k in range(third.size):
                at = array.address + i * first.stride + j * second.stride + k * third.stride
                write_number(array.kind, at, math.nan)

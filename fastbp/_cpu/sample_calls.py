"""The entries that take one sample: `step` and `jacobian`. Their scratch is on the stack, so they are re-entrant."""

import math
from typing import Any

from fastbp import _faults as faults
from fastbp._cpu.binding import attach, check_kind, check_vector, vector_in
from fastbp._cpu.gather import move_states, read_inputs, write_outputs
from fastbp._cpu.matrix import fill
from fastbp._cpu.passes import backward, clear_carries, forward_one
from fastbp._cpu.sources import Picks, Source, locate, write_number
from fastbp._cpu.time_loop import Steps
from fastbp._cpu.workspace import Rows, one_row, view
from fastbp._formulas.losses import GIVEN
from fastbp._native.bridge import ABSENT, Array, Call, refuse
from fastbp._native.compiler import Kernel, indirect, inline, kernel, kernel_factory
from fastbp._native.records import ALIGNMENT, Reals, Record
from fastbp._native.system import (
    address,
    address_of_kernel,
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


class _Offsets(Record):
    """One step in the middle of a sequence, so that its state is neither taken from the carry nor left there."""

    unused: int
    this_step: int
    next_step: int
    end: int


@indirect
def _run_body(body: int, owner: int, call: Call, memory: Reals) -> int:  # type: ignore[empty-body]
    """Call the kernel that does an entry's work."""


@kernel
def _run_on_heap(body: int, owner: int, call: Call, size: int) -> int:
    memory = allocate(size + ALIGNMENT)
    if not memory:
        return refuse(call, faults.TOO_LARGE, faults.X, size // 10**6, 0, 0)
    code = _run_body(body, owner, call, as_reals(align(memory)))
    free(memory)
    return code


@inline
def run_with_scratch(body: int, owner: int, call: Call, width: int, is_recurrent: bool) -> int:
    size = width * itemsize() * (2 if is_recurrent else 1)
    if size > STACK_LIMIT:
        return _run_on_heap(body, owner, call, size)
    return _run_body(body, owner, call, as_reals(stack_bytes(size)))


@inline
def sample_row(memory: Reals, is_recurrent: bool) -> Rows:
    return one_row(memory, 2 if is_recurrent else 1, 0)  # a second row for the next state


@inline
def forward_sample(model: Model, rows: Rows, state: Picks, is_recurrent: bool, saves: bool) -> None:
    """From the inputs in the workspace. `store_state` fetches the next state."""
    if is_recurrent:
        move_states(model, state, rows, False)
    forward_one(model, rows, is_recurrent, saves)


@inline
def store_state(model: Model, rows: Rows, state: Picks) -> None:
    move_states(model, state, one_row(rows.memory, 2, 1), True)


@inline
def _check_sample(model: Model, call: Call, advances: bool) -> int:
    code = check_vector(call, faults.X, call.arrays[0], model.inputs, False)
    if code:
        return code
    if call.arrays[2].kind != ABSENT:
        return check_vector(call, faults.STATE, call.arrays[2], model.state_size, advances)
    return refuse(call, faults.NO_STATE, faults.STATE, 0, 0, 0) if model.state_size else faults.OK


@kernel_factory
def step_for(is_recurrent: bool) -> Kernel[Any, int]:
    """A step is so short that it pays to know the kind of network."""

    def take_step(model: Model, call: Call, memory: Reals) -> int:
        rows, state = sample_row(memory, is_recurrent), vector_in(call.arrays[2])
        read_inputs(model, vector_in(call.arrays[0]), 0, rows)
        forward_sample(model, rows, state, is_recurrent, False)
        if is_recurrent:
            store_state(model, rows, state)
        write_outputs(model, rows, vector_in(call.arrays[1]))
        return faults.OK

    variant = "_recurrent" * is_recurrent
    body = address_of_kernel(Kernel(take_step, variant))

    def step(model: Model, call: Call) -> int:
        """Takes x, out and state."""
        code = _check_sample(model, call, True)
        if not code:
            code = check_vector(call, faults.OUT, call.arrays[1], model.outputs, True)
        return code if code else run_with_scratch(body(), address(model), call, model.forward_width, is_recurrent)

    return Kernel(step, variant)


@inline
def _check_jacobian(model: Model, call: Call, array: Array) -> int:
    code = check_kind(call, faults.OUT, array, True)
    rows, columns = model.outputs + model.state_size, model.inputs + model.state_size
    if not code and (array.ndim != 2 or array.axes[0].size != rows or array.axes[1].size != columns):
        return refuse(call, faults.JACOBIAN_SHAPE, faults.OUT, rows, columns, 0)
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
def _differentiate(model: Model, call: Call, memory: Reals) -> int:
    """Each row is one backward pass."""
    is_recurrent, out, offsets = model.state_size != 0, unset(Source), unset(_Offsets)
    rows = sample_row(memory, is_recurrent)
    offsets.unused, offsets.this_step, offsets.next_step, offsets.end = 0, 0, 1, 2
    attach(call.arrays[1], out, 0, 1)
    read_inputs(model, vector_in(call.arrays[0]), 0, rows)
    for target in range(model.outputs + model.state_size):
        if not target or is_recurrent:  # a cell's deltas replace what its forward pass saved
            forward_sample(model, rows, vector_in(call.arrays[2]), is_recurrent, True)
        _seed(model, rows, target)
        backward(model, model.whole, as_reals(0), rows, Steps(as_ints(offsets), 1, 2, True), GIVEN, True)
        _write_derivatives(model, rows, out, target)
    return faults.OK


_DIFFERENTIATE = address_of_kernel(_differentiate)


@kernel
def jacobian(model: Model, call: Call) -> int:
    """Takes x, out and state."""
    code = _check_sample(model, call, False)
    if not code:
        code = _check_jacobian(model, call, call.arrays[1])
    return (
        code if code else run_with_scratch(_DIFFERENTIATE(), address(model), call, model.width, model.state_size != 0)
    )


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

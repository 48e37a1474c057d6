"""The loop over time, forward and backward. One source is compiled for each kind of cell.

A workspace holds several sequences, longest first, packed step by step: step t has the rows from
`offsets[t]` to `offsets[t + 1]`, one for each sequence that is still running. No row is padding.
"""

import functools
from typing import Any, NamedTuple

from fastbp._cpu.layers import (
    Rows,
    activation_backward,
    activation_forward,
    affine_backward,
    affine_forward,
    pass_back,
    view,
    weights_of,
)
from fastbp._cpu.matmul import multiply
from fastbp._cpu.matrix import Matrix, column_range, copy, map_vectors, row_range
from fastbp._cpu.vector_math import VectorMath
from fastbp._formulas.cells import Cell
from fastbp._native.compiler import Kernel, indirect, inline, primitive
from fastbp._native.emitter import Emitter, Value
from fastbp._native.records import Ints, Reals
from fastbp._native.system import padded
from fastbp._tables import NO_FLOOR, Model, Stage


class Steps(NamedTuple):
    """A range of time steps. `offsets` goes on for two entries past the workspace's last step."""

    offsets: Ints
    start: int
    stop: int


@indirect
def run_cell(address: int, model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
    """Call a stage's `unfold` or `fold`."""


@inline
def carry_of(stage: Stage, memory: Reals, capacity: int, sequences: int) -> Matrix:
    """All sections of the first sequences' carried state."""
    carry = view(Rows(memory, capacity, 0, sequences, False), stage.carry)
    return column_range(carry, 0, stage.sections * padded(carry.columns))


@inline
def _rows_at(rows: Rows, offsets: Ints, t: int) -> Rows:
    running = offsets[t + 1] - offsets[t]
    return Rows(rows.memory, rows.capacity, offsets[t], running, running == 1)


def _sections(e: Emitter, matrix: Any, count: int, units: Value) -> list[Any]:
    return [matrix._replace(data=matrix.data + i * e.padded(units), columns=units) for i in range(count)]


def _saved_sections(e: Emitter, cell: Cell, sums: Any, places: Any, units: Value) -> list[Any]:
    first, pitch = places
    gates = [sums._replace(data=sums.data + first + i * pitch, columns=units) for i in range(cell.sums)]
    others = sums._replace(data=sums.data + e.padded(sums.columns))
    return gates + _sections(e, others, cell.saved - cell.sums, units)


def _gate_primitives(cell: Cell) -> tuple[Any, Any]:
    packed = slice(cell.sums if cell.sums > 1 else 0)

    @primitive()
    def forward(e: Emitter, code: Value, gain: Value, gates: Any, sums: Any, old: Any, new: Any, outputs: Any) -> None:
        saved = _saved_sections(e, cell, sums, gates, outputs.columns)
        old, new = (_sections(e, state, cell.states, outputs.columns) for state in (old, new))
        for option in e.cases(code, range(len(cell.formulas))):

            def step(*values: Value, formula: Any = cell.formulas[option].forward) -> list[Any]:
                kept, state = formula(VectorMath(e), e.vector(gain), values[: cell.sums], values[cell.sums :])
                return [*state, state[0], *kept]

            map_vectors(e, step, [*saved[: cell.sums], *old], [*new, outputs, *saved], packed=saved[packed])

    @primitive()
    def backward(
        e: Emitter, code: Value, gain: Value, gates: Any, sums: Any, old: Any, carry: Any, d_outputs: Any
    ) -> None:
        saved = _saved_sections(e, cell, sums, gates, d_outputs.columns)
        old, carry = (_sections(e, state, cell.states, d_outputs.columns) for state in (old, carry))
        for option in e.cases(code, range(len(cell.formulas))):

            def step(dy: Value, *values: Value, formula: Any = cell.formulas[option].backward) -> list[Any]:
                kept, state, (dh, *rest) = values[: cell.saved], values[cell.saved :], values[-cell.states :]
                d_sums, bypass = formula(VectorMath(e), e.vector(gain), kept, state, (dh + dy, *rest))
                return [*d_sums, *bypass]

            map_vectors(e, step, [d_outputs, *saved, *old, *carry], [*saved[: cell.sums], *carry], packed=saved[packed])

    return forward, backward


@functools.cache
def cell_kernels(cell: Cell, is_deep: bool) -> tuple[Kernel[Any, None], Kernel[Any, None]]:
    """A stage's `unfold` and `fold`. `is_deep` says whether it has inner stages."""
    gates_forward, gates_backward = _gate_primitives(cell)

    @inline
    def step_forward(model: Model, stage: Stage, now: Rows) -> None:
        state = view(now, stage.state)
        fed = column_range(view(now, stage.sums), stage.hidden_column, stage.hidden.columns)
        multiply(state, weights_of(model, stage.hidden), fed, fed, NO_FLOOR, now.single)
        last = stage
        for index in range(stage.inner_count if is_deep else 0):
            activation_forward(last, now)
            last = stage.inner[index]
            affine_forward(model, last, now)
        following = row_range(state, now.total, now.total)
        gates, sums = (last.gates.first, last.gates.pitch), view(now, last.sums)
        gates_forward(last.activation, last.gain, gates, sums, state, following, view(now, last.outputs))

    @inline
    def step_backward(model: Model, mirror: Reals, stage: Stage, now: Rows) -> None:
        depth = stage.inner_count if is_deep else 0
        last = stage.inner[depth - 1] if depth else stage
        state, carry = view(now, stage.state), carry_of(stage, now.memory, now.capacity, now.total)
        gates, sums = (last.gates.first, last.gates.pitch), view(now, last.sums)
        gates_backward(last.activation, last.gain, gates, sums, state, carry, view(now, last.d_outputs))
        for index in range(depth - 1, -1, -1):
            affine_backward(model, mirror, stage.inner[index], now)
            activation_backward(stage.inner[index - 1] if index else stage, now)
        delta = column_range(view(now, stage.d_sums), stage.hidden_column, stage.hidden.columns)
        pass_back(model, mirror, stage.hidden, delta, carry, carry, now.single)

    def unfold(model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
        """The sums hold the inputs' share already. Sequences start from the carry and end in it."""
        offsets = steps.offsets
        carry = carry_of(stage, rows.memory, rows.capacity, offsets[1])
        states = Matrix(rows.memory + stage.state.at * rows.capacity, carry.rows, carry.columns, carry.stride)
        if steps.start == 0:
            copy(carry, states)
        for t in range(steps.start, steps.stop):
            now = _rows_at(rows, offsets, t)
            if now.single:  # constants, so that this copy of the step has no loops over rows
                step_forward(model, stage, Rows(now.memory, now.capacity, now.first, 1, True))
            else:
                step_forward(model, stage, now)
            going_on = offsets[t + 2] - offsets[t + 1]
            if going_on < now.total:
                ended = now.total - going_on
                copy(row_range(states, offsets[t + 2], ended), row_range(carry, going_on, ended))

    def fold(model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
        """Turn the outputs' deltas, and those in the carry, into the sums' deltas."""
        for t in range(steps.stop - 1, steps.start - 1, -1):
            now = _rows_at(rows, steps.offsets, t)
            if now.single:
                step_backward(model, mirror, stage, Rows(now.memory, now.capacity, now.first, 1, True))
            else:
                step_backward(model, mirror, stage, now)

    variant = f"_{cell.name}_deep" if is_deep else f"_{cell.name}"
    return Kernel(unfold, variant), Kernel(fold, variant)

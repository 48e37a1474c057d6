"""The loop over time, forward and backward. One source is compiled for each kind of cell.

A workspace holds several sequences, longest first, packed step by step: step t has the rows up to
`offsets[t + 1]`, one for each sequence that is still running. They begin at `offsets[t]`, or in a narrow workspace at
the next whole vector.
"""

from typing import Any, NamedTuple

from fastbp._cpu.layers import (
    activation_backward,
    activation_forward,
    add_product,
    affine_backward,
    affine_forward,
    pass_back,
)
from fastbp._cpu.matrix import copy, copy_exactly, map_vectors
from fastbp._cpu.team import Team
from fastbp._cpu.vector_math import VectorMath
from fastbp._cpu.workspace import Rows, as_single, other_rows, unit_range, view, whole_state
from fastbp._formulas.cells import Cell
from fastbp._native.compiler import Kernel, indirect, inline, kernel_factory, primitive
from fastbp._native.emitter import INT, Emitter, Value
from fastbp._native.records import Ints, Reals
from fastbp._native.system import padded
from fastbp._tables import Model, Stage


class Steps(NamedTuple):
    """A range of time steps. `offsets` goes on for two entries past the workspace's last step."""

    offsets: Ints
    start: int
    stop: int
    saves: bool  # whether a backward pass will follow


class Spacing(NamedTuple):
    """How far, in memory, the sections of a cell's values lie from the start of their buffers."""

    first_gate: int
    gate: int  # from one to the next
    others: int  # what the cell saves besides its sums
    section: int  # from one of those to the next, and likewise in the state
    narrow: bool


@indirect
def run_cell(address: int, model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
    """Call a stage's `unfold` or `fold`."""


@indirect
def run_lone_step(
    address: int, model: Model, stage: Stage, memory: Reals, capacity: int, row: int, saves: bool, odd: bool, team: Team
) -> None:
    """Call a stage's `lone_step`."""


@inline
def first_row(offset: int, narrow: bool) -> int:
    return padded(offset) if narrow else offset


@inline
def _rows_at(rows: Rows, offsets: Ints, t: int) -> Rows:
    first = first_row(offsets[t], rows.narrow)
    return other_rows(rows, first, offsets[t + 1] - first)


@inline
def _spacing(stage: Stage, rows: Rows) -> Spacing:
    unit, gates = rows.capacity if rows.narrow else 1, stage.gates
    others, section = padded(stage.sums.columns), padded(stage.outputs.columns)
    return Spacing(gates.first * unit, gates.pitch * unit, others * unit, section * unit, rows.narrow)


def _gate_primitives(cell: Cell) -> tuple[Any, Any]:
    def sections(like: Any, matrix: Any, first: Any, pitch: Value, count: int) -> list[Any]:
        return [like._replace(data=matrix.data + first + i * pitch, stride=matrix.stride) for i in range(count)]

    def saved_in(like: Any, sums: Any, spacing: Any) -> list[Any]:
        gates = sections(like, sums, spacing.first_gate, spacing.gate, cell.sums)
        return gates + sections(like, sums, spacing.others, spacing.section, cell.saved - cell.sums)

    def run(e: Emitter, step: Any, inputs: list[Any], outputs: list[Any], saved: list[Any], spacing: Any) -> None:
        packed = saved[: cell.sums] if cell.sums > 1 else []
        map_vectors(e, step, inputs, outputs, packed=packed, keeps_padding=spacing.narrow == 0)

    @primitive()
    def forward(e: Emitter, code: Value, gain: Value, saves: Value, spacing: Any, matrices: Any) -> None:
        sums, old, new, y = matrices
        saved = saved_in(y, sums, spacing)
        old, new = (sections(y, state, 0, spacing.section, cell.states) for state in (old, new))
        # Stores among packed gates stall the loads of their next vector, so they are left out where they can be.
        for is_saving in e.cases(saves.cast(INT), (1, 0)) if cell.sums > 1 else (1,):
            written = saved if is_saving else []
            for option in e.cases(code, range(len(cell.formulas))):

                def step(*values: Value, formula: Any = cell.formulas[option].forward, n: int = len(written)) -> Any:
                    kept, state = formula(VectorMath(e), e.vector(gain), values[: cell.sums], values[cell.sums :])
                    return [*state, state[0], *kept[:n]]

                run(e, step, [*saved[: cell.sums], *old], [*new, y, *written], saved, spacing)

    @primitive()
    def backward(e: Emitter, code: Value, gain: Value, spacing: Any, sums: Any, old: Any, carry: Any, dy: Any) -> None:
        saved = saved_in(dy, sums, spacing)
        old, carry = (sections(dy, state, 0, spacing.section, cell.states) for state in (old, carry))
        for option in e.cases(code, range(len(cell.formulas))):

            def step(dy: Value, *values: Value, formula: Any = cell.formulas[option].backward) -> list[Any]:
                kept, state, (dh, *rest) = values[: cell.saved], values[cell.saved :], values[-cell.states :]
                d_sums, bypass = formula(VectorMath(e), e.vector(gain), kept, state, (dh + dy, *rest))
                return [*d_sums, *bypass]

            run(e, step, [dy, *saved, *old, *carry], [*saved[: cell.sums], *carry], saved, spacing)

    return forward, backward


@kernel_factory
def cell_kernels(cell: Cell, is_deep: bool) -> tuple[Kernel[Any, None], ...]:
    """A stage's `unfold`, `fold` and `lone_step`. `is_deep` says whether it has inner stages."""
    gates_forward, gates_backward = _gate_primitives(cell)

    @inline
    def step_forward(model: Model, stage: Stage, now: Rows, saves: bool, odd: bool) -> None:
        state = view(now, stage.state)
        fed = unit_range(now, view(now, stage.sums), stage.hidden_column, stage.hidden.columns)
        add_product(model, stage.hidden, state, fed, now, odd)
        last = stage
        for index in range(stage.inner_count if is_deep else 0):
            activation_forward(last, now)
            last = stage.inner[index]
            affine_forward(model, last, view(now, last.inputs), now)
        following = view(other_rows(now, first_row(now.first + now.total, now.narrow), now.total), stage.state)
        sums, y = view(now, last.sums), view(now, last.outputs)
        gates_forward(last.activation, last.gain, saves, _spacing(last, now), (sums, state, following, y))

    @inline
    def step_backward(model: Model, mirror: Reals, stage: Stage, now: Rows, t: int) -> None:
        depth = stage.inner_count if is_deep else 0
        last = stage.inner[depth - 1] if depth else stage
        state, carry = view(now, stage.state), view(other_rows(now, 0, now.total), stage.carry)
        sums, dy = view(now, last.sums), view(now, last.d_outputs)
        gates_backward(last.activation, last.gain, _spacing(last, now), sums, state, carry, dy)
        for index in range(depth - 1, -1, -1):
            affine_backward(model, mirror, stage.inner[index], now)
            activation_backward(stage.inner[index - 1] if index else stage, now)
        delta = unit_range(now, view(now, stage.d_sums), stage.hidden_column, stage.hidden.columns)
        pass_back(model, mirror, stage.hidden, delta, carry, carry, now, t & 1 == 1)

    def lone_step(
        model: Model, stage: Stage, memory: Reals, capacity: int, row: int, saves: bool, odd: bool, team: Team
    ) -> None:
        step_forward(model, stage, Rows(memory, capacity, row, 1, True, False, 0, team), saves, odd)

    variant = f"_{cell.name}_deep" if is_deep else f"_{cell.name}"
    step_alone = Kernel(lone_step, variant)

    def unfold(model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
        """The sums hold the inputs' share already. Sequences start from the carry and end in it."""
        if steps.start == 0:
            now = _rows_at(rows, steps.offsets, 0)
            copy(whole_state(now, stage, stage.carry), whole_state(now, stage, stage.state))
        for t in range(steps.start, steps.stop):
            now, then = _rows_at(rows, steps.offsets, t), _rows_at(rows, steps.offsets, t + 1)
            if now.total == 1 and not rows.narrow:
                step_alone(model, stage, now.memory, now.capacity, now.first, steps.saves, t & 1 == 1, now.team)
            else:
                step_forward(model, stage, now, True, t & 1 == 1)
            if then.total < now.total:
                ended = other_rows(rows, then.first + then.total, now.total - then.total)
                carries = other_rows(rows, then.total, ended.total)
                copy_exactly(whole_state(ended, stage, stage.state), whole_state(carries, stage, stage.carry))

    def fold(model: Model, mirror: Reals, stage: Stage, rows: Rows, steps: Steps) -> None:
        """Turn the outputs' deltas, and those in the carry, into the sums' deltas."""
        for t in range(steps.stop - 1, steps.start - 1, -1):
            now = _rows_at(rows, steps.offsets, t)
            if now.total == 1 and not rows.narrow:
                step_backward(model, mirror, stage, as_single(now), t)
            else:
                step_backward(model, mirror, stage, now, t)

    return Kernel(unfold, variant), Kernel(fold, variant), step_alone

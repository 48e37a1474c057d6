"""One time step of a tile of samples or sequences, forward and backward, shared by a block's threads.

Each phase deals its numbers out to the threads and ends at a barrier. Whether a barrier is reached
depends only on the tables, never on the thread or on the data.
"""

from typing import Any, NamedTuple

from fastbp._cuda.formulas import SAVED, SUMS, activate, cell_backward, cell_forward, exp, log, slope
from fastbp._cuda.primitives import barrier, device, like
from fastbp._cuda.tables import NO_CELL, link_at
from fastbp._formulas.activations import SOFTMAX


class Work(NamedTuple):
    """What a thread works with. In the workspace, a time step has a row for each of the tile's lanes."""

    thread: int
    threads: int
    weights: Any
    memory: Any  # the workspace
    capacity: int
    zero: Any


@device
def meet(work: Work) -> None:
    if work.threads > 1:  # `device_step` is one thread inside someone else's block
        barrier()


@device
def at(work: Work, buffer: Any, row: int) -> int:
    return buffer.at * work.capacity + row * buffer.stride


@device
def _panel_width(link: Any, product: Any, start: int) -> int:
    return min(link.panel, (product.columns - start + link.lanes - 1) & -link.lanes)


@device
def _down_column(work: Work, link: Any, product: Any, column: int, values: int) -> Any:
    """The dot product of a column of weights and the workspace from `values` on."""
    start = column - column % link.panel
    first, width, total = (
        product.at + start * (product.rows - 1) + column,
        _panel_width(link, product, start),
        work.zero,
    )
    for row in range(product.rows):
        total += work.weights[first + row * width] * work.memory[values + row]
    return total


@device
def _along_row(work: Work, link: Any, product: Any, row: int, values: int) -> Any:
    total = work.zero
    for start in range(0, product.columns, link.panel):
        first = product.at + start * (product.rows - 1) + row * _panel_width(link, product, start)
        for column in range(start, min(start + link.panel, product.columns)):
            total += work.weights[first + column] * work.memory[values + column]
    return total


@device
def _affine_forward(work: Work, link: Any, first: int, lanes: int) -> None:
    """The sums, and an elementwise activation of them."""
    stage, product = link.stage, link.stage.product
    for index in range(work.thread, lanes * stage.sums.columns, work.threads):
        lane, column = divmod(index, stage.sums.columns)
        total, inputs = work.weights[stage.bias + column], at(work, stage.inputs, first + lane)
        if product.flipped:
            if column < product.rows:
                total += _along_row(work, link, product, column, inputs)
        elif column < product.columns:
            total += _down_column(work, link, product, column, inputs)
        if stage.sections and 0 <= column - stage.hidden_column < stage.hidden.columns:
            total += _down_column(work, link, stage.hidden, column - stage.hidden_column, at(work, stage.carry, lane))
        work.memory[at(work, stage.sums, first + lane) + column] = total
        if link.formula == NO_CELL and stage.activation != SOFTMAX:
            (y,) = activate(stage.activation, like(total, stage.gain) * total)
            work.memory[at(work, stage.outputs, first + lane) + column] = y
    meet(work)


@device
def _softmax_forward(work: Work, stage: Any, first: int, lanes: int) -> None:
    """Leaves the log-probabilities in place of the sums."""
    memory, gain = work.memory, like(work.zero, stage.gain)
    for row in range(first + work.thread, first + lanes, work.threads):
        sums, outputs, total = at(work, stage.sums, row), at(work, stage.outputs, row), work.zero
        top = memory[sums]
        for column in range(stage.sums.columns):
            top = memory[sums + column] if memory[sums + column] > top else top
        for column in range(stage.sums.columns):
            total += exp(gain * (memory[sums + column] - top))
        for column in range(stage.sums.columns):
            memory[sums + column] = gain * (memory[sums + column] - top) - log(total)
            memory[outputs + column] = exp(memory[sums + column])
    meet(work)


@device
def _section_at(link: Any, section: int) -> int:
    """Where a section of a cell's sums, or of what it saves besides, begins in a row."""
    stage = link.stage
    if section < link.sums:
        return stage.gates.first + section * stage.gates.pitch
    return ((stage.sums.columns + link.lanes - 1) & -link.lanes) + (section - link.sums) * link.section


@device
def _saved(work: Work, link: Any, start: int, count: int) -> tuple[Any, ...]:
    """One unit's number in each of `count` sections, then zeros."""
    memory, zero = work.memory, work.zero
    return (
        memory[start + _section_at(link, 0)],
        memory[start + _section_at(link, 1)] if count > 1 else zero,
        memory[start + _section_at(link, 2)] if count > 2 else zero,
        memory[start + _section_at(link, 3)] if count > 3 else zero,
        memory[start + _section_at(link, 4)] if count > 4 else zero,
    )


@device
def _state(work: Work, link: Any, start: int) -> tuple[Any, ...]:
    return work.memory[start], work.memory[start + link.section] if link.head.sections > 1 else work.zero


@device
def _cell_forward(work: Work, link: Any, first: int, lanes: int, running: int) -> None:
    stage, head, memory = link.stage, link.head, work.memory
    for index in range(work.thread, lanes * stage.outputs.columns, work.threads):
        lane, unit = divmod(index, stage.outputs.columns)
        sums, carry = at(work, stage.sums, first + lane) + unit, at(work, head.carry, lane) + unit
        s, old = _saved(work, link, sums, link.sums), _state(work, link, carry)
        new = cell_forward(link.formula, like(work.zero, stage.gain), s[0], s[1], s[2], s[3], old[0], old[1])
        for section in range(link.saved):
            memory[sums + _section_at(link, section)] = new[section]
        for section in range(head.sections):
            memory[at(work, head.state, first + lane) + unit + section * link.section] = old[section]
            if running >> lane & 1:
                memory[carry + section * link.section] = new[SAVED + section]
        memory[at(work, stage.outputs, first + lane) + unit] = new[SAVED]
    meet(work)


@device
def forward(work: Work, model: Any, first: int, lanes: int, running: int) -> None:
    """From x to y in the rows from `first`. Only the lanes whose bit is set in `running` advance their carry."""
    for index in range(model.stage_count):
        link = link_at(model.stages, index)
        _affine_forward(work, link, first, lanes)
        if link.formula != NO_CELL:
            _cell_forward(work, link, first, lanes, running)
        elif link.stage.activation == SOFTMAX:
            _softmax_forward(work, link.stage, first, lanes)


@device
def _cell_backward(work: Work, link: Any, first: int, lanes: int) -> None:
    stage, head, memory = link.stage, link.head, work.memory
    for index in range(work.thread, lanes * stage.outputs.columns, work.threads):
        lane, unit = divmod(index, stage.outputs.columns)
        sums, carry = at(work, stage.sums, first + lane) + unit, at(work, head.carry, lane) + unit
        s, d = _saved(work, link, sums, link.saved), _state(work, link, carry)
        old = _state(work, link, at(work, head.state, first + lane) + unit)
        dh, gain = d[0] + memory[at(work, stage.d_outputs, first + lane) + unit], like(work.zero, stage.gain)
        deltas = cell_backward(link.formula, gain, s[0], s[1], s[2], s[3], s[4], old[0], old[1], dh, d[1])
        for section in range(link.sums):
            memory[sums + _section_at(link, section)] = deltas[section]
        for section in range(head.sections):
            memory[carry + section * link.section] = deltas[SUMS + section]
    meet(work)


@device
def _activation_backward(work: Work, stage: Any, first: int, lanes: int) -> None:
    memory, gain, units = work.memory, like(work.zero, stage.gain), stage.outputs.columns
    if stage.activation == SOFTMAX:
        for row in range(first + work.thread, first + lanes, work.threads):
            deltas, outputs, mean = at(work, stage.d_outputs, row), at(work, stage.outputs, row), work.zero
            for unit in range(units):
                mean += memory[deltas + unit] * memory[outputs + unit]
            for unit in range(units):
                memory[deltas + unit] = gain * memory[outputs + unit] * (memory[deltas + unit] - mean)
    else:
        for index in range(work.thread, lanes * units, work.threads):
            row, unit = first + index // units, index % units
            s, y = memory[at(work, stage.sums, row) + unit], memory[at(work, stage.outputs, row) + unit]
            memory[at(work, stage.d_outputs, row) + unit] *= gain * slope(stage.activation, gain * s, y)[0]
    meet(work)


@device
def _affine_backward(work: Work, link: Any, first: int, lanes: int, to_inputs: bool) -> None:
    stage = link.stage
    for index in range(work.thread, lanes * stage.inputs.columns if to_inputs else 0, work.threads):
        lane, column = divmod(index, stage.inputs.columns)
        deltas = at(work, stage.d_sums, first + lane)
        if stage.product.flipped:
            total = _down_column(work, link, stage.product, column, deltas)
        else:
            total = _along_row(work, link, stage.product, column, deltas)
        work.memory[at(work, stage.d_inputs, first + lane) + column] = total
    for index in range(work.thread, lanes * stage.hidden.rows, work.threads):
        lane, unit = divmod(index, stage.hidden.rows)
        deltas = at(work, stage.d_sums, first + lane) + stage.hidden_column
        work.memory[at(work, stage.carry, lane) + unit] += _along_row(work, link, stage.hidden, unit, deltas)
    meet(work)


@device
def backward(work: Work, model: Any, first: int, lanes: int, from_sums: bool) -> None:
    """From dy and the deltas in the carries to every stage's `d_sums`. The entropies' dy is `from_sums`."""
    for index in range(model.stage_count - 1, -1, -1):
        link = link_at(model.stages, index)
        if link.formula != NO_CELL:
            _cell_backward(work, link, first, lanes)
        elif not (from_sums and index == model.stage_count - 1):
            _activation_backward(work, link.stage, first, lanes)
        _affine_backward(work, link, first, lanes, index > 0)


@device
def carry_of(work: Work, model: Any, lane: int, column: int) -> int:
    """Where a column of the caller's state is in the workspace."""
    for index in range(model.stage_count):
        link = link_at(model.stages, index)
        head = link.head
        if link.formula != NO_CELL and column < head.state_at + head.sections * head.carry.columns:
            section, unit = divmod(column - head.state_at, head.carry.columns)
            return at(work, head.carry, lane) + section * link.section + unit
    return 0

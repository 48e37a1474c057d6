"""A block of sequences through a recurrent network: backpropagation through time."""

from typing import NamedTuple

from fastbp._cpu.gather import (
    move_states,
    read_inputs,
    read_targets,
    read_weights,
    write_input_deltas,
    write_outputs,
)
from fastbp._cpu.job import (
    DIFFERENTIATE,
    PREDICT,
    SPAN_ROWS,
    Job,
    Lane,
    gradient_of,
    indices_of,
    put_partial,
    workspace_of,
)
from fastbp._cpu.layers import Rows, view, weight_gradients
from fastbp._cpu.matrix import Column, fill
from fastbp._cpu.passes import UNSCORED, Score, backward_rows, clear_carries, forward_rows, score
from fastbp._cpu.sources import Picks, Source, locate, steps_from
from fastbp._cpu.time_loop import Steps
from fastbp._formulas.losses import GIVEN
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Ints, Reals
from fastbp._native.system import clear_bytes, copy_bytes, itemsize, larger, size_of, smaller, unset
from fastbp._tables import Buffer, Model

FEWEST_UNREAD_ROWS = 32  # that are worth a span of their own


class Block(NamedTuple):
    memory: Reals
    lanes: Lane  # longest first
    sequences: int
    addresses: Ints  # scratch for the rows of one span
    offsets: Ints
    origin: int  # the step of the lanes that is step 0 of the workspace
    unread: int  # nothing reads the outputs of this many first steps, so they go through `body` alone
    body: Model  # the network up to its last recurrent layer


@inline
def _sort_longest_first(lanes: Lane, count: int) -> None:
    moved = unset(Lane)
    for index in range(1, count):
        place = index
        while place and lanes[place - 1].steps < lanes[index].steps:
            place -= 1
        if place < index:
            copy_bytes(lanes[index], moved, size_of(Lane))
            copy_bytes(lanes[place], lanes[place + 1], (index - place) * size_of(Lane))
            copy_bytes(moved, lanes[place], size_of(Lane))


@inline
def _pack(block: Block, steps: int) -> None:
    running, row = block.sequences, 0
    for t in range(steps):
        while block.lanes[running - 1].steps <= block.origin + t:
            running -= 1
        block.offsets[t], row = row, row + running
    block.offsets[steps] = block.offsets[steps + 1] = row


@inline
def _rows_of(job: Job, block: Block, start: int, stop: int) -> Rows:
    return Rows(block.memory, job.capacity, block.offsets[start], block.offsets[stop] - block.offsets[start], False)


@kernel
def _pick(source: Source, block: Block, start: int, stop: int) -> Picks:
    """The source's rows for a span of steps, in the workspace's order."""
    if block.sequences == 1:
        return steps_from(source, block.lanes.sequence, block.lanes.start + block.origin + start)
    first = block.offsets[start]
    for index in range(block.offsets[start + 1] - first):
        lane = block.lanes[index]
        address = locate(source, lane.sequence, lane.start + block.origin)
        for t in range(start, smaller(stop, lane.steps - block.origin)):
            block.addresses[block.offsets[t] - first + index] = address + t * source.step_stride
    return Picks(source.kind, 0, 1, block.addresses, source.column_stride)


@inline
def _move_states(job: Job, block: Block, source: Source, outward: bool) -> None:
    for index in range(block.sequences):
        block.addresses[index] = block.lanes[index].slot
    picks = Picks(source.kind, source.address, source.sequence_stride, block.addresses, source.column_stride)
    move_states(job.model, picks, Rows(block.memory, job.capacity, 0, block.sequences, False), outward)


@inline
def _write_last_outputs(job: Job, block: Block, start: int, stop: int) -> None:
    for index in range(block.sequences):
        last = block.lanes[index].steps - 1 - block.origin
        if start <= last < stop:
            row = Rows(block.memory, job.capacity, block.offsets[last] + index, 1, False)
            write_outputs(job.model, row, steps_from(job.data.out, block.lanes[index].sequence, 0))


@inline
def _score_span(job: Job, block: Block, start: int, stop: int) -> Score:
    model, data, rows = job.model, job.data, _rows_of(job, block, start, stop)
    read_targets(model, data, _pick(data.y, block, start, stop), job.loss, rows)
    weights = view(rows, model.row_weights).data
    if data.weights.kind:
        read_weights(model, data, _pick(data.weights, block, start, stop), rows)
    else:
        for row in range(rows.total):
            weights[row] = 1.0
    for index in range(block.sequences):
        lane = block.lanes[index]
        for t in range(start, smaller(stop, smaller(lane.scored, lane.steps) - block.origin)):
            weights[block.offsets[t] - rows.first + index] = UNSCORED
    return score(model, rows, Column(weights, 1), job.loss, job.goal == DIFFERENTIATE)


@inline
def _forward_span(job: Job, block: Block, start: int, stop: int) -> Score:
    model, data, rows = job.model, job.data, _rows_of(job, block, start, stop)
    read_inputs(model, _pick(data.x, block, start, stop), data.is_scaled, rows)
    is_unread = block.origin + stop <= block.unread
    forward_rows(block.body if is_unread else model, rows, Steps(block.offsets, start, stop))
    if is_unread:
        return Score(0.0, 0.0, 0.0)
    if job.goal != PREDICT:
        return _score_span(job, block, start, stop)
    if model.last_only:
        _write_last_outputs(job, block, start, stop)
    elif data.out.kind:
        write_outputs(model, rows, _pick(data.out, block, start, stop))
    return Score(0.0, 0.0, 0.0)


@inline
def _backward(job: Job, block: Block, span: int, gradient: Reals) -> None:
    model, out, steps = job.model, job.data.out, block.lanes.steps
    clear_carries(model, block.memory, job.capacity, block.sequences)
    if not steps:
        clear_bytes(gradient, model.size * itemsize())
    stop = steps
    while stop:
        is_unread = stop <= block.unread
        start = larger(stop - span, 0 if is_unread else block.unread)
        rows, part = _rows_of(job, block, start, stop), block.body if is_unread else model
        if is_unread:
            fill(view(rows, part.dy), 0.0)
        backward_rows(
            part, job.mirror, rows, Steps(block.offsets, start, stop), GIVEN if is_unread else job.loss, out.kind != 0
        )
        weight_gradients(part, rows, gradient, stop < steps)
        if out.kind:
            write_input_deltas(model, rows, _pick(out, block, start, stop))
        stop = start


@inline
def _unread_steps(job: Job, lanes: Lane, count: int) -> int:
    if job.goal == PREDICT and not job.model.last_only:
        return 0 if job.data.out.kind else lanes.steps
    steps = lanes.steps - 1  # the last span starts every piece's gradient
    for index in range(count):
        steps = smaller(steps, lanes[index].scored)
    return steps if steps * count >= FEWEST_UNREAD_ROWS else 0


@inline
def _describe_body(model: Model, body: Model) -> None:
    copy_bytes(model, body, size_of(Model))
    body.stage_count, body.piece_count = model.body_stages, model.body_pieces
    if model.body_stages < model.stage_count:
        copy_bytes(model.stages[model.body_stages].d_inputs, body.dy, size_of(Buffer))


@kernel
def run_sequence_block(job: Job, task: int, thread: int) -> None:
    first, memory = (job.first_block + task) * job.block_size, workspace_of(job, task, thread)
    lanes, count = job.lanes[first], smaller(job.block_size, job.count - first)
    _sort_longest_first(lanes, count)
    indices, unread, body = indices_of(job, memory), _unread_steps(job, lanes, count), unset(Model)
    if unread:
        _describe_body(job.model, body)
    whole = Block(memory, lanes, count, indices, indices + SPAN_ROWS, 0, unread, body)
    if job.state_in.kind:
        _move_states(job, whole, job.state_in, False)
    else:
        clear_carries(job.model, memory, job.capacity, count)

    # Deltas need every step kept. Otherwise each span takes the place of the one before.
    keeps_steps, span = job.goal == DIFFERENTIATE, SPAN_ROWS // count
    loss, weight, targets, done = 0.0, 0.0, 0.0, 0
    while done < lanes.steps:
        steps = smaller(span, (unread if done < unread else lanes.steps) - done)
        block = Block(memory, lanes, count, whole.addresses, whole.offsets, 0 if keeps_steps else done, unread, body)
        if done == block.origin:
            _pack(block, lanes.steps if keeps_steps else steps)
        part = _forward_span(job, block, done - block.origin, done - block.origin + steps)
        loss, weight, targets, done = (
            loss + part.loss,
            weight + part.weight,
            targets + part.targets,
            done + steps,
        )
    put_partial(job, task, Score(loss, weight, targets))
    if job.state_out.kind:
        _move_states(job, whole, job.state_out, True)
    if keeps_steps:
        _backward(job, whole, span, gradient_of(job, task))

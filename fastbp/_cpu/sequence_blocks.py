"""A block of sequences through a recurrent network: backpropagation through time."""

from fastbp._cpu.gather import (
    move_states,
    read_inputs,
    read_targets,
    read_weights,
    write_input_deltas,
    write_outputs,
)
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, Lane, gradient_of, put_partial
from fastbp._cpu.layers import weight_gradients
from fastbp._cpu.matrix import fill
from fastbp._cpu.packing import Block, open_block, pack, pick, prefetch_span, rows_of, starts_in
from fastbp._cpu.passes import UNSCORED, Score, backward_rows, clear_carries, forward_rows, no_steps, score
from fastbp._cpu.sources import Picks, Source, steps_from
from fastbp._cpu.time_loop import Steps
from fastbp._cpu.workspace import input_rows, other_rows, view
from fastbp._formulas.losses import GIVEN
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Reals
from fastbp._native.system import clear_bytes, copy_bytes, itemsize, larger, smaller, unset

FEWEST_UNREAD_ROWS = 32  # that are worth a span of their own


@inline
def _move_states(job: Job, block: Block, source: Source, outward: bool) -> None:
    for index in range(block.sequences):
        block.addresses[index] = block.lanes[index].slot
    picks = Picks(source.kind, source.address, source.sequence_stride, block.addresses, source.column_stride)
    move_states(job.model, picks, other_rows(rows_of(block, 0, 0), 0, block.sequences), outward)


@inline
def _write_last_outputs(job: Job, block: Block, start: int, stop: int) -> None:
    for index in range(block.sequences - 1, -1, -1):
        last = block.lanes[index].steps - 1 - block.origin
        if last >= stop:
            break
        if last >= start:
            row = rows_of(block, last, last + 1).first + index
            out = steps_from(job.data.out, block.lanes[index].sequence, 0)
            write_outputs(job.model, other_rows(rows_of(block, start, stop), row, 1), out)


@inline
def _mark_unscored(block: Block, start: int, stop: int, weights: Reals) -> None:
    first = rows_of(block, start, stop).first
    for t in range(start, stop if block.narrow else smaller(stop, block.all_scored - block.origin)):
        step = rows_of(block, t, t + 1)
        own, running = weights + (step.first - first), block.offsets[t + 1] - step.first
        for index in range(running if block.origin + t < block.all_scored else 0):
            if block.origin + t < block.lanes[index].scored:
                own[index] = UNSCORED
        for index in range(running, step.total):
            own[index] = UNSCORED


@inline
def _score_span(job: Job, block: Block, start: int, stop: int) -> Score:
    model, data, rows = job.model, job.data, rows_of(block, start, stop)
    read_targets(model, pick(data.y, block.y_starts, block, start, stop), job.loss, data.labels, data.is_scaled, rows)
    prefetch_span(data, data.y, block.y_starts, 1 if data.labels else model.outputs, rows.narrow, block, start, stop)
    weights = view(rows, model.row_weights).data
    if data.weights.kind:
        read_weights(model, data, pick(data.weights, block.weight_starts, block, start, stop), rows)
    else:
        copy_bytes(model.ones, weights, rows.total * itemsize())
    _mark_unscored(block, start, stop, weights)
    return score(model, rows, weights, job.loss, job.goal == DIFFERENTIATE)


@inline
def _forward_span(job: Job, block: Block, start: int, stop: int) -> Score:
    model, data, rows = job.model, job.data, rows_of(block, start, stop)
    x = read_inputs(model, pick(data.x, block.x_starts, block, start, stop), data.is_scaled, rows)
    is_unread = block.origin + stop <= block.unread
    prefetch_span(data, data.x, block.x_starts, model.inputs, input_rows(model, rows).narrow, block, start, stop)
    steps = Steps(block.offsets, start, stop, job.goal == DIFFERENTIATE)
    forward_rows(model, model.body if is_unread else model.whole, x, rows, steps)
    if is_unread:
        return Score(0.0, 0.0, 0)
    if job.goal != PREDICT:
        return _score_span(job, block, start, stop)
    if model.last_only:
        _write_last_outputs(job, block, start, stop)
    elif data.out.kind:
        write_outputs(model, rows, pick(data.out, block.out_starts, block, start, stop))
    return Score(0.0, 0.0, 0)


@inline
def _head_backward(job: Job, block: Block, start: int, stop: int, gradient: Reals) -> None:
    """The last dense layers need no later step, so they pass their deltas back while the span is in cache."""
    model, rows = job.model, rows_of(block, start, stop)
    if stop > block.unread:
        backward_rows(model, model.head, job.mirror, rows, no_steps(), job.loss, False)
        weight_gradients(model, model.head, rows, gradient, start > block.unread)
    else:
        fill(view(rows, model.body_dy), 0.0)


@inline
def _body_backward(job: Job, block: Block, gradient: Reals) -> None:
    model, out, steps = job.model, job.data.out, block.lanes.steps
    clear_carries(model, other_rows(rows_of(block, 0, 0), 0, block.sequences))
    if not steps:
        clear_bytes(gradient, model.size * itemsize())
    stop = steps
    while stop:
        start = larger(stop - block.span, 0)
        rows = rows_of(block, start, stop)
        backward_rows(
            model,
            model.body,
            job.mirror,
            rows,
            Steps(block.offsets, start, stop, job.goal == DIFFERENTIATE),
            GIVEN,
            out.kind != 0,
        )
        weight_gradients(model, model.body, rows, gradient, stop < steps)
        if out.kind:
            write_input_deltas(model, rows, pick(out, block.out_starts, block, start, stop))
        stop = start


@inline
def _unread_steps(job: Job, lanes: Lane, count: int) -> int:
    if job.goal == PREDICT and not job.model.last_only:
        return 0 if job.data.out.kind else lanes.steps
    steps = lanes.steps - 1  # so that every piece gets a gradient
    for index in range(count):
        steps = smaller(steps, lanes[index].scored)
    return steps if steps * count >= FEWEST_UNREAD_ROWS else 0


@kernel
def run_sequence_block(job: Job, task: int, thread: int) -> None:
    block, data = unset(Block), job.data
    open_block(job, task, thread, block)
    block.x_starts, block.y_starts = starts_in(data.x, block, 0), starts_in(data.y, block, 1)
    block.weight_starts, block.out_starts = starts_in(data.weights, block, 2), starts_in(data.out, block, 3)
    block.unread = _unread_steps(job, block.lanes, block.sequences)
    if job.state_in.kind:
        _move_states(job, block, job.state_in, False)
    else:
        clear_carries(job.model, other_rows(rows_of(block, 0, 0), 0, block.sequences))

    # Deltas need every step kept. Otherwise each span takes the place of the one before.
    keeps_steps, longest = job.goal == DIFFERENTIATE, block.lanes.steps
    loss, weight, targets, done = 0.0, 0.0, 0, 0
    while done < longest:
        steps = smaller(block.span, (block.unread if done < block.unread else longest) - done)
        block.origin = 0 if keeps_steps else done
        if done == block.origin:
            pack(block, longest if keeps_steps else steps)
        part = _forward_span(job, block, done - block.origin, done - block.origin + steps)
        if keeps_steps:
            _head_backward(job, block, done, done + steps, gradient_of(job, task))
        loss, weight, targets = loss + part.loss, weight + part.weight, targets + part.targets
        done += steps
    put_partial(job, task, Score(loss, weight, targets))
    if job.state_out.kind:
        _move_states(job, block, job.state_out, True)
    if keeps_steps:
        _body_backward(job, block, gradient_of(job, task))

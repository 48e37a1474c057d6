"""One block takes a tile of a batch through time, the loss and the deltas, to its gradient."""

from typing import Any

from fastbp._cuda.doubles import add_score, physical, read, row_weight, scaled, write
from fastbp._cuda.formulas import loss_and_slope
from fastbp._cuda.layers import Work, at, backward, carry_of, forward, meet
from fastbp._cuda.primitives import DOUBLE, INTEGER, device, like, pointer
from fastbp._cuda.tables import piece_at, stretch_at
from fastbp._formulas.losses import BINARY_ENTROPY, CROSS_ENTROPY
from fastbp._script import CALLER, CARRIED, EVALUATE, GRADIENT, PREDICT


@device
def stretch_of(task: Any, item: int) -> tuple[int, int, int, int]:
    """An item's sequence, start, steps and first scored step. Dense samples are steps of one sequence."""
    if task.model.state_size:
        stretch = stretch_at(task.stretches, item)
        return stretch.sequence, stretch.start, stretch.steps, stretch.scored
    return 0, pointer(task.order, INTEGER)[item] if task.order else item, 1, 0


@device
def _load_states(work: Work, task: Any, place: int, item: int, lanes: int) -> None:
    size = task.model.state_size
    for index in range(work.thread, lanes * size, work.threads):
        lane, column = divmod(index, size)
        stretch, value = stretch_at(task.stretches, item + lane), work.zero
        if place == CARRIED:
            value = pointer(task.carried, work.zero)[stretch.slot * size + column]
        elif place == CALLER and task.state.kind:
            value = like(value, read(task.state, stretch.sequence, 0, column))
        work.memory[carry_of(work, task.model, lane, column)] = value
    meet(work)


@device
def _store_states(work: Work, task: Any, place: int, item: int, lanes: int) -> None:
    """This leaves the carries at zero, for the deltas."""
    size = task.model.state_size
    for index in range(work.thread, lanes * size, work.threads):
        lane, column = divmod(index, size)
        stretch, carry = stretch_at(task.stretches, item + lane), carry_of(work, task.model, lane, column)
        if place == CARRIED:
            pointer(task.carried, work.zero)[stretch.slot * size + column] = work.memory[carry]
        elif place == CALLER and task.state.kind:
            write(task.state, stretch.sequence, 0, column, work.memory[carry])
        work.memory[carry] = work.zero
    meet(work)


@device
def _load_inputs(work: Work, task: Any, item: int, lanes: int, t: int, first: int) -> None:
    """A sequence that has ended reads zeros. It is not scored, so its deltas are zero."""
    model = task.model
    for index in range(work.thread, lanes * model.inputs, work.threads):
        lane, column = divmod(index, model.inputs)
        sequence, start, steps, _ = stretch_of(task, item + lane)
        value = scaled(model.input_units, column, read(task.x, sequence, start + t, column)) if t < steps else 0.0
        work.memory[at(work, model.x, first + lane) + column] = value
    meet(work)


@device
def _store_outputs(work: Work, task: Any, item: int, lanes: int, t: int) -> None:
    model = task.model
    for index in range(work.thread, lanes * model.outputs, work.threads):
        lane, column = divmod(index, model.outputs)
        sequence, start, steps, scored = stretch_of(task, item + lane)
        if scored <= t < steps:
            value = physical(model.output_units, column, work.memory[at(work, model.y, lane) + column])
            write(task.out, sequence, start + t, column, value)
    meet(work)


@device
def target_of(zero: Any, task: Any, sequence: int, step: int, column: int) -> Any:
    if task.labels:
        label = read(task.y, sequence, step, 0)
        return like(zero, label if label != label else 1.0 if label == column else 0.0)
    return like(zero, scaled(task.model.output_units, column, read(task.y, sequence, step, column)))


@device
def _score(work: Work, task: Any, scores: Any, item: int, lanes: int, t: int, first: int, with_deltas: bool) -> None:
    """A thread for each lane. A NaN target, or an unscored step, adds nothing."""
    model, memory, zero = task.model, work.memory, work.zero
    gain = like(zero, model.last_gain)
    for lane in range(work.thread, lanes, work.threads):
        sequence, start, steps, scored = stretch_of(task, item + lane)
        is_scored, row, loss, count = scored <= t < steps, first + lane, zero, 0
        weight = like(zero, row_weight(task, sequence, start + t)) if is_scored else zero
        for column in range(model.outputs if is_scored and task.loss == CROSS_ENTROPY else 0):
            target = target_of(zero, task, sequence, start + t, column)
            if target != target:
                is_scored = False
        for column in range(model.outputs):
            target, delta = target_of(zero, task, sequence, start + t, column) if is_scored else zero, zero
            if is_scored and target == target:
                y = memory[at(work, model.y, row) + column]
                s = memory[at(work, model.last_sums, row) + column] if is_entropy(task) else zero
                value, delta = loss_and_slope(task.loss, y, target, s, gain)
                loss, count = loss + weight * value, 1 if task.loss == CROSS_ENTROPY else count + 1
            if with_deltas:
                memory[at(work, model.dy, row) + column] = weight * delta
        add_score(scores, lane, loss, weight * like(zero, count), count)
    meet(work)


@device
def is_entropy(task: Any) -> bool:
    return (task.loss == BINARY_ENTROPY) | (task.loss == CROSS_ENTROPY)


@device
def _differentiate(work: Work, model: Any, rows: int, gradient: Any, adds: bool) -> None:
    """A thread for each parameter sums over the rows in order. The padding's gradient is zero."""
    for number in range(model.piece_count):
        piece = piece_at(model.pieces, number)
        for index in range(work.thread, piece.rows * piece.columns, work.threads):
            line, column = divmod(index, piece.columns)
            total = work.zero
            for row in range(rows if piece.first_column + column < piece.product.columns else 0):
                right = work.memory[at(work, piece.right, row) + piece.right_column + column]
                if piece.is_bias:
                    total += right
                else:
                    total += work.memory[at(work, piece.left, row) + piece.left_column + line] * right
            gradient[piece.at + index] = gradient[piece.at + index] + total if adds else total


@device
def run_tile(work: Work, task: Any, batch: Any, tile: int, block: int, gradient: Any, adds: bool) -> None:
    """Leaves the tile's score at the start of the block's scratch, and sets or adds to `gradient`."""
    model, scores = task.model, pointer(task.scratch + block * task.block_bytes, DOUBLE)
    item, lanes = batch.first + tile * task.tile, min(task.tile, batch.count - tile * task.tile)
    steps, unfolds = 0, batch.goal >= GRADIENT
    for lane in range(lanes):
        steps = max(steps, min(stretch_of(task, item + lane)[2], batch.steps))
    for index in range(work.thread, 3 * lanes, work.threads):
        scores[index] = 0.0
    _load_states(work, task, batch.reads, item, lanes)

    for t in range(steps):
        first, running = t * lanes if unfolds else 0, 0
        for lane in range(lanes if model.state_size else 0):
            if t < stretch_of(task, item + lane)[2]:
                running |= 1 << lane
        _load_inputs(work, task, item, lanes, t, first)
        forward(work, model, first, lanes, running)
        if batch.goal == PREDICT:
            _store_outputs(work, task, item, lanes, t)
        elif batch.goal >= EVALUATE:
            _score(work, task, scores, item, lanes, t, first, unfolds)
    _store_states(work, task, batch.writes, item, lanes)

    if unfolds:
        for t in range(steps - 1, -1, -1):
            backward(work, model, t * lanes, lanes, is_entropy(task))
        _differentiate(work, model, steps * lanes, gradient, adds)
    for lane in range(1, lanes if work.thread == 0 else 0):
        add_score(scores, 0, scores[3 * lane], scores[3 * lane + 1], scores[3 * lane + 2])
    meet(work)

"""From a batch's gradient to new weights: the penalty, clipping, the optimiser's step, and undoing it."""

import math
from typing import Any, NamedTuple

from fastbp import _faults as faults
from fastbp._cpu.batch import differentiate, piece_in, share_pieces
from fastbp._cpu.cutting import pool_of
from fastbp._cpu.dense_blocks import deferred_gradient
from fastbp._cpu.helpers import dismiss, hire
from fastbp._cpu.job import Job, put_partial
from fastbp._cpu.learner import Learner, count_update, iterate, refuse_plainly
from fastbp._cpu.matrix import Matrix, map_vectors
from fastbp._cpu.pacing import note_update
from fastbp._cpu.vector_math import VectorMath
from fastbp._formulas.losses import SSE
from fastbp._formulas.updates import STEPS, Coefficients, learning_rate, shrink_factor
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import SINGLE, Emitter, Value, Variable
from fastbp._native.records import Reals, Record, Ref
from fastbp._native.system import (
    address,
    address_of_kernel,
    as_reals,
    clock,
    copy_bytes,
    is_finite,
    itemsize,
    panel,
    stack_bytes,
    unset,
)
from fastbp._plan import PIECE_ROWS

scheduled_rate = inline(learning_rate)


class Update(Record):
    """What the tasks of one update share."""

    learner: Ref[Learner]
    job: Ref[Job]
    scale: float  # of the gradient
    l2: float
    rate: float
    beta1_power: float
    beta2_power: float
    undoable: int


class Sizes(NamedTuple):
    penalty: float
    norm: float  # of the gradient


def _shrink(e: Emitter) -> float:
    return shrink_factor(is_single=e.real == SINGLE)


shrink = primitive(float)(_shrink)


class _Sums(NamedTuple):
    penalty: float
    squares: float
    small_squares: float


@primitive(_Sums)
def _penalise(e: Emitter, scale: Value, l2: Value, weights: Any, gradient: Any) -> list[Value]:
    def formula(w: Value, g: Value) -> list[Value]:
        g = g * scale + w * (l2 + l2)
        small = g * _shrink(e)  # an exploding gradient is what clipping is for, so its norm must not overflow
        return [g, w * l2 * w, g * g, small * small]

    return map_vectors(e, formula, [weights, gradient], [gradient], sums=3, masked=False)


@kernel
def _finish_piece(update: Update, index: int, thread: int) -> None:
    job = update.job
    piece = job.model.pieces[index]
    weights, gradient = piece_in(job.model.weights, piece), piece_in(job.gradient, piece)
    put_partial(job, index, _penalise(update.scale, 0.0 if piece.is_bias else update.l2, weights, gradient))


_FINISH_PIECE = address_of_kernel(_finish_piece)


@kernel
def finish_gradient(job: Job, scale: float, l2: float) -> Sizes:
    """Scale the job's gradient and add the penalty's."""
    update = unset(Update)
    update.job, update.scale, update.l2 = job, scale, l2
    share_pieces(job, _FINISH_PIECE(), address(update))
    penalty, squares, small_squares = 0.0, 0.0, 0.0
    for index in range(job.model.piece_count):
        penalty += job.partials[3 * index]
        squares += job.partials[3 * index + 1]
        small_squares += job.partials[3 * index + 2]
    return Sizes(penalty, math.sqrt(squares) if is_finite(squares) else math.sqrt(small_squares) / shrink())


@primitive(float)
def _step(e: Emitter, kind: Value, given: Any, scale: Value, gradient: Any, places: Any, backup: Any) -> Value:
    """Returns 0, or NaN if a new number is not finite.

    `kind` is twice the count of moments, plus 1 to keep the old numbers. `places` are the weights and moments.
    """
    coefficients, scale = Coefficients._make(map(e.vector, given)), e.vector(scale)
    poison = Variable(given.rate.like(0))
    for option in e.cases(kind, range(2 * len(STEPS))):
        moments, keeps_old = divmod(option, 2)
        current = [gradient._replace(data=place) for place in places[: moments + 1]]
        old = [gradient._replace(data=place) for place in backup[: (moments + 1) * keeps_old]]

        def formula(g: Value, *values: Value, step: Any = STEPS[moments], kept: int = len(old)) -> list[Value]:
            new = step(VectorMath(e), coefficients, g * scale, *values)
            return [*new, *values[:kept], new[0] * 0 + new[-1] * 0]  # a bad first moment spoils the weight

        (poison.value,) = map_vectors(e, formula, [gradient, *current], current + old, sums=1, masked=False)
    return poison.value


@inline
def coefficients_of(learner: Learner, rate: float, beta1_power: float, beta2_power: float) -> Coefficients:
    """For the update that has this rate and these powers of the betas."""
    beta1, beta2 = learner.beta1, learner.beta2
    return Coefficients(
        rate / (1.0 - beta1_power) if learner.moment_count == 2 else rate,
        beta1,
        beta2,
        1.0 - beta1,
        1.0 - beta2,
        1.0 / math.sqrt(1.0 - beta2_power),
        learner.epsilon,
        rate * learner.weight_decay,
        float(learner.nesterov),
    )


@inline
def _step_range(update: Update, gradient: Reals, start: int, count: int) -> float:
    learner, size = update.learner, update.learner.model.size
    coefficients = coefficients_of(learner, update.rate, update.beta1_power, update.beta2_power)
    moments, backup = learner.moments + start, as_reals(update.job.backup.start) + start
    return _step(
        learner.moment_count * 2 + update.undoable,
        coefficients,
        update.scale,
        Matrix(gradient, 1, count, 0),
        (learner.model.weights + start, moments, moments + size),
        (backup, backup + size, backup + 2 * size),
    )


@kernel
def _step_piece(update: Update, index: int, thread: int) -> None:
    job, piece = update.job, update.job.model.pieces[index]
    gradient, scratch = job.gradient + piece.at, as_reals(stack_bytes(PIECE_ROWS * panel() * itemsize()))
    if job.defers_gradient:
        deferred_gradient(job, piece, gradient := scratch)
    job.partials[3 * index] = _step_range(update, gradient, piece.at, piece.rows * piece.columns)


_STEP_PIECE = address_of_kernel(_step_piece)


@inline
def _copy_part(live: int, copy: int, size: int, restoring: bool) -> int:
    copy_bytes(copy if restoring else live, live if restoring else copy, size)
    return copy + size


@kernel
def copy_learnt(learner: Learner, copy: int, restoring: bool) -> None:
    """Copy the weights and the optimiser's arrays to `learnt_size` bytes at an address, or from there."""
    size, end = learner.model.size * itemsize(), copy + learner.learnt_size
    copy = _copy_part(address(learner.model.weights), copy, size, restoring)
    copy = _copy_part(address(learner.moments), copy, learner.moment_count * size, restoring)
    _copy_part(address(learner.covariance), copy, end - copy, restoring)


@inline
def back_up(learner: Learner, job: Job, restoring: bool) -> None:
    if not learner.searches:  # a search never spoils anything
        copy_learnt(learner, job.backup.start, restoring)


@inline
def mean_factor(job: Job) -> float:
    # Weights were divided by their mean as they were read, so the count is their sum.
    return 1.0 if job.loss == SSE else 1.0 / job.targets


@kernel
def take_step(call: Call, learner: Learner, job: Job, scale: float, l2: float, undoable: bool) -> int:
    """One update from the job's gradient times `scale`. Adds the penalty to `call.value`, the loss.

    If it diverges, an undoable update has changed nothing; any other has spoilt the weights.
    """
    progress = learner.progress
    if learner.schedule_length and progress.updates >= learner.schedule_length:
        return refuse_plainly(call, faults.SCHEDULE_ENDED, learner.schedule_length)
    if l2 or learner.clip:
        penalty, norm = finish_gradient(job, scale, l2)
        call.value += penalty
        scale = learner.clip / norm if learner.clip and norm > learner.clip else 1.0
    if not is_finite(call.value):
        return refuse_plainly(call, faults.DIVERGED, progress.updates + 1)

    update = unset(Update)
    update.learner, update.job, update.scale, update.undoable = learner, job, scale, undoable
    update.rate = scheduled_rate(learner.rate, learner.schedule_length, learner.warmup, progress.updates)
    update.beta1_power = progress.beta1_power * learner.beta1
    update.beta2_power = progress.beta2_power * learner.beta2
    if job.team or job.defers_gradient:
        share_pieces(job, _STEP_PIECE(), address(update))
        poison = 0.0
        for index in range(job.model.piece_count):
            poison += job.partials[3 * index]
    else:
        poison = _step_range(update, job.gradient, 0, job.model.size)
    if poison != 0.0:
        if undoable:
            back_up(learner, job, True)
        return refuse_plainly(call, faults.DIVERGED, progress.updates + 1)
    count_update(learner)
    progress.beta1_power, progress.beta2_power = update.beta1_power, update.beta2_power
    return faults.OK


@inline
def learn(call: Call, learner: Learner, job: Job, undoable: bool) -> int:
    """Update from a differentiated batch, unless it had nothing to score. Its loss goes in `call.value`."""
    if job.weight_sum == 0.0:
        call.value = 0.0
        return faults.OK
    call.value = job.loss_sum * mean_factor(job)
    return take_step(call, learner, job, mean_factor(job), learner.l2, undoable)


@inline
def train(call: Call, learner: Learner, job: Job, undoable: bool) -> int:
    """One update from the job's batch, by any optimiser."""
    if learner.iterate:
        return iterate(learner.iterate, learner, job, call, undoable)
    job.defers_gradient = job.cooperative and job.count <= job.block_size and not (learner.l2 or learner.clip)
    differentiate(job)
    code = learn(call, learner, job, undoable)
    job.defers_gradient = 0
    return code


@inline
def train_on_threads(call: Call, learner: Learner, job: Job, undoable: bool, threads: int, cycles: float) -> int:
    """On so many, or on one while that is quicker. The caller dismisses the job's team after its last update."""
    start = 0.0
    if threads > 1:
        if learner.pace.is_alone:
            job.team = dismiss(job.team)
        elif not job.team:
            job.team = hire(pool_of(job), threads)
        start = clock()
    code = train(call, learner, job, undoable)
    if threads > 1:
        note_update(learner.pace, cycles, clock() - start)
    return code

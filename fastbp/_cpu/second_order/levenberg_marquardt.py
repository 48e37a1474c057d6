"""Levenberg-Marquardt: Gauss-Newton steps, damped with λI by Nielsen's rule."""

import math
from typing import Any

from fastbp import _faults as faults
from fastbp._cpu.batch import run_blocks
from fastbp._cpu.binding import length_of
from fastbp._cpu.job import Job
from fastbp._cpu.learner import Learner, count_update, refuse_plainly
from fastbp._cpu.matmul import multiply_panel
from fastbp._cpu.matrix import Matrix
from fastbp._cpu.optimize import mean_factor
from fastbp._cpu.scratch import grow
from fastbp._cpu.second_order.algebra import SHARED_WORK, combine, solve
from fastbp._cpu.second_order.linearise import (
    Probe,
    begin_sequence,
    lay_out,
    linearise,
    residual_of,
    take,
    weight_of,
)
from fastbp._cpu.team import share
from fastbp._native.bridge import ABSENT, Call
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import DOUBLE, Emitter, Value
from fastbp._native.records import Doubles, Reals, Record, Ref
from fastbp._native.system import (
    address,
    address_of_kernel,
    as_reals,
    clear_bytes,
    epsilon,
    is_finite,
    itemsize,
    larger,
    local,
    panel,
    pieces_of,
    smaller,
    stack_bytes,
)
from fastbp._tables import NO_FLOOR

JACOBIAN_ROWS = 192  # summed in the network's precision before they join the float64 total
TILE_ROWS = 96
FIRST_DAMPING, LEAST_DAMPING = 1e-3, 1e-18  # times the largest number on the diagonal
MOST_TRIALS = 20


class Work(Record):
    job: Ref[Job]
    probe: Probe
    jacobian: Reals  # a block of [J | residuals], each row times the root of its weight
    filled: int  # rows of it
    system: Doubles  # the upper triangle of Jᵀ[J | residuals]
    factor: Doubles
    start: Doubles  # the parameters before the step
    penalties: Doubles  # each one's l2
    shifts: Doubles
    step: Doubles


@inline
def _lay_out(work: Work, job: Job, stride: int, start: int) -> int:
    probe, size = work.probe, job.model.parameter_count
    lay_out(probe, job.model, stride, start)
    work.job, work.jacobian = job, take(probe, JACOBIAN_ROWS * stride * itemsize())
    work.system, work.factor = take(probe, size * stride * 8), take(probe, size * stride * 8)
    work.start, work.penalties = take(probe, size * 8), take(probe, size * 8)
    work.shifts, work.step = take(probe, size * 8), take(probe, stride * 8)
    return probe.end - start


@primitive()
def _add_widened(e: Emitter, tile: Any, total: Value, stride: Value) -> None:
    with e.loop(0, tile.rows) as row, e.loop(0, tile.columns, e.lanes) as column:
        place = total + row * stride + column
        e.store(place, e.load(place) + e.load(tile.data + row * tile.stride + column).cast(DOUBLE))


@kernel
def _accumulate_columns(work: Work, task: int, thread: int) -> None:
    model, stride, tile = work.job.model, work.probe.stride, as_reals(stack_bytes(TILE_ROWS * panel() * itemsize()))
    # Short and tall panels of the triangle take turns, so that any range of tasks is about as much work.
    first = (pieces_of(stride, panel()) - 1 - task // 2 if task & 1 else task // 2) * panel()
    width = smaller(stride - first, panel())
    height = smaller(first + width, model.parameter_count)
    for top in range(0, height, TILE_ROWS):
        rows = smaller(height - top, TILE_ROWS)
        multiply_panel(
            rows, work.filled, width,
            work.jacobian + top, 1, stride,
            work.jacobian + first, stride,
            model.zeros, 0,
            tile, width, NO_FLOOR,
        )  # fmt: skip
        _add_widened(Matrix(tile, rows, width, width), work.system + (top * stride + first), stride)


_ACCUMULATE_COLUMNS = address_of_kernel(_accumulate_columns)


@inline
def _accumulate(work: Work) -> None:
    stride = work.probe.stride
    worthwhile = work.filled * stride * stride >= 8 * SHARED_WORK
    share(work.job.team, _ACCUMULATE_COLUMNS(), address(work), pieces_of(stride, panel()), worthwhile)
    work.filled = 0


@inline
def _add_sample(work: Work, weight: float) -> None:
    model, probe, root = work.job.model, work.probe, math.sqrt(weight)
    for output in range(model.outputs):
        residual = residual_of(model, probe, output)
        if residual == residual:
            slopes, row = probe.slopes + output * probe.stride, work.jacobian + work.filled * probe.stride
            combine(root, slopes, 0.0, slopes, row, probe.stride)
            row[model.parameter_count], work.filled = root * residual, work.filled + 1
            if work.filled == JACOBIAN_ROWS:
                _accumulate(work)


@inline
def _build_system(work: Work) -> None:
    job = work.job
    washout = job.lanes.scored if job.model.state_size else 0
    clear_bytes(work.system, job.model.parameter_count * work.probe.stride * 8)
    for sequence in range(job.data.sequences):  # not in the lanes' order, which evaluating the loss changes
        begin_sequence(job, work.probe, sequence)
        length = length_of(job.data, sequence)
        for step in range(length):
            linearise(job, work.probe, sequence, step)
            if step >= (length - 1 if job.model.last_only else washout):
                _add_sample(work, weight_of(job, sequence, step))
    if work.filled:
        _accumulate(work)


@inline
def _note_parameters(work: Work, l2: float) -> None:
    model, marks = work.job.model, work.probe.gradient
    for index in range(model.piece_count):
        piece = model.pieces[index]
        for place in range(piece.at, piece.at + piece.rows * piece.columns):
            marks[place] = piece.is_bias
    for index in range(model.parameter_count):
        place = model.places[index]
        work.start[index], work.penalties[index] = model.weights[place], 0.0 if marks[place] else l2


@inline
def _move(work: Work, fraction: float) -> float:
    """Set the weights to the start plus a fraction of the step. Returns their penalty."""
    model, penalty = work.job.model, 0.0
    for index in range(model.parameter_count):
        place = model.places[index]
        model.weights[place] = work.start[index] + (fraction * work.step[index] if fraction else 0.0)
        penalty += work.penalties[index] * model.weights[place] * model.weights[place]
    return penalty


@inline
def _search(learner: Learner, work: Work, before: float) -> bool:
    """Raise the damping until a step lowers the loss. The system is in units of the summed loss."""
    job, size, stride = work.job, work.job.model.parameter_count, work.probe.stride
    factor, largest = mean_factor(job), 0.0
    for index in range(size):
        work.system[index * stride + size] -= work.penalties[index] / factor * work.start[index]
        largest = larger(largest, work.system[index * stride + index] * factor + work.penalties[index])
    damping, growth = larger(learner.progress.damping or FIRST_DAMPING * largest, LEAST_DAMPING * largest), 2.0
    for _ in range(MOST_TRIALS):
        for index in range(size):
            work.shifts[index] = (damping + work.penalties[index]) / factor
        if solve(job.team, work.system, work.shifts, size, stride, work.factor, work.step):
            promised = 0.0
            for index in range(size):
                promised += work.step[index] * (
                    damping * work.step[index] + factor * work.system[index * stride + size]
                )
            penalty = _move(work, 1.0)
            run_blocks(job)
            gained = before - (job.loss_sum * factor + penalty)
            if gained > 0.0 and promised > 0.0:
                agreement = 2.0 * gained / promised - 1.0
                learner.progress.damping = damping * larger(1.0 - agreement * agreement * agreement, 1.0 / 3.0)
                return True
            if promised <= epsilon() * before:  # rounding would hide any gain
                break
        damping, growth = damping * growth, 2.0 * growth
    return False


@kernel
def iterate(learner: Learner, job: Job, call: Call, undoable: bool) -> int:
    work = local(Work)
    code = grow(call, job, job.rooms.extra, _lay_out(work, job, learner.row_stride, 0))
    if code:
        return code
    _lay_out(work, job, learner.row_stride, job.rooms.extra.start)
    if not job.is_evaluated:
        run_blocks(job)
        job.state_out.kind = ABSENT
    call.value, loss_sum = 0.0, job.loss_sum
    if job.weight_sum == 0.0:
        return faults.OK
    _note_parameters(work, learner.l2)
    call.value = loss_sum * mean_factor(job) + _move(work, 0.0)
    if not is_finite(call.value):
        return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)

    _build_system(work)
    for index in range(job.model.parameter_count):
        if not is_finite(work.system[index * (work.probe.stride + 1)]):
            return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)
    job.is_evaluated = 1
    if _search(learner, work, call.value):
        count_update(learner)
    else:
        _move(work, 0.0)
        job.loss_sum, job.has_converged = loss_sum, 1
    return faults.OK

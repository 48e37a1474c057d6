"""The extended Kalman filter on a dense network's weights. It takes a batch one sample at a time."""

import math

from fastbp import _faults as faults
from fastbp._cpu.batch import run_blocks
from fastbp._cpu.job import Job
from fastbp._cpu.learner import Learner, count_update, refuse_plainly
from fastbp._cpu.optimize import back_up, mean_factor
from fastbp._cpu.scratch import grow
from fastbp._cpu.second_order.algebra import Multiplication, combine, dot, multiply_shared
from fastbp._cpu.second_order.linearise import Probe, begin_sequence, lay_out, linearise, residual_of, take, weight_of
from fastbp._cpu.team import Team
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel, kernel64
from fastbp._native.records import Doubles, Record
from fastbp._native.system import clear_bytes, is_finite, local, rounded, unset

ROUNDING = 2.0**-52


class Work(Record):
    probe: Probe
    size: int
    measured: int  # outputs of this sample that have a target; each has a row below
    slopes: Doubles
    residuals: Doubles
    gains: Doubles  # the covariance loses gainsᵀ · gains
    step: Doubles


@inline
def _lay_out(work: Work, job: Job, stride: int, start: int) -> int:
    probe, outputs = work.probe, job.model.outputs
    lay_out(probe, job.model, stride, start)
    work.slopes, work.gains = take(probe, outputs * stride * 8), take(probe, outputs * stride * 8)
    work.size, work.residuals, work.step = job.model.parameter_count, take(probe, outputs * 8), take(probe, stride * 8)
    return probe.end - start


@kernel64
def _find_step(team: Team, work: Work, covariance: Doubles, drift: float, noise: float) -> None:
    """Take the outputs one after another, which needs no inverse."""
    stride, m = work.probe.stride, unset(Multiplication)
    clear_bytes(work.step, stride * 8)
    m.rows, m.depth, m.columns, m.stride = work.measured, work.size, stride, stride
    m.left, m.left_stride, m.left_step, m.right = work.slopes, stride, 1, covariance
    m.start, m.start_stride, m.out = work.step, 0, work.gains
    multiply_shared(team, m)
    for output in range(work.measured):
        slopes, gain = work.slopes + output * stride, work.gains + output * stride
        combine(1.0, gain, drift, slopes, gain, stride)
        for earlier in range(output):
            other = work.gains + earlier * stride
            combine(1.0, gain, -dot(other, slopes, stride), other, gain, stride)
        deviation = math.sqrt(dot(gain, slopes, stride) + noise)
        combine(1.0 / deviation, gain, 0.0, gain, gain, stride)
        surprise = (work.residuals[output] - dot(slopes, work.step, stride)) / deviation
        combine(1.0, work.step, surprise, gain, work.step, stride)


@kernel64
def _update_covariance(team: Team, work: Work, covariance: Doubles, drift: float) -> None:
    """Mirrored entries get the same products in the same order, so the matrix stays exactly symmetric."""
    stride, m = work.probe.stride, unset(Multiplication)
    for index in range(work.size):  # a margin as large as the subtraction's rounding keeps it positive
        at = index * (stride + 1)
        covariance[at] = (covariance[at] + drift) * (1.0 + work.size * ROUNDING)
    combine(-1.0, work.gains, 0.0, work.gains, work.slopes, work.measured * stride)
    m.rows, m.depth, m.columns, m.stride = work.size, work.measured, stride, stride
    m.left, m.left_stride, m.left_step, m.right = work.slopes, 1, stride, work.gains
    m.start, m.start_stride, m.out = covariance, stride, covariance
    multiply_shared(team, m)


@inline
def _filter(learner: Learner, job: Job, work: Work, sample: int) -> bool:
    """Returns false, and changes nothing, if a weight would not be finite."""
    model, probe, weight = job.model, work.probe, weight_of(job, 0, sample)
    linearise(job, probe, 0, sample)
    work.measured = 0
    for output in range(model.outputs if weight else 0):
        residual = residual_of(model, probe, output)
        if residual == residual:
            source, row = probe.slopes + output * probe.stride, work.slopes + work.measured * probe.stride
            for index in range(probe.stride):
                row[index] = source[index]
            work.residuals[work.measured], work.measured = residual, work.measured + 1
    if not work.measured:
        return True
    _find_step(job.team, work, learner.covariance, learner.drift, learner.noise / weight)
    for index in range(work.size):
        if not is_finite(rounded(model.weights[model.places[index]] + work.step[index])):
            return False
    for index in range(work.size):
        model.weights[model.places[index]] += work.step[index]
    _update_covariance(job.team, work, learner.covariance, learner.drift)
    return True


@kernel
def iterate(learner: Learner, job: Job, call: Call, undoable: bool) -> int:
    work = local(Work)
    code = grow(call, job, job.rooms.extra, _lay_out(work, job, learner.row_stride, 0))
    if code:
        return code
    _lay_out(work, job, learner.row_stride, job.rooms.extra.start)
    run_blocks(job)
    call.value = 0.0
    if job.weight_sum == 0.0:
        return faults.OK
    call.value = job.loss_sum * mean_factor(job)
    if not is_finite(call.value):
        return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)

    needs_backup = undoable and job.count > 1
    if needs_backup:
        back_up(learner, job, False)
    begin_sequence(job, work.probe, 0)
    for place in range(job.first, job.first + job.count):
        if not _filter(learner, job, work, job.order[place] if job.order else place):
            if needs_backup:
                back_up(learner, job, True)
            return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)
    count_update(learner)
    return faults.OK

"""L-BFGS with a strong Wolfe line search. The moments are a ring of past steps, then their gradients' changes."""

import math
from typing import NamedTuple

from fastbp import _faults as faults
from fastbp._cpu.batch import run_blocks
from fastbp._cpu.job import Job
from fastbp._cpu.learner import Learner, count_update, refuse_plainly
from fastbp._cpu.optimize import finish_gradient, mean_factor
from fastbp._cpu.scratch import grow
from fastbp._cpu.second_order.algebra import combine, dot
from fastbp._native.bridge import ABSENT, Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Doubles, Reals
from fastbp._native.system import as_doubles, as_reals, copy_bytes, epsilon, is_finite, itemsize, larger, smaller

DECREASE, CURVATURE = 1e-4, 0.9  # the Wolfe conditions' constants
MOST_TRIALS = 25


class Line(NamedTuple):
    start: Reals
    gradient: Reals  # at the start
    direction: Reals


class Point(NamedTuple):
    distance: float
    loss: float
    slope: float


@kernel
def _evaluate(learner: Learner, job: Job) -> None:
    """Leave the loss with its penalty, and its gradient, in the job."""
    run_blocks(job)
    job.objective, job.state_out.kind = 0.0, ABSENT
    if job.weight_sum != 0.0:
        penalty, norm = finish_gradient(job, mean_factor(job), learner.l2)
        job.objective = job.loss_sum * mean_factor(job) + penalty if is_finite(norm) else math.inf


@kernel
def _try(learner: Learner, job: Job, line: Line, distance: float) -> Point:
    combine(1.0, line.start, distance, line.direction, job.model.weights, job.model.size)
    _evaluate(learner, job)
    slope = dot(job.gradient, line.direction, job.model.size)
    return Point(distance, job.objective if is_finite(job.objective + slope) else math.inf, slope)


@inline
def _between(low: Point, high: Point) -> float:
    """The minimum of the cubic through two points, kept away from both."""
    width = high.distance - low.distance
    mixed = low.slope + high.slope - 3.0 * (high.loss - low.loss) / width
    root = math.copysign(math.sqrt(mixed * mixed - low.slope * high.slope), width)
    fraction = 1.0 - (high.slope + root - mixed) / (high.slope - low.slope + 2.0 * root)
    if not is_finite(fraction):
        fraction = 0.5 if is_finite(high.loss) else 0.1
    return low.distance + width * smaller(larger(fraction, 0.1), 0.9)


@inline
def _search(learner: Learner, job: Job, line: Line, loss: float, distance: float) -> bool:
    """Move to a point that meets the strong Wolfe conditions, or failing that to the lowest that was seen."""
    origin = Point(0.0, loss, dot(line.gradient, line.direction, job.model.size))
    low, high, is_bracketed, noise = origin, origin, False, 4.0 * epsilon() * loss
    for _ in range(MOST_TRIALS if origin.slope < 0.0 else 0):
        point = _try(learner, job, line, distance)
        if not is_bracketed and point.slope < CURVATURE * origin.slope and abs(point.loss - low.loss) <= noise:
            distance *= 10.0  # too short a step for the loss to show, but the slope says to go on
            continue
        if point.loss > loss + DECREASE * distance * origin.slope or point.loss >= low.loss:
            high, is_bracketed = point, True
        elif abs(point.slope) <= -CURVATURE * origin.slope:
            return True
        else:
            if point.slope * (high.distance - distance if is_bracketed else 1.0) >= 0.0:
                high, is_bracketed = low, True
            low = point
        if is_bracketed and abs((high.distance - low.distance) * origin.slope) <= epsilon() * loss:
            break  # rounding would hide any gain
        distance = _between(low, high) if is_bracketed else 4.0 * distance
    if low.distance:
        _try(learner, job, line, low.distance)
    return low.distance != 0.0


@inline
def _pair(learner: Learner, number: int) -> tuple[Reals, Reals]:
    memory, size = learner.moment_count // 2, learner.model.size
    step = learner.moments + number % memory * size
    return step, step + memory * size


@inline
def _find_direction(learner: Learner, line: Line, pairs: int, scratch: Doubles) -> float:
    """The two-loop recursion over the latest pairs. Returns the first distance to try."""
    size, direction = learner.model.size, line.direction
    combine(-1.0, line.gradient, 0.0, line.gradient, direction, size)
    if not pairs:
        return smaller(1.0 / math.sqrt(dot(direction, direction, size)), 1.0)
    used = smaller(pairs, learner.moment_count // 2)
    for age in range(used):
        step, change = _pair(learner, pairs - 1 - age)
        scratch[2 * age] = dot(step, change, size)
        scratch[2 * age + 1] = dot(step, direction, size) / scratch[2 * age]
        combine(1.0, direction, -scratch[2 * age + 1], change, direction, size)
    change = _pair(learner, pairs - 1)[1]
    combine(scratch[0] / dot(change, change, size), direction, 0.0, direction, direction, size)
    for age in range(used - 1, -1, -1):
        step, change = _pair(learner, pairs - 1 - age)
        amount = scratch[2 * age + 1] - dot(change, direction, size) / scratch[2 * age]
        combine(1.0, direction, amount, step, direction, size)
    return 1.0


@inline
def _remember(learner: Learner, job: Job, line: Line, pairs: int) -> None:
    size = job.model.size
    combine(1.0, job.model.weights, -1.0, line.start, line.start, size)
    combine(1.0, job.gradient, -1.0, line.gradient, line.gradient, size)
    if 0.0 < dot(line.start, line.gradient, size) < math.inf:  # or the next direction might not go down
        step, change = _pair(learner, pairs)
        copy_bytes(line.start, step, size * itemsize())
        copy_bytes(line.gradient, change, size * itemsize())
        pairs += 1
    learner.progress.pairs = pairs


@kernel
def iterate(learner: Learner, job: Job, call: Call, undoable: bool) -> int:
    model, size = job.model, job.model.size * itemsize()
    code = grow(call, job, job.rooms.extra, 3 * size + 8 * learner.moment_count)
    if code:
        return code
    if not job.is_evaluated:
        _evaluate(learner, job)
    call.value, loss_sum = job.objective, job.loss_sum
    if job.weight_sum == 0.0:
        return faults.OK
    if not is_finite(call.value):
        return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)

    scratch = job.rooms.extra.start
    line = Line(as_reals(scratch), as_reals(scratch + size), as_reals(scratch + 2 * size))
    copy_bytes(model.weights, line.start, size)
    copy_bytes(job.gradient, line.gradient, size)
    pairs = learner.progress.pairs
    while True:
        distance = _find_direction(learner, line, pairs, as_doubles(scratch + 3 * size))
        if _search(learner, job, line, call.value, distance):
            _remember(learner, job, line, pairs)
            count_update(learner)
            job.is_evaluated = 1
            return faults.OK
        if not pairs:
            copy_bytes(line.start, model.weights, size)
            job.loss_sum, job.has_converged = loss_sum, 1
            return faults.OK
        pairs = 0  # the memory misleads; go straight down

"""From a pass's gradient to new weights, in one block: the penalty, clipping and the optimiser's step."""

from typing import Any

from fastbp._cuda.doubles import add_pass_score, has_finite_loss
from fastbp._cuda.formulas import optimizer_step, sqrt
from fastbp._cuda.layers import Work, meet
from fastbp._cuda.primitives import DOUBLE, device, in_any_thread, like, pointer
from fastbp._cuda.tables import piece_at
from fastbp._faults import DIVERGED, SCHEDULE_ENDED
from fastbp._formulas.losses import SSE
from fastbp._script import APPLY, GRADIENT, UPDATE_COLUMNS


@device
def _finish_gradient(work: Work, task: Any, scale: Any, l2: Any) -> tuple[Any, Any]:
    """Scale the gradient and add the penalty's. Every thread gets the same penalty and norm."""
    zero, shrink = work.zero, like(work.zero, task.shrink)
    gradient, partials = pointer(task.gradient, zero), pointer(task.scratch, zero)
    penalty = squares = small_squares = zero
    for number in range(task.model.piece_count):
        piece = piece_at(task.model.pieces, number)
        own_l2 = zero if piece.is_bias else l2
        for index in range(piece.at + work.thread, piece.at + piece.rows * piece.columns, work.threads):
            w = work.weights[index]
            gradient[index] = g = gradient[index] * scale + w * (own_l2 + own_l2)
            penalty += w * own_l2 * w
            squares += g * g
            small_squares += (g * shrink) * (g * shrink)  # the norm of an exploding gradient must not overflow
    mine = 3 * work.thread
    partials[mine], partials[mine + 1], partials[mine + 2] = penalty, squares, small_squares
    meet(work)
    penalty = squares = small_squares = zero
    for thread in range(work.threads if task.l2 != 0 or task.clip != 0 else 0):
        penalty += partials[3 * thread]
        squares += partials[3 * thread + 1]
        small_squares += partials[3 * thread + 2]
    return penalty, sqrt(squares) if squares - squares == zero else sqrt(small_squares) / shrink


@device
def _step(work: Work, task: Any, scale: Any) -> bool:
    """Returns whether this thread made a number that is not finite."""
    zero, size, kept = work.zero, task.model.size, task.moment_count
    gradient, moments = pointer(task.gradient, zero), pointer(task.moments, zero)
    row = pointer(task.update_table + 8 * UPDATE_COLUMNS * task.updates, DOUBLE)
    c0, c1, c2 = like(zero, row[0]), like(zero, row[1]), like(zero, row[2])
    c3, c4, c5 = like(zero, row[3]), like(zero, row[4]), like(zero, row[5])
    c6, c7, c8 = like(zero, row[6]), like(zero, row[7]), like(zero, row[8])
    poison = zero
    for index in range(work.thread, size, work.threads):
        g, w = gradient[index] * scale, work.weights[index]
        m, v = moments[index] if kept > 0 else zero, moments[size + index] if kept > 1 else zero
        w, m, v = optimizer_step(kept, g, w, m, v, c0, c1, c2, c3, c4, c5, c6, c7, c8)
        work.weights[index] = w
        if kept > 0:
            moments[index] = m
        if kept > 1:
            moments[size + index] = v
        poison += w * zero + v * zero  # a bad first moment spoils the weight
    return poison != zero


@device
def finish_pass(work: Work, task: Any, goal: int) -> None:
    """Call this after a barrier. Only thread 0 writes the task, once all have read it, so all branch alike."""
    if goal < GRADIENT or (goal != APPLY and task.weight_sum == 0):
        meet(work)
        return
    zero, one, clip = work.zero, like(work.zero, 1), like(work.zero, task.clip)
    scale = one if goal == APPLY or task.loss == SSE else one / like(zero, task.targets)
    penalty, norm = _finish_gradient(work, task, scale, zero if goal == APPLY else like(zero, task.l2))
    fault, is_spoilt = 0, False
    if goal != GRADIENT:
        if task.updates == task.updates_allowed:
            fault = SCHEDULE_ENDED
        elif has_finite_loss(task) and penalty - penalty == zero:
            is_spoilt = _step(work, task, clip / norm if zero < clip < norm else one)
        else:
            fault = DIVERGED
    if in_any_thread(is_spoilt):
        fault = DIVERGED
    if work.thread == 0:
        task.penalty, task.fault = like(DOUBLE, penalty), fault
        if goal != GRADIENT and not fault:
            task.updates += 1
            add_pass_score(task)
    meet(work)

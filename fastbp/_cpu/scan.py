"""Checks the values of training data, and finds the mean weight."""

import math
from typing import NamedTuple

from fastbp import _faults as faults
from fastbp._cpu.binding import Data, length_of
from fastbp._cpu.passes import is_entropy
from fastbp._cpu.sources import (
    Picks,
    Source,
    Survey,
    Units,
    locate,
    number_size,
    picked,
    read_number,
    same_units,
    steps_from,
    survey,
    to_scaled,
)
from fastbp._formulas.losses import CROSS_ENTROPY, SSE
from fastbp._native.bridge import INT64, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.system import as_ints, is_finite, larger, rounded, smaller
from fastbp._tables import Model, Rescaling

IN_FULL, SKIM, SKIM_COMPLETE = range(3)
SUM_TOLERANCE = 1e-3  # for probabilities that were rounded for a file, or computed in float32


class Count(NamedTuple):
    code: int
    targets: int
    weight: float


@kernel
def _survey(picks: Picks, units: Units, rows: int, columns: int) -> Survey:
    return survey(picks, units, rows, columns)


@kernel
def _survey_rows(picks: Picks, rescaling: Rescaling, rows: int, columns: int) -> Survey:
    """As good as `_survey` in scaled units for every test here, but quicker where it can be."""
    size = number_size(picks.kind)
    if picks.stride == columns * size and (picks.column_stride == size or columns == 1):  # one long row
        found = _survey(Picks(picks.kind, picks.address, 0, picks.indices, size), same_units(), 1, rows * columns)
    else:
        found = _survey(picks, same_units(), rows, columns)
    if rescaling.active and not larger(found.highest, -found.lowest) < rescaling.safe_size:
        return _survey(picks, to_scaled(rescaling), rows, columns)
    return found


@inline
def _is_bad(found: Survey, code: int) -> bool:
    if code == faults.NOT_A_PROBABILITY:
        return found.lowest < 0.0 or found.highest > 1.0
    if code == faults.NOT_FINITE and found.nans:
        return True
    return not (is_finite(found.lowest) and is_finite(found.highest))


@inline
def _refuse_at(call: Call, code: int, argument: int, data: Data, sequence: int, step: int, column: int) -> int:
    return refuse(call, code, argument, sequence if data.batched else -1, step, column)


@kernel
def _find_bad(
    call: Call,
    code: int,
    argument: int,
    data: Data,
    source: Source,
    units: Units,
    sequence: int,
    columns: int,
) -> int:
    """Name the first number of a sequence that fails the test that `code` stands for."""
    for step in range(length_of(data, sequence)):
        for column in range(columns):
            number = read_number(source.kind, locate(source, sequence, step) + column * source.column_stride)
            number = rounded((number - units.offset[column]) * units.factor[column] if units.factor else number)
            if _is_bad(Survey(number, number, 0) if number == number else Survey(0.0, 0.0, 1), code):
                is_one_row = data.batched and not source.step_stride
                return _refuse_at(call, code, argument, data, sequence, -1 if is_one_row else step, column)
    return _refuse_at(call, code, argument, data, sequence, -1, -1)


@inline
def _count_classes(model: Model, call: Call, data: Data, sequence: int, step: int) -> int:
    """1 if this step has a class or a distribution, 0 if it is missing, or minus a fault's code."""
    start, total = locate(data.y, sequence, step), 0.0
    for column in range(1 if data.labels else model.outputs):
        total += read_number(data.y.kind, start + column * data.y.column_stride)
    if total != total:
        return 0
    if data.labels:
        if 0.0 <= total < model.outputs and total == int(total):
            return 1
    elif abs(total - 1.0) <= SUM_TOLERANCE:
        return 1
    code = faults.NOT_A_CLASS if data.labels else faults.NOT_A_DISTRIBUTION
    return -_refuse_at(call, code, faults.Y, data, sequence, -1 if model.last_only else step, -1)


@kernel
def _count_labels(labels: Picks, steps: int, classes: int) -> int:
    """How many are class numbers, up to the first that is not."""
    if labels.kind == INT64:
        for step in range(steps):
            if not 0 <= as_ints(labels.address + step * labels.stride)[0] < classes:
                return step
        return steps
    for step in range(steps):
        label = read_number(labels.kind, labels.address + step * labels.stride)
        if not (0.0 <= label < classes and label == int(label)):
            return step
    return steps


@kernel
def _sum_weights(weights: Picks, start: int, stop: int) -> float:
    """NaN if any is negative."""
    total, lowest = 0.0, 0.0
    for step in range(start, stop):
        weight = read_number(weights.kind, weights.address + step * weights.stride)
        total, lowest = total + weight, smaller(lowest, weight)
    return math.nan if lowest else total


@kernel
def _weigh_steps(model: Model, call: Call, data: Data, sequence: int, scored: int, loss: int, present: int) -> Count:
    """Check one sequence's weights and classes. `present` is how many of its scored numbers are not NaN."""
    length, has_weights = length_of(data, sequence), data.weights.kind != 0
    with_target, weights = (
        length - 1 if model.last_only else 0,
        steps_from(data.weights if has_weights else data.x, sequence, 0),
    )
    is_complete = present == (length - scored) * model.outputs
    if data.labels:
        is_complete = (
            _count_labels(steps_from(data.y, sequence, 0), length - with_target, model.outputs) == length - with_target
        )
    if is_complete and (data.labels or loss != CROSS_ENTROPY):  # the usual case, in tight loops
        each = 1 if data.labels else model.outputs
        total = _sum_weights(weights, scored, length) if has_weights else float(length - scored)
        if is_finite(total + (_sum_weights(weights, 0, scored) if has_weights else 0.0)):
            return Count(faults.OK, each * (length - scored), each * total)

    targets, total = 0, 0.0
    for step in range(length):
        own = read_number(weights.kind, picked(weights, step)) if has_weights else 1.0
        if not 0.0 <= own < math.inf:
            place = step if weights.stride else -1
            return Count(_refuse_at(call, faults.BAD_WEIGHT, faults.WEIGHTS, data, sequence, place, -1), targets, total)
        if step < with_target:
            continue
        if loss == CROSS_ENTROPY:
            count = _count_classes(model, call, data, sequence, step)
            if count < 0:
                return Count(-count, targets, total)
        else:
            count = model.outputs - _survey(steps_from(data.y, sequence, step), same_units(), 1, model.outputs).nans
        if step >= scored:
            targets, total = targets + count, total + count * own
    return Count(faults.OK, targets, total)


@kernel
def _scan(model: Model, call: Call, data: Data, loss: int, washout: int, window: int, stride: int, skims: int) -> int:
    """Sets `call.value` to the number of scored targets.

    Steps before `washout` are not scored, nor those before the last `stride` of the first `window`.
    If it `skims`, it passes over the numbers that would make an update diverge if they were bad, and may count
    missing targets. Then every batch must lead to a sound update, or else be undone and scanned in full.
    `weight_factor` depends on that count, so with weights it skims the targets only if told that none is missing.
    """
    x_units, y_units = to_scaled(model.input_units), to_scaled(model.output_units)
    y_fault = faults.NOT_A_PROBABILITY if is_entropy(loss) else faults.INFINITE_TARGET
    targets, weight, skims_targets = 0, 0.0, skims >= (SKIM_COMPLETE if data.weights.kind else SKIM)
    for sequence in range(data.sequences if data.total else 0):
        length = length_of(data, sequence)
        if not length:
            continue
        if not skims and _is_bad(
            _survey_rows(steps_from(data.x, sequence, 0), model.input_units, length, model.inputs), faults.NOT_FINITE
        ):
            return _find_bad(call, faults.NOT_FINITE, faults.X, data, data.x, x_units, sequence, model.inputs)
        with_target = length - 1 if model.last_only else 0
        scored = smaller(larger(larger(washout, smaller(length, window) - stride), with_target), length)
        present = 0
        for part in range(0 if data.labels else 2):  # the unscored steps, then the scored
            start, stop = (scored, length) if part else (with_target, scored)
            if part and skims_targets and not is_entropy(loss):
                present = (stop - start) * model.outputs
            elif start < stop:
                found = _survey_rows(
                    steps_from(data.y, sequence, start), model.output_units, stop - start, model.outputs
                )
                if _is_bad(found, y_fault):
                    return _find_bad(call, y_fault, faults.Y, data, data.y, y_units, sequence, model.outputs)
                present = part * ((stop - start) * model.outputs - found.nans)
        if not data.weights.kind and loss != CROSS_ENTROPY:
            targets += present
            continue

        counted = _weigh_steps(model, call, data, sequence, scored, loss, present)
        if counted.code:
            return counted.code
        targets, weight = targets + counted.targets, weight + counted.weight

    call.value = targets
    if data.weights.kind and targets:
        if not weight:
            return refuse(call, faults.ZERO_WEIGHTS, faults.WEIGHTS, 0, 0, 0)
        if not (is_finite(weight) and is_finite(targets / weight)):
            return refuse(call, faults.HUGE_WEIGHTS, faults.WEIGHTS, 0, 0, 0)
        data.weight_factor = 1.0 if loss == SSE else targets / weight
    return faults.OK


@inline
def scan(model: Model, call: Call, data: Data, loss: int, washout: int, window: int, stride: int, skims: int) -> int:
    """Only a full scan may refuse data, so that skimming changes no error."""
    code = _scan(model, call, data, loss, washout, window, stride, skims)
    if skims != IN_FULL and (code or not call.value):
        return _scan(model, call, data, loss, washout, window, stride, IN_FULL)
    return code


@inline
def check_state(model: Model, call: Call, data: Data, argument: int) -> int:
    state = data.state
    for sequence in range(data.sequences if state.kind and model.state_size else 0):
        if _is_bad(_survey(steps_from(state, sequence, 0), same_units(), 1, model.state_size), faults.NOT_FINITE):
            return _refuse_at(call, faults.NOT_FINITE, argument, data, sequence, -1, -1)
    return faults.OK


@inline
def check_values(model: Model, call: Call, data: Data, loss: int, washout: int, state_argument: int, skims: int) -> int:
    """Of one batch of whole sequences. Sets `call.value` to the number of scored targets."""
    code = check_state(model, call, data, state_argument)
    if not code:
        code = scan(model, call, data, loss, washout, 0, 0, skims)
    if not code and washout and washout >= data.longest:
        code = refuse(call, faults.NOTHING_TO_SCORE, faults.X, 0, 0, 0)
    return code

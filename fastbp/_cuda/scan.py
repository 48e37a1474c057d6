"""Checks the values of training data that is on the device. It only finds faults: the CPU's scan words them."""

import math
from typing import Any

from fastbp._cuda.doubles import add_score, count_classes, read, row_weight, scaled
from fastbp._cuda.primitives import device, like
from fastbp._cuda.tiles import is_entropy, stretch_of, target_of
from fastbp._formulas.losses import CROSS_ENTROPY


@device
def scan_step(task: Any, zero: Any, scores: Any, thread: int, item: int, t: int) -> None:
    """Add to the thread's score: the faults, the scored targets' weight, and their count."""
    model, faults, count, weight = task.model, 0, 0, 0.0
    sequence, start, steps, scored = stretch_of(task, item)
    for column in range(model.state_size if t == 0 and task.state.kind else 0):
        value = like(zero, read(task.state, sequence, 0, column))
        faults += value - value != zero
    if t < steps:
        for column in range(model.inputs):
            value = like(zero, scaled(model.input_units, column, read(task.x, sequence, start + t, column)))
            faults += value - value != zero
        weight = row_weight(task, sequence, start + t)
        faults += not 0.0 <= weight < math.inf
    if t < steps and (t == steps - 1 or not model.last_only):
        for column in range(0 if task.labels else model.outputs):
            target = target_of(zero, task, sequence, start + t, column)
            if target == target:
                count += 1
                faults += not (zero <= target <= like(zero, 1) if is_entropy(task) else target - target == zero)
        if task.loss == CROSS_ENTROPY:
            count = count_classes(task, sequence, start + t)
            faults += count < 0
    add_score(scores, thread, faults, 0, 0)
    for _ in range(count if t >= scored else 0):
        add_score(scores, thread, 0, weight, 1)

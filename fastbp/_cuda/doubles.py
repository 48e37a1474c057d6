"""All that is float64 whatever the network's dtype: the caller's numbers, scaling, and sums of losses."""

from typing import Any

from fastbp._cuda.primitives import DOUBLE, INTEGER, SINGLE, device, like, pointer
from fastbp._native.bridge import FLOAT32, FLOAT64


@device
def _locate(source: Any, sequence: int, step: int, column: int) -> int:
    start = source.address + sequence * source.sequence_stride
    if source.starts:
        start = pointer(source.starts, INTEGER)[sequence]
    return start + step * source.step_stride + column * source.column_stride


@device
def read(source: Any, sequence: int, step: int, column: int) -> float:
    address = _locate(source, sequence, step, column)
    if source.kind == FLOAT32:
        return like(DOUBLE, pointer(address, SINGLE)[0])
    if source.kind == FLOAT64:
        return pointer(address, DOUBLE)[0]
    return like(DOUBLE, pointer(address, INTEGER)[0])


@device
def write(source: Any, sequence: int, step: int, column: int, value: Any) -> None:
    address = _locate(source, sequence, step, column)
    if source.kind == FLOAT32:
        pointer(address, SINGLE)[0] = value
    else:
        pointer(address, DOUBLE)[0] = value


@device
def scaled(units: Any, column: int, value: Any) -> float:
    number = like(DOUBLE, value)
    if units.active:
        return (number - pointer(units.offset, DOUBLE)[column]) * pointer(units.reciprocal, DOUBLE)[column]
    return number


@device
def physical(units: Any, column: int, value: Any) -> float:
    number = like(DOUBLE, value)
    if units.active:
        return number * pointer(units.scale, DOUBLE)[column] + pointer(units.offset, DOUBLE)[column]
    return number


@device
def row_weight(task: Any, sequence: int, step: int) -> float:
    return read(task.weights, sequence, step, 0) * task.weight_factor if task.weights.kind else 1.0


@device
def count_classes(task: Any, sequence: int, step: int) -> int:
    """1 if this step has a class or a distribution, 0 if it is missing, and otherwise -1."""
    total = 0.0
    for column in range(1 if task.labels else task.model.outputs):
        total += read(task.y, sequence, step, column)
    if total != total:
        return 0
    if task.labels:
        return 1 if 0.0 <= total < task.model.outputs and total == int(total) else -1
    return 1 if abs(total - 1.0) <= task.sum_tolerance else -1


@device
def add_score(scores: Any, lane: int, loss: Any, weight: Any, targets: Any) -> None:
    scores[3 * lane] += like(DOUBLE, loss)
    scores[3 * lane + 1] += like(DOUBLE, weight)
    scores[3 * lane + 2] += like(DOUBLE, targets)


@device
def add_tile_score(task: Any, block: int, is_first: bool) -> None:
    """Add the score that a block has left to the pass's."""
    scores = pointer(task.scratch + block * task.block_bytes, DOUBLE)
    if is_first:
        task.loss_sum = task.weight_sum = task.targets = 0.0
    task.loss_sum += scores[0]
    task.weight_sum += scores[1]
    task.targets += scores[2]


@device
def add_pass_score(task: Any) -> None:
    task.total_loss += task.loss_sum
    task.total_weight += task.weight_sum


@device
def has_finite_loss(task: Any) -> bool:
    return task.loss_sum - task.loss_sum == 0

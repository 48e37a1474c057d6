"""The forward pass, the loss and delta propagation through a whole network, on some rows of a workspace."""

from typing import Any, NamedTuple

from fastbp._cpu.layers import activation_backward, activation_forward, affine_backward, affine_forward, bias_unfed_sums
from fastbp._cpu.matrix import Column, Matrix, fill, map_vectors, repeated
from fastbp._cpu.time_loop import Steps, run_cell, run_lone_step
from fastbp._cpu.vector_math import VectorMath
from fastbp._cpu.workspace import Rows, laid_out, view, whole_state
from fastbp._formulas.losses import BINARY_ENTROPY, CROSS_ENTROPY, FORMULAS, GIVEN
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value, Variable
from fastbp._native.records import Reals
from fastbp._native.system import as_ints, as_reals
from fastbp._tables import Model, Part

LOSSES = list(FORMULAS.values())
UNSCORED = -1.0  # as a row's weight


class Score(NamedTuple):
    loss: float  # summed with the weights
    weight: float
    targets: int  # as a third float it would be returned on x86's slow floating-point stack


@inline
def no_steps() -> Steps:
    return Steps(as_ints(0), 0, 0, False)


@inline
def forward(model: Model, stages: int, x: Matrix, rows: Rows, steps: Steps) -> None:
    """`x` is the workspace's inputs or the caller's own; or null, if the first layer's sums are there already."""
    for index in range(stages):
        stage = model.stages[index]
        if index or x.data:
            affine_forward(model, stage, view(rows, stage.inputs) if index else x, rows)
        if steps.offsets and stage.unfold:
            bias_unfed_sums(model, stage, rows)
            run_cell(stage.unfold, model, as_reals(0), stage, rows, steps)
        else:
            activation_forward(stage, rows)


@inline
def forward_one(model: Model, rows: Rows, is_recurrent: bool, saves: bool) -> None:
    """One sample, or one step, which leaves the next state in the next row."""
    stage, left = model.stages, model.stage_count
    while True:
        affine_forward(model, stage, view(rows, stage.inputs), rows)
        if is_recurrent and stage.unfold:
            bias_unfed_sums(model, stage, rows)
            run_lone_step(stage.lone_step, model, stage, rows.memory, rows.capacity, 0, saves, False, rows.team)
        else:
            activation_forward(stage, rows)
        stage, left = stage[1], left - 1
        if not left:
            return


@inline
def backward(model: Model, part: Part, mirror: Reals, rows: Rows, steps: Steps, loss: int, to_inputs: bool) -> None:
    """Pass the outputs' deltas back, leaving each stage's `d_sums`."""
    at_sums = is_entropy(loss)
    for index in range(part.stop_stage - 1, part.first_stage - 1, -1):
        stage = model.stages[index]
        if steps.offsets and stage.fold:
            run_cell(stage.fold, model, mirror, stage, rows, steps)
        elif not at_sums:
            activation_backward(stage, rows)
        at_sums = False
        if index or to_inputs:
            affine_backward(model, mirror, stage, rows)


@kernel
def forward_rows(model: Model, part: Part, x: Matrix, rows: Rows, steps: Steps) -> None:
    """Through the whole network or its body."""
    if rows.narrow:
        forward(model, part.stop_stage, x, laid_out(rows, True), steps)
    else:
        forward(model, part.stop_stage, x, laid_out(rows, False), steps)


@kernel
def backward_rows(
    model: Model, part: Part, mirror: Reals, rows: Rows, steps: Steps, loss: int, to_inputs: bool
) -> None:
    if rows.narrow:
        backward(model, part, mirror, laid_out(rows, True), steps, loss, to_inputs)
    else:
        backward(model, part, mirror, laid_out(rows, False), steps, loss, to_inputs)


@inline
def clear_carries(model: Model, rows: Rows) -> None:
    for index in range(model.stage_count):
        stage = model.stages[index]
        if stage.unfold:
            fill(whole_state(rows, stage, stage.carry), 0.0)


@inline
def is_entropy(loss: int) -> bool:
    return (loss == BINARY_ENTROPY) | (loss == CROSS_ENTROPY)


@primitive(Score)
def _score(e: Emitter, loss: Value, gain: Value, operands: Any, deltas: Any) -> list[Value]:
    totals = [Variable(gain.like(0)), Variable(gain.like(0)), Variable(e.integer(0))]
    for option in e.cases(loss, range(GIVEN + 1)):

        def weigh(y: Value, target: Value, s: Value, weight: Value, option: int = option) -> list[Any]:
            if option == GIVEN:
                return [e.where(weight >= 0, target, 0), 0, 0, weight >= 0]
            value, slope = LOSSES[option](VectorMath(e), y, target, s, e.vector(gain))
            scored = (target == target) & (weight >= 0)
            return [*(e.where(scored, term, 0) for term in (weight * slope, weight * value, weight)), scored]

        for total, part in zip(totals, map_vectors(e, weigh, operands, [deltas], sums=2, counts=1), strict=True):
            total.value = part
    return [total.value for total in totals]


@inline
def _score_matrices(
    model: Model, loss: int, y: Matrix, sums: Reals, targets: Reals, weights: Column | Matrix, deltas: Reals
) -> Score:
    _, rows, columns, stride = y
    # Only a dense layer's sums are read, and they are shaped like its outputs.
    operands = (y, Matrix(targets, rows, columns, stride), Matrix(sums, rows, columns, stride), weights)
    total = _score(loss, model.last_gain, operands, Matrix(deltas, rows, columns, stride))
    if loss == CROSS_ENTROPY:  # a sample counts once, however many classes there are
        return Score(total.loss, total.weight / model.outputs, total.targets // model.outputs)
    return total


@kernel
def _score_rows(model: Model, loss: int, y: Matrix, sums: Reals, targets: Reals, weights: Reals, dy: Reals) -> Score:
    return _score_matrices(model, loss, y, sums, targets, Column(weights, 1), dy)


@kernel
def _score_columns(model: Model, loss: int, y: Matrix, sums: Reals, targets: Reals, weights: Reals, dy: Reals) -> Score:
    return _score_matrices(model, loss, y, sums, targets, repeated(weights, y), dy)


@kernel
def _score_row(model: Model, loss: int, y: Reals, sums: Reals, targets: Reals, weight: Reals, dy: Reals) -> Score:
    return _score_matrices(model, loss, Matrix(y, 1, model.outputs, 0), sums, targets, Column(weight, 0), dy)


@inline
def score(model: Model, rows: Rows, weights: Reals, loss: int, with_deltas: bool) -> Score:
    """Compare the outputs with the targets. A NaN target, or an unscored row, adds nothing."""
    y, sums, targets = view(rows, model.y), view(rows, model.last_sums).data, view(rows, model.targets).data
    deltas = view(rows, model.dy).data if with_deltas else targets
    if rows.single:
        return _score_row(model, loss, y.data, sums, targets, weights, deltas)
    if rows.narrow:
        return _score_columns(model, loss, y, sums, targets, weights, deltas)
    return _score_rows(model, loss, y, sums, targets, weights, deltas)

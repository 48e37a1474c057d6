"""A block of samples through a dense network too narrow to fill vectors with its units.

Every matrix is transposed, so that a vector holds one unit for many samples and no lane is wasted. The
products, activations and losses are the same kernels as for any other block.
"""

from typing import Any

from fastbp._cpu.activate import activate, apply_slope, softmax_columns
from fastbp._cpu.columns import read_columns, write_columns
from fastbp._cpu.dense_blocks import prefetch_following, samples, samples_in
from fastbp._cpu.dots import multiply_by_rows_of
from fastbp._cpu.gather import read_weights
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, gradient_of, put_partial, workspace_of
from fastbp._cpu.layers import Rows
from fastbp._cpu.matmul import multiply_panel
from fastbp._cpu.matrix import Column, Matrix, fill, map_vectors, repeated, row_range
from fastbp._cpu.passes import is_entropy, score_columns
from fastbp._cpu.sources import same_units, to_physical, to_scaled
from fastbp._formulas.activations import SOFTMAX
from fastbp._formulas.losses import CROSS_ENTROPY, GIVEN
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value, Variable
from fastbp._native.records import Reals
from fastbp._native.system import padded, panel, smaller
from fastbp._tables import NO_FLOOR, Buffer, Model, Product


@inline
def _view(rows: Rows, buffer: Buffer) -> Matrix:
    return Matrix(rows.memory + buffer.at * rows.capacity, buffer.columns, rows.total, padded(rows.total))


@primitive()
def _spread(e: Emitter, column: Any, out: Any) -> None:
    map_vectors(e, lambda number: [number], [column], [out], masked=False)


@inline
def _multiply(
    model: Model, product: Product, transposed: bool, right: Matrix, start: Matrix, out: Matrix, floor: float
) -> None:
    """out = start + the stored matrix, or its transpose, times `right`. The matrix is one panel."""
    width = padded(product.columns)
    stride, step = (1, width) if transposed else (width, 1)
    for column in range(0, out.stride, panel()):
        multiply_panel(
            out.rows, right.rows, smaller(out.stride - column, panel()),
            model.weights + product.at, stride, step,
            right.data + column, right.stride,
            start.data + column, start.stride,
            out.data + column, out.stride, floor,
        )  # fmt: skip


@inline
def _forward(model: Model, rows: Rows) -> None:
    for index in range(model.stage_count):
        stage = model.stages[index]
        sums = _view(rows, stage.sums)
        _spread(Column(model.weights + stage.bias, 1), sums)
        _multiply(model, stage.product, not stage.product.flipped, _view(rows, stage.inputs), sums, sums, stage.floor)
        if stage.activation == SOFTMAX:
            softmax_columns(stage.gain, sums, _view(rows, stage.outputs))
        else:
            activate(stage, sums, _view(rows, stage.outputs), False)


@inline
def _add_gradient(model: Model, left: Matrix, right: Matrix, gradient: Reals, add: bool) -> None:
    out = Matrix(gradient, left.rows, right.rows, padded(right.rows))
    multiply_by_rows_of(left, right, out if add else repeated(model.zeros, out), out)


@inline
def _backward(model: Model, rows: Rows, loss: int, gradient: Reals, add: bool) -> None:
    ones, at_sums = _view(rows, model.row_weights), is_entropy(loss)
    fill(ones, 1.0)  # the weights have been used
    for index in range(model.stage_count - 1, -1, -1):
        stage = model.stages[index]
        x, delta, flipped = _view(rows, stage.inputs), _view(rows, stage.d_sums), stage.product.flipped != 0
        if not at_sums:
            apply_slope(stage, _view(rows, stage.sums), _view(rows, stage.outputs), delta, False)
        at_sums = False
        if index:
            dx = _view(rows, stage.d_inputs)
            _multiply(model, stage.product, flipped, delta, repeated(model.zeros, dx), dx, NO_FLOOR)
        _add_gradient(model, delta if flipped else x, x if flipped else delta, gradient + stage.product.at, add)
        _add_gradient(model, ones, delta, gradient + stage.bias, add)


@primitive()
def _to_distributions(e: Emitter, labels: Value, targets: Any) -> None:
    """Spread class numbers in the first row over all rows, or a NaN anywhere in a column over all of it."""
    with e.loop(0, targets.columns, e.lanes) as column:
        label, missing = e.load(targets.data + column), Variable(e.vector(0))
        with e.loop(0, e.where(labels != 0, 1, targets.rows)) as row:
            missing.value += e.load(targets.data + row * targets.stride + column) * 0
        with e.loop(0, targets.rows) as row:
            place = targets.data + row * targets.stride + column
            e.store(place, e.where(labels != 0, e.where(label == row, 1, 0), e.load(place)) + missing.value)


@inline
def _read_examples(job: Job, rows: Rows, first: int) -> None:
    model, data, targets = job.model, job.data, _view(rows, job.model.targets)
    x_units, y_units = to_scaled(model.input_units), to_scaled(model.output_units)
    read_columns(samples(job, data.x, first), same_units() if data.is_scaled else x_units, _view(rows, model.x))
    if job.goal == PREDICT:
        return
    given = row_range(targets, 0, 1) if data.labels else targets
    read_columns(samples(job, data.y, first), same_units() if data.is_scaled else y_units, given)
    if job.loss == CROSS_ENTROPY:
        _to_distributions(data.labels, targets)
    if data.weights.kind:
        read_weights(model, data, samples(job, data.weights, first), rows)
    else:
        fill(_view(rows, model.row_weights), 1.0)


@inline
def is_narrow(job: Job) -> bool:
    model = job.model
    if job.goal != DIFFERENTIATE:
        return 0 < model.narrow_to_predict <= job.count
    if model.stages[model.stage_count - 1].activation == SOFTMAX and job.loss != CROSS_ENTROPY:
        return False  # only the cross-entropy spares softmax its backward pass
    return 0 < model.narrow_to_train <= job.count and not job.cooperative and job.loss != GIVEN


@kernel
def run_narrow_block(job: Job, task: int, thread: int) -> None:
    model, block = job.model, job.first_block + task
    rows = Rows(workspace_of(job, task, thread), job.capacity, 0, samples_in(job, block), False)
    first, y = block * job.block_size, _view(rows, model.y)
    _read_examples(job, rows, first)
    prefetch_following(job, first, rows.total)
    _forward(model, rows)
    if job.goal == PREDICT:
        write_columns(y, to_physical(model.output_units), samples(job, job.data.out, first))
        return
    sums, targets = _view(rows, model.last_sums).data, _view(rows, model.targets).data
    deltas = _view(rows, model.dy).data if job.goal == DIFFERENTIATE else targets
    put_partial(
        job, task, score_columns(model, job.loss, y, sums, targets, _view(rows, model.row_weights).data, deltas)
    )
    if job.goal == DIFFERENTIATE:
        _backward(model, rows, job.loss, gradient_of(job, task), task == 0 and block > 0)

"""A block of samples through a dense network too narrow to fill vectors with its units.

Every matrix is transposed, so that a vector holds one unit for many samples and no lane is wasted. The
products, activations and losses are the same kernels as for any other block.
"""

from typing import Any

from fastbp._cpu.activate import activate, apply_slope
from fastbp._cpu.dense_blocks import prefetch_following, samples, samples_in
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, gradient_of, put_partial, workspace_of
from fastbp._cpu.layers import Rows
from fastbp._cpu.matmul import multiply_by_rows_of, multiply_panel
from fastbp._cpu.matrix import Column, Matrix, fill, map_vectors, repeated
from fastbp._cpu.passes import is_entropy, score_matrices
from fastbp._cpu.sources import read_columns, same_units, to_physical, to_scaled, write_columns
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter
from fastbp._native.records import Reals
from fastbp._native.system import padded, panel, smaller
from fastbp._tables import Buffer, Model, Product


@inline
def _view(rows: Rows, buffer: Buffer) -> Matrix:
    return Matrix(rows.memory + buffer.at * rows.capacity, buffer.columns, rows.total, padded(rows.total))


@primitive()
def _spread(e: Emitter, column: Any, out: Any) -> None:
    map_vectors(e, lambda number: [number], [column], [out], masked=False)


@inline
def _multiply(model: Model, product: Product, transposed: bool, right: Matrix, start: Matrix, out: Matrix) -> None:
    """out = start + the stored matrix, or its transpose, times `right`. The matrix is one panel."""
    width = padded(product.columns)
    stride, step = (1, width) if transposed else (width, 1)
    for column in range(0, out.stride, panel()):
        multiply_panel(
            out.rows, right.rows, smaller(out.stride - column, panel()),
            model.weights + product.at, stride, step,
            right.data + column, right.stride,
            start.data + column, start.stride,
            out.data + column, out.stride,
        )  # fmt: skip


@inline
def _forward(model: Model, rows: Rows) -> None:
    for index in range(model.stage_count):
        stage = model.stages[index]
        sums = _view(rows, stage.sums)
        _spread(Column(model.weights + stage.bias, 1), sums)
        _multiply(model, stage.product, not stage.product.flipped, _view(rows, stage.inputs), sums, sums)
        activate(stage, sums, _view(rows, stage.outputs), False)


@inline
def _add_gradient(model: Model, left: Matrix, right: Matrix, gradient: Reals, add: bool) -> None:
    out = Matrix(gradient, left.rows, right.rows, padded(right.rows))
    multiply_by_rows_of(left, right, out if add else repeated(model.zeros, out), out)


@inline
def _backward(model: Model, rows: Rows, loss: int, gradient: Reals, add: bool) -> None:
    ones, at_sums = _view(rows, model.row_weights), is_entropy(loss)
    fill(ones, 1.0)
    for index in range(model.stage_count - 1, -1, -1):
        stage = model.stages[index]
        x, delta, flipped = _view(rows, stage.inputs), _view(rows, stage.d_sums), stage.product.flipped != 0
        if not at_sums:
            apply_slope(stage, _view(rows, stage.sums), _view(rows, stage.outputs), delta, False)
        at_sums = False
        if index:
            dx = _view(rows, stage.d_inputs)
            _multiply(model, stage.product, flipped, delta, repeated(model.zeros, dx), dx)
        _add_gradient(model, delta if flipped else x, x if flipped else delta, gradient + stage.product.at, add)
        _add_gradient(model, ones, delta, gradient + stage.bias, add)


@kernel
def run_narrow_block(job: Job, task: int, thread: int) -> None:
    model, data, block = job.model, job.data, job.first_block + task
    rows, first = (
        Rows(workspace_of(job, task, thread), job.capacity, 0, samples_in(job, block), False),
        block * job.block_size,
    )
    x_units = same_units() if data.is_scaled else to_scaled(model.input_units)
    read_columns(samples(job, data.x, first), x_units, _view(rows, model.x))
    targets, y, training = _view(rows, model.targets), _view(rows, model.y), job.goal == DIFFERENTIATE
    if job.goal != PREDICT:
        read_columns(
            samples(job, data.y, first), same_units() if data.is_scaled else to_scaled(model.output_units), targets
        )
    prefetch_following(job, first, rows.total)
    _forward(model, rows)
    if job.goal == PREDICT:
        write_columns(y, to_physical(model.output_units), samples(job, data.out, first))
        return
    sums, deltas = _view(rows, model.last_sums), _view(rows, model.dy) if training else targets
    put_partial(
        job, task, score_matrices(model, job.loss, y, sums.data, targets.data, Column(rows.memory, 0), deltas.data)
    )
    if training:
        _backward(model, rows, job.loss, gradient_of(job, task), task == 0 and block > 0)

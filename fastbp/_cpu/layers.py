"""One dense stage forward and backward, and the weight gradients, on some rows of a workspace."""

from typing import NamedTuple

from fastbp._cpu.activate import activate, apply_slope
from fastbp._cpu.dots import multiply_transposed
from fastbp._cpu.matmul import SMALL_TILE, multiply, multiply_panel, multiply_small, outer_product, transpose_into
from fastbp._cpu.matrix import Matrix, Panels, column_range, copy, repeated
from fastbp._native.compiler import inline
from fastbp._native.records import Reals
from fastbp._native.system import lanes, padded
from fastbp._tables import NO_FLOOR, Buffer, Model, Piece, Product, Stage


class Rows(NamedTuple):
    """Adjacent rows of every buffer in a workspace."""

    memory: Reals
    capacity: int
    first: int
    total: int
    single: bool  # one row, on its own: products take their low-latency form


@inline
def view(rows: Rows, buffer: Buffer) -> Matrix:
    start = rows.memory + (buffer.at * rows.capacity + rows.first * buffer.stride)
    return Matrix(start, rows.total, buffer.columns, buffer.stride)


@inline
def weights_of(model: Model, product: Product) -> Panels:
    return Panels(model.weights + product.at, product.rows, product.columns)


@inline
def mirror_of(mirror: Reals, product: Product) -> Panels:
    return Panels(mirror + product.mirror, padded(product.columns), product.rows)


@inline
def affine_forward(model: Model, stage: Stage, rows: Rows) -> None:
    """sums = bias + inputs · weights."""
    x, sums, w = view(rows, stage.inputs), view(rows, stage.sums), weights_of(model, stage.product)
    bias = repeated(model.weights + stage.bias, sums)
    if stage.product.flipped:
        multiply_transposed(x, w, bias, sums, rows.single)
    else:
        multiply(x, w, bias, sums, stage.floor, rows.single)


@inline
def bias_unfed_sums(model: Model, stage: Stage, rows: Rows) -> None:
    """Sums that the inputs do not feed, as in a GRU, start from their bias."""
    fed = padded(stage.product.rows if stage.product.flipped else stage.product.columns)
    if stage.sums.columns > fed:
        rest = column_range(view(rows, stage.sums), fed, stage.sums.columns - fed)
        copy(repeated(model.weights + (stage.bias + fed), rest), rest)


@inline
def pass_back(
    model: Model, mirror: Reals, product: Product, delta: Matrix, start: Matrix, dx: Matrix, single: bool
) -> None:
    """dx = start + delta · weightsᵀ."""
    w = weights_of(model, product)
    if not product.flipped:
        if not mirror or product.mirror < 0:
            multiply_transposed(delta, w, start, dx, single)
            return
        w = mirror_of(mirror, product)
    multiply(delta, w, start, dx, NO_FLOOR, single)


@inline
def affine_backward(model: Model, mirror: Reals, stage: Stage, rows: Rows) -> None:
    dx = view(rows, stage.d_inputs)
    pass_back(model, mirror, stage.product, view(rows, stage.d_sums), repeated(model.zeros, dx), dx, rows.single)


@inline
def activation_forward(stage: Stage, rows: Rows) -> None:
    activate(stage, view(rows, stage.sums), view(rows, stage.outputs), rows.single)


@inline
def activation_backward(stage: Stage, rows: Rows) -> None:
    apply_slope(stage, view(rows, stage.sums), view(rows, stage.outputs), view(rows, stage.d_sums), rows.single)


@inline
def piece_gradient(model: Model, piece: Piece, rows: Rows, out: Reals, add: bool) -> None:
    """Write, or add, these rows' gradient for one piece of the parameters."""
    left, right = view(rows, piece.left), view(rows, piece.right)
    x, delta = left.data + piece.left_column, right.data + piece.right_column
    if rows.single and not add:
        outer_product(x, delta, Matrix(out, piece.rows, piece.columns, piece.columns))
    elif piece.rows * piece.columns <= SMALL_TILE * lanes():
        deltas = Matrix(delta, rows.total, piece.columns, right.stride)
        multiply_small(piece.rows, x, left.stride, deltas, out if add else model.zeros, out)
    else:
        multiply_panel(
            piece.rows, rows.total, piece.columns,
            x, 1, left.stride,
            delta, right.stride,
            out if add else model.zeros, piece.columns if add else 0,
            out, piece.columns, NO_FLOOR,
        )  # fmt: skip


@inline
def weight_gradients(model: Model, rows: Rows, gradient: Reals, add: bool) -> None:
    for index in range(model.piece_count):
        piece_gradient(model, model.pieces[index], rows, gradient + model.pieces[index].at, add)


@inline
def mirror_piece(model: Model, piece: Piece, mirror: Reals) -> None:
    """Transposed weights let the deltas use the same tiles as the forward pass."""
    if piece.product.mirror >= 0:
        part = Matrix(model.weights + piece.at, piece.rows, piece.columns, piece.columns)
        transpose_into(part, piece.first_row, piece.first_column, mirror_of(mirror, piece.product))

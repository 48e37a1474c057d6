"""One dense stage forward and backward, and the weight gradients, on some rows of a workspace."""

from fastbp._cpu.activate import activate, apply_slope, softmax_columns
from fastbp._cpu.dots import add_transposed_product, multiply_by_rows_of, multiply_transposed
from fastbp._cpu.matmul import (
    SMALL_TILE,
    multiply_columns,
    multiply_panel,
    multiply_small,
    outer_product,
    transpose_into,
)
from fastbp._cpu.matrix import SPREAD, Column, Matrix, Panels, column_range, copy, repeated, row_range
from fastbp._cpu.shared_products import multiply_together
from fastbp._cpu.team import no_team, share_range
from fastbp._cpu.workspace import Rows, laid_out, unit_range, view
from fastbp._formulas.activations import SOFTMAX
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Reals, Record, Ref
from fastbp._native.system import address, address_of_kernel, lanes, padded, smaller, unset
from fastbp._tables import NO_FLOOR, Model, Part, Piece, Product, Stage


@inline
def weights_of(model: Model, product: Product) -> Panels:
    return Panels(model.weights + product.at, product.rows, product.columns)


@inline
def mirror_of(mirror: Reals, product: Product) -> Panels:
    return Panels(mirror + product.mirror, padded(product.columns), product.rows)


@inline
def affine_forward(model: Model, stage: Stage, x: Matrix, rows: Rows) -> None:
    """sums = bias + x · weights."""
    sums, w = view(rows, stage.sums), weights_of(model, stage.product)
    bias = repeated(model.weights + stage.bias, sums)
    if rows.narrow and stage.product.reads_rows:
        copy(Column(bias.data, 1), sums)
        add_transposed_product(x, w, sums)
    elif rows.narrow:
        spread = Matrix(bias.data, sums.rows, sums.columns, SPREAD)
        multiply_columns(w, not stage.product.flipped, x, spread, sums, stage.floor)
    elif stage.product.flipped:
        multiply_transposed(x, w, bias, sums, rows.single)
    else:
        multiply_together(rows.team, x, w, bias, sums, stage.floor, rows.single, False)


@inline
def bias_unfed_sums(model: Model, stage: Stage, rows: Rows) -> None:
    """Sums that the inputs do not feed, as in a GRU, start from their bias."""
    fed = stage.product.rows if stage.product.flipped else stage.product.columns
    fed = fed if rows.narrow else padded(fed)
    if stage.sums.columns > fed:
        rest, bias = unit_range(rows, view(rows, stage.sums), fed, stage.sums.columns - fed), model.weights + stage.bias
        if rows.narrow:
            copy(Column(bias + fed, 1), rest)
        else:
            copy(repeated(bias + fed, rest), rest)


@inline
def add_product(model: Model, product: Product, x: Matrix, sums: Matrix, rows: Rows, backwards: bool) -> None:
    """sums += x · weights, which are not flipped."""
    if rows.narrow:
        multiply_columns(weights_of(model, product), True, x, sums, sums, NO_FLOOR)
    else:
        multiply_together(rows.team, x, weights_of(model, product), sums, sums, NO_FLOOR, rows.single, backwards)


@inline
def pass_back(
    model: Model, mirror: Reals, product: Product, delta: Matrix, start: Matrix, dx: Matrix, rows: Rows, backwards: bool
) -> None:
    """dx = start + delta · weightsᵀ."""
    w = weights_of(model, product)
    if rows.narrow:
        multiply_columns(w, product.flipped != 0, delta, start, dx, NO_FLOOR)
        return
    if not product.flipped:
        if not mirror or product.mirror < 0:
            multiply_transposed(delta, w, start, dx, rows.single)
            return
        w = mirror_of(mirror, product)
    multiply_together(rows.team, delta, w, start, dx, NO_FLOOR, rows.single, backwards)


@inline
def affine_backward(model: Model, mirror: Reals, stage: Stage, rows: Rows) -> None:
    dx = view(rows, stage.d_inputs)
    pass_back(model, mirror, stage.product, view(rows, stage.d_sums), repeated(model.zeros, dx), dx, rows, False)


@inline
def activation_forward(stage: Stage, rows: Rows) -> None:
    if rows.narrow and stage.activation == SOFTMAX:
        softmax_columns(stage, view(rows, stage.sums), view(rows, stage.outputs).data)
    else:
        activate(stage, view(rows, stage.sums), view(rows, stage.outputs), rows.single)


@inline
def activation_backward(stage: Stage, rows: Rows) -> None:
    apply_slope(stage, view(rows, stage.sums), view(rows, stage.outputs), view(rows, stage.d_sums), rows.single)


@inline
def _sum_over_rows(model: Model, piece: Piece, left: Matrix, step: int, right: Matrix, out: Reals, add: bool) -> None:
    """A piece's gradient. `left` has a row for each of the piece's, whose numbers are `step` apart."""
    start = out if add else model.zeros
    if piece.rows * piece.columns <= SMALL_TILE * lanes():
        multiply_small(left, step, right, start, out)
    else:
        multiply_panel(
            piece.rows, right.rows, piece.columns,
            left.data, left.stride, step,
            right.data, right.stride,
            start, piece.columns if add else 0,
            out, piece.columns, NO_FLOOR,
        )  # fmt: skip


@inline
def _narrow_gradients(model: Model, part: Part, rows: Rows, gradient: Reals, add: bool) -> None:
    rows = laid_out(rows, True)
    for index in range(part.first_piece, part.stop_piece):
        piece = model.pieces[index]
        left = row_range(view(rows, piece.left), piece.left_column, piece.rows)
        if piece.product.reads_rows:
            x = column_range(view(laid_out(rows, False), piece.right), piece.right_column, piece.columns)
            _sum_over_rows(model, piece, left, 1, x, gradient + piece.at, add)
            continue
        columns = smaller(piece.columns, piece.product.columns - piece.first_column)
        out = Matrix(gradient + piece.at, piece.rows, columns, piece.columns)
        multiply_by_rows_of(
            repeated(model.ones, left) if piece.is_bias else left,
            row_range(view(rows, piece.right), piece.right_column, columns),
            out if add else repeated(model.zeros, out),
            out,
        )


@inline
def piece_gradient(model: Model, piece: Piece, rows: Rows, out: Reals, add: bool) -> None:
    """Write, or add, these rows' gradient for one piece of the parameters. They are not narrow."""
    left, right = view(rows, piece.left), column_range(view(rows, piece.right), piece.right_column, piece.columns)
    x = model.ones if piece.is_bias else left.data + piece.left_column
    if rows.single and not add:
        outer_product(x, right.data, Matrix(out, piece.rows, piece.columns, piece.columns))
    else:
        _sum_over_rows(model, piece, Matrix(x, piece.rows, rows.total, 1), left.stride, right, out, add)


class _Gradients(Record):
    model: Ref[Model]
    memory: Reals
    capacity: int
    first: int
    total: int
    span_start: int
    gradient: Reals
    add: int


@kernel
def _gradient_of_piece(task: _Gradients, index: int, thread: int) -> None:
    piece = task.model.pieces[index]
    rows = Rows(task.memory, task.capacity, task.first, task.total, False, False, task.span_start, no_team())
    piece_gradient(task.model, piece, rows, task.gradient + piece.at, task.add != 0)


_GRADIENT_OF_PIECE = address_of_kernel(_gradient_of_piece)


@kernel
def _share_gradients(model: Model, part: Part, rows: Rows, gradient: Reals, add: bool) -> None:
    task = unset(_Gradients)
    task.memory, task.capacity, task.first, task.total = rows.memory, rows.capacity, rows.first, rows.total
    task.model, task.gradient, task.add, task.span_start = model, gradient, add, rows.span_start
    share_range(rows.team, _GRADIENT_OF_PIECE(), address(task), part.first_piece, part.stop_piece, True)


@inline
def weight_gradients(model: Model, part: Part, rows: Rows, gradient: Reals, add: bool) -> None:
    if rows.narrow:
        _narrow_gradients(model, part, rows, gradient, add)
    elif rows.team and not rows.single:
        _share_gradients(model, part, rows, gradient, add)
    else:
        for index in range(part.first_piece, part.stop_piece):
            piece_gradient(model, model.pieces[index], rows, gradient + model.pieces[index].at, add)


@inline
def mirror_piece(model: Model, piece: Piece, mirror: Reals) -> None:
    """Transposed weights let the deltas use the same tiles as the forward pass."""
    if piece.product.mirror >= 0:
        part = Matrix(model.weights + piece.at, piece.rows, piece.columns, piece.columns)
        transpose_into(part, piece.first_row, piece.first_column, mirror_of(mirror, piece.product))

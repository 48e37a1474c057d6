"""Views of memory as matrices, and the loop that runs a formula over them a vector at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastbp._native.compiler import inline, primitive
from fastbp._native.emitter import DOUBLE, Emitter, Value, Variable
from fastbp._native.records import Reals


class Matrix(NamedTuple):
    """At least one row and one column. Rows are padded with zeros to whole vectors."""

    data: Reals
    rows: int
    columns: int
    stride: int


class Column(NamedTuple):
    """One number for each row."""

    data: Reals
    stride: int


class Panels(NamedTuple):
    """A weight matrix: its first `panel` columns row by row, then the next `panel` columns, and so on."""

    data: Reals
    rows: int
    columns: int


@inline
def column_range(matrix: Matrix, first: int, count: int) -> Matrix:
    return Matrix(matrix.data + first, matrix.rows, count, matrix.stride)


@inline
def row_range(matrix: Matrix, first: int, count: int) -> Matrix:
    return Matrix(matrix.data + first * matrix.stride, count, matrix.columns, matrix.stride)


@inline
def repeated(row: Reals, like: Matrix) -> Matrix:
    return Matrix(row, like.rows, like.columns, 0)


def map_vectors(
    e: Emitter,
    formula: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    sums: int = 0,
    masked: bool = True,
) -> list[Value]:
    """Emit `outputs = formula(*inputs)` over matrices of one shape.

    A result of None is not stored. The formula's last `sums` results are totalled instead, as float64.
    Padding is written as zeros, unless `masked` is false: then the formula must keep zeros as they are.
    """
    shape = (outputs or inputs)[0]
    totals = [Variable(e.vector(0)) for _ in range(sums)]
    with e.loop(0, shape.columns, e.lanes) as column:
        inside = e.first_lanes(shape.columns - column)
        with e.loop(0, shape.rows) as row:

            def read(operand: Any) -> Value:
                start = operand.data + row * operand.stride
                return e.vector(e.load_scalar(start)) if isinstance(operand, Column) else e.load(start + column)

            def clean(result: Any) -> Value:
                return e.where(inside, result, 0) if masked else e.vector(result)

            results = formula(*map(read, inputs))
            for matrix, result in zip(outputs, results, strict=False):
                if result is not None:
                    e.store(matrix.data + row * matrix.stride + column, clean(result))
            for total, result in zip(totals, results[len(outputs) :], strict=True):
                total.value += clean(result)
    return [e.reduce(total.value).cast(DOUBLE) for total in totals]


@primitive()
def copy(e: Emitter, source: Any, destination: Any) -> None:
    map_vectors(e, lambda value: [value], [source], [destination], masked=False)


@primitive()
def fill(e: Emitter, matrix: Any, number: Value) -> None:
    map_vectors(e, lambda: [e.vector(number)], [], [matrix])

"""Views of memory as matrices, and the loop that runs a formula over them a vector at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastbp._native.compiler import inline, primitive
from fastbp._native.emitter import DOUBLE, INT, Emitter, Value, Variable
from fastbp._native.records import Reals

SPREAD = 1  # as a stride: each row is one number, repeated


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


def transposed_squares(vectors: list[Value]) -> list[Value]:
    """Transpose each of the squares that lie side by side in these rows."""
    size, lanes = len(vectors), vectors[0].type.count
    half = size // 2
    low = [corner + lane + side for corner in range(0, lanes, size) for lane in range(half) for side in (0, lanes)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(picks, vectors[i + half]) for i in range(half) for picks in (low, high)]
    return vectors


def map_vectors(
    e: Emitter,
    formula: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    sums: int = 0,
    counts: int = 0,
    masked: bool = True,
    packed: Sequence[Any] = (),
    keeps_padding: Value | None = None,
) -> list[Value]:
    """Emit `outputs = formula(*inputs)` over matrices of one shape.

    A result of None is not stored. The `sums` results after the outputs' are totalled instead, as float64,
    and the next `counts` are masks, whose lanes are counted.
    Padding is written as zeros, unless `masked` is false: then the formula must keep zeros as they are.
    What follows a `packed` matrix is not its own. Outputs, which must come in order of address, leave it as it was
    unless `keeps_padding` is false. Mere inputs read it as zeros: it may never be set, and denormals are slow.
    """
    shape = (outputs or inputs)[0]
    only_read = {*map(id, packed)} - {*map(id, outputs)}
    totals, tallies = [Variable(e.vector(0)) for _ in range(sums)], [Variable(e.integer(0)) for _ in range(counts)]
    with e.loop(0, shape.columns, e.lanes) as column:
        inside = e.first_lanes(shape.columns - column)
        with e.loop(0, shape.rows) as row:

            def read(operand: Any) -> Value:
                start = operand.data + row * operand.stride
                return e.vector(e.load_scalar(start)) if isinstance(operand, Column) else e.load(start + column)

            def clean(result: Any, padding: Any = 0) -> Value:
                return e.where(inside, result, padding) if masked else e.vector(result)

            before = {id(matrix): read(matrix) for matrix in packed}
            results = formula(*(clean(read(one)) if id(one) in only_read else read(one) for one in inputs))
            if keeps_padding is not None:
                kept = e.first_lanes(keeps_padding.cast(INT) * e.lanes)
                before = {key: e.where(kept, values, 0) for key, values in before.items()}
            for matrix, result in zip(outputs, results, strict=False):
                if result is not None:
                    e.store(matrix.data + row * matrix.stride + column, clean(result, before.get(id(matrix), 0)))
            for total, result in zip(totals, results[len(outputs) :], strict=False):
                total.value += clean(result)
            for tally, result in zip(tallies, results[len(outputs) + sums :], strict=True):
                tally.value += e.count(result & inside)
    reduced = [e.reduce(total.value, used=shape.columns if masked else None).cast(DOUBLE) for total in totals]
    return reduced + [tally.value for tally in tallies]


@primitive()
def copy(e: Emitter, source: Any, destination: Any) -> None:
    map_vectors(e, lambda value: [value], [source], [destination], masked=False)


@primitive()
def copy_exactly(e: Emitter, source: Any, destination: Any) -> None:
    map_vectors(e, lambda value: [value], [source], [destination], packed=[destination])


@primitive()
def fill(e: Emitter, matrix: Any, number: Value) -> None:
    map_vectors(e, lambda: [e.vector(number)], [], [matrix])

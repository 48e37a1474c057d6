"""A workspace holds a row of every buffer for each sample or step.

Where a network is too narrow to fill vectors with its units, every matrix is transposed, so that a vector holds
one unit of many rows and no lane is wasted. The passes and the formulas are the same either way.
"""

from typing import NamedTuple

from fastbp._cpu.matrix import Matrix, column_range, row_range
from fastbp._cpu.team import Team, no_team
from fastbp._native.compiler import inline
from fastbp._native.records import Reals
from fastbp._native.system import padded
from fastbp._tables import Buffer, Model, Stage


class Rows(NamedTuple):
    """Adjacent rows of every buffer in a workspace."""

    memory: Reals
    capacity: int
    first: int
    total: int
    single: bool  # one row, on its own: products take their low-latency form
    narrow: bool  # the matrices are transposed
    span_start: int  # the row that passing buffers begin with
    team: Team  # null, unless no other rows are in hand and its threads are free to share the products


@inline
def one_row(memory: Reals, capacity: int, first: int) -> Rows:
    return Rows(memory, capacity, first, 1, True, False, 0, no_team())


@inline
def as_single(rows: Rows) -> Rows:
    """The same one row, with constants that leave no loops over rows in whatever is inlined."""
    return Rows(rows.memory, rows.capacity, rows.first, 1, True, False, 0, rows.team)


@inline
def other_rows(rows: Rows, first: int, total: int) -> Rows:
    """Of the same workspace."""
    return Rows(rows.memory, rows.capacity, first, total, False, rows.narrow, rows.span_start, rows.team)


@inline
def laid_out(rows: Rows, narrow: bool) -> Rows:
    """The same rows, with constants that specialise whatever is inlined."""
    return Rows(rows.memory, rows.capacity, rows.first, rows.total, False, narrow, rows.span_start, rows.team)


@inline
def view(rows: Rows, buffer: Buffer) -> Matrix:
    start, first = rows.memory + buffer.at * rows.capacity, rows.first - rows.span_start * buffer.is_passing
    if rows.narrow:
        return Matrix(start + first, buffer.columns, rows.total, rows.capacity)
    return Matrix(start + first * buffer.stride, rows.total, buffer.columns, buffer.stride)


@inline
def input_rows(model: Model, rows: Rows) -> Rows:
    """The same rows, laid out as the network's inputs are."""
    narrow = rows.narrow and not model.stages.product.reads_rows
    return Rows(rows.memory, rows.capacity, rows.first, rows.total, rows.single, narrow, rows.span_start, rows.team)


@inline
def unit_range(rows: Rows, matrix: Matrix, first: int, count: int) -> Matrix:
    """Some of the numbers in each row of a view."""
    return row_range(matrix, first, count) if rows.narrow else column_range(matrix, first, count)


@inline
def whole_state(rows: Rows, stage: Stage, buffer: Buffer) -> Matrix:
    """All sections of the stage's `state` or `carry`."""
    return unit_range(rows, view(rows, buffer), 0, stage.sections * padded(buffer.columns))

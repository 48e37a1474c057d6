"""Dense linear algebra in float64. Unlike a BLAS's, its bits do not depend on the number of threads."""

import math
from typing import Any

from fastbp._cpu.matmul import multiply_panel
from fastbp._cpu.matrix import Matrix, map_vectors
from fastbp._cpu.team import Team, share
from fastbp._native.compiler import inline, kernel64, primitive
from fastbp._native.emitter import Emitter, Value
from fastbp._native.records import Doubles, Reals, Record
from fastbp._native.system import address, address_of_kernel, clear_bytes, lanes, panel, pieces_of, smaller, unset
from fastbp._tables import NO_FLOOR

BLOCK_ROWS = 24  # of the factor; a multiple of every tile's height and of every vector of doubles
SHARED_WORK = 100_000  # multiplications that are worth handing to other threads
ROW_MULTIPLE = 16  # the longest vector


class Multiplication(Record):
    """out = start + left · right. `start` and `out` have `right`'s stride, or `start` is one row."""

    rows: int
    depth: int
    columns: int  # whole vectors
    left: Doubles
    left_stride: int
    left_step: int
    right: Doubles
    stride: int
    start: Doubles
    start_stride: int
    out: Doubles


def row_stride(columns: int) -> int:
    """Whole vectors in either precision, and an odd number of them, so that rows spread over the cache."""
    return (-(-columns // ROW_MULTIPLE) | 1) * ROW_MULTIPLE


@kernel64
def _multiply_columns(m: Multiplication, index: int, thread: int) -> None:
    first = index * panel()
    multiply_panel(
        m.rows, m.depth, smaller(m.columns - first, panel()),
        m.left, m.left_stride, m.left_step,
        m.right + first, m.stride,
        m.start + first, m.start_stride,
        m.out + first, m.stride, NO_FLOOR,
    )  # fmt: skip


_MULTIPLY_COLUMNS = address_of_kernel(_multiply_columns)


@inline
def multiply_shared(team: Team, m: Multiplication) -> None:
    worthwhile = m.rows * m.depth * m.columns >= SHARED_WORK
    share(team, _MULTIPLY_COLUMNS(), address(m), pieces_of(m.columns, panel()), worthwhile)


@primitive(float)
def _dot(e: Emitter, a: Any, b: Any) -> Value:
    return map_vectors(e, lambda a, b: [a * b], [a, b], [], sums=1, masked=False)[0]


@primitive()
def _combine(e: Emitter, p: Value, a: Any, q: Value, b: Any, out: Any) -> None:
    map_vectors(e, lambda a, b: [a * p + b * q], [a, b], [out], masked=False)


@inline
def dot(a: Reals, b: Reals, size: int) -> float:
    return _dot(Matrix(a, 1, size, 0), Matrix(b, 1, size, 0))


@inline
def combine(p: float, a: Reals, q: float, b: Reals, out: Reals, size: int) -> None:
    """out = p·a + q·b, for vectors that are padded with zeros."""
    _combine(p, Matrix(a, 1, size, 0), q, Matrix(b, 1, size, 0), Matrix(out, 1, size, 0))


@inline
def _add_earlier_rows(team: Team, u: Doubles, stride: int, since: int, first: int, rows: int) -> None:
    """To rows from `first`, add what the factor's rows from `since` to `first` account for."""
    if first > since:
        m, column = unset(Multiplication), first & -lanes()
        m.rows, m.depth, m.columns, m.stride, m.start_stride = rows, first - since, stride - column, stride, stride
        m.left, m.left_stride, m.left_step = u + (since * stride + first), 1, stride
        m.right, m.out = u + (since * stride + column), u + (first * stride + column)
        m.start = m.out
        multiply_shared(team, m)


@kernel64
def solve(team: Team, system: Doubles, shifts: Doubles, size: int, stride: int, u: Doubles, x: Doubles) -> bool:
    """Solve (A + diag(shifts)) x = b by Cholesky's method, where `system` is the upper triangle of [A | b].

    `u` is scratch for the factor. Returns false if rounding leaves the matrix not positive definite.
    """
    for first in range(0, size, BLOCK_ROWS):
        rows = smaller(size - first, BLOCK_ROWS)
        for row in range(first, first + rows):  # negated, because the product can only add
            at = row * stride + first
            combine(-1.0, system + at, 0.0, system + at, u + at, stride - first)
            u[row * stride + row] -= shifts[row]
        _add_earlier_rows(team, u, stride, 0, first, rows)
        for row in range(first, first + rows):
            _add_earlier_rows(team, u, stride, first, row, 1)
            own, pivot = u + (row * stride + first), -u[row * stride + row]
            if not 0.0 < pivot < math.inf:
                return False
            clear_bytes(own, (row - first) * 8)
            combine(-1.0 / math.sqrt(pivot), own, 0.0, own, own, stride - first)

    clear_bytes(x, stride * 8)
    for row in range(size - 1, -1, -1):
        own, column = u + row * stride, row & -lanes()
        x[row] = (own[size] - dot(own + column, x + column, stride - column)) / own[row]
    return True

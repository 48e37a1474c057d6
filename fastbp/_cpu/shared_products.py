"""A wide product split among threads by panels, so that each keeps its part of the weights in its own cache."""

from fastbp._cpu.matmul import multiply
from fastbp._cpu.matrix import Matrix, Panels, column_range
from fastbp._cpu.team import Team, share
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Reals, Record
from fastbp._native.system import address, address_of_kernel, lanes, larger, panel, pieces_of, smaller, unset

VECTORS_PER_TASK = 6000  # multiplications; fewer are done sooner than another core can hear of them
PRODUCTS_PER_MOVE = 140  # that repay passing one input or sum to another core
STREAMED_ROWS = 3  # fetching a weight takes as long as multiplying it by so many rows


class _Product(Record):
    tasks: int
    rows: int
    depth: int
    columns: int
    x: Reals
    x_stride: int
    w: Reals
    start: Reals
    start_stride: int
    out: Reals
    out_stride: int
    floor: float
    single: int
    backwards: int


@kernel
def _multiply_panels(p: _Product, task: int, thread: int) -> None:
    panels = pieces_of(p.columns, panel())
    first = panels * task // p.tasks * panel()
    count = smaller(panels * (task + 1) // p.tasks * panel(), p.columns) - first
    x, w = Matrix(p.x, p.rows, p.depth, p.x_stride), Panels(p.w + first * p.depth, p.depth, count)
    start = column_range(Matrix(p.start, p.rows, p.columns, p.start_stride), first, count)
    out = column_range(Matrix(p.out, p.rows, p.columns, p.out_stride), first, count)
    multiply(x, w, start, out, p.floor, p.single != 0, p.backwards != 0)


_MULTIPLY_PANELS = address_of_kernel(_multiply_panels)


@kernel
def _share(
    team: Team, x: Matrix, w: Panels, start: Matrix, out: Matrix, floor: float, single: bool, backwards: bool
) -> None:
    p, products = unset(_Product), w.rows * w.columns * larger(out.rows, STREAMED_ROWS)
    is_worth_moving = products > PRODUCTS_PER_MOVE * out.rows * (w.rows + w.columns // 2)
    most = smaller(team.size, pieces_of(w.columns, panel())) if is_worth_moving else 1
    p.tasks = larger(smaller(products // (lanes() * VECTORS_PER_TASK), most), 1)
    p.rows, p.depth, p.columns, p.floor, p.single, p.backwards = out.rows, w.rows, w.columns, floor, single, backwards
    p.x, p.x_stride, p.w = x.data, x.stride, w.data
    p.start, p.start_stride, p.out, p.out_stride = start.data, start.stride, out.data, out.stride
    share(team, _MULTIPLY_PANELS(), address(p), p.tasks, True)


@inline
def multiply_together(
    team: Team, x: Matrix, w: Panels, start: Matrix, out: Matrix, floor: float, single: bool, backwards: bool
) -> None:
    """`multiply`, with the same bits. The team may be null."""
    if team and w.columns > panel():
        _share(team, x, w, start, out, floor, single, backwards)
    else:
        multiply(x, w, start, out, floor, single, backwards)

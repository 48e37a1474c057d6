"""Matrix products. Each number is summed in an order that the shapes alone decide."""

from typing import Any

from fastbp._cpu.matrix import SPREAD, Matrix, Panels, column_range, row_range, transposed_squares
from fastbp._native import target
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import INT, Emitter, Value, Variable
from fastbp._native.records import Real, Reals
from fastbp._native.system import lanes, padded, panel, smaller
from fastbp._tables import NO_FLOOR

WIDTHS = range(1, len(target.SHAPE.tile_rows) + 1)  # of a tile, in vectors
SMALL_TILE = 4  # vectors
DEPTH_BLOCK = 512  # rows of a panel, and columns of the left operand, that stay in the level-2 cache together


def _load_row(e: Emitter, start: Value, vectors: int) -> list[Value]:
    return [e.load(start + vector * e.lanes) for vector in range(vectors)]


def _accumulate(e: Emitter, sums: list[Variable], number: Value, row: list[Value]) -> None:
    factor = e.vector(e.load_scalar(number))
    for total, vector in zip(sums, row, strict=True):
        total.value += factor * vector


def _store_tile(e: Emitter, tile: list[list[Variable]], top: Value, start: Any, out: Any, floor: Value) -> None:
    for is_spread in e.cases((start.stride == SPREAD).cast(INT), (1, 0)):
        source, destination = start.data + top * start.stride, out.data + top * out.stride
        for sums in tile:
            row = [e.load_scalar(source)] * len(sums) if is_spread else _load_row(e, source, len(sums))
            for v, (total, before) in enumerate(zip(sums, row, strict=True)):
                e.store(destination + v * e.lanes, e.maximum(total.value + before, floor))
            source, destination = source + start.stride, destination + out.stride


@primitive()
def _tiles(e: Emitter, left: Any, step: Value, right: Any, start: Any, out: Any, floor: Value) -> None:
    """out = max(start + left · right, floor) for one panel, keeping a tile of `out` in registers at a time."""
    for vectors in e.cases(out.columns // e.lanes, WIDTHS):
        tallest = target.SHAPE.tile_rows[vectors - 1]
        height = Variable(e.integer(0))
        with e.loop(0, out.rows, height) as top:
            left_over = out.rows - top
            # Seven or eight rows go better as two tiles of up to four than as six and a sliver.
            is_full = (left_over == tallest) | (left_over >= (9 if tallest == 6 else tallest))
            height.value = e.where(is_full, tallest, e.minimum(left_over, 4))
            for rows in e.cases(height.value, sorted({1, 2, 3, 4, tallest})):
                tile = [[Variable(e.vector(0)) for _ in range(vectors)] for _ in range(rows)]
                corner = left.data + top * left.stride
                with e.loop(0, right.rows) as k:
                    row = _load_row(e, right.data + k * right.stride, vectors)
                    for r, sums in enumerate(tile):
                        _accumulate(e, sums, corner + k * step + r * left.stride, row)
                _store_tile(e, tile, top, start, out, floor)


@kernel
def multiply_panel(
    rows: int,
    depth: int,
    width: int,
    left: Reals,
    left_stride: int,
    left_step: int,
    right: Reals,
    right_stride: int,
    start: Reals,
    start_stride: int,
    out: Reals,
    out_stride: int,
    floor: Real,
) -> None:
    """The kernel of most products. Both of `left`'s strides are free, so it may be a transpose."""
    _tiles(
        Matrix(left, rows, depth, left_stride),
        left_step,
        Matrix(right, depth, width, right_stride),
        Matrix(start, rows, width, start_stride),
        Matrix(out, rows, width, out_stride),
        floor,
    )


def _split_tile(e: Emitter, left: list[Value], step: Any, right: Any, vectors: int, start: Value | None) -> list[Value]:
    """A tile with too few sums to hide an addition's latency, so each is split several ways along the depth."""
    ways = 4 if len(left) * vectors <= 2 else 2
    tiles = [[[Variable(e.vector(0)) for _ in range(vectors)] for _ in left] for _ in range(ways)]
    if start is not None:
        tiles[0][0] = [Variable(value) for value in _load_row(e, start, vectors)]

    def add(way: int, k: Value, ahead: int) -> None:
        row = _load_row(e, right.data + k * right.stride + ahead * right.stride, vectors)
        for numbers, sums in zip(left, tiles[way], strict=True):
            _accumulate(e, sums, numbers + k * step + ahead * step, row)

    whole = right.rows & -ways
    with e.loop(0, whole, ways, may_be_empty=True) as k:
        for way in range(ways):
            add(way, k, way)
    for way in range(1, ways):
        with e.when(whole + way <= right.rows):
            add(way, whole, way - 1)
    sums = [[total.value for row in tile for total in row] for tile in tiles]
    while len(sums) > 1:
        sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]


@primitive()
def _row_tile(e: Emitter, x: Value, w: Any, start: Value, out: Value, floor: Value) -> None:
    for vectors in e.cases(w.columns // e.lanes, WIDTHS):
        for v, total in enumerate(_split_tile(e, [x], 1, w._replace(stride=vectors * e.lanes), vectors, start)):
            e.store(out + v * e.lanes, e.maximum(total, floor))


@primitive()
def _one_vector_tile(e: Emitter, x: Value, w: Any, start: Value, out: Value, floor: Value) -> None:
    (total,) = _split_tile(e, [x], 1, w, 1, start)
    e.store(out, e.maximum(total, floor))


@primitive()
def _small_tiles(e: Emitter, left: Any, step: Value, right: Any, start: Value, out: Value) -> None:
    for vectors in e.cases(right.columns // e.lanes, WIDTHS):
        for height in e.cases(left.rows, range(1, SMALL_TILE // vectors + 1)):
            rows = [left.data + r * left.stride for r in range(height)]
            for v, total in enumerate(_split_tile(e, rows, step, right, vectors, None)):
                e.store(out + v * e.lanes, e.load(start + v * e.lanes) + total)


@kernel
def multiply_small(left: Matrix, step: int, right: Matrix, start: Reals, out: Reals) -> None:
    """out = start + left · right, where `start` and `out` are at most SMALL_TILE adjacent vectors."""
    _small_tiles(left, step, right, start, out)


# Switches and loops are kept in kernels of their own: inlined into a caller's loop, LLVM would prepare every case.
@kernel
def _multiply_row(x: Reals, w: Panels, start: Reals, out: Reals, floor: Real) -> None:
    _row_tile(x, Matrix(w.data, w.rows, w.columns, 0), start, out, floor)


@kernel
def _multiply_wide_row(x: Reals, w: Panels, start: Reals, out: Reals, floor: Real, backwards: bool) -> None:
    last = (w.columns - 1) & -panel()
    for done in range(0, w.columns, panel()):
        column = last - done if backwards else done
        own = Matrix(w.data + column * w.rows, w.rows, smaller(padded(w.columns - column), panel()), 0)
        _row_tile(x, own, start + column, out + column, floor)


@inline
def _multiply_block(x: Matrix, w: Matrix, start: Matrix, out: Matrix, floor: float) -> None:
    multiply_panel(
        out.rows, w.rows, w.columns,
        x.data, x.stride, 1,
        w.data, w.columns,
        start.data, start.stride,
        out.data, out.stride, floor,
    )  # fmt: skip


@kernel
def _multiply_blocks(x: Matrix, w: Panels, start: Matrix, out: Matrix, floor: Real, backwards: bool) -> None:
    last = (w.columns - 1) & -panel()
    for k in range(0, w.rows, DEPTH_BLOCK):
        depth = smaller(w.rows - k, DEPTH_BLOCK)
        for done in range(0, w.columns, panel()):
            column = last - done if backwards else done
            width = smaller(padded(w.columns - column), panel())
            _multiply_block(
                column_range(x, k, depth),
                Matrix(w.data + (column * w.rows + k * width), depth, width, width),
                column_range(start, column, width),
                column_range(out, column, width),
                floor if k + depth == w.rows else NO_FLOOR,
            )
        start = out


@inline
def multiply(x: Matrix, w: Panels, start: Matrix, out: Matrix, floor: float, single: bool, backwards: bool) -> None:
    """out = max(start + x · w, floor).

    `single` says that there is one row, and no other to agree with bit for bit. `backwards` takes the last panel
    first: if every other product does, weights too large for a cache still find a part of themselves there.
    """
    if single:
        if w.columns <= lanes():
            _one_vector_tile(x.data, Matrix(w.data, w.rows, lanes(), lanes()), start.data, out.data, floor)
        elif w.columns <= panel():
            _multiply_row(x.data, Panels(w.data, w.rows, padded(w.columns)), start.data, out.data, floor)
        else:
            _multiply_wide_row(x.data, w, start.data, out.data, floor, backwards)
    elif w.columns <= panel() and w.rows <= DEPTH_BLOCK:
        _multiply_block(x, Matrix(w.data, w.rows, padded(w.columns), 0), start, out, floor)
    else:
        _multiply_blocks(x, w, start, out, floor, backwards)


@inline
def _multiply_some_columns(w: Panels, transposed: bool, x: Matrix, start: Matrix, out: Matrix, floor: float) -> None:
    """For one panel of w, and a panel's width of samples."""
    pitch = padded(w.columns)
    multiply_panel(
        w.columns if transposed else w.rows, w.rows if transposed else w.columns, padded(out.columns),
        w.data, 1 if transposed else pitch, pitch if transposed else 1,
        x.data, x.stride,
        start.data, start.stride,
        out.data, out.stride, floor,
    )  # fmt: skip


@kernel
def _multiply_all_columns(w: Panels, transposed: bool, x: Matrix, start: Matrix, out: Matrix, floor: Real) -> None:
    for column in range(0, out.columns, panel()):
        width = smaller(out.columns - column, panel())
        for first in range(0, w.columns, panel()):
            # A panel of w makes some rows of the result, or else adds to them all from some rows of x.
            own = Panels(w.data + first * w.rows, w.rows, smaller(w.columns - first, panel()))
            made, used = (first, 0) if transposed else (0, first)
            so_far = out if used else start
            _multiply_some_columns(
                own,
                transposed,
                column_range(row_range(x, used, 0), column, width),
                column_range(row_range(so_far, made, 0), 0 if so_far.stride == SPREAD else column, width),
                column_range(row_range(out, made, 0), column, width),
                floor,
            )


@inline
def multiply_columns(w: Panels, transposed: bool, x: Matrix, start: Matrix, out: Matrix, floor: float) -> None:
    """out = start + w · x, or max(start + wᵀ · x, floor), where each sample is a column. `start` may be SPREAD."""
    if (w.columns <= panel()) & (out.columns <= panel()):
        _multiply_some_columns(w, transposed, x, start, out, floor)
    else:
        _multiply_all_columns(w, transposed, x, start, out, floor)


@primitive()
def outer_product(e: Emitter, left: Value, right: Value, out: Any) -> None:
    """out = left ⊗ right, for one panel."""
    for vectors in e.cases(out.columns // e.lanes, WIDTHS):
        row = _load_row(e, right, vectors)
        with e.loop(0, out.rows) as k:
            factor = e.vector(e.load_scalar(left + k))
            for v, vector in enumerate(row):
                e.store(out.data + k * (vectors * e.lanes) + v * e.lanes, factor * vector)


@primitive()
def _transpose_square(e: Emitter, source: Any, out: Value, out_stride: Value) -> None:
    rows = transposed_squares([e.load(source.data + row * source.stride) for row in range(e.lanes)])
    for row, vector in enumerate(rows):
        e.store(out + row * out_stride, e.where(e.first_lanes(source.rows), vector, 0))


@inline
def transpose_into(part: Matrix, first_row: int, first_column: int, out: Panels) -> None:
    """Write a part of a matrix into its transpose. It may read, and ignore, a few rows beyond the part."""
    for row in range(0, part.rows, lanes()):
        within = (first_row + row) & (panel() - 1)
        start = first_row + row - within
        width = smaller(padded(out.columns - start), panel())
        for column in range(0, part.columns, lanes()):
            corner = out.data + (start * out.rows + (first_column + column) * width + within)
            square = Matrix(part.data + (row * part.stride + column), part.rows - row, lanes(), part.stride)
            _transpose_square(square, corner, width)

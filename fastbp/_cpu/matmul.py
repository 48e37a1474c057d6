"""Matrix products. Each number is summed in an order that the shapes alone decide."""

from contextlib import nullcontext
from typing import Any

from fastbp._cpu.matrix import Matrix, Panels
from fastbp._native import target
from fastbp._native.compiler import Kernel, inline, kernel, primitive
from fastbp._native.emitter import INT, Emitter, Value, Variable
from fastbp._native.records import Reals
from fastbp._native.system import lanes, padded, panel, smaller

WIDTHS = range(1, len(target.SHAPE.tile_rows) + 1)  # of a tile, in vectors
SMALL_TILE = 4  # vectors
DEPTH_BLOCK = 512  # rows of a panel, and columns of the left operand, that stay in the level-2 cache together


def _load_row(e: Emitter, start: Value, vectors: int) -> list[Value]:
    return [e.load(start + vector * e.lanes) for vector in range(vectors)]


def _accumulate(e: Emitter, sums: list[Variable], number: Value, row: list[Value]) -> None:
    factor = e.vector(e.load_scalar(number))
    for total, vector in zip(sums, row, strict=True):
        total.value += factor * vector


@primitive()
def _tiles(e: Emitter, left: Any, step: Value, right: Any, start: Any, out: Any) -> None:
    """out = start + left · right for one panel, keeping a tile of `out` in registers at a time."""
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
                source, destination = start.data + top * start.stride, out.data + top * out.stride
                for sums in tile:
                    for v, before in enumerate(_load_row(e, source, vectors)):
                        e.store(destination + v * e.lanes, before + sums[v].value)
                    source, destination = source + start.stride, destination + out.stride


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
) -> None:
    """The one matrix kernel. Both of `left`'s strides are free, so it may be a transpose."""
    _tiles(
        Matrix(left, rows, depth, left_stride),
        left_step,
        Matrix(right, depth, width, right_stride),
        Matrix(start, rows, width, start_stride),
        Matrix(out, rows, width, out_stride),
    )


def _split_tile(
    e: Emitter, left: Value, step: Any, right: Any, rows: int, vectors: int, start: Value | None
) -> list[Value]:
    """A tile with too few sums to hide an addition's latency, so each is split several ways along the depth."""
    ways = 4 if rows * vectors <= 2 else 2
    tiles = [[[Variable(e.vector(0)) for _ in range(vectors)] for _ in range(rows)] for _ in range(ways)]
    if start is not None:
        tiles[0][0] = [Variable(value) for value in _load_row(e, start, vectors)]

    def add(way: int, k: Value, ahead: int) -> None:
        row = _load_row(e, right.data + k * right.stride + ahead * right.stride, vectors)
        for r, sums in enumerate(tiles[way]):
            _accumulate(e, sums, left + k * step + ahead * step + r, row)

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
def _row_tile(e: Emitter, x: Value, w: Any, start: Value, out: Value) -> None:
    for vectors in e.cases(w.columns // e.lanes, WIDTHS):
        for v, total in enumerate(_split_tile(e, x, 1, w._replace(stride=vectors * e.lanes), 1, vectors, start)):
            e.store(out + v * e.lanes, total)


@primitive()
def _small_tiles(e: Emitter, rows: Value, left: Value, step: Value, right: Any, start: Value, out: Value) -> None:
    for vectors in e.cases(right.columns // e.lanes, WIDTHS):
        for height in e.cases(rows, range(1, SMALL_TILE // vectors + 1)):
            for v, total in enumerate(_split_tile(e, left, step, right, height, vectors, None)):
                e.store(out + v * e.lanes, e.load(start + v * e.lanes) + total)


@kernel
def multiply_small(rows: int, left: Reals, step: int, right: Matrix, start: Reals, out: Reals) -> None:
    """out = start + leftᵀ · right, where `start` and `out` are at most SMALL_TILE adjacent vectors."""
    _small_tiles(rows, left, step, right, start, out)


# The kernels for single rows are small and not inlined: in a caller's loop, LLVM would prepare every case.
@kernel
def _multiply_row(x: Reals, w: Panels, start: Reals, out: Reals) -> None:
    _row_tile(x, Matrix(w.data, w.rows, w.columns, 0), start, out)


@inline
def multiply(x: Matrix, w: Panels, start: Matrix, out: Matrix, single: bool) -> None:
    """out = start + x · w. `single` says that there is one row and no other to agree with bit for bit."""
    if single:
        column = 0
        while w.columns - column > panel():
            whole = Panels(w.data + column * w.rows, w.rows, panel())
            _multiply_row(x.data, whole, start.data + column, out.data + column)
            column += panel()
        last = Panels(w.data + column * w.rows, w.rows, padded(w.columns - column))
        _multiply_row(x.data, last, start.data + column, out.data + column)
        return
    for k in range(0, w.rows, DEPTH_BLOCK):
        depth = smaller(w.rows - k, DEPTH_BLOCK)
        for column in range(0, w.columns, panel()):
            width = smaller(padded(w.columns - column), panel())
            weights = w.data + (column * w.rows + k * width)
            multiply_panel(
                out.rows, depth, width,
                x.data + k, x.stride, 1,
                weights, width,
                start.data + column, start.stride,
                out.data + column, out.stride,
            )  # fmt: skip
        start = out


def _sum_each(e: Emitter, vectors: list[Value]) -> Value:
    """One vector whose lane j is the sum of the lanes of vector j."""
    count = len(vectors)
    while len(vectors) > 1:
        even, odd = range(0, 2 * e.lanes, 2), range(1, 2 * e.lanes, 2)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    (total,), distance = vectors, 1
    while distance < e.lanes // count:  # each sum's parts are adjacent now, and nearby lanes are quick to swap
        total += total.shuffle([lane ^ distance for lane in range(e.lanes)])
        distance *= 2
    return total.shuffle([lane * distance % e.lanes for lane in range(e.lanes)])


def _dots(group: int) -> Any:
    """The primitive for up to `group` columns of x · wᵀ. `w.stride` is the width of w's panels."""

    def generate(e: Emitter, x: Any, w: Any, first: Value, start: Any, out: Any) -> None:
        depth, inside = e.padded(w.columns), e.first_lanes(w.rows - first)
        for is_one_panel in e.cases((depth <= w.stride).cast(INT), (1, 0)):
            with e.loop(0, x.rows) as row:
                sums = [Variable(e.vector(0)) for _ in range(group)]
                with nullcontext(0) if is_one_panel else e.loop(0, depth, w.stride) as column:
                    width = depth if is_one_panel else e.minimum(depth - column, w.stride)
                    with e.loop(0, width, e.lanes) as k:
                        vector = e.load(x.data + row * x.stride + column + k)
                        weights = w.data + (column * w.rows + first * width + k)
                        for total in sums:
                            total.value += vector * e.load(weights)
                            weights += width
                result = e.load(start.data + row * start.stride + first) + _sum_each(e, [s.value for s in sums])
                e.store(out.data + row * out.stride + first, e.where(inside, result, 0))

    return primitive()(generate)


def _dot_kernels(group: int) -> tuple[Any, Any]:
    dots = _dots(group)

    def dot_rows(x: Matrix, w: Matrix, first: int, start: Matrix, out: Matrix) -> None:
        dots(x, w, first, start, out)

    def dot_row(x: Reals, w: Panels, first: int, start: Reals, out: Reals) -> None:
        weights = Matrix(w.data, w.rows, w.columns, panel())
        dots(Matrix(x, 1, 0, 0), weights, first, Matrix(start, 1, 0, 0), Matrix(out, 1, 0, 0))

    return Kernel(dot_rows, f"_{group}"), Kernel(dot_row, f"_{group}")


_GROUPS = [_dot_kernels(1 << power) for power in range(5)]


def _by_group(single: bool) -> Any:
    @primitive()
    def call(e: Emitter, count: Value, *arguments: Any) -> None:
        """Call the kernel for the smallest group that holds `count` columns, or a whole vector of them."""
        powers, power = range(e.lanes.bit_length()), e.integer(0)
        for lower in powers[:-1]:
            power += count > 1 << lower
        for option in e.cases(power, powers):
            _GROUPS[option][single].call(e, *arguments)

    return call


_dot_rows, _dot_row = _by_group(False), _by_group(True)


@inline
def multiply_by_rows_of(x: Matrix, w: Matrix, start: Matrix, out: Matrix) -> None:
    """out = start + x · wᵀ, by dot products. It may read, and ignore, a few rows beyond w."""
    for first in range(0, w.rows, lanes()):
        _dot_rows(w.rows - first, x, w, first, start, out)


@inline
def multiply_transposed(x: Matrix, w: Panels, start: Matrix, out: Matrix, single: bool) -> None:
    if single:
        for first in range(0, w.rows, lanes()):
            _dot_row(w.rows - first, x.data, w, first, start.data, out.data)
    else:
        multiply_by_rows_of(x, Matrix(w.data, w.rows, w.columns, panel()), start, out)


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
    half = e.lanes // 2
    low = [lane + side for lane in range(half) for side in (0, e.lanes)]
    high = [lane + half for lane in low]
    rows = [e.load(source.data + row * source.stride) for row in range(e.lanes)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(picks, rows[i + half]) for i in range(half) for picks in (low, high)]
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

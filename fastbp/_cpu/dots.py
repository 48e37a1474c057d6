"""Products with a transposed matrix, by dot products. They may read, and ignore, a few rows beyond it."""

from contextlib import ExitStack, nullcontext
from typing import Any

from fastbp._cpu.matrix import Matrix, Panels, row_range
from fastbp._native import target
from fastbp._native.compiler import Kernel, inline, kernel, primitive
from fastbp._native.emitter import INT, SINGLE, Emitter, Value, Variable
from fastbp._native.records import Reals
from fastbp._native.system import lanes, smaller

TILE_COLUMNS = 4
TILE_ROWS = 4 if len(target.SHAPE.tile_rows) > 2 else 2  # for 32 registers, and for 16
IN_PANELS = 0  # as the stride of w, which is then laid out as `Panels`


def _sum_each(e: Emitter, vectors: list[Value]) -> Value:
    """One vector whose lane j is the sum of the lanes of vector j, counting round and round."""
    distance, every = 1, range(e.lanes)
    while len(vectors) > 1:  # nearby lanes first, as they are the quickest to swap
        if distance == 1 and e.real == SINGLE:  # the pairing that x86 has an instruction for
            low, apart = [lane - lane % 4 + lane % 4 // 2 + lane % 2 * e.lanes for lane in every], 2
        else:
            low, apart = [lane - distance + e.lanes if lane & distance else lane for lane in every], distance
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(low, b) + a.shuffle([lane + apart for lane in low], b) for a, b in pairs]
        distance *= 2
    (total,) = vectors
    distances = [1 << power for power in range(distance.bit_length() - 1, e.lanes.bit_length() - 1)]
    if distance == 1 and e.real == SINGLE:  # as above, so that a sum has the same bits in any group
        distances[:2] = 2, 1
    for distance in distances:
        total += total.shuffle([lane ^ distance for lane in every])
    return total


def _dot_tile(
    e: Emitter, rows: list[Value], w: Any, first: Value, group: int, is_one_panel: int, is_unpadded: bool = False
) -> list[list[Value]]:
    """For each of `rows`, its products with `group` rows of w, each still spread over the lanes of a vector."""
    depth, tile = e.padded(w.columns), [[Variable(e.vector(0)) for _ in range(group)] for _ in rows]
    most = e.where(w.stride == IN_PANELS, e.integer(e.panel), depth)
    with nullcontext(0) if is_one_panel else e.loop(0, depth, most) as column:
        width = depth if is_one_panel else e.minimum(depth - column, most)
        pitch = e.where(w.stride == IN_PANELS, width, w.stride)

        def add(k: Value, mask: Value | None = None) -> None:
            vectors = [e.load(row + column + k, mask) for row in rows]
            weights = w.data + (column * w.rows + first * pitch + k)
            for totals in zip(*tile, strict=True):
                other, weights = e.load(weights), weights + pitch
                for total, vector in zip(totals, vectors, strict=True):
                    total.value += vector * other

        whole = e.minimum(width, (w.columns & -e.lanes) - column) if is_unpadded else width
        with e.loop(0, whole, e.lanes, may_be_empty=is_unpadded) as k:
            add(k)
        if is_unpadded:
            with e.when(whole < width):
                add(whole, e.first_lanes(w.columns & e.lanes - 1))
    return [[total.value for total in sums] for sums in tile]


def _rows_kernel(group: int) -> Kernel[Any, None]:
    @primitive()
    def tiles(e: Emitter, x: Any, w: Any, begin: Value, end: Value, start: Any, out: Any) -> None:
        with e.loop(0, x.rows, TILE_ROWS) as row, e.loop(begin, end, group) as first:
            rows, corner = [x.data + (row + r) * x.stride for r in range(TILE_ROWS)], first & -e.lanes
            # A vector of `out` is made a group at a time, and only its first group begins from `start`.
            so_far = e.where(first == corner, start.data, out.data) + corner
            stride = e.where(first == corner, start.stride, out.stride)
            own = e.first_lanes(e.minimum(first + group, end) - corner) ^ e.first_lanes(first - corner)
            for r, sums in enumerate(_dot_tile(e, rows, w, first, group, False)):
                before = e.load(so_far + (row + r) * stride)
                e.store(out.data + (row + r) * out.stride + corner, e.where(own, before + _sum_each(e, sums), before))

    def dot_rows(x: Matrix, w: Matrix, begin: int, end: int, start: Matrix, out: Matrix) -> None:
        tiles(x, w, begin, end, start, out)

    return Kernel(dot_rows, f"_{group}")


def _row_kernel(group: int) -> Kernel[Any, None]:
    @primitive()
    def tile(e: Emitter, x: Value, w: Any, first: Value, start: Value, out: Value) -> None:
        for is_one_panel in e.cases(((w.columns <= e.panel) | (w.stride != IN_PANELS)).cast(INT), (1, 0)):
            (sums,), before = _dot_tile(e, [x], w, first, group, is_one_panel), e.load(start + first)
            e.store(out + first, e.where(e.first_lanes(w.rows - first), before + _sum_each(e, sums), before))

    def dot_row(x: Reals, w: Matrix, first: int, start: Reals, out: Reals) -> None:
        tile(x, w, first, start, out)

    return Kernel(dot_row, f"_{group}")


def _by_group(kernels: list[Kernel[Any, None]]) -> Any:
    @primitive()
    def call(e: Emitter, count: Value, *arguments: Any) -> None:
        """Call the kernel for the smallest group that holds `count` columns, or else for the largest."""
        *smaller_groups, largest = kernels[: e.lanes.bit_length()]
        with ExitStack() as otherwise:
            for power, own in enumerate(smaller_groups):
                fits, does_not = otherwise.enter_context(e.builder.if_else((count <= 1 << power).ir))
                with fits:
                    own.call(e, *arguments)
                otherwise.enter_context(does_not)
            largest.call(e, *arguments)

    return call


_dot_rows = _by_group([_rows_kernel(1 << power) for power in range(TILE_COLUMNS.bit_length())])
_dot_row = _by_group([_row_kernel(1 << power) for power in range(5)])


@kernel
def _dot_many(x: Reals, w: Matrix, start: Reals, out: Reals) -> None:
    for first in range(0, w.rows, lanes()):
        _dot_row(w.rows - first, x, w, first, start, out)


@inline
def _multiply_row(x: Reals, w: Matrix, start: Reals, out: Reals) -> None:
    if w.rows <= lanes():
        _dot_row(w.rows, x, w, 0, start, out)
    else:
        _dot_many(x, w, start, out)


@kernel
def _multiply_rows(x: Matrix, w: Matrix, start: Matrix, out: Matrix) -> None:
    tiled, whole = row_range(x, 0, x.rows & -TILE_ROWS), w.rows & -smaller(TILE_COLUMNS, lanes())
    if tiled.rows and whole:
        _dot_rows(whole, tiled, w, 0, whole, start, out)
    if tiled.rows and whole < w.rows:
        _dot_rows(w.rows - whole, tiled, w, whole, w.rows, start, out)
    for row in range(tiled.rows, x.rows):
        _multiply_row(x.data + row * x.stride, w, start.data + row * start.stride, out.data + row * out.stride)


@inline
def multiply_by_rows_of(x: Matrix, w: Matrix, start: Matrix, out: Matrix) -> None:
    """out = start + x · wᵀ."""
    if x.rows == 1:
        _multiply_row(x.data, w, start.data, out.data)
    else:
        _multiply_rows(x, w, start, out)


@inline
def multiply_transposed(x: Matrix, w: Panels, start: Matrix, out: Matrix, single: bool) -> None:
    if single:
        _multiply_row(x.data, Matrix(w.data, w.rows, w.columns, IN_PANELS), start.data, out.data)
    else:
        multiply_by_rows_of(x, Matrix(w.data, w.rows, w.columns, IN_PANELS), start, out)


@primitive()
def _add_to_columns(e: Emitter, x: Any, w: Any, out: Any) -> None:
    height = min(TILE_ROWS, e.lanes)
    with e.loop(0, w.rows, TILE_COLUMNS) as first:
        for group in e.cases(w.rows - first, range(1, TILE_COLUMNS + 1)):
            with e.loop(0, x.rows, height) as row:
                rows = [x.data + e.minimum(row + r, x.rows - 1) * x.stride for r in range(height)]
                by_unit = [*zip(*_dot_tile(e, rows, w, first, group, False, target.HAS_MASKS), strict=True)]
                unit = 0
                while unit < group:  # as many units at once as fill a vector, in powers of two
                    count = min(1 << (group - unit).bit_length() - 1, e.lanes // height)
                    sums = _sum_each(e, [vector for vectors in by_unit[unit : unit + count] for vector in vectors])
                    for index in range(count):
                        place = out.data + (first + unit + index) * out.stride + row
                        own = sums.shuffle(range(index * height, (index + 1) * height))
                        e.store(place, e.load(place, lanes=height) + own)
                    unit += count


@kernel
def add_transposed_product(x: Matrix, w: Panels, out: Matrix) -> None:
    """out += w · xᵀ: samples that are rows of x become columns of `out`. It reads no row beyond either.

    Where the processor has masks, x need not be padded.
    """
    _add_to_columns(x, Matrix(w.data, w.rows, w.columns, IN_PANELS), out)

"""Reading and writing the caller's rows as the columns of a matrix, so that a vector holds many samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from fastbp._costs import MOST_NARROW_ROWS
from fastbp._cpu.matrix import Matrix, transposed_squares
from fastbp._cpu.sources import ELEMENTS, Picks, Units, convert, physical, scaled, size_of_kind, typed
from fastbp._native import target
from fastbp._native.bridge import FLOAT32, FLOAT64, INT64
from fastbp._native.compiler import kernel, primitive
from fastbp._native.emitter import INT, Emitter, Value, Variable, joined, stack_slot

WIDEST_TILE = 4  # columns


class _Tile(NamedTuple):
    """A vector's length of samples, and a few adjacent numbers of each."""

    kind: int
    column: Value
    vectors: list[Value]  # where each column is in the matrix
    samples: Value  # that are left, from the tile's first on
    run: Value | None  # where all the numbers are, if nothing lies between the samples
    places: list[Value]  # or else where each sample's are; past the last sample, they are that one's


def _row_addresses(e: Emitter, picks: Any, count: Value, table: Value) -> None:
    with e.loop(0, count, e.lanes) as first:
        rows = Variable(e.minimum(e.lane_numbers(INT) + first, count - 1))
        with e.when(picks.indices.cast(INT) != 0):
            inside, last = e.first_lanes(count - first), e.load_scalar(picks.indices + (count - 1))
            rows.value = e.where(inside, e.load(picks.indices + first, inside), last)
        e.store(table + first, rows.value * picks.stride + picks.address)


def _choose_tile(e: Emitter, picks: Any, columns: Value, widths: list[int], has_masks: bool) -> Value:
    """Its width, negated if it is one run."""
    size = size_of_kind(e, picks.kind)
    are_adjacent, chosen = (picks.column_stride == size) & (picks.kind != INT64), e.integer(1)
    for width in widths[1:]:
        chosen = e.where(are_adjacent & (columns >= width), width, chosen)
    if not has_masks:
        return chosen
    is_run = are_adjacent & (columns <= WIDEST_TILE) & (picks.stride == columns * size)
    in_order = e.where(picks.stride == size, -1, e.where(is_run, -columns, chosen))
    return e.where(picks.indices.cast(INT) == 0, in_order, chosen)


def _tiles(e: Emitter, picks: Any, matrix: Any, kinds: tuple[int, ...], has_masks: bool) -> Iterator[_Tile]:
    """Emit the loops over tiles, once for each kind and shape, so that they have no branches."""
    widths = [width for width in (1, 2, WIDEST_TILE) if width <= e.lanes]
    shapes = [*range(-WIDEST_TILE * has_masks, 0), *widths]
    chosen = _choose_tile(e, picks, matrix.rows, widths, has_masks)
    addresses = stack_slot(e.builder, ir.ArrayType(INT, MOST_NARROW_ROWS)).cast(INT.as_pointer())
    with e.when(chosen > 0):
        _row_addresses(e, picks, matrix.columns, addresses)
    for kind in e.cases(picks.kind, kinds):
        for shape in e.cases(chosen, [shape for shape in shapes if kind != INT64 or abs(shape) == 1]):
            width = abs(shape)
            with e.loop(0, matrix.columns, e.lanes) as first, e.loop(0, matrix.rows, width) as start:
                column = e.minimum(start, matrix.rows - width)  # the last tile may overlap the one before
                shift, rows = column * picks.column_stride, range(e.lanes if shape > 0 else 0)
                yield _Tile(
                    kind,
                    column,
                    [matrix.data + (column + index) * matrix.stride + first for index in range(width)],
                    matrix.columns - first,
                    typed(picks.address + first * picks.stride + shift, kind) if shape < 0 else None,
                    [typed(e.load_scalar(addresses + first + row) + shift, kind) for row in rows],
                )


def _parts_of_run(e: Emitter, run: Value, tile: _Tile) -> list[tuple[Value, Value]]:
    """Each vector's place and mask."""
    width = len(tile.vectors)
    return [(run + start, e.first_lanes(tile.samples * width - start)) for start in range(0, width * e.lanes, e.lanes)]


@primitive()
def _read(e: Emitter, picks: Any, units: Any, out: Any) -> None:
    for tile in _tiles(e, picks, out, tuple(ELEMENTS), has_masks=True):
        width = len(tile.vectors)
        if tile.run is None:
            parts = [e.load(place, lanes=width) for place in tile.places]
            columns = transposed_squares([joined(parts[row::width]) for row in range(width)])
        else:
            numbers = joined([e.load(*part) for part in _parts_of_run(e, tile.run, tile)])
            columns = [numbers.shuffle(range(index, width * e.lanes, width)) for index in range(width)]
        for index, (place, values) in enumerate(zip(tile.vectors, columns, strict=True)):
            values = convert(e, values, e.real, units, tile.column + index, scaled, e.load_scalar)
            e.store(place, e.where(e.first_lanes(tile.samples), values, 0))


@primitive()
def _write(e: Emitter, matrix: Any, units: Any, picks: Any) -> None:
    for tile in _tiles(e, picks, matrix, (FLOAT32, FLOAT64), target.HAS_MASKS):
        width = len(tile.vectors)
        columns = [
            convert(e, e.load(place), ELEMENTS[tile.kind], units, tile.column + index, physical, e.load_scalar)
            for index, place in enumerate(tile.vectors)
        ]
        if tile.run is None:
            rows = transposed_squares(columns)
            for lane in reversed(range(e.lanes)):  # so that the last sample's own numbers are the last written there
                corner = lane - lane % width
                e.store(tile.places[lane], rows[lane % width].shuffle(range(corner, corner + width)))
        else:
            numbers, order = joined(columns), [at % width * e.lanes + at // width for at in range(width * e.lanes)]
            for index, (place, mask) in enumerate(_parts_of_run(e, tile.run, tile)):
                e.store(place, numbers.shuffle(order[index * e.lanes :][: e.lanes]), mask)


@kernel
def read_columns(picks: Picks, units: Units, out: Matrix) -> None:
    """`sources.read`, transposed, for up to MOST_NARROW_ROWS samples."""
    _read(picks, units, out)


@kernel
def write_columns(matrix: Matrix, units: Units, picks: Picks) -> None:
    _write(matrix, units, picks)

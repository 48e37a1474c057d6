"""Reading and writing the caller's rows as the columns of a matrix, so that a vector holds many samples."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from fastbp._costs import MOST_NARROW_ROWS
from fastbp._cpu.matrix import Matrix, transposed_squares
from fastbp._cpu.sources import ELEMENTS, Picks, Units, convert, physical, scaled, typed
from fastbp._native import target
from fastbp._native.bridge import FLOAT32, FLOAT64, INT64
from fastbp._native.compiler import kernel, primitive
from fastbp._native.emitter import INT, Emitter, Value, Variable, stack_slot

DOWN_A_COLUMN = 0  # in place of a group: the samples' numbers are adjacent already


class _Tile(NamedTuple):
    """A vector's length of samples, and `group` adjacent numbers of each."""

    kind: int
    group: int
    column: Value
    places: list[Value]  # of each sample's numbers; past the last sample, they are that one's
    vectors: list[Value]  # where each column is in the matrix
    inside: Value


def _row_addresses(e: Emitter, picks: Any, count: Value) -> Value:
    table = stack_slot(e.builder, ir.ArrayType(INT, MOST_NARROW_ROWS)).cast(INT.as_pointer())
    with e.loop(0, count, e.lanes) as first:
        rows = Variable(e.minimum(e.lane_numbers(INT) + first, count - 1))
        with e.when(picks.indices.cast(INT) != 0):
            inside = e.first_lanes(count - first)
            rows.value = e.where(
                inside, e.load(picks.indices + first, inside), e.load_scalar(picks.indices + (count - 1))
            )
        e.store(table + first, rows.value * picks.stride + picks.address)
    return table


def _tiles(e: Emitter, picks: Any, matrix: Any, kinds: tuple[int, ...], has_masks: bool) -> Iterator[_Tile]:
    """Emit the loops over tiles, once for each kind and group, so that they have no branches."""
    size, groups = e.where(picks.kind == FLOAT32, e.integer(4), 8), [group for group in (1, 2, 4) if group <= e.lanes]
    chosen = Variable(e.integer(1))
    for group in groups[1:]:
        fits = (picks.column_stride == size) & (matrix.rows >= group) & (picks.kind != INT64)
        chosen.value = e.where(fits, group, chosen.value)
    if has_masks:
        chosen.value = e.where((picks.stride == size) & (picks.indices.cast(INT) == 0), DOWN_A_COLUMN, chosen.value)
    addresses = _row_addresses(e, picks, matrix.columns)
    for kind in e.cases(picks.kind, kinds):
        for group in e.cases(chosen.value, [DOWN_A_COLUMN] * has_masks + (groups[:1] if kind == INT64 else groups)):
            width = max(group, 1)
            with e.loop(0, matrix.columns, e.lanes) as first, e.loop(0, matrix.rows, width) as start:
                column = e.minimum(start, matrix.rows - width)  # the last group may overlap the one before
                rows = [e.load_scalar(addresses + first + lane) for lane in range(e.lanes if group else 1)]
                places = [typed(row + column * picks.column_stride, kind) for row in rows]
                vectors = [matrix.data + (column + index) * matrix.stride + first for index in range(width)]
                yield _Tile(kind, group, column, places, vectors, e.first_lanes(matrix.columns - first))


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.type.count), high) for low, high in pairs]
    return parts[0]


@primitive()
def _read(e: Emitter, picks: Any, units: Any, out: Any) -> None:
    for tile in _tiles(e, picks, out, tuple(ELEMENTS), has_masks=True):
        if group := tile.group:
            parts = [e.load(place, lanes=group) for place in tile.places]
            columns = transposed_squares([_joined(parts[row::group]) for row in range(group)])
        else:
            columns = [e.load(tile.places[0], tile.inside)]
        for index, (place, values) in enumerate(zip(tile.vectors, columns, strict=True)):
            values = convert(e, values, e.real, units, tile.column + index, scaled, e.load_scalar)
            e.store(place, e.where(tile.inside, values, 0))


@primitive()
def _write(e: Emitter, matrix: Any, units: Any, picks: Any) -> None:
    for tile in _tiles(e, picks, matrix, (FLOAT32, FLOAT64), target.HAS_MASKS):
        element, group = ELEMENTS[tile.kind], tile.group
        columns = [
            convert(e, e.load(place), element, units, tile.column + index, physical, e.load_scalar)
            for index, place in enumerate(tile.vectors)
        ]
        if not group:
            e.store(tile.places[0], columns[0], tile.inside)
            continue
        rows = transposed_squares(columns)
        for lane in reversed(range(e.lanes)):  # so that the last sample's own numbers are the last written there
            corner = lane - lane % group
            e.store(tile.places[lane], rows[lane % group].shuffle(range(corner, corner + group)))


@kernel
def read_columns(picks: Picks, units: Units, out: Matrix) -> None:
    """`sources.read`, transposed, for up to MOST_NARROW_ROWS samples."""
    _read(picks, units, out)


@kernel
def write_columns(matrix: Matrix, units: Units, picks: Picks) -> None:
    _write(matrix, units, picks)

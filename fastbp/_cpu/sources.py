"""Reading and writing the caller's arrays where they lie, whatever their dtype and strides."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from fastbp._cpu.matrix import Matrix
from fastbp._native import target
from fastbp._native.bridge import FLOAT32, FLOAT64, INT64
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import DOUBLE, INT, SINGLE, Emitter, Value, Variable
from fastbp._native.records import Doubles, Ints, Record
from fastbp._native.system import as_doubles, as_ints, itemsize, prefetch
from fastbp._tables import Rescaling

CACHE_LINE, READ_AHEAD = 64, 4096  # bytes
ROWS_AHEAD, LONG_ROW = 8, 512  # `read` asks so far ahead for picked rows, which is enough if they have so many bytes
CACHED_NUMBERS = 100_000  # fewer stay in the level-2 cache
ELEMENTS = {FLOAT32: SINGLE, FLOAT64: DOUBLE, INT64: INT}


class Source(Record):
    """An array seen as sequences of steps of columns. Dense data is one sequence. Strides are in bytes."""

    kind: int  # 0 if there is no array
    address: int
    starts: Ints  # each sequence's address, if they lie apart
    sequence_stride: int
    step_stride: int
    column_stride: int


class Picks(NamedTuple):
    """Some rows of a source: row i is at `address + stride × (indices[i] if indices else i)`."""

    kind: int
    address: int
    stride: int
    indices: Ints
    column_stride: int


class Units(NamedTuple):
    """Reading computes (value - offset) × factor, and writing value × factor + offset. Null is neither."""

    offset: Doubles
    factor: Doubles


class Survey(NamedTuple):
    lowest: float  # of the numbers that are not NaN, and 0
    highest: float
    nans: int


@inline
def locate(source: Source, sequence: int, step: int) -> int:
    start = source.starts[sequence] if source.starts else source.address + sequence * source.sequence_stride
    return start + step * source.step_stride


@inline
def steps_from(source: Source, sequence: int, step: int) -> Picks:
    return Picks(source.kind, locate(source, sequence, step), source.step_stride, as_ints(0), source.column_stride)


@inline
def row_size(source: Source, columns: int) -> int:
    """In bytes, as far as its numbers are adjacent."""
    size = number_size(source.kind)
    return size * columns if source.column_stride == size else size


@inline
def picked(picks: Picks, row: int) -> int:
    return picks.address + picks.stride * (picks.indices[row] if picks.indices else row)


@inline
def own_kind() -> int:
    return FLOAT32 if itemsize() == 4 else FLOAT64


@inline
def same_units() -> Units:
    return Units(as_doubles(0), as_doubles(0))


@inline
def to_scaled(rescaling: Rescaling) -> Units:
    return Units(rescaling.offset, rescaling.reciprocal if rescaling.active else as_doubles(0))


@inline
def to_physical(rescaling: Rescaling) -> Units:
    return Units(rescaling.offset, rescaling.scale if rescaling.active else as_doubles(0))


def scaled(value: Value, offset: Value, factor: Value) -> Value:
    return (value - offset) * factor


def physical(value: Value, offset: Value, factor: Value) -> Value:
    return value * factor + offset


def typed(address: Value, kind: int) -> Value:
    return address.cast(ELEMENTS[kind].as_pointer())


def _read_number(e: Emitter, kind: Value, address: Value) -> Value:
    number = Variable(address.wrap(DOUBLE(0)))
    for option in e.cases(kind, ELEMENTS):
        number.value = e.load_scalar(typed(address, option))
    return number.value


def _write_number(e: Emitter, kind: Value, address: Value, number: Value) -> None:
    for option in e.cases(kind, (FLOAT32, FLOAT64)):
        e.store(typed(address, option), number)


read_number, write_number = primitive(float)(_read_number), primitive()(_write_number)


def _row_address(e: Emitter, picks: Any, row: Value) -> Value:
    index = Variable(row)
    with e.when(picks.indices.cast(INT) != 0):
        index.value = e.load_scalar(picks.indices + row)
    return picks.address + picks.stride * index.value


def size_of_kind(e: Emitter, kind: Value) -> Value:
    return e.where(kind == FLOAT32, e.integer(4), 8)


number_size = primitive(int)(size_of_kind)


def _dense_kind(e: Emitter, picks: Any, columns: Value) -> Value:
    """The source's kind if its rows can be moved as vectors, and otherwise 0."""
    return e.where((picks.column_stride == size_of_kind(e, picks.kind)) | (columns == 1), picks.kind, 0)


def convert(e: Emitter, value: Value, element: ir.Type, units: Any, column: Value, formula: Any, load: Any) -> Value:
    """A number or vector in another type and other units, which `load` fetches. The arithmetic is in float64."""
    result = Variable(value.cast(element))
    with e.when(units.factor.cast(INT) != 0):
        result.value = formula(value.cast(DOUBLE), load(units.offset + column), load(units.factor + column))
    return result.value


def _lanes_for_tail(e: Emitter, count: Value) -> Iterator[int]:
    """A switch between a vector and half of one, which as float64 is still a single register."""
    if e.real == SINGLE:
        yield from e.cases(e.where(count * 2 <= e.lanes, e.integer(e.lanes // 2), e.lanes), (e.lanes // 2, e.lanes))
    else:
        yield e.lanes


def _visit(
    e: Emitter,
    picks: Any,
    rows: Value,
    columns: Value,
    units: Any,
    take: Callable[[Value, Value, Value], None],
) -> None:
    """Emit `take(row, column, vector)` for every vector of the picked rows, scaled and zero-padded."""

    def own(value: Value, column: Value, load: Any = e.load) -> Value:
        return convert(e, value, e.real, units, column, scaled, load)

    whole = columns & -e.lanes
    tail = e.first_lanes(columns - whole)
    for kind in e.cases(_dense_kind(e, picks, columns), (FLOAT32, FLOAT64, 0)):
        with e.loop(0, rows) as row:
            address = _row_address(e, picks, row)
            if kind:
                start = typed(address, kind)
                with e.when(whole > 0):
                    ahead = Variable(address + READ_AHEAD)
                    with e.when(picks.indices.cast(INT) != 0):
                        ahead.value = _row_address(e, picks, e.minimum(row + ROWS_AHEAD, rows - 1))
                    with e.loop(0, whole, e.lanes) as column:
                        for line in range(0, e.lanes * (4 if kind == FLOAT32 else 8), CACHE_LINE):
                            e.prefetch((typed(ahead.value, kind) + column).cast(INT) + line)
                        take(row, column, own(e.load(start + column), column))
                with e.when(whole < columns):
                    for count in _lanes_for_tail(e, columns - whole):
                        values = e.load(start + whole, tail.shuffle(range(count)), count)
                        values = own(values, whole, partial(e.load, lanes=count))
                        take(row, whole, values.shuffle([min(lane, count) for lane in range(e.lanes)], values.like(0)))
                continue
            with e.loop(0, columns, e.lanes) as column:
                vector = Variable(e.vector(0))
                with e.loop(0, e.minimum(columns - column, e.lanes)) as lane:
                    number = _read_number(e, picks.kind, address + (column + lane) * picks.column_stride)
                    number = e.vector(own(number, column + lane, e.load_scalar))
                    vector.value = e.where(e.first_lanes(lane), vector.value, number)
                take(row, column, e.where(e.first_lanes(columns - column), vector.value, 0))


@primitive()
def read(e: Emitter, picks: Any, units: Any, out: Any) -> None:
    def take(row: Value, column: Value, vector: Value) -> None:
        e.store(out.data + row * out.stride + column, vector)

    _visit(e, picks, out.rows, out.columns, units, take)


@primitive(Survey)
def survey(e: Emitter, picks: Any, units: Any, rows: Value, columns: Value) -> list[Value]:
    """The range of the numbers that `read` would give."""
    lowest, highest, nans = Variable(e.vector(0)), Variable(e.vector(0)), Variable(e.integer(0))

    def take(row: Value, column: Value, vector: Value) -> None:
        lowest.value, highest.value = e.minimum(lowest.value, vector), e.maximum(highest.value, vector)
        nans.value += e.count(vector != vector)

    _visit(e, picks, rows, columns, units, take)
    extremes = (e.reduce(lowest.value, e.minimum), e.reduce(highest.value, e.maximum))
    return [*(extreme.cast(DOUBLE) for extreme in extremes), nans.value]


@primitive()
def write(e: Emitter, matrix: Any, units: Any, picks: Any) -> None:
    def theirs(value: Value, column: Value, kind: int, load: Any = e.load) -> Value:
        return convert(e, value, ELEMENTS[kind], units, column, physical, load)

    whole = matrix.columns & -e.lanes
    # Without AVX-512, masked stores are slower than single numbers.
    for kind in e.cases(_dense_kind(e, picks, matrix.columns), (FLOAT32, FLOAT64, 0)):
        with e.loop(0, matrix.rows) as row:
            address, values = _row_address(e, picks, row), matrix.data + row * matrix.stride
            if kind:
                start = typed(address, kind)
                with e.loop(0, whole, e.lanes, may_be_empty=True) as column:
                    e.store(start + column, theirs(e.load(values + column), column, kind))
                if target.HAS_MASKS:
                    tail = e.first_lanes(matrix.columns - whole)
                    with e.when(whole < matrix.columns):
                        for count in _lanes_for_tail(e, matrix.columns - whole):
                            load = partial(e.load, lanes=count)
                            numbers = theirs(load(values + whole), whole, kind, load)
                            e.store(start + whole, numbers, tail.shuffle(range(count)))
                    continue
            with e.loop(whole if kind else 0, matrix.columns, may_be_empty=True) as column:
                number = theirs(e.load_scalar(values + column), column, kind or FLOAT64, e.load_scalar)
                _write_number(e, e.integer(kind or picks.kind), address + column * picks.column_stride, number)


@kernel
def read_rows(picks: Picks, units: Units, out: Matrix) -> None:
    read(picks, units, out)


@kernel
def write_rows(matrix: Matrix, units: Units, picks: Picks) -> None:
    write(matrix, units, picks)


@kernel
def prefetch_rows(picks: Picks, rows: int, size: int) -> None:
    """Ask for the first `size` bytes of each row."""
    for row in range(rows):
        start = picked(picks, row)
        for line in range(start & -CACHE_LINE, start + size, CACHE_LINE):
            prefetch(line)

"""Activations and their slopes over whole matrices."""

from collections.abc import Sequence
from typing import Any

from fastbp._cpu.matrix import Matrix, map_vectors
from fastbp._cpu.vector_math import VectorMath
from fastbp._formulas.activations import ELEMENTWISE, IDENTITY, SIN, SOFTMAX
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value, Variable, joined, stack_slot
from fastbp._native.records import Reals
from fastbp._tables import NO_FLOOR, Stage

ACTIVATIONS = list(ELEMENTWISE.values())
ROWS_AT_ONCE = 4


def _one_row(matrix: Any, row: Value) -> Any:
    return matrix._replace(data=matrix.data + row * matrix.stride, rows=1)


def _softmax(e: Emitter, gain: Value, sums: Any, outputs: Any) -> None:
    """Also leaves the log-probabilities in `sums`, from which the cross-entropy cannot overflow.

    Each stage runs over a vector's length of rows, whose chains of latency then overlap and share one logarithm.
    """
    xp, vector = VectorMath(e), e.vector(0).type
    tops, shares, logarithms = (stack_slot(e.builder, vector).cast(e.real.as_pointer()) for _ in range(3))
    with e.loop(0, sums.rows, e.lanes) as first:
        count = e.minimum(sums.rows - first, e.lanes)
        with e.loop(0, count) as row:
            s, highest = _one_row(sums, first + row), Variable(e.vector(float("-inf")))
            with e.loop(0, s.columns, e.lanes) as column:
                inside = e.first_lanes(s.columns - column)
                highest.value = e.maximum(highest.value, e.where(inside, e.load(s.data + column), highest.value))
            e.store(tops + row, e.reduce(highest.value, e.maximum, s.columns))

        gathered = Variable(e.vector(1))
        with e.loop(0, count) as row:
            s, y, top = _one_row(sums, first + row), _one_row(outputs, first + row), e.load_scalar(tops + row)

            def exponentiate(value: Value) -> list[Value]:
                shifted = gain * (value - top)
                return [shifted, *[xp.exp(shifted)] * 2]

            (total,) = map_vectors(e, exponentiate, [s], [s, y], sums=1)
            gathered.value = e.where(e.first_lanes(row), gathered.value, total.cast(e.real))
        e.store(shares, 1 / gathered.value)
        e.store(logarithms, xp.log(gathered.value))

        with e.loop(0, count) as row:
            s, y = _one_row(sums, first + row), _one_row(outputs, first + row)
            share, logarithm = e.load_scalar(shares + row), e.load_scalar(logarithms + row)
            map_vectors(e, lambda s, y: [s - logarithm, y * share], [s, y], [s, y])


@primitive()
def _softmax_columns(e: Emitter, gain: Value, sums: Any, outputs: Any) -> None:
    """The same where each sample is a column, so that nothing is summed across a vector."""
    xp = VectorMath(e)
    with e.loop(0, sums.columns, e.lanes) as column:
        s, y = sums.data + column, outputs.data + column
        top, total = Variable(e.load(s)), Variable(e.vector(0))
        with e.loop(0, sums.rows) as row:
            top.value = e.maximum(top.value, e.load(s + row * sums.stride))
        with e.loop(0, sums.rows) as row:
            shifted = (e.load(s + row * sums.stride) - top.value) * gain
            e.store(s + row * sums.stride, shifted)
            e.store(y + row * sums.stride, power := xp.exp(shifted))
            total.value += power
        share, logarithm = 1 / total.value, xp.log(total.value)
        with e.loop(0, sums.rows) as row:
            e.store(s + row * sums.stride, e.load(s + row * sums.stride) - logarithm)
            e.store(y + row * sums.stride, e.load(y + row * sums.stride) * share)


def _softmax_backward(e: Emitter, gain: Value, outputs: Any, deltas: Any) -> None:
    with e.loop(0, deltas.rows) as row:
        y, delta = _one_row(outputs, row), _one_row(deltas, row)
        (mean,) = map_vectors(e, lambda y, delta: [y * delta], [y, delta], [], sums=1)
        map_vectors(e, lambda y, delta: [gain * y * (delta - mean)], [y, delta], [delta])


def _map_rows(e: Emitter, formula: Any, heights: Sequence[int], sums: Any, outputs: Any) -> None:
    """Several rows at once, while they last. The processor cannot look far enough ahead to overlap long formulas."""
    with e.loop(0, sums.columns, e.lanes) as column:
        inside, done = e.first_lanes(sums.columns - column), e.integer(0)
        for height in heights:
            with e.loop(done, done := sums.rows & -height, height, may_be_empty=True) as row:
                places = [(row + r) * sums.stride + column for r in range(height)]
                results = e.split(formula(joined([e.load(sums.data + place) for place in places])))
                for place, result in zip(places, results, strict=True):
                    e.store(outputs.data + place, e.where(inside, result, 0))


def _activation(codes: range, heights: Sequence[int]) -> Any:
    @primitive()
    def apply(e: Emitter, code: Value, gain: Value, sums: Any, outputs: Any) -> None:
        for option in e.cases(code, codes):
            if option == SOFTMAX:
                _softmax(e, e.vector(gain), sums, outputs)
            else:
                _map_rows(e, lambda s, f=ACTIVATIONS[option]: f.value(VectorMath(e), s * gain), heights, sums, outputs)

    return apply


_activate, _activate_simply = _activation(range(SOFTMAX + 1), (ROWS_AT_ONCE, 1)), _activation(range(SIN), (1,))


@primitive()
def _apply_slope(e: Emitter, code: Value, gain: Value, sums: Any, outputs: Any, deltas: Any) -> None:
    xp, gain = VectorMath(e), e.vector(gain)
    for option in e.cases(code, range(SOFTMAX + 1)):
        if option == SOFTMAX:
            _softmax_backward(e, gain, outputs, deltas)
        else:
            map_vectors(
                e,
                lambda s, y, delta, f=ACTIVATIONS[option]: [delta * (gain * f.slope(xp, gain * s, y))],
                [sums, outputs, deltas],
                [deltas],
            )


@kernel
def _activate_rows(stage: Stage, sums: Matrix, outputs: Reals) -> None:
    _activate(stage.activation, stage.gain, sums, Matrix(outputs, sums.rows, sums.columns, sums.stride))


@kernel
def _activate_row(stage: Stage, sums: Reals, outputs: Reals) -> None:
    """Without sin and softmax, it needs no stack frame."""
    units = stage.outputs.columns
    _activate_simply(stage.activation, stage.gain, Matrix(sums, 1, units, 0), Matrix(outputs, 1, units, 0))


@kernel
def softmax_columns(stage: Stage, sums: Matrix, outputs: Reals) -> None:
    _softmax_columns(stage.gain, sums, Matrix(outputs, sums.rows, sums.columns, sums.stride))


@kernel
def _slope_rows(stage: Stage, sums: Reals, outputs: Reals, deltas: Matrix) -> None:
    _, rows, columns, stride = deltas
    s, y = Matrix(sums, rows, columns, stride), Matrix(outputs, rows, columns, stride)
    _apply_slope(stage.activation, stage.gain, s, y, deltas)


@kernel
def _slope_row(stage: Stage, sums: Reals, outputs: Reals, deltas: Reals) -> None:
    units = stage.outputs.columns
    s, y = Matrix(sums, 1, units, 0), Matrix(outputs, 1, units, 0)
    _apply_slope(stage.activation, stage.gain, s, y, Matrix(deltas, 1, units, 0))


@inline
def _changes_sums(stage: Stage) -> bool:
    return stage.activation != IDENTITY or stage.gain != 1.0


@inline
def activate(stage: Stage, sums: Matrix, outputs: Matrix, single: bool) -> None:
    """A dense stage's matrices all have one shape and one stride."""
    if _changes_sums(stage) and stage.floor == NO_FLOOR:
        if single and stage.activation < SIN:
            _activate_row(stage, sums.data, outputs.data)
        else:
            _activate_rows(stage, sums, outputs.data)


@inline
def apply_slope(stage: Stage, sums: Matrix, outputs: Matrix, deltas: Matrix, single: bool) -> None:
    """Turn the outputs' deltas into the sums', in place."""
    if _changes_sums(stage):
        if single:
            _slope_row(stage, sums.data, outputs.data, deltas.data)
        else:
            _slope_rows(stage, sums.data, outputs.data, deltas)

"""Moving inputs, targets and states between the caller's arrays and a workspace."""

import math
from typing import Any

from fastbp._costs import MOST_NARROW_ROWS
from fastbp._cpu.binding import Data
from fastbp._cpu.columns import read_columns, write_columns
from fastbp._cpu.matrix import Matrix, fill, row_range
from fastbp._cpu.sources import (
    Picks,
    Units,
    picked,
    read,
    read_number,
    read_rows,
    same_units,
    to_physical,
    to_scaled,
    write,
    write_rows,
)
from fastbp._cpu.workspace import Rows, input_rows, unit_range, view
from fastbp._formulas.losses import CROSS_ENTROPY, GIVEN
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value, Variable
from fastbp._native.records import offset_of
from fastbp._native.system import address, as_doubles, padded, smaller
from fastbp._tables import Model, Rescaling

FEWEST_VECTOR_WEIGHTS = 12
_FACTOR_AT = offset_of(Data, "weight_factor")


@inline
def _read(picks: Picks, units: Units, out: Matrix, rows: Rows) -> None:
    if rows.single:
        read(picks, units, out)
    elif rows.narrow:
        read_columns(picks, units, out)
    else:
        read_rows(picks, units, out)


@inline
def _write(matrix: Matrix, units: Units, picks: Picks, rows: Rows) -> None:
    if rows.single:
        write(matrix, units, picks)
    elif rows.narrow:
        write_columns(matrix, units, picks)
    else:
        write_rows(matrix, units, picks)


@inline
def read_inputs(model: Model, picks: Picks, is_scaled: int, rows: Rows) -> Matrix:
    rows = input_rows(model, rows)
    _read(picks, same_units() if is_scaled else to_scaled(model.input_units), view(rows, model.x), rows)
    return view(rows, model.x)


@inline
def write_outputs(model: Model, rows: Rows, picks: Picks) -> None:
    _write(view(rows, model.y), to_physical(model.output_units), picks, rows)


@inline
def _delta_units(model: Model, rescaling: Rescaling, reciprocal: bool) -> Units:
    if not rescaling.active:
        return same_units()
    return Units(as_doubles(model.zeros), rescaling.reciprocal if reciprocal else rescaling.scale)


@inline
def write_input_deltas(model: Model, rows: Rows, picks: Picks) -> None:
    _write(view(rows, model.dx), _delta_units(model, model.input_units, True), picks, rows)


@kernel
def _read_classes(picks: Picks, labels: int, targets: Matrix) -> None:
    """One distribution for each row, all NaN if any of it is missing."""
    if labels:
        fill(targets, 0.0)
    else:
        read_rows(picks, same_units(), targets)
    for index in range(targets.rows):
        row = row_range(targets, index, 1)
        if labels:
            label = read_number(picks.kind, picked(picks, index))
            is_present = 0.0 <= label < row.columns  # the caller can change y after it was scanned
            if is_present:
                row.data[int(label)] = 1.0
        else:
            is_present = True
            for column in range(row.columns):
                is_present &= row.data[column] == row.data[column]
        if not is_present:
            fill(row, math.nan)


@primitive()
def _to_distributions(e: Emitter, labels: Value, targets: Any) -> None:
    """Spread class numbers in the first row over all rows, or a NaN anywhere in a column over all of it."""
    with e.loop(0, targets.columns, e.lanes) as column:
        label, missing = e.load(targets.data + column), Variable(e.vector(0))
        with e.loop(0, e.where(labels != 0, 1, targets.rows)) as row:
            missing.value += e.load(targets.data + row * targets.stride + column) * 0
        with e.loop(0, targets.rows) as row:
            place = targets.data + row * targets.stride + column
            e.store(place, e.where(labels != 0, e.where(label == row, 1, 0), e.load(place)) + missing.value)


@kernel
def _read_class_columns(picks: Picks, labels: int, targets: Matrix) -> None:
    read_columns(picks, same_units(), row_range(targets, 0, 1) if labels else targets)
    _to_distributions(labels, targets)


@inline
def read_targets(model: Model, picks: Picks, loss: int, labels: int, is_scaled: int, rows: Rows) -> None:
    targets = view(rows, model.targets)
    if loss != CROSS_ENTROPY:
        units = same_units() if is_scaled else to_scaled(model.output_units)
        _read(picks, _delta_units(model, model.output_units, False) if loss == GIVEN else units, targets, rows)
    elif rows.narrow:
        _read_class_columns(picks, labels, targets)
    else:
        _read_classes(picks, labels, targets)


@inline
def read_weights(model: Model, data: Data, picks: Picks, rows: Rows) -> None:
    weights = view(rows, model.row_weights).data
    if rows.total < FEWEST_VECTOR_WEIGHTS or rows.total > MOST_NARROW_ROWS:
        for row in range(rows.total):
            weights[row] = read_number(picks.kind, picked(picks, row)) * data.weight_factor
    else:
        units = Units(as_doubles(model.zeros), as_doubles(address(data) + _FACTOR_AT))
        read_columns(picks, units, Matrix(weights, 1, rows.total, 0))


@inline
def move_states(model: Model, picks: Picks, rows: Rows, outward: bool) -> None:
    """Copy the picked states into the layers' carries, or back out. A single step needs no carry."""
    for index in range(model.body.stop_stage):
        stage = model.stages[index]
        carry, units = view(rows, stage.state if rows.single else stage.carry), stage.carry.columns
        is_whole = units == padded(units)  # then no padding parts the sections
        columns = stage.sections * units if is_whole else units
        for section in range(smaller(stage.sections, 1) if is_whole else stage.sections):
            start = picks.address + (stage.state_at + section * columns) * picks.column_stride
            outside = Picks(picks.kind, start, picks.stride, picks.indices, picks.column_stride)
            inside = unit_range(rows, carry, section * padded(columns), columns)
            if outward:
                _write(inside, same_units(), outside, rows)
            else:
                _read(outside, same_units(), inside, rows)

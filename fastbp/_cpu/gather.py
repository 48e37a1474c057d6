"""Moving inputs, targets and states between the caller's arrays and a workspace."""

import math

from fastbp._cpu.binding import Data
from fastbp._cpu.layers import Rows, view
from fastbp._cpu.matrix import Matrix, column_range, fill, row_range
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
from fastbp._formulas.losses import CROSS_ENTROPY, GIVEN
from fastbp._native.compiler import inline, kernel
from fastbp._native.system import as_doubles, padded, smaller
from fastbp._tables import Model, Rescaling


@inline
def _read(picks: Picks, units: Units, out: Matrix, single: bool) -> None:
    if single:
        read(picks, units, out)
    else:
        read_rows(picks, units, out)


@inline
def _write(matrix: Matrix, units: Units, picks: Picks, single: bool) -> None:
    if single:
        write(matrix, units, picks)
    else:
        write_rows(matrix, units, picks)


@inline
def read_inputs(model: Model, picks: Picks, is_scaled: int, rows: Rows) -> None:
    _read(picks, same_units() if is_scaled else to_scaled(model.input_units), view(rows, model.x), rows.single)


@inline
def write_outputs(model: Model, rows: Rows, picks: Picks) -> None:
    _write(view(rows, model.y), to_physical(model.output_units), picks, rows.single)


@inline
def _delta_units(model: Model, rescaling: Rescaling, reciprocal: bool) -> Units:
    if not rescaling.active:
        return same_units()
    return Units(as_doubles(model.zeros), rescaling.reciprocal if reciprocal else rescaling.scale)


@inline
def write_input_deltas(model: Model, rows: Rows, picks: Picks) -> None:
    write_rows(view(rows, model.dx), _delta_units(model, model.input_units, True), picks)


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


@inline
def read_targets(model: Model, data: Data, picks: Picks, loss: int, rows: Rows) -> None:
    targets = view(rows, model.targets)
    if loss == CROSS_ENTROPY:
        _read_classes(picks, data.labels, targets)
        return
    units = same_units() if data.is_scaled else to_scaled(model.output_units)
    _read(
        picks,
        _delta_units(model, model.output_units, False) if loss == GIVEN else units,
        targets,
        rows.single,
    )


@inline
def read_weights(model: Model, data: Data, picks: Picks, rows: Rows) -> None:
    weights = view(rows, model.row_weights).data
    for row in range(rows.total):
        weights[row] = read_number(picks.kind, picked(picks, row)) * data.weight_factor


@inline
def move_states(model: Model, picks: Picks, rows: Rows, outward: bool) -> None:
    """Copy the picked states into the layers' carries, or back out. A single step needs no carry."""
    for index in range(model.stage_count):
        stage = model.stages[index]
        carry = view(rows, stage.state if rows.single else stage.carry)
        is_whole = carry.columns == padded(carry.columns)  # then no padding parts the sections
        columns = stage.sections * carry.columns if is_whole else carry.columns
        for section in range(smaller(stage.sections, 1) if is_whole else stage.sections):
            start = picks.address + (stage.state_at + section * columns) * picks.column_stride
            outside = Picks(picks.kind, start, picks.stride, picks.indices, picks.column_stride)
            inside = column_range(carry, section * padded(columns), columns)
            if outward:
                _write(inside, same_units(), outside, rows.single)
            else:
                _read(outside, same_units(), inside, rows.single)

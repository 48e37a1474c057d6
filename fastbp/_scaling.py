"""A network's scaling between physical and scaled units, and estimating it from data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastbp._arrays import Given, as_companion, as_inputs, as_numbers

_BLOCK = 2**18  # numbers converted to float64 at a time, so that large data is not copied whole
_SMALLEST_SCALE = 1e-300  # its reciprocal must be finite


class Scaling(NamedTuple):
    """`scaled = (value - offset) / scale`, with a number for each input and for each output."""

    input_offset: Any
    input_scale: Any
    output_offset: Any
    output_scale: Any


def checked(scaling: Scaling, inputs: int, outputs: int) -> Scaling:
    if not isinstance(scaling, Scaling):
        raise TypeError(f"scaling must be a fastbp.Scaling, not {type(scaling).__name__}")
    parts = []
    for name, value, size in zip(Scaling._fields, scaling, (inputs, inputs, outputs, outputs), strict=True):
        part = as_numbers(name, value).astype(np.float64)
        if part.shape not in ((), (size,)):
            raise ValueError(f"{name} has shape {part.shape} but must have shape ({size},)")
        if not np.isfinite(part).all():
            raise ValueError(f"{name} must be finite")
        if name.endswith("scale") and (part < _SMALLEST_SCALE).any():
            raise ValueError(f"{name} must be positive, and at least {_SMALLEST_SCALE}")
        parts.append(np.broadcast_to(part, size))
    return Scaling(*parts)


def standardized(scaling: Scaling, x: Any, y: Any, recurrent: bool, per_step: bool) -> Scaling:
    """With the sides whose data is given replaced. `per_step` says whether y has a row for each of x's."""
    parts, inputs, outputs = list(scaling), len(scaling.input_scale), len(scaling.output_scale)
    if x is not None:
        x = _table("x", x, inputs, recurrent, False)
        parts[:2] = _mean_and_deviation("x", x, inputs, False)
    if y is not None:
        y = as_companion("y", y, x, per_step) if isinstance(x, list) else y
        parts[2:] = _mean_and_deviation("y", _table("y", y, outputs, recurrent, not per_step), outputs, True)
    return Scaling(*parts)


def _table(name: str, value: Any, columns: int, recurrent: bool, per_sequence: bool) -> Given:
    given = as_inputs(value, columns, recurrent and not per_sequence, name)
    if not isinstance(given, list):
        most = 3 if recurrent and not per_sequence else 2
        lacks_axis = columns == 1 and 0 < given.ndim < (most if name == "y" else 2)
        has_axis = (1 if per_sequence else 2) <= given.ndim <= most and given.shape[-1] == columns
        if not (lacks_axis or has_axis):
            raise ValueError(f"{name} has shape {given.shape} but must have rows of {columns} columns")
    return given


def _blocks(given: Given, columns: int) -> Iterator[tuple[np.ndarray, str, int]]:
    """Rows in float64, with the sequence that they are from and the first one's number."""
    rows = max(_BLOCK // columns, 1)
    if isinstance(given, list) or (given.ndim == 3 and not given.flags.c_contiguous):
        tables = [(one, f"sequence {index}, ") for index, one in enumerate(given)]
    else:
        tables = [(given, "")]
    for table, sequence in tables:
        table = table.reshape(-1, columns)
        for first in range(0, len(table), rows):
            yield np.ascontiguousarray(table[first : first + rows], np.float64), sequence, first


def _mean_and_deviation(name: str, given: Given, columns: int, skips_nan: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. One whose values are all equal, or all missing, gets a deviation of 1."""
    lowest, highest = np.full(columns, np.inf), np.full(columns, -np.inf)
    for block, sequence, first in _blocks(given, columns):
        if (bad := np.isinf(block) if skips_nan else ~np.isfinite(block)).any():
            row, column = np.argwhere(bad)[0]
            raise ValueError(f"{name} is {block[row, column]} at {sequence}row {first + row}, column {column}")
        lowest, highest = np.fmin(lowest, np.fmin.reduce(block)), np.fmax(highest, np.fmax.reduce(block))
    if np.isinf(lowest).all():
        raise ValueError(f"{name} has no values to standardize by")
    lowest, highest = np.nan_to_num(lowest, posinf=0), np.nan_to_num(highest, neginf=0)

    # Measured from the lowest value in units of the range, sums neither cancel nor overflow.
    varies = highest - lowest > _SMALLEST_SCALE * 1e10
    spread, count, total, squares = np.where(varies, highest - lowest, 1), *np.zeros((3, columns))
    for block, _, _ in _blocks(given, columns):
        count += (block == block).sum(0)
        total += np.nansum((block - lowest) / spread, 0)
    mean = total / np.maximum(count, 1)
    for block, _, _ in _blocks(given, columns):
        squares += np.nansum(((block - lowest) / spread - mean) ** 2, 0)
    return lowest + mean * spread, np.where(varies, np.sqrt(squares / np.maximum(count, 1)) * spread, 1)

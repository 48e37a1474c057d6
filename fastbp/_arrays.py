"""Turns data in the forms that users have into NumPy arrays, copying only where it must.

Shapes and values are checked by the kernels, which `@njit` callers reach too.
"""

import decimal
import numbers
from typing import Any, TypeAlias

import numpy as np

Sequences: TypeAlias = list[np.ndarray]
Given: TypeAlias = np.ndarray | Sequences

FLOAT32, FLOAT64, INT64 = map(np.dtype, ("float32", "float64", "int64"))
_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)
_MISSING = ("NoneType", "NAType", "MaskedConstant")  # by name, so that pandas need not be imported


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(map(_is_array, value))


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    kinds = set(map(type, array.flat))
    missing = tuple(kind for kind in kinds if kind.__name__ in _MISSING)
    for kind in kinds.difference(missing):
        if not issubclass(kind, _NUMBERS):
            hint = f"; for several sequences, pass list({name})" if kind is np.ndarray else ""
            raise TypeError(f"{name} must hold real numbers, not {'text' if kind is str else kind.__name__}{hint}")
    if missing:
        array = np.array([np.nan if isinstance(item, missing) else item for item in array.flat]).reshape(array.shape)
    return array.astype(FLOAT64)


def as_numbers(name: str, value: Any) -> np.ndarray:
    """A plain array of float32, float64 or int64. What is masked or missing becomes NaN."""
    if type(value) is np.ndarray and (value.dtype is FLOAT32 or value.dtype is FLOAT64):
        return value
    if value is None:
        raise TypeError(f"{name} must be an array of numbers, not None")
    if _holds_arrays(value):
        value = [as_numbers(name, row) for row in value]  # one by one, or NumPy would drop their masks
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths; sequences for a recurrent network go in a list of arrays"
        ) from error
    if array.dtype.kind == "O":
        array = _from_objects(name, array)
    elif array.dtype.kind not in "fiub":
        what = {"U": "text", "S": "text", "T": "text", "c": "complex numbers"}.get(array.dtype.kind, array.dtype)
        raise TypeError(f"{name} must hold real numbers, not {what}")
    elif array.dtype != INT64:
        array = array.astype(FLOAT32 if array.dtype.char == "f" else FLOAT64, copy=False)
    if hasattr(value, "filled") and np.ma.is_masked(value):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    return array


def as_finite(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = as_numbers(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape} but must have shape {shape}")
    with np.errstate(over="ignore", under="ignore"):
        array = array.astype(dtype, copy=False)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite in {dtype}")
    return array


def as_sequences(name: str, value: Any, columns: int | None) -> Sequences:
    """C-contiguous arrays of one float type and one row shape. `columns`, if known, is what a row must have."""
    if {*map(type, value)} == {np.ndarray}:  # many short sequences cost more to check one by one than to train on
        (dtype, row, ndim, is_contiguous), *others = {
            (a.dtype, a.shape[1:], a.ndim, a.flags.c_contiguous) for a in value
        }
        if not others and is_contiguous and dtype in (FLOAT32, FLOAT64) and ndim == 2 and columns in (None, *row):
            return list(value)
    arrays = [as_numbers(f"sequence {index} of {name}", one) for index, one in enumerate(value)]
    rows = {array.shape[1:] for array in arrays if array.size} or {array.shape[1:] for array in arrays}
    row = (columns,) if columns else max(rows, default=())
    dtype = FLOAT32 if all(array.dtype == FLOAT32 for array in arrays if array.size) else FLOAT64
    for index, array in enumerate(arrays):
        fits = array.shape[1:] == row or (array.ndim == 1 and (row == (1,) or not array.size))
        if not (fits and array.ndim in (1, 2)):
            wanted = f"(time, {row[0]})" if row else "(time,)"
            raise ValueError(
                f"sequence {index} of {name} has shape {array.shape}, not {wanted}: "
                "each array in a list is one sequence, with a column for each input or output"
            )
        arrays[index] = np.ascontiguousarray(array, dtype).reshape(len(array), *row)
    return arrays


def as_inputs(x: Any, inputs: int, recurrent: bool, name: str = "x") -> Given:
    return as_sequences(name, x, inputs) if recurrent and _holds_arrays(x) else as_numbers(name, x)


def as_companion(name: str, value: Any, x: Given, per_step: bool = True) -> Given:
    """An array that goes with x. Where x is several sequences, this may be a list of them too."""
    if per_step and isinstance(value, list | tuple):
        is_ragged = isinstance(x, list) and any(isinstance(one, list | tuple) for one in value)
        if is_ragged or (_holds_arrays(value) and (isinstance(x, list) or x.ndim == 3)):
            return as_sequences(name, value, None)
    return as_numbers(name, value)


def in_place(name: str, value: Any) -> np.ndarray | None:
    """An array that a kernel will write. It is never converted or copied."""
    if value is not None and (not isinstance(value, np.ndarray) or np.ma.isMaskedArray(value)):
        raise TypeError(f"{name} is written in place, so it must be a NumPy array, not {type(value).__name__}")
    return None if value is None else np.asarray(value)


def in_place_sequences(name: str, value: list[Any]) -> Sequences:
    arrays = [np.asarray(in_place(name, one)) for one in value]
    first = arrays[0]
    for array in arrays:
        if array.dtype not in (FLOAT32, FLOAT64) or array.dtype != first.dtype or not array.flags.c_contiguous:
            raise ValueError(f"the arrays in {name} must be C-contiguous, and all float32 or all float64")
        if array.ndim != 2 or array.shape[1:] != first.shape[1:]:
            raise ValueError(f"each array in {name} must have shape (time, outputs), not {array.shape}")
    return arrays


def result_dtype(network: np.dtype, x: Given) -> np.dtype:
    return network if (x[0] if isinstance(x, list) else x).dtype == FLOAT32 else FLOAT64


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


def for_many_passes(given: Given) -> Given:
    """Rows that cannot be read as vectors, as a data frame's, are worth one copy before many epochs."""
    if isinstance(given, list) or given.ndim < 2 or given.nbytes > 2**30 or _is_mapped(given):
        return given
    if given.dtype == INT64 or (given.shape[-1] > 1 and given.strides[-1] != given.itemsize):
        return np.ascontiguousarray(given, FLOAT32 if given.dtype == FLOAT32 else FLOAT64)
    return given

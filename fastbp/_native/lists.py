"""Lists of sequences, described and made in compiled code, as Python takes longer than a small network does."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from fastbp._native.bridge import (
    DESCRIBED,
    FLOAT32,
    FLOAT64,
    WRITEABLE,
    Array,
    Axis,
    Binding,
    binding_of,
    describe,
    new_builtin,
    numpy_array,
    to_integer,
)
from fastbp._native.compiler import indirect, inline, kernel
from fastbp._native.records import Int32, Ints
from fastbp._native.system import address, as_ints, as_record, c_function, pieces_of, size_of, unset

_C_CONTIGUOUS = 1
_EMPTY, _SET_BASE = 184, 282  # places of PyArray_Empty and PyArray_SetBaseObject in NumPy's table of functions

_as_tuple, _size_of_tuple, _item_of_tuple = map(c_function, ("PySequence_Tuple", "PyTuple_Size", "PyTuple_GetItem"))
_new_list, _set_item = c_function("PyList_New"), c_function("PyList_SetItem", Int32)
_hold, _let_go = c_function("Py_IncRef", type(None)), c_function("Py_DecRef", type(None))


@indirect
def _call_empty(function: int, ndim: int, shape: int, dtype: int, is_fortran: int) -> int:  # type: ignore[empty-body]
    """It takes over a reference to the dtype."""


@indirect
def _call_set_base(function: int, array: int, base: int) -> Int32:  # type: ignore[empty-body]
    """It takes over a reference to the base."""


@inline
def _empty(binding: Binding, ndim: int, rows: int, columns: int, dtype: int) -> int:
    shape = unset(Axis)
    shape.size, shape.stride = rows, columns
    _hold(dtype)
    return _call_empty(as_ints(binding.entry)[_EMPTY], ndim, address(shape), dtype, 0)


@inline
def _fill_in(binding: Binding, sequences: int, count: int, array: Array) -> bool:
    """Whether they are all plain C-contiguous arrays of floats that differ only in length."""
    array.starts, array.lengths = as_ints(array[1]), as_ints(array[1]) + count
    one, array.address, array.writable = unset(Array), 0, WRITEABLE
    for index in range(count):
        item = _item_of_tuple(sequences, index)
        describe(binding, item, one)
        if (one.kind != FLOAT32 and one.kind != FLOAT64) or not 1 <= one.ndim <= 2 or one.starts:
            return False
        columns, size = one.second_axis.size if one.ndim == 2 else 1, 4 if one.kind == FLOAT32 else 8
        if not index:
            array.kind, array.ndim, array.axes.size, array.axes.stride = one.kind, one.ndim + 1, count, 0
            array.second_axis.size, array.second_axis.stride = 0, columns * size
            array.third_axis.size, array.third_axis.stride = columns, size
        is_alike = one.kind == array.kind and one.ndim + 1 == array.ndim and columns == array.third_axis.size
        if not (is_alike and numpy_array(item).flags & _C_CONTIGUOUS):
            return False
        array.starts[index], array.lengths[index] = one.address, one.axes.size
        array.writable &= one.writable
    return count > 0


@kernel
def _described(self: int, arguments: Ints, count: int) -> int:
    binding, sequences, columns = binding_of(self), _as_tuple(arguments[0]), to_integer(arguments[1])
    if not sequences:
        return 0
    count = _size_of_tuple(sequences)
    result = _empty(binding, 1, 1 + pieces_of(16 * count, size_of(Array)), 0, binding.described)
    if not result:
        _let_go(sequences)
        return 0
    array = as_record(Array, numpy_array(result).data)
    is_suitable = _fill_in(binding, sequences, count, array)
    _call_set_base(as_ints(binding.entry)[_SET_BASE], result, sequences)  # a copy, which no other thread can change
    if is_suitable and (not columns or (array.ndim == 3 and array.third_axis.size == columns)):
        return result
    _let_go(result)
    _hold(binding.none)
    return binding.none


@kernel
def _empty_like(self: int, arguments: Ints, count: int) -> int:
    binding, columns = binding_of(self), to_integer(arguments[1])
    like = as_record(Array, numpy_array(arguments[0]).data)
    result = _new_list(like.axes.size)
    for index in range(like.axes.size if result else 0):
        one = _empty(binding, 2, like.lengths[index], columns, arguments[2])
        if not one:
            _let_go(result)
            return 0
        _set_item(result, index, one)
    return result


@functools.cache
def _builtins() -> list[Callable[..., Any]]:
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(_ARRAY_API, None)
    return [new_builtin(function, table) for function in (_described, _empty_like)]


def described(sequences: list[Any], columns: int = 0) -> np.ndarray | None:
    """One argument for them all, whose `base` holds them. None unless they are alike, with `columns` if it is given."""
    return _builtins()[0](sequences, columns)


def empty_like_steps(sequences: Any, columns: int, dtype: np.dtype) -> list[np.ndarray]:
    """A row for each step of sequences that are described."""
    assert sequences.dtype is DESCRIBED
    return _builtins()[1](sequences, columns, dtype)


def argument(given: np.ndarray | list[np.ndarray] | None) -> np.ndarray | None:
    """What an entry takes in place of an array, or of a list from `as_sequences`."""
    if not isinstance(given, list):
        return given
    result = described(given)
    assert result is not None
    return result

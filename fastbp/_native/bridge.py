"""Calling a kernel on arrays from Python, in tens of nanoseconds.

An entry is a kernel `(owner, call) -> code`. Its arrays come as `Array` records, so one compiled entry
serves every dtype, layout and flag. The bridge is a CPython builtin that fills those in from NumPy's own
structures; `_embed` fills them in from Numba's.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp._native.compiler import Kernel, indirect, inline, kernel
from fastbp._native.records import NULL, Int32, Ints, Record, address_of
from fastbp._native.system import (
    as_bytes,
    as_ints,
    as_record,
    c_function,
    copy_bytes,
    size_of,
    unset,
)
from fastbp._native.target import PRECISIONS, Precision

ABSENT, FLOAT32, FLOAT64, INT64, UNREADABLE = range(5)


class Axis(Record):
    size: int
    stride: int  # in bytes


class Array(Record):
    kind: int
    writable: int
    address: int
    starts: Ints  # for a list of sequences: each one's address and length
    lengths: Ints
    ndim: int
    axes: Axis  # the first of three; an entry refuses more
    second_axis: Axis
    third_axis: Axis


class Call(Record):
    """One call of an entry: what goes in, and what comes out."""

    threads: int  # the most that it may use; 0 for as many as there are cores
    value: float
    argument: int  # for a fault's message, with the three numbers
    first: int
    second: int
    third: int
    arrays: Array  # the first of five
    second_array: Array
    third_array: Array
    fourth_array: Array
    fifth_array: Array


@indirect
def enter(address: int, owner: int, call: Call) -> int:  # type: ignore[empty-body]
    """Call an entry."""


@inline
def refuse(call: Call, code: int, argument: int, first: int, second: int, third: int) -> int:
    call.argument, call.first, call.second, call.third = argument, first, second, third
    return code


# An argument of this dtype is an `Array` that is filled in already: a list of sequences, or a device array.
DESCRIBED = np.dtype([("array", np.uint8, ctypes.sizeof(Array))])


class Binding(Record):
    """A builtin's `self`: its entry, and the objects that arguments are compared with."""

    entry: int  # or, for the builtins of `lists`, NumPy's table of functions
    releases_gil: int
    none: int
    ndarray: int
    python_float: int
    numpy_float64: int
    numpy_float32: int
    numpy_int64: int
    described: int


class _NumPyArray(Record):
    """PyArrayObject after its header. This layout is part of NumPy's stable ABI."""

    data: int
    ndim: int  # only the low half
    shape: Ints
    strides: Ints
    base: int
    dtype: int
    flags: int  # only the low half


_HEADER = object.__basicsize__
WRITEABLE = 0x400
_FLOAT, _SIGNED = b"fi"
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_ITEMSIZE_AT = 24  # in NumPy 2's PyArray_Descr, after the header; the kind is at 8 and the byte order at 10

to_integer = c_function("PyLong_AsLongLong")
_to_float = c_function("PyFloat_FromDouble")
_release_gil = c_function("PyEval_SaveThread")
_take_gil = c_function("PyEval_RestoreThread", type(None))
_new_tuple = c_function("PyTuple_New")
_from_integer = c_function("PyLong_FromLongLong")
_set_item = c_function("PyTuple_SetItem", Int32)


@inline
def numpy_array(given: int) -> _NumPyArray:
    return as_record(_NumPyArray, given + _HEADER)


@inline
def binding_of(self: int) -> Binding:
    return as_record(Binding, to_integer(self))


@inline
def describe(binding: Binding, given: int, array: Array) -> None:
    kind, array.kind, array.starts, array.lengths = as_ints(given + _HEADER)[-1], UNREADABLE, NULL, NULL
    if given == binding.none:
        array.kind = ABSENT
    elif kind == binding.ndarray:
        source = numpy_array(given)
        if source.dtype == binding.described:
            copy_bytes(source.data, array, size_of(Array))
            return
        dtype = as_bytes(source.dtype + _HEADER)
        size = as_ints(source.dtype + _HEADER + _ITEMSIZE_AT)[0]
        if dtype[10] != _SWAPPED:
            if dtype[8] == _FLOAT and (size == 4 or size == 8):
                array.kind = FLOAT32 if size == 4 else FLOAT64
            elif dtype[8] == _SIGNED and size == 8:
                array.kind = INT64
        array.address, array.ndim, array.writable = source.data, source.ndim & 0xFF, source.flags & WRITEABLE
        for axis in range(array.ndim if array.ndim < 3 else 3):
            array.axes[axis].size, array.axes[axis].stride = source.shape[axis], source.strides[axis]
    else:  # these scalars keep their number right after the header
        array.address, array.ndim, array.writable = given + _HEADER, 0, 0
        if (kind == binding.python_float) | (kind == binding.numpy_float64):
            array.kind = FLOAT64
        elif (kind == binding.numpy_float32) | (kind == binding.numpy_int64):
            array.kind = FLOAT32 if kind == binding.numpy_float32 else INT64


@kernel
def _bridge(self: int, arguments: Ints, count: int) -> int:
    """`builtin(owner, threads, *arrays)` returns the call's value, or a tuple of a fault's code and numbers."""
    binding, call = binding_of(self), unset(Call)
    owner, call.threads, call.value = to_integer(arguments[0]), to_integer(arguments[1]), 0.0
    for index in range(count - 2):
        describe(binding, arguments[index + 2], call.arrays[index])
    thread = _release_gil() if binding.releases_gil else 0
    code = enter(binding.entry, owner, call)
    if thread:
        _take_gil(thread)
    if not code:
        return _to_float(call.value)
    fault = _new_tuple(5)
    if fault:
        numbers = (code, call.argument, call.first, call.second, call.third)
        for index in range(5):
            _set_item(fault, index, _from_integer(numbers[index]))
    return fault


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_kept_alive: list[Any] = []


def new_builtin(function: Kernel[Any, int], entry: int, releases_gil: bool = False) -> Callable[..., Any]:
    compared = map(id, (None, np.ndarray, float, np.float64, np.float32, np.int64, DESCRIBED))
    binding = Binding(entry, releases_gil, *compared)
    definition = _MethodDefinition(b"fastbp", function.address(PRECISIONS["float64"]), _METH_FASTCALL, None)
    _kept_alive.append((binding, definition))
    return _new_builtin(address_of(definition), address_of(binding), None)


def builtin(entry: Kernel[Any, int], precision: Precision, releases_gil: bool) -> Callable[..., Any]:
    return new_builtin(_bridge, entry.address(precision), releases_gil)

"""Calling an entry from the user's `@njit` function, and raising its fault there."""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.errors import TypingError

from fastbp import _faults
from fastbp._embed.handles import handle_field
from fastbp._native import bridge, internals
from fastbp._native.bridge import Array, Call
from fastbp._native.emitter import BYTE, DOUBLE, INT, Emitter, Value, stack_slot
from fastbp._native.records import offset_of
from fastbp._native.system import VOID, stack_record

_KINDS = {types.float32: bridge.FLOAT32, types.float64: bridge.FLOAT64, types.int64: bridge.INT64}
_REAL = (types.Float, types.Integer, types.Boolean)


class Refusal(Exception):
    """Compiled code can only raise a class with numbers. Calling this one gives the fault's own exception."""

    def __new__(cls, *numbers: int) -> Any:
        return _faults.exception(*numbers)


@numba.njit
def _raise_fault(code: int, argument: int, first: int, second: int, third: int) -> None:
    raise Refusal(code, argument, first, second, third)


def _field(record: Value, offset: int, kind: ir.Type = INT) -> Value:
    return (record.cast(BYTE.as_pointer()) + offset).cast(kind.as_pointer())


def _describe(context: Any, e: Emitter, record: Value, kind: types.Type, value: Any) -> None:
    """Fill in an `Array` record from one of Numba's arrays, a number, a tuple of numbers, or None."""
    if isinstance(kind, types.Optional):
        optional = context.make_helper(e.builder, kind, value)
        for is_given in e.cases(Value(e.builder, optional.valid).cast(INT), (1, 0)):
            _describe(context, e, record, kind.type if is_given else types.none, optional.data)
        return
    builder, fields = e.builder, {"kind": bridge.ABSENT}
    axes: list[Any] = []
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        fields = {
            "kind": _KINDS.get(kind.dtype, bridge.UNREADABLE),
            "writable": kind.mutable,
            "ndim": kind.ndim,
        }
        address = Value(builder, array.data)
        axes = [*zip(*(cgutils.unpack_tuple(builder, part) for part in (array.shape, array.strides)), strict=True)]
    elif kind != types.none:
        is_tuple = isinstance(kind, types.BaseTuple)
        numbers = [*zip(kind, cgutils.unpack_tuple(builder, value), strict=True)] if is_tuple else [(kind, value)]
        address = stack_slot(builder, ir.ArrayType(DOUBLE, len(numbers))).cast(DOUBLE.as_pointer())
        for index, (own_kind, number) in enumerate(numbers):
            builder.store(context.cast(builder, number, own_kind, types.float64), (address + index).ir)
        fields = {"kind": bridge.FLOAT64, "writable": False, "ndim": is_tuple}
        axes = [(INT(len(numbers)), INT(8))]
    if kind != types.none:
        fields |= {"starts": 0, "lengths": 0}
        e.store(_field(record, offset_of(Array, "address")), address)
    for name, number in fields.items():
        e.store(_field(record, offset_of(Array, name)), e.integer(int(number)))
    for index, number in enumerate(part for axis in axes[:3] for part in axis):
        builder.store(number, _field(record, offset_of(Array, "axes") + 8 * index).ir)


def _check_type(kind: types.Type) -> None:
    kind = kind.type if isinstance(kind, types.Optional) else kind
    members = [kind.dtype] if isinstance(kind, types.Array) else kind if isinstance(kind, types.BaseTuple) else [kind]
    if kind != types.none and not all(isinstance(member, _REAL) for member in members):
        raise TypingError(f"fastbp takes arrays of real numbers in compiled code, not {kind}")


def caller(entry: str, out: int | None = None, written: tuple[int, ...] = ()) -> Any:
    """An intrinsic `(network or trainer, arrays) -> value`. `out` and `written` are places among the arrays."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        e = Emitter(builder)
        call, converted = stack_record(e, Call), []
        records = [_field(call, offset_of(Call, "arrays") + i * ctypes.sizeof(Array), BYTE) for i in range(5)]
        arguments = zip(signature.args[1], cgutils.unpack_tuple(builder, values[1]), strict=True)
        for index, (kind, value) in enumerate(arguments):
            if isinstance(kind, types.Array) and kind.dtype not in _KINDS and index not in (out, *written):
                doubles = types.Array(types.float64, kind.ndim, "F" if kind.layout == "F" else "C")
                value = context.compile_internal(builder, lambda x: x.astype(np.float64), doubles(kind), [value])
                converted.append((kind := doubles, value))
            _describe(context, e, records[index], kind, value)

        def invoke(name: str, result: ir.Type, *pointers: ir.Value) -> Value:
            shape = ir.FunctionType(result, [pointer.type for pointer in pointers])
            function = builder.bitcast(handle_field(builder, values[0], name), shape.as_pointer())
            return Value(builder, builder.call(function, pointers))

        e.store(_field(call, offset_of(Call, "threads")), Value(builder, handle_field(builder, values[0], "threads")))
        code = invoke(entry, INT, handle_field(builder, values[0], "owner"), call.ir)
        for kind, value in converted:
            context.nrt.decref(builder, kind, value)
        with e.when(code != 0, likely=False):
            if out is not None and isinstance(signature.args[1][out], types.Array):
                invoke("fill_with_nan", VOID, records[out].ir)
            names = ("argument", "first", "second", "third")
            numbers = [
                code.ir,
                *(e.load_scalar(_field(call, offset_of(Call, name))).ir for name in names),
            ]
            internals.call_and_raise(context, builder, _raise_fault, numbers)
        return builder.load(_field(call, offset_of(Call, "value"), DOUBLE).ir)

    def call_entry(context: Any, owner: Any, arrays: Any) -> Any:
        for kind in arrays:
            _check_type(kind)
        return types.float64(owner, arrays), emit

    return extending.intrinsic(call_entry)

"""Numba's view of records and pointers, in the precision being compiled."""

import contextlib
import ctypes
import functools
import operator
import typing
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import extending, types

from fastbp._native import internals, records
from fastbp._native.records import RecordClass
from fastbp._native.target import PRECISIONS, Precision

_compiling = [PRECISIONS["float64"]]  # guarded by Numba's compiler lock


def precision() -> Precision:
    """What `Real` means in the kernel that is being compiled."""
    return _compiling[-1]


@contextlib.contextmanager
def compiling_in(chosen: Precision) -> Iterator[None]:
    with internals.global_compiler_lock:
        _compiling.append(chosen)
        try:
            yield
        finally:
            _compiling.pop()


class PointerType(types.CPointer):
    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer[{dtype}]"


class RecordType(types.Type):
    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(record.__name__)

    @property
    def key(self) -> Any:
        return self.record


extending.register_model(PointerType)(extending.models.PointerModel)
extending.register_model(RecordType)(extending.models.OpaqueModel)
extending.typeof_impl.register(RecordClass)(lambda record, context: types.TypeRef(RecordType(record)))

_SCALARS = {
    int: types.int64,
    float: types.float64,
    bool: types.boolean,
    records.Int32: types.int32,
    records.Byte: types.uint8,
    Any: types.int64,
    type(None): types.none,
}
annotations = functools.cache(typing.get_type_hints)


def numba_type(annotation: Any) -> types.Type:
    if annotation is records.Real:
        return getattr(types, precision().name)
    if isinstance(annotation, RecordClass):
        return RecordType(annotation)
    if typing.get_origin(annotation) is records.Pointer:
        pointee = numba_type(*typing.get_args(annotation))
        return pointee if isinstance(pointee, RecordType) else PointerType(pointee)
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types([*map(numba_type, annotations(annotation).values())], annotation)
    return _SCALARS[annotation]


def tag_access(instruction: ir.Instruction, region: str) -> ir.Instruction:
    """Promise LLVM that accesses to different regions never alias, so fields stay in registers."""
    module, zero = instruction.module, ir.IntType(64)(0)
    kind = module.add_metadata([region, module.add_metadata(["fastbp"]), zero])
    instruction.set_metadata("tbaa", module.add_metadata([kind, kind, zero]))
    return instruction


def _field_address(builder: ir.IRBuilder, owner: RecordType, value: ir.Value, name: str) -> ir.Value:
    return builder.gep(value, [ir.IntType(64)(records.offset_of(owner.record, name))], inbounds=True)


@internals.infer_getattr
class _Fields(internals.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, owner: RecordType, name: str) -> Any:
        fields = annotations(owner.record)
        return numba_type(fields[name]) if name in fields else None


@extending.lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, owner: RecordType, value: Any, name: str) -> Any:
    annotation = annotations(owner.record)[name]
    address = _field_address(builder, owner, value, name)
    if isinstance(annotation, RecordClass):
        return address
    stored = context.get_value_type(numba_type(annotation))
    return tag_access(builder.load(builder.bitcast(address, stored.as_pointer())), "records")


@extending.lower_setattr_generic(RecordType)
def _write_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    owner, given = signature.args
    annotation = annotations(owner.record)[name]
    assert not isinstance(annotation, RecordClass), "copy nested records with copy_record"
    value = context.cast(builder, values[1], given, numba_type(annotation))
    address = builder.bitcast(_field_address(builder, owner, values[0], name), value.type.as_pointer())
    tag_access(builder.store(value, address), "records")


def _is_reference(kind: types.Type) -> bool:
    return isinstance(kind, PointerType | RecordType)


@extending.type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda start, count: start if isinstance(start, PointerType) else None


@extending.lower_builtin(operator.add, PointerType, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@extending.type_callable(operator.getitem)
def _type_neighbour(context: Any) -> Any:
    return lambda first, index: first if isinstance(first, RecordType) else None


@extending.lower_builtin(operator.getitem, RecordType, types.Integer)
def _neighbour(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    first, index = values
    return builder.gep(first, [builder.mul(index, index.type(ctypes.sizeof(signature.args[0].record)))])


def _define_null_test(function: Any, comparison: str) -> None:
    def test(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.icmp_unsigned(comparison, values[0], values[0].type(None))

    extending.type_callable(function)(lambda _: lambda value: types.boolean if _is_reference(value) else None)
    extending.lower_builtin(function, PointerType)(test)
    extending.lower_builtin(function, RecordType)(test)


_define_null_test(bool, "!=")
_define_null_test(operator.not_, "==")


@extending.lower_cast(types.Integer, PointerType)
@extending.lower_cast(types.Integer, RecordType)
def _from_address(context: Any, builder: Any, source: Any, wanted: Any, value: Any) -> Any:
    return builder.inttoptr(value, context.get_value_type(wanted))

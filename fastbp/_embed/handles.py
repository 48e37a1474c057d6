"""The Numba types of networks and trainers.

A handle carries the addresses of the entries, so the user's function compiles only a call, for any sizes.
Users' caches refer to the two type classes by name: keep their names and this module's.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.errors import TypingError

from fastbp._cpu.entries import NETWORK_ENTRIES, TRAINER_ENTRIES, Entries
from fastbp._cpu.sample_calls import fill_with_nan
from fastbp._native import internals
from fastbp._native.cache import source_digest
from fastbp._native.emitter import BYTE
from fastbp._native.numba_types import RecordType
from fastbp._native.records import Record, Ref, address_of, offset_of
from fastbp._native.target import PRECISIONS


class Handle(Record):
    owner: int  # the Model or the Learner
    python_object: int
    network: Ref["Handle"]
    threads: int
    fill_with_nan: int
    # A network's entries.
    step: int
    jacobian: int
    predict: int
    backward: int
    get_parameters: int
    set_parameters: int
    # A trainer's.
    train_on_batch: int
    apply: int
    observe: int
    reset: int


def _handle(
    python_object: object, owner: int, entries: Entries, names: Iterable[str], network: int = 0, threads: int = 1
) -> Handle:
    addresses = {name: entries.kernel(name).address(entries.precision) for name in names}
    addresses["fill_with_nan"] = fill_with_nan.address(PRECISIONS["float64"])
    handle = Handle(owner, id(python_object), network, threads, **addresses)
    handle.address = address_of(handle)
    return vars(python_object).setdefault("_handle", handle)  # if two threads race, both get the same one


def network_handle(network: object, model: int, entries: Entries) -> Handle:
    return _handle(network, model, entries, NETWORK_ENTRIES)


def trainer_handle(trainer: object, learner: int, network: Handle, entries: Entries, threads: int) -> Handle:
    return _handle(trainer, learner, entries, TRAINER_ENTRIES, address_of(network), threads)


class HandleType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        # With the digest in the name, a user's cached function is compiled again after an upgrade.
        super().__init__(f"fastbp.{type(self).__name__.removesuffix('Type')}[{dtype}, {source_digest()}]")


class NetworkType(HandleType):
    pass


class TrainerType(HandleType):
    pass


NETWORK_TYPES = {name: NetworkType(name) for name in PRECISIONS}
TRAINER_TYPES = {name: TrainerType(name) for name in PRECISIONS}


@extending.register_model(NetworkType)
@extending.register_model(TrainerType)
class _HandleModel(extending.models.StructModel):
    def __init__(self, manager: Any, kind: HandleType) -> None:
        # The meminfo keeps the Python object alive, should compiled code store the handle.
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("handle", RecordType(Handle))]
        super().__init__(manager, kind, members)


extending.make_attribute_wrapper(HandleType, "handle", "_handle")


@extending.unbox(NetworkType)
@extending.unbox(TrainerType)
def _unbox(kind: HandleType, python_object: Any, c: Any) -> extending.NativeValue:
    value = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    handle = c.pyapi.object_getattr_string(python_object, "_handle")
    with c.builder.if_then(cgutils.is_not_null(c.builder, handle), likely=True):
        address = c.pyapi.object_getattr_string(handle, "address")
        value.handle = c.pyapi.long_as_voidptr(address)
        value.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(value.handle, python_object)
        c.pyapi.decref(address)
        c.pyapi.decref(handle)
    return extending.NativeValue(value._getvalue(), is_error=cgutils.is_null(c.builder, handle))


def handle_field(builder: ir.IRBuilder, value: ir.Value, name: str) -> ir.Value:
    """A field of the handle in a network's or a trainer's value, as a pointer."""
    field = builder.gep(builder.extract_value(value, 1), [ir.IntType(64)(offset_of(Handle, name))])
    return builder.load(builder.bitcast(field, BYTE.as_pointer().as_pointer()))


@extending.box(NetworkType)
@extending.box(TrainerType)
def _box(kind: HandleType, value: Any, c: Any) -> Any:
    python_object = c.builder.bitcast(handle_field(c.builder, value, "python_object"), c.pyapi.pyobj)
    c.pyapi.incref(python_object)
    c.context.nrt.decref(c.builder, kind, value)
    return python_object


@extending.intrinsic
def network_of(context: Any, trainer: TrainerType) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        network = builder.insert_value(values[0], handle_field(builder, values[0], "network"), 1)
        context.nrt.incref(builder, signature.return_type, network)
        return network

    return NETWORK_TYPES[trainer.dtype](trainer), emit


@internals.lower_constant(NetworkType)
@internals.lower_constant(TrainerType)
def _refuse_constant(context: Any, builder: Any, kind: HandleType, value: Any) -> None:
    raise TypingError("compiled code would freeze a global fastbp network or trainer; pass it as an argument")

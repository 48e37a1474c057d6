"""What kernels need of the machine: memory, atomics, the floating-point mode."""

import ctypes
import time
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastbp._native import target
from fastbp._native.compiler import Kernel, inline, primitive
from fastbp._native.emitter import BYTE, DOUBLE, INT, INT32, Emitter, Value, stack_slot
from fastbp._native.numba_types import precision
from fastbp._native.records import ALIGNMENT, Address, Byte, Doubles, Int32, Ints, Pointer, Reals

VOID = ir.VoidType()

lanes = primitive(int)(lambda e: e.lanes)
panel = primitive(int)(lambda e: e.panel)
itemsize = primitive(int)(lambda e: precision().itemsize)
epsilon = primitive(float)(lambda e: float(np.finfo(precision().name).eps))
largest = primitive(float)(lambda e: float(np.finfo(precision().name).max))
padded = primitive(int)(Emitter.padded)
size_of = primitive(int)(lambda e, record: ctypes.sizeof(record))
# Numba's own min and max are compiled as separate functions.
smaller = primitive(lambda a, b: a)(Emitter.minimum)
larger = primitive(lambda a, b: a)(Emitter.maximum)
pieces_of = primitive(int)(lambda e, total, size: (total + size - 1) // size)
is_finite = primitive(bool)(lambda e, x: x - x == 0)
rounded = primitive(float)(lambda e, x: x.cast(e.real))  # to the precision being compiled
prefetch = primitive()(Emitter.prefetch)

address, as_reals, as_doubles, as_ints, as_bytes = (
    primitive(kind)(lambda e, value: value) for kind in (int, Reals, Doubles, Ints, Pointer[Byte])
)
as_record = primitive(lambda record, at: record.instance_type)(lambda e, record, at: at)


def address_of_kernel(kernel: Kernel[Any, Any]) -> Any:
    """A primitive that gives the kernel's address, for `indirect` calls."""
    return primitive(int)(lambda e: Value(e.builder, kernel.declare(e.builder.module)))


def c_function(name: str, result: Any = int) -> Any:
    """A function of the C library or of Python's C API."""
    returned = {int: INT, Int32: INT32, type(None): VOID}[result]
    return primitive(result)(lambda e, *arguments: e.call(name, returned, *arguments))


allocate = c_function("malloc")
free = c_function("free", type(None))
thread_identity = c_function("PyThread_get_thread_ident")
yield_processor = c_function("sched_yield", Int32)


@inline
def align(size: int) -> Address:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def stack_record(e: Emitter, record: Any) -> Value:
    return stack_slot(e.builder, ir.ArrayType(INT, ctypes.sizeof(record) // 8))


@primitive(lambda record: record.instance_type)
def local(e: Emitter, record: Any) -> Value:
    """A zeroed record that lasts until the calling function returns."""
    slot = stack_record(e, record)
    cgutils.memset(e.builder, slot.ir, INT(ctypes.sizeof(record)), 0)
    return slot


unset = primitive(lambda record: record.instance_type)(stack_record)  # the same, not zeroed


@primitive(int)
def stack_bytes(e: Emitter, size: Value) -> Value:
    """Aligned memory that lasts until the calling function returns."""
    slot = e.builder.alloca(BYTE, size.ir)
    slot.align = ALIGNMENT
    return Value(e.builder, slot)


@primitive()
def copy_bytes(e: Emitter, source: Value, destination: Value, size: Value) -> None:
    source, destination = (side.cast(BYTE.as_pointer()) for side in (source, destination))
    cgutils.raw_memmove(e.builder, destination.ir, source.ir, size.ir, 1)


@primitive()
def clear_bytes(e: Emitter, destination: Value, size: Value) -> None:
    cgutils.memset(e.builder, destination.cast(BYTE.as_pointer()).ir, size.ir, 0)


@primitive(int)
def atomic_read(e: Emitter, word: Value) -> Value:
    return word.wrap(e.builder.load_atomic(word.cast(INT.as_pointer()).ir, "acquire", 8))


@primitive()
def atomic_write(e: Emitter, word: Value, value: Value) -> None:
    e.builder.store_atomic(value.ir, word.cast(INT.as_pointer()).ir, "release", 8)


@primitive(int)
def atomic_add(e: Emitter, word: Value, amount: Value) -> Value:
    """Returns what the word held."""
    return word.wrap(e.builder.atomic_rmw("add", word.cast(INT.as_pointer()).ir, amount.ir, "acq_rel"))


@primitive(int)
def atomic_swap(e: Emitter, word: Value, new: Value) -> Value:
    return word.wrap(e.builder.atomic_rmw("xchg", word.cast(INT.as_pointer()).ir, new.ir, "acq_rel"))


@primitive(int)
def compare_and_swap(e: Emitter, word: Value, expected: Value, new: Value) -> Value:
    """Returns what the word held."""
    pair = e.builder.cmpxchg(word.cast(INT.as_pointer()).ir, expected.ir, new.ir, "acq_rel", "acquire")
    return word.wrap(e.builder.extract_value(pair, 0))


@primitive(float)
def clock(e: Emitter) -> Value:
    """What `time.clock_gettime(time.CLOCK_MONOTONIC)` gives."""
    reading = stack_slot(e.builder, ir.ArrayType(INT, 2)).cast(INT.as_pointer())
    e.call("clock_gettime", INT32, reading.wrap(INT32(time.CLOCK_MONOTONIC)), reading)
    return e.load_scalar(reading).cast(DOUBLE) + e.load_scalar(reading + 1).cast(DOUBLE) * 1e-9


@primitive()
def pause(e: Emitter) -> None:
    if target.IS_X86:
        e.call("llvm.x86.sse2.pause", VOID)


@primitive(int)
def high_product(e: Emitter, a: Value, b: Value) -> Value:
    """The upper half of the product of two unsigned 64-bit numbers."""
    wide = a.cast(ir.IntType(128)) * b
    return wide.wrap(e.builder.lshr(wide.ir, wide.type(64)))


@primitive(int)
def flush_denormals(e: Emitter) -> Any:
    """Treat denormals as zero, which keeps decaying moments and deltas fast. Returns the old mode."""
    if target.IS_X86:
        slot = stack_slot(e.builder, INT32)
        e.call("llvm.x86.sse.stmxcsr", VOID, slot)
        mode = e.load_scalar(slot).cast(INT)
        _set_mode(e, mode | 0x8040)  # FTZ and DAZ
    elif target.IS_ARM:
        mode = e.call("llvm.aarch64.get.fpcr", INT)
        _set_mode(e, mode | 1 << 24)  # FZ
    else:
        return 0
    return mode


def _set_mode(e: Emitter, mode: Value) -> None:
    if target.IS_X86:
        slot = stack_slot(e.builder, INT32)
        e.store(slot, mode)
        e.call("llvm.x86.sse.ldmxcsr", VOID, slot)
    elif target.IS_ARM:
        e.call("llvm.aarch64.set.fpcr", VOID, mode)


restore_mode = primitive()(_set_mode)

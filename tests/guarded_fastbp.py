"""Moves fastbp's own buffers between guard pages. It cannot be undone, so it is for a child process."""

import ctypes
import hashlib
import sys
import threading
import types
import zlib
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from fastbp._native import cache, compiler, records, system
from fastbp._native.emitter import INT

MALLOC_ALIGNMENT = 16
_kept_alive = []


def guard_everything(guards):
    """Call it before any kernel is loaded."""
    guard_arrays(guards)
    guard_tables(guards)
    guard_stack(guards)
    return guard_heap(guards)


def _replace_everywhere(original, replacement):
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "fastbp":
            vars(module).update({key: replacement for key, value in vars(module).items() if value is original})


def define_for_kernels(name, function):
    """Give kernels a C function of integers. Only fastbp's engine learns of it, so Numba keeps its own `malloc`."""
    callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + function.__code__.co_argcount))(function)
    module = llvm.parse_assembly(f"declare void @{name}()")
    compiler._engine().add_global_mapping(module.get_function(name), ctypes.cast(callback, ctypes.c_void_p).value)
    _kept_alive.append((callback, module))


def guard_heap(guards):
    """Returns the live set of the addresses that kernels have not freed."""
    held = set()

    def malloc(size):
        held.add(address := guards.reserve(size, MALLOC_ALIGNMENT))
        return address

    def free(address):
        if address:
            guards.release(address)
            held.discard(address)
        return 0

    define_for_kernels("malloc", malloc)
    define_for_kernels("free", free)
    return held


def _takes_stack(function):
    """Whether it calls `stack_bytes`, itself or in what is inlined into it."""
    called = [function.__globals__.get(name) for name in function.__code__.co_names]
    inlined = [one.function for one in called if isinstance(one, compiler._Inline)]
    return any(one is system.stack_bytes for one in called) or any(map(_takes_stack, inlined))


def guard_stack(guards):
    """Compile `stack_bytes` as a call for a region, which lasts until its thread comes to the same place again."""
    latest = {}

    def guarded_stack(place, size):
        key = (threading.get_ident(), place)
        if key in latest:
            guards.release(latest.pop(key))
        latest[key] = guards.reserve(size, records.ALIGNMENT)
        return latest[key]

    def generate(e, size):
        return e.call("guarded_stack", INT, e.integer(zlib.crc32(e.builder.function.name.encode())), size)

    define_for_kernels("guarded_stack", guarded_stack)
    system.stack_bytes.generate = generate

    # These few kernels are cached under names of their own; all others are the very code that users run.
    suffix = ".guarded-" + hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    read, write = cache.read, cache.write

    def renamed(symbol):
        return symbol + suffix * _takes_stack(compiler.Kernel._by_name[symbol.rpartition(".")[0]].function)

    def write_if_it_belongs(symbol, entry):
        assert b"guarded_stack" not in entry or renamed(symbol) != symbol, f"{symbol} would spoil the shared cache"
        write(renamed(symbol), entry)

    cache.read, cache.write = lambda symbol: read(renamed(symbol)), write_if_it_belongs


def guard_arrays(guards):
    """Guard the arrays that fastbp makes, and fail if it takes the address of one that was made some other way."""
    address_of, numpy = records.address_of, types.ModuleType("numpy")

    def checked_address_of(owner):
        address = address_of(owner)
        if isinstance(owner, np.ndarray) and owner.size:
            assert guards.holds(address), "guard_arrays does not know how this array was made"
        return address

    def guarding(make):
        return lambda *arguments, **options: guards.copy(make(*arguments, **options))

    numpy.__getattr__ = lambda name: getattr(np, name)
    numpy.empty = lambda shape, dtype=float: guards.empty(shape, dtype)
    for name in ("zeros", "ones", "full", "concatenate"):
        setattr(numpy, name, guarding(getattr(np, name)))
    _replace_everywhere(np, numpy)
    _replace_everywhere(records.address_of, checked_address_of)
    _replace_everywhere(
        records.aligned_zeros, lambda count, dtype: guards.copy(np.zeros(count, dtype), records.ALIGNMENT)
    )


def guard_tables(guards):
    """Guard arrays of records, such as `(Stage * count)(*stages)`."""

    def table_of(record, count):
        def make(*rows):
            table = type(ctypes.Structure).__mul__(record, count)
            return table.from_buffer(guards.copy(np.frombuffer(table(*rows), np.int64)))

        return make

    records.RecordClass.__mul__ = table_of

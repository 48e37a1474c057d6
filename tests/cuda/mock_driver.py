"""A pytest plugin that runs what the simulator replaces: numba-cuda's own arrays, dispatcher and compiled IR.

Only the driver is a mock. Its memory is the host's, and it compiles a kernel's IR for the CPU, with full-sized blocks.
"""

import contextlib
import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
from numba import cuda
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import devices, driver

FAULTS = ("", "some threads missed a barrier", "a write went beyond the shared memory that was asked for")
TO_HOST_IR = {
    r"^target .*|^!nvvm.*| ?addrspace\(\d\)": "",
    r"addrspacecast": "bitcast",
    r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.([xyz])": r"host_\1_\2",
    r"llvm\.nvvm\.barrier0\.or": "host_barrier0_or",
    r"llvm\.nvvm\.barrier0": "host_barrier0",
    r"asm sideeffect .*%dynamic_smem_size.*": "@host_dynamic_shared()",
    r"\Z": "\ndeclare i32 @host_dynamic_shared()",
}


class Context:
    device = SimpleNamespace(compute_capability=(9, 0), id=0)

    def __init__(self):
        self.allocations = []

    def memalloc(self, size):
        """Memory holds NaN before its first use, and once it is freed."""
        memory = np.full(size, 0xFF, np.uint8)
        address = driver.binding.CUdeviceptr(memory.ctypes.data)
        self.allocations.append(driver.AutoFreePointer(self, address, size, finalizer=lambda: memory.fill(0xFF)))
        return self.allocations[-1].own()

    def synchronize(self):
        """Every launch has ended by the time that it returns."""


@functools.cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("host_blocks.c"), f"{folder}/host_blocks.so"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


def address_for(name):
    if name.startswith("__nv_"):
        symbol = ctypes.CDLL("libm.so.6")[name.removeprefix("__nv_")]
    else:
        symbol = runtime()["shared_memory" if "smem" in name else re.sub(r".*_[yz]$", "host_other_axis", name)]
    return ctypes.cast(symbol, ctypes.c_void_p).value


@functools.cache
def compile_for_host(library):
    whole = llvm.parse_assembly("")
    for text in library.llvm_strs:
        for pattern, replacement in TO_HOST_IR.items():
            text = re.sub(pattern, replacement, text, flags=re.M)
        whole.link_in(llvm.parse_assembly(text))
    for value in (*whole.functions, *whole.global_variables):
        if value.name.startswith(("__nv_", "host_")) or "smem" in value.name:
            llvm.add_symbol(value.name, address_for(value.name))
    engine = llvm.create_mcjit_compiler(whole, llvm.Target.from_default_triple().create_target_machine(opt=1))
    engine.finalize_object()
    return SimpleNamespace(kernel=engine.get_function_address(library._entry_name), owner=engine)


def launch(stream, config, kernel, *arguments):
    (blocks, *_), (threads, *_), real, integers = config.grid, config.block, 0.0, []
    assert blocks > 0 and threads <= 256 and config.shmem_size <= 48 * 1024
    for argument in arguments:
        if isinstance(argument, ctypes.c_float | ctypes.c_double):
            (real,) = struct.unpack("d", bytes(argument).ljust(8, b"\0"))  # a float is a register's low half
        else:
            integers.append(getattr(argument, "value", argument))
    words, sizes = (ctypes.c_int64 * 80)(*integers), (blocks, threads, config.shmem_size)
    fault = runtime().run_grid(ctypes.c_void_p(kernel), words, ctypes.c_double(real), *sizes)
    assert not fault, FAULTS[fault]


def copy(destination, source, size):
    ctypes.memmove(int(destination), int(source), size)


def pytest_configure():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    context = Context()
    cuda.is_available = lambda: True
    devices._runtime.get_or_create_context = lambda *_: context
    devices._runtime.ensure_context = contextlib.nullcontext
    driver.driver.cuMemcpyHtoD = driver.driver.cuMemcpyDtoH = copy
    driver._to_core_stream = lambda stream: stream
    dispatcher._Kernel.bind = lambda self: None
    dispatcher.LaunchConfig, dispatcher.launch = SimpleNamespace, launch
    codegen.CUDACodeLibrary.get_cufunc = lambda library: compile_for_host(library)

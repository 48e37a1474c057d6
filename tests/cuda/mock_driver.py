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

# A block's threads are coroutines, which switch at barriers. Python's threads would be too slow for 128 of them.
RUNTIME = """
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 1 << 17, SHARED_BYTES = 1 << 16, POISON = 0xFF };
enum { FINE, BARRIER_MISSED, SHARED_OVERRUN };

_Alignas(16) unsigned char shared_memory[SHARED_BYTES];
static char stacks[MOST_THREADS][STACK_BYTES];
static ucontext_t scheduler, contexts[MOST_THREADS];
static int thread, block, threads, blocks, shared_bytes, finished, votes, verdict;
static void (*kernel)(double, ...);
static const int64_t *words;
static double real;

int host_tid_x(void) { return thread; }
int host_ctaid_x(void) { return block; }
int host_ntid_x(void) { return threads; }
int host_nctaid_x(void) { return blocks; }
int host_other_axis(void) { return 0; }
int host_dynamic_shared(void) { return shared_bytes; }
void host_barrier0(void) { swapcontext(&contexts[thread], &scheduler); }

int host_barrier0_or(int vote)
{
    votes |= vote != 0;
    host_barrier0();
    return verdict;
}

/* Integers and reals travel in separate registers, so one call suits every kernel that has at most one real. */
#define FOUR(i) words[i], words[i + 1], words[i + 2], words[i + 3]
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
static void run_thread(void)
{
    kernel(real, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64));
    finished++;
}

static int run_block(void)
{
    memset(shared_memory, POISON, SHARED_BYTES);
    for (int i = 0; i < threads; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK_BYTES};
        contexts[i].uc_link = &scheduler;
        makecontext(&contexts[i], run_thread, 0);
    }
    finished = 0;
    for (int round = 0; !finished; round++) {
        votes = 0;
        for (int i = 0; i < threads; i++) {
            thread = round % 3 ? i : threads - 1 - i; /* a GPU promises no order */
            swapcontext(&scheduler, &contexts[thread]);
        }
        verdict = votes;
    }
    for (int i = shared_bytes; i < SHARED_BYTES; i++)
        if (shared_memory[i] != POISON) return SHARED_OVERRUN;
    return finished == threads ? FINE : BARRIER_MISSED;
}

int run_grid(void (*function)(double, ...), const int64_t *integers, double number, int grid, int size, int shared)
{
    int fault = FINE;
    kernel = function, words = integers, real = number, blocks = grid, threads = size, shared_bytes = shared;
    for (block = blocks - 1; block >= 0 && !fault; block--) fault = run_block();
    return fault;
}
"""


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
        library = f"{folder}/runtime.so"
        command = ["cc", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=RUNTIME, text=True, check=True)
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

"""Compiles every kernel for sm_90 without a GPU, as its first launch would: `... FOLDER DTYPE`.

Each kernel is written twice: whole, and with the functions of `fastbp._cuda.doubles` left as bare declarations.
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
from numba import cuda
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import nvvm

from fastbp._cuda import kernels
from fastbp._cuda.step import step_function


def main(folder, dtype):
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    codegen.CUDACodeLibrary._ensure_cc = lambda self, cc: (9, 0)
    dispatcher._Kernel.bind = lambda self: None
    real, step = numba.from_dtype(dtype), step_function(256, dtype)

    @cuda.jit
    def user_kernel(weights, x, out, state):
        row = cuda.grid(1)
        step(weights, x[row], out[row], state[row])
        step(weights, x[row], out[row], None)

    signatures = {user_kernel: (numba.uint8[::1], real[:, ::1], real[:, :], real[:, ::1])}
    for kernel in vars(kernels).values():
        if isinstance(kernel, dispatcher.CUDADispatcher) and not kernel.targetoptions.get("device"):
            signatures[kernel] = (numba.int64, real, *[numba.int64] * (kernel.py_func.__code__.co_argcount - 2))
    for kernel, signature in signatures.items():
        library = kernel.compile(signature).library
        library.get_cubin()  # a launch links optimised IR to machine code, and never reads this PTX
        Path(folder, f"{kernel.__name__}.ptx").write_text(library.get_asm_str())
        others = [module for module in library.llvm_strs if not re.search(r"^define .*_cuda7doubles", module, re.M)]
        Path(folder, f"{kernel.__name__}.narrow").write_bytes(nvvm.compile_ir(others, arch="compute_90"))


if __name__ == "__main__":
    main(sys.argv[1], np.dtype(sys.argv[2]))

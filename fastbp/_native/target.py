"""The processor that kernels are compiled for, and the shape of its vectors."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm
import numba


class VectorShape(NamedTuple):
    """How wide a vector is, and which tiles of a matrix product fit the register file."""

    name: str
    size: int  # in bytes
    tile_rows: tuple[int, ...]  # for a tile that is 1, 2, ... vectors wide


# A tile needs rows × vectors accumulators, a register for each vector of the right operand, and one to
# broadcast into. More than 8 rows would run out of address registers.
SHAPES = {
    shape.name: shape
    for shape in (
        VectorShape("avx512", 64, (8, 8, 8, 6)),  # 32 registers
        VectorShape("avx2", 32, (8, 6)),  # 16 registers
        VectorShape("neon", 16, (8, 8, 6, 4)),  # 32 registers, one for each row's broadcast
        VectorShape("sse", 16, (8, 4)),  # 16 registers, and products need temporaries
    )
}


class Precision(NamedTuple):
    """A floating-point type, with the vector sizes that follow from it."""

    name: str
    itemsize: int
    lanes: int  # numbers in a vector
    panel: int  # numbers in a row of the widest tile

    def padded(self, count: int) -> int:
        return -(-count // self.lanes) * self.lanes


TRIPLE = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
CPU = numba.config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = llvm.get_host_cpu_features().flatten()
HAS_MASKS = "+avx512f" in FEATURES.split(",")


def _choose_shape() -> VectorShape:
    native = "avx512" if HAS_MASKS else "avx2" if "+avx" in FEATURES.split(",") else "sse"
    name = os.environ.get("FASTBP_VECTORS") or ("neon" if IS_ARM else native)
    if name not in SHAPES:
        raise ValueError(f"FASTBP_VECTORS is {name!r}; choose one of {', '.join(SHAPES)}")
    return SHAPES[name]


SHAPE = _choose_shape()
PRECISIONS = {
    name: Precision(name, size, SHAPE.size // size, SHAPE.size // size * len(SHAPE.tile_rows))
    for name, size in (("float32", 4), ("float64", 8))
}


@functools.cache
def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # In the small model an instruction can address its own constants, which saves a register load for each.
    model = {"reloc": "pic", "codemodel": "small"} if IS_X86 and "linux" in TRIPLE else {}
    return llvm.Target.from_triple(TRIPLE).create_target_machine(CPU, FEATURES, opt=2, jit=True, **model)

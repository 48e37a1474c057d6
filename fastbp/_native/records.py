"""Records and pointers that Python and kernels both read. Nothing here needs Numba."""

import ctypes
import inspect
from typing import TYPE_CHECKING, Any, Generic, NewType, Self, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
Address: TypeAlias = Any  # an integer; it may be assigned to any pointer field
NULL: Address = 0
ALIGNMENT = 64

if TYPE_CHECKING:
    Real: TypeAlias = float
    Int32: TypeAlias = int
    Byte: TypeAlias = int
    from _ctypes import _PyCStructType as _StructureClass
else:
    _StructureClass = type(ctypes.Structure)
    Real = NewType("Real", float)  # float32 or float64, whichever the kernel is compiled for
    Int32 = NewType("Int32", int)
    Byte = NewType("Byte", int)


class Pointer(Generic[T]):
    """The annotation of a raw pointer. In a kernel it can be indexed, offset and tested for null."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __add__(self, count: int) -> Self: ...


Reals: TypeAlias = Pointer[Real]
Doubles: TypeAlias = Pointer[float]
Ints: TypeAlias = Pointer[int]


class RecordClass(_StructureClass):
    """Lays a record out from its annotations: 8 bytes a field, and nested records in place."""

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        fields = [(name, _c_type(kind)) for name, kind in inspect.get_annotations(cls).items()]
        if fields:
            cls._fields_ = fields


def _c_type(annotation: Any) -> Any:
    if isinstance(annotation, RecordClass):
        return annotation
    return ctypes.c_double if annotation is float else ctypes.c_int64


class Record(ctypes.Structure, metaclass=RecordClass):
    """A C struct. A kernel holds it by reference, and `record[i]` is the i-th record from there."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> Self: ...


if TYPE_CHECKING:
    Ref: TypeAlias = T
else:
    Ref = Pointer  # a field that refers to a record kept elsewhere


def address_of(owner: Any) -> Address:
    """Where a NumPy array's or a ctypes object's memory starts. The caller keeps `owner` alive."""
    return owner.ctypes.data if isinstance(owner, np.ndarray) else ctypes.addressof(owner)


def offset_of(record: RecordClass, field: str) -> int:
    return getattr(record, field).offset


def aligned_zeros(count: int, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + size].view(dtype)

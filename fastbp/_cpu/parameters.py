"""Between the padded parameters and the caller's vector of them."""

from fastbp import _faults as faults
from fastbp._cpu.binding import attach, check_vector
from fastbp._cpu.sources import Source, read_number, write_number
from fastbp._native.bridge import Array, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Reals
from fastbp._native.system import is_finite, rounded, unset
from fastbp._tables import Model


@kernel
def export_vector(model: Model, numbers: Reals, out: Source) -> None:
    for index in range(model.parameter_count):
        write_number(out.kind, out.address + index * out.column_stride, numbers[model.places[index]])


@inline
def bind_parameters(model: Model, call: Call, argument: int, array: Array, source: Source, written: bool) -> int:
    code = check_vector(call, argument, array, model.parameter_count, written)
    if not code:
        attach(array, source, 0, 0)
    return code


@kernel
def import_vector(model: Model, call: Call, argument: int, numbers: Reals) -> int:
    """Read the call's first array into `numbers`, unless any of it is bad."""
    source = unset(Source)
    code = bind_parameters(model, call, argument, call.arrays[0], source, False)
    if code:
        return code
    for index in range(model.parameter_count):
        if not is_finite(rounded(read_number(source.kind, source.address + index * source.column_stride))):
            return refuse(call, faults.NOT_FINITE, argument, -1, -1, index)
    for index in range(model.parameter_count):
        numbers[model.places[index]] = read_number(source.kind, source.address + index * source.column_stride)
    return faults.OK


@kernel
def get_parameters(model: Model, call: Call) -> int:
    out = unset(Source)
    code = bind_parameters(model, call, faults.OUT, call.arrays[0], out, True)
    if not code:
        export_vector(model, model.weights, out)
    return code


@kernel
def set_parameters(model: Model, call: Call) -> int:
    code = import_vector(model, call, faults.PARAMETERS, model.weights)
    if not code:
        model.as_built = 0
    return code

"""Checks the shapes of a call's arrays, from Python or from `@njit`, and describes them as sources."""

from fastbp import _faults as faults
from fastbp._cpu.sources import Picks, Source, number_size
from fastbp._formulas.losses import CROSS_ENTROPY
from fastbp._native.bridge import ABSENT, FLOAT32, FLOAT64, UNREADABLE, Array, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Ints, Record
from fastbp._native.system import as_ints, larger, smaller
from fastbp._tables import Model


class Data(Record):
    x: Source
    y: Source
    weights: Source
    state: Source
    out: Source
    batched: int  # whether x has an axis of sequences
    sequences: int
    lengths: Ints  # null if every sequence is `longest` steps long
    longest: int
    total: int  # steps in all
    labels: int  # whether y holds class numbers
    is_scaled: int  # whether x and y are in scaled units already
    weight_factor: float


@inline
def length_of(data: Data, sequence: int) -> int:
    return data.lengths[sequence] if data.lengths else data.longest


@inline
def check_kind(call: Call, argument: int, array: Array, written: bool) -> int:
    if not written:
        code = faults.NOT_AN_ARRAY if (array.kind == ABSENT) | (array.kind == UNREADABLE) else faults.OK
    elif (array.kind != FLOAT32) & (array.kind != FLOAT64):
        code = faults.NOT_FLOATS
    else:
        code = faults.OK if array.writable else faults.READ_ONLY
    return refuse(call, code, argument, 0, 0, 0) if code else faults.OK


@inline
def attach(array: Array, source: Source, has_sequences: int, has_steps: int) -> int:
    """Describe an array whose leading axes are as told. Returns how many columns it has."""
    leading = has_sequences + has_steps
    source.kind, source.address, source.starts = array.kind, array.address, array.starts
    source.sequence_stride = array.axes[0].stride if has_sequences else 0
    source.step_stride = array.axes[has_sequences].stride if has_steps else 0
    source.column_stride = array.axes[leading].stride if array.ndim > leading else 0
    return array.axes[leading].size if array.ndim > leading else 1


@kernel
def _check_unusual_vector(call: Call, argument: int, array: Array, size: int, written: bool) -> int:
    code = check_kind(call, argument, array, written)
    if code:
        return code
    if array.ndim > 1 or (array.ndim == 0 and size != 1):
        return refuse(call, faults.NOT_A_VECTOR, argument, array.ndim, size, 0)
    count = array.axes.size if array.ndim else 1
    return faults.OK if count == size else refuse(call, faults.WRONG_LENGTH, argument, count, size, 0)


@inline
def check_vector(call: Call, argument: int, array: Array, size: int, written: bool) -> int:
    """One sample's numbers. A lone number may come without an axis."""
    is_float = array.kind == FLOAT32 or array.kind == FLOAT64
    if is_float and array.ndim == 1 and array.axes.size == size and (not written or array.writable):
        return faults.OK
    return _check_unusual_vector(call, argument, array, size, written)


@inline
def vector_in(array: Array) -> Picks:
    """Of an array that `check_vector` passed. A lone number's stride is not set, but is only ever multiplied by 0."""
    return Picks(array.kind, array.address, 0, as_ints(0), array.axes.stride)


@kernel
def bind_x(model: Model, call: Call, array: Array, data: Data) -> int:
    """Starts `data` afresh."""
    code = check_kind(call, faults.X, array, False)
    if code:
        return code
    if array.ndim == 0 or array.ndim > (3 if model.state_size else 2):
        return refuse(call, faults.X_AXES, faults.X, array.ndim, 0, 0)
    if array.ndim == 1 and model.inputs != 1:
        return refuse(call, faults.ONE_SAMPLE, faults.X, model.inputs, 0, 0)
    batched = 1 if array.ndim == 3 else 0
    columns = attach(array, data.x, batched, 1)
    if columns != model.inputs:
        return refuse(call, faults.X_COLUMNS, faults.X, columns, model.inputs, 0)

    data.y.kind = data.weights.kind = data.state.kind = data.out.kind = ABSENT
    data.batched, data.labels, data.is_scaled, data.weight_factor = batched, 0, 0, 1.0
    data.sequences = array.axes[0].size if batched else 1
    data.lengths, data.longest = array.lengths, array.axes[batched].size
    data.total = data.sequences * data.longest
    for sequence in range(data.sequences if data.lengths or model.last_only else 0):
        length = length_of(data, sequence)
        if model.last_only and not length:
            return refuse(call, faults.EMPTY_SEQUENCE, faults.X, sequence, 0, 0)
        if data.lengths:
            data.longest, data.total = larger(data.longest, length), data.total + length
    return faults.OK


@kernel
def _match_x(call: Call, argument: int, array: Array, data: Data, has_steps: int) -> int:
    """Whether the array's leading axes are x's."""
    if data.batched and array.axes[0].size != data.sequences:
        return refuse(call, faults.SEQUENCES, argument, array.axes[0].size, data.sequences, 0)
    if has_steps:
        for sequence in range(data.sequences if data.lengths or array.lengths else smaller(data.sequences, 1)):
            steps = array.lengths[sequence] if array.lengths else array.axes[data.batched].size
            if steps != length_of(data, sequence):
                code = faults.STEPS if data.batched else faults.ROWS
                return refuse(call, code, argument, steps, length_of(data, sequence), sequence)
    return faults.OK


@kernel
def bind_outputs(model: Model, call: Call, argument: int, array: Array, data: Data, loss: int) -> int:
    """Targets, deltas of the outputs, or `out`: whatever is shaped like the prediction."""
    written = argument == faults.OUT
    code = check_kind(call, argument, array, written)
    if code:
        return code
    has_steps = 0 if model.last_only else 1
    leading = data.batched + has_steps
    may_omit_axis = not written and (model.outputs == 1 or loss == CROSS_ENTROPY)
    if array.ndim != leading + 1 and not (may_omit_axis and array.ndim == leading):
        return refuse(call, faults.AXES, argument, array.ndim, leading + 1, 0)
    columns = attach(array, data.out if written else data.y, data.batched, has_steps)
    if array.ndim > leading and columns != model.outputs:
        return refuse(
            call, faults.CLASS_COLUMNS if loss == CROSS_ENTROPY else faults.COLUMNS, argument, columns, model.outputs, 0
        )
    if loss == CROSS_ENTROPY and array.ndim == leading:
        data.labels = 1
    return _match_x(call, argument, array, data, has_steps)


@kernel
def _bind_weights(model: Model, call: Call, array: Array, data: Data) -> int:
    code = check_kind(call, faults.WEIGHTS, array, False)
    if code:
        return code
    if not data.batched and model.state_size and (array.ndim == 0 or (array.ndim == 1 and array.axes[0].size == 1)):
        attach(array, data.weights, 0, 0)  # the one sequence's weight
        return faults.OK
    if array.ndim != 1 and array.ndim != data.batched + 1:
        return refuse(call, faults.AXES, faults.WEIGHTS, array.ndim, 1, 0)
    attach(array, data.weights, data.batched, array.ndim - data.batched)
    return _match_x(call, faults.WEIGHTS, array, data, array.ndim - data.batched)


@kernel
def bind_state(model: Model, call: Call, argument: int, array: Array, data: Data, written: bool) -> int:
    if array.kind == ABSENT:
        return faults.OK
    code = check_kind(call, argument, array, written)
    if code:
        return code
    if array.ndim != data.batched + 1:
        return refuse(call, faults.AXES, argument, array.ndim, data.batched + 1, 0)
    columns = attach(array, data.state, data.batched, 0)
    if columns != model.state_size:
        return refuse(call, faults.STATE_COLUMNS, argument, columns, model.state_size, 0)
    return _match_x(call, argument, array, data, 0)


@inline
def bind_examples(model: Model, call: Call, data: Data, loss: int, state_argument: int) -> int:
    """The call's first arrays are x, y, sample_weight, and `state` or `initial_state`."""
    code = bind_x(model, call, call.arrays[0], data)
    if not code:
        code = bind_outputs(model, call, faults.Y, call.arrays[1], data, loss)
    if not code and call.arrays[2].kind != ABSENT:
        code = _bind_weights(model, call, call.arrays[2], data)
    if not code and call.arrays[3].kind != ABSENT:
        code = bind_state(model, call, state_argument, call.arrays[3], data, state_argument == faults.STATE)
    return code


@inline
def _extent(array: Array) -> tuple[int, int]:
    low, high = array.address, array.address + number_size(array.kind)
    for axis in range(array.ndim):
        reach = (array.axes[axis].size - 1) * array.axes[axis].stride
        low, high = low + smaller(reach, 0), high + larger(reach, 0)
    return low, high


@inline
def would_overwrite_x(model: Model, data: Data, x: Array, out: Array) -> bool:
    """Whether writing one row of `out` could change a row of x that is yet to be read."""
    if x.starts or out.starts or not data.total:
        return False  # lists come from Python, which checks them
    (x_low, x_high), (out_low, out_high) = _extent(x), _extent(out)
    if x_high <= out_low or out_high <= x_low:
        return False
    reads, writes = data.x, data.out
    if reads.step_stride != writes.step_stride or reads.sequence_stride != writes.sequence_stride:
        return data.total > 1
    if reads.address == writes.address and reads.column_stride == writes.column_stride and x.kind == out.kind:
        return False
    if reads.column_stride < 0 or writes.column_stride < 0:
        return True
    # Columns of one table are safe: both rows lie within one of its rows.
    x_end = reads.address + larger(model.inputs * reads.column_stride, 4)
    out_end = writes.address + larger(model.outputs * writes.column_stride, 4)
    table_row = abs(reads.step_stride)
    if data.sequences > 1:
        table_row = smaller(table_row, abs(reads.sequence_stride))
    return larger(x_end, out_end) - smaller(reads.address, writes.address) > table_row

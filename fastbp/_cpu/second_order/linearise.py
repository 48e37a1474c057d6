"""The derivatives of one sample's outputs by every parameter, from the ordinary backward pass.

The sample is copied to one row for each output and each number of the state, and each row passes back a
delta of 1 from its own. The state's rows carry sensitivities forward in time, so the cost is linear in
a sequence's length and the memory constant.
"""

from fastbp._cpu.batch import copy_state
from fastbp._cpu.gather import move_states, read_inputs, read_targets
from fastbp._cpu.job import Job
from fastbp._cpu.layers import weight_gradients
from fastbp._cpu.matmul import multiply_panel
from fastbp._cpu.matrix import fill
from fastbp._cpu.passes import backward_rows, clear_carries, forward_rows
from fastbp._cpu.sources import Picks, Source, locate, own_kind, read_number, steps_from
from fastbp._cpu.team import no_team
from fastbp._cpu.time_loop import Steps
from fastbp._cpu.workspace import Rows, view
from fastbp._formulas.losses import GIVEN
from fastbp._native.bridge import FLOAT64
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Address, Ints, Reals, Record
from fastbp._native.system import (
    address,
    align,
    as_ints,
    as_reals,
    clear_bytes,
    copy_bytes,
    itemsize,
    padded,
    panel,
    smaller,
)
from fastbp._tables import NO_FLOOR, Model


class Probe(Record):
    count: int  # outputs and state
    stride: int  # of the matrices with a column for each parameter
    memory: Reals  # a workspace for `count` rows and their next states
    offsets: Ints
    gradient: Reals  # one row's, padded like the weights
    coupling: Reals  # ∂[outputs, next state] / ∂state
    slopes: Reals  # ∂[outputs, next state] / ∂parameters
    sensitivities: Reals  # ∂state / ∂parameters
    state: Source
    end: int  # of the memory taken so far


@inline
def take(probe: Probe, size: int) -> Address:
    probe.end += align(size)
    return probe.end - align(size)


@inline
def lay_out(probe: Probe, model: Model, stride: int, start: int) -> None:
    count = model.outputs + model.state_size
    probe.count, probe.stride, probe.end = count, stride, start
    probe.memory, probe.offsets = take(probe, 2 * count * model.width * itemsize()), take(probe, 3 * 8)
    probe.gradient = take(probe, model.size * itemsize())
    probe.coupling = take(probe, count * model.state_size * itemsize())
    probe.slopes = take(probe, count * stride * itemsize())
    probe.sensitivities = take(probe, model.state_size * stride * itemsize())
    probe.state.kind, probe.state.address, probe.state.column_stride = FLOAT64, take(probe, model.state_size * 8), 8


@kernel
def begin_sequence(job: Job, probe: Probe, sequence: int) -> None:
    model = job.model
    probe.offsets[0], probe.offsets[1], probe.offsets[2] = 0, probe.count, probe.count
    clear_bytes(probe.sensitivities, model.state_size * probe.stride * itemsize())
    clear_bytes(probe.state.address, model.state_size * 8)
    if job.data.state.kind:
        copy_state(job.data.state, sequence, probe.state, 0, model.state_size)


@inline
def _rows(probe: Probe, first: int, total: int, single: bool) -> Rows:
    return Rows(probe.memory, 2 * probe.count, first, total, single, False, 0, no_team())


@inline
def _repeated(source: Source, sequence: int, step: int) -> Picks:
    return Picks(source.kind, locate(source, sequence, step), 0, as_ints(0), source.column_stride)


@inline
def _seed(model: Model, rows: Rows) -> None:
    dy = view(rows, model.dy)
    fill(dy, 0.0)
    for output in range(model.outputs):
        dy.data[output * dy.stride + output] = 1.0
    clear_carries(model, rows)
    row = model.outputs
    for index in range(model.stage_count):
        carry = view(rows, model.stages[index].carry)
        for section in range(model.stages[index].sections):
            for unit in range(carry.columns):
                carry.data[row * carry.stride + section * padded(carry.columns) + unit], row = 1.0, row + 1


@inline
def _chain_through_state(model: Model, probe: Probe, rows: Rows) -> None:
    size, stride = model.state_size, probe.stride
    coupling = Picks(own_kind(), address(probe.coupling), size * itemsize(), as_ints(0), itemsize())
    move_states(model, coupling, rows, True)
    for first in range(0, stride, panel()):
        slopes = probe.slopes + first
        multiply_panel(
            probe.count, size, smaller(stride - first, panel()),
            probe.coupling, size, 1,
            probe.sensitivities + first, stride,
            slopes, stride,
            slopes, stride, NO_FLOOR,
        )  # fmt: skip
    copy_bytes(probe.slopes + model.outputs * stride, probe.sensitivities, size * stride * itemsize())


@kernel
def linearise(job: Job, probe: Probe, sequence: int, step: int) -> None:
    """Fill in the probe's slopes for one sample, or for the next step of the sequence in hand."""
    model, data = job.model, job.data
    rows, steps = _rows(probe, 0, probe.count, False), Steps(probe.offsets, 0, 1, True)
    read_inputs(model, _repeated(data.x, sequence, step), data.is_scaled, rows)
    y = steps_from(data.y, sequence, step)
    read_targets(model, y, job.loss, data.labels, data.is_scaled, _rows(probe, 0, 1, False))
    move_states(model, _repeated(probe.state, 0, 0), rows, False)
    forward_rows(model, model.whole, view(rows, model.x), rows, steps)
    move_states(model, _repeated(probe.state, 0, 0), _rows(probe, 0, 1, False), True)
    _seed(model, rows)
    backward_rows(model, model.whole, as_reals(0), rows, steps, GIVEN, False)
    gradient, places, parameters = probe.gradient, model.places, model.parameter_count
    for row in range(probe.count):
        weight_gradients(model, model.whole, _rows(probe, row, 1, True), gradient, False)
        slopes = probe.slopes + row * probe.stride
        for index in range(parameters):
            slopes[index] = gradient[places[index]]
        clear_bytes(slopes + parameters, (probe.stride - parameters) * itemsize())
    if model.state_size:
        _chain_through_state(model, probe, rows)


@inline
def residual_of(model: Model, probe: Probe, output: int) -> float:
    """Target less output, for the sample just linearised; NaN if the target is missing."""
    rows = _rows(probe, 0, 1, False)
    return view(rows, model.targets).data[output] - view(rows, model.y).data[output]


@inline
def weight_of(job: Job, sequence: int, step: int) -> float:
    weights = job.data.weights
    return read_number(weights.kind, locate(weights, sequence, step)) * job.data.weight_factor if weights.kind else 1.0

"""`observe`: learning from one sample at a time, in constant memory."""

from typing import Any

from fastbp import _faults as faults
from fastbp._cpu.batch import take_all_data, use_states
from fastbp._cpu.binding import Data, attach, check_vector, vector_in
from fastbp._cpu.gather import read_inputs, read_targets, write_outputs
from fastbp._cpu.layers import weight_gradients
from fastbp._cpu.learner import SLIDING, Learner, claim, forget_stream, refuse_plainly, unclaim
from fastbp._cpu.matrix import Matrix
from fastbp._cpu.optimize import learn, mean_factor, train
from fastbp._cpu.passes import backward, is_entropy, no_steps, score
from fastbp._cpu.sample_calls import forward_sample, run_with_scratch, sample_row, store_state
from fastbp._cpu.scan import IN_FULL, scan
from fastbp._cpu.schedule import advance_contexts
from fastbp._cpu.scratch import reserve
from fastbp._cpu.sources import Picks, Source, own_kind, read_number
from fastbp._cpu.workspace import Rows, one_row, view, whole_state
from fastbp._formulas.losses import CROSS_ENTROPY
from fastbp._native.bridge import ABSENT, FLOAT64, Array, Call
from fastbp._native.compiler import Kernel, inline, kernel, kernel_factory, primitive
from fastbp._native.emitter import Emitter, Value, Variable
from fastbp._native.records import NULL, Reals
from fastbp._native.system import (
    address,
    address_of_kernel,
    as_ints,
    as_reals,
    clear_bytes,
    copy_bytes,
    flush_denormals,
    is_finite,
    itemsize,
    larger,
    largest,
    local,
    padded,
    prefetch,
    restore_mode,
    size_of,
)
from fastbp._tables import Model


@primitive(bool)
def _keep(e: Emitter, row: Any, destination: Value, lowest: Value, highest: Value) -> Value:
    """Copy a row, and say whether all of it is within the bounds."""
    outside = Variable(e.integer(0))
    with e.loop(0, row.columns, e.lanes) as column:
        e.store(destination + column, values := e.load(row.data + column))
        outside.value |= e.bits((values >= lowest) & (values <= highest)) ^ (1 << e.lanes) - 1
    return outside.value == 0


@inline
def _keep_finite(row: Matrix, destination: Reals) -> bool:
    return _keep(row, destination, -largest(), largest())


@inline
def _has_label(learner: Learner, y: Array) -> bool:
    return learner.loss == CROSS_ENTROPY and (y.ndim == 0 or (y.axes.size == 1 and learner.model.outputs > 1))


@inline
def _check_shapes(learner: Learner, call: Call) -> int:
    model, y = learner.model, call.arrays[1]
    if not learner.stream.capacity:
        return refuse_plainly(call, faults.NEEDS_ALL_DATA if learner.searches else faults.NO_STREAM, 0)
    code = check_vector(call, faults.X, call.arrays[0], model.inputs, False)
    if not code:
        code = check_vector(call, faults.Y, y, 1 if _has_label(learner, y) else model.outputs, False)
    if not code and call.arrays[2].kind != ABSENT:
        code = check_vector(call, faults.OUT, call.arrays[2], model.outputs, True)
    return code


@kernel
def _scan_sample(learner: Learner, call: Call) -> int:
    sample = local(Data)
    attach(call.arrays[0], sample.x, 0, 0)
    attach(call.arrays[1], sample.y, 0, 0)
    sample.sequences, sample.longest, sample.total, sample.labels = 1, 1, 1, _has_label(learner, call.arrays[1])
    return scan(learner.model, call, sample, learner.loss, 0, 0, 0, IN_FULL)


@inline
def _take_sample(learner: Learner, call: Call, rows: Rows) -> int:
    """Read it into the workspace, and after the pending ones. Only an unusual sample gets the whole scan."""
    model, stream, y = learner.model, learner.stream, call.arrays[1]
    x = read_inputs(model, vector_in(call.arrays[0]), 0, rows)
    is_usual = _keep_finite(x, stream.x + stream.pending * padded(model.inputs))
    read_targets(model, vector_in(y), learner.loss, _has_label(learner, y), 0, rows)
    lowest, highest = (0.0, 1.0) if is_entropy(learner.loss) else (-largest(), largest())
    is_usual &= _keep(view(rows, model.targets), stream.y + stream.pending * padded(model.outputs), lowest, highest)
    if learner.loss == CROSS_ENTROPY:  # a class number that is out of range was read as NaN
        label = read_number(y.kind, y.address)
        is_usual = is_usual and _has_label(learner, y) and label == int(label)
    return faults.OK if is_usual else _scan_sample(learner, call)


@inline
def _next_state_is_finite(model: Model, rows: Rows) -> bool:
    for index in range(model.body.stop_stage):
        stage = model.stages[index]
        state = whole_state(one_row(rows.memory, rows.capacity, 1), stage, stage.state)
        if stage.sections and not _keep_finite(state, state.data):
            return False
    return True


@inline
def _describe_buffer(source: Source, rows: Reals, columns: int) -> None:
    source.kind, source.address, source.starts = own_kind(), address(rows), NULL
    source.step_stride, source.column_stride = padded(columns) * itemsize(), itemsize()


@inline
def _drop_pending(rows: Reals, columns: int, dropped: int, kept: int) -> None:
    copy_bytes(rows + dropped * padded(columns), rows, kept * padded(columns) * itemsize())


@kernel
def _learn_from_pending(learner: Learner, call: Call) -> int:
    """One update from a full buffer, whose last row is not yet counted as pending."""
    model, job, data, stream = learner.model, learner.job, learner.data, learner.stream
    count, state_bytes, job.goal = stream.capacity, model.state_size * 8, learner.goal
    code = reserve(call, job, 1 if model.state_size else count, count if model.state_size else 1, count, 1)
    if code:
        return code
    clear_bytes(data, size_of(Data))
    _describe_buffer(data.x, stream.x, model.inputs)
    _describe_buffer(data.y, stream.y, model.outputs)
    data.sequences, data.longest, data.total, data.is_scaled = 1, count, count, 1
    kept = count - learner.stride if learner.truncation == SLIDING else 0
    take_all_data(job, larger(learner.washout - (stream.seen + 1 - count), kept))
    if model.state_size:
        copy_bytes(stream.context, job.states.address, state_bytes)
        use_states(job.state_in, job.states)
        use_states(job.state_out, job.states)
        if learner.truncation == SLIDING:
            job.state_out.kind = ABSENT
    code = train(call, learner, job, True)
    if code:
        return code
    if learner.truncation == SLIDING:
        job.lanes.steps = learner.stride
        advance_contexts(job)
        _drop_pending(stream.x, model.inputs, learner.stride, kept)
        _drop_pending(stream.y, model.outputs, learner.stride, kept)
    copy_bytes(job.states.address, stream.context, state_bytes)
    stream.pending = kept
    return faults.OK


@kernel
def _learn_from_sample(learner: Learner, call: Call, memory: Reals) -> int:
    """At a batch size of 1 the prediction was the update's forward pass."""
    code, rows = reserve(call, learner.job, 1, 1, 1, 1), sample_row(memory, False)
    if code:
        return code
    backward(learner.model, learner.model.whole, as_reals(0), rows, no_steps(), learner.loss, False)
    weight_gradients(learner.model, learner.model.whole, rows, learner.job.gradient, False)
    return learn(call, learner, learner.job, True)


@inline
def _observe(learner: Learner, call: Call, memory: Reals, is_recurrent: bool) -> int:
    model, job, stream, rows = learner.model, learner.job, learner.stream, sample_row(memory, is_recurrent)
    code = _take_sample(learner, call, rows)
    if code:
        return code
    state, loss = Picks(FLOAT64, address(stream.state), 0, as_ints(0), 8), 0.0
    forward_sample(model, rows, state, is_recurrent, False)
    first_scored = larger(learner.washout, learner.length - learner.stride if learner.truncation == SLIDING else 0)
    if not is_recurrent or stream.seen >= first_scored:
        job.loss_sum, job.weight_sum, job.targets = score(model, rows, model.ones, learner.loss, True)
        loss = job.loss_sum * mean_factor(job) if job.targets else 0.0
    if not is_finite(loss) or (is_recurrent and not _next_state_is_finite(model, rows)):
        return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)

    if stream.pending + 1 < stream.capacity:
        stream.pending += 1
        # The next call's claim will wait for its stores.
        prefetch(stream.x + (stream.pending + 1) * padded(model.inputs))
        prefetch(stream.y + (stream.pending + 1) * padded(model.outputs))
    else:
        mode = flush_denormals()
        if stream.capacity == 1 and not (is_recurrent or learner.iterate):
            code = _learn_from_sample(learner, call, memory)
        else:
            code = _learn_from_pending(learner, call)
        restore_mode(mode)
        if code:
            return code
    if is_recurrent:
        store_state(model, rows, state)
    if call.arrays[2].kind:
        write_outputs(model, rows, vector_in(call.arrays[2]))
    stream.seen, call.value = stream.seen + 1, loss
    return faults.OK


@kernel_factory
def observe_for(is_recurrent: bool) -> Kernel[Any, int]:
    def observe_in(learner: Learner, call: Call, memory: Reals) -> int:
        return _observe(learner, call, memory, is_recurrent)

    variant = "_recurrent" * is_recurrent
    body = address_of_kernel(Kernel(observe_in, variant))

    def observe(learner: Learner, call: Call) -> int:
        """Takes x, y and out."""
        model, code = learner.model, _check_shapes(learner, call)
        if code:
            return code
        claimed = claim(model)
        if claimed < 0:
            return refuse_plainly(call, faults.BUSY, 0)
        code = run_with_scratch(body(), address(learner), call, model.width, is_recurrent)
        unclaim(model, claimed)
        return code

    return Kernel(observe, variant)


@kernel
def reset(learner: Learner, call: Call) -> int:
    model = learner.model
    claimed = claim(model)
    if claimed < 0:
        return refuse_plainly(call, faults.BUSY, 0)
    forget_stream(learner)
    unclaim(model, claimed)
    return faults.OK

"""`observe`: learning from one sample at a time, in constant memory."""

from typing import Any

from fastbp import _faults as faults
from fastbp._cpu.batch import take_all_data, use_states
from fastbp._cpu.binding import Data, bind_vector
from fastbp._cpu.gather import read_inputs, read_targets, write_outputs
from fastbp._cpu.layers import weight_gradients
from fastbp._cpu.learner import SLIDING, Learner, claim, forget_stream, refuse_plainly, unclaim
from fastbp._cpu.matrix import Matrix, copy
from fastbp._cpu.optimize import learn, mean_factor, train
from fastbp._cpu.passes import backward, is_entropy, no_steps, score
from fastbp._cpu.sample_calls import (
    Scratch,
    close_scratch,
    forward_sample,
    on_stack,
    open_scratch,
    store_state,
)
from fastbp._cpu.scan import scan
from fastbp._cpu.schedule import advance_contexts
from fastbp._cpu.scratch import reserve
from fastbp._cpu.sources import Source, own_kind, read_number, steps_from
from fastbp._cpu.workspace import Rows, one_row, view, whole_state
from fastbp._formulas.losses import CROSS_ENTROPY
from fastbp._native.bridge import ABSENT, FLOAT64, Call
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value, Variable
from fastbp._native.records import NULL, Reals
from fastbp._native.system import (
    address,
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
    stack_bytes,
    unset,
)
from fastbp._tables import Model


@primitive(bool)
def _all_within(e: Emitter, row: Any, lowest: Value, highest: Value) -> Value:
    outside = Variable(e.integer(0))
    with e.loop(0, row.columns, e.lanes) as column:
        values = e.load(row.data + column)
        outside.value += e.lanes - e.count((values >= lowest) & (values <= highest))
    return outside.value == 0


@inline
def _all_finite(row: Matrix) -> bool:
    return _all_within(row, -largest(), largest())


@inline
def _bind(learner: Learner, call: Call, sample: Data) -> int:
    model, y = learner.model, call.arrays[1]
    if not learner.stream.capacity:
        return refuse_plainly(call, faults.NEEDS_ALL_DATA if learner.searches else faults.NO_STREAM, 0)
    sample.labels = learner.loss == CROSS_ENTROPY and (y.ndim == 0 or (y.axes[0].size == 1 and model.outputs > 1))
    sample.is_scaled, sample.out.kind = 0, ABSENT
    code = bind_vector(call, faults.X, call.arrays[0], sample.x, model.inputs, False)
    if not code:
        code = bind_vector(call, faults.Y, y, sample.y, 1 if sample.labels else model.outputs, False)
    if not code and call.arrays[2].kind != ABSENT:
        code = bind_vector(call, faults.OUT, call.arrays[2], sample.out, model.outputs, True)
    return code


@inline
def _check_values(learner: Learner, call: Call, sample: Data, rows: Rows) -> int:
    """Only a sample that is unusual in some way gets the whole scan."""
    model, targets = learner.model, view(rows, learner.model.targets)
    if learner.loss == CROSS_ENTROPY:  # a class number that is out of range was read as NaN
        label = read_number(sample.y.kind, sample.y.address)
        is_usual = sample.labels != 0 and _all_finite(targets) and label == int(label)
    else:
        is_usual = _all_within(targets, 0.0, 1.0) if is_entropy(learner.loss) else _all_finite(targets)
    if is_usual and _all_finite(view(rows, model.x)):
        return faults.OK
    sample.batched, sample.sequences, sample.lengths, sample.longest, sample.total = 0, 1, NULL, 1, 1
    sample.weights.kind = ABSENT
    return scan(model, call, sample, learner.loss, 0, 0, 0, False)


@inline
def _next_state_is_finite(model: Model, rows: Rows) -> bool:
    for index in range(model.body.stop_stage):
        stage = model.stages[index]
        if stage.sections and not _all_finite(whole_state(one_row(rows.memory, rows.capacity, 1), stage, stage.state)):
            return False
    return True


@inline
def _describe_buffer(source: Source, rows: Reals, columns: int) -> None:
    source.kind, source.address, source.starts = own_kind(), address(rows), NULL
    source.step_stride, source.column_stride = padded(columns) * itemsize(), itemsize()


@inline
def _pending_row(rows: Reals, index: int, columns: int) -> Matrix:
    return Matrix(rows + index * padded(columns), 1, columns, 0)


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


@inline
def _learn_from_sample(learner: Learner, call: Call, rows: Rows) -> int:
    """At a batch size of 1 the prediction was the update's forward pass."""
    code = reserve(call, learner.job, 1, 1, 1, 1)
    if code:
        return code
    backward(learner.model, learner.model.whole, as_reals(0), rows, no_steps(), learner.loss, False)
    weight_gradients(learner.model, learner.model.whole, rows, learner.job.gradient, False)
    return learn(call, learner, learner.job, True)


@inline
def _observe(learner: Learner, call: Call, sample: Data, scratch: Scratch, rows: Rows) -> int:
    model, job, stream, state = learner.model, learner.job, learner.stream, local(Source)
    read_inputs(model, steps_from(sample.x, 0, 0), 0, rows)
    read_targets(model, sample, steps_from(sample.y, 0, 0), learner.loss, rows)
    code = _check_values(learner, call, sample, rows)
    if code:
        return code
    copy(view(rows, model.x), _pending_row(stream.x, stream.pending, model.inputs))
    copy(view(rows, model.targets), _pending_row(stream.y, stream.pending, model.outputs))

    state.kind, state.address, state.column_stride = FLOAT64, address(stream.state), 8
    forward_sample(model, scratch, rows, state, False)
    loss = 0.0
    if stream.seen >= larger(learner.washout, learner.length - learner.stride if learner.truncation == SLIDING else 0):
        job.loss_sum, job.weight_sum, job.targets = score(model, rows, model.ones, learner.loss, True)
        loss = job.loss_sum * mean_factor(job) if job.targets else 0.0
    if not (is_finite(loss) and _next_state_is_finite(model, rows)):
        return refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)

    if stream.pending + 1 < stream.capacity:
        stream.pending += 1
        # The next call's claim will wait for its stores.
        prefetch(_pending_row(stream.x, stream.pending + 1, model.inputs).data)
        prefetch(_pending_row(stream.y, stream.pending + 1, model.outputs).data)
    else:
        mode = flush_denormals()
        if stream.capacity == 1 and not (model.state_size or learner.iterate):
            code = _learn_from_sample(learner, call, rows)
        else:
            code = _learn_from_pending(learner, call)
        restore_mode(mode)
        if code:
            return code
    if model.state_size:
        store_state(model, rows, state)
    if sample.out.kind:
        write_outputs(model, rows, steps_from(sample.out, 0, 0))
    stream.seen, call.value = stream.seen + 1, loss
    return faults.OK


@kernel
def observe(learner: Learner, call: Call) -> int:
    """Takes x, y and out."""
    model, sample, scratch = learner.model, unset(Data), unset(Scratch)
    code = _bind(learner, call, sample)
    if code:
        return code
    rows = open_scratch(scratch, model, stack_bytes(on_stack(scratch, model, model.width)))
    if not rows.memory:
        return refuse_plainly(call, faults.TOO_LARGE, scratch.size // 10**6)
    claimed = claim(model)
    code = refuse_plainly(call, faults.BUSY, 0) if claimed < 0 else _observe(learner, call, sample, scratch, rows)
    unclaim(model, claimed)
    close_scratch(scratch)
    return code


@kernel
def reset(learner: Learner, call: Call) -> int:
    model = learner.model
    claimed = claim(model)
    if claimed < 0:
        return refuse_plainly(call, faults.BUSY, 0)
    forget_stream(learner)
    unclaim(model, claimed)
    return faults.OK

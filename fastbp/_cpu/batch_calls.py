"""The entries that take one batch: `predict`, `backward`, `evaluate`, `gradient`, `update` and `apply`."""

from fastbp import _faults as faults
from fastbp._cpu.batch import copy_state, differentiate, run_blocks, take_all_data, use_states
from fastbp._cpu.binding import (
    Data,
    attach,
    bind_examples,
    bind_outputs,
    bind_state,
    bind_x,
    would_overwrite_x,
)
from fastbp._cpu.cutting import all_cycles, choose_threads, pool_of
from fastbp._cpu.helpers import dismiss, hire
from fastbp._cpu.job import DIFFERENTIATE, EVALUATE, PREDICT, Job
from fastbp._cpu.learner import Learner, claim, refuse_plainly, unclaim
from fastbp._cpu.optimize import finish_gradient, mean_factor, take_step, train_on_threads
from fastbp._cpu.parameters import export_vector, import_vector
from fastbp._cpu.scan import IN_FULL, SKIM, check_values
from fastbp._cpu.scratch import release, reserve
from fastbp._cpu.sources import Source
from fastbp._formulas.losses import GIVEN
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.system import as_doubles, clear_bytes, flush_denormals, itemsize, larger, local, restore_mode, unset
from fastbp._tables import Model


@kernel
def _prepare(call: Call, job: Job, washout: int, passes: float) -> int:
    """Find scratch for all of the job's data as one batch, which starts from its state, to be run so often."""
    data, recurrent = job.data, job.model.state_size
    items, longest = larger(data.sequences if recurrent else data.total, 1), data.longest if recurrent else 1
    code = choose_threads(call, job, items, longest, data.total, passes)
    if not code:
        code = reserve(call, job, items, longest, data.total, job.wanted_threads)
    if not code:
        take_all_data(job, washout)
        if recurrent:
            use_states(job.state_in, data.state)
    return code


@inline
def _run(job: Job) -> None:
    mode, job.team = flush_denormals(), hire(pool_of(job), job.threads)
    run_blocks(job)
    job.team = dismiss(job.team)
    restore_mode(mode)


@inline
def bind_prediction(model: Model, call: Call, data: Data) -> int:
    """Check the shapes of x, out and state. It reads none of their numbers."""
    code = bind_x(model, call, call.arrays[0], data)
    if not code:
        code = bind_outputs(model, call, faults.OUT, call.arrays[1], data, GIVEN)
    if not code:
        code = bind_state(model, call, faults.STATE, call.arrays[2], data, True)
    if not code and would_overwrite_x(model, data, call.arrays[0], call.arrays[1]):
        code = refuse_plainly(call, faults.OVERLAP, 0)
    return code


@kernel
def predict(model: Model, call: Call) -> int:
    """Takes x, out and state."""
    job, data = local(Job), unset(Data)
    job.model, job.data, job.goal = model, data, PREDICT
    code = bind_prediction(model, call, data)
    if not code:
        code = _prepare(call, job, 0, 1.0)
    if not code:
        use_states(job.state_out, data.state)
        _run(job)
    release(job)
    return code


@kernel
def backward(model: Model, call: Call) -> int:
    """Takes x and dy, and fresh arrays for the gradient and dx."""
    job, data, gradient = local(Job), unset(Data), unset(Source)
    job.model, job.data, job.goal, job.loss = model, data, DIFFERENTIATE, GIVEN
    code = bind_x(model, call, call.arrays[0], data)
    if not code:
        code = bind_outputs(model, call, faults.DY, call.arrays[1], data, GIVEN)
    if not code:
        code = _prepare(call, job, 0, 1.0)
    if not code:
        attach(call.arrays[2], gradient, 0, 0)
        attach(call.arrays[3], data.out, data.batched, 1)
        clear_bytes(job.gradient, model.size * itemsize())
        _run(job)
        export_vector(model, job.gradient, gradient)
    release(job)
    return code


@inline
def prepare_to_evaluate(learner: Learner, call: Call, job: Job, passes: float) -> int:
    job.model, job.goal, job.loss = learner.model, EVALUATE, learner.loss
    return _prepare(call, job, learner.washout, passes)


@inline
def take_held_out(learner: Learner, call: Call, job: Job, passes: float, is_checked: bool) -> int:
    """Check x, y, sample_weight and initial_state, and make them the batch that a job evaluates."""
    model, data = learner.model, job.data
    code = bind_examples(model, call, data, learner.loss, faults.INITIAL_STATE)
    if not code:
        code = prepare_to_evaluate(learner, call, job, passes)
    if code or is_checked:
        return code
    code = check_values(model, call, data, learner.loss, learner.washout, faults.INITIAL_STATE, IN_FULL)
    return code if code or call.value else refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)


@kernel
def evaluate(learner: Learner, call: Call) -> int:
    """Takes x, y, sample_weight and initial_state."""
    job = local(Job)
    job.data = unset(Data)
    code = take_held_out(learner, call, job, 1.0, False)
    if not code:
        _run(job)
        call.value = job.loss_sum * mean_factor(job)
    release(job)
    return code


@inline
def _export_gradient(learner: Learner, call: Call) -> None:
    job, out = learner.job, unset(Source)
    differentiate(job)
    call.value = 0.0
    if job.weight_sum == 0.0:
        clear_bytes(job.gradient, job.model.size * itemsize())
    else:
        call.value = job.loss_sum * mean_factor(job) + finish_gradient(job, mean_factor(job), learner.l2).penalty
    attach(call.arrays[4], out, 0, 0)
    export_vector(job.model, job.gradient, out)


@inline
def _states_are_finite(job: Job) -> bool:
    total = 0.0
    for index in range(job.count * job.model.state_size):
        total += 0.0 * as_doubles(job.states.address)[index]
    return total == 0.0


@inline
def _train_on_bound_batch(learner: Learner, call: Call) -> int:
    model, job, data, is_update = learner.model, learner.job, learner.data, not call.arrays[4].kind
    washout = 0 if data.state.kind else learner.washout  # a state in mid-sequence is already past it
    has_state, skims = data.state.kind != 0 and model.state_size != 0, is_update and not learner.iterate
    code = _prepare(call, job, washout, 1.0)
    if not code:
        code = check_values(model, call, data, learner.loss, washout, faults.STATE, SKIM if skims else IN_FULL)
    if code:
        return code
    if has_state:
        use_states(job.state_out, job.states)  # the caller's state changes only if all goes well
    else:
        job.state_out.kind = 0
    mode = flush_denormals()
    if is_update:
        code = train_on_threads(call, learner, job, True, job.threads, all_cycles(job) if job.threads > 1 else 0.0)
    else:
        job.team = hire(pool_of(job), job.threads)
        _export_gradient(learner, call)
    job.team = dismiss(job.team)
    restore_mode(mode)
    if skims and (code or job.weight_sum == 0.0):  # nothing has changed, and bad data may be why
        fault = check_values(model, call, data, learner.loss, washout, faults.STATE, IN_FULL)
        code, call.value = fault if fault else code, 0.0
    if has_state and not code and job.weight_sum == 0.0 and not _states_are_finite(job):  # or the loss would tell
        code = refuse_plainly(call, faults.DIVERGED, learner.progress.updates + 1)
    for sequence in range(data.sequences if has_state and not code else 0):
        copy_state(job.states, sequence, data.state, sequence, model.state_size)
    return code


@kernel
def train_on_batch(learner: Learner, call: Call) -> int:
    """Takes x, y, sample_weight and state. Given a fresh array for the gradient too, it makes no update."""
    model, job = learner.model, learner.job
    claimed = claim(model)
    if claimed < 0:
        return refuse_plainly(call, faults.BUSY, 0)
    job.goal, job.is_evaluated = DIFFERENTIATE if call.arrays[4].kind else learner.goal, 0
    code = bind_examples(model, call, learner.data, learner.loss, faults.STATE)
    if not code:
        code = _train_on_bound_batch(learner, call)
    unclaim(model, claimed)
    return code


@kernel
def apply(learner: Learner, call: Call) -> int:
    """Takes a gradient."""
    model, job = learner.model, learner.job
    if learner.iterate:
        return refuse_plainly(call, faults.NEEDS_DATA, 0)
    claimed = claim(model)
    if claimed < 0:
        return refuse_plainly(call, faults.BUSY, 0)
    code = faults.OK if job.reserved_items else reserve(call, job, 1, 1, 1, 1)
    if not code:
        clear_bytes(job.gradient, model.size * itemsize())
        code = import_vector(model, call, faults.GRADIENT, job.gradient)
    if not code:
        mode, call.value = flush_denormals(), 0.0
        code = take_step(call, learner, job, 1.0, 0.0, True)
        restore_mode(mode)
    unclaim(model, claimed)
    return code

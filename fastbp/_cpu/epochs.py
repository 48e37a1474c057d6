"""The compiled loop of `fit`. It pauses between updates, for Python to handle Ctrl-C and the clock."""

from fastbp import _faults as faults
from fastbp._cpu.binding import Data, bind_examples, length_of
from fastbp._cpu.job import CYCLES_PER_WAITING_THREAD, DIFFERENTIATE, Job, ask_for_team, cycles, reserve
from fastbp._cpu.learner import SLIDING, WHOLE, WINDOWS, Learner, Progress, refuse_plainly
from fastbp._cpu.optimize import back_up, train
from fastbp._cpu.scan import check_state, scan
from fastbp._cpu.schedule import begin_sequences, next_windows, put_in_order, windows_in
from fastbp._formulas.losses import SSE
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Doubles, Record, Ref
from fastbp._native.system import copy_bytes, flush_denormals, restore_mode, size_of, smaller

UPDATE_OVERHEAD = 400.0  # cycles
MOST_REDRAWS = 64  # for each step of a window; an epoch meets any one target at least about once in `length` tries


class Run(Record):
    learner: Ref[Learner]
    job: Job
    data: Data
    items: int  # samples, sequences or windows in an epoch
    batch_size: int
    epoch_cycles: float
    weight_factor: float  # what scanning the data found; if it is known, the data is not scanned again
    # Set by Python.
    shuffle: int
    target_loss: float
    budget: float  # cycles of work before the next pause
    epochs_wanted: int  # before the next pause
    losses: Doubles  # of the epochs that end before it
    epochs_ended: int
    # The epoch in hand.
    place: int  # the first item that no batch has taken, or 0 between epochs
    at_start: Progress
    loss_sum: float
    weight_sum: float
    redraws: int


@kernel
def begin_run(run: Run, call: Call) -> int:
    """Check the data and reserve scratch, for as many threads as `run.job.threads` says, or else ask."""
    learner, job, data, model = run.learner, run.job, run.data, run.learner.model
    code = bind_examples(model, call, data, learner.loss, faults.INITIAL_STATE)
    if code:
        return code
    run.items = data.sequences if model.state_size else data.total
    longest = data.longest if model.state_size else 1
    if learner.truncation != WHOLE:
        longest = smaller(longest, learner.length)
    if learner.truncation == WINDOWS:
        run.items = 0
        for sequence in range(data.sequences):
            run.items += windows_in(learner, length_of(data, sequence))
    if not run.items or not data.total:
        return refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)

    job.model, job.data, job.goal, job.loss = model, data, learner.goal, learner.loss
    job.row_cycles, job.row_threads = learner.job.row_cycles, learner.job.row_threads
    run.batch_size = smaller(learner.batch_size, run.items)
    most_rows = 2.0**62 if learner.truncation == WINDOWS else float(data.total)  # windows may overlap
    rows = int(smaller(float(run.batch_size) * longest, most_rows))
    run.epoch_cycles = cycles(model, data.total, DIFFERENTIATE) + data.total * job.row_cycles
    window = learner.length if learner.truncation == SLIDING else 0
    code = ask_for_team(call, job, run.batch_size, longest, rows, CYCLES_PER_WAITING_THREAD)
    if not code:
        code = reserve(call, job, run.batch_size, longest, rows, job.threads)
    if code or run.weight_factor:
        data.weight_factor = run.weight_factor
        return code
    code = check_state(model, call, data, faults.INITIAL_STATE)
    if not code:
        code = scan(model, call, data, learner.loss, learner.washout, window, learner.stride)
    if not code and not call.value:
        return refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)
    run.weight_factor = data.weight_factor
    return code


@inline
def _begin_epoch(run: Run) -> None:
    learner = run.learner
    if learner.iterate:
        back_up(learner, False)
    copy_bytes(learner.progress, run.at_start, size_of(Progress))
    run.loss_sum = run.weight_sum = 0.0
    if run.job.order:
        put_in_order(learner, run.job, run.job.order, run.items, run.shuffle)


@inline
def _begin_batch(run: Run) -> None:
    job = run.job
    job.first, job.count = run.place, smaller(run.batch_size, run.items - run.place)
    run.place += job.count
    if job.model.state_size:
        begin_sequences(run.learner, job)


@inline
def _train(run: Run, call: Call) -> int:
    learner, job, model = run.learner, run.job, run.job.model
    while run.budget > 0.0:
        if not job.count:
            if not run.place:
                _begin_epoch(run)
            _begin_batch(run)
        # An undoable step makes the epoch's backup as it goes, which saves a pass over the weights.
        undoable = not learner.iterate and learner.progress.updates == run.at_start.updates
        code = train(call, learner, job, undoable)
        if code == faults.DIVERGED:
            if not undoable:
                back_up(learner, True)
            copy_bytes(run.at_start, learner.progress, size_of(Progress))
        if code:
            return code
        run.loss_sum += job.loss_sum
        run.weight_sum += job.weight_sum

        rows = 0 if model.state_size else job.count
        if model.state_size:
            for index in range(job.count):
                rows += job.lanes[index].steps
            next_windows(learner, job)
        else:
            job.count = 0
        run.budget -= cycles(model, rows, DIFFERENTIATE) + rows * job.row_cycles + UPDATE_OVERHEAD

        if run.place == run.items and not job.count:
            if not run.weight_sum and learner.truncation == WINDOWS and run.redraws < MOST_REDRAWS * learner.length:
                run.place, run.redraws = 0, run.redraws + 1  # the windows missed every target, so this was no epoch
                continue
            run.redraws = 0
            loss = run.loss_sum if job.loss == SSE else run.loss_sum / run.weight_sum
            run.losses[run.epochs_ended], run.place = loss, 0
            run.epochs_ended += 1
            if run.epochs_ended == run.epochs_wanted or loss <= run.target_loss or job.has_converged:
                break
    return faults.OK


@kernel
def continue_run(run: Run, call: Call) -> int:
    run.job.team, run.epochs_ended = call.team, 0
    run.job.is_evaluated = 0  # a callback may have changed the weights
    mode = flush_denormals()
    code = _train(run, call)
    restore_mode(mode)
    return code

"""One call of `fit` as data: its checks, its memory, and the rules that stop it."""

import math

from fastbp import _faults as faults
from fastbp._cpu.batch import take_all_data
from fastbp._cpu.binding import Data, bind_examples, length_of
from fastbp._cpu.job import (
    CYCLES_PER_NEW_THREAD,
    CYCLES_PER_WAITING_THREAD,
    DIFFERENTIATE,
    EVALUATE,
    Job,
    ask_for_team,
    cycles,
    release,
    reserve,
)
from fastbp._cpu.learner import SLIDING, WHOLE, WINDOWS, Learner, Progress, claim, refuse_plainly, unclaim
from fastbp._cpu.optimize import copy_learnt
from fastbp._cpu.scan import check_state, check_values, scan
from fastbp._cpu.schedule import windows_in
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import NULL, Doubles, Record, Ref
from fastbp._native.system import address, allocate, as_doubles, copy_bytes, free, size_of, smaller

STOP_REASONS = (None, "epochs", "target_loss", "patience", "converged", "diverged")
GOING_ON, EPOCHS, TARGET_LOSS, PATIENCE, CONVERGED, DIVERGED = range(len(STOP_REASONS))


class Orders(Record):
    """What the caller asked for."""

    epochs: int  # that are left
    shuffle: int
    target_loss: float
    patience: int  # or 0
    data: Data
    validation: Data  # its x is absent if there is none


class Run(Record):
    learner: Ref[Learner]
    claimed: int  # what `claim` returned
    orders: Orders
    job: Job
    judge: Job  # evaluates the validation data
    items: int  # samples, sequences or windows in an epoch
    batch_size: int
    epoch_cycles: float
    weight_factor: float  # what scanning the data found; if it is known, the data is not scanned again
    # The slice in hand.
    python_closes_epochs: int  # because the validation data is on a GPU, or is worth threads of its own
    pause_at: float  # by the clock
    work: float  # cycles done in it, roughly
    epochs_wanted: int  # before the next pause
    losses: Doubles  # of the epochs that end before it, each followed by its validation loss
    epochs_ended: int
    # The epoch in hand.
    place: int  # the first item that no batch has taken, or 0 between epochs
    at_start: Progress
    loss_sum: float
    weight_sum: float
    redraws: int
    # The best epoch, under patience.
    best: int  # room for what was learnt by then
    at_best: Progress
    best_loss: float
    epochs_since_best: int
    stop_reason: int


@kernel
def claim_run(run: Run, call: Call) -> int:
    """Keep other threads from training the network until `end_run`."""
    run.claimed = claim(run.learner.model)
    return refuse_plainly(call, faults.BUSY, 0) if run.claimed < 0 else faults.OK


@inline
def _needs_order(run: Run) -> bool:
    learner = run.learner
    has_choice = run.orders.data.sequences > 1 if learner.model.state_size else run.items > run.batch_size
    is_random = run.orders.shuffle != 0 or learner.truncation == WINDOWS
    return has_choice and is_random and not learner.searches  # a search must sum every loss in the same order


@kernel
def open_run(run: Run, call: Call) -> int:
    """Reserve memory for data that is bound, and for as many threads as `run.job.threads` says, or else ask."""
    learner, job, data, model = run.learner, run.job, run.orders.data, run.learner.model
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
    run.batch_size, run.best_loss = smaller(learner.batch_size, run.items), math.inf
    run.stop_reason = GOING_ON if run.orders.epochs else EPOCHS
    most_rows = 2.0**62 if learner.truncation == WINDOWS else float(data.total)  # windows may overlap
    rows = int(smaller(float(run.batch_size) * longest, most_rows))
    run.epoch_cycles = cycles(model, data.total, DIFFERENTIATE) + data.total * job.row_cycles
    code = ask_for_team(call, job, run.batch_size, longest, rows, CYCLES_PER_WAITING_THREAD)
    if not code:
        code = reserve(call, job, run.batch_size, longest, rows, job.threads)
    if code:
        return code
    order_size = 8 * run.items if _needs_order(run) else 0
    best_size = learner.learnt_size if run.orders.patience else 0
    job.order = allocate(order_size) if 0 < order_size <= model.memory_limit else NULL
    run.best = allocate(best_size) if best_size else 0
    if (order_size and not job.order) or (best_size and not run.best):
        return refuse_plainly(call, faults.TOO_LARGE, (order_size + best_size) // 10**6)
    return faults.OK


@kernel
def begin_run(run: Run, call: Call) -> int:
    """Takes x, y, sample_weight and initial_state. Whatever it returns, `end_run` must follow."""
    learner, data, model = run.learner, run.orders.data, run.learner.model
    code = bind_examples(model, call, data, learner.loss, faults.INITIAL_STATE)
    if not code:
        code = open_run(run, call)
    if code or run.weight_factor:
        data.weight_factor = run.weight_factor
        return code
    code = check_state(model, call, data, faults.INITIAL_STATE)
    if not code:
        window = learner.length if learner.truncation == SLIDING else 0
        code = scan(model, call, data, learner.loss, learner.washout, window, learner.stride)
    if not code and not call.value:
        return refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)
    run.weight_factor = data.weight_factor
    return code


@kernel
def open_validation(run: Run, call: Call) -> int:
    """Reserve memory for validation data that is bound, unless it is worth threads of its own."""
    learner, judge, data, model = run.learner, run.judge, run.orders.validation, run.learner.model
    judge.model, judge.data, judge.goal, judge.loss = model, data, EVALUATE, learner.loss
    items, longest = (data.sequences, data.longest) if model.state_size else (data.total, 1)
    code = ask_for_team(call, judge, items, longest, data.total, CYCLES_PER_NEW_THREAD)
    if not code:
        code = reserve(call, judge, items, longest, data.total, 1)
    if not code:
        take_all_data(judge, learner.washout)
    return code


@kernel
def add_validation(run: Run, call: Call) -> int:
    """Takes what `begin_run` does."""
    learner, data = run.learner, run.orders.validation
    code = bind_examples(learner.model, call, data, learner.loss, faults.INITIAL_STATE)
    if not code:
        code = check_values(learner.model, call, data, learner.loss, learner.washout, faults.INITIAL_STATE)
    if not code and not call.value:
        code = refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)
    return code if code else open_validation(run, call)


@inline
def _copy_best(run: Run, restoring: bool) -> None:
    live, kept = run.learner.progress, run.at_best
    copy_learnt(run.learner, run.best, restoring)
    copy_bytes(kept if restoring else live, live if restoring else kept, size_of(Progress))


@kernel
def close_epoch(run: Run, loss: float, validation_loss: float) -> None:
    """Keep the epoch if it is the best, and apply the stopping rules."""
    orders = run.orders
    orders.epochs, run.epochs_since_best = orders.epochs - 1, run.epochs_since_best + 1
    if orders.patience and validation_loss < run.best_loss:
        run.best_loss, run.epochs_since_best = validation_loss, 0
        _copy_best(run, False)
    if loss <= orders.target_loss:
        run.stop_reason = TARGET_LOSS
    elif 0 < orders.patience <= run.epochs_since_best:
        run.stop_reason = PATIENCE
    elif run.job.has_converged:
        run.stop_reason = CONVERGED
    elif not orders.epochs:
        run.stop_reason = EPOCHS


@kernel
def close_epoch_for_python(run: Run, call: Call) -> int:
    """Takes the two losses, as floats."""
    close_epoch(run, as_doubles(call.arrays[0].address)[0], as_doubles(call.arrays[1].address)[0])
    return faults.OK


@kernel
def end_run(run: Run, call: Call) -> int:
    """Go back to the best epoch, if one was kept, and give up the run's memory and its claim."""
    if run.best and run.best_loss < math.inf:
        _copy_best(run, True)
    free(run.best)
    free(address(run.job.order))
    unclaim(run.learner.model, run.claimed)
    run.best, run.job.order, run.claimed = 0, NULL, 0
    release(run.judge)
    return release(run.job)

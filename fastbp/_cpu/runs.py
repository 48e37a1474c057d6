"""One call of `fit` as data: its checks, its memory, and the rules that stop it."""

import math

from fastbp import _faults as faults
from fastbp._cpu.batch_calls import take_held_out
from fastbp._cpu.binding import Data, bind_examples, length_of
from fastbp._cpu.cutting import all_cycles, choose_threads, update_cycles
from fastbp._cpu.job import Job
from fastbp._cpu.learner import (
    SLIDING,
    WHOLE,
    WINDOWS,
    Learner,
    Progress,
    claim,
    forget_stream,
    refuse_plainly,
    unclaim,
)
from fastbp._cpu.optimize import back_up, copy_learnt
from fastbp._cpu.scan import IN_FULL, SKIM, SKIM_COMPLETE, check_state, scan
from fastbp._cpu.schedule import windows_in
from fastbp._cpu.scratch import grow, release, reserve
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import NULL, Doubles, Record, Ref
from fastbp._native.system import as_doubles, copy_bytes, size_of, smaller

STOP_REASONS = (None, "epochs", "target_loss", "patience", "converged", "diverged")
GOING_ON, EPOCHS, TARGET_LOSS, PATIENCE, CONVERGED, DIVERGED = range(len(STOP_REASONS))


class Orders(Record):
    """What the caller asked for."""

    epochs: int  # that are left
    shuffle: int
    target_loss: float
    patience: int  # or 0
    may_skim: int  # a slice is sure to follow, to finish the check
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
    update_cycles: float
    epoch_cycles: float
    weight_factor: float  # what scanning the data found; if it is known, the data is not scanned again
    was_checked: int  # so the validation data is not scanned again either
    is_skimmed: int  # the first epoch has yet to show that the data is sound
    was_as_built: int
    # The slice in hand.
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
    if run.claimed < 0:
        return refuse_plainly(call, faults.BUSY, 0)
    run.job.backup = run.learner.job.rooms.backup  # a new one each time would have to be paged in
    return faults.OK


@inline
def _needs_order(run: Run) -> bool:
    learner = run.learner
    has_choice = run.orders.data.sequences > 1 if learner.model.state_size else run.items > run.batch_size
    is_random = run.orders.shuffle != 0 or learner.truncation == WINDOWS
    return has_choice and is_random and not learner.searches  # a search must sum every loss in the same order


@kernel
def open_run(run: Run, call: Call) -> int:
    """Reserve memory for data that is bound."""
    learner, job, data, model = run.learner, run.job, run.orders.data, run.learner.model
    is_sliding = learner.truncation == SLIDING and data.longest > learner.length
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
    job.backup, job.backup_size = job.backup if job.backup else job.rooms.backup, learner.job.backup_size
    run.batch_size, run.best_loss = smaller(learner.batch_size, run.items), math.inf
    run.stop_reason = GOING_ON if run.orders.epochs else EPOCHS
    most_rows = 2.0**62 if learner.truncation == WINDOWS else float(data.total)  # windows may overlap
    rows = int(smaller(float(run.batch_size) * longest, most_rows))
    run.update_cycles = update_cycles(job, rows)
    updates = data.total / rows * (longest / learner.stride if is_sliding else 1.0)
    run.epoch_cycles = run.update_cycles * updates
    code = choose_threads(call, job, run.batch_size, longest, rows, updates * run.orders.epochs)
    if not code:
        code = reserve(call, job, run.batch_size, longest, rows, job.wanted_threads)
    if code:
        return code
    order_size = 8 * run.items if _needs_order(run) else 0
    best_size = learner.learnt_size if run.orders.patience else 0
    code = grow(call, job, job.rooms.order, order_size)
    if not code:
        code = grow(call, job, job.rooms.best, best_size)
    if not code:
        job.order, run.best = job.rooms.order.start if order_size else NULL, job.rooms.best.start if best_size else 0
    return code


@kernel
def _scan(run: Run, call: Call, skims: int) -> int:
    learner = run.learner
    window = learner.length if learner.truncation == SLIDING else 0
    code = scan(learner.model, call, run.orders.data, learner.loss, learner.washout, window, learner.stride, skims)
    return code if code or call.value else refuse_plainly(call, faults.NOTHING_TO_SCORE, 0)


@kernel
def begin_run(run: Run, call: Call) -> int:
    """Takes x, y, sample_weight and initial_state. Whatever it returns, `end_run` must follow."""
    learner, data, model = run.learner, run.orders.data, run.learner.model
    run.was_checked, run.was_as_built = run.weight_factor != 0.0, model.as_built
    meets_every_number = run.orders.epochs != 0 and not learner.iterate and learner.truncation != WINDOWS
    run.is_skimmed = meets_every_number and run.orders.may_skim != 0 and not run.was_checked
    code = bind_examples(model, call, data, learner.loss, faults.INITIAL_STATE)
    if not code:
        code = open_run(run, call)
    if code or run.was_checked:
        data.weight_factor = run.weight_factor
        return code
    code = check_state(model, call, data, faults.INITIAL_STATE)
    if not code:
        code = _scan(run, call, (SKIM if model.state_size else SKIM_COMPLETE) if run.is_skimmed else IN_FULL)
    run.weight_factor = data.weight_factor
    return code


@kernel
def vouch_for_data(run: Run, call: Call, is_proven: bool) -> int:
    """Finish with data that was only skimmed. If it is bad, or was weighed wrongly, go back to the start."""
    learner, run.is_skimmed = run.learner, 0
    code = faults.OK if is_proven else _scan(run, call, IN_FULL)
    if code or run.orders.data.weight_factor != run.weight_factor:
        undo_epoch(run)
        learner.model.as_built, run.weight_factor = run.was_as_built, run.orders.data.weight_factor
        run.place = run.job.count = 0
    if not code:
        forget_stream(learner)
    return code


@inline
def undo_epoch(run: Run) -> None:
    learner = run.learner
    if learner.iterate or learner.progress.updates != run.at_start.updates:  # or there is no backup, and no need
        back_up(learner, run.job, True)
    copy_bytes(run.at_start, learner.progress, size_of(Progress))


@kernel
def add_validation(run: Run, call: Call) -> int:
    """Takes what `begin_run` does."""
    run.judge.data = run.orders.validation
    code = take_held_out(run.learner, call, run.judge, run.orders.epochs, run.was_checked != 0)
    run.epoch_cycles += 0.0 if code else all_cycles(run.judge)
    return code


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
    """For an epoch on a GPU. Takes the two losses, as floats."""
    close_epoch(run, as_doubles(call.arrays[0].address)[0], as_doubles(call.arrays[1].address)[0])
    return faults.OK


@kernel
def close_run(run: Run) -> None:
    """Go back to the best epoch, if one was kept, and give up the claim."""
    if run.best and run.best_loss < math.inf:
        _copy_best(run, True)
    unclaim(run.learner.model, run.claimed)
    run.best, run.claimed = 0, 0


@kernel
def end_run(run: Run, call: Call) -> int:
    if run.learner:
        close_run(run)
    release(run.judge)
    return release(run.job)

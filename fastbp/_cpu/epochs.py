"""The compiled loop of `fit`. It pauses between updates, for Python to handle Ctrl-C and the clock."""

import math

from fastbp import _faults as faults
from fastbp._cpu.batch import run_blocks
from fastbp._cpu.cutting import all_cycles, pool_of, update_cycles
from fastbp._cpu.helpers import affordable_threads, dismiss, hire
from fastbp._cpu.job import Job
from fastbp._cpu.learner import WINDOWS, Progress
from fastbp._cpu.optimize import back_up, mean_factor, train_on_threads
from fastbp._cpu.runs import Run, close_epoch, undo_epoch, vouch_for_data
from fastbp._cpu.schedule import begin_sequences, next_windows, put_in_order
from fastbp._formulas.losses import CROSS_ENTROPY, SSE
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.system import clock, copy_bytes, flush_denormals, restore_mode, size_of, smaller

CYCLES_PER_LOOK = 100_000.0  # at the clock
MOST_REDRAWS = 64  # for each step of a window; an epoch meets any one target at least about once in `length` tries


@inline
def _begin_epoch(run: Run) -> None:
    learner = run.learner
    if learner.iterate:
        back_up(learner, run.job, False)
    copy_bytes(learner.progress, run.at_start, size_of(Progress))
    run.loss_sum = run.weight_sum = 0.0
    if run.job.order:
        put_in_order(learner, run.job, run.job.order, run.items, run.orders.shuffle)


@inline
def _begin_batch(run: Run) -> None:
    job = run.job
    job.first, job.count = run.place, smaller(run.batch_size, run.items - run.place)
    run.place += job.count
    if job.model.state_size:
        begin_sequences(run.learner, job)


@inline
def _rows_in_hand(job: Job) -> int:
    rows = 0 if job.model.state_size else job.count
    for index in range(job.count if job.model.state_size else 0):
        rows += job.lanes[index].steps
    return rows


@inline
def _calls_for_scan(job: Job) -> bool:
    """Whether the batch proved nothing about its numbers, or lacked targets that the mean weight counted on."""
    if job.data.weights.kind and not job.model.state_size and job.loss != CROSS_ENTROPY:
        return job.weight_sum == 0.0 or job.targets != job.count * job.model.outputs
    return job.weight_sum == 0.0


@inline
def _threads_for(job: Job, cycles: float) -> int:
    return affordable_threads(pool_of(job), job.threads, cycles) if job.threads > 1 else 1


@inline
def _validate(run: Run) -> float:
    judge, run.job.team = run.judge, dismiss(run.job.team)  # its helpers go over to the judge
    judge.team = hire(pool_of(judge), _threads_for(judge, all_cycles(judge)))
    run_blocks(judge)
    judge.team, run.work = dismiss(judge.team), run.work + all_cycles(judge)
    return judge.loss_sum * mean_factor(judge)


@inline
def _end_epoch(run: Run) -> None:
    loss = run.loss_sum if run.job.loss == SSE else run.loss_sum / run.weight_sum
    validation_loss = _validate(run) if run.orders.validation.x.kind else math.nan
    close_epoch(run, loss, validation_loss)
    run.losses[2 * run.epochs_ended], run.losses[2 * run.epochs_ended + 1] = loss, validation_loss
    run.epochs_ended, run.place, run.redraws = run.epochs_ended + 1, 0, 0


@inline
def _train(run: Run, call: Call) -> int:
    learner, job, model = run.learner, run.job, run.job.model
    next_look, is_late = CYCLES_PER_LOOK, False
    cycles_per_update, threads = update_cycles(job, 0), _threads_for(job, run.epochs_wanted * run.epoch_cycles)
    cycles_per_row = (run.update_cycles - cycles_per_update) / job.reserved_total
    while not is_late:
        if not job.count:
            if not run.place:
                _begin_epoch(run)
            _begin_batch(run)
        # An undoable step makes the epoch's backup as it goes, which saves a pass over the weights.
        undoable = not learner.iterate and learner.progress.updates == run.at_start.updates
        cycles = cycles_per_update + _rows_in_hand(job) * cycles_per_row
        code = train_on_threads(call, learner, job, undoable, threads, cycles)
        if code == faults.DIVERGED:
            undo_epoch(run)
        if run.is_skimmed and (code or _calls_for_scan(job)):
            fault = vouch_for_data(run, call, False)
            if not (fault or run.place):
                continue
            code = fault if fault else code
        if code:
            return code
        run.loss_sum += job.loss_sum
        run.weight_sum += job.weight_sum

        if model.state_size:
            next_windows(learner, job)
        else:
            job.count = 0
        run.work += cycles
        if run.work >= next_look or learner.iterate:  # a search or a factorisation may take any time
            next_look, is_late = run.work + CYCLES_PER_LOOK, clock() >= run.pause_at

        if run.place == run.items and not job.count:
            if not run.weight_sum and learner.truncation == WINDOWS and run.redraws < MOST_REDRAWS * learner.length:
                run.place, run.redraws = 0, run.redraws + 1  # the windows missed every target, so this was no epoch
                continue
            if run.is_skimmed:
                vouch_for_data(run, call, True)
            _end_epoch(run)
            if run.stop_reason or run.epochs_ended == run.epochs_wanted:
                break
    return vouch_for_data(run, call, False) if run.is_skimmed else faults.OK


@kernel
def continue_run(run: Run, call: Call) -> int:
    run.epochs_ended, run.work = 0, 0.0
    run.job.is_evaluated = 0  # a callback may have changed the weights
    mode = flush_denormals()
    code = _train(run, call)
    run.job.team = dismiss(run.job.team)
    restore_mode(mode)
    return code

"""The members of `fit_many`, each trained from start to end on whichever thread is free, with no Python between."""

from fastbp import _faults as faults
from fastbp._cpu.epochs import continue_run
from fastbp._cpu.learner import Learner
from fastbp._cpu.runs import DIVERGED, Orders, Run, claim_run, end_run, open_run, open_validation
from fastbp._cpu.stream import reset
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import NULL, Doubles, Ints, Record, Ref
from fastbp._native.system import atomic_add, clear_bytes, clock, copy_bytes, size_of

REPORT_ROOM = 1024  # reports, and epochs, in a slice


class Member(Record):
    learner: Ref[Learner]
    orders: Ref[Orders]  # with data that has passed the checks for such a member


class Report(Record):
    member: int
    epochs: int  # that ended in this slice
    stop_reason: int


class Worker(Record):
    members: Ref[Member]
    member_count: int
    taken: Ints  # how many members the workers have begun
    losses: Doubles
    reports: Ref[Report]
    report_count: int
    pause_at: float
    # The member in hand, while the run has a learner.
    member: int
    run: Run


@inline
def _begin_member(worker: Worker, call: Call) -> int:
    run, member = worker.run, worker.members[worker.member]
    clear_bytes(run, size_of(Run))
    copy_bytes(member.orders, run.orders, size_of(Orders))
    run.learner, run.job.threads = member.learner, 1
    code = claim_run(run, call)
    if not code:
        code = open_run(run, call)
    if not code and run.orders.validation.x.kind:
        code = open_validation(run, call)
    return code if code else reset(run.learner, call)


@kernel
def end_member(worker: Worker, call: Call) -> int:
    run = worker.run
    if run.learner:
        end_run(run, call)
        run.learner = NULL
    return faults.OK


@kernel
def continue_queue(worker: Worker, call: Call) -> int:
    """Train until the worker's pause. The call's value is 1 once no member is left. `end_member` must come last."""
    run, filled, worker.report_count = worker.run, 0, 0
    while filled < REPORT_ROOM and worker.report_count < REPORT_ROOM and clock() < worker.pause_at:
        code = faults.OK
        if not run.learner:
            worker.member = atomic_add(worker.taken, 1)
            if worker.member >= worker.member_count:
                call.value = 1.0
                return faults.OK
            code = _begin_member(worker, call)
        run.losses, run.epochs_wanted, run.pause_at = worker.losses + 2 * filled, REPORT_ROOM - filled, worker.pause_at
        if not (code or run.stop_reason):
            code = continue_run(run, call)
        if code == faults.DIVERGED:
            code, run.stop_reason = faults.OK, DIVERGED

        report, worker.report_count = worker.reports[worker.report_count], worker.report_count + 1
        report.member, report.epochs, report.stop_reason = worker.member, run.epochs_ended, run.stop_reason
        filled += run.epochs_ended
        if code:
            return code
        if run.stop_reason:
            end_member(worker, call)
    call.value = 0.0
    return faults.OK

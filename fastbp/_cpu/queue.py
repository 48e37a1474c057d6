"""The members of `fit_many`, each trained from start to end by whichever worker is free, with no Python between."""

from fastbp import _faults as faults
from fastbp._cpu.batch_calls import prepare_to_evaluate
from fastbp._cpu.epochs import continue_run
from fastbp._cpu.helpers import Pool, affordable_threads, dismiss, hire
from fastbp._cpu.job import Rooms
from fastbp._cpu.learner import Learner, claim_as, forget_stream, refuse_plainly
from fastbp._cpu.runs import DIVERGED, Orders, Run, close_run, end_run, open_run
from fastbp._cpu.team import share
from fastbp._native.bridge import Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import NULL, Doubles, Record, Ref, offset_of
from fastbp._native.system import (
    address,
    address_of_kernel,
    atomic_add,
    clear_bytes,
    clock,
    copy_bytes,
    size_of,
    smaller,
    thread_identity,
    unset,
)

REPORT_ROOM, EPOCH_ROOM = 1024, 16384  # for each worker, in a slice


class Member(Record):
    learner: Ref[Learner]
    orders: Ref[Orders]  # with data that has passed the checks for such a member


class Report(Record):
    member: int
    epochs: int  # that ended in this slice
    stop_reason: int


class Worker(Record):
    losses: Doubles
    reports: Ref[Report]
    report_count: int  # Python clears it as it takes them
    code: int  # of its fault
    # The member in hand, while the run has a learner.
    member: int
    run: Run
    call: Call  # its arrays are unused, so they keep the next worker off these cache lines


class Queue(Record):
    members: Ref[Member]
    member_count: int
    workers: Ref[Worker]
    worker_count: int
    pool: Ref[Pool]
    cycles: float  # of all the training, roughly
    pause_at: float
    caller: int  # the thread that all members are claimed for
    taken: int  # members that workers have begun
    failed: int  # the member whose fault the call returns


_TAKEN_AT = offset_of(Queue, "taken")


@inline
def _clear_but_for_memory(run: Run) -> None:
    """The next member finds the scratch in cache."""
    of_job, of_judge = unset(Rooms), unset(Rooms)
    copy_bytes(run.job.rooms, of_job, size_of(Rooms))
    copy_bytes(run.judge.rooms, of_judge, size_of(Rooms))
    clear_bytes(run, size_of(Run))
    copy_bytes(of_job, run.job.rooms, size_of(Rooms))
    copy_bytes(of_judge, run.judge.rooms, size_of(Rooms))


@inline
def _begin_member(queue: Queue, member: Member, run: Run, call: Call) -> int:
    _clear_but_for_memory(run)
    copy_bytes(member.orders, run.orders, size_of(Orders))
    run.learner, run.judge.data, call.threads = member.learner, run.orders.validation, 1
    run.claimed = claim_as(run.learner.model, queue.caller)
    code = refuse_plainly(call, faults.BUSY, 0) if run.claimed < 0 else open_run(run, call)
    if not code and run.orders.validation.x.kind:
        code = prepare_to_evaluate(run.learner, call, run.judge, 1.0)
    if not code:
        forget_stream(run.learner)
    return code


@kernel
def _work(queue: Queue, index: int, thread: int) -> None:
    worker = queue.workers[index]
    run, call, filled, code = worker.run, worker.call, 0, faults.OK
    while clock() < queue.pause_at:
        if not run.learner:
            worker.member = atomic_add(address(queue) + _TAKEN_AT, 1)
            if worker.member >= queue.member_count:
                return
            code = _begin_member(queue, queue.members[worker.member], run, call)
        run.losses, run.epochs_wanted, run.pause_at = worker.losses + 2 * filled, EPOCH_ROOM - filled, queue.pause_at
        if not (code or run.stop_reason):
            code = continue_run(run, call)
        if code == faults.DIVERGED:
            code, run.stop_reason = faults.OK, DIVERGED

        report, worker.report_count = worker.reports[worker.report_count], worker.report_count + 1
        report.member, report.epochs, report.stop_reason = worker.member, run.epochs_ended, run.stop_reason
        filled, worker.code = filled + run.epochs_ended, code
        if run.stop_reason:
            close_run(run)
            run.learner = NULL
        if code or filled == EPOCH_ROOM or worker.report_count == REPORT_ROOM:
            queue.pause_at = 0.0
            for other in range(queue.worker_count):  # or this core would idle until their slices end
                queue.workers[other].run.pause_at = 0.0


_WORK = address_of_kernel(_work)


@kernel
def continue_queue(queue: Queue, call: Call) -> int:
    """Train until the queue's pause. The call's value is 1 once no member is left. `end_queue` must come last."""
    queue.caller = thread_identity()
    team = hire(queue.pool, affordable_threads(queue.pool, queue.worker_count, queue.cycles))
    share(team, _WORK(), address(queue), queue.worker_count, True)
    dismiss(team)
    queue.taken = smaller(queue.taken, queue.member_count)
    call.value = queue.taken == queue.member_count
    for index in range(queue.worker_count):
        worker = queue.workers[index]
        if worker.code:
            queue.failed, own = worker.member, worker.call
            return refuse(call, worker.code, own.argument, own.first, own.second, own.third)
        if worker.run.learner:
            call.value = 0.0
    return faults.OK


@kernel
def end_queue(queue: Queue, call: Call) -> int:
    for index in range(queue.worker_count):
        end_run(queue.workers[index].run, call)
    return faults.OK

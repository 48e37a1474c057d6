"""Members that need no Python while they train: compiled code takes them from a queue."""

import itertools
import math

import numpy as np

from fastbp._cpu.entries import value_of
from fastbp._cpu.helpers import POOL
from fastbp._cpu.queue import EPOCH_ROOM, REPORT_ROOM, Queue, Worker
from fastbp._cpu.runs import STOP_REASONS, Run
from fastbp._cpu.team import MOST_THREADS
from fastbp._epochs import SLICE_SECONDS, note_losses
from fastbp._fitting import Fit
from fastbp._history import History
from fastbp._machine import clock
from fastbp._native.records import address_of, offset_of
from fastbp._population.workers import OnProgress
from fastbp._trainer import Trainer

LONGEST_UPDATE_CYCLES = 5e6  # a slice ends when every worker has finished an update, so longer ones leave cores idle
_MEMBER_CYCLES = 3000
_ORDERS_AT = offset_of(Run, "orders")

Members = list[tuple[History, Fit]]


def _note(members: Members, reports: list[int], pairs: np.ndarray) -> int:
    """Add a worker's losses to the histories. Returns how many members it finished."""
    start, finished, numbers = 0, 0, pairs[: 2 * sum(reports[1::3])].tolist()
    for member, epochs, reason in zip(reports[::3], reports[1::3], reports[2::3], strict=True):
        (history, twin), stop = members[member], start + 2 * epochs
        note_losses(history, numbers[start:stop], twin.validation is not None)
        history.stop_reason, start, finished = STOP_REASONS[reason], stop, finished + (reason > 0)
    return finished


def _run_queue(members: Members, count: int, cycles: float, done: int, show: OnProgress) -> None:
    """Members of one dtype, on so many workers."""
    entries, *_ = (history.trainer._entries for history, _ in members)  # this links each network's kernels
    addresses = ((history.trainer._address, twin.epochs.address + _ORDERS_AT) for history, twin in members)
    table = np.fromiter(itertools.chain.from_iterable(addresses), np.int64, 2 * len(members))
    losses, reports = np.empty((count, 2 * EPOCH_ROOM)), np.empty((count, 3 * REPORT_ROOM), np.int64)
    workers = (Worker * count)(*map(Worker, map(address_of, losses), map(address_of, reports)))
    queue = Queue(address_of(table), len(members), address_of(workers), count, address_of(POOL), cycles)
    is_empty, epochs, address = 0.0, members[0][1].options.epochs, address_of(queue)
    continue_queue, end_queue = entries.continue_queue, entries.end_queue  # both compile now
    try:
        while not is_empty:
            queue.pause_at = clock() + SLICE_SECONDS
            try:
                is_empty = value_of(continue_queue(address, 1))
            except ValueError as error:  # as when a schedule ends: the epochs before that are not lost
                vars(error)["history"] = members[queue.failed][0]
                raise
            finally:
                for worker, own, pairs in zip(workers, reports, losses, strict=True):
                    done += _note(members, own[: 3 * worker.report_count].tolist(), pairs)
                    worker.report_count = 0
            queue.cycles = math.inf  # work that outlasts a slice repays threads, whatever was estimated
            in_hand = [1 - worker.run.orders.epochs / epochs for worker in workers if worker.run.learner]
            show(done + sum(in_hand))
    finally:
        end_queue(address, 1)


def run_queues(trainers: list[Trainer], twins: list[Fit], workers: int, show: OnProgress) -> list[History]:
    histories, by_dtype, done = [*map(History, trainers)], dict[np.dtype, Members](), 0
    costs = {twin: twin.epochs.cost * twin.options.epochs + _MEMBER_CYCLES for twin in set(twins)}
    dtypes = {twin: twin.learning.network.dtype for twin in costs}
    for member in sorted(zip(histories, twins, strict=True), key=lambda member: -costs[member[1]]):  # for balance
        by_dtype.setdefault(dtypes[member[1]], []).append(member)
    for members in by_dtype.values():
        cycles = sum(costs[twin] for _, twin in members)
        _run_queue(members, min(workers, len(members), MOST_THREADS), cycles, done, show)
        done += len(members)
    return histories

"""Members that need no Python while they train: compiled code takes them from a queue."""

import itertools

import numpy as np

from fastbp._cpu.entries import value_of
from fastbp._cpu.queue import REPORT_ROOM, Worker
from fastbp._cpu.runs import STOP_REASONS, Run
from fastbp._epochs import SLICE_SECONDS, clock, note_losses
from fastbp._fitting import Fit
from fastbp._history import History
from fastbp._native.records import address_of, offset_of
from fastbp._population.workers import OnProgress, run_workers
from fastbp._trainer import Trainer

_ORDERS_AT = offset_of(Run, "orders")


class _Queue:
    """Members of one dtype."""

    def __init__(self, members: list[tuple[History, Fit]]) -> None:
        self.members = members
        self.entries, *_ = (history.trainer._entries for history, _ in members)  # this links each network's kernels
        addresses = ((history.trainer._address, twin.epochs.address + _ORDERS_AT) for history, twin in members)
        self.table = np.fromiter(itertools.chain.from_iterable(addresses), np.int64, 2 * len(members))
        self.taken = np.zeros(1, np.int64)

    def work(self, report: OnProgress, done: int) -> int:
        losses, reports = np.empty(2 * REPORT_ROOM), np.empty(3 * REPORT_ROOM, np.int64)
        worker = Worker(address_of(self.table), len(self.members), *map(address_of, (self.taken, losses, reports)))
        is_empty, epochs, address = 0.0, self.members[0][1].options.epochs, address_of(worker)
        continue_queue, end_member = self.entries.continue_queue, self.entries.end_member  # both compile now
        try:
            while not is_empty:
                worker.pause_at, worker.report_count = clock() + SLICE_SECONDS, 0
                try:
                    is_empty = value_of(continue_queue(address, 0))
                except ValueError as error:  # as when a schedule ends: the epochs before that are not lost
                    vars(error)["history"] = self.members[worker.member][0]
                    raise
                finally:
                    done += self._note(reports[: 3 * worker.report_count].tolist(), losses)
                report(done + (1 - worker.run.orders.epochs / epochs if worker.run.learner else 0))
        finally:
            end_member(address, 0)
        return done

    def _note(self, reports: list[int], pairs: np.ndarray) -> int:
        """Add a slice's losses to the histories. Returns how many members it finished."""
        start, finished, numbers = 0, 0, pairs[: 2 * sum(reports[1::3])].tolist()
        for member, epochs, reason in zip(reports[::3], reports[1::3], reports[2::3], strict=True):
            (history, twin), stop = self.members[member], start + 2 * epochs
            note_losses(history, numbers[start:stop], twin.validation is not None)
            history.stop_reason, start, finished = STOP_REASONS[reason], stop, finished + (reason > 0)
        return finished


def run_queues(trainers: list[Trainer], twins: list[Fit], workers: int, show: OnProgress) -> list[History]:
    histories, by_dtype = [*map(History, trainers)], dict[np.dtype, list[tuple[History, Fit]]]()
    kinds = {twin: (-twin.epochs.cost, twin.learning.network.dtype) for twin in set(twins)}
    for member in sorted(zip(histories, twins, strict=True), key=lambda member: kinds[member[1]][0]):  # for balance
        by_dtype.setdefault(kinds[member[1]][1], []).append(member)
    queues = [*map(_Queue, by_dtype.values())]

    def work(report: OnProgress) -> None:
        done = 0
        for queue in queues:
            done = queue.work(report, done)

    run_workers(work, workers, show)
    return histories

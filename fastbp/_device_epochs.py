"""Drives the epochs of `fit` on a GPU. One launch runs a slice of an epoch, for one trainer or for many."""

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbp._cpu.delegate import Script, write_script
from fastbp._cpu.entries import call
from fastbp._cpu.epochs import MOST_REDRAWS
from fastbp._cpu.learner import SLIDING, WINDOWS, Progress
from fastbp._cuda.launch import Member
from fastbp._cuda.tables import Task
from fastbp._device_calls import NOTHING, PASS, STRETCH, Session, member_for
from fastbp._device_learning import (
    batch_for,
    equip_to_learn,
    evaluate,
    examples_task,
    keep_updates,
    on_host,
    scan_on_device,
)
from fastbp._epochs import Epochs
from fastbp._examples import Examples
from fastbp._faults import DivergenceError
from fastbp._formulas.losses import SSE
from fastbp._history import History
from fastbp._learning import Learning
from fastbp._native.records import address_of

FIRST_PASSES = 8  # in a launch; this doubles while launches are brief, and halves while they are long
MOST_ITEMS = 2**15  # stretches of sequences, or passes over samples, in one trainer's script


class DeviceEpochs(Epochs):
    """The CPU still checks the shapes, in `begin`, and keeps the schedule."""

    def __init__(
        self, learning: Learning, data: Examples, validation: Examples | None, options: Any, session: Session
    ) -> None:
        super().__init__(learning, data, validation, options)
        self.session, self._script = session, Script(room=FIRST_PASSES)
        self._task: Task | None = None
        self._member: Member | None = None  # from a launch that `advance` has yet to take up
        self._at_start: Any = None
        self._carried, self._ends_epoch, self._totals = NOTHING, False, (0.0, 0.0)

    def begin(self, threads: int | None, may_skim: bool = False) -> None:
        self._was_checked = bool(self.record.weight_factor)  # now, as the scan on the device sets it
        if not self._was_checked:
            learner = self.learning.record
            batch, window = batch_for(self.learning, learner.washout), learner.length * (learner.truncation == SLIDING)
            if scan_on_device(self.session, self.learning, self.data, batch, window):
                self.record.weight_factor = batch.data.weight_factor  # so the CPU reads no numbers
            else:
                self.data = on_host(self.data)
        super().begin(1)

    def add_validation(self, data: Examples) -> None:
        if not self._was_checked:
            evaluate(self.session, self.learning, data)

    def advance(self, epochs: int, seconds: float, history: History) -> None:
        before = len(history.loss)
        self._train(seconds, history)
        if len(history.loss) > before:
            if self.validation is not None:
                history.validation_loss.append(evaluate(self.session, self.learning, self.validation))
            losses = (history.loss[-1], history.validation_loss[-1] if self.validation else math.nan)
            call(self.entries.close_epoch, self.address, *map(float, losses))

    def _train(self, seconds: float, history: History) -> None:
        if self._member is None:
            launch_together([self], seconds)
        member, self._member = self._member, None
        assert member is not None
        try:
            keep_updates(member, self.learning)
        except DivergenceError:
            self.learning.network._weights[:], self.learning.moments[:], self.learning.record.progress = self._at_start
            raise
        loss, weight = self._totals = member.task.total_loss, member.task.total_weight
        learner, run = self.learning.record, self.record
        if (
            self._ends_epoch
            and not weight
            and learner.truncation == WINDOWS
            and run.redraws < MOST_REDRAWS * learner.length
        ):
            run.redraws += 1  # the windows missed every target, so this was no epoch
        elif self._ends_epoch:
            run.redraws = 0
            history.loss.append(loss if member.task.loss == SSE else loss / weight if weight else float("nan"))

    def _next_member(self) -> Member:
        learning, network, run, script = self.learning, self.learning.network, self.record, self._script
        slots = run.batch_size if network.state_size else 0
        if self._task is None:
            self._task = examples_task(self.session, learning, self.data, run.weight_factor)
            self._carried = network.initial_state(slots)
        if not run.place:
            progress = Progress.from_buffer_copy(learning.record.progress)
            self._at_start, self._totals = (network._weights.copy(), learning.moments.copy(), progress), (0.0, 0.0)
        script.room = max(min(script.room, MOST_ITEMS // max(slots, 1)), 2)
        passes, stretches = np.empty(script.room, PASS), np.empty(script.room * slots, STRETCH)
        script.passes, script.stretches, first = address_of(passes), address_of(stretches), run.place
        self._ends_epoch = bool(write_script.callable(network._plan.precision)(self.address, address_of(script)))

        task, longest = Task.from_buffer_copy(self._task), min(run.orders.data.longest, learning.record.length or 2**62)
        task.total_loss, task.total_weight = self._totals
        written = passes[: script.pass_count], stretches[: script.stretch_count]
        self._member = member = member_for(network, task, longest, *written)
        equip_to_learn(member, learning)
        member.carried = self._carried
        order: Any = run.job.order
        if order and not network.state_size:
            samples = np.ctypeslib.as_array((ctypes.c_int64 * run.items).from_address(order))
            member.order = samples[first : run.place or None]
        return member


def launch_together(group: Sequence[DeviceEpochs], seconds: float) -> None:
    """Run the next slice of each one's epoch, for its `advance` to take up. They share a session."""
    by_dtype: dict[np.dtype, list[Member]] = {}
    for epochs in group:
        by_dtype.setdefault(epochs.learning.network.dtype, []).append(epochs._next_member())
    start = time.perf_counter()
    for members in by_dtype.values():
        group[0].session.launcher.run(members)
    # Each member costs Python some time in every launch, so larger groups get longer ones.
    used = (time.perf_counter() - start) / max(seconds, min(len(group) * 2e-4, 0.25))
    for script in (epochs._script for epochs in group):
        script.room = script.room * 2 if used < 0.5 else script.room // 2 if used > 2 else script.room

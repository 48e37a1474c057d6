"""Drives the compiled epochs of one `fit` on the CPU, a slice of time at a time."""

import ctypes
import time
from typing import Any

import numpy as np

from fastbp._bptt import Windows
from fastbp._cpu.entries import call, team_request, threads_to_use, value_of
from fastbp._cpu.epochs import Run
from fastbp._cpu.job import CYCLES_PER_NEW_THREAD
from fastbp._cpu.team import team_of
from fastbp._learning import Examples, Learning, release_scratch
from fastbp._native.records import address_of

_FIRST_GUESS = 6e8  # cycles a second, low for any machine; after the first slice the clock knows better
_MOST_EPOCHS_PER_SLICE = 256
_SLICES_PER_TRIAL = 16
_Losses = ctypes.c_double * _MOST_EPOCHS_PER_SLICE


class Epochs:
    """What `Fit` needs of a way to train: `begin`, then `advance` and `evaluate` in turn, then `end`."""

    threads: int | None = 1
    _team_size, _cycles_per_second, _slices, _is_alone = 1, _FIRST_GUESS, 0, False
    _order: np.ndarray | None = None

    def __init__(self, learning: Learning, data: Examples, shuffle: bool, target_loss: float) -> None:
        self.learning, self.data, self.entries = learning, data, learning.network._entries
        self.record = run = Run(learning.address)
        run.shuffle, run.target_loss = shuffle, target_loss
        self.address, self._job = address_of(run), run.job

    @property
    def is_checked(self) -> bool:
        return bool(self.record.weight_factor)

    @property
    def has_converged(self) -> bool:
        return bool(self._job.has_converged)

    @property
    def cost(self) -> float:
        """Of one epoch, roughly, once the data is checked."""
        return self.record.epoch_cycles

    @property
    def fraction(self) -> float:
        """How much of the epoch in hand is done."""
        return self.record.place / self.record.items

    def trust(self, twin: "Epochs") -> None:
        """Take the data as checked, because it has been for the same kind of network and settings."""
        self.record.weight_factor, self.record.epoch_cycles = twin.record.weight_factor, twin.cost

    def begin(self, threads: int | None) -> None:
        """Check the data and reserve scratch."""
        self.threads, self._job.threads = threads, 1
        result = self.entries.begin_run(self.address, team_request(threads), *self.data)
        if type(result) is tuple:
            if size := threads_to_use(result, threads):
                self._job.threads = size
                result = self.entries.begin_run(self.address, 0, *self.data)
            value_of(result)
        self._team_size = self._job.threads

    def advance(self, epochs: int, seconds: float, losses: list[float]) -> None:
        """Train for about `seconds`, or until so many epochs end, and append their losses."""
        run, new_losses = self.record, _Losses()
        if not self._slices:
            self._make_room_for_order()
        run.epochs_wanted, run.epochs_ended = min(epochs, _MOST_EPOCHS_PER_SLICE), 0
        # Cores that share no cache can make a team slower than one thread, so now and then try the other way.
        self._slices += 1
        is_trial = self._team_size > 1 and self.threads is None and self._slices % _SLICES_PER_TRIAL == 3
        run.losses = address_of(new_losses)
        run.budget = budget = self._cycles_per_second * seconds / (10 if is_trial else 1)
        start, is_alone = time.perf_counter(), self._is_alone != is_trial
        try:
            value_of(self.entries.continue_run(self.address, 0) if is_alone or self._team_size == 1 else self._share())
        finally:
            losses += new_losses[: run.epochs_ended]
        speed = (budget - run.budget) / (time.perf_counter() - start + 1e-6)
        if not is_trial or speed > self._cycles_per_second:
            self._cycles_per_second, self._is_alone = speed, is_alone

    def _share(self) -> Any:
        with team_of(min(self._team_size, int(self.record.epochs_wanted * self.cost / CYCLES_PER_NEW_THREAD))) as team:
            return self.entries.continue_run(self.address, team)

    def _make_room_for_order(self) -> None:
        if self._needs_order():
            self._order = np.empty(self.record.items, np.int64)
            self._job.order = address_of(self._order)

    def _needs_order(self) -> bool:
        run = self.record
        if not (run.shuffle or isinstance(self.learning.settings.bptt, Windows)):
            return False
        if self.learning.record.searches:  # every evaluation of the loss must sum in the same order
            return False
        return run.data.sequences > 1 if self.learning.network.state_size else run.items > run.batch_size

    def check(self, data: Examples) -> None:
        """Refuse what `evaluate` would."""
        call(self.entries.check_examples, self.learning.address, *data)

    def evaluate(self, data: Examples) -> float:
        return call(self.entries.evaluate, self.learning.address, *data, threads=self.threads)

    def end(self) -> None:
        self._order = None
        release_scratch(self._job)

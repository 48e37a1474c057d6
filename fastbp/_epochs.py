"""Drives the compiled epochs of one `fit` on the CPU, a slice of time at a time."""

import ctypes
import functools
import math
from typing import Any

from fastbp._cpu.entries import call, value_of
from fastbp._cpu.runs import STOP_REASONS, Run
from fastbp._examples import Examples
from fastbp._history import History
from fastbp._learning import Learning
from fastbp._machine import clock
from fastbp._native.records import address_of

SLICE_SECONDS = 0.05  # of compiled training between looks at Ctrl-C and the clock
_MOST_EPOCHS_PER_SLICE = 256
_Losses = ctypes.c_double * (2 * _MOST_EPOCHS_PER_SLICE)


def note_losses(history: History, pairs: list[float], is_validated: bool) -> None:
    """Each epoch's loss is followed by its validation loss."""
    history.loss += pairs[::2]
    if is_validated:
        history.validation_loss += pairs[1::2]


class Epochs:
    """What `Fit` needs of a way to train: `begin`, then `advance` until there is a reason to stop, then `end`."""

    threads: int | None = 1

    def __init__(self, learning: Learning, data: Examples, validation: Examples | None, options: Any) -> None:
        self.learning, self.data, self.validation, self.entries = learning, data, validation, learning.network._entries
        self.record = Run(learning.address)
        self.address, orders = address_of(self.record), self.record.orders
        # A builtin, loaded now, so that Ctrl-C cannot come between a `finally` and its work.
        self.end = functools.partial(self.entries.end_run, self.address, 0)
        orders.epochs, orders.shuffle = options.epochs, bool(options.shuffle)
        orders.target_loss = -math.inf if options.target_loss is None else options.target_loss
        orders.patience = 0 if options.patience is None else max(options.patience, 1)

    @property
    def stop_reason(self) -> str | None:
        return STOP_REASONS[self.record.stop_reason]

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

    def begin(self, threads: int | None, may_skim: bool = False) -> None:
        """Check the data and reserve memory. If it may skim, `advance` must follow to finish the check."""
        self.threads, self.record.orders.may_skim = threads, may_skim
        call(self.entries.begin_run, self.address, *self.data, threads=threads)

    def finish_check(self) -> None:
        """Scan in full what `begin` only skimmed."""
        if self.record.is_skimmed:
            self.record.weight_factor = 0.0
            self.begin(self.threads)

    def add_validation(self, data: Examples) -> None:
        call(self.entries.add_validation, self.address, *data, threads=self.threads)

    def advance(self, epochs: int, seconds: float, history: History) -> None:
        """Train for about `seconds`, or until so many epochs end, and note their losses."""
        run, losses = self.record, _Losses()
        run.losses, run.epochs_wanted, run.epochs_ended = address_of(losses), min(epochs, _MOST_EPOCHS_PER_SLICE), 0
        continue_run = self.entries.continue_run  # compiling it is no part of the slice
        run.pause_at = clock() + seconds
        try:
            value_of(continue_run(self.address, 0))
        finally:
            note_losses(history, losses[: 2 * run.epochs_ended], self.validation is not None)

"""One call of `fit`: the compiled epochs, with the stopping rules and reports between them."""

import ctypes
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp import _checks
from fastbp._arrays import as_numbers
from fastbp._bptt import Windows
from fastbp._cpu.entries import call, team_request, threads_to_use, value_of
from fastbp._cpu.epochs import Run
from fastbp._cpu.job import CYCLES_PER_NEW_THREAD
from fastbp._cpu.team import team_of
from fastbp._faults import DivergenceError
from fastbp._history import History
from fastbp._learning import Examples, Learning, examples_for, release_scratch
from fastbp._native.records import address_of
from fastbp._network import Network

SLICE_SECONDS = 0.05  # of compiled training between looks at Ctrl-C and the clock
FIRST_BUDGET = 3e7  # cycles; then the clock says how many a slice holds
MOST_EPOCHS_PER_SLICE = 256


@dataclass(frozen=True)
class FitOptions:
    epochs: int = 100
    shuffle: bool = True
    patience: int | None = None
    target_loss: float | None = None
    max_seconds: float | None = None
    progress: bool | None = None
    callback: Callable[[Any, History], Any] | None = None

    def __post_init__(self) -> None:
        _checks.whole_number("epochs", self.epochs, least=0)
        _checks.flag("shuffle", self.shuffle)
        if self.patience is not None:
            _checks.whole_number("patience", self.patience, least=0)
        if self.target_loss is not None:
            _checks.real_number("target_loss", self.target_loss)
        if self.max_seconds is not None and self.max_seconds != math.inf:
            _checks.real_number("max_seconds", self.max_seconds, least=0)
        if self.progress is not None:
            _checks.flag("progress", self.progress)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of (trainer, history), not {self.callback!r}")


def training_examples(network: Network, x: Any, y: Any, weights: Any, initial_state: Any) -> Examples:
    state = None if initial_state is None else as_numbers("initial_state", initial_state)
    return examples_for(network, x, y, weights, state, many_passes=True)


def validation_examples(network: Network, validation: Any) -> Examples | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a tuple (x, y)")
    try:
        return training_examples(network, *validation, None, None)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in validation, {error}") from None


class Fit:
    """`check` refuses bad data and changes nothing; `run` checks, if that is still to do, and trains."""

    def __init__(
        self, trainer: Any, data: Examples, validation: Examples | None, options: FitOptions
    ) -> None:
        self.learning: Learning = trainer._learning
        if options.patience is not None and validation is None:
            raise ValueError("patience needs validation=(x, y)")
        if data.state is not None and isinstance(self.learning.settings.bptt, Windows):
            raise ValueError("initial_state cannot be used with Windows, which each start from a zero state")
        self.data, self.validation, self.options = data, validation, options
        self.history, self.record = History(trainer), Run(self.learning.address)
        self._entries, self._address = self.learning.network._entries, address_of(self.record)
        self._best: tuple[float, int, Any] | None = (
            None  # the lowest validation loss, its epoch, the snapshot
        )

    def check(self) -> None:
        try:
            self._begin(1)
        finally:
            release_scratch(self.record.job)

    def trust(self, twin: "Fit") -> None:
        """Take the checks as done, because a fit with the same data and settings has passed them."""
        self.record.weight_factor, self.record.epoch_cycles = (
            twin.record.weight_factor,
            twin.record.epoch_cycles,
        )

    def _begin(self, threads: int | None) -> None:
        job, is_checked = self.record.job, bool(self.record.weight_factor)
        job.threads = 1
        result = self._entries.begin_run(self._address, team_request(threads), *self.data)
        if size := threads_to_use(result, threads):
            job.threads = size
            result = self._entries.begin_run(self._address, 0, *self.data)
        value_of(result)
        if self.validation is not None and not is_checked:
            try:
                self._validate(threads)
            except ValueError as error:
                raise ValueError(f"in validation, {error}") from None

    def _validate(self, threads: int | None) -> float:
        return call(self._entries.evaluate, self.learning.address, *self.validation or (), threads=threads)

    def run(self, threads: int | None, report: Callable[[float, float | None], None]) -> History:
        """`report(epochs, loss)` is called at each pause; it may raise to abandon the run."""
        start = time.perf_counter()
        with self.learning.exclusively():
            try:
                self._begin(threads)
                self.learning.reset_stream()
                self.history.stop_reason = self._train(threads, report, start)
            except DivergenceError as error:
                self.history.stop_reason, error.history = "diverged", self.history
                raise
            finally:
                if self._best is not None:
                    self.learning.roll_back(self._best[2])
                release_scratch(self.record.job)
        return self.history

    def _train(self, threads: int | None, report: Callable[[float, float | None], None], start: float) -> str:
        options, run, losses = self.options, self.record, self.history.loss
        needs_order = (
            run.data.sequences > 1 if self.learning.network.state_size else run.items > run.batch_size
        )
        order = (
            np.empty(run.items, np.int64)
            if needs_order and (options.shuffle or self._has_windows())
            else None
        )
        new_losses = (ctypes.c_double * MOST_EPOCHS_PER_SLICE)()
        run.job.order, run.losses = 0 if order is None else address_of(order), address_of(new_losses)
        run.shuffle = bool(options.shuffle)
        run.target_loss = -math.inf if options.target_loss is None else options.target_loss
        deadline = math.inf if options.max_seconds is None else start + options.max_seconds
        pauses_each_epoch = self.validation is not None or options.callback is not None
        cycles_per_second = FIRST_BUDGET / SLICE_SECONDS

        while len(losses) < options.epochs:
            before = time.perf_counter()
            if before >= deadline:
                return "max_seconds"
            run.epochs_wanted = (
                1 if pauses_each_epoch else min(options.epochs - len(losses), MOST_EPOCHS_PER_SLICE)
            )
            run.budget = budget = cycles_per_second * min(SLICE_SECONDS, deadline - before)
            try:
                self._run_slice()
            finally:
                losses += new_losses[: run.epochs_ended]
            cycles_per_second = (budget - run.budget) / max(time.perf_counter() - before, 1e-6)
            reason = self._end_epoch(threads) if run.epochs_ended else None
            report(len(losses) + run.place / run.items, losses[-1] if losses else None)
            if reason:
                return reason
        return "epochs"

    def _has_windows(self) -> bool:
        return isinstance(self.learning.settings.bptt, Windows)

    def _run_slice(self) -> None:
        run = self.record
        run.epochs_ended = 0
        size = min(run.job.threads, int(run.epochs_wanted * run.epoch_cycles / CYCLES_PER_NEW_THREAD))
        if size <= 1:
            value_of(self._entries.continue_run(self._address, 0))
            return
        with team_of(size) as team:
            value_of(self._entries.continue_run(self._address, team))

    def _end_epoch(self, threads: int | None) -> str | None:
        """The reason to stop, if there is one."""
        options, history = self.options, self.history
        epoch, out_of_patience = len(history.loss), False
        if self.validation is not None:
            history.validation_loss.append(loss := self._validate(threads))
            if options.patience is not None:
                if loss < (self._best[0] if self._best else math.inf):
                    self._best = (loss, epoch, self.learning.snapshot())
                out_of_patience = epoch - (self._best[1] if self._best else 0) >= max(options.patience, 1)
        called_off = options.callback is not None and options.callback(history.trainer, history)
        if history.loss[-1] <= self.record.target_loss:
            return "target_loss"
        return "patience" if out_of_patience else "callback" if called_off else None

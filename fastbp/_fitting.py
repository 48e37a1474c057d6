"""One call of `fit`: its options, its stopping rules and its reports."""

import collections
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from fastbp import _checks
from fastbp._arrays import as_numbers
from fastbp._bptt import Windows
from fastbp._epochs import Epochs
from fastbp._faults import DivergenceError
from fastbp._history import History
from fastbp._learning import Examples, Learning, examples_for

SLICE_SECONDS = 0.05  # of compiled training between looks at Ctrl-C and the clock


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


def training_examples(trainer: Any, x: Any, y: Any, weights: Any, initial_state: Any) -> Examples:
    if trainer.device == "cuda":
        from fastbp._device_learning import device_examples

        return device_examples(trainer.network, x, y, weights, initial_state)
    state = None if initial_state is None else as_numbers("initial_state", initial_state)
    return examples_for(trainer.network, x, y, weights, state, many_passes=True)


def validation_examples(trainer: Any, validation: Any) -> Examples | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise TypeError("validation must be a tuple (x, y)")
    try:
        return training_examples(trainer, validation[0], validation[1], None, None)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in validation, {error}") from None


def _epochs_for(trainer: Any, data: Examples, options: FitOptions, beside: Any) -> Epochs:
    if trainer.device == "cuda":
        from fastbp._device_calls import Session
        from fastbp._device_epochs import DeviceEpochs

        session = Session() if beside is None else beside.epochs.session
        return DeviceEpochs(trainer._learning, data, bool(options.shuffle), session)
    target = -math.inf if options.target_loss is None else options.target_loss
    return Epochs(trainer._learning, data, bool(options.shuffle), target)


class Fit:
    """`check` refuses bad data and changes nothing; `run` checks, if that is still to do, and trains."""

    def __init__(
        self,
        trainer: Any,
        data: Examples,
        validation: Examples | None,
        options: FitOptions,
        beside: "Fit | None" = None,
    ) -> None:
        """On a GPU, it shares its copies of the data with the fit `beside` it."""
        self.learning: Learning = trainer._learning
        if options.patience is not None and validation is None:
            raise ValueError("patience needs validation=(x, y)")
        if data.state is not None and isinstance(self.learning.settings.bptt, Windows):
            raise ValueError("initial_state cannot be used with Windows, which each start from a zero state")
        self.validation, self.options, self.history = validation, options, History(trainer)
        self.epochs = _epochs_for(trainer, data, options, beside)
        self._best: tuple[float, int, Any] | None = None  # the lowest validation loss, its epoch, the snapshot

    def check(self) -> None:
        try:
            self._begin(1)
        finally:
            self.epochs.end()

    def _begin(self, threads: int | None) -> None:
        was_checked = self.epochs.is_checked
        self.epochs.begin(threads)
        if self.validation is not None and not was_checked:
            try:
                self.epochs.check(self.validation)
            except ValueError as error:
                raise ValueError(f"in validation, {error}") from None

    def run(self, threads: int | None, report: Callable[[float, float | None], None]) -> History:
        """`report(epochs, loss)` is called at each pause; it may raise to abandon the run."""
        collections.deque(self.slices(threads, report), 0)  # runs them all
        return self.history

    def slices(self, threads: int | None, report: Callable[[float, float | None], None]) -> Generator[None, None, None]:
        """`run`, pausing before each slice of training, so that a GPU can do many fits' slices at once."""
        start = time.perf_counter()
        with self.learning.exclusively():
            try:
                self._begin(threads)
                self.epochs.entries.reset(self.learning.address, 0)
                self.history.stop_reason = yield from self._train(report, start)
            except DivergenceError as error:
                self.history.stop_reason, error.history = "diverged", self.history
                raise
            except ValueError as error:  # as when a schedule ends: the epochs before that are not lost
                vars(error).setdefault("history", self.history)
                raise
            finally:
                self.epochs.end()
                if self._best is not None:
                    self.learning.roll_back(self._best[2])

    def _train(self, report: Callable[[float, float | None], None], start: float) -> Generator[None, None, str]:
        options, losses = self.options, self.history.loss
        deadline = math.inf if options.max_seconds is None else start + options.max_seconds
        pauses_each_epoch = self.validation is not None or options.callback is not None
        while len(losses) < options.epochs:
            seconds, before = min(SLICE_SECONDS, deadline - time.perf_counter()), len(losses)
            if seconds <= 0:
                return "max_seconds"
            yield
            self.epochs.advance(1 if pauses_each_epoch else options.epochs - before, seconds, losses)
            reason = self._end_epoch() if len(losses) > before else None
            report(len(losses) + self.epochs.fraction, losses[-1] if losses else None)
            if reason or self.epochs.has_converged:
                return reason or "converged"
        return "epochs"

    def _end_epoch(self) -> str | None:
        """The reason to stop, if there is one."""
        options, history = self.options, self.history
        epoch, out_of_patience = len(history.loss), False
        if self.validation is not None:
            history.validation_loss.append(loss := self.epochs.evaluate(self.validation))
            if options.patience is not None:
                if loss < (self._best[0] if self._best else math.inf):
                    self._best = (loss, epoch, self.learning.snapshot())
                out_of_patience = epoch - (self._best[1] if self._best else 0) >= max(options.patience, 1)
        called_off = options.callback is not None and options.callback(history.trainer, history)
        if options.target_loss is not None and history.loss[-1] <= options.target_loss:
            return "target_loss"
        return "patience" if out_of_patience else "callback" if called_off else None

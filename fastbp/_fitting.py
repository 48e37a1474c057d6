"""One call of `fit`: its options, its data, its callback and its clock."""

import collections
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from fastbp import _checks
from fastbp._arrays import as_numbers
from fastbp._bptt import Windows
from fastbp._cpu.entries import call
from fastbp._epochs import SLICE_SECONDS, Epochs
from fastbp._examples import Examples, examples_for
from fastbp._faults import DivergenceError
from fastbp._history import History
from fastbp._learning import Learning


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


def _epochs_for(trainer: Any, data: Examples, validation: Examples | None, options: FitOptions, beside: Any) -> Epochs:
    if trainer.device == "cuda":
        from fastbp._device_calls import Session
        from fastbp._device_epochs import DeviceEpochs

        session = Session() if beside is None else beside.epochs.session
        return DeviceEpochs(trainer._learning, data, validation, options, session)
    return Epochs(trainer._learning, data, validation, options)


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
        self.data, self.validation, self.options, self.history = data, validation, options, History(trainer)
        self.epochs = _epochs_for(trainer, data, validation, options, beside)

    def for_trainer(self, trainer: Any) -> "Fit":
        """This checked fit, for its own trainer or for another that reads the data in the same way."""
        if trainer is self.history.trainer:
            return self
        fit = Fit(trainer, self.data, self.validation, self.options, self)
        fit.epochs.trust(self.epochs)
        return fit

    def check(self) -> None:
        try:
            self._begin(1)
        finally:
            self.epochs.end()

    def _begin(self, threads: int | None, may_skim: bool = False) -> None:
        self.epochs.begin(threads, may_skim)
        if self.validation is not None:
            try:
                self.epochs.add_validation(self.validation)
            except ValueError as error:
                self.epochs.finish_check()  # a fault that both have is the training data's
                raise ValueError(f"in validation, {error}") from None

    def run(self, threads: int | None, report: Callable[[float, float | None], None]) -> History:
        """`report(epochs, loss)` is called at each pause; it may raise to abandon the run."""
        collections.deque(self.slices(threads, report), 0)  # runs them all
        return self.history

    def slices(self, threads: int | None, report: Callable[[float, float | None], None]) -> Generator[None, None, None]:
        """`run`, pausing before each slice of training, so that a GPU can do many fits' slices at once."""
        start, entries = time.perf_counter(), self.epochs.entries
        try:
            call(entries.claim_run, self.epochs.address)
            self._begin(threads, may_skim=self.options.max_seconds is None)  # a deadline may come before any slice
            if not self.epochs.record.is_skimmed:  # or that waits until the data is known to be sound
                entries.reset(self.learning.address, 0)
            self.history.stop_reason = yield from self._train(report, start)
        except DivergenceError as error:
            self.history.stop_reason, error.history = "diverged", self.history
            raise
        except ValueError as error:  # as when a schedule ends: the epochs before that are not lost
            vars(error).setdefault("history", self.history)
            raise
        finally:
            self.epochs.end()

    def _train(self, report: Callable[[float, float | None], None], start: float) -> Generator[None, None, str]:
        options, history, epochs = self.options, self.history, self.epochs
        deadline = math.inf if options.max_seconds is None else start + options.max_seconds
        reason = epochs.stop_reason
        while not reason:
            seconds, before = min(SLICE_SECONDS, deadline - time.perf_counter()), len(history.loss)
            if seconds <= 0:
                return "max_seconds"
            yield
            epochs.advance(options.epochs - before if options.callback is None else 1, seconds, history)
            reason = epochs.stop_reason
            if options.callback is not None and len(history.loss) > before:
                is_called_off = options.callback(history.trainer, history)
                reason = "callback" if is_called_off and reason not in ("target_loss", "patience") else reason
            report(len(history.loss) + epochs.fraction, history.loss[-1] if history.loss else None)
        return reason

"""`Trainer`: a network, a loss and an optimiser with its state."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp import _checks, _storage
from fastbp._arrays import as_numbers, in_place
from fastbp._bptt import Truncation
from fastbp._cpu.entries import Entries, call
from fastbp._device import checked_device
from fastbp._embed import TRAINER_TYPES, Handle, trainer_handle
from fastbp._examples import examples_for
from fastbp._fitting import Fit, FitOptions, training_examples, validation_examples
from fastbp._history import History
from fastbp._learning import Learning
from fastbp._machine import usable_cores
from fastbp._network import Network
from fastbp._optimizers import SGD, Adam, Optimizer
from fastbp._progress import ProgressBar
from fastbp._settings import DEFAULT_BATCH_SIZE, Settings, last_activation


def _setting(name: str) -> Any:
    return property(lambda trainer: getattr(trainer._learning.settings, name))


def _gpu() -> Any:
    from fastbp import _device_learning  # it imports CUDA

    return _device_learning


class Trainer:
    """Trains a network in place. It does what it is told: it neither scales data nor picks settings."""

    def __init__(
        self,
        network: Network,
        *,
        loss: str | None = None,
        optimizer: Optimizer = Adam(),  # noqa: B008
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        bptt: Truncation | None = None,
        washout: int = 0,
        l2: float = 0.0,
        clip: float | None = None,
        seed: int | None = None,
        threads: int | None = None,
        device: str = "cpu",
    ) -> None:
        if not isinstance(network, Network):
            raise TypeError(f"network must be a fastbp.Network, not {type(network).__name__}")
        if loss is None:
            loss = "cross_entropy" if last_activation(network.layers[-1]) == "softmax" else "mse"
        settings = Settings(loss, optimizer, batch_size, bptt, washout, l2, clip, threads)
        settings.check_suit(network.layers[-1], network.state_size > 0, network.readout)
        if device == "cuda" and not isinstance(optimizer, SGD | Adam):
            raise ValueError(f'device="cuda" cannot run {type(optimizer).__name__}; use SGD or Adam, or device="cpu"')
        self._device = checked_device(device)
        self._on_gpu = self._device == "cuda"
        self._learning = Learning(network, settings, _checks.seed(seed))
        self._address, self._thread_limit = self._learning.address, settings.threads or 0
        self._numba_type_ = TRAINER_TYPES[network._plan.precision.name]

    loss, optimizer, batch_size, bptt = map(_setting, ("loss", "optimizer", "batch_size", "bptt"))
    washout, l2, clip, threads = map(_setting, ("washout", "l2", "clip", "threads"))

    @functools.cached_property
    def _entries(self) -> Entries:
        return self.network._entries

    @functools.cached_property
    def _handle(self) -> Handle:
        if self._on_gpu:
            raise TypeError('a trainer with device="cuda" cannot be used inside @njit; use one with device="cpu"')
        self._learning.open_stream()
        threads = self.threads or usable_cores()
        return trainer_handle(self, self._address, self.network._handle, self._entries, threads)

    @property
    def network(self) -> Network:
        return self._learning.network

    @property
    def device(self) -> str:
        return self._device

    @property
    def updates(self) -> int:
        return self._learning.record.progress.updates

    @property
    def state(self) -> np.ndarray:
        """A copy of the state after the latest step that was observed."""
        return self._learning.states[0].astype(self.network.dtype)

    @property
    def learning_rate(self) -> float:
        """The next update's rate. Setting it replaces any schedule."""
        return self._learning.rate()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning.change_rate(rate)

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        epochs: int = 100,
        sample_weight: Any = None,
        shuffle: bool = True,
        initial_state: Any = None,
        validation: tuple[Any, Any] | None = None,
        patience: int | None = None,
        target_loss: float | None = None,
        max_seconds: float | None = None,
        progress: bool | None = None,
        callback: Callable[["Trainer", History], Any] | None = None,
    ) -> History:
        """Train until a stopping rule holds. A second call continues the first."""
        options = FitOptions(epochs, shuffle, patience, target_loss, max_seconds, progress, callback)
        data = training_examples(self, x, y, sample_weight, initial_state)
        fit = Fit(self, data, validation_examples(self, validation), options)
        bar = ProgressBar(progress, epochs, "epochs")
        try:
            return fit.run(self.threads, bar.show)
        finally:
            bar.close()

    def update(self, x: Any, y: Any, sample_weight: Any = None, state: np.ndarray | None = None) -> float:
        """One update on exactly this batch, which advances `state`. Returns the loss before it."""
        if self._on_gpu:
            return self._train_on_batch(x, y, sample_weight, state, None)
        loss = self._entries.train_on_batch(self._address, self._thread_limit, x, y, sample_weight, state, None)
        return self._train_on_batch(x, y, sample_weight, state, None) if type(loss) is tuple else loss

    def gradient(
        self, x: Any, y: Any, sample_weight: Any = None, state: np.ndarray | None = None
    ) -> tuple[float, np.ndarray]:
        """This batch's loss and its gradient, ordered as `get_parameters()`. Advances `state`.

        With device="cuda", the gradient is a device array if `x` is.
        """
        gradient = np.empty(self.network.parameter_count, self.network.dtype)
        loss = self._train_on_batch(x, y, sample_weight, state, gradient)
        return loss, _gpu().beside(x, gradient) if self._on_gpu else gradient

    def _train_on_batch(self, x: Any, y: Any, weights: Any, state: Any, gradient: np.ndarray | None) -> float:
        if self._on_gpu:
            return _gpu().train_on_batch(self._learning, x, y, weights, state, gradient)
        examples = examples_for(self.network, x, y, weights, in_place("state", state))
        return call(self._entries.train_on_batch, self._address, *examples, gradient, threads=self.threads)

    def apply(self, gradient: ArrayLike) -> None:
        """Clip the gradient, then take one step of the optimiser."""
        if self._on_gpu:
            _gpu().apply(self._learning, gradient)
        else:
            call(self._entries.apply, self._address, as_numbers("gradient", gradient))

    def evaluate(self, x: Any, y: Any, sample_weight: Any = None, initial_state: Any = None) -> float:
        """The loss over whole sequences, without the penalty."""
        if self._on_gpu:
            data = training_examples(self, x, y, sample_weight, initial_state)
            return _gpu().evaluate(_gpu().Session(), self._learning, data)
        state = None if initial_state is None else as_numbers("initial_state", initial_state)
        examples = examples_for(self.network, x, y, sample_weight, state)
        return call(self._entries.evaluate, self._address, *examples, threads=self.threads)

    def observe(self, x: Any, y: Any, out: np.ndarray | None = None) -> float:
        """Take a stream's next sample, and update if one is due. The loss and `out` are from before that."""
        if self._on_gpu:
            raise ValueError('device="cuda" cannot observe a stream; use update, or a trainer with device="cpu"')
        loss = self._entries.observe(self._address, 0, x, y, out)
        if type(loss) is tuple:
            self._learning.open_stream()
            arrays = (as_numbers("x", x), as_numbers("y", y), in_place("out", out))
            return call(self._entries.observe, self._address, *arrays)
        return loss

    def reset(self) -> None:
        """Start a new sequence in the stream, dropping samples that still wait for an update."""
        call(self._entries.reset, self._address)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trainer, with its network, to exactly `path`, for `fastbp.load`."""
        with self._learning.exclusively():
            own, network = self._contents(), self.network._contents()
        _storage.write(path, _storage.Contents(network.header | own.header, network.arrays | own.arrays))

    def _contents(self) -> _storage.Contents:
        progress, arrays = self._learning.contents()
        return _storage.Contents({"trainer": dict(vars(self._learning.settings)), "progress": progress}, arrays)

    def _take_over(self, copy: "Trainer") -> None:
        """Become what a copy of this trainer has become elsewhere."""
        with self._learning.exclusively():
            self.network.set_parameters(copy.network.get_parameters())
            self.network.scaling = copy.network.scaling
            self._learning.take_over(copy._learning)

    def __reduce__(self) -> tuple[Any, ...]:
        return trainer_from, (self.network, self._contents(), self._device)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self._learning.settings).items())
        device = ', device="cuda"' if self._on_gpu else ""
        return f"Trainer({self.network!r}, {settings}{device})"


def trainer_from(network: Network, contents: _storage.Contents, device: str = "cpu") -> Trainer:
    trainer = Trainer(network, **contents.header["trainer"], device=device)
    trainer._learning.restore(contents.header["progress"], contents.arrays)
    return trainer

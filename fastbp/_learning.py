"""A trainer's compiled side: the `Learner` record, the memory that it points to, and copies of its state."""

import contextlib
import dataclasses
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbp import _arrays, _checks, _faults
from fastbp._bptt import Chunks, Sliding, Windows
from fastbp._cpu import learner as records
from fastbp._cpu.job import DIFFERENTIATE, EVALUATE, Job
from fastbp._cpu.scratch import release
from fastbp._cpu.second_order import kalman, lbfgs, levenberg_marquardt
from fastbp._cpu.second_order.algebra import row_stride
from fastbp._formulas import losses
from fastbp._formulas.updates import learning_rate
from fastbp._machine import MEMORY
from fastbp._native.records import address_of, aligned_zeros
from fastbp._native.target import PRECISIONS
from fastbp._network import Network
from fastbp._optimizers import LBFGS, SGD, Adam, Cosine, FirstOrder, FullBatch, Kalman, LevenbergMarquardt, Optimizer
from fastbp._settings import Settings
from fastbp._storage import Contents

MOST_MATRIX_PARAMETERS = 5000  # for the optimisers that keep two square matrices of doubles: 400 MB
_FLOAT64 = PRECISIONS["float64"]
_NO_COVARIANCE = np.empty((0, 0))
_TRUNCATIONS = {Chunks: records.CHUNKS, Sliding: records.SLIDING, Windows: records.WINDOWS}
_PROGRESS_FIELDS = ("updates", "beta1_power", "beta2_power", "random")


def _release_scratch(job: Job) -> None:
    if job.rooms.scratch.memory or job.rooms.backup.memory:
        release.callable(_FLOAT64)(address_of(job))


class Learning:
    def __init__(self, network: Network, settings: Settings, seed: int | None) -> None:
        self.network, self.settings, self._precision = network, settings, network._plan.precision
        self.record = learner = records.Learner(network._address, losses.NAMES.index(settings.loss))
        self.address = address_of(learner)
        optimizer, bptt, model = settings.optimizer, settings.bptt, network._model
        learner.batch_size = settings.batch_size or _checks.LARGEST_COUNT
        learner.washout, learner.l2, learner.clip = settings.washout, settings.l2, settings.clip or 0.0
        if bptt is not None:
            learner.truncation = next(code for kind, code in _TRUNCATIONS.items() if isinstance(bptt, kind))
            learner.length, learner.stride = bptt.length, getattr(bptt, "stride", 0)
        self._describe_optimizer(optimizer)
        learner.progress = records.Progress(0, 1.0, 1.0, random.Random(seed).getrandbits(63))

        self.moments = aligned_zeros(learner.moment_count * model.size, network.dtype).reshape(-1, model.size)
        learner.moments = address_of(self.moments)
        covariance_size = 8 * len(self.covariance) * learner.row_stride
        learner.learnt_size = network._weights.nbytes + self.moments.nbytes + covariance_size
        learner.job.backup = address_of(learner.job.rooms.backup)
        learner.job.backup_size = 0 if learner.searches else learner.learnt_size
        self.states = np.zeros((2, model.state_size))  # the stream's state, then its context
        learner.stream.state, learner.stream.context = address_of(self.states), address_of(self.states[1:])
        self._pending: list[np.ndarray] = []

        learner.job.model, learner.job.data, learner.job.loss = network._address, address_of(learner.data), learner.loss
        learner.job.goal = learner.goal
        weakref.finalize(self, _release_scratch, learner.job).atexit = False

    def _describe_optimizer(self, optimizer: Optimizer) -> None:
        learner, self.covariance = self.record, _NO_COVARIANCE
        learner.goal, learner.searches = DIFFERENTIATE, isinstance(optimizer, FullBatch)
        if isinstance(optimizer, Adam):
            learner.moment_count, (learner.beta1, learner.beta2) = 2, optimizer.betas
            learner.epsilon, learner.weight_decay = optimizer.eps, optimizer.weight_decay
        elif isinstance(optimizer, SGD):
            learner.moment_count, learner.beta1 = int(optimizer.momentum > 0), optimizer.momentum
            learner.nesterov = optimizer.nesterov
        elif isinstance(optimizer, LBFGS):
            learner.moment_count, learner.iterate = 2 * optimizer.memory, lbfgs.iterate.address(self._precision)
        else:
            self._describe_matrix_method(optimizer)
        if isinstance(optimizer, FirstOrder):
            self._set_rate(optimizer.lr)

    def _describe_matrix_method(self, optimizer: LevenbergMarquardt | Kalman) -> None:
        learner, network, size = self.record, self.network, self.network.parameter_count
        if size > MOST_MATRIX_PARAMETERS:
            raise ValueError(
                f"{type(optimizer).__name__} takes at most {MOST_MATRIX_PARAMETERS:,} parameters and the network has "
                f"{size:,}; use LBFGS or Adam"
            )
        rows = network.outputs + network.state_size
        learner.goal, learner.row_stride = EVALUATE, row_stride(size + 1)
        products = size * (network.outputs * size + 2 * rows * network.state_size) / (4 * self._precision.lanes)
        learner.job.row_cycles, learner.job.row_threads = products + 2 * rows * size + 500, size // 64
        kernel = levenberg_marquardt.iterate
        if isinstance(optimizer, Kalman):
            learner.noise, learner.drift, kernel = optimizer.noise, optimizer.drift, kalman.iterate
            learner.job.row_cycles, learner.job.row_threads = 8 * learner.job.row_cycles, size // 200
            table = aligned_zeros(size * learner.row_stride, np.float64).reshape(size, -1)
            self.covariance, learner.covariance = table[:, :size], address_of(table)
            np.fill_diagonal(self.covariance, 1)
        learner.iterate = kernel.address(self._precision)

    def _first_order(self) -> FirstOrder:
        if not isinstance(self.settings.optimizer, FirstOrder):
            raise ValueError(f"{type(self.settings.optimizer).__name__} has no learning rate")
        return self.settings.optimizer

    def rate(self) -> float:
        self._first_order()
        learner = self.record
        updates = min(learner.progress.updates, learner.schedule_length)
        return learning_rate(learner.rate, learner.schedule_length, learner.warmup, updates)

    def change_rate(self, rate: float | Cosine) -> None:
        optimizer = dataclasses.replace(self._first_order(), lr=rate)
        self.settings = dataclasses.replace(self.settings, optimizer=optimizer)
        self._set_rate(optimizer.lr)

    def take_over(self, copy: "Learning") -> None:
        if copy.settings.optimizer != self.settings.optimizer:  # a callback changed the rate
            self.change_rate(copy._first_order().lr)
        self.restore(*copy.contents())

    def _set_rate(self, rate: float | Cosine) -> None:
        schedule = (rate.peak, rate.updates, rate.warmup) if isinstance(rate, Cosine) else (rate, 0, 0)
        self.record.rate, self.record.schedule_length, self.record.warmup = schedule

    def open_stream(self) -> None:
        """Make room for the samples that `observe` keeps, if the settings allow a stream."""
        network, bptt, stream = self.network, self.settings.bptt, self.record.stream
        if network.state_size:
            capacity = bptt.length if isinstance(bptt, Chunks | Sliding) else 0
        else:
            capacity = self.settings.batch_size or 0
        widths = [self._precision.padded(size) for size in (network.inputs, network.outputs)]
        if stream.capacity or not 0 < capacity * sum(widths) * network.dtype.itemsize <= MEMORY // 2:
            return
        pending = [aligned_zeros(capacity * width, network.dtype).reshape(capacity, width) for width in widths]
        self._pending = vars(self).setdefault("_stream_memory", pending)  # atomic, should two threads get here
        stream.x, stream.y, stream.capacity = *map(address_of, self._pending), capacity

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keep other threads from training the network."""
        model, claimed = self.network._address, 0
        try:
            if (claimed := records.claim_for_python.callable(_FLOAT64)(model)) < 0:
                raise _faults.exception(_faults.BUSY, 0)
            yield
        finally:
            records.unclaim_for_python.callable(_FLOAT64)(model, claimed)

    def contents(self) -> Contents:
        """All but the network and the settings, without padding."""
        network, stream = self.network, self.record.stream
        header = {name: getattr(self.record.progress, name) for name in _PROGRESS_FIELDS}
        arrays = {"moments": self.moments[:, network._plan.places], "stream_states": self.states.copy()}
        for index, (name, size) in enumerate((("pending_x", network.inputs), ("pending_y", network.outputs))):
            rows = self._pending[index] if stream.pending else np.empty((0, size), network.dtype)
            arrays[name] = rows[: stream.pending, :size].copy()
        if self.record.searches:
            header |= {"pairs": self.record.progress.pairs, "damping": self.record.progress.damping}
        if self.covariance.size:
            arrays["covariance"] = self.covariance.copy()
        return Contents({**header, "steps_seen": stream.seen}, arrays)

    def restore(self, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Kernels trust what is set here, and it may come from a file."""
        network, stream, pending = self.network, self.record.stream, len(arrays["pending_x"])
        shape = (len(self.moments), network.parameter_count)
        moments = _arrays.as_finite("moments", arrays["moments"], shape, network.dtype)
        shapes = [arrays[name].shape for name in ("stream_states", "pending_x", "pending_y")]
        if pending:
            self.open_stream()
        if shapes != [self.states.shape, (pending, network.inputs), (pending, network.outputs)] or (
            pending and pending >= stream.capacity
        ):
            raise ValueError("its stream does not suit its network and settings")
        powers = [_checks.real_number(name, header[name], least=0, below=1 + 1e-15) for name in _PROGRESS_FIELDS[1:3]]
        updates, seen = (_checks.whole_number(name, header[name], least=0) for name in ("updates", "steps_seen"))
        progress = records.Progress(updates, *powers, header["random"])
        if self.record.searches:
            progress.pairs = _checks.whole_number("pairs", header["pairs"], least=0)
            progress.damping = _checks.real_number("damping", header["damping"], least=0)
        if self.covariance.size:
            if arrays["covariance"].shape != self.covariance.shape or not np.isfinite(arrays["covariance"]).all():
                raise ValueError("its covariance does not suit its network")
            self.covariance[:] = arrays["covariance"]

        self.record.progress = progress
        self.moments[:, network._plan.places], self.states[:] = moments, arrays["stream_states"]
        for rows, name in zip(self._pending, ("pending_x", "pending_y"), strict=False):
            rows[:pending, : arrays[name].shape[1]] = arrays[name]
        stream.seen, stream.pending = seen, pending

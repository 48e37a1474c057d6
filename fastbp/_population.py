"""`fit_many`: many trainers in one call, over this machine's cores or an executor's workers."""

import concurrent.futures
import contextlib
import dataclasses
import math
import pickle
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from fastbp import _checks
from fastbp._faults import DivergenceError
from fastbp._fitting import SLICE_SECONDS, Fit, FitOptions, training_examples, validation_examples
from fastbp._history import History
from fastbp._learning import Examples
from fastbp._machine import usable_cores
from fastbp._progress import ProgressBar
from fastbp._trainer import Trainer

_POLL_SECONDS = 0.1


class _Task(NamedTuple):
    """One member's data, as the caller gave it. Members that share data share a task."""

    data: tuple[Any, Any, Any]
    initial_state: Any
    validation: Any


def fit_many(
    trainers: Iterable[Trainer],
    data: Any,
    *,
    threads: int | None = None,
    executor: Executor | None = None,
    **fit_options: Any,
) -> list[History]:
    """Fit each trainer as its own `fit` would. One that diverges is named in a warning, and the others finish.

    `data` is `(x, y)` or `(x, y, sample_weight)`, or a list with such a tuple for each trainer.
    """
    members = _checked_members(trainers)
    threads = None if threads is None else _checks.whole_number("threads", threads)
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    tasks = _tasks(len(members), data, fit_options)
    if unknown := fit_options.keys() - FitOptions.__annotations__.keys():
        raise TypeError(f"fit_many has no option {min(unknown)!r}; it takes those of Trainer.fit")
    options = FitOptions(**fit_options)
    fits = _checked_fits(members, tasks, options)
    bar = ProgressBar(options.progress, len(members), "trainers")
    try:
        if executor is None:
            _run_here(fits, threads, bar.show)
        else:
            _run_on(executor, fits, tasks, threads, bar.show)
    finally:
        bar.close()
    histories = [fit.history for fit in fits]
    if diverged := [str(index) for index, history in enumerate(histories) if history.stop_reason == "diverged"]:
        message = f"training diverged for trainer {', '.join(diverged)}; try a lower learning rate, or clip"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return histories


def _checked_members(trainers: Iterable[Trainer]) -> list[Trainer]:
    members = list(trainers)
    places: dict[int, int] = {}
    for index, trainer in enumerate(members):
        if not isinstance(trainer, Trainer):
            raise TypeError(f"trainers[{index}] must be a Trainer, not {type(trainer).__name__}")
        if (first := places.setdefault(id(trainer.network), index)) != index:
            raise ValueError(f"trainers {first} and {index} have the same network; give each its own")
    return members


def _each(name: str, value: Any, count: int, sizes: tuple[int, ...]) -> list[Any]:
    if isinstance(value, list) and len(value) != count:
        raise ValueError(f"{name} lists {len(value)} entries for {count} trainers; to share it, pass one tuple")
    entries = value if isinstance(value, list) else [value]
    for entry in entries:
        if not (isinstance(entry, tuple) and len(entry) in sizes) and (entry is not None or name == "data"):
            raise TypeError(f"{name} must be a tuple (x, y), or a list with such a tuple for each trainer")
    return entries if isinstance(value, list) else entries * count


def _tasks(count: int, data: Any, fit_options: dict[str, Any]) -> list[_Task]:
    """Takes the options that are data out of `fit_options`."""
    weights, state = fit_options.pop("sample_weight", None), fit_options.pop("initial_state", None)
    validations = _each("validation", fit_options.pop("validation", None), count, (2,))
    shared: dict[tuple[int, ...], _Task] = {}
    tasks = []
    for own, validation in zip(_each("data", data, count, (2, 3)), validations, strict=True):
        if len(own) == 3 and weights is not None:
            raise ValueError("sample weights are given twice, in data and as sample_weight")
        key = tuple(map(id, (*own, None, *(validation or ()))))
        tasks.append(shared.get(key) or shared.setdefault(key, _Task((*own, weights)[:3], state, validation)))
    return tasks


def _checked_fits(members: list[Trainer], tasks: list[_Task], options: FitOptions) -> list[Fit]:
    """Shared data is converted once for each kind of network, and scanned once for each way of reading it."""
    converted: dict[Any, tuple[Examples, Examples | None]] = {}
    checked: dict[Any, Fit] = {}
    firsts: dict[str, Fit] = {}  # on each device
    fits = []
    for index, (trainer, task) in enumerate(zip(members, tasks, strict=True)):
        network, settings = trainer.network, trainer._learning.settings
        form = (id(task), network.inputs, network.state_size > 0, network.readout, trainer.device)
        scoring = (settings.loss, settings.washout, settings.bptt, settings.batch_size)
        reading = (form, network._plan, network._units.fingerprint, scoring)
        try:
            if form not in converted:
                examples = training_examples(trainer, *task.data, task.initial_state)
                converted[form] = (examples, validation_examples(trainer, task.validation))
            fits.append(fit := Fit(trainer, *converted[form], options, firsts.get(trainer.device)))
            firsts.setdefault(trainer.device, fit)
            if (twin := checked.setdefault(reading, fit)) is fit:
                fit.check()
            else:
                fit.epochs.trust(twin.epochs)
        except (TypeError, ValueError, MemoryError) as error:
            raise type(error)(f"for trainer {index}: {error}") from None
    return fits


class _Abandoned(Exception):
    """The caller was interrupted, or another member failed."""


def _run_here(fits: list[Fit], threads: int | None, show: Callable[[float], None]) -> None:
    on_gpu = [fit for fit in fits if fit.history.trainer.device == "cuda"]
    if on_gpu:
        _run_on_gpu(on_gpu, show)
    on_cores = [fit for fit in fits if fit.history.trainer.device == "cpu"]
    _run_on_cores(on_cores, threads, lambda done: show(len(on_gpu) + done))


def _run_on_gpu(fits: list[Fit], show: Callable[[float], None]) -> None:
    """In lockstep: each launch has a block for every member that is still training."""
    from fastbp._device_epochs import launch_together

    def goes_on(slices: Iterator[None]) -> bool:
        try:
            next(slices)
        except (StopIteration, DivergenceError):
            return False
        return True

    with contextlib.ExitStack() as stack:
        running: list[tuple[Any, Iterator[None]]] = [
            (fit, stack.enter_context(contextlib.closing(fit.slices(1, lambda *_: None)))) for fit in fits
        ]
        while running := [(fit, slices) for fit, slices in running if goes_on(slices)]:
            show(len(fits) - sum(1 - len(fit.history.loss) / fit.options.epochs for fit, _ in running))
            launch_together([fit.epochs for fit, _ in running], SLICE_SECONDS)


def _run_on_cores(fits: list[Fit], threads: int | None, show: Callable[[float], None]) -> None:
    cores = threads or usable_cores()
    workers = max(min(cores, len(fits)), 1)
    waiting = [None] * workers + sorted(fits, key=lambda fit: fit.epochs.cost)  # the longest first, for balance
    stop, done = threading.Event(), [0.0] * workers

    def work(worker: int) -> None:
        def report(epochs: float, loss: float | None) -> None:
            if stop.is_set():
                raise _Abandoned
            done[worker] = finished + epochs / fit.options.epochs
            if not worker:
                show(sum(done))

        for finished, fit in enumerate(iter(waiting.pop, None)):  # pop is atomic, even without a GIL
            try:
                fit.run(cores // workers, report)
            except DivergenceError:
                pass
            except _Abandoned:
                return
            except BaseException:
                stop.set()
                raise
            done[worker] = finished + 1

    if workers == 1:
        work(0)
    else:
        _share(work, workers, stop, lambda: show(sum(done)))
    show(len(fits))


def _share(work: Callable[[int], None], workers: int, stop: threading.Event, poll: Callable[[], None]) -> None:
    with ThreadPoolExecutor(workers - 1) as pool:
        try:
            others = [pool.submit(work, worker) for worker in range(1, workers)]
            work(0)
            while concurrent.futures.wait(others, _POLL_SECONDS).not_done:
                poll()
        finally:
            stop.set()
    for other in others:
        other.result()


def _fit_group(pickled: bytes, tasks: list[_Task], options: FitOptions, threads: int | None) -> list[History]:
    """Runs on a worker. The trainers come as bytes, so a task that is run again starts from the same ones."""
    fits = _checked_fits(pickle.loads(pickled), tasks, options)
    _run_here(fits, threads, lambda done: None)
    return [fit.history for fit in fits]


def _run_on(
    executor: Executor,
    fits: list[Fit],
    tasks: list[_Task],
    threads: int | None,
    show: Callable[[float], None],
) -> None:
    # Each group carries the data once. About √n groups of √n balance that against keeping workers busy.
    count = math.ceil(math.sqrt(len(fits)))
    groups: dict[Any, list[Fit]] = {}
    try:
        for first in range(count):
            group = fits[first::count]
            pickled = pickle.dumps([fit.history.trainer for fit in group])
            options = dataclasses.replace(group[0].options, progress=False)
            groups[executor.submit(_fit_group, pickled, tasks[first::count], options, threads)] = group
        done = 0
        for future in concurrent.futures.as_completed(groups):
            if future.exception() is None:  # a failed group is raised below, once the others are safe
                for fit, history in zip(groups[future], future.result(), strict=True):
                    fit.history.trainer._take_over(history.trainer)
                    fit.history = dataclasses.replace(history, trainer=fit.history.trainer)
            show(done := done + len(groups[future]))
    finally:
        for future in groups:
            future.cancel()
    for future in groups:
        future.result()

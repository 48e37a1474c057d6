"""Training checked members in this process: on its cores, and on its GPU."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from fastbp._epochs import SLICE_SECONDS
from fastbp._faults import DivergenceError
from fastbp._fitting import Fit
from fastbp._history import History
from fastbp._machine import usable_cores
from fastbp._population.queue import LONGEST_UPDATE_CYCLES, run_queues
from fastbp._population.workers import OnProgress, run_workers
from fastbp._trainer import Trainer


def run_here(trainers: list[Trainer], twins: list[Fit], threads: int | None, show: OnProgress) -> list[History]:
    histories: dict[int, History] = {}
    for on_gpu, run in ((True, _run_on_gpu), (False, _run_on_cores)):
        if places := [index for index, trainer in enumerate(trainers) if trainer._on_gpu == on_gpu]:
            members = [trainers[index] for index in places], [twins[index] for index in places]
            histories.update(zip(places, run(*members, threads, lambda done: show(len(histories) + done)), strict=True))
    show(len(trainers))
    return [histories[index] for index in range(len(trainers))]


def _run_on_gpu(trainers: list[Trainer], twins: list[Fit], threads: int | None, show: OnProgress) -> list[History]:
    """In lockstep: each launch has a block for every member that is still training."""
    from fastbp._device_epochs import launch_together

    def goes_on(slices: Iterator[None]) -> bool:
        try:
            next(slices)
        except (StopIteration, DivergenceError):
            return False
        return True

    fits = [*map(Fit.for_trainer, twins, trainers)]
    with contextlib.ExitStack() as stack:
        running: list[tuple[Any, Iterator[None]]] = [
            (fit, stack.enter_context(contextlib.closing(fit.slices(1, lambda *_: None)))) for fit in fits
        ]
        while running := [(fit, slices) for fit, slices in running if goes_on(slices)]:
            show(len(fits) - sum(1 - len(fit.history.loss) / fit.options.epochs for fit, _ in running))
            launch_together([fit.epochs for fit, _ in running], SLICE_SECONDS)
    return [fit.history for fit in fits]


def _run_on_cores(trainers: list[Trainer], twins: list[Fit], threads: int | None, show: OnProgress) -> list[History]:
    cores, options = threads or usable_cores(), twins[0].options
    workers = min(cores, len(trainers))
    needs_python = options.callback is not None or options.max_seconds not in (None, math.inf)
    are_brief = workers == 1 or all(twin.epochs.record.update_cycles < LONGEST_UPDATE_CYCLES for twin in set(twins))
    if are_brief and cores // workers == 1 and not needs_python:
        return run_queues(trainers, twins, workers, show)
    fits = [*map(Fit.for_trainer, twins, trainers)]
    waiting = [None] * workers + sorted(fits[::-1], key=lambda fit: fit.epochs.cost)  # the longest first, for balance

    def work(report: OnProgress) -> None:
        for done, fit in enumerate(iter(waiting.pop, None)):  # pop is atomic, even without a GIL
            with contextlib.suppress(DivergenceError):
                fit.run(cores // workers, lambda epochs, loss: report(done + epochs / options.epochs))  # noqa: B023

    run_workers(work, workers, show)
    return [fit.history for fit in fits]

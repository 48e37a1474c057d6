"""Training members on an executor's workers, and bringing what they learnt home."""

import concurrent.futures
import dataclasses
import math
import pickle
from typing import Any

from fastbp._fitting import FitOptions
from fastbp._history import History
from fastbp._population.local import run_here
from fastbp._population.members import MemberData, checked_twins
from fastbp._population.workers import OnProgress
from fastbp._trainer import Trainer


def _fit_group(pickled: bytes, datasets: list[MemberData], options: FitOptions, threads: int | None) -> list[History]:
    """Runs on a worker. The trainers come as bytes, so a task that is run again starts from the same ones."""
    trainers = pickle.loads(pickled)
    return run_here(trainers, checked_twins(trainers, datasets, options), threads, lambda done: None)


def run_on(
    executor: concurrent.futures.Executor,
    trainers: list[Trainer],
    datasets: list[MemberData],
    options: FitOptions,
    threads: int | None,
    show: OnProgress,
) -> list[History]:
    # Each group carries the data once. About √n groups of √n balance that against keeping workers busy.
    count, options = math.ceil(math.sqrt(len(trainers))), dataclasses.replace(options, progress=False)
    groups: dict[Any, range] = {}
    histories: dict[int, History] = {}
    try:
        for first in range(count):
            future = executor.submit(
                _fit_group, pickle.dumps(trainers[first::count]), datasets[first::count], options, threads
            )
            groups[future] = range(first, len(trainers), count)
        for future in concurrent.futures.as_completed(groups):
            if future.exception() is None:  # a failed group is raised below, once the others are safe
                for index, history in zip(groups[future], future.result(), strict=True):
                    trainers[index]._take_over(history.trainer)
                    histories[index] = dataclasses.replace(history, trainer=trainers[index])
            show(len(histories))
    finally:
        for future in groups:
            future.cancel()
    for future in groups:
        future.result()
    return [histories[index] for index in range(len(trainers))]

"""`fit_many`: many trainers in one call, over this machine's cores or an executor's workers."""

import warnings
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

from fastbp import _checks
from fastbp._fitting import FitOptions
from fastbp._history import History
from fastbp._population.local import run_here
from fastbp._population.members import checked_trainers, checked_twins, data_of
from fastbp._population.remote import run_on
from fastbp._progress import ProgressBar
from fastbp._trainer import Trainer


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
    members = checked_trainers(trainers)
    threads = None if threads is None else _checks.whole_number("threads", threads)
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    datasets = data_of(len(members), data, fit_options)
    if unknown := fit_options.keys() - FitOptions.__annotations__.keys():
        raise TypeError(f"fit_many has no option {min(unknown)!r}; it takes those of Trainer.fit")
    options = FitOptions(**fit_options)
    twins = checked_twins(members, datasets, options)
    bar = ProgressBar(options.progress, len(members), "trainers")
    try:
        if executor is None:
            histories = run_here(members, twins, threads, bar.show)
        else:
            histories = run_on(executor, members, datasets, options, threads, bar.show)
    finally:
        bar.close()
    if diverged := [str(index) for index, history in enumerate(histories) if history.stop_reason == "diverged"]:
        message = f"training diverged for trainer {', '.join(diverged)}; try a lower learning rate, or clip"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return histories

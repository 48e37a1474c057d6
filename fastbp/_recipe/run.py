"""The steps of `fit`. All but the last work on copies, so an error leaves the caller's network as it was."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastbp._bptt import Chunks
from fastbp._fitting import FitOptions
from fastbp._history import History
from fastbp._network import Network
from fastbp._recipe.data import Data, Part
from fastbp._recipe.rules import WINDOW, Recipe, choose_recipe, fold_count
from fastbp._recipe.search import UNTESTED_PENALTY, USUAL_TRIALS, Search
from fastbp._trainer import Trainer
from fastbp._units import can_scale_outputs


def fit(
    network: Network,
    x: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    validation: tuple[Any, Any] | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train a network, choosing its scaling, loss, optimiser, penalty, truncation and stopping from the data.

    The penalty is chosen by cross-validation, or on `validation` if that is given. Print the result to see the choices.
    """
    return fit_by(choose_recipe, network, x, y, sample_weight, validation, max_seconds, seed, threads, progress)


def fit_by(
    rule: Callable[[Data], Recipe],
    network: Network,
    x: Any,
    y: Any,
    sample_weight: Any = None,
    validation: tuple[Any, Any] | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> History:
    # These two are built for their checks of the arguments.
    FitOptions(max_seconds=max_seconds, progress=progress)
    Trainer(network, seed=seed, threads=threads)
    random = np.random.default_rng(seed)
    seed = int(random.integers(2**62))
    part = Part.of(network, x, y, sample_weight)
    data, standardized = _checked_data(network.copy(), part, validation, threads)
    recipe = rule(data)
    if recipe.washout and validation is not None:  # the washout may leave none of it to score
        _check(recipe.trainer(data.network, data.lengths, seed, threads), part, validation)
    count = fold_count(data, recipe) if validation is None else min(fold_count(data, recipe), 1)

    deadline = search_deadline = math.inf
    if max_seconds is not None and max_seconds < math.inf:
        deadline, search_deadline, recipe, count = _fit_into(max_seconds, data, recipe, count, threads)
    folds: list[tuple[Data, Any]] = []
    if count and validation is None:
        folds = [(Data(data.network, kept), held) for kept, held in data.folds(count, recipe.washout, random)]
    elif count:
        folds = [(data, validation)]
    losses = Search(recipe, folds, seed, threads, search_deadline).run(progress) if folds else {}
    if recipe.l2 is None:
        recipe = replace(recipe, l2=min(losses, key=losses.__getitem__, default=UNTESTED_PENALTY) / data.scored_numbers)

    trainer = recipe.trainer(network, data.lengths, seed, threads)
    with trainer._learning.exclusively():  # so that a network that is busy elsewhere is not rescaled
        network.scaling = data.network.scaling
        history = trainer.fit(
            part.x,
            part.y,
            epochs=recipe.epochs,
            sample_weight=part.weights,
            validation=validation,
            max_seconds=max(deadline - time.perf_counter(), 0),
            progress=progress,
        )
    history.held_out_loss = {penalty / data.scored_numbers: loss for penalty, loss in losses.items()}
    history.choices = {"standardized": standardized}
    for name in ("loss", "optimizer", "batch_size", "bptt", "washout", "clip", "l2"):
        if value := getattr(trainer, name):
            history.choices[name] = value
    held_out = f"{len(folds)} held-out fold{'s' * (len(folds) > 1)}" if validation is None else "the validation data"
    history.choices["l2 chosen on"] = held_out if losses else "nothing (no search)"
    return history


def _check(trainer: Trainer, part: Part, validation: Any) -> None:
    trainer.fit(part.x, part.y, sample_weight=part.weights, validation=validation, epochs=0, progress=False)


def _checked_data(network: Network, part: Part, validation: Any, threads: int | None) -> tuple[Data, str]:
    """Standardizes the network if it is as it was built, and says which sides."""
    scales_x = bool(network._model.as_built)
    scales_y = scales_x and can_scale_outputs(network.layers[-1])
    if scales_x:  # first, as float32 may hold the values only once they are scaled
        network.standardize(part.x, part.y if scales_y else None)
    bptt = Chunks(WINDOW) if network.state_size and network.readout == "all" else None
    _check(Trainer(network, batch_size=1, bptt=bptt, threads=threads), part, validation)
    data = Data(network, part)
    x, y = data.without_weightless()
    if scales_x and y is not data.targets:
        network.standardize(x, y if scales_y else None)
    return data, "inputs and outputs" if scales_y else "inputs" if scales_x else "nothing"


def _fit_into(
    seconds: float, data: Data, recipe: Recipe, folds: int, threads: int | None
) -> tuple[float, float, Recipe, int]:
    """Time a short run, then give up folds, and after them epochs, until everything should end in time.

    Returns the deadlines of the whole and of the search, and what is left of the recipe and the folds.
    """
    trainer = recipe.trainer(data.network.copy(), data.lengths, 0, threads)
    x, y, weights = data.part
    _ = trainer._entries.continue_run, trainer._entries.evaluate  # compiling them is not counted
    start = time.perf_counter()
    trainer.fit(x, y, sample_weight=weights, epochs=recipe.epochs, max_seconds=min(seconds / 20, 0.2), progress=False)
    spent = time.perf_counter() - start
    run = spent / max(trainer.updates, 1) * recipe.updates_per_epoch(data.lengths) * recipe.epochs
    runs = 0.8 * max(seconds - spent, 0) / run
    folds = min(folds, max(int((runs - 1) / USUAL_TRIALS), 1))
    share = min(runs / (USUAL_TRIALS * folds + 1), 1)
    if share * recipe.epochs < 1:
        folds, share = 0, min(runs, 1)
    recipe = replace(recipe, epochs=max(int(share * recipe.epochs), 1))
    return start + seconds, start + seconds - 1.5 * share * run, recipe, folds

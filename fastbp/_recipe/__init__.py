"""`fit`: training with no settings."""

import math
import time
from typing import Any

import numpy as np

from fastbp import _checks
from fastbp._fitting import FitOptions
from fastbp._history import History
from fastbp._network import Network
from fastbp._recipe import rules, search
from fastbp._recipe.data import Data, Part
from fastbp._trainer import Trainer


def _has_linear_outputs(network: Network) -> bool:
    try:
        network._check_outputs_can_be_scaled()
    except ValueError:
        return False
    return True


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
    """Train a network, choosing its scaling, loss, optimiser, penalty, truncation and stopping from the data."""
    start = time.perf_counter()
    FitOptions(max_seconds=max_seconds, progress=progress)
    Trainer(network, seed=seed, threads=threads)
    seconds = math.inf if max_seconds is None else max_seconds
    random = np.random.default_rng(_checks.seed(seed))
    seed = int(random.integers(2**62))
    part, copy = Part.of(network, x, y, sample_weight), network.copy()
    if network._model.as_built:
        copy.standardize(part.x, part.y if _has_linear_outputs(network) else None)
    Trainer(copy, batch_size=1).fit(part.x, part.y, sample_weight=part.weights, validation=validation, epochs=0)
    data = Data(copy, part)
    recipe = rules.choose_recipe(data)
    pairs: list[Any] = [(data.part, validation)]
    if validation is None:
        pairs = data.folds(rules.fold_count(data, recipe), recipe.washout, random)
    folds = search.Folds(data, recipe, pairs, seed, threads)
    losses = search.search(lambda penalty: folds.held_out_loss(penalty, start + seconds / 2)) if pairs else {}
    penalty = min(losses, key=losses.__getitem__, default=search.UNTESTED)
    trainer = recipe.trainer(network, data.lengths, penalty / data.scored_numbers, seed, threads)
    network.scaling = copy.scaling
    return trainer.fit(
        part.x,
        part.y,
        epochs=recipe.epochs,
        sample_weight=part.weights,
        validation=validation,
        max_seconds=max(start + seconds - time.perf_counter(), 0),
        progress=progress,
    )

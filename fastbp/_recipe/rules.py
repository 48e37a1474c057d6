"""The rules that choose how to train. They count work and never read the clock, so a seed fixes the result."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastbp._bptt import Chunks, Windows
from fastbp._network import Network
from fastbp._optimizers import LBFGS, Adam, Cosine, LevenbergMarquardt, Optimizer
from fastbp._recipe.data import Data
from fastbp._settings import last_activation
from fastbp._trainer import Trainer

# Work is counted in weights times the rows that pass forward and back through them, doubled in float64.
SECOND = 2e10  # roughly, on one core
ROW_OVERHEAD, STEP_OVERHEAD = 200, 1000  # beside the weights, for a sample and for a recurrent step

MOST_MARQUARDT_PARAMETERS = 200
REGRESSION_EFFORT = 4  # a value goes on improving long after a class is decided
WINDOW, WASHOUT = 200, 50


@dataclass(frozen=True)
class Recipe:
    """A run's settings."""

    loss: str
    optimizer: Optimizer  # Adam's rate is the peak of a cosine
    epochs: int
    epoch_work: float
    batch_size: int | None = None
    bptt: Chunks | Windows | None = None
    washout: int = 0
    clip: float | None = None
    l2: float | None = None  # None leaves it to the search

    @property
    def work(self) -> float:
        return self.epochs * self.epoch_work

    def trainer(self, network: Network, lengths: np.ndarray, seed: int, threads: int | None) -> Trainer:
        """A trainer for items of these lengths."""
        optimizer = self.optimizer
        if isinstance(optimizer, Adam) and not isinstance(optimizer.lr, Cosine):
            updates = self.epochs * self.updates_per_epoch(lengths)
            optimizer = replace(optimizer, lr=Cosine(optimizer.lr, updates, warmup=updates // 20))
        return Trainer(
            network,
            loss=self.loss,
            optimizer=optimizer,
            batch_size=self.batch_size,
            bptt=self.bptt,
            washout=self.washout,
            l2=self.l2 or 0.0,
            clip=self.clip,
            seed=seed,
            threads=threads,
        )

    def items(self, lengths: np.ndarray) -> int:
        if isinstance(self.bptt, Windows):
            return int(np.ceil(np.maximum(lengths - self.washout, 0) / (self.bptt.length - self.washout)).sum())
        return len(lengths)

    def updates_per_epoch(self, lengths: np.ndarray) -> int:
        """At most: under `Chunks`, a batch lasts as long as its longest sequence."""
        batches = math.ceil(self.items(lengths) / self.batch_size) if self.batch_size else 1
        if isinstance(self.bptt, Chunks):
            return int(np.maximum(np.ceil(np.sort(lengths)[-batches:] / self.bptt.length), 1).sum())
        return batches


def choose_loss(data: Data) -> str:
    activation, targets = last_activation(data.network.layers[-1]), data.targets
    if activation == "sigmoid" and ((targets == 0) | (targets == 1) | np.isnan(targets)).all():
        return "binary_cross_entropy"
    return "cross_entropy" if activation == "softmax" else "mse"


def _pass_work(data: Data) -> float:
    overhead = STEP_OVERHEAD if data.network.state_size else ROW_OVERHEAD
    return data.steps * (data.network.parameter_count + overhead) * data.network.dtype.itemsize / 4


def choose_recipe(data: Data) -> Recipe:
    """The strongest method that is cheap enough."""
    network, loss, work = data.network, choose_loss(data), _pass_work(data)
    size = network.parameter_count
    matrix_work = 2 * work * (network.outputs + network.state_size) + (data.scored_numbers + size) * size**2 / 4
    marquardt = Recipe(loss, LevenbergMarquardt(), 100, matrix_work)
    if loss == "mse" and size <= MOST_MARQUARDT_PARAMETERS and marquardt.work <= 2 * SECOND:
        return marquardt
    lbfgs = Recipe(loss, LBFGS(30), 250 * (REGRESSION_EFFORT if loss == "mse" else 1), work)
    return lbfgs if not network.state_size and lbfgs.work <= SECOND / 2 else minibatch_recipe(data)


def minibatch_recipe(data: Data, batch_size: int | None = None, rate: float | None = None) -> Recipe:
    network, loss = data.network, choose_loss(data)
    hidden_units = max(sum(layer.units for layer in network.layers[:-1]), 1)
    recipe = Recipe(loss, Adam(rate or min(0.02, 1 / hidden_units)), 1, _pass_work(data), clip=1.0)
    if data.scores_steps and data.longest > 2 * WINDOW:
        if data.scored_rows(WASHOUT).sum() >= 0.9 * data.scored_rows().sum():
            recipe = replace(recipe, bptt=Windows(WINDOW), washout=WASHOUT)
        else:
            recipe = replace(recipe, bptt=Chunks(WINDOW))
    largest = 16 if network.state_size else 128
    recipe = replace(recipe, batch_size=batch_size or min(largest, math.ceil(recipe.items(data.lengths) / 4)))
    epochs = 30 * math.sqrt(data.scored_numbers) / recipe.updates_per_epoch(data.lengths)
    if loss == "mse":
        epochs = min(max(SECOND / recipe.epoch_work, epochs), REGRESSION_EFFORT * epochs)
    return replace(recipe, epochs=max(math.ceil(epochs), 3))


def fold_count(data: Data, recipe: Recipe) -> int:
    """As many as are cheap; none if the targets leave too little room to overfit to be worth a search."""
    is_slow = recipe.work > SECOND / 2
    if recipe.l2 is not None or data.scored_numbers >= (10 if is_slow else 1000) * data.network.parameter_count:
        return 0
    # Adam stops short of the minimum, so its penalty matters less.
    budget = SECOND / (10 if isinstance(recipe.optimizer, Adam) else 6)
    # One stretch of a sequence can be unlike all the rest.
    fewest = 3 if data.scores_steps and not is_slow else 1
    return min(max(int(budget / recipe.work), fewest), 10)

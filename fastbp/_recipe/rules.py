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

# Work is counted in weights times the rows that pass forward and back through them.
SECOND = 2e10  # roughly, on one core
ROW_OVERHEAD = 200
WINDOW = 200


@dataclass(frozen=True)
class Recipe:
    """All of a run's settings but the penalty."""

    loss: str
    optimizer: Optimizer  # Adam's rate is the peak of a cosine
    epochs: int
    epoch_work: float
    batch_size: int | None = None
    bptt: Chunks | Windows | None = None
    washout: int = 0
    clip: float | None = None

    @property
    def work(self) -> float:
        return self.epochs * self.epoch_work

    def trainer(self, network: Network, lengths: np.ndarray, l2: float, seed: int, threads: int | None) -> Trainer:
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
            l2=l2,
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


def choose_loss(network: Network, targets: np.ndarray) -> str:
    activation = last_activation(network.layers[-1])
    if activation == "sigmoid" and ((targets == 0) | (targets == 1) | np.isnan(targets)).all():
        return "binary_cross_entropy"
    return "cross_entropy" if activation == "softmax" else "mse"


def choose_recipe(data: Data) -> Recipe:
    network = data.network
    loss, size = choose_loss(network, data.targets), network.parameter_count
    work = data.steps * (size + ROW_OVERHEAD)
    matrix_work = work * (network.outputs + network.state_size) * 4 + (data.scored_numbers + size) * size**2 / 8
    if loss == "mse" and size <= 200 and 100 * matrix_work <= 2 * SECOND:
        return Recipe(loss, LevenbergMarquardt(), 100, matrix_work)
    if not network.state_size and 1000 * work <= 2 * SECOND:
        return Recipe(loss, LBFGS(30), 1000, work)
    return minibatch_recipe(data)


def minibatch_recipe(data: Data, batch_size: int | None = None, rate: float | None = None) -> Recipe:
    network = data.network
    work = data.steps * (network.parameter_count + ROW_OVERHEAD)
    recipe = Recipe(choose_loss(network, data.targets), Adam(rate or 0.01), 1, work, clip=1.0)
    if data.scores_steps and data.longest > 2 * WINDOW:
        if data.scored_rows(WINDOW // 4).sum() >= 0.9 * data.scored_rows().sum():
            recipe = replace(recipe, bptt=Windows(WINDOW), washout=WINDOW // 4)
        else:
            recipe = replace(recipe, bptt=Chunks(WINDOW))
    largest = 16 if network.state_size else 128
    recipe = replace(recipe, batch_size=batch_size or min(largest, math.ceil(recipe.items(data.lengths) / 4)))
    updates = 30 * math.sqrt(data.scored_numbers)
    return replace(recipe, epochs=max(math.ceil(updates / recipe.updates_per_epoch(data.lengths)), 5))


def fold_count(data: Data, recipe: Recipe) -> int:
    """As many as are cheap; none where the targets are too many for the network to overfit."""
    if data.scored_numbers >= 100 * data.network.parameter_count and recipe.work > SECOND / 8:
        return 0
    return min(max(int(SECOND / 6 / recipe.work), 1), 10)

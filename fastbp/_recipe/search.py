"""Choosing the penalty by its loss on held-out data.

A penalty is counted against the summed loss, as `l2` times the scored numbers, so one value suits folds of any size.
"""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

from fastbp._population import fit_many
from fastbp._recipe.data import Data, Part
from fastbp._recipe.rules import Recipe

# In powers of ten.
FIRST, WEAKEST, STRONGEST = (-1, 0, -2), -8, 4
UNTESTED = 0.01  # the penalty where none can be compared


class OutOfTime(Exception):
    pass


class Folds:
    def __init__(self, data: Data, recipe: Recipe, pairs: list[tuple[Part, Any]], seed: int, threads: int | None):
        self.network, self.recipe, self.seed, self.threads = data.network, recipe, seed, threads
        self.kept, self.held = [Data(data.network, kept) for kept, _ in pairs], [held for _, held in pairs]

    def held_out_loss(self, penalty: float, deadline: float) -> float:
        """The mean over the folds, each trained from the network's present weights."""
        recipe = self.recipe
        trainers = [
            recipe.trainer(self.network.copy(), kept.lengths, penalty / kept.scored_numbers, self.seed, self.threads)
            for kept in self.kept
        ]

        seconds = None if deadline == math.inf else max(deadline - time.perf_counter(), 0) / len(trainers)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "training diverged")
            parts = [kept.part for kept in self.kept]
            histories = fit_many(
                trainers, parts, threads=self.threads, epochs=recipe.epochs, max_seconds=seconds, progress=False
            )
        reasons = {history.stop_reason for history in histories}
        if "max_seconds" in reasons:
            raise OutOfTime
        loss = sum(trainer.evaluate(*held) for trainer, held in zip(trainers, self.held, strict=True)) / len(trainers)
        return loss if math.isfinite(loss) and "diverged" not in reasons else math.inf


def search(loss_of: Callable[[float], float]) -> dict[float, float]:
    """Go by powers of ten until the best penalty lies between two others, then try half a power each way."""
    losses: dict[float, float] = {}

    def best_after(*powers: float) -> float:
        for power in powers:
            if power not in losses and WEAKEST <= power <= STRONGEST:
                losses[power] = loss_of(10.0**power)
        return min(losses, key=losses.__getitem__)

    try:
        best = best_after(*FIRST)
        while (better := best_after(best + 1, best - 1)) != best:
            best = better
        best_after(best + 0.5, best - 0.5)
    except OutOfTime:
        pass
    return {10.0**power: losses[power] for power in sorted(losses)}

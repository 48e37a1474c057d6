"""Choosing the penalty by its loss on held-out data.

A penalty is counted against the summed loss, as `l2` times the scored numbers, so one value suits folds of any size.
"""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

from fastbp._population import fit_many
from fastbp._progress import ProgressBar
from fastbp._recipe.data import Data
from fastbp._recipe.rules import Recipe

# In powers of ten. All weak penalties overfit about equally, so a search that began among them could stall there.
FIRST, WEAKEST, STRONGEST = (1, 0, -1), -8, 4
USUAL_TRIALS = 6
UNTESTED_PENALTY = 1e-3


class _OutOfTime(Exception):
    pass


@dataclass
class Search:
    recipe: Recipe
    folds: list[tuple[Data, Any]]  # what to train on, and the arrays that are held out
    seed: int
    threads: int | None
    deadline: float

    def run(self, progress: bool | None) -> dict[float, float]:
        """Each penalty's loss. Go by powers of ten until the best lies between two others, then by halves of one."""
        losses: dict[float, float] = {}
        bar = ProgressBar(progress, USUAL_TRIALS, "penalties")

        def best_after(*powers: float) -> float:
            for power in powers:
                if power not in losses and WEAKEST <= power <= STRONGEST:
                    losses[power] = self._held_out_loss(10.0**power)
                    bar.show(len(losses))
            return min(losses, key=losses.__getitem__)

        try:
            best = best_after(*FIRST)
            while (better := best_after(best + 1, best - 1)) != best:
                best = better
            best_after(best + 0.5, best - 0.5)
            bar.show(USUAL_TRIALS)
        except _OutOfTime:
            pass
        finally:
            bar.close()
        return {10.0**power: loss for power, loss in sorted(losses.items(), reverse=True)}

    def _held_out_loss(self, penalty: float) -> float:
        """The mean over the folds, each trained from the network's present weights."""
        trainers = [
            replace(self.recipe, l2=penalty / kept.scored_numbers).trainer(
                kept.network.copy(), kept.lengths, self.seed, self.threads
            )
            for kept, _ in self.folds
        ]
        histories = fit_many(
            trainers,
            [kept.part for kept, _ in self.folds],
            threads=self.threads,
            epochs=self.recipe.epochs,
            max_seconds=max(self.deadline - time.perf_counter(), 0) / len(trainers),
            progress=False,
        )
        reasons = {history.stop_reason for history in histories}
        if "max_seconds" in reasons:
            raise _OutOfTime
        if "diverged" in reasons:
            return math.inf
        losses = [trainer.evaluate(*held) for trainer, (_, held) in zip(trainers, self.folds, strict=True)]
        return sum(losses) / len(losses) if math.isfinite(sum(losses)) else math.inf

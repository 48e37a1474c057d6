"""Training data that can be counted and cut into folds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastbp._arrays import Given, as_companion, as_inputs, for_many_passes
from fastbp._network import Network

FEWEST_PARTS = 5  # so that a fold trains on at least four fifths of the data


class Part(NamedTuple):
    x: Given
    y: Given
    weights: Given | None

    @classmethod
    def of(cls, network: Network, x: Any, y: Any, weights: Any) -> "Part":
        x = as_inputs(x, network.inputs, network.state_size > 0)
        y = as_companion("y", y, x, per_step=network.readout == "all")
        weights = None if weights is None else as_companion("sample_weight", weights, x)
        return cls(for_many_passes(x), for_many_passes(y), weights)

    def take(self, items: np.ndarray) -> "Part":
        def taken(given: Any) -> Any:
            return [given[item] for item in items] if isinstance(given, list) else given[items]

        return Part(taken(self.x), taken(self.y), None if self.weights is None else taken(self.weights))


def _joined(given: Given) -> np.ndarray:
    return np.concatenate(given) if isinstance(given, list) else given


class Data:
    """Items, which are samples or sequences, and their rows of targets. A trainer must have checked the arrays."""

    def __init__(self, network: Network, part: Part) -> None:
        x, y, weights = part
        if network.state_size and not isinstance(x, list) and x.ndim < 3:
            x, y = x.reshape(1, len(x), -1), np.asarray(y)[None]
            weights = None if weights is None else np.reshape(weights, (1, -1) if np.size(weights) > 1 else 1)
        self.network, self.part, self.items = network, Part(x, y, weights), len(x)
        if isinstance(x, list):
            self.lengths = np.array([len(sequence) for sequence in x])
        else:
            self.lengths = np.broadcast_to(x.shape[1] if network.state_size else 1, self.items)
        self.steps, self.longest = int(self.lengths.sum()), int(self.lengths.max())
        self.scores_steps = network.state_size > 0 and network.readout == "all"
        self.targets = _joined(y).reshape(self.steps if self.scores_steps else self.items, -1)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def _weights(self) -> np.ndarray:
        """One for each row of targets."""
        if self.part.weights is None:
            return np.broadcast_to(1.0, len(self.targets))
        weights = _joined(self.part.weights).ravel()
        if len(weights) == len(self.targets) and (isinstance(self.part.weights, list) or self.longest == 1):
            return weights
        if len(weights) == self.items and not isinstance(self.part.weights, list):
            return np.repeat(weights, self.lengths) if self.scores_steps else weights
        return weights if self.scores_steps else weights[self._starts + self.lengths - 1]

    def scored_rows(self, washout: int = 0) -> np.ndarray:
        """Which rows of targets add to the loss."""
        missing = np.isnan(self.targets)
        is_softmax = getattr(self.network.layers[-1], "activation", None) == "softmax"
        scored = ~(missing.any(1) if is_softmax else missing.all(1)) & (self._weights > 0)
        for step in range(washout):
            scored[self._starts[self.lengths > step] + step] = False
        return scored

    @cached_property
    def scored_numbers(self) -> int:
        return int((~np.isnan(self.targets))[self.scored_rows()].sum())

    def weighed_targets(self) -> np.ndarray:
        """The rows of targets, less those that have no weight."""
        return self.targets if self.part.weights is None else self.targets[self._weights > 0]

    def folds(self, count: int, washout: int, random: np.random.Generator) -> list[tuple[Part, Part]]:
        """Up to `count` pairs of parts, one to train on and one held out; none if there is too little to share."""
        scored, parts = np.flatnonzero(self.scored_rows(washout)), max(count, FEWEST_PARTS)
        items = np.unique(np.searchsorted(self._starts, scored, "right") - 1) if self.scores_steps else scored
        if self.scores_steps and len(items) < 2 * parts:
            return list(self._stretches(scored, min(parts, len(scored)), count))
        items = random.permutation(items)
        if not self.scores_steps:  # dealt in the order of their targets, so that each class is shared evenly
            keys = np.nan_to_num(self.targets[items]) @ np.arange(1, self.targets.shape[1] + 1)
            items = items[np.argsort(keys, kind="stable")]
        parts = min(parts, len(items))
        hands = np.arange(len(items)) % parts
        return [
            (self.part.take(np.sort(items[hands != hand])), self.part.take(np.sort(items[hands == hand])))
            for hand in range(min(count, parts) if parts > 1 else 0)
        ]

    def _stretches(self, scored: np.ndarray, parts: int, count: int) -> Iterator[tuple[Part, Part]]:
        """Neighbouring steps are alike, so whole stretches are held out: by weight, as the state must run on."""
        for stretch in np.array_split(scored, parts)[::-1][: count if parts > 1 else 0]:
            held = np.zeros(self.steps)
            held[stretch] = self._weights[stretch]
            kept = self._weights - held
            yield (
                self.part._replace(weights=np.split(kept, self._starts[1:])),
                self.part._replace(weights=np.split(held, self._starts[1:])),
            )

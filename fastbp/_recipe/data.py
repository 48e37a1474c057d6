"""Training data that can be counted and cut into folds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastbp._arrays import Given, as_companion, as_inputs, for_many_passes
from fastbp._network import Network
from fastbp._settings import last_activation

FEWEST_PARTS = 5  # so that a fold trains on at least four fifths of the data


class Part(NamedTuple):
    """Arrays in the forms that a trainer takes."""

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
        weights = self.part.weights
        if weights is None:
            return np.broadcast_to(1.0, len(self.targets))
        if not isinstance(weights, list) and weights.ndim == 1:
            return np.repeat(weights, self.lengths) if self.scores_steps else weights
        per_step = _joined(weights).ravel()
        return per_step if self.scores_steps else per_step[self._starts + self.lengths - 1]

    @cached_property
    def _counts(self) -> np.ndarray:
        """How many numbers the loss scores in each row of targets; a row of probabilities is one."""
        present = ~np.isnan(self.targets)
        is_softmax = last_activation(self.network.layers[-1]) == "softmax"
        return (present.all(1) if is_softmax else present.sum(1, np.int32)) * (self._weights > 0)

    @cached_property
    def scored_numbers(self) -> int:
        return int(self._counts.sum())

    def scored_rows(self, washout: int = 0) -> np.ndarray:
        """Which rows of targets add to the loss."""
        scored = self._counts > 0
        for step in range(washout):
            scored[self._starts[self.lengths > step] + step] = False
        return scored

    def without_weightless(self) -> tuple[Given, np.ndarray]:
        """The inputs and the rows of targets, less those that zero weights leave without any effect."""
        if self.part.weights is None or (weighs := self._weights > 0).all():
            return self.part.x, self.targets
        return self.part.x if self.scores_steps else self.part.take(np.flatnonzero(weighs)).x, self.targets[weighs]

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

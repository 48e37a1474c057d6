"""Gradients, updates and unshuffled epochs, one sequence at a time.

A dense model takes `x` as (samples, inputs). A recurrent one takes a list or array of (time, inputs)
sequences, and a `state` with a row for each.
"""

from typing import NamedTuple

import numpy as np

from .losses import LOSSES
from .optimizers import Adam


class Window(NamedTuple):
    start: int
    scored_from: int
    end: int


class Chunks(NamedTuple):
    length: int

    def windows(self, steps):
        starts = range(0, steps, self.length)
        return [Window(start, start, min(start + self.length, steps)) for start in starts]


class Sliding(NamedTuple):
    length: int
    stride: int = 1

    def windows(self, steps):
        end = min(self.length, steps)
        windows = [Window(0, max(end - self.stride, 0), end)]
        while end < steps:
            scored_from, end = end, min(end + self.stride, steps)
            windows.append(Window(end - self.length, scored_from, end))
        return windows


class Sequence(NamedTuple):
    """`scored` and `weight` have an entry for each term of the loss, and are zero where it is unscored."""

    x: np.ndarray
    target: np.ndarray
    scored: np.ndarray
    weight: np.ndarray


class Score(NamedTuple):
    """Sums over scored terms."""

    loss: float
    gradient: np.ndarray
    weight: float
    count: int


def add(scores):
    return Score(*map(sum, zip(*scores, strict=True)))


class Trainer:
    def __init__(self, model, loss=None, optimizer=None, batch_size=32, bptt=None, washout=0, l2=0.0, clip=None):
        softmax = getattr(model.layers[-1], "activation", None) == "softmax"
        self.model, self.loss = model, loss or ("cross_entropy" if softmax else "mse")
        self.optimizer, self.batch_size, self.bptt = optimizer or Adam(), batch_size, bptt
        self.washout, self.l2, self.clip, self.updates = washout, l2, clip, 0

    def sequence(self, x, y, weight, washout):
        model, y = self.model, np.asarray(y, np.float64)
        if model.readout == "last":
            y = np.concatenate([np.full((len(x) - 1, *y.shape), np.nan), [y]])
        if self.loss == "cross_entropy" and y.ndim == 1:
            y = np.where(np.isnan(y[:, None]), np.nan, y[:, None] == np.arange(model.outputs))
        target = (y - model.output_offset) / model.output_scale
        scored = ~np.isnan(target)
        if self.loss == "cross_entropy":
            scored = scored.all(axis=1, keepdims=True)
        scored[:washout] = False
        weight = np.reshape(weight, (-1, 1)).astype(np.float64)
        return Sequence(x, np.nan_to_num(target), scored, scored * weight)

    def sequences(self, x, y, sample_weight, washout):
        weights = np.ones(len(x)) if sample_weight is None else sample_weight
        if not self.model.state_size:
            return [self.sequence(x, y, weights, 0)]
        return [self.sequence(*parts, washout) for parts in zip(x, y, weights, strict=True)]

    def score(self, sequence, state, window=None):
        """Unfold one window, or the whole sequence, from `state`; return its score and final state."""
        start, scored_from, end = window or Window(0, 0, len(sequence.x))
        x, target, scored, weight = (array[start:end] for array in sequence)
        due = np.arange(start, end)[:, None] >= scored_from
        y, state, back = self.model.forward(x, state, stop_at_sums="entropy" in self.loss)
        terms, delta = LOSSES[self.loss](y, target)
        weight = weight * due
        return Score((weight * terms).sum(), back(weight * delta)[0], weight.sum(), (scored & due).sum()), state

    def divisor(self, weight):
        return 1.0 if self.loss == "sse" else weight

    def penalty(self):
        """The l2 term and its gradient."""
        weights = self.model.get_parameters() * self.model.is_weight()
        return self.l2 * weights @ weights, 2 * self.l2 * weights

    def score_whole(self, x, y, sample_weight, state, washout):
        """Score whole sequences, advancing `state` if there is one."""
        scores = []
        for index, sequence in enumerate(self.sequences(x, y, sample_weight, washout)):
            score, final = self.score(sequence, None if state is None else state[index])
            scores.append(score)
            if state is not None:
                state[index] = final
        return add(scores)

    def evaluate(self, x, y, sample_weight=None, initial_state=None):
        state = None if initial_state is None else np.array(initial_state, np.float64)
        score = self.score_whole(x, y, sample_weight, state, self.washout)
        return score.loss / self.divisor(score.weight)

    def gradient(self, x, y, sample_weight=None, state=None):
        score = self.score_whole(x, y, sample_weight, state, self.washout if state is None else 0)
        if not score.weight:
            return 0.0, score.gradient
        penalty, penalty_gradient = self.penalty()
        divisor = self.divisor(score.weight)
        return score.loss / divisor + penalty, score.gradient / divisor + penalty_gradient

    def apply(self, gradient):
        norm = np.linalg.norm(gradient)
        if self.clip is not None and norm > self.clip:
            gradient = gradient * self.clip / norm
        self.model.set_parameters(self.optimizer.step(self.model.get_parameters(), gradient, self.updates))
        self.updates += 1

    def fit(self, x, y, epochs, sample_weight=None, initial_state=None):
        """Train without shuffling, and return each epoch's loss."""
        data = self.sequences(x, y, sample_weight, self.washout)
        size, losses = self.batch_size or len(x), []
        bptt = self.bptt or Chunks(max(len(s.x) for s in data))
        if not self.model.state_size:
            bptt = Chunks(size)  # Batches of samples are chunks of one stateless sequence.
        firsts = [min((window[1] for window in bptt.windows(len(s.x))), default=0) for s in data]  # step to be scored
        mean_weight = sum(s.weight[first:].sum() for s, first in zip(data, firsts, strict=True))
        mean_weight /= sum(s.scored[first:].sum() for s, first in zip(data, firsts, strict=True))
        for _ in range(epochs):
            states, scores = [None] * len(data) if initial_state is None else list(initial_state), []
            for first in range(0, len(data), size):
                batch = slice(first, first + size)
                scores += self.train_in_lockstep(data[batch], states[batch], bptt, mean_weight)
            epoch = add(scores)
            losses.append(epoch.loss / self.divisor(epoch.weight))
        return losses

    def train_in_lockstep(self, batch, states, bptt, mean_weight):
        """Make one update for each window position of a batch, and return the scores."""
        remaining, scores = [bptt.windows(len(sequence.x)) for sequence in batch], []
        while any(remaining):
            windows = {i: left.pop(0) for i, left in enumerate(remaining) if left}
            results = {i: self.score(batch[i], states[i], window) for i, window in windows.items()}
            score = add(part for part, _ in results.values())
            scores.append(score)
            if score.weight:
                self.apply(score.gradient / self.divisor(score.count * mean_weight) + self.penalty()[1])
            for i, window in windows.items():
                if isinstance(bptt, Chunks):
                    states[i] = results[i][1]
                elif remaining[i]:
                    passed = batch[i].x[window.start : remaining[i][0].start]
                    _, states[i], _ = self.model.forward(passed, states[i])
        return scores

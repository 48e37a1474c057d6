"""Each loss gives its terms, and their derivatives by the outputs (for the entropies, by the sums)."""

import numpy as np

from .activations import log_softmax, sigmoid


def squared(y, target):
    return (y - target) ** 2, 2 * (y - target)


def absolute(y, target):
    return np.abs(y - target), np.sign(y - target)


def huber(y, target):
    error = y - target
    return np.where(np.abs(error) <= 1, error**2 / 2, np.abs(error) - 0.5), np.clip(error, -1, 1)


def binary_cross_entropy(s, target):
    return np.logaddexp(0, s) - target * s, sigmoid(s) - target


def cross_entropy(s, target):
    """One term a row, where the others have one a number."""
    log_y = log_softmax(s)
    return -(target * log_y).sum(axis=-1, keepdims=True), np.exp(log_y) - target


LOSSES = {
    "sse": squared,
    "mse": squared,
    "mae": absolute,
    "huber": huber,
    "binary_cross_entropy": binary_cross_entropy,
    "cross_entropy": cross_entropy,
}

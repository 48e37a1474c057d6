"""Activations and their derivatives, as functions of a unit's sum."""

import numpy as np


def sigmoid(s):
    small = np.exp(-np.abs(s))
    return np.where(s >= 0, 1, small) / (1 + small)


def log_softmax(s):
    shifted = s - s.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


# name: (function, derivative)
ELEMENTWISE = {
    "identity": (lambda s: s, np.ones_like),
    "sigmoid": (sigmoid, lambda s: sigmoid(s) * sigmoid(-s)),
    "tanh": (np.tanh, lambda s: 1 - np.tanh(s) ** 2),
    "relu": (lambda s: np.maximum(s, 0), lambda s: np.where(s > 0, 1.0, 0.0)),
    "leaky_relu": (lambda s: np.where(s > 0, s, 0.01 * s), lambda s: np.where(s > 0, 1.0, 0.01)),
    "softplus": (lambda s: np.logaddexp(0, s), sigmoid),
    "silu": (lambda s: s * sigmoid(s), lambda s: sigmoid(s) * (1 + s * sigmoid(-s))),
    "sin": (np.sin, np.cos),
}


def activate(name, s):
    """Return the output, and a function that turns the output's delta into the sum's."""
    if name == "softmax":
        y = np.exp(log_softmax(s))
        return y, lambda dy: y * (dy - (dy * y).sum(axis=-1, keepdims=True))
    function, derivative = ELEMENTWISE[name]
    return function(s), lambda dy: dy * derivative(s)

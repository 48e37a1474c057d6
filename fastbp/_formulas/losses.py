"""Losses of one output, each with its derivative.

`y` is the output, `s` the last layer's sum and `gain` its gain. The entropies differentiate by the sum,
the others by the output.
"""

from fastbp._formulas import Math, Number
from fastbp._formulas.activations import softplus


def squared(xp: Math, y: Number, target: Number, s: Number, gain: Number) -> tuple[Number, Number]:
    error = y - target
    return error * error, error + error


def absolute(xp: Math, y: Number, target: Number, s: Number, gain: Number) -> tuple[Number, Number]:
    error = y - target
    return xp.abs(error), xp.where(error > 0, 1, xp.where(error < 0, -1, 0))


def huber(xp: Math, y: Number, target: Number, s: Number, gain: Number) -> tuple[Number, Number]:
    error = y - target
    slope = xp.minimum(xp.maximum(error, -1), 1)
    return slope * (error - 0.5 * slope), slope


def binary_entropy(xp: Math, y: Number, target: Number, s: Number, gain: Number) -> tuple[Number, Number]:
    logit = gain * s
    # The two forms are equal; each avoids cancellation on its own side.
    loss = softplus(xp, -xp.abs(logit)) + logit * xp.where(logit > 0, 1 - target, -target)
    return loss, gain * (y - target)


def cross_entropy(xp: Math, y: Number, target: Number, s: Number, gain: Number) -> tuple[Number, Number]:
    """Here `s` is the log-probability, which softmax leaves in place of the sum."""
    return xp.where(target > 0, -target * s, 0), gain * (y - target)


FORMULAS = {
    "mse": squared,
    "sse": squared,
    "mae": absolute,
    "huber": huber,
    "binary_cross_entropy": binary_entropy,
    "cross_entropy": cross_entropy,
}
NAMES = tuple(FORMULAS)  # a loss's code is its place here
SSE, BINARY_ENTROPY, CROSS_ENTROPY = map(NAMES.index, ("sse", "binary_cross_entropy", "cross_entropy"))
GIVEN = len(NAMES)  # no loss: the targets are the outputs' deltas

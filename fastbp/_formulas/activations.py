"""Activations and their slopes. `s` is a unit's sum times its gain, and `y` its output."""

from collections.abc import Callable
from typing import NamedTuple

from fastbp._formulas import Math, Number

LEAK = 0.01


class Activation(NamedTuple):
    value: Callable[[Math, Number], Number]
    slope: Callable[[Math, Number, Number], Number]
    keeps_sums: bool = False  # whether the slope needs s as well as y


def sigmoid(xp: Math, s: Number) -> Number:
    return 1 / (1 + xp.exp(-s))


def softplus(xp: Math, s: Number) -> Number:
    return xp.maximum(s, 0) + xp.log1p(xp.exp(-xp.abs(s)))


def silu(xp: Math, s: Number) -> Number:
    gate = sigmoid(xp, s)
    return xp.where(gate == 0, 0, s * gate)  # so that -inf gives 0


def silu_slope(xp: Math, s: Number, y: Number) -> Number:
    return y + sigmoid(xp, s) * (1 - y)


ELEMENTWISE = {
    "identity": Activation(lambda xp, s: s, lambda xp, s, y: 1),
    "sigmoid": Activation(sigmoid, lambda xp, s, y: y * (1 - y)),
    "tanh": Activation(lambda xp, s: xp.tanh(s), lambda xp, s, y: 1 - y * y),
    "relu": Activation(lambda xp, s: xp.maximum(s, 0), lambda xp, s, y: xp.where(y > 0, 1, 0)),
    "leaky_relu": Activation(lambda xp, s: xp.maximum(s, LEAK * s), lambda xp, s, y: xp.where(y > 0, 1, LEAK)),
    "softplus": Activation(softplus, lambda xp, s, y: sigmoid(xp, s), keeps_sums=True),
    "silu": Activation(silu, silu_slope, keeps_sums=True),
    "sin": Activation(lambda xp, s: xp.sin(s), lambda xp, s, y: xp.cos(s), keeps_sums=True),
}
NAMES = (*ELEMENTWISE, "softmax")  # an activation's code is its place here
IDENTITY, SIN, SOFTMAX = map(NAMES.index, ("identity", "sin", "softmax"))

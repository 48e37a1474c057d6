"""Optimiser steps for one parameter: (xp, coefficients, gradient, weight, *moments) -> (weight, *moments).

A step's formula is listed at the number of moments that it keeps.
"""

import math
from typing import NamedTuple

from fastbp._formulas import Math, Number


class Coefficients(NamedTuple):
    """What is the same for every parameter in one update."""

    rate: float  # for Adam, divided by the first moment's bias correction
    beta1: float  # SGD's momentum
    beta2: float
    rest1: float  # 1 - beta, formed in float64
    rest2: float
    root_correction: float  # 1 / sqrt(the second moment's bias correction)
    epsilon: float
    decay: float
    nesterov: float  # 1 or 0


def descent(xp: Math, c: Coefficients, g: Number, w: Number) -> tuple[Number, ...]:
    return (w - c.rate * g,)


def momentum(xp: Math, c: Coefficients, g: Number, w: Number, velocity: Number) -> tuple[Number, ...]:
    velocity = c.beta1 * velocity + g
    return w - c.rate * xp.where(c.nesterov > 0, g + c.beta1 * velocity, velocity), velocity


def adam(xp: Math, c: Coefficients, g: Number, w: Number, m: Number, v: Number) -> tuple[Number, ...]:
    m = c.rest1 * g + c.beta1 * m
    v = c.rest2 * g * g + c.beta2 * v
    return (w - c.decay * w) - xp.divide(c.rate * m, xp.sqrt(v) * c.root_correction + c.epsilon), m, v


STEPS = (descent, momentum, adam)


def shrink_factor(is_single: bool) -> float:
    """A factor that keeps the square of any finite number finite, in float32 or in float64."""
    return 2.0 ** (-80 if is_single else -540)


def learning_rate(peak: float, length: int, warmup: int, updates: int) -> float:
    """The rate after so many updates: constant if `length` is 0, and otherwise `Cosine`'s."""
    if not length:
        return peak
    if updates < warmup:
        return peak * (updates + 1) / warmup
    return peak * 0.5 * (1.0 + math.cos(math.pi * (updates - warmup) / (length - warmup)))

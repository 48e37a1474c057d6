"""Initial weights: uniform, with a variance that lets a signal through each activation. Biases start at 0."""

import math

import numpy as np

from fastbp._layers import LSTM, Dense, Layer, Recurrent

_RECTIFIERS = ("relu", "leaky_relu", "softplus", "silu")
_RESIDUAL_FACTOR = 0.1  # a residual cell starts close to keeping its state


def _bound(layer: Dense, inputs: int) -> float:
    """He's rule for rectifiers, which halve the variance, and Glorot's for the others."""
    fans = inputs if layer.activation in _RECTIFIERS else inputs + layer.units
    return math.sqrt(6 / fans) / layer.gain


def _bounds(layer: Layer, inputs: int) -> list[float]:
    """For each of the layer's arrays, in order."""
    if isinstance(layer, Dense):
        return [_bound(layer, inputs), 0]
    if isinstance(layer, Recurrent):
        sizes = [layer.units + inputs, *(link.units for link in layer.f)]
        bounds = [bound for link, size in zip(layer.f, sizes, strict=False) for bound in _bounds(link, size)]
        bounds[-2] *= _RESIDUAL_FACTOR if layer.residual else 0.7  # so that the state dies away at first
        return bounds
    return [_bound(Dense(layer.units), inputs), 1 / math.sqrt(layer.units), 0, 0]


def initial_parameters(
    inputs: int, layers: tuple[Layer, ...], spans: dict[str, slice], count: int, seed: int | None
) -> np.ndarray:
    parameters = np.random.default_rng(seed).uniform(-1, 1, count)
    bounds = [iter(_bounds(*pair)) for pair in zip(layers, [inputs, *(one.units for one in layers)], strict=False)]
    for name, span in spans.items():
        index, _, array = name.partition(".")
        layer, bound = layers[int(index)], next(bounds[int(index)])
        parameters[span] = parameters[span] * bound if bound else 0
        if isinstance(layer, LSTM) and array == "bias":
            parameters[span][layer.units : 2 * layer.units] = 1  # the forget gate starts open
    return parameters

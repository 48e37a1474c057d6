"""Training data in any form, as the entries take it."""

from typing import Any, NamedTuple

from fastbp import _arrays
from fastbp._native.lists import argument
from fastbp._network import Network


class Examples(NamedTuple):
    x: Any
    y: Any
    weights: Any
    state: Any


def examples_for(network: Network, x: Any, y: Any, weights: Any, state: Any, many_passes: bool = False) -> Examples:
    x = _arrays.as_inputs(x, network.inputs, network.state_size > 0)
    y = _arrays.as_companion("y", y, x, per_step=network.readout == "all")
    weights = None if weights is None else _arrays.as_companion("sample_weight", weights, x)
    if many_passes:
        x, y = _arrays.for_many_passes(x), _arrays.for_many_passes(y)
    return Examples(argument(x), argument(y), argument(weights), state)

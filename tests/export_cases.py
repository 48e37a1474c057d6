"""Networks that between them have every layer, activation and option, for the tests of the exporters."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import CELLS, DTYPES, random_network

ACTIVATIONS = ["identity", "sigmoid", "tanh", "relu", "leaky_relu", "softplus", "silu", "sin"]
STACKS = {
    **{name: [fb.Dense(5, name, gain=1.7), fb.Dense(4, name), fb.Dense(2)] for name in ACTIVATIONS},
    "softmax": [fb.Dense(5, "tanh"), fb.Dense(4, "softmax", gain=0.3)],
    **{name: [cell(4)] for name, cell in CELLS.items()},
    "elmans": [*(fb.Elman(3, name) for name in ACTIVATIONS), fb.Dense(2)],
    "linear_f": [fb.Recurrent([fb.Dense(4, "sin"), fb.Dense(3, "relu"), fb.Dense(1, gain=0.1)], residual=True)],
    "stack": [fb.Dense(4, "silu"), *(cell(2 + i) for i, cell in enumerate(CELLS.values())), fb.Dense(2, gain=3)],
    "last": [fb.LSTM(4), fb.GRU(3), fb.Dense(3, "softmax")],
}


def every_network(test):
    return pytest.mark.parametrize("case", STACKS)(pytest.mark.parametrize("dtype", DTYPES)(test))


def scaled_network(case, dtype):
    net = random_network(3, STACKS[case], dtype, readout="last" if case == "last" else "all")
    can_scale_outputs = case in (*ACTIVATIONS, "elmans", "linear_f", "stack")
    outputs = (np.arange(net.outputs) - 0.3, np.arange(net.outputs) + 2.1) if can_scale_outputs else (0, 1)
    net.scaling = fb.Scaling([0.1, -2, 0], [0.7, 3, 1], *outputs)
    return net


def clock_network(dtype):
    """Its input is `1.7e9 + seconds`, whose detail is lost unless the scaling is done in float64."""
    net = random_network(1, [fb.Dense(4, "tanh"), fb.Dense(1)], dtype)
    net.scaling = fb.Scaling(1.7e9 + 30, 100, 0, 1)
    return net


def activation_alone(activation, dtype):
    """A network that computes just the activation, and inputs from far in its tails."""
    net = fb.MLP([1, 1], output=activation, dtype=dtype)
    net.set_parameters([1, 0])
    return net, np.array([[-1e4], [-60], [-25], [-9], [0], [0.5], [25], [60], [1e4], [np.nan]], dtype)

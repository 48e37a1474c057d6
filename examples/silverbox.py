"""Identify the Silverbox, an electronic Duffing oscillator: `python silverbox.py silverbox.csv`.

The data is from T. Wigren and J. Schoukens, ECC 2013. The file has a heading, then the columns u and y, in volts.

The next output is a linear function of six lagged values, plus a 6-10-1 network of them. The model learns one step
ahead, and then runs free on its own outputs in a compiled loop. The settings were chosen on the last fifth of the
training record.
"""

import sys
from typing import NamedTuple

import numba
import numpy as np

import fastbp as fb

TRAINING = slice(40_650, 105_712)
TESTS = {
    "multisine": slice(105_712, 127_400),
    "arrow": slice(100, 40_575),  # grows beyond the amplitudes of the training record
    "arrow, without extrapolation": slice(100, 32_100),
}
WASHOUT = 50  # measured outputs that start a free run, and are not scored
INPUT_LAGS, OUTPUT_LAGS = (0, 1), (1, 2, 3, 4)


class Model(NamedTuple):
    bypass: np.ndarray  # the linear part's coefficients
    axes: np.ndarray  # a rotation of the lagged values, in front of the network
    net: fb.Network


def read(path):
    """The training record, and the test records by name, each as (u, y)."""
    columns = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    return columns[:, TRAINING], {name: columns[:, steps] for name, steps in TESTS.items()}


def train(u, y, seed=0):
    now = np.arange(max(OUTPUT_LAGS), len(y))
    lagged = np.hstack([u[now[:, None] - INPUT_LAGS], y[now[:, None] - OUTPUT_LAGS]])
    bypass = np.linalg.lstsq(lagged, y[now])[0]
    # Neighbouring lags are nearly the same signal. On their principal axes, training needs far fewer iterations.
    axes = np.linalg.eigh(np.cov(lagged.T)).eigenvectors
    x, remainder = lagged @ axes, y[now] - lagged @ bypass
    net = fb.MLP([6, 10, 1], seed=seed).standardize(x, remainder)
    fb.Trainer(net, optimizer=fb.LevenbergMarquardt(), batch_size=None).fit(x, remainder, epochs=800)
    return Model(bypass, axes, net)


@numba.njit
def run_free(bypass, axes, net, u, first_outputs):
    y, lagged, remainder = np.empty(len(u)), np.empty(net.inputs), np.empty(1)
    y[: len(first_outputs)] = first_outputs
    for t in range(len(first_outputs), len(u)):
        for column, lag in enumerate(INPUT_LAGS):
            lagged[column] = u[t - lag]
        for column, lag in enumerate(OUTPUT_LAGS, len(INPUT_LAGS)):
            lagged[column] = y[t - lag]
        net.step((lagged * axes.T).sum(axis=1), remainder)
        y[t] = (lagged * bypass).sum() + remainder[0]
    return y


def millivolts_off(simulated, y):
    return 1e3 * np.sqrt(np.mean((simulated - y)[WASHOUT:] ** 2))


def free_run_error(model, u, y):
    return millivolts_off(run_free(*model, u, y[:WASHOUT]), y)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    training, tests = read(sys.argv[1])
    model = train(*training)
    for name, record in tests.items():
        print(f"free-run RMSE, {name}: {free_run_error(model, *record):.2f} mV")

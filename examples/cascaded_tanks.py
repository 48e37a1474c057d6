"""Identify two cascaded water tanks from one short record: `python cascaded_tanks.py cascaded_tanks.csv`.

The data is from M. Schoukens and co-authors, nonlinearbenchmark.org. The file has a heading, then the columns
u_train, y_train, u_test and y_test: the pump's voltage and the lower tank's level, in volts.

A small recurrent network falls into one local optimum or another, and its training loss does not say which is good.
The mean of several is better than most of them. The settings come from cross-validation on the training record.
"""

import sys

import numpy as np

import fastbp as fb

WASHOUT = 50  # the tanks' first levels are unknown, so the first steps are not scored


def read(path):
    """The training record and the test record, each as (u, y)."""
    columns = np.loadtxt(path, delimiter=",", skiprows=1, unpack=True)
    return columns[:2], columns[2:]


def train(u, y, seeds=range(8)):
    nets = [fb.Network(1, [fb.GRU(4), fb.Dense(1)], seed=seed).standardize(u, y) for seed in seeds]
    settings = {"optimizer": fb.LevenbergMarquardt(), "batch_size": None, "l2": 1e-4, "washout": WASHOUT}
    fb.fit_many([fb.Trainer(net, **settings) for net in nets], (u, y), epochs=200)
    return nets


def free_run_error(nets, u, y):
    """The RMSE of the networks' mean, in volts. They see the input alone."""
    simulated = np.mean([net.predict(u)[:, 0] for net in nets], axis=0)
    return np.sqrt(np.mean((simulated - y)[WASHOUT:] ** 2))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    training, test = read(sys.argv[1])
    nets = train(*training)
    print("test RMSE of each network:", *(f"{free_run_error([net], *test):.2f}" for net in nets), "V")
    print(f"test RMSE of their mean: {free_run_error(nets, *test):.3f} V")

"""Learning measured data, from the folder that the environment variable FASTBP_DATA names."""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import fastbp as fb

pytestmark = pytest.mark.skipif(not os.environ.get("FASTBP_DATA"), reason="FASTBP_DATA is not set")


def read(name):
    return np.loadtxt(Path(os.environ["FASTBP_DATA"], name), delimiter=",", skiprows=1)


def rmse(predicted, measured):
    return np.sqrt(np.mean((predicted[:, 0] - measured) ** 2))


def test_a_dense_network_learns_the_strength_of_concrete():
    table = np.random.RandomState(1).permutation(read("concrete.csv"))
    train, test = np.split(table, [round(0.9 * len(table))])
    x, y = train[:, :-1], train[:, -1]
    net = fb.MLP([8, 50, 1], seed=0).standardize(x, y)
    trainer = fb.Trainer(net, optimizer=fb.Adam(0.01), seed=0)
    trainer.fit(x, y, epochs=150)
    trainer.learning_rate = 0.001
    trainer.fit(x, y, epochs=50)
    # In MPa. A linear fit leaves about 10.
    assert rmse(net.predict(test[:, :-1]), test[:, -1]) < 6.5


def test_a_recurrent_network_simulates_cascaded_tanks():
    u, y, u_test, y_test = read("cascaded_tanks.csv").T
    net = fb.Network(1, [fb.GRU(8), fb.Dense(1)], seed=0).standardize(u, y)
    trainer = fb.Trainer(net, optimizer=fb.Adam(0.01), bptt=fb.Windows(160), washout=40, batch_size=3, clip=1.0, seed=0)
    trainer.fit(u, y, epochs=300)
    trainer.learning_rate = 0.001
    trainer.fit(u, y, epochs=50)
    # In volts, running free from the input alone. Predicting the mean leaves about 2.1.
    assert rmse(net.predict(u_test)[50:], y_test[50:]) < 1.0


def run_example(name, monkeypatch, capsys):
    """What the example prints when it is run as a script on the file of its name."""
    script = str(Path(__file__).parents[1] / "examples" / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [script, str(Path(os.environ["FASTBP_DATA"], f"{name}.csv"))])
    runpy.run_path(script, run_name="__main__")
    return capsys.readouterr().out


def test_the_tanks_example_averages_its_networks_to_beat_most_of_them(monkeypatch, capsys):
    *singles, mean = map(float, re.findall(r"\d+\.\d+", run_example("cascaded_tanks", monkeypatch, capsys)))
    assert len(singles) == 8
    assert mean < np.median(singles)
    assert mean < 0.396  # the published figure for a GRU


def test_the_silverbox_example_beats_the_published_lstm_on_every_record(monkeypatch, capsys):
    errors = np.array(re.findall(r"(\S+) mV", run_example("silverbox", monkeypatch, capsys)), float)
    assert errors.shape == (3,)
    assert all(errors < [1.50, 2.68, 0.96])

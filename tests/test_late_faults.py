"""Training finds some bad numbers only as it meets them. The caller cannot tell: the same error, and no change."""

import pickle

import numpy as np
import pytest

import fastbp as fb
from fastbp import _fitting

OPTIMIZERS = [fb.Adam(), fb.SGD(0.01), fb.SGD(0.01, 0.9)]
NETWORKS = {
    "saturating": (3, [fb.Dense(4, "tanh"), fb.Dense(2)], None),
    "dead": (3, [fb.Dense(1, "relu"), fb.Dense(2)], None),
    "wide inputs": (70, [fb.Dense(2, "sigmoid")], None),
    "large": (300, [fb.Dense(300, "tanh"), fb.Dense(2)], None),
    "chunks": (3, [fb.LSTM(3), fb.Dense(2)], fb.Chunks(7)),
    "sliding": (3, [fb.Dense(2, "tanh"), fb.GRU(3), fb.Dense(2)], fb.Sliding(9, 2)),
}


def problem(kind, **settings):
    """A trainer with a sample waiting in its stream, on a network that is still as it was built."""
    (inputs, layers, bptt), rng = NETWORKS[kind], np.random.default_rng(0)
    trainer = fb.Trainer(fb.Network(inputs, layers, seed=0), bptt=bptt, batch_size=64, seed=0, **settings)
    x, y = rng.normal(size=(700, inputs)), rng.uniform(size=(700, 2))
    trainer.observe(x[0], y[0])
    return trainer, x, y


def assert_refused(trainer, train, message):
    before = pickle.dumps(trainer)
    with pytest.raises(ValueError, match=message):
        train()
    assert pickle.dumps(trainer) == before


@pytest.mark.parametrize("row", [0, 350, 699])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_bad_input_anywhere(kind, optimizer, bad, row):
    trainer, x, y = problem(kind, optimizer=optimizer, clip=1.0 if row else None)
    x[row, 2], y[row] = bad, np.nan
    for weights in (None, np.arange(700) != row):
        for train in (trainer.fit, trainer.update):
            assert_refused(trainer, lambda: train(x, y, sample_weight=weights), f"x .* row {row}, column 2")  # noqa: B023


@pytest.mark.parametrize("row", [0, 699])
@pytest.mark.parametrize("loss", ["mse", "sse", "mae", "huber"])
@pytest.mark.parametrize("kind", NETWORKS)
def test_an_infinite_target_anywhere(kind, loss, row):
    trainer, x, y = problem(kind, loss=loss, washout=3 if NETWORKS[kind][2] else 0)
    y[row, 1] = np.inf
    for train in (trainer.fit, trainer.update):
        assert_refused(trainer, lambda: train(x, y), f"y .* row {row}, column 1")  # noqa: B023


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_bad_input_in_a_batch_that_has_no_targets(kind):
    trainer, x, y = problem(kind)
    x[400, 0], y[300:500] = np.inf, np.nan
    assert_refused(trainer, lambda: trainer.fit(x, y, shuffle=False), "row 400")
    assert_refused(trainer, lambda: trainer.update(x[300:500], y[300:500]), "row 100")


def test_a_bad_input_beyond_the_first_pause(monkeypatch):
    monkeypatch.setattr(_fitting, "SLICE_SECONDS", 1e-9)
    trainer, x, y = problem("large")
    x[699, 0] = np.nan
    assert_refused(trainer, lambda: trainer.fit(x, y, shuffle=False), "row 699")


def test_a_bad_input_beyond_the_end_of_a_schedule_or_a_divergence():
    for optimizer in (fb.SGD(fb.Cosine(0.1, 3)), fb.SGD(1e30)):
        trainer, x, y = problem("saturating", optimizer=optimizer)
        x[699, 0] = np.nan
        assert_refused(trainer, lambda: trainer.fit(x, y, shuffle=False), "row 699")  # noqa: B023


@pytest.mark.parametrize("options", [{"epochs": 0}, {"max_seconds": 0}])
def test_a_bad_input_that_no_update_would_meet(options):
    trainer, x, y = problem("saturating")
    x[699, 0] = np.nan
    assert_refused(trainer, lambda: trainer.fit(x, y, **options), "row 699")


@pytest.mark.parametrize("row", [0, 699])
@pytest.mark.parametrize("slice_seconds", [1e-9, 60])
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_late_missing_target_changes_the_mean_weight_from_the_start(kind, slice_seconds, row, monkeypatch):
    monkeypatch.setattr(_fitting, "SLICE_SECONDS", slice_seconds)
    (trainer, x, y), twin = problem(kind), problem(kind)[0]
    y[row, 0], options = np.nan, {"epochs": 2, "sample_weight": np.linspace(0.1, 9, 700)}
    expected = twin.fit(x, y, max_seconds=1e6, **options)  # with a deadline, the data is scanned first
    assert trainer.fit(x, y, **options).loss == expected.loss
    assert pickle.dumps(trainer) == pickle.dumps(twin)


def test_a_bad_input_is_named_before_any_other_fault():
    trainer, x, y = problem("saturating")
    x[5, 0] = np.nan
    assert_refused(trainer, lambda: trainer.fit(x, y, validation=(x, y)), "^x .* row 5")
    for train in (trainer.fit, trainer.update):
        assert_refused(trainer, lambda: train(x, y, sample_weight=np.zeros(700)), "^x .* row 5")  # noqa: B023


def test_the_weights_of_missing_targets_are_not_summed():
    (trainer, x, y), twin, weights = problem("saturating"), problem("saturating")[0], np.ones(700)
    y[600:] = np.nan
    expected = twin.fit(x, y, epochs=1, sample_weight=weights).loss
    weights[600:] = 1e307
    assert trainer.fit(x, y, epochs=1, sample_weight=weights).loss == expected

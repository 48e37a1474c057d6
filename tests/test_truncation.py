"""Which steps each update unfolds and scores, and which state it starts from."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb

from .helpers import (
    CELLS,
    DTYPES,
    TOLERANCE,
    assert_close,
    assert_fit_matches,
    assert_gradient_matches,
    assert_same_weights,
    random_data,
    random_network,
    random_state,
    reference_model,
    trainer_pair,
)

TRUNCATIONS = {
    "whole": None,
    "chunks-1": lambda lib: lib.Chunks(1),
    "chunks-4": lambda lib: lib.Chunks(4),
    "chunks-50": lambda lib: lib.Chunks(50),
    "sliding-3": lambda lib: lib.Sliding(3),
    "sliding-5-3": lambda lib: lib.Sliding(5, 3),
    "sliding-4-4": lambda lib: lib.Sliding(4, 4),
    "sliding-50-2": lambda lib: lib.Sliding(50, 2),
}
RAGGED = [7, 0, 13, 1, 4, 0, 0, 0, 9, 2]

every_truncation = pytest.mark.parametrize("bptt", TRUNCATIONS.values(), ids=list(TRUNCATIONS))


def network(cell="lstm", dtype="float64", output="identity", **options):
    return random_network(2, [CELLS[cell](5), fb.Dense(3, output)], dtype, **options)


@every_truncation
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_equal_lengths(dtype, cell, bptt):
    net = network(cell, dtype)
    assert_fit_matches(net, *random_data(net, (3, 10)), bptt=bptt, batch_size=2)


@every_truncation
@pytest.mark.parametrize("batch_size", [1, 3, None])
def test_ragged_and_empty_sequences(batch_size, bptt):
    net = network("gru")
    assert_fit_matches(net, *random_data(net, RAGGED), bptt=bptt, batch_size=batch_size)


@pytest.mark.parametrize("lengths", [[300], [150, 3, 290], [n * 7 % 12 for n in range(41)]], ids=len)
@pytest.mark.parametrize("bptt", ["whole", "chunks", "sliding"])
def test_ragged_sequences_across_spans_and_blocks(bptt, lengths):
    net, length = network("elman"), max(lengths) // 2 - 1
    bptt = {
        "chunks": lambda lib: lib.Chunks(length),
        "sliding": lambda lib: lib.Sliding(length, length - 1),
    }.get(bptt)
    assert_fit_matches(net, *random_data(net, lengths), bptt=bptt, batch_size=None)


@every_truncation
@pytest.mark.parametrize("washout", [0, 2, 6])
def test_washout_and_initial_state(washout, bptt):
    net = network()
    state = random_state(net, len(RAGGED))
    settings = {"bptt": bptt, "batch_size": 3, "washout": washout}
    assert_fit_matches(net, *random_data(net, RAGGED), initial_state=state, **settings)
    assert_array_equal(state, random_state(net, len(RAGGED)))


@every_truncation
@pytest.mark.parametrize("output", ["identity", "softmax"])
def test_missing_targets(output, bptt):
    net = network("elman", output=output)
    x, y = random_data(net, (4, 12))
    if output == "softmax":
        y = y.argmax(axis=-1).astype(np.float64)
    y.flat[::5] = y[1] = y[:, 4:8] = np.nan
    assert_fit_matches(net, x, y, bptt=bptt, batch_size=2, l2=0.01)


@pytest.mark.parametrize("bptt", ["whole", "chunks-4", "sliding-5-3"])
@pytest.mark.parametrize("loss", ["mse", "sse"])
@pytest.mark.parametrize("form", ["sequence", "step", "ragged sequence", "ragged step"])
def test_sample_weights(form, loss, bptt):
    net, rng = network("elman"), np.random.default_rng(0)
    x, y = random_data(net, [9, 4, 0, 12, 7] if "ragged" in form else (5, 9))
    weights = np.array([0.0, 2.0, 1.0, 0.5, 3.0])
    if "step" in form:
        weights = [weight * rng.uniform(size=len(steps)) for weight, steps in zip(weights, x, strict=True)]
        weights = weights if "ragged" in form else np.array(weights)
    y[3][5, 1] = np.nan
    assert_gradient_matches(net, x, y, weights, loss=loss, washout=2)
    assert_fit_matches(net, x, y, weights, loss=loss, washout=2, bptt=TRUNCATIONS[bptt], batch_size=2)


@pytest.mark.parametrize("from_state", [False, True])
def test_gradient_ignores_bptt_and_skips_washout_when_given_a_state(from_state):
    net = network()
    state = random_state(net, len(RAGGED)) if from_state else None
    assert_gradient_matches(net, *random_data(net, RAGGED), state=state, washout=3, bptt=TRUNCATIONS["chunks-1"])


@pytest.mark.parametrize("from_state", [False, True])
def test_evaluate_takes_whole_sequences_and_always_washes_out(from_state):
    net = network()
    trainer, reference = trainer_pair(net, washout=3, bptt=TRUNCATIONS["sliding-5-3"], batch_size=2)
    data = *random_data(net, RAGGED), np.arange(1.0, len(RAGGED) + 1)
    state = random_state(net, len(RAGGED)) if from_state else None
    expected = reference.evaluate(*data, initial_state=state)
    for _ in range(2):
        assert_close(trainer.evaluate(*data, initial_state=state), expected, 1e-11)


def test_updates_that_carry_the_state_equal_chunks():
    net = network()
    trainer, reference = trainer_pair(net, bptt=TRUNCATIONS["chunks-4"])
    (x, y), state = random_data(net, (10,)), net.initial_state()
    for start in range(0, 10, 4):
        trainer.update(x[start : start + 4], y[start : start + 4], state=state)
    reference.fit([x], [y], epochs=1)
    assert_same_weights(trainer, reference)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_readout_last(dtype, cell):
    net = network(cell, dtype, readout="last")
    model, tolerance = reference_model(net, "last"), TOLERANCE[dtype]
    x, y = random_data(net, [1 + n * 5 % 7 for n in range(35)])
    y = np.array([targets[-1] for targets in y])
    assert_close(net.predict(x), [model.predict(sequence)[0] for sequence in x], tolerance)
    assert_close(net.predict(x[1]), model.predict(x[1])[0], tolerance, floor=1)
    for actual, expected in zip(net.backward(x[1], y[1]), model.backward(x[1], y[1]), strict=True):
        assert_close(actual, expected, tolerance)
    y[3, 1] = y[5] = np.nan
    assert_gradient_matches(net, x, y, np.arange(35.0), readout="last")
    assert_fit_matches(net, x, y, np.arange(35.0), readout="last", batch_size=8)


def test_readout_last_classifies_long_sequences():
    net = network("gru", output="softmax", readout="last")
    x, _ = random_data(net, [140, 3, 129, 1])
    assert_fit_matches(net, x, np.array([2, 0, 1, 2]), readout="last", batch_size=3)


@pytest.mark.parametrize("washout", [0, 4])
def test_windows_start_from_zeros_and_score_about_as_many_steps_as_the_data_has(washout):
    net = network()
    trainer = fb.Trainer(net, optimizer=fb.SGD(0.01), bptt=fb.Windows(10), washout=washout, batch_size=2)
    _, reference = trainer_pair(net, optimizer=lambda lib: lib.SGD(0.01), washout=washout)
    # On constant data every window is the same, wherever it is cut.
    x, y = np.full((240, 2), 0.7), np.full((240, 3), -0.4)
    trainer.fit(x, y, epochs=1)
    assert trainer.updates * 2 * (10 - washout) == pytest.approx(240, rel=0.15)
    reference.fit([x[:10]], [y[:10]], epochs=trainer.updates)
    assert_same_weights(trainer, reference)


def test_windows_are_consecutive_steps_of_one_sequence():
    # This network gives its input minus the one before, so only a faulty cut can leave any loss.
    net = fb.Network(1, [fb.Elman(2, "identity"), fb.Dense(1)], dtype="float64")
    net.set_parameters(np.array([1, 1, 0, 0, -1, 0, 0, 0, 0, 1, 0], np.float64))
    x = [np.random.default_rng(n).integers(-9, 9, (n, 1)).astype(np.float64) for n in (40, 3, 0, 25, 6)]
    y = [np.diff(sequence, axis=0, prepend=100.0) for sequence in x]
    trainer = fb.Trainer(net, optimizer=fb.SGD(1e-3), bptt=fb.Windows(6), washout=1, batch_size=4, seed=0)
    assert_array_equal(trainer.fit(x, y, epochs=20).loss, np.zeros(20))
    assert trainer.updates >= 20


def test_the_seed_places_the_windows():
    def trained(seed):
        net = network()
        fb.Trainer(net, bptt=fb.Windows(8), batch_size=4, seed=seed).fit(*random_data(net, (99,)), epochs=2)
        return net.get_parameters()

    assert_array_equal(trained(0), trained(0))
    assert not np.allclose(trained(0), trained(1))


def test_a_sequence_shorter_than_a_window_is_one_window():
    net = network()
    trainer, (_, reference) = fb.Trainer(net, bptt=fb.Windows(20)), trainer_pair(net)
    x, y = random_data(net, [7])
    trainer.fit(x, y, epochs=3)
    reference.fit(x, y, epochs=3)
    assert_same_weights(trainer, reference)


def test_windows_refuse_an_initial_state():
    net = network()
    with pytest.raises(ValueError, match="initial_state"):
        fb.Trainer(net, bptt=fb.Windows(4)).fit(*random_data(net, (9,)), initial_state=net.initial_state())


def test_windows_that_miss_every_target_are_drawn_again():
    y = np.full(100, np.nan)
    y[[0, -1]] = 1
    trainer = fb.Trainer(fb.Network(1, [fb.Elman(4), fb.Dense(1)], seed=0), bptt=fb.Windows(10), seed=0)
    assert (np.array(trainer.fit(np.ones(100), y, epochs=6).loss) > 0).all()

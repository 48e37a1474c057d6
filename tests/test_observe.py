"""Learning from a stream, one sample or time step at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

X, Y = np.random.default_rng(0).normal(size=(2, 24, 2))
# Each leaves no tail on 24 steps.
STREAMS = [
    {"batch_size": 1},
    {"batch_size": 4, "l2": 0.01, "clip": 0.5},
    {"bptt": fb.Chunks(4)},
    {"bptt": fb.Chunks(4), "washout": 6},
    {"bptt": fb.Sliding(5)},
    {"bptt": fb.Sliding(6, 3), "loss": "sse"},
]


def make(dtype="float64", **options):
    layers = [fb.LSTM(3), fb.Elman(2)] if "bptt" in options else [fb.Dense(4, "tanh")]
    net = fb.Network(2, [*layers, fb.Dense(2)], dtype=dtype, seed=0).standardize(2 * X + 1)
    return fb.Trainer(net, **{"optimizer": fb.Adam(0.01), **options})


def feed(trainer, x=X, y=Y):
    return [trainer.observe(*sample) for sample in zip(x, y, strict=True)]


@pytest.mark.parametrize("options", STREAMS, ids=str)
def test_a_stream_gives_the_weights_of_one_unshuffled_epoch(options):
    stream, batch, y = make(**options), make(**options), Y.copy()
    y[9], y[14, 0] = np.nan, np.nan
    for _ in range(2):
        feed(stream, y=y)
        stream.reset()
        batch.fit(X, y, epochs=1, shuffle=False)
        assert stream.updates == batch.updates
        assert_allclose(stream.network.get_parameters(), batch.network.get_parameters(), atol=1e-10)


@pytest.mark.parametrize(
    ("options", "due", "unscored"),
    [
        ({"batch_size": 3, "l2": 0.1}, [3, 6, 9], 0),
        ({"bptt": fb.Chunks(4), "washout": 2}, [4, 8], 2),
        ({"bptt": fb.Sliding(5, 2)}, [5, 7, 9], 3),
    ],
    ids=str,
)
def test_loss_and_prediction_come_from_before_the_update_that_is_due(options, due, unscored):
    trainer, out = make(**options), np.empty(2)
    for step in range(10):
        state = trainer.state if "bptt" in options else None
        expected = trainer.network.step(X[step], state=state)
        loss = trainer.observe(X[step], Y[step], out)
        assert_allclose(out, expected, atol=1e-12)
        assert loss == pytest.approx(np.mean((expected - Y[step]) ** 2) if step >= unscored else 0)
        assert trainer.updates == sum(step + 1 >= count for count in due)


def test_a_missing_target_has_no_loss_and_makes_no_update():
    trainer = make(batch_size=1)
    assert (trainer.observe(X[0], np.full(2, np.nan)), trainer.updates) == (0, 0)


def test_state_is_a_copy_of_the_state_after_the_latest_step():
    trainer = make(bptt=fb.Sliding(5), optimizer=fb.SGD(1e-30))
    feed(trainer)
    trainer.state[:] = 9
    expected = trainer.network.initial_state()
    trainer.network.predict(X, state=expected)
    assert_allclose(trainer.state, expected, atol=1e-12)


@pytest.mark.parametrize("restart", [lambda t: t.reset(), lambda t: t.fit(X, Y, epochs=1, shuffle=False)])
def test_reset_and_fit_start_a_new_sequence(restart):
    trainer, twin = make(bptt=fb.Chunks(4)), make(bptt=fb.Chunks(4))
    feed(trainer, X[:3], Y[:3])
    restart(trainer)
    restart(twin)
    assert not trainer.state.any()
    assert feed(trainer) == feed(twin)


@pytest.mark.parametrize("bptt", [None, fb.Windows(4)])
def test_a_recurrent_stream_needs_chunks_or_sliding(bptt):
    with pytest.raises(ValueError, match="Chunks"):
        make(bptt=bptt).observe(X[0], Y[0])


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"bptt": fb.Chunks(4)}, {"bptt": fb.Sliding(4)}], ids=str)
@pytest.mark.parametrize(
    ("x", "y", "error"),
    [
        ([0, np.nan], [0, 0], ValueError),
        ([0, 0], [np.inf, 0], ValueError),
        ([0, 0, 0], [0, 0], ValueError),
        ([0, 0], [0], ValueError),
        ([0, 0], [1e30, 0], fb.DivergenceError),
    ],
)
def test_a_bad_sample_raises_and_changes_nothing(options, x, y, error):
    trainer, twin = make("float32", **options), make("float32", **options)
    for each in (trainer, twin):
        feed(each, X[:7], Y[:7])
    with pytest.raises(error):
        trainer.observe(np.array(x, float), np.array(y, float))
    assert feed(trainer) == feed(twin)
    assert_array_equal(trainer.network.get_parameters(), twin.network.get_parameters())


@pytest.mark.parametrize("call", ["observe", "update"])
def test_a_state_that_overflows_while_nothing_is_scored_is_not_kept(call):
    net, state = fb.Network(1, [fb.Elman(1, "identity")]), np.zeros(1)
    net.set_parameters([1, 10, 0])
    trainer = fb.Trainer(net, bptt=fb.Chunks(4))
    with pytest.raises(fb.DivergenceError):
        for _ in range(60):
            trainer.observe(1.0, np.nan) if call == "observe" else trainer.update([1.0], [np.nan], state=state)
    assert np.isfinite([*trainer.state, *state]).all()

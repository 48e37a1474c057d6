"""Impossible settings get an error that names the cause."""

import numpy as np
import pytest

import fastbp as fb

X = np.linspace(0, 1, 10)


def dense(output="identity", **options):
    return fb.Trainer(fb.MLP([1, 3, 1], output=output), **options)


def recurrent(readout="all", **options):
    return fb.Trainer(fb.Network(1, [fb.Elman(3), fb.Dense(1)], readout=readout), **options)


IMPOSSIBLE = [
    ("units", lambda: fb.Dense(0)),
    ("units", lambda: fb.LSTM(-1)),
    ("swish", lambda: fb.Dense(1, "swish")),
    ("gain", lambda: fb.Dense(1, gain=np.nan)),
    ("softmax", lambda: fb.MLP([1, 3, 2], "softmax")),
    ("softmax", lambda: fb.Network(1, [fb.Elman(3, "softmax"), fb.Dense(1)])),
    ("Dense|layer", lambda: fb.Network(1, [fb.Recurrent([])])),
    ("layer", lambda: fb.Network(1, [])),
    ("inputs", lambda: fb.Network(0, [fb.Dense(1)])),
    ("sizes", lambda: fb.MLP([3])),
    ("activation", lambda: fb.MLP([2, 2], "nonsense")),
    ("dtype", lambda: fb.MLP([1, 1], dtype="float16")),
    ("dtype", lambda: fb.MLP([1, 1]).astype("int32")),
    ("readout", lambda: recurrent("first")),
    ("readout", lambda: fb.Network(1, [fb.Dense(1)], readout="last")),
    ("lr|learning", lambda: fb.SGD(-0.1)),
    ("lr|learning", lambda: fb.Adam(np.nan)),
    ("lr|learning", lambda: setattr(dense(), "learning_rate", -1.0)),
    ("momentum", lambda: fb.SGD(momentum=-0.5)),
    ("(?i)nesterov", lambda: fb.SGD(nesterov=True)),
    ("beta", lambda: fb.Adam(betas=(0.9, 1.0))),
    ("eps", lambda: fb.Adam(eps=-1.0)),
    ("weight_decay", lambda: fb.Adam(weight_decay=-1.0)),
    ("updates", lambda: fb.Cosine(0.1, 0)),
    ("warmup", lambda: fb.Cosine(0.1, 5, warmup=6)),
    ("length", lambda: fb.Chunks(0)),
    ("length", lambda: fb.Windows(0)),
    ("stride", lambda: fb.Sliding(4, 0)),
    ("stride", lambda: fb.Sliding(4, 5)),
    ("hinge", lambda: dense(loss="hinge")),
    ("softmax", lambda: dense(loss="cross_entropy")),
    ("sigmoid", lambda: dense("tanh", loss="binary_cross_entropy")),
    ("batch_size", lambda: dense(batch_size=0)),
    ("l2", lambda: dense(l2=-1.0)),
    ("clip", lambda: dense(clip=0.0)),
    ("threads", lambda: dense(threads=0)),
    ("threads", lambda: fb.MLP([1, 1]).predict(X, threads=0)),
    ("device", lambda: dense(device="abacus")),
    ("bptt", lambda: dense(bptt=fb.Chunks(4))),
    ("washout", lambda: dense(washout=2)),
    ("washout", lambda: recurrent(washout=-1)),
    ("bptt", lambda: recurrent("last", bptt=fb.Chunks(4)).fit(X, X[:1])),
    ("washout", lambda: recurrent("last", washout=2).fit(X, X[:1])),
    ("washout|score", lambda: recurrent(washout=10).fit(X, X)),
    ("washout|score", lambda: recurrent(washout=10).evaluate(X, X)),
    ("washout|score", lambda: recurrent(washout=4, bptt=fb.Windows(4)).fit(X, X)),
    ("initial_state", lambda: recurrent(bptt=fb.Windows(4)).fit(X, X, initial_state=np.zeros(3))),
    ("state", lambda: recurrent().fit(X, X, initial_state=np.zeros(2))),
    ("epochs", lambda: dense().fit(X, X, epochs=-1)),
    ("validation", lambda: dense().fit(X, X, patience=3)),
    ("patience", lambda: dense().fit(X, X, validation=(X, X), patience=-1)),
    ("max_seconds", lambda: dense().fit(X, X, max_seconds=-1)),
    ("gradient", lambda: dense().apply(np.zeros(3))),
]

WRONG_KIND = [
    ("units", lambda: fb.Dense(2.5)),
    ("layer", lambda: fb.Network(1, ["dense"])),
    ("Dense", lambda: fb.Network(1, [fb.Recurrent([fb.GRU(2)])])),
    ("(?i)network", lambda: fb.Trainer("mlp")),
    ("optimi", lambda: dense(optimizer="adam")),
    ("bptt", lambda: recurrent(bptt=8)),
    ("batch_size", lambda: dense(batch_size=2.5)),
    ("callback", lambda: dense().fit(X, X, callback=3)),
]


@pytest.mark.parametrize(("word", "attempt"), IMPOSSIBLE)
def test_an_impossible_value_is_a_value_error(word, attempt):
    with pytest.raises(ValueError, match=word):
        attempt()


@pytest.mark.parametrize(("word", "attempt"), WRONG_KIND)
def test_the_wrong_kind_of_object_is_a_type_error(word, attempt):
    with pytest.raises(TypeError, match=word):
        attempt()


@pytest.mark.parametrize("call", ["fit", "update", "observe"])
def test_training_past_the_end_of_a_schedule_is_refused_until_a_rate_is_set(call):
    trainer = dense(optimizer=fb.SGD(fb.Cosine(0.1, 3)), batch_size=1)
    trainer.fit(X[:3], X[:3], epochs=1)
    with pytest.raises(ValueError, match=r"Cosine|schedule"):
        getattr(trainer, call)(X[:1], X[:1])
    trainer.learning_rate = 0.25
    trainer.update(X, X)
    assert (trainer.updates, trainer.learning_rate) == (4, 0.25)

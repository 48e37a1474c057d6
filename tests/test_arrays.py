"""Every form in which data may be given, and every form that is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

# Zeros and ones survive conversion to every dtype.
X, Y = np.random.default_rng(0).integers(2, size=(2, 12, 2)).astype(float)
LABELS = np.arange(12) % 2
RAGGED = [X[:5], X[5:6], X[6:]]


def dense(output="identity", **options):
    return fb.Trainer(fb.MLP([2, 4, 2], output=output, dtype="float64", seed=0), seed=0, **options)


def recurrent(readout="all", **options):
    net = fb.Network(2, [fb.GRU(3), fb.Dense(2)], readout=readout, dtype="float64", seed=0)
    return fb.Trainer(net, seed=0, **options)


def fitted(trainer, x, y, **options):
    trainer.fit(x, y, epochs=2, **options)
    return trainer.network.get_parameters()


def assert_same_gradient(actual, expected):
    assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-12)


def with_value(array, value, place=(7, 1)):
    array = array.astype(float)
    array[place] = value
    return array


def mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "clean": lambda a, _: a.copy(),
    "list": lambda a, _: a.tolist(),
    "int": lambda a, _: a.astype(np.int8),
    "bool": lambda a, _: a.astype(bool),
    "float32": lambda a, _: a.astype(np.float32),
    "pandas": lambda a, _: pytest.importorskip("pandas").DataFrame(a, index=range(12, 0, -1)),
    "fortran": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: a.repeat(2, axis=1)[:, ::2],
    "reversed": lambda a, _: a[::-1].copy()[::-1],
    "read-only": lambda a, _: np.broadcast_to(a, a.shape),
    "byte-swapped": lambda a, _: a.astype(a.dtype.newbyteorder()),
    "memory-mapped": mapped,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [dense, recurrent])
def test_every_form_gives_the_result_of_a_clean_array_and_is_not_changed(make, form, tmp_path):
    x, y = FORMS[form](X, tmp_path / "x.npy"), FORMS[form](Y, tmp_path / "y.npy")
    trainer, clean = make(), make()
    assert_array_equal(trainer.network.predict(x), clean.network.predict(X))
    trainer.network.standardize(x, y)
    clean.network.standardize(X, Y)
    assert_allclose(fitted(trainer, x, y), fitted(clean, X, Y), atol=1e-12)
    assert_array_equal([np.asarray(x), np.asarray(y)], [X, Y])


def test_pandas_objects_are_sequences_whose_rows_match_by_position():
    pandas = pytest.importorskip("pandas")
    x = [pandas.DataFrame(a) for a in RAGGED]
    y = [pandas.DataFrame(a, index=range(len(a))[::-1]) for a in RAGGED]
    assert_array_equal(fitted(recurrent(), x, y), fitted(recurrent(), RAGGED, RAGGED))


@pytest.mark.parametrize("layer", [fb.Dense(3, "tanh"), fb.Elman(3)])
def test_an_axis_of_one_may_be_left_out_but_predict_keeps_it(layer):
    trainer = fb.Trainer(fb.Network(1, [layer, fb.Dense(1)], dtype="float64"))
    assert trainer.network.predict(X[:, 0]).shape == (12, 1)
    assert_same_gradient(trainer.gradient(X[:, 0], Y[:, 0]), trainer.gradient(X[:, :1], Y[:, :1]))


def test_predict_answers_in_the_form_of_x():
    net, batch = recurrent().network, X.reshape(3, 4, 2)
    assert_allclose(net.predict(batch), np.array([net.predict(a) for a in batch]), strict=True)
    assert_array_equal(net.predict(batch.tolist()), net.predict(batch), strict=True)
    assert isinstance(net.predict(batch.tolist()), np.ndarray)
    for sequences in (list(batch), [*RAGGED, X[:0]]):
        answers = net.predict(sequences)
        assert isinstance(answers, list)
        for answer, sequence in zip(answers, sequences, strict=True):
            assert_allclose(answer, net.predict(sequence), strict=True)


def test_readout_last_gives_and_takes_one_row_for_each_sequence():
    last, every = recurrent("last"), recurrent()
    expected = np.array([a[-1] for a in every.network.predict(RAGGED)])
    assert isinstance(last.network.predict(RAGGED), np.ndarray)
    assert_allclose(last.network.predict(RAGGED), expected, strict=True)
    assert_allclose(last.network.predict(RAGGED[0]), expected[0], strict=True)
    assert last.evaluate(RAGGED, expected + 2) == pytest.approx(4)
    assert_same_gradient(last.gradient(X, Y[-1]), every.gradient(X, with_value(Y, np.nan, slice(11))))


@pytest.mark.parametrize("missing", [[], [7]])
def test_class_numbers_equal_one_hot_probabilities(missing):
    trainer = dense("softmax")
    labels, rows = with_value(LABELS, np.nan, missing), with_value(np.eye(2)[LABELS], np.nan, (missing, 0))
    expected = trainer.gradient(np.delete(X, missing, 0), np.delete(LABELS, missing))
    assert_same_gradient(trainer.gradient(X, labels), expected)
    assert_same_gradient(trainer.gradient(X, rows), expected)


@pytest.mark.parametrize("make", [dense, recurrent])
def test_a_masked_target_is_missing_whatever_lies_under_the_mask(make):
    masked = np.ma.masked_invalid(with_value(Y, np.inf))
    assert_array_equal(fitted(make(), X, masked), fitted(make(), X, with_value(Y, np.nan)))
    assert masked.data[7, 1] == np.inf


def test_a_batch_with_nothing_to_score_is_skipped():
    trainer, y = dense(batch_size=4), with_value(Y, np.nan, slice(4, 8))
    kept = np.r_[:4, 8:12]
    expected = fitted(dense(batch_size=4), X[kept], Y[kept], shuffle=False)
    assert_allclose(fitted(trainer, X, y, shuffle=False), expected)
    assert trainer.update(X[4:8], y[4:8]) == 0
    assert trainer.updates == 4


def test_nan_in_gives_nan_out_for_that_sample_or_sequence_alone():
    x = with_value(X, np.nan)
    for net in (dense().network, fb.MLP([2, 4, 2], "relu", "softmax")):
        assert_array_equal(net.predict(x), with_value(net.predict(X), np.nan, 7))
    net = recurrent().network
    expected = with_value(net.predict(X.reshape(2, 6, 2)), np.nan, np.s_[1, 1:])
    assert_array_equal(net.predict(x.reshape(2, 6, 2)), expected)


def test_at_full_batch_a_weight_of_three_equals_three_copies():
    counts = np.arange(12) % 4
    weighted = fitted(dense(batch_size=None), X, Y, sample_weight=counts)
    assert_allclose(weighted, fitted(dense(batch_size=None), X.repeat(counts, 0), Y.repeat(counts, 0)))


def test_weights_go_by_sequence_or_by_step():
    trainer, copies = recurrent(), [*RAGGED, RAGGED[0], RAGGED[0]]
    expected = trainer.gradient(copies, copies)
    assert_same_gradient(trainer.gradient(RAGGED, RAGGED, [3, 1, 1]), expected)
    assert_same_gradient(trainer.gradient(RAGGED, RAGGED, [np.full(5, 3), np.ones(1), np.ones(6)]), expected)
    assert_same_gradient(trainer.gradient(X, Y, np.arange(12) < 5), trainer.gradient(X[:5], Y[:5]))


def test_fit_divides_weights_by_their_mean_over_all_the_data():
    by_hand = dense(optimizer=fb.SGD(0.1))
    for row, weight in [(0, 1.5), (1, 0.5)] * 2:
        by_hand.apply(weight * by_hand.gradient(X[row : row + 1], Y[row : row + 1])[1])
    trainer = dense(optimizer=fb.SGD(0.1), batch_size=1)
    weighted = fitted(trainer, X[:2], Y[:2], sample_weight=[6, 2], shuffle=False)
    assert_allclose(weighted, by_hand.network.get_parameters())


def classifier():
    return dense("softmax")


def last_step():
    return recurrent("last")


REFUSALS = {
    "1-D x": (dense, (X[0], Y[0]), "step"),
    "wide x": (dense, (np.ones((12, 5)), Y), "5"),
    "3-D x": (dense, (X[None], Y[None]), "x"),
    "one target row": (dense, (X, Y[:1]), "y"),
    "one target column": (dense, (X, Y[:, :1]), "y"),
    "1-D y": (dense, (X, Y[:, 0]), "y"),
    "complex x": (dense, (X + 0j, Y), "complex"),
    "complex y": (dense, (X, Y + 0j), "complex"),
    "text": (dense, (X.astype(str), Y), "x"),
    "NaN x": (dense, (with_value(X, np.nan), Y), "7"),
    "infinite x": (dense, (with_value(X, -np.inf), Y), "7"),
    "infinite y": (dense, (X, with_value(Y, np.inf)), "7"),
    "few weights": (dense, (X, Y, np.ones(1)), "weight"),
    "NaN weight": (dense, (X, Y, with_value(np.ones(12), np.nan, 7)), "weight"),
    "fractional class": (classifier, (X, with_value(LABELS, 0.5, 7)), "class"),
    "negative class": (classifier, (X, with_value(LABELS, -1, 7)), "class"),
    "class too large": (classifier, (X, with_value(LABELS, 2, 7)), "class"),
    "probabilities over one": (classifier, (X, np.ones((12, 2))), "probabilit"),
    "negative probability": (classifier, (X, np.tile([1.5, -0.5], (12, 1))), "probabilit"),
    "NaN in a sequence": (recurrent, ([X, with_value(X, np.nan)], [Y, Y]), "7"),
    "few sequences": (recurrent, (RAGGED, RAGGED[:2]), "y"),
    "other lengths": (recurrent, (RAGGED, RAGGED[::-1]), "y"),
    "other widths": (recurrent, ([X, np.ones((12, 5))], [Y, Y]), "5"),
    "weights of other lengths": (recurrent, (RAGGED, RAGGED, [np.ones(4)] * 3), "weight"),
    "empty sequence": (last_step, ([X, X[:0]], Y[:2]), "empty"),
    "a target for each step": (last_step, (X, Y), "y"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_data_is_refused_and_nothing_changes(case):
    make, (x, y, *weight), word = REFUSALS[case]
    trainer = make()
    errors = (TypeError, ValueError) if case.startswith(("complex", "text")) else ValueError
    for call in (trainer.fit, trainer.update, trainer.gradient):
        with pytest.raises(errors, match=word):
            call(x, y, sample_weight=weight[0] if weight else None)
    assert trainer.updates == 0
    good = (X, {classifier: LABELS, last_step: Y[0]}.get(make, Y))
    assert_array_equal(fitted(trainer, *good), fitted(make(), *good))


@pytest.mark.parametrize("case", ["1-D x", "wide x", "3-D x", "complex x", "text", "other widths", "empty sequence"])
def test_predict_refuses_bad_inputs_too(case):
    make, (x, _), word = REFUSALS[case]
    with pytest.raises((TypeError, ValueError), match=word):
        make().network.predict(x)


@pytest.mark.parametrize("data", [(X, Y * np.nan), (X[:0], Y[:0])], ids=["all missing", "no rows"])
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_data_with_no_target_is_refused(call, data):
    with pytest.raises(ValueError):
        getattr(dense(), call)(*data)

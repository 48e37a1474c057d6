"""`fb.fit`: what it chooses, how well that does, and what it leaves alone."""

import numpy as np
import pandas as pd
import pytest

import fastbp as fb
from fastbp._recipe import rules
from fastbp._recipe.data import Data, Part


def surface(rows, noise=0.0, seed=0):
    """In awkward units. Without noise, the targets' deviation is about 300."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x * [1e-3, 1e4] + [5, 0], 1e4 + 400 * (np.sin(2 * x[:, 0]) * x[:, 1] + x[:, 0] + rng.normal(0, noise, rows))


def filtered(steps, seed=0):
    u = np.random.default_rng(seed).normal(size=steps)
    return u, np.tanh(np.convolve(u, 0.5 * 0.7 ** np.arange(30))[:steps])


def rmse(net, x, y):
    return np.sqrt(np.mean((net.predict(x)[:, 0] - y) ** 2))


def fit(net, x, y, **options):
    return fb.fit(net, x, y, **{"seed": 0, "threads": 1} | options)


def data_for(net, x, y, weights=None):
    return Data(net, Part.of(net, x, y, weights))


def gru(units=3, **options):
    return fb.Network(1, [fb.GRU(units), fb.Dense(1)], seed=0, **options)


def contents(net):
    return net.get_parameters().tobytes(), np.concatenate(net.scaling).tobytes(), net._model.as_built


@pytest.mark.parametrize(
    ("units", "rows", "optimizer"), [(8, 200, fb.LevenbergMarquardt), (60, 200, fb.LBFGS), (60, 100_000, fb.Adam)]
)
def test_regression_in_any_units_and_at_any_size(units, rows, optimizer):
    net = fb.MLP([2, units, 1], seed=0)
    history = fit(net, *surface(rows))
    assert history.trainer.network is net and isinstance(history.trainer.optimizer, optimizer)
    assert rmse(net, *surface(500, seed=1)) < 10


def test_noise_gets_a_stronger_penalty_and_is_not_learned():
    rng = np.random.default_rng(0)
    x, net = rng.normal(size=(550, 5)), fb.MLP([5, 50, 1], seed=0)
    noisy = fit(net, x[:50], rng.normal(size=50))
    assert net.predict(x[50:]).std() < 0.3
    clean = fit(fb.MLP([5, 50, 1], seed=0), x[:50], x[:50, 0])
    assert noisy.trainer.l2 > 100 * clean.trainer.l2
    assert noisy.trainer.l2 == min(noisy.held_out_loss, key=noisy.held_out_loss.get)


@pytest.mark.parametrize("form", ["labels", "probabilities", "sigmoid"])
def test_classification(form):
    x = np.random.default_rng(0).normal(size=(800, 2))
    labels = (x[:, 0] * x[:, 1] > 0).astype(int)
    net = fb.MLP([2, 10, 2], output="sigmoid" if form == "sigmoid" else "softmax", seed=0)
    history = fit(net, x[:300], labels[:300] if form == "labels" else np.eye(2)[labels[:300]])
    assert history.trainer.loss == ("binary_cross_entropy" if form == "sigmoid" else "cross_entropy")
    assert np.mean(net.predict(x[300:]).argmax(1) == labels[300:]) > 0.93


def test_a_bounded_output_can_predict_below_the_targets_mean():
    x = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    y, net = 0.5 + 0.4 * x, fb.MLP([3, 3, 3], "sigmoid", "sigmoid", seed=0)
    assert fit(net, x, y).trainer.loss == "mse"
    assert not net.scaling.output_offset.any() and (net.scaling.output_scale == 1).all()
    assert np.abs(net.predict(x) - y).max() < 0.1 and (net.predict(x).min(0) < 0.2).all()


@pytest.mark.parametrize(("units", "bptt"), [(2, None), (10, fb.Windows(200))])
def test_one_long_sequence(units, bptt):
    net = gru(units)
    assert fit(net, *filtered(500)).trainer.bptt == bptt
    assert rmse(net, *filtered(300, seed=1)) < 0.1


@pytest.mark.parametrize("lengths", [[12] * 30, [20, 0, 3, 41, 9] * 6, [150, 0, 60], [450] + [30] * 12])
def test_several_sequences(lengths):
    pairs = [filtered(length + 1, seed) for seed, length in enumerate(lengths)]
    x, y = [u[:-1, None] for u, _ in pairs], [v[:-1] for _, v in pairs]
    x, y = (np.array(x), np.array(y)) if len(set(lengths)) == 1 else (x, y)
    net = gru(10)
    history = fit(net, x, y, sample_weight=1.0 + np.arange(len(x)) % 2)
    assert history.trainer.bptt == (fb.Chunks(200) if max(lengths) > 400 else None)
    assert rmse(net, *filtered(100, seed=99)) < 0.15


@pytest.mark.parametrize("per_step_weights", [False, True])
def test_one_class_for_each_ragged_sequence(per_step_weights):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    x = [rng.normal(2 * label - 1, 1, rng.integers(4, 12)) for label in labels]
    weights = [rng.uniform(1, 2, len(one)) for one in x[:100]] if per_step_weights else None
    net = fb.Network(1, [fb.LSTM(4), fb.Dense(2, "softmax")], readout="last", seed=0)
    fit(net, x[:100], labels[:100], sample_weight=weights)
    assert np.mean(net.predict(x[100:]).argmax(1) == labels[100:]) > 0.93


def test_missing_and_weightless_targets_have_no_say():
    x, y = surface(300)
    y[::3], y[1::3], weights = np.nan, 1e9, np.arange(300) % 3 != 1
    net = fb.MLP([2, 8, 1], seed=0)
    fit(net, x, y, sample_weight=weights)
    assert net.scaling.output_offset == pytest.approx(y[2::3].mean())
    assert rmse(net, *surface(500, seed=1)) < 10


def test_weights_move_the_fit():
    net = fb.MLP([1, 2, 1], seed=0)
    fit(net, np.zeros(40), np.arange(40) % 2, sample_weight=1 + 2 * (np.arange(40) % 2))
    assert net.predict([0.0])[0, 0] == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("rows", [1, 2, 3, 7])
@pytest.mark.parametrize("make", [lambda: fb.MLP([1, 3, 1], seed=0), gru])
def test_very_little_data(make, rows):
    net, x = make(), np.arange(rows, dtype=float)
    fit(net, x, 5 + x)
    assert np.abs(net.predict(x)[:, 0] - 5 - x).max() <= rows / 2


def test_a_single_sequence_with_one_target():
    net = gru(readout="last")
    fit(net, np.arange(5.0), [3.0], sample_weight=2.0)
    assert net.predict(np.arange(5.0)) == pytest.approx([3], abs=0.01)


def test_folds_share_out_the_scored_rows_and_each_class():
    labels = np.r_[np.zeros(40), np.ones(5), np.full(5, np.nan)]
    data = data_for(fb.MLP([1, 2], output="softmax"), np.arange(50.0), labels)
    folds = data.folds(5, 0, np.random.default_rng(0))
    assert sorted(np.concatenate([held.x for _, held in folds])) == list(range(45))
    for kept, held in folds:
        assert sorted([*kept.x, *held.x]) == list(range(45)) and held.y.sum() == 1


def test_folds_of_one_sequence_are_contiguous():
    folds = data_for(gru(), *filtered(110), np.full(110, 2.0)).folds(5, 10, np.random.default_rng(0))
    stretches = sorted(np.flatnonzero(held.weights[0]).tolist() for _, held in folds)
    assert stretches == np.arange(10, 110).reshape(5, 20).tolist()
    assert all((kept.weights[0] + held.weights[0] == 2).all() for kept, held in folds)


def test_millions_of_rows_or_steps_get_minibatches_and_no_search():
    x = np.zeros(3_000_000, np.float32)
    for net, bptt in ((fb.MLP([1, 50, 1]), None), (gru(16), fb.Windows(200))):
        recipe = rules.choose_recipe(data := data_for(net, x, x))
        assert isinstance(recipe.optimizer, fb.Adam) and recipe.bptt == bptt and recipe.epochs < 100
        assert rules.fold_count(data, recipe) == 0


def test_validation_data_chooses_the_penalty():
    (x, y), (other_x, other_y) = surface(100), surface(100, seed=1)
    alike = fit(fb.MLP([2, 8, 1], seed=0), x, y, validation=(other_x, other_y))
    unlike = fit(fb.MLP([2, 8, 1], seed=0), x, y, validation=(other_x, other_y[::-1]))
    assert unlike.trainer.l2 > 100 * alike.trainer.l2
    assert len(alike.validation_loss) == len(alike.loss)
    assert alike.validation_loss[-1] == pytest.approx(alike.held_out_loss[alike.trainer.l2])


@pytest.mark.parametrize(
    "touch",
    [
        lambda net: net.set_parameters(net.get_parameters()),
        lambda net: net.standardize(x=np.arange(8.0).reshape(4, 2)),
        lambda net: fb.Trainer(net).update(np.ones((1, 2)), [1.0]),
    ],
)
def test_only_a_network_as_built_is_standardized(touch):
    x, net = np.random.default_rng(0).normal(1, 2, (40, 2)), fb.MLP([2, 4, 1], seed=0)
    touch(net)
    before = np.concatenate(net.scaling)
    assert fit(net, x, x[:, 0]).choices["standardized"] == "nothing"
    assert (np.concatenate(net.scaling) == before).all() and rmse(net, x, x[:, 0]) < 0.05


X, Y = surface(30)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.where(np.arange(30)[:, None] == 17, np.nan, X)}, ValueError, "row 17"),
        ({"x": X[:, :1]}, ValueError, "x has"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "no values"),
        ({"y": Y[:-1]}, ValueError, "29"),
        ({"y": Y * np.inf}, ValueError, "inf"),
        ({"y": Y * np.nan}, ValueError, "no values"),
        ({"y": Y.astype(str)}, TypeError, "text"),
        ({"sample_weight": -np.ones(30)}, ValueError, "sample_weight"),
        ({"sample_weight": np.zeros(30)}, ValueError, "zero|nothing"),
        ({"validation": (X, Y[:5])}, ValueError, "in validation"),
        ({"validation": X}, TypeError, "validation"),
        ({"max_seconds": -1}, ValueError, "max_seconds"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"threads": 0}, ValueError, "threads"),
        ({"progress": "yes"}, TypeError, "progress"),
    ],
)
def test_bad_arguments_leave_the_network_as_built(change, error, message):
    net = fb.MLP([2, 4, 1], seed=0)
    before = contents(net)
    with pytest.raises(error, match=message):
        fit(net, **{"x": X, "y": Y} | change)
    assert contents(net) == before


def test_validation_that_the_washout_would_use_up_is_refused():
    net = gru(10)
    before = contents(net)
    with pytest.raises(ValueError, match="in validation"):
        fit(net, *filtered(600), validation=filtered(40))
    assert contents(net) == before


@pytest.mark.parametrize(
    ("make", "data"),
    [(lambda: fb.MLP([2, 60, 1], seed=0), surface(60, 0.1)), (lambda: gru(10), filtered(60))],
)
def test_a_seed_fixes_the_result_at_any_thread_count(make, data):
    results = [contents(fit(make(), *data, threads=threads).trainer.network) for threads in (1, 3)]
    assert results[0] == results[1]


def test_data_frames_give_the_same_result_as_arrays():
    forms = [(X, Y), (pd.DataFrame(X), pd.Series(Y)), (X.tolist(), Y.tolist())]
    assert len({contents(fit(fb.MLP([2, 4, 1], seed=0), *form).trainer.network) for form in forms}) == 1


def test_max_seconds():
    free, generous, none = (fit(fb.MLP([2, 4, 1], seed=0), X, Y, max_seconds=limit) for limit in (None, 1e6, 0))
    assert contents(generous.trainer.network) == contents(free.trainer.network)
    assert none.stop_reason == "max_seconds" and not none.loss and not none.held_out_loss


def test_a_short_time_shortens_the_schedule():
    net, (x, y) = fb.MLP([2, 300, 300, 1], seed=0), surface(20_000)
    planned = rules.choose_recipe(data := data_for(net, x, y))
    schedule = fit(net, x, y, max_seconds=0.2).trainer.optimizer.lr
    assert schedule.updates < planned.epochs * planned.updates_per_epoch(data.lengths)


def test_history_prints_the_choices(capsys):
    history = fit(fb.MLP([2, 4, 1], seed=0), X, Y, progress=True)
    for line in ("inputs and outputs", "LevenbergMarquardt()", f"l2: {history.trainer.l2:.3g}", "10 held-out folds"):
        assert line in str(history)
    assert "penalties" in capsys.readouterr().err

"""L-BFGS, Levenberg-Marquardt and the Kalman filter, against the same methods in NumPy."""

import copy
import pickle

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb

from .helpers import CELLS, assert_close, random_data, random_network, random_state, reference_model, trainer_pair

OPTIMIZERS = [fb.LBFGS(3), fb.LevenbergMarquardt(), fb.Kalman(0.1, 1e-4)]
LENGTHS = [9, 0, 140, 4]


def dense(width=7, dtype="float64"):
    return random_network(3, [fb.Dense(width, "tanh"), fb.Dense(2)], dtype)


def jacobian_of(model, x, state=None):
    """The outputs, and their derivatives by central differences, with Richardson's correction."""
    start = model.get_parameters()

    def outputs(parameters):
        model.set_parameters(parameters)
        return model.predict(x, None if state is None else state.copy())[0].ravel()

    def differences(h):
        return np.stack([(outputs(start + h * e) - outputs(start - h * e)) / (2 * h) for e in np.eye(len(start))], 1)

    slopes = (4 * differences(1e-4) - differences(2e-4)) / 3
    return outputs(start), slopes


def damped_step(net, rows, l2, factor, damping=None):
    """`rows` is [J | residuals], already weighted."""
    penalties = np.concatenate([np.full(w.size, l2 * (w.ndim == 2)) for w in net.get_weights().values()])
    slopes, residuals = rows[:, :-1], rows[:, -1]
    matrix = factor * slopes.T @ slopes + np.diag(penalties)
    damping = damping or 1e-3 * matrix.diagonal().max()
    right = factor * slopes.T @ residuals - penalties * net.get_parameters()
    return np.linalg.solve(matrix + damping * np.eye(len(matrix)), right)


@pytest.mark.parametrize(("width", "samples"), [(1, 5), (7, 97), (20, 300)])
@pytest.mark.parametrize("loss", ["mse", "sse"])
def test_a_marquardt_step_solves_the_damped_normal_equations(width, samples, loss):
    net = dense(width)
    x, y = random_data(net, (samples,))
    y, weights = net.predict(x) + 0.01 * y, np.linspace(0, 2, samples)
    y[::3, 0] = np.nan
    outputs, slopes = jacobian_of(reference_model(net), x)
    kept, each = ~np.isnan(y.ravel()), np.repeat(weights, 2)
    rows = (np.column_stack([slopes, y.ravel() - outputs]) * np.sqrt(each)[:, None])[kept]
    start, step = net.get_parameters(), damped_step(net, rows, 1e-6, 1 / each[kept].sum() if loss == "mse" else 1)
    fb.Trainer(net, loss=loss, optimizer=fb.LevenbergMarquardt(), l2=1e-6).fit(x, y, epochs=1, sample_weight=weights)
    assert_close(net.get_parameters() - start, step, 1e-6)


@pytest.mark.parametrize("cell", CELLS)
def test_sensitivities_carried_forward_give_the_jacobian_of_whole_sequences(cell):
    net = random_network(2, [CELLS[cell](2), fb.Elman(1), fb.Dense(1)])
    (x, noise), states, rows = random_data(net, [9, 0, 20, 2]), random_state(net, 4), []
    y = [p + 0.01 * n for p, n in zip(net.predict(x, state=states.copy()), noise, strict=True)]
    for sequence, targets, state in zip(x, y, states, strict=True):
        if len(sequence) > 3:
            outputs, slopes = jacobian_of(reference_model(net), sequence, state)
            rows.append(np.column_stack([slopes, targets.ravel() - outputs])[3:])
    start, step = net.get_parameters(), damped_step(net, np.vstack(rows), 0, 1)
    fb.Trainer(net, optimizer=fb.LevenbergMarquardt(), washout=3).fit(x, y, epochs=1, initial_state=states)
    assert_close(net.get_parameters() - start, step, 1e-6)


def test_a_singular_gauss_newton_matrix_is_survived():
    net, x, y = fb.MLP([2, 1], dtype="float64", seed=0), [[0, 0], [1, 1], [2, 2]], [1, 3, 5]
    trainer = fb.Trainer(net, optimizer=fb.LevenbergMarquardt())
    losses = [trainer.evaluate(x, y), *trainer.fit(x, y, epochs=30).loss]
    assert trainer.evaluate(x, y) < 1e-18
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("loss", ["mse", "huber", "cross_entropy"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_lbfgs_goes_along_the_bfgs_direction_to_a_strong_wolfe_point(loss, recurrent):
    hidden = fb.GRU(3) if recurrent else fb.Dense(5, "tanh")
    net = random_network(3, [hidden, fb.Dense(2, "softmax" if loss == "cross_entropy" else "identity")])
    x, y = random_data(net, (4, 10) if recurrent else (40,))
    y = y.argmax(-1) if loss == "cross_entropy" else y
    trainer = fb.Trainer(net, loss=loss, optimizer=fb.LBFGS(3), l2=1e-3)
    _, reference = trainer_pair(net, loss=loss, l2=1e-3)

    def here():
        reference.model.set_parameters(net.get_parameters())
        return net.get_parameters(), *reference.gradient(x, y)

    pairs, identity = [], np.eye(net.parameter_count)
    for _ in range(8):
        start, before, gradient = here()
        trainer.fit(x, y, epochs=1)
        end, after, new_gradient = here()
        inverse = identity * (pairs[-1][0] @ pairs[-1][1] / (pairs[-1][1] @ pairs[-1][1]) if pairs else 1)
        for s, change in pairs[-3:]:
            projection = identity - np.outer(s, change) / (s @ change)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ change)
        step, direction = end - start, -inverse @ gradient
        assert_close(step / np.linalg.norm(step), direction / np.linalg.norm(direction), 1e-8)
        assert after <= before + 1e-4 * gradient @ step
        assert abs(new_gradient @ step) <= 0.9 * abs(gradient @ step)
        pairs.append((step, new_gradient - gradient))


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_search_converges_on_ridge_regression_and_then_stays(optimizer, dtype):
    net = random_network(3, [fb.Dense(1)], dtype)
    x, y = random_data(net, (50,))
    trainer, table = fb.Trainer(net, optimizer=optimizer, l2=0.1), np.column_stack([x, np.ones(50)])
    history = trainer.fit(x, y, epochs=200)
    expected = np.linalg.solve(table.T @ table / 50 + np.diag([0.1, 0.1, 0.1, 0]), table.T @ y[:, 0] / 50)
    assert history.stop_reason == "converged"
    assert_close(net.get_parameters(), expected, 1e-2 if dtype == "float32" else 1e-6)
    assert history.loss[-1] == pytest.approx(trainer.evaluate(x, y))
    found = net.get_parameters()
    assert trainer.fit(x, y).stop_reason == "converged"
    assert_array_equal(net.get_parameters(), found)


@pytest.mark.parametrize("call", ["fit", "update", "observe"])
def test_the_kalman_filter_is_the_textbook_one(call):
    net, noise, drift = dense(3), 0.2, 1e-3
    (x, y), model = random_data(net, (12,)), reference_model(net)
    y[2, 0] = y[5] = np.nan
    weights = np.ones(12) if call == "observe" else np.linspace(0.5, 1.5, 12)
    weights /= np.repeat(weights, 2)[~np.isnan(y.ravel())].mean()
    covariance = np.eye(net.parameter_count)
    for sample, target, weight in zip(x, y, weights, strict=True):
        if (kept := ~np.isnan(target)).any():
            outputs, slopes = (part[kept] for part in jacobian_of(model, sample[None]))
            covariance = covariance + drift * np.eye(len(covariance))
            spread = slopes @ covariance @ slopes.T + noise / weight * np.eye(kept.sum())
            gain = covariance @ slopes.T @ np.linalg.inv(spread)
            model.set_parameters(model.get_parameters() + gain @ (target[kept] - outputs))
            covariance = covariance - gain @ slopes @ covariance

    trainer = fb.Trainer(net, optimizer=fb.Kalman(noise, drift), batch_size=1 if call == "observe" else 5)
    if call == "fit":
        trainer.fit(x, y, epochs=1, shuffle=False, sample_weight=weights)
    elif call == "update":
        trainer.update(x, y, weights)
    else:
        observe_all(trainer, x, y, 1)
    assert_close(net.get_parameters(), model.get_parameters(), 1e-8)


@numba.njit
def observe_all(trainer, x, y, rounds):
    for _ in range(rounds):
        for t in range(len(x)):
            trainer.observe(x[t], y[t])


@pytest.mark.parametrize("optimizer", [fb.Kalman(1e-9), fb.Kalman(1e-2, 1e-6)])
def test_the_covariance_stays_symmetric_and_positive_over_a_million_steps(optimizer):
    net = dense(2, "float32")
    x, _ = random_data(net, (1000,), seed=3)
    trainer = fb.Trainer(net, optimizer=optimizer, batch_size=1)
    observe_all(trainer, x.astype(float), np.tanh(x[:, :2], dtype=float), 1000)
    covariance = trainer._learning.covariance
    assert trainer.updates == 10**6
    assert_array_equal(covariance, covariance.T)
    assert (np.linalg.cholesky(covariance).diagonal() > 0).all()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("way", ["save", "pickle", "deepcopy", "threads", "fit_many", "callback"])
def test_a_run_has_the_same_bits_however_it_is_cut_up(optimizer, way, tmp_path):
    x, y = random_data(dense(), (300,))
    whole = fb.Trainer(dense(80), optimizer=optimizer, seed=0, threads=1)
    other = fb.Trainer(dense(80), optimizer=optimizer, seed=0, threads=3 if way == "threads" else 1)
    whole.fit(x, y, epochs=6)
    other.fit(x, y, epochs=4, callback=(lambda *_: False) if way == "callback" else None)
    other.save(tmp_path / "trainer")
    clones = {"save": lambda _: fb.load(tmp_path / "trainer"), "pickle": lambda t: pickle.loads(pickle.dumps(t))}
    other = clones.get(way, copy.deepcopy)(other)
    fb.fit_many([other], (x, y), epochs=2) if way == "fit_many" else other.fit(x, y, epochs=2)
    assert_array_equal(other.network.get_parameters(), whole.network.get_parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_patience_restores_the_best_epoch_with_its_optimiser(optimizer):
    (x, y), validation = random_data(dense(), (20,)), random_data(dense(), (20,), seed=5)
    trainer, twin = (fb.Trainer(dense(), optimizer=optimizer, seed=0) for _ in range(2))
    history = trainer.fit(x, y, validation=validation, patience=3)
    assert history.stop_reason == "patience"
    twin.fit(x, y, epochs=int(np.argmin(history.validation_loss)) + 1)
    assert trainer.fit(x, y, epochs=2).loss == twin.fit(x, y, epochs=2).loss


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
def test_update_is_one_iteration_and_advances_the_state_with_the_old_weights(optimizer):
    net = random_network(2, [fb.LSTM(2), fb.Dense(1)])
    (x, y), twin, state = random_data(net, LENGTHS), net.copy(), random_state(net, 4)
    start, expected = state.copy(), state.copy()
    twin.predict(x, state=expected)
    trainer, other = fb.Trainer(net, optimizer=optimizer), fb.Trainer(twin, optimizer=optimizer)
    assert trainer.gradient(x, y, state=start.copy())[0] == pytest.approx(trainer.update(x, y, state=state))
    other.fit(x, y, epochs=1, initial_state=start)
    assert_close(state, expected, 1e-12)
    assert_close(net.get_parameters(), twin.get_parameters(), 1e-12)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("call", ["fit", "update"])
def test_a_loss_that_overflows_changes_nothing(optimizer, call):
    net = dense(dtype="float32")
    (x, y), before = random_data(net, (50,)), net.get_parameters()
    y[-1] = 1e30
    with pytest.raises(fb.DivergenceError):
        getattr(fb.Trainer(net, optimizer=optimizer), call)(x, y)
    assert_array_equal(net.get_parameters(), before)


RECURRENT = fb.Network(1, [fb.Elman(2), fb.Dense(1)])


@pytest.mark.parametrize(
    ("word", "attempt"),
    [
        ("parameters", lambda: fb.Trainer(fb.MLP([100, 100]), optimizer=fb.LevenbergMarquardt())),
        ("parameters", lambda: fb.Trainer(fb.MLP([100, 100]), optimizer=fb.Kalman())),
        ("mae", lambda: fb.Trainer(dense(), loss="mae", optimizer=fb.LevenbergMarquardt())),
        ("batch_size", lambda: fb.Trainer(dense(), batch_size=8, optimizer=fb.LBFGS())),
        ("clip", lambda: fb.Trainer(dense(), clip=1, optimizer=fb.LevenbergMarquardt())),
        ("bptt", lambda: fb.Trainer(RECURRENT, bptt=fb.Chunks(4), optimizer=fb.LBFGS())),
        ("l2", lambda: fb.Trainer(dense(), l2=0.1, optimizer=fb.Kalman())),
        ("dense", lambda: fb.Trainer(RECURRENT, optimizer=fb.Kalman())),
        ("learning rate", lambda: setattr(fb.Trainer(dense(), optimizer=fb.LBFGS()), "learning_rate", 0.1)),
        ("apply", lambda: fb.Trainer(RECURRENT, optimizer=fb.LBFGS()).apply(np.zeros(11))),
        ("observe", lambda: fb.Trainer(RECURRENT, optimizer=fb.LBFGS()).observe(0.0, 0.0)),
        ("memory", lambda: fb.LBFGS(0)),
        ("noise", lambda: fb.Kalman(noise=0)),
    ],
)
def test_what_cannot_be_honoured_is_refused(word, attempt):
    with pytest.raises(ValueError, match=word):
        attempt()


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:2])
def test_pauses_change_no_bit_on_ragged_sequences(optimizer):
    first, second = (random_network(2, [fb.Elman(4), fb.Dense(1)]) for _ in range(2))
    x, y = random_data(first, LENGTHS)
    fb.Trainer(first, optimizer=optimizer).fit(x, y, epochs=10)
    fb.Trainer(second, optimizer=optimizer).fit(x, y, epochs=10, callback=lambda *_: False)
    assert_array_equal(first.get_parameters(), second.get_parameters())


def test_lbfgs_goes_on_when_its_first_step_is_too_short_to_show_in_the_loss():
    x = np.random.default_rng(0).normal(size=(200, 2))
    trainer = fb.Trainer(fb.MLP([2, 1], seed=0), optimizer=fb.LBFGS())
    assert trainer.fit(1e-4 * x, x @ [1, -2], epochs=200).loss[-1] < 0.05  # of a variance of 5

"""How a run of `fit` is counted, reported, stopped and continued."""

import io
import os
import signal
import sys
import threading
import time
from multiprocessing import get_context

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

X = np.linspace(-1, 1, 40)
Y = np.sin(3 * X)


def dense(seed=0, **options):
    return fb.Trainer(fb.MLP([1, 6, 1], seed=0), **{"batch_size": 16, "seed": seed, **options})


def recurrent(seed=0, **options):
    return fb.Trainer(fb.Network(1, [fb.Elman(4), fb.Dense(1)], seed=0), seed=seed, **options)


def line(optimizer):
    """Starts at y = 0, so that learning y = x passes y = x / 2 on the way."""
    net = fb.MLP([1, 1], dtype="float64")
    net.set_parameters(np.zeros(2))
    return fb.Trainer(net, optimizer=optimizer, batch_size=16, seed=0)


def assert_same_weights_and_optimiser(trainer, twin):
    assert_array_equal(trainer.network.get_parameters(), twin.network.get_parameters())
    for each in (trainer, twin):
        each.update(X, X)
    assert_array_equal(trainer.network.get_parameters(), twin.network.get_parameters())


@pytest.mark.parametrize(("batch_size", "updates"), [(16, 3), (1, 40), (None, 1), (1000, 1)])
def test_an_epoch_trains_on_every_batch(batch_size, updates):
    trainer = dense(batch_size=batch_size)
    history = trainer.fit(X, Y)
    assert (len(history.loss), history.stop_reason, trainer.updates) == (100, "epochs", 100 * updates)
    assert history.trainer is trainer


def test_an_epoch_of_windows_scores_about_as_many_steps_as_the_data_has():
    trainer = recurrent(bptt=fb.Windows(20), washout=10, loss="sse", optimizer=fb.SGD(1e-30))
    trainer.network.set_parameters(np.zeros(trainer.network.parameter_count))
    assert trainer.fit(np.zeros(2000), np.ones(2000), epochs=1).loss[0] == pytest.approx(2000, rel=0.2)


@pytest.mark.parametrize("loss", ["mse", "sse"])
def test_history_and_evaluate_leave_out_the_penalty_that_update_reports(loss):
    trainer = dense(loss=loss, l2=0.5, optimizer=fb.SGD(1e-30))
    plain = trainer.evaluate(X, Y)
    assert plain == pytest.approx(dense(loss=loss).evaluate(X, Y))
    assert_allclose(trainer.fit(X, Y, epochs=2).loss, [plain, plain], rtol=1e-5)
    squares = sum((w**2).sum() for name, w in trainer.network.get_weights().items() if "weight" in name)
    assert trainer.update(X, Y) == pytest.approx(plain + 0.5 * squares, rel=1e-5)


def test_washout_applies_to_evaluate_and_to_a_gradient_without_a_state():
    trainer, plain = recurrent(washout=5), recurrent()
    washed = plain.evaluate(X, np.where(np.arange(40) < 5, np.nan, Y))
    assert [trainer.evaluate(X, Y), trainer.gradient(X, Y)[0]] == pytest.approx([washed] * 2, rel=1e-5)
    assert trainer.gradient(X, Y, state=np.zeros(4))[0] == pytest.approx(plain.evaluate(X, Y), rel=1e-5)


def test_initial_state_is_used_and_kept_while_state_is_advanced():
    trainer, start = recurrent(), np.full(4, 0.5)
    end, state = start.copy(), start.copy()
    loss = np.mean((trainer.network.predict(X, state=end)[:, 0] - Y) ** 2)
    assert trainer.evaluate(X, Y, initial_state=start) == pytest.approx(loss, rel=1e-5)
    assert trainer.fit(X, Y, epochs=1, initial_state=start).loss[0] == pytest.approx(loss, rel=1e-5)
    assert_array_equal(start, 0.5)
    assert recurrent().update(X, Y, state=state) == pytest.approx(loss, rel=1e-5)
    assert_allclose(state, end, atol=1e-5)


def test_validation_is_evaluate_after_each_epoch_and_does_not_disturb_training():
    trainer, twin, seen = recurrent(bptt=fb.Chunks(7)), recurrent(bptt=fb.Chunks(7)), []
    history = trainer.fit(X, Y, epochs=4, validation=(Y, X))
    twin.fit(X, Y, epochs=4, callback=lambda trainer, _: seen.append(trainer.evaluate(Y, X)))
    assert_allclose(history.validation_loss, seen, rtol=1e-6)
    assert_same_weights_and_optimiser(trainer, twin)


def test_bad_validation_data_is_refused_before_any_update():
    trainer = dense()
    with pytest.raises(ValueError):
        trainer.fit(X, Y, validation=(X, Y[1:]))
    assert trainer.updates == 0


def interrupt_after_30_epochs(_, history):
    if len(history.loss) == 30:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("patience", {"patience": 3}),
        ("epochs", {"epochs": 30}),
        ("target_loss", {"target_loss": 0.01}),
        ("callback", {"callback": lambda _, history: len(history.loss) == 30}),
        (None, {"callback": interrupt_after_30_epochs}),
    ],
)
def test_patience_restores_the_best_epoch_however_training_ends(reason, options):
    scout, twin, trainer = (line(fb.Adam(0.02)) for _ in range(3))
    best = 1 + int(np.argmin(scout.fit(X, X, epochs=30, validation=(X, X / 2)).validation_loss))
    twin.fit(X, X, epochs=best)
    options = {"validation": (X, X / 2), "patience": 1000, **options}
    if reason is None:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(X, X, **options)
    else:
        history = trainer.fit(X, X, **options)
        assert history.stop_reason == reason
        assert len(history.loss) == best + 3 if reason == "patience" else len(history.loss) > best
    assert_same_weights_and_optimiser(trainer, twin)


def test_patience_counts_within_one_call():
    trainer = line(fb.SGD(0.01))
    for _ in range(2):
        assert len(trainer.fit(X, X, validation=(X, -X), patience=3).loss) == 4


def test_target_loss_stops_at_the_first_epoch_that_reaches_it():
    history = line(fb.SGD(0.1)).fit(X, X, target_loss=1e-3)
    assert history.stop_reason == "target_loss"
    assert history.loss[-1] <= 1e-3 < min(history.loss[:-1])


def test_a_callback_sees_each_epoch_and_can_stop_training():
    trainer, seen = dense(), []

    def callback(given, history):
        seen.append((given is trainer, given.updates, len(history.loss)))
        return len(seen) == 2

    assert trainer.fit(X, Y, callback=callback).stop_reason == "callback"
    assert seen == [(True, 3, 1), (True, 6, 2)]


def stop_in_mid_epoch(how):
    """The weights of a trainer stopped early in a long epoch, and of a twin that made as many updates."""
    trainer, twin = (fb.Trainer(fb.MLP([1, 256, 256, 1], seed=0), batch_size=1) for _ in range(2))
    x = np.tile(X, 100_000).astype(np.float32)
    for each in (trainer, twin):
        each.fit(x[:1], x[:1], epochs=1, shuffle=False)
    if how == "max_seconds":
        assert trainer.fit(x, x, shuffle=False, max_seconds=0.3).stop_reason == "max_seconds"
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(x, x, shuffle=False)
    done = trainer.updates - 1
    assert 0 < done < len(x)
    twin.fit(x[:done], x[:done], epochs=1, shuffle=False)
    for each in (trainer, twin):
        each.fit(X, Y, epochs=1, shuffle=False)
    return trainer.network.get_parameters(), twin.network.get_parameters()


def test_max_seconds_stops_between_two_updates_and_the_next_fit_starts_a_new_epoch():
    assert_array_equal(*stop_in_mid_epoch("max_seconds"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_between_two_updates_and_leaves_a_usable_trainer():
    with get_context("spawn").Pool(1) as pool:
        assert_array_equal(*pool.apply_async(stop_in_mid_epoch, ["ctrl-c"]).get(120))


@pytest.mark.parametrize(
    ("progress", "terminal", "epochs", "shown"),
    [(True, False, 1, True), (False, True, 1, False), (None, True, 1, False), (None, True, 30, True)],
)
def test_the_bar_shows_on_request_or_on_a_terminal_in_a_long_run(progress, terminal, epochs, shown, monkeypatch):
    dense().fit(X, Y, epochs=1)  # compiling would make a short run long
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    dense().fit(X, Y, epochs=epochs, progress=progress, callback=lambda *_: time.sleep(0.1))
    assert bool(stream.getvalue().strip()) == shown


def test_a_long_run_is_silent_without_a_terminal(capsys):
    dense().fit(X, Y, epochs=25, callback=lambda *_: time.sleep(0.1))
    assert capsys.readouterr() == ("", "")


def test_plot_draws_both_losses_on_the_given_or_on_new_axes():
    pytest.importorskip("matplotlib").use("Agg")
    pyplot = pytest.importorskip("matplotlib.pyplot")
    history = dense().fit(X, Y, epochs=5, validation=(Y, X))
    given = pyplot.figure().subplots()
    history.plot(given)
    pyplot.close("all")
    history.plot()
    for axes in (given, pyplot.gca()):
        assert_allclose([each.get_ydata() for each in axes.lines[:2]], [history.loss, history.validation_loss])
    pyplot.close("all")


RANDOM_RUNS = [dense, lambda seed=0: recurrent(seed, bptt=fb.Windows(8), batch_size=2)]


@pytest.mark.parametrize("make", RANDOM_RUNS)
def test_a_second_fit_continues_the_first(make):
    trainer, twin = make(), make()
    halves = [*trainer.fit(X, Y, epochs=5).loss, *trainer.fit(X, Y, epochs=5).loss]
    assert_array_equal(halves, twin.fit(X, Y, epochs=10).loss)
    assert_same_weights_and_optimiser(trainer, twin)


@pytest.mark.parametrize("make", RANDOM_RUNS)
def test_a_seed_fixes_the_run(make):
    first, again, *others = (tuple(make(seed).fit(X, Y, epochs=3).loss) for seed in (1, 1, 2, None, None))
    assert first == again
    assert len({first, *others}) == 4


def test_a_diverging_fit_goes_back_to_the_start_of_the_epoch():
    trainer, twin = (line(fb.SGD(0.125, momentum=0.5)) for _ in range(2))
    expected = twin.fit(X, X, epochs=2)

    def overshoot(trainer, history):
        if len(history.loss) == 2:
            trainer.learning_rate = 1e200

    with pytest.raises(fb.DivergenceError, match=r"learning.rate|lr") as caught:
        trainer.fit(X, X, callback=overshoot)
    assert caught.value.history.stop_reason == "diverged"
    assert_array_equal(caught.value.history.loss[:2], expected.loss)
    assert trainer.updates == twin.updates
    trainer.learning_rate = 0.125
    assert_array_equal(trainer.fit(X, X, epochs=2).loss, twin.fit(X, X, epochs=2).loss)
    assert_same_weights_and_optimiser(trainer, twin)


@pytest.mark.parametrize(
    ("optimizer", "diverge"),
    [
        (fb.SGD(0.1, momentum=0.5), lambda trainer: trainer.update(X, X * 1e200)),
        (fb.SGD(100.0, momentum=0.5), lambda trainer: trainer.apply(np.array([1.0, 1e308]))),
        (fb.Adam(), lambda trainer: trainer.apply(np.array([1.0, 1e200]))),
        (fb.Adam(), lambda trainer: trainer.update(X * 1e100, X)),
    ],
    ids=["loss", "weight", "optimiser in apply", "optimiser in update"],
)
def test_a_diverging_update_changes_nothing(optimizer, diverge):
    trainer, twin = line(optimizer), line(optimizer)
    for each in (trainer, twin):
        each.update(X, X)
    with pytest.raises(fb.DivergenceError):
        diverge(trainer)
    assert trainer.updates == 1
    assert_same_weights_and_optimiser(trainer, twin)

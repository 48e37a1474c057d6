"""Threads change no bit, and hold up beside forks, other threads and errors."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing import get_all_start_methods, get_context

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb

# Layers, the rows or the lengths of the sequences, and settings: each large enough to be threaded.
CASES = {
    "wide": ([fb.Dense(257, "relu"), fb.Dense(130, "relu")], 300, {"batch_size": 128}),
    "narrow": ([fb.Dense(8, "tanh")], 30_000, {"batch_size": 16_384, "optimizer": fb.SGD(0.1, 0.9)}),
    "ragged": ([fb.LSTM(48)], range(70), {"batch_size": 48, "washout": 2}),
    "chunks": ([fb.GRU(48), fb.Elman(17)], range(70), {"batch_size": 48, "bptt": fb.Chunks(32)}),
}


def problem(case, threads):
    layers, size, options = CASES[case]
    rng = np.random.default_rng(0)
    if isinstance(size, int):
        x = rng.normal(size=(size, 9))
        y = np.where(x[:, :3] > 2, np.nan, x[:, 3:6])
    else:
        x = [rng.normal(size=(length, 9)) for length in rng.permutation(size)]
        y = [sequence[:, :3] for sequence in x]
    net = fb.Network(9, [*layers, fb.Dense(3)], seed=0)
    return fb.Trainer(net, l2=1e-3, clip=0.1, seed=0, threads=threads, **options), x, y


def results(case, threads):
    trainer, x, y = problem(case, threads)
    weight = np.linspace(0.5, 2, len(x))
    history = trainer.fit(x, y, epochs=2, sample_weight=weight, validation=(x, y))
    losses = [*history.loss, *history.validation_loss, trainer.update(x, y), trainer.evaluate(x, y, weight)]
    predictions = np.concatenate(trainer.network.predict(x, threads=threads), axis=None)
    return np.hstack([losses, *trainer.gradient(x, y), trainer.network.get_parameters(), predictions])


@cache
def on_one_thread(case):
    expected = results(case, 1)
    assert np.isfinite(expected).all()
    return expected


@pytest.mark.parametrize("threads", [2, 3, 8, 64, None])
@pytest.mark.parametrize("case", CASES)
def test_the_thread_count_changes_no_bit(case, threads):
    assert_array_equal(results(case, threads), on_one_thread(case))


@pytest.mark.skipif("fork" not in get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_on_both_sides_of_a_fork():
    before = results("wide", 3)
    with get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(results, ("wide", 3)).get(60), before)
    assert_array_equal(results("wide", 3), before)


def test_python_threads_train_their_own_networks_at_once():
    cases = [*CASES, *CASES]
    with ThreadPoolExecutor(4) as pool:
        for case, result in zip(cases, pool.map(results, cases, [2] * 8), strict=True):
            assert_array_equal(result, on_one_thread(case))


def test_python_threads_predict_with_one_network_at_once():
    trainer, x, _ = problem("wide", 1)
    batches = [x + shift for shift in range(16)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(trainer.network.predict, batches))
    assert_array_equal(actual, [trainer.network.predict(batch) for batch in batches])


@pytest.mark.parametrize(
    "intrude",
    [
        lambda trainer, x, y: trainer.fit(x, y, epochs=1),
        lambda trainer, x, y: trainer.update(x, y),
        lambda trainer, x, y: trainer.observe(x[0], y[0]),
        lambda trainer, x, y: trainer.apply(trainer.network.get_parameters()),
        lambda trainer, x, y: fb.Trainer(trainer.network).update(x, y),
    ],
    ids=["fit", "update", "observe", "apply", "another trainer"],
)
def test_a_second_thread_cannot_train_a_network_that_is_being_trained(intrude):
    (trainer, x, y), twin, errors = problem("wide", 2), problem("wide", 1)[0], []
    with ThreadPoolExecutor(1) as pool:

        def in_mid_run(*_):
            errors.append(type(pool.submit(intrude, trainer, x, y).exception(60)))

        trainer.fit(x, y, epochs=2, callback=in_mid_run)
        assert errors == [RuntimeError, RuntimeError]
        twin.fit(x, y, epochs=2)
        assert_array_equal(trainer.network.get_parameters(), twin.network.get_parameters())
        assert pool.submit(intrude, trainer, x, y).exception(60) is None


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("error", [fb.DivergenceError, KeyboardInterrupt])
def test_an_error_leaves_no_thread_spinning(error):
    trainer, x, y = problem("wide", 4)
    trainer.learning_rate = 1e30 if error is fb.DivergenceError else 1e-3
    with pytest.raises(error):
        trainer.fit(x, y, callback=interrupt)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05
    trainer.learning_rate = 1e-3
    assert np.isfinite(trainer.update(x, y))


def share_of_work_on_other_threads(threads):
    trainer, x, y = problem("wide", threads)
    trainer.fit(x, y, epochs=1)
    everyone, own = time.process_time(), time.thread_time()
    trainer.fit(x, y, epochs=200)
    return 1 - (time.thread_time() - own) / (time.process_time() - everyone)


def test_a_second_thread_takes_a_share_of_the_work():
    assert share_of_work_on_other_threads(2) > 0.1


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_the_default_respects_a_limit_in_the_environment(variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin at start-up
    with get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(share_of_work_on_other_threads, [None]).get(120) < 0.1

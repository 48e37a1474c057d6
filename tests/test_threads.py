"""Threads change no bit, and hold up beside forks, other threads and errors."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from multiprocessing import get_all_start_methods, get_context

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb
from fastbp._cpu import entries
from fastbp._cpu.helpers import GONE, POOL, Seat
from fastbp._cpu.team import LINE, MOST_THREADS, RANGES, Team

from .guarded_fastbp import define_for_kernels
from .processes import ROOT, run_python

# Layers, the rows or the lengths of the sequences, and settings: each large enough to be threaded.
CASES = {
    "wide": ([fb.Dense(257, "relu"), fb.Dense(130, "relu")], 3000, {"batch_size": 128}),
    "narrow": ([fb.Dense(8, "tanh")], 300_000, {"batch_size": 65_536, "optimizer": fb.SGD(0.1, 0.9)}),
    "ragged": ([fb.LSTM(48)], range(150), {"batch_size": 48, "washout": 2}),
    "narrow cells": ([fb.GRU(3), fb.LSTM(2)], range(400), {"batch_size": 200, "bptt": fb.Chunks(100)}),
    "few wide sequences": ([fb.GRU(300), fb.Dense(200, "relu")], [150, 20, 3], {"bptt": fb.Chunks(70)}),
    "few wide samples": ([fb.Dense(600, "relu"), fb.Dense(530, "tanh")], 23, {"batch_size": 11}),
    "wide inputs": ([fb.Dense(1, "tanh")], 30_000, {"batch_size": 10_000}),
    "chunks": ([fb.GRU(48), fb.Elman(17)], range(150), {"batch_size": 48, "bptt": fb.Chunks(32)}),
}


def problem(case, threads):
    layers, size, options = CASES[case]
    rng, inputs = np.random.default_rng(0), 70 if case == "wide inputs" else 9
    if isinstance(size, int):
        x = rng.normal(size=(size, inputs))
        y = np.where(x[:, :3] > 2, np.nan, x[:, 3:6])
    else:
        x = [rng.normal(size=(length, inputs)) for length in rng.permutation(size)]
        y = [sequence[:, :3] for sequence in x]
    net = fb.Network(inputs, [*layers, fb.Dense(3)], seed=0)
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
    expected = on_one_thread(case)
    assert helpers_started_by(lambda: assert_array_equal(results(case, threads), expected)) or threads is None


@pytest.mark.parametrize("settings", [{"batch_size": 50}, {"batch_size": 300, "l2": 0.01}])
def test_nor_does_splitting_a_large_first_layer_by_panels(settings):
    x = np.random.default_rng(0).normal(size=(630, 530))

    def trained(threads):
        trainer = fb.Trainer(fb.MLP([530, 384, 3], "relu", seed=0), seed=0, threads=threads, **settings)
        return np.hstack([trainer.fit(x, x[:, :3], epochs=2).loss, trainer.network.get_parameters()])

    for threads in (2, 3):
        assert_array_equal(trained(threads), trained(1))


@pytest.mark.skipif("fork" not in get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_on_both_sides_of_a_fork():
    before = results("wide", 3)
    with get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(results, ("wide", 3)).get(60), before)
        assert pool.apply_async(helpers_for_a_large_batch, (3,)).get(60) == 2
    assert_array_equal(results("wide", 3), before)


def test_python_threads_train_their_own_networks_at_once():
    cases = [*CASES, *CASES]
    with ThreadPoolExecutor(4) as pool:
        for case, result in zip(cases, pool.map(results, cases, [2] * len(cases)), strict=True):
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


def helper_states():
    teams, address = [], POOL.teams
    while address:
        teams.append(Team.from_address(address))
        address = teams[-1].next
    seats = (team.signals + 8 * (RANGES + LINE * thread) for team in teams for thread in range(1, MOST_THREADS))
    return {Seat.from_address(seat).state for seat in seats}


def wait_for_helpers_to_end():
    deadline = time.monotonic() + 60
    while helper_states() - {GONE}:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def helpers_started_by(function):
    wait_for_helpers_to_end()
    POOL.recent_until = POOL.cores_known_until = 0
    before = POOL.started
    function()
    return POOL.started - before


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("error", [fb.DivergenceError, KeyboardInterrupt])
def test_an_error_leaves_no_thread_spinning(error):
    trainer, x, y = problem("wide", 4)
    trainer.learning_rate = 1e30 if error is fb.DivergenceError else 1e-3
    wait_for_helpers_to_end()
    before = POOL.started
    with pytest.raises(error):
        trainer.fit(x, y, callback=interrupt)
    assert POOL.started > before
    wait_for_helpers_to_end()
    trainer.learning_rate = 1e-3
    assert np.isfinite(trainer.update(x, y))


def helpers_for_a_large_batch(threads):
    trainer, x, y = problem("wide", threads)
    return helpers_started_by(lambda: trainer.update(x, y))


@pytest.fixture
def five_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {*range(5)}, raising=False)
    for variable in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(("threads", "helpers"), [(1, 0), (2, 1), (7, 6), (None, 4)])
def test_large_work_gets_the_threads_that_it_may_have(threads, helpers, five_cores):
    assert helpers_for_a_large_batch(threads) == helpers


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "NUMBA_NUM_THREADS"])
def test_the_default_respects_a_limit_in_the_environment(variable, five_cores, monkeypatch):
    on_one_thread("wide")  # Numba refuses to compile once its variable has changed
    monkeypatch.setenv(variable, "1")
    assert helpers_for_a_large_batch(None) == 0


def test_a_count_of_the_cores_that_is_stale_at_once_still_serves(five_cores, monkeypatch):
    monkeypatch.setattr(entries, "_RECOUNT_SECONDS", -1)
    assert helpers_for_a_large_batch(None) == 4


def test_a_call_gets_only_the_cores_that_others_have_left(five_cores, monkeypatch):
    monkeypatch.setattr(POOL, "hired", 3)
    assert helpers_for_a_large_batch(None) == 1
    assert POOL.hired == 3


def test_fit_many_counts_validation_and_each_optimiser_as_work():
    x = np.random.default_rng(0).normal(size=(100_000, 2))
    for optimizers, options in [([fb.Adam()] * 2, {"validation": (x, x)}), ([fb.Adam(), fb.LevenbergMarquardt()], {})]:
        trainers = [fb.Trainer(fb.MLP([2, 40, 2], seed=0), optimizer=one, batch_size=None) for one in optimizers]
        assert helpers_started_by(partial(fb.fit_many, trainers, (x[:60], x[:60]), epochs=10, threads=2, **options))


def test_small_work_starts_no_thread():
    trainer, x = fb.Trainer(fb.MLP([3, 3, 3]), threads=8, batch_size=4), np.ones((64, 3))
    assert not helpers_started_by(lambda: trainer.fit(x, x, epochs=50, validation=(x, x)))
    assert not helpers_started_by(lambda: trainer.network.predict(x, threads=8))


@numba.njit
def update_often(trainer, x, y, count):
    for _ in range(count):
        trainer.update(x, y)


@pytest.mark.parametrize(("threads", "helpers"), [(1, 0), (3, 2)])
def test_compiled_updates_use_the_trainers_threads(threads, helpers):
    (trainer, x, y), twin = problem("wide", threads), problem("wide", 1)[0]
    assert helpers_started_by(lambda: update_often(trainer, x, y, 1)) == helpers
    twin.update(x, y)
    assert_array_equal(trainer.network.get_parameters(), twin.network.get_parameters())


def test_a_team_that_grows_and_shrinks_between_calls_changes_no_bit():
    """Helpers that a smaller team has shed are still about, and must take none of its tasks."""
    trainer, x, _ = problem("wide", 1)
    expected = trainer.network.predict(x, threads=1)
    for threads in [7, 2, 5, 3, 2, 1] * 30:
        assert_array_equal(trainer.network.predict(x, threads=threads), expected)


def train_where_no_thread_can_start():
    refusals = []
    define_for_kernels("pthread_create", lambda thread, attributes, function, seat: refusals.append(seat) or 11)
    assert_array_equal(results("wide", 4), on_one_thread("wide"))
    assert refusals and not POOL.started


def test_the_leader_does_all_the_work_if_no_thread_can_start():
    run_python("-c", f"from {__name__} import train_where_no_thread_can_start as f; f()", cwd=ROOT)


def in_a_worker(case):
    return results(case, None), helpers_for_a_large_batch(None), results(case, 3)


def test_joblib_workers_keep_to_their_share_of_the_cores():
    joblib = pytest.importorskip("joblib")
    expected = [on_one_thread(case) for case in CASES]
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        outcomes = joblib.Parallel(2)(joblib.delayed(in_a_worker)(case) for case in CASES)
    for (by_default, helpers, threaded), alone in zip(outcomes, expected, strict=True):
        assert helpers == 0
        assert_array_equal([by_default, threaded], [alone, alone])


def train_beside_torch():
    import torch

    torch.set_num_threads(3)
    square = torch.ones(300, 300)
    with ThreadPoolExecutor(1) as pool:
        products = pool.submit(lambda: [(square @ square).min().item() for _ in range(100)])
        assert_array_equal(results("wide", 2), results("wide", 1))
        assert products.result() == [300] * 100
    print(torch.get_num_threads(), (torch.tensor(1e-40) * 2).item() > 0)


def test_torch_keeps_its_threads_and_its_denormals():
    pytest.importorskip("torch")
    # PyTorch's thread pool would make this process unsafe for the tests that fork.
    program = f"from {__name__} import train_beside_torch; train_beside_torch()"
    assert run_python("-c", program, cwd=ROOT).split() == ["3", "True"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux places threads")
def test_helpers_start_off_one_core_and_the_caller_keeps_all_of_its_own():
    allowed, (trainer, x, y), seen = os.sched_getaffinity(0), problem("wide", 2), []
    trainer.fit(x, y, epochs=1)
    wait_for_helpers_to_end()
    with ThreadPoolExecutor(1) as pool:
        caller, others = pool.submit(os.sched_getaffinity, 0).result(), {*os.listdir("/proc/self/task")}
        training = pool.submit(trainer.fit, x, y, epochs=10**6, callback=lambda *_: seen)
        deadline = time.monotonic() + 60
        while not seen and time.monotonic() < deadline:
            with suppress(ProcessLookupError):
                masks = [os.sched_getaffinity(int(task)) for task in {*os.listdir("/proc/self/task")} - others]
                seen += [mask for mask in masks if len(mask) == max(len(allowed) - 1, 1)]
        seen.append(None)
        training.result()
        assert seen[0] and seen[0] <= allowed == caller == pool.submit(os.sched_getaffinity, 0).result()

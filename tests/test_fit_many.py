"""A population ends as its members would alone: on threads, in processes and on a cluster."""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb

X, Y = np.random.default_rng(0).normal(size=(2, 40, 2))


def population():
    kinds = [
        ([fb.Dense(5, "tanh")], "float32", {"batch_size": 8}),
        ([fb.Dense(33, "relu")], "float64", {"optimizer": fb.SGD(0.05, 0.9), "loss": "mae", "l2": 0.01}),
        ([fb.LSTM(3)], "float32", {"bptt": fb.Windows(8), "batch_size": 2, "clip": 0.5}),
    ]
    return [
        fb.Trainer(fb.Network(2, [*layers, fb.Dense(2)], dtype=dtype, seed=seed), seed=seed, **options)
        for seed, (layers, dtype, options) in enumerate(kinds * 2)
    ]


def assert_same_outcome(history, trainer, alone):
    assert history.trainer is trainer
    assert (history.stop_reason, trainer.updates) == (alone.stop_reason, alone.trainer.updates)
    assert_array_equal(history.loss, alone.loss)
    assert_array_equal(history.validation_loss, alone.validation_loss)
    assert_array_equal(trainer.network.get_parameters(), alone.trainer.network.get_parameters())
    # A further epoch shows the optimiser and the random numbers.
    assert_array_equal(trainer.fit(X, Y, epochs=2).loss, alone.trainer.fit(X, Y, epochs=2).loss)


def check_population(**where):
    trainers, options = population(), {"epochs": 12, "validation": (Y, X), "patience": 3}
    networks = [trainer.network for trainer in trainers]
    histories = fb.fit_many(trainers, (X, Y), **options, **where)
    for history, trainer, network, twin in zip(histories, trainers, networks, population(), strict=True):
        assert trainer.network is network
        assert_same_outcome(history, trainer, twin.fit(X, Y, **options))


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as executor:
        yield executor


@pytest.fixture(params=["threads", "processes"])
def executor(request):
    return request.getfixturevalue("processes") if request.param == "processes" else None


@pytest.mark.parametrize("threads", [1, 2, 16, None])
def test_each_member_ends_as_its_own_fit_would(threads):
    check_population(threads=threads)


@pytest.mark.parametrize("option", [{"max_seconds": 1e6}, {"callback": lambda trainer, history: len(history.loss) > 4}])
def test_so_do_members_that_need_python_between_epochs(option):
    trainers = population()
    histories = fb.fit_many(trainers, (X, Y), epochs=8, validation=(Y, X), threads=2, **option)
    for history, trainer, twin in zip(histories, trainers, population(), strict=True):
        assert_same_outcome(history, trainer, twin.fit(X, Y, epochs=8, validation=(Y, X), **option))


@pytest.mark.parametrize(("count", "epochs"), [(3, 0), (3, 2500), (1100, 2)])
def test_histories_are_whole_however_many_slices_they_span(count, epochs):
    def build():
        return [fb.Trainer(fb.MLP([2, 2], seed=seed), seed=seed) for seed in range(count)]

    trainers, options = build(), {"epochs": epochs, "validation": (Y, X), "target_loss": 0.9}
    histories = fb.fit_many(trainers, (X, Y), threads=2, **options)
    for history, trainer, twin in zip(histories, trainers, build(), strict=True):
        assert_same_outcome(history, trainer, twin.fit(X, Y, **options))


def test_a_member_whose_schedule_ends_keeps_its_epochs_and_is_free_to_train():
    trainer = fb.Trainer(fb.MLP([2, 2]), optimizer=fb.Adam(fb.Cosine(0.01, 5)), batch_size=20)
    with pytest.raises(ValueError, match="schedule ended") as raised:
        fb.fit_many([trainer], (X, Y), epochs=4, threads=1)
    assert (len(raised.value.history.loss), trainer.updates) == (2, 5)
    trainer.learning_rate = 0.01
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(trainer.fit, X, Y, epochs=1).result().stop_reason == "epochs"


def test_like_members_take_their_turns_in_order():
    trainers, seen = [fb.Trainer(fb.MLP([2, 2])) for _ in range(4)], []
    fb.fit_many(trainers, (X, Y), epochs=1, threads=1, callback=lambda trainer, history: seen.append(trainer))
    assert seen == trainers


def test_an_empty_population_has_no_histories():
    assert fb.fit_many([], (X, Y)) == []


def test_results_from_other_processes_land_in_the_callers_own_objects(processes):
    check_population(executor=processes)


def test_each_member_may_have_its_own_data_weights_and_validation(executor):
    data = [(X[i:], Y[i:], np.arange(i, 40.0)) if i % 2 else (X[i:], Y[i:]) for i in range(6)]
    validation = [(Y[i:], X[i:]) for i in range(6)]
    trainers = population()
    histories = fb.fit_many(trainers, data, validation=validation, epochs=3, executor=executor)
    for i, twin in enumerate(population()):
        x, y, weight = (*data[i], None)[:3]
        alone = twin.fit(x, y, sample_weight=weight, validation=validation[i], epochs=3)
        assert_same_outcome(histories[i], trainers[i], alone)


def test_a_diverging_member_is_named_and_the_others_finish(executor):
    trainers = population()
    trainers[4].learning_rate = 1e200
    with pytest.warns(Warning, match=r"\b4\b"):
        histories = fb.fit_many(trainers, (X, Y), epochs=3, executor=executor)
    for i, twin in enumerate(population()):
        if i == 4:
            assert histories[i].stop_reason == "diverged"
            assert_array_equal(trainers[i].network.get_parameters(), twin.network.get_parameters())
        else:
            assert_same_outcome(histories[i], trainers[i], twin.fit(X, Y, epochs=3))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda trainers: fb.fit_many([*trainers, trainers[0]], (X, Y)),
        lambda trainers: fb.fit_many([*trainers, fb.Trainer(trainers[0].network)], (X, Y)),
        lambda trainers: fb.fit_many(trainers, [(X, Y)] * 5),
        lambda trainers: fb.fit_many(trainers, (X, Y), validation=[(X, Y)] * 7),
        lambda trainers: fb.fit_many(trainers, [(X, Y)] * 5 + [(X * np.nan, Y)]),
        lambda trainers: fb.fit_many([*trainers, fb.Trainer(fb.MLP([3, 2]))], (X, Y)),
    ],
    ids=["trainer twice", "network twice", "few data", "many validations", "NaN", "wrong width"],
)
def test_a_bad_population_is_refused_before_any_member_trains(attempt):
    trainers = population()
    with pytest.raises(ValueError):
        attempt(trainers)
    assert [trainer.updates for trainer in trainers] == [0] * 6


def test_a_population_has_one_progress_bar(capsys):
    fb.fit_many(population(), (X, Y), epochs=2, progress=True)
    bar = capsys.readouterr().err.strip()
    assert bar
    assert "\n" not in bar


class MeteredExecutor(ThreadPoolExecutor):
    """Counts the bytes that a remote executor would have to send."""

    sent = 0

    def submit(self, function, /, *arguments, **options):
        self.sent += len(pickle.dumps((function, arguments, options)))
        return super().submit(function, *arguments, **options)


def test_shared_data_is_not_sent_again_for_each_member():
    x = np.tile(X, (100, 1))
    trainers = [fb.Trainer(fb.MLP([2, 2], seed=seed), batch_size=None) for seed in range(1000)]
    with MeteredExecutor(2) as executor:
        fb.fit_many(trainers, (x, x), epochs=1, executor=executor)
    assert x.nbytes < executor.sent < len(trainers) * x.nbytes / 2
    assert all(trainer.updates == 1 for trainer in trainers)


def kill_one_worker(marker, test_process, _, history):
    """A callback that ends the first worker process to reach a second epoch, with no clean-up."""
    if len(history.loss) == 2 and os.getpid() != test_process:
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        os._exit(1)


def test_a_dask_cluster_loses_no_member_when_a_worker_dies(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # The scheduler serves HTTP even without a dashboard, by default on a fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path),
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        callback = partial(kill_one_worker, marker, os.getpid())
        check_population(executor=client.get_executor(), callback=callback)
    assert marker.exists()

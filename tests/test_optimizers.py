"""Optimisers, schedules, l2 and clipping against the reference, by every route that makes an update."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import (
    CELLS,
    DTYPES,
    TRAINING_TOLERANCE,
    assert_close,
    assert_fit_matches,
    assert_gradient_matches,
    assert_same_weights,
    random_data,
    random_network,
    trainer_pair,
)

OPTIMIZERS = {
    "sgd": lambda lib: lib.SGD(0.03),
    "momentum": lambda lib: lib.SGD(0.01, momentum=0.9),
    "nesterov": lambda lib: lib.SGD(0.01, momentum=0.8, nesterov=True),
    "sgd-cosine": lambda lib: lib.SGD(lib.Cosine(0.03, 40), momentum=0.5),
    "adam": lambda lib: lib.Adam(),
    "adamw": lambda lib: lib.Adam(0.01, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1),
    "adamw-warmup": lambda lib: lib.Adam(lib.Cosine(0.01, 40, warmup=4), weight_decay=0.1),
}
# With a clip of 2, some of these tests' gradients are clipped and some are not.
PENALTIES = {"plain": {}, "l2": {"l2": 0.02}, "clip": {"clip": 2.0}, "l2-clip": {"l2": 0.02, "clip": 0.3}}


def dense_network(dtype="float64"):
    return random_network(5, [fb.Dense(19, "tanh"), fb.Dense(3)], dtype)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", DTYPES)
class TestRoutes:
    @pytest.mark.parametrize("batch_size", [1, 6, None])
    def test_fit(self, dtype, optimizer, penalty, batch_size):
        net = dense_network(dtype)
        settings = {"optimizer": OPTIMIZERS[optimizer], "batch_size": batch_size, **PENALTIES[penalty]}
        assert_fit_matches(net, *random_data(net, (20,)), **settings)

    def test_update_and_apply_share_one_optimizer(self, dtype, optimizer, penalty):
        net = dense_network(dtype)
        trainer, reference = trainer_pair(net, optimizer=OPTIMIZERS[optimizer], **PENALTIES[penalty])
        for seed, rows in enumerate([1, 7, 40] * 3):
            x, y = random_data(net, (rows,), seed)
            expected_loss, expected_gradient = reference.gradient(x, y)
            reference.apply(expected_gradient)
            if seed % 2:
                loss, gradient = trainer.gradient(x, y)
                trainer.apply(gradient)
            else:
                loss = trainer.update(x, y)
            assert_close(loss, expected_loss, TRAINING_TOLERANCE[dtype])
            assert_same_weights(trainer, reference)


@pytest.mark.parametrize("cell", CELLS)
def test_l2_spares_a_cells_biases_and_weight_decay_does_not(cell):
    net = random_network(3, [CELLS[cell](5), fb.Dense(2)])
    x, y = random_data(net, (3, 4))
    assert_gradient_matches(net, x, y, l2=0.3)
    assert_fit_matches(net, x, y, optimizer=OPTIMIZERS["adamw"], batch_size=2, l2=0.05, clip=0.5)


def test_evaluate_leaves_out_l2():
    net = dense_network()
    x, y = random_data(net, (9,))
    assert_close(fb.Trainer(net, l2=0.5).evaluate(x, y), np.mean((net.predict(x) - y) ** 2), 1e-12)


def test_default_optimizer_and_batch_size():
    net = dense_network()
    trainer, reference = trainer_pair(net)
    x, y = random_data(net, (70,))
    trainer.fit(x, y, epochs=2, shuffle=False)
    reference.fit(x, y, epochs=2)
    assert_same_weights(trainer, reference)


def rates_used(trainer, updates):
    """Under plain SGD, a gradient of ones moves each parameter by the learning rate."""
    net, rates = trainer.network, []
    for _ in range(updates):
        before = net.get_parameters()[0]
        trainer.apply(np.ones(net.parameter_count))
        rates.append(before - net.get_parameters()[0])
    return rates


def test_cosine_warms_up_decays_and_ends():
    trainer = fb.Trainer(dense_network(), optimizer=fb.SGD(fb.Cosine(1.0, 5, warmup=2)))
    assert_close(rates_used(trainer, 5), [0.5, 1, 1, 0.75, 0.25], 1e-12)
    with pytest.raises(ValueError):
        rates_used(trainer, 1)
    assert trainer.updates == 5


def test_setting_the_learning_rate_replaces_a_schedule():
    trainer = fb.Trainer(dense_network(), optimizer=fb.SGD(fb.Cosine(1.0, 3)))
    rates_used(trainer, 2)
    trainer.learning_rate = 0.125
    assert_close(rates_used(trainer, 4), [0.125] * 4, 1e-12)
    assert trainer.learning_rate == 0.125


def test_a_weight_of_three_equals_three_copies():
    weighted, copied = dense_network(), dense_network()
    (x, y), copies = random_data(weighted, (4,)), np.array([3, 1, 0, 2])
    fb.Trainer(weighted, batch_size=None).fit(x, y, epochs=5, sample_weight=copies)
    fb.Trainer(copied, batch_size=None).fit(x.repeat(copies, axis=0), y.repeat(copies, axis=0), epochs=5)
    assert_close(weighted.get_parameters(), copied.get_parameters(), 1e-11)

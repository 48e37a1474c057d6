"""Cases small enough to work out on paper, each standing for a fault that is common in such libraries."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

from .helpers import DTYPES, assert_same_weights, random_data, random_network, trainer_pair


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


def leaky_sum(dtype, **options):
    """h' = x + h/2, which gives 1, 1.5, 1.75, 1.875 on ones."""
    net = fb.Network(1, [fb.Elman(1, "identity")], dtype=dtype, **options)
    net.set_weights({"0.weight_ih": [[1.0]], "0.weight_hh": [[0.5]], "0.bias": [0.0]})
    return net


def line(dtype, *slopes):
    net = fb.Network(1, [fb.Dense(len(slopes))], dtype=dtype)
    net.set_weights({"0.weight": np.reshape(slopes, (-1, 1)), "0.bias": np.zeros(len(slopes))})
    return net


@pytest.mark.parametrize(("length", "expected"), [(1, 14.8125), (2, 17.625), (3, 16.5625), (4, 20.3125)])
def test_truncation_cuts_the_gradient_where_it_is_told_to(dtype, length, expected):
    net = leaky_sum(dtype)
    trainer, state = fb.Trainer(net, loss="sse"), net.initial_state()
    chunks = np.split(np.ones(4), range(length, 4, length))
    assert sum(trainer.gradient(x, 0 * x, state=state)[1][1] for x in chunks) == expected


def test_the_output_delta_has_no_stray_factor(dtype):
    loss, gradient = fb.Trainer(line(dtype, 3.0), loss="sse").gradient([[1.0]], [[1.0]])
    assert (loss, gradient[1]) == (4, 4)


def test_steps_chunks_and_one_call_agree(dtype):
    net, expected = leaky_sum(dtype), [[1], [1.5], [1.75], [1.875]]
    stepped, chunked = net.initial_state(), net.initial_state()
    assert_array_equal([net.step(np.ones(1), state=stepped) for _ in range(4)], expected)
    assert_array_equal(np.concatenate([net.predict(np.ones(2), state=chunked) for _ in range(2)]), expected)
    assert_array_equal(net.predict(np.ones(4)), expected)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_one_sequence_does_not_leak_into_the_next(dtype, order):
    x, expected = np.array([[1.0, 1.0], [0.0, 0.0]]), np.array([[1, 1.5], [0, 0]])
    assert_array_equal(leaky_sum(dtype).predict(x[order, :, None]), expected[order, :, None])


def test_sequences_that_run_out_keep_their_final_state(dtype):
    net = leaky_sum(dtype)
    state = net.initial_state(3)
    outputs = net.predict([np.ones(3), np.ones(1), np.ones(0)], state=state)
    assert [y.shape for y in outputs] == [(3, 1), (1, 1), (0, 1)]
    assert_array_equal(state, [[1.75], [1], [0]])


def test_an_empty_sequence_adds_nothing_under_chunks(dtype):
    def trained(*lengths):
        trainer = fb.Trainer(leaky_sum(dtype), optimizer=fb.SGD(0.1), bptt=fb.Chunks(2))
        x, y = [np.ones(n) for n in lengths], [np.zeros(n) for n in lengths]
        history = trainer.fit(x, y, epochs=1, shuffle=False)
        return [trainer.updates, *history.loss, *trainer.network.get_parameters()]

    assert_allclose(trained(3, 1, 0), trained(3, 1), rtol=1e-6)


def test_readout_last_does_not_read_the_padding(dtype):
    assert_array_equal(leaky_sum(dtype, readout="last").predict([np.ones(3), np.ones(1)]), [[1.75], [1]])


def test_a_missing_target_does_not_poison_the_gradient(dtype):
    loss, gradient = fb.Trainer(line(dtype, 1.0, 1.0), loss="sse").gradient([[1.0]], [[np.nan, 0.0]])
    assert loss == 1
    assert_array_equal(gradient, [0, 2, 0, 2])


def test_a_batch_with_no_target_leaves_the_optimizer_alone(dtype):
    interrupted, plain = (fb.Trainer(line(dtype, 1.0, 1.0), optimizer=fb.Adam(0.1)) for _ in range(2))
    for _ in range(3):
        for trainer in (interrupted, plain):
            trainer.update([[1.0]], [[2.0, 0.0]])
        assert interrupted.update([[1.0]], [[np.nan, np.nan]]) == 0
    assert interrupted.updates == 3
    assert_array_equal(interrupted.network.get_parameters(), plain.network.get_parameters())


def test_sample_weights(dtype):
    loss, gradient = fb.Trainer(line(dtype, 1.0)).gradient([1.0, 2.0], [0.0, 0.0], [3.0, 1.0])
    assert_allclose([loss, gradient[0]], [1.75, 3.5], rtol=1e-6)


def test_sample_weights_matter_at_batch_size_one(dtype):
    # Over their mean the weights are 1.5 and 0.5: (w, b) goes from (1, 0) to (0.7, -0.3) to (0.48, -0.41).
    net = line(dtype, 1.0)
    trainer = fb.Trainer(net, optimizer=fb.SGD(0.1), batch_size=1)
    trainer.fit([1.0, 2.0], [0.0, 0.0], sample_weight=[3.0, 1.0], epochs=1, shuffle=False)
    assert_allclose(net.get_parameters(), [0.48, -0.41], rtol=1e-6)


@pytest.mark.parametrize("weights", [[3.0, -1.0], [0.0, 0.0]])
def test_negative_or_all_zero_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        fb.Trainer(line("float32", 1.0)).fit([1.0, 2.0], [0.0, 0.0], sample_weight=weights)


@pytest.mark.parametrize("rows", [3, 7, 1000])
def test_a_constant_column_gets_scale_one(dtype, rows):
    column = np.full((rows, 1), 0.1)
    scaling = line(dtype, 1.0).standardize(column, column).scaling
    assert_array_equal([scaling.input_scale, scaling.output_scale], [[1], [1]])


def test_shapes_are_not_broadcast_into_a_wrong_loss(dtype):
    assert fb.Trainer(line(dtype, 1.0)).evaluate([[0.0], [2.0]], [0.0, 2.0]) == 0


def test_float64_keeps_its_precision_through_a_file(tmp_path):
    value = 1 + 2.0**-40
    for slope, x in [(1.0, value), (value, 1.0)]:
        line("float64", slope).save(tmp_path / "line")
        assert fb.load(tmp_path / "line").predict([[x]]).item() == value


def test_the_best_weights_return_even_when_patience_does_not_run_out(dtype):
    # Under mae each epoch raises the bias by the learning rate: to 1, 3 and 6, where validation wants 4.
    def speed_up(trainer, history):
        trainer.learning_rate += 1

    net, x, y = line(dtype, 0.0), [[0.0]], [[100.0]]
    trainer = fb.Trainer(net, loss="mae", optimizer=fb.SGD(1.0))
    history = trainer.fit(x, y, epochs=3, validation=(x, [[4.0]]), patience=10, callback=speed_up)
    assert_array_equal(history.validation_loss, [3, 1, 2])
    assert history.stop_reason == "epochs"
    assert_array_equal(net.get_parameters(), [0, 3])

    trainer.learning_rate = 0.5
    trainer.fit(x, y, epochs=1)
    assert_array_equal(net.get_parameters(), [0, 3.5])


def test_moments_that_decay_to_nothing_harm_neither_the_weights_nor_python(dtype):
    net = random_network(2, [fb.Dense(3, "tanh"), fb.Dense(1)], dtype)
    # These betas take both moments through the denormal range, in either dtype, within the run.
    trainer, reference = trainer_pair(net, optimizer=lambda lib: lib.Adam(0.01, betas=(0.5, 0.6)))
    x, y = random_data(net, (8,))
    trainer.fit(x, y, epochs=5)
    reference.fit(x, y, epochs=5)
    zeros = np.zeros(net.parameter_count)
    for _ in range(2000):
        trainer.apply(zeros)
        reference.apply(zeros)
    assert_same_weights(trainer, reference)
    assert math.ulp(0.0) * 1.0 > 0

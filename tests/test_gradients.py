"""The kernels against the reference, at sizes on either side of every vector, tile and block edge."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import (
    CELLS,
    DTYPES,
    TOLERANCE,
    assert_close,
    assert_fit_matches,
    assert_gradient_matches,
    random_data,
    random_network,
    random_state,
    reference_model,
)
from .reference import ELEMENTWISE

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def around(*edges):
    return [edge + offset for edge in edges for offset in (-1, 0, 1)]


# Vectors hold 2 to 16 numbers and panels 1 to 4 vectors; tiles have 1 to 8 rows and blocks 16 to 256.
WIDTHS = [*range(1, 10), *around(12, 16, 24, 32, 48, 64, 128)]
BATCHES = [*range(1, 18), *around(24, 32, 48, 64, 96, 128, 192, 256, 512)]


def check_one_sample(net, dtype):
    """step and jacobian."""
    model, tolerance = reference_model(net), TOLERANCE[dtype]
    x = random_data(net, ())[0]
    state = random_state(net) if net.state_size else None
    expected, expected_state = model.predict([x], state)
    # The reference takes a backward pass for each row of the Jacobian.
    if net.outputs + net.state_size <= 70:
        expected_jacobian = model.jacobian(x, state)
        assert_close(net.jacobian(x, state=state), expected_jacobian, tolerance)
    assert_close(net.step(x, state=state), expected[0], tolerance, floor=1)
    if net.state_size:
        assert_close(state, expected_state, tolerance, floor=1)


def check_samples(net, dtype, rows):
    """predict, backward and gradient of a dense network."""
    model, tolerance = reference_model(net), TOLERANCE[dtype]
    x, y = random_data(net, (rows,))
    assert_close(net.predict(x), model.predict(x)[0], tolerance, floor=1)
    for actual, expected in zip(net.backward(x, y), model.backward(x, y), strict=True):
        assert_close(actual, expected, tolerance)
    assert_gradient_matches(net, x, y, loss="mse")


def check_sequences(net, dtype, batch, steps):
    """predict and gradient from a given state, and backward from zeros."""
    model, tolerance = reference_model(net), TOLERANCE[dtype]
    (x, y), state = random_data(net, (batch, steps)), random_state(net, batch)
    outputs, finals = zip(*map(model.predict, x, state), strict=True)
    assert_close(net.predict(x, state=state), outputs, tolerance, floor=1)
    assert_close(state, finals, tolerance, floor=1)
    gradients, dxs = zip(*map(model.backward, x, y), strict=True)
    gradient, dx = net.backward(x, y)
    assert_close(gradient, sum(gradients), tolerance)
    assert_close(dx, dxs, tolerance)
    assert_gradient_matches(net, x, y, state=state, loss="mse")


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("place", ["input", "hidden", "output"])
def test_dense_widths(dtype, place, width):
    sizes = {"input": [width, 10, 3], "hidden": [5, width, width, 3], "output": [5, 19, width]}[place]
    layers = [*(fb.Dense(units, "tanh") for units in sizes[1:-1]), fb.Dense(sizes[-1])]
    net = random_network(sizes[0], layers, dtype)
    check_one_sample(net, dtype)
    for rows in (1, 19):
        check_samples(net, dtype, rows)


@pytest.mark.parametrize("rows", BATCHES)
def test_dense_batch_sizes(dtype, rows):
    for outputs in (1, 3, 18):
        net = random_network(5, [fb.Dense(35, "tanh"), fb.Dense(9, "sigmoid"), fb.Dense(outputs)], dtype)
        check_samples(net, dtype, rows)


@pytest.mark.parametrize("sizes", [(511, 20, 2), (512, 65, 17), (513, 515, 3), (7, 1030, 40), (3, 40, 600)])
def test_dense_products_deep_enough_to_be_blocked(dtype, sizes):
    net = random_network(sizes[0], [fb.Dense(sizes[1], "tanh"), fb.Dense(sizes[2])], dtype)
    check_one_sample(net, dtype)
    for rows in (1, 7, 261):
        check_samples(net, dtype, rows)


@pytest.mark.parametrize("batch_size", [1, 2, 7, 33, 300])
@pytest.mark.parametrize("sizes", [(3, 3, 3), (5, 33, 1), (17, 65, 18)])
def test_dense_fit_takes_the_same_gradients(dtype, sizes, batch_size):
    net = random_network(sizes[0], [fb.Dense(sizes[1], "tanh"), fb.Dense(sizes[2])], dtype)
    assert_fit_matches(net, *random_data(net, (2 * batch_size + 5,)), batch_size=batch_size)


@pytest.mark.parametrize("outputs", [2, 21])
@pytest.mark.parametrize("activation", [*ELEMENTWISE, "softmax"])
def test_dense_activations_with_gain(dtype, activation, outputs):
    hidden = "tanh" if activation == "softmax" else activation
    net = random_network(4, [fb.Dense(19, hidden, gain=1.7), fb.Dense(outputs, activation, gain=0.6)], dtype)
    check_one_sample(net, dtype)
    for rows in (1, 23):
        check_samples(net, dtype, rows)


@pytest.mark.parametrize("activation", ELEMENTWISE)
def test_recurrent_activations(dtype, activation):
    f = [fb.Dense(7, activation, gain=1.2), fb.Dense(3, activation)]
    net = random_network(2, [fb.Elman(5, activation), fb.Recurrent(f, residual=True)], dtype)
    check_one_sample(net, dtype)
    check_sequences(net, dtype, 3, 5)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 3), (37, 2), (37, 19)])
@pytest.mark.parametrize(
    ("loss", "output", "targets"),
    [
        *[(loss, "identity", "numbers") for loss in (None, "sse", "mae", "huber")],
        ("mse", "softmax", "probabilities"),
        ("binary_cross_entropy", "sigmoid", "probabilities"),
        ("cross_entropy", "softmax", "probabilities"),
        (None, "softmax", "classes"),
    ],
)
def test_losses(dtype, loss, output, targets, rows, outputs):
    net = random_network(4, [fb.Dense(9, "tanh"), fb.Dense(outputs, output, gain=1.4)], dtype)
    (x, y), rng = random_data(net, (rows,)), np.random.default_rng(3)
    if targets == "probabilities":
        y = rng.dirichlet(np.ones(outputs), rows)
    elif targets == "classes":
        y = rng.integers(outputs, size=rows)
    assert_gradient_matches(net, x, y, loss=loss)

    y, weights = y.astype(np.float64), rng.uniform(0.1, 3, rows)
    y.reshape(rows, -1)[2::3, -1], weights[4::5] = np.nan, 0
    assert_gradient_matches(net, x, y, weights, loss=loss, l2=0.01)
    assert_fit_matches(net, x, y, weights, loss=loss, batch_size=4)


@pytest.mark.parametrize("width", [1, 2, 3, 5, *around(8, 16, 32), 49, 65])
@pytest.mark.parametrize("cell", CELLS)
def test_cell_widths(dtype, cell, width):
    net = random_network(3, [CELLS[cell](width), fb.Dense(2)], dtype)
    check_one_sample(net, dtype)
    for batch in (1, 3):
        check_sequences(net, dtype, batch, 3)


@pytest.mark.parametrize("batch", [2, 5, 7, 8, 9, 16, 17, 32, 33, 67])
@pytest.mark.parametrize("cell", CELLS)
def test_batches_of_sequences_across_blocks(dtype, cell, batch):
    check_sequences(random_network(2, [CELLS[cell](9), fb.Dense(1)], dtype), dtype, batch, 2)


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (1, 128), (1, 129), (1, 261), (3, 45), (17, 19)])
@pytest.mark.parametrize("cell", CELLS)
def test_long_sequences_across_spans(dtype, cell, batch, steps):
    net = random_network(2, [CELLS[cell](5), fb.Dense(2)], dtype)
    if cell == "residual":
        # A leak keeps the context, and with it the rounding error, from growing with time.
        net.set_weights({"0.0.weight": net.get_weights()["0.0.weight"] - np.eye(5, 7)})
    check_sequences(net, dtype, batch, steps)


@pytest.mark.parametrize(("inputs", "width"), [(515, 6), (3, 175)])
@pytest.mark.parametrize("cell", CELLS)
def test_cell_products_deep_enough_to_be_blocked(dtype, cell, inputs, width):
    check_sequences(random_network(inputs, [CELLS[cell](width)], dtype), dtype, 2, 3)


@pytest.mark.parametrize("second", CELLS)
@pytest.mark.parametrize("first", CELLS)
def test_stacked_cells(dtype, first, second):
    layers = [fb.Dense(6, "sin"), CELLS[first](5), fb.Dense(4, "softplus"), CELLS[second](3)]
    net = random_network(2, layers, dtype)
    check_one_sample(net, dtype)
    check_sequences(net, dtype, 2, 4)


@pytest.mark.parametrize("hidden", [fb.Dense(7, "tanh"), fb.LSTM(7)], ids=["dense", "lstm"])
def test_scaling_gives_physical_derivatives_and_scaled_losses(dtype, hidden):
    net = random_network(3, [hidden, fb.Dense(2)], dtype)
    net.scaling = fb.Scaling(*map(np.array, ([0.5, -1, 2], [2, 0.7, 3], [-1.5, 4], [0.5, 6])))
    check_one_sample(net, dtype)
    if net.state_size:
        check_sequences(net, dtype, 3, 5)
    else:
        check_samples(net, dtype, 21)
    assert_fit_matches(net, *random_data(net, (5, 4) if net.state_size else (21,)), batch_size=2)


@pytest.mark.parametrize("samples", [17, 128, 300])
@pytest.mark.parametrize("form", ["labels", "probabilities"])
def test_a_narrow_classifier_with_weights_and_missing_targets(dtype, samples, form):
    net = random_network(2, [fb.Dense(3, "tanh"), fb.Dense(3, "softmax", gain=1.5)], dtype)
    x, noise = random_data(net, (samples,))
    y = noise.argmax(1).astype(float) if form == "labels" else np.exp(noise) / np.exp(noise).sum(1, keepdims=True)
    y.flat[::7] = np.nan
    assert_gradient_matches(net, x, y, np.linspace(0, 2, samples))

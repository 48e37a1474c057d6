"""Textbook backpropagation and BPTT, written out literally and without the reference."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import DTYPES, TRAINING_TOLERANCE, assert_close, random_network

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def forward(layers, x, gain):
    """The input, followed by every layer's outputs."""
    values = [x]
    for weight, bias in layers:
        values.append(1 / (1 + np.exp(-gain * (bias + weight @ values[-1]))))
    return values


def backward(layers, values, error, gain, gradients):
    """Add to `gradients`, and return ∂E/∂input."""
    for index in reversed(range(len(layers))):
        y = values[index + 1]
        delta = error * gain * y * (1 - y)
        gradients[index][0] += np.outer(delta, values[index])
        gradients[index][1] += delta
        error = layers[index][0].T @ delta
    return error


def zeros_like(layers):
    return [[np.zeros_like(weight), np.zeros_like(bias)] for weight, bias in layers]


def descend(layers, gradients, rate):
    for (weight, bias), (weight_gradient, bias_gradient) in zip(layers, gradients, strict=True):
        weight -= rate * weight_gradient
        bias -= rate * bias_gradient


def copy_layers(net, names):
    weights = net.get_weights()
    return [[weights[f"{name}.{part}"].astype(np.float64) for part in ("weight", "bias")] for name in names]


def assert_layers_equal(net, names, layers, dtype):
    for actual, expected in zip(copy_layers(net, names), layers, strict=True):
        assert_close(np.column_stack(actual), np.column_stack(expected), TRAINING_TOLERANCE[dtype])


@pytest.mark.parametrize("gain", [1.0, 2.5])
@pytest.mark.parametrize("sizes", [[3, 3, 3], [2, 1], [4, 9, 17, 5, 2]])
def test_backpropagation(dtype, sizes, gain):
    rng, rate = np.random.default_rng(0), 0.2
    x, targets = rng.normal(size=(12, sizes[0])), rng.uniform(0.1, 0.9, (12, sizes[-1]))
    net = fb.MLP(sizes, "sigmoid", "sigmoid", gain=gain, dtype=dtype, seed=0)
    trainer = fb.Trainer(net, loss="sse", optimizer=fb.SGD(rate), batch_size=1)
    names = range(len(sizes) - 1)
    layers = copy_layers(net, names)

    for _ in range(4):
        total = 0.0
        for sample, target in zip(x, targets, strict=True):
            values, gradients = forward(layers, sample, gain), zeros_like(layers)
            total += np.sum((values[-1] - target) ** 2)
            backward(layers, values, 2 * (values[-1] - target), gain, gradients)
            descend(layers, gradients, rate)

        history = trainer.fit(x, targets, epochs=1, shuffle=False)
        assert_layers_equal(net, names, layers, dtype)
        assert_close(history.loss[-1], total, TRAINING_TOLERANCE[dtype])


@pytest.mark.parametrize("k", [1, 2, 5, 14])
@pytest.mark.parametrize(("f_sizes", "g_sizes"), [([3], [1]), ([6, 4], [5, 2])])
def test_backpropagation_through_time(dtype, f_sizes, g_sizes, k):
    rng, rate, gain, steps, epochs = np.random.default_rng(0), 0.3, 2.0, 14, 3
    x, targets = rng.normal(size=(steps, 2)), rng.uniform(0.1, 0.9, (steps, g_sizes[-1]))
    f_layers, g_layers = ([fb.Dense(n, "sigmoid", gain=gain) for n in sizes] for sizes in (f_sizes, g_sizes))
    net = random_network(2, [fb.Recurrent(f_layers), *g_layers], dtype)
    f_names, g_names = [f"0.{j}" for j in range(len(f_sizes))], range(1, len(g_sizes) + 1)
    f, g = copy_layers(net, f_names), copy_layers(net, g_names)

    totals = np.zeros(epochs)
    for epoch in range(epochs):
        context = np.zeros(f_sizes[-1])
        for t in range(steps - k + 1):
            copies, unfolded = [], context
            for sample in x[t : t + k]:
                copies.append(forward(f, np.concatenate([unfolded, sample]), gain))
                unfolded = copies[-1][-1]
            values = forward(g, unfolded, gain)
            miss = values[-1] - targets[t + k - 1]
            totals[epoch] += np.sum(miss**2)

            f_gradients, g_gradients = zeros_like(f), zeros_like(g)
            error = backward(g, values, 2 * miss, gain, g_gradients)
            for copy in reversed(copies):
                error = backward(f, copy, error, gain, f_gradients)[: len(context)]
            descend(f, f_gradients, rate)
            descend(g, g_gradients, rate)
            context = forward(f, np.concatenate([context, x[t]]), gain)[-1]

    trainer = fb.Trainer(net, loss="sse", optimizer=fb.SGD(rate), bptt=fb.Sliding(k))
    history = trainer.fit(x, targets, epochs=epochs)
    assert trainer.updates == epochs * (steps - k + 1)
    assert_layers_equal(net, [*f_names, *g_names], f + g, dtype)
    assert_close(history.loss, totals, TRAINING_TOLERANCE[dtype])

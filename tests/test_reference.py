"""Finite differences check the reference, which in turn checks the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from . import reference as ref

# Each takes three inputs and gives two outputs.
STACKS = {
    **{name: lambda name=name: [ref.Dense(3, 4, name, 1.3), ref.Elman(4, 2, name)] for name in ref.ELEMENTWISE},
    "softmax": lambda: [ref.Dense(3, 2, "softmax", 0.7)],
    "recurrent": lambda: [ref.Recurrent([ref.Dense(5, 4, "tanh", 0.8), ref.Dense(4, 2, "sigmoid")])],
    "residual": lambda: [ref.Recurrent([ref.Dense(5, 2, "tanh")], residual=True)],
    "gated": lambda: [ref.GRU(3, 3), ref.LSTM(3, 2), ref.Dense(2, 2)],
}


def random_model(layers, rng, readout="all"):
    model = ref.Model(layers, readout)
    model.set_parameters(rng.normal(0, 0.5, model.get_parameters().size))
    model.input_offset, model.input_scale = rng.normal(size=3), rng.uniform(1, 2, 3)
    return model


def assert_derivative(derivative, function, point, step=1e-6):
    """`derivative` has the axes of the function's value followed by those of `point`."""
    nudges = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(function(point + nudge) - function(point - nudge)) / (2 * step) for nudge in nudges]
    assert_allclose(derivative, np.stack(slopes, axis=-1).reshape(derivative.shape), rtol=1e-6, atol=1e-7)


def assert_gradient(gradient, model, loss):
    def loss_at(parameters):
        model.set_parameters(parameters)
        return loss()

    assert_derivative(gradient, loss_at, model.get_parameters())


@pytest.mark.parametrize("readout", ["all", "last"])
@pytest.mark.parametrize("stack", STACKS)
def test_backward(stack, readout):
    rng = np.random.default_rng(0)
    model = random_model(STACKS[stack](), rng, readout)
    model.output_offset, model.output_scale = np.array([1.0, -2.0]), np.array([0.5, 3.0])
    x = rng.normal(size=(4, 3))
    dy = rng.normal(size=model.predict(x)[0].shape)
    gradient, dx = model.backward(x, dy)
    assert_derivative(dx, lambda x: np.sum(model.predict(x)[0] * dy), x)
    assert_gradient(gradient, model, lambda: np.sum(model.predict(x)[0] * dy))


@pytest.mark.parametrize("stack", STACKS)
def test_jacobian(stack):
    rng = np.random.default_rng(1)
    model = random_model(STACKS[stack](), rng, "last")
    model.output_scale = np.array([0.5, 3.0])
    point = rng.normal(size=3 + model.state_size)
    jacobian = model.jacobian(point[:3], point[3:])
    assert_derivative(jacobian, lambda p: np.concatenate(model.predict([p[:3]], p[3:])), point)


@pytest.mark.parametrize(
    ("loss", "output"),
    [
        *[(loss, "identity") for loss in ("sse", "mse", "mae", "huber")],
        ("binary_cross_entropy", "sigmoid"),
        ("cross_entropy", "softmax"),
    ],
)
def test_loss_gradient_with_weights_missing_targets_washout_and_l2(loss, output):
    rng = np.random.default_rng(2)
    model = random_model([ref.Elman(3, 2), ref.Dense(2, 2, output, 1.5)], rng)
    trainer = ref.Trainer(model, loss, washout=1, l2=0.1)
    x, weights = rng.normal(size=(2, 4, 3)), rng.uniform(size=(2, 4))
    y = rng.normal(0, 2, (2, 4, 2)) if output == "identity" else rng.dirichlet([1, 1], (2, 4))
    y[0, 2, 1] = np.nan
    assert_gradient(trainer.gradient(x, y, weights)[1], model, lambda: trainer.gradient(x, y, weights)[0])


@pytest.mark.parametrize(
    ("bptt", "steps", "windows"),
    [
        (ref.Chunks(3), 7, [(0, 0, 3), (3, 3, 6), (6, 6, 7)]),
        (ref.Chunks(3), 0, []),
        (ref.Sliding(3), 5, [(0, 2, 3), (1, 3, 4), (2, 4, 5)]),
        (ref.Sliding(4, 2), 7, [(0, 2, 4), (2, 4, 6), (3, 6, 7)]),
        (ref.Sliding(5, 2), 3, [(0, 1, 3)]),
    ],
)
def test_windows(bptt, steps, windows):
    assert bptt.windows(steps) == windows

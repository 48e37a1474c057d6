"""The activations' accuracy, bounds and special values, seen through one layer that passes its input on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

from .helpers import DTYPES
from .reference import ELEMENTWISE, activate

pytestmark = pytest.mark.parametrize("dtype", DTYPES)

SQUASHING_ERROR = {"float32": 4e-7, "float64": 1e-15}
OTHER_ERROR = {"float32": 2e-6, "float64": 1e-14}
TAIL_ERROR = {"float32": 1e-5, "float64": 1e-12}
# How far a sum can fall before its probability stops being a normal number.
TAIL_END = {"float32": 80, "float64": 700}


@pytest.fixture(params=[1, 17], ids=["narrow", "wide"])
def units(request):
    """Narrow and wide output layers take different kernels."""
    return request.param


def single_layer(activation, dtype, weights):
    net = fb.Network(1, [fb.Dense(len(weights), activation)], dtype=dtype)
    net.set_weights({"0.weight": np.reshape(weights, (-1, 1)), "0.bias": np.zeros(len(weights))})
    return net


def outputs(activation, dtype, units, s):
    """The activation of `s`, with a row for each unit."""
    return single_layer(activation, dtype, np.ones(units)).predict(np.asarray(s, dtype)).T


def exact(activation, units, s):
    """Long doubles keep the yardstick's own rounding out of the float64 figures."""
    return np.tile(activate(activation, s.astype(np.longdouble))[0], (units, 1))


def both_signs(dtype, largest):
    s = np.concatenate([np.linspace(0, 40, 8001), np.geomspace(1e-30, largest, 4000)])
    return np.concatenate([-s, s]).astype(dtype)


def whole_range(dtype):
    return both_signs(dtype, float(np.finfo(dtype).max) / 2)


@pytest.mark.parametrize(("activation", "lowest"), [("tanh", -1), ("sigmoid", 0)])
def test_squashing_functions_are_accurate_and_bounded(dtype, units, activation, lowest):
    s = whole_range(dtype)
    y = outputs(activation, dtype, units, s)
    assert np.abs(y - exact(activation, units, s)).max() <= SQUASHING_ERROR[dtype]
    assert lowest <= y.min() <= y.max() <= 1


@pytest.mark.parametrize("activation", ["identity", "relu", "leaky_relu", "softplus", "silu"])
def test_unbounded_functions_are_accurate(dtype, units, activation):
    s = whole_range(dtype)
    y, expected = outputs(activation, dtype, units, s), exact(activation, units, s)
    assert np.max(np.abs(y - expected) / np.maximum(np.abs(expected), 1)) <= OTHER_ERROR[dtype]
    assert y.min() >= 0 or activation not in ("relu", "softplus")


def test_sin_is_accurate_at_large_arguments(dtype, units):
    s = both_signs(dtype, {"float32": 1e5, "float64": 1e9}[dtype])
    assert np.abs(outputs("sin", dtype, units, s) - exact("sin", units, s)).max() <= OTHER_ERROR[dtype]


def test_sin_is_bounded_at_any_argument(dtype, units):
    assert np.abs(outputs("sin", dtype, units, whole_range(dtype))).max() <= 1 + OTHER_ERROR[dtype]


@pytest.mark.parametrize("activation", ELEMENTWISE)
def test_derivatives(dtype, activation):
    s = both_signs(dtype, 1e3)
    s = s[np.abs(s) > 1e-6, None]
    _, dx = single_layer(activation, dtype, [1.0]).backward(s, np.ones_like(s))
    expected = ELEMENTWISE[activation][1](s.astype(np.float64))
    assert_allclose(dx, expected, rtol=0, atol=5 * OTHER_ERROR[dtype])


@pytest.mark.parametrize("activation", [*ELEMENTWISE, "softmax"])
def test_nan_passes_through_its_own_sample_alone(dtype, units, activation):
    net = single_layer(activation, dtype, np.ones(units + 1))
    s = np.linspace(-3, 3, 40, dtype=dtype)
    expected = net.predict(s)
    s[::7] = expected[::7] = np.nan
    assert_array_equal(net.predict(s), expected)
    assert np.isnan(net.step(s[:1])).all()


@pytest.mark.parametrize(
    ("activation", "limits"),
    [
        ("identity", [-np.inf, np.inf]),
        ("tanh", [-1, 1]),
        ("sigmoid", [0, 1]),
        ("relu", [0, np.inf]),
        ("leaky_relu", [-np.inf, np.inf]),
        ("softplus", [0, np.inf]),
        ("sin", [np.nan, np.nan]),
    ],
)
def test_infinities(dtype, units, activation, limits):
    y = outputs(activation, dtype, units, [-np.inf, np.inf])
    assert_allclose(y, np.tile(limits, (units, 1)), rtol=0, atol=SQUASHING_ERROR[dtype])


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_probabilities_keep_their_relative_accuracy_in_the_tails(dtype, units, activation):
    weights = np.array([0.0] + [1.0] * units)
    s = np.linspace(-TAIL_END[dtype], TAIL_END[dtype], 2001, dtype=dtype)
    expected, _ = activate(activation, np.outer(s, weights))
    assert_allclose(single_layer(activation, dtype, weights).predict(s), expected, rtol=TAIL_ERROR[dtype])


def test_softmax_does_not_overflow(dtype):
    y = single_layer("softmax", dtype, [1.0, 1.0, -1.0]).predict(np.array([1e30, -1e30], dtype))
    assert_allclose(y, [[0.5, 0.5, 0], [0, 0, 1]], rtol=TAIL_ERROR[dtype], atol=1e-30)


@pytest.mark.parametrize(
    ("loss", "activation", "expected_loss", "expected_gradient"),
    [
        ("binary_cross_entropy", "sigmoid", 1e4, [5e3, -5e3, 0.5, -0.5]),
        ("cross_entropy", "softmax", 2e4, [1e4, -1e4, 1, -1]),
    ],
)
def test_entropies_of_a_confidently_wrong_answer(dtype, loss, activation, expected_loss, expected_gradient):
    trainer = fb.Trainer(single_layer(activation, dtype, [1.0, -1.0]), loss=loss)
    value, gradient = trainer.gradient(np.array([[1e4]]), np.array([[0.0, 1.0]]))
    assert_allclose([value, *gradient], [expected_loss, *expected_gradient], rtol=TAIL_ERROR[dtype])

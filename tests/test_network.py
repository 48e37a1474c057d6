"""Building a network, and what it promises about weights, scaling, dtypes, `out` and `state`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

X = np.random.default_rng(0).normal(size=(7, 2))
SCALING = fb.Scaling(np.array([1.0, -2.0]), np.array([2.0, 0.5]), np.array([10.0, 0.0]), np.array([3.0, 7.0]))


def dense(dtype="float64", seed=0):
    return fb.MLP([2, 5, 2], dtype=dtype, seed=seed)


def recurrent(dtype="float64", **options):
    return fb.Network(2, [fb.LSTM(3), fb.GRU(4), fb.Dense(2)], dtype=dtype, seed=0, **options)


@pytest.mark.parametrize(
    ("layer", "state_size", "shapes"),
    [
        (fb.Dense(3), 0, {"weight": (3, 2), "bias": (3,)}),
        (fb.Elman(3), 3, {"weight_ih": (3, 2), "weight_hh": (3, 3), "bias": (3,)}),
        (fb.GRU(3), 3, {"weight_ih": (9, 2), "weight_hh": (9, 3), "bias": (9,), "bias_hn": (3,)}),
        (fb.LSTM(3), 6, {"weight_ih": (12, 2), "weight_hh": (12, 3), "bias": (12,)}),
        (
            fb.Recurrent([fb.Dense(4, "tanh"), fb.Dense(3)]),
            3,
            {"0.weight": (4, 5), "0.bias": (4,), "1.weight": (3, 4), "1.bias": (3,)},
        ),
    ],
)
def test_sizes_and_the_order_of_parameters(layer, state_size, shapes):
    net = fb.Network(2, [layer])
    assert (net.inputs, net.outputs, net.state_size, net.dtype) == (2, 3, state_size, np.float32)
    assert list(net.layers) == [layer]
    net.set_parameters(np.arange(net.parameter_count))
    weights = net.get_weights()
    assert [(name, w.shape) for name, w in weights.items()] == [(f"0.{n}", s) for n, s in shapes.items()]
    assert_array_equal(np.concatenate([w.ravel() for w in weights.values()]), np.arange(net.parameter_count))
    assert_array_equal(net.get_parameters(), np.arange(net.parameter_count))


def test_an_mlp_is_a_network_with_the_gain_on_every_layer():
    net = fb.MLP([2, 4, 3], "relu", "sigmoid", gain=2.0)
    assert isinstance(net, fb.Network)
    assert list(net.layers) == [fb.Dense(4, "relu", gain=2.0), fb.Dense(3, "sigmoid", gain=2.0)]
    assert list(dense().layers) == [fb.Dense(5, "tanh"), fb.Dense(2, "identity")]


def test_layers_are_frozen():
    with pytest.raises(AttributeError):
        fb.Dense(3).units = 4


def test_a_seed_fixes_the_initial_weights():
    first, again, *others = (dense(seed=seed).get_parameters().tobytes() for seed in (1, 1, 2, None, None))
    assert first == again
    assert len({first, *others}) == 4


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_initial_weights_carry_a_signal_through_a_deep_stack(activation):
    x = np.random.default_rng(0).normal(size=(200, 128))
    assert 0.1 < fb.MLP([128] * 10, activation, seed=0).predict(x).std(axis=0).mean() < 10


def test_an_lstm_starts_with_its_forget_gate_open():
    assert (recurrent().get_weights()["0.bias"][3:6] >= 0.5).all()


def test_weights_go_in_and_out_as_copies_and_a_partial_dict_sets_only_its_arrays():
    net, bias = dense(), np.array([3.0, 4.0])
    net.set_weights({"1.bias": bias})
    for array in (bias, net.get_parameters(), *net.get_weights().values()):
        array[...] = 9
    assert_array_equal(net.get_parameters(), [*dense().get_parameters()[:-2], 3, 4])


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.set_weights({"0.bias": np.ones(5), "7.bias": np.ones(2)}),
        lambda net: net.set_weights({"0.bias": np.ones(5), "0.weight": np.ones((2, 5))}),
        lambda net: net.set_weights({"0.bias": np.ones(1)}),
        lambda net: net.set_parameters(np.ones(net.parameter_count + 1)),
    ],
)
def test_unsuitable_weights_change_nothing(change):
    net = dense()
    with pytest.raises(ValueError):
        change(net)
    assert_array_equal(net.get_parameters(), dense().get_parameters())


def test_standardize_sets_only_the_sides_that_it_is_given():
    net, y = dense(), np.array([[1.0, 5.0], [np.nan, 5.0], [3.0, 5.0]] * 500)
    x = np.random.default_rng(0).normal(3, 2, size=(1500, 2))
    assert_array_equal([net.scaling.input_offset, net.scaling.input_scale], [[0, 0], [1, 1]])
    assert net.standardize(x) is net
    assert_array_equal([net.scaling.output_offset, net.scaling.output_scale], [[0, 0], [1, 1]])
    net.standardize(y=y)
    assert_allclose([net.scaling.input_offset, net.scaling.input_scale], [x.mean(0), x.std(0)], rtol=1e-3)
    assert_allclose([net.scaling.output_offset, net.scaling.output_scale], [[2, 5], [1, 1]], rtol=1e-3)


def test_callers_use_physical_units_and_losses_use_scaled_ones():
    plain, net = dense(), dense()
    net.scaling = SCALING
    scaled = (X - SCALING.input_offset) / SCALING.input_scale
    expected = plain.predict(scaled) * SCALING.output_scale + SCALING.output_offset
    assert_allclose(net.predict(X), expected)
    assert_allclose(net.step(X[0]), expected[0])
    assert fb.Trainer(net).evaluate(X, expected + SCALING.output_scale) == pytest.approx(1)
    gradient, dx = plain.backward(scaled, X * SCALING.output_scale)
    assert_allclose(net.backward(X, X)[0], gradient)
    assert_allclose(net.backward(X, X)[1], dx / SCALING.input_scale)


def test_the_jacobian_is_that_of_step_and_leaves_the_state_alone():
    net = recurrent()
    net.scaling = SCALING
    point = np.linspace(-1, 1, 12)

    def step(point):
        return np.concatenate([net.step(point[:2], state=point[2:]), point[2:]])

    slopes = [(step(point + h) - step(point - h)) / 2e-6 for h in 1e-6 * np.eye(12)]
    out = np.empty((12, 12))
    assert net.jacobian(point[:2], out, point[2:]) is out
    assert_allclose(out, np.transpose(slopes), atol=1e-7)
    assert_array_equal(point, np.linspace(-1, 1, 12))


def test_scaling_keeps_the_detail_of_timestamps_in_a_float32_network():
    seconds = np.arange(20.0)
    clock, plain = (fb.MLP([1, 4, 1], seed=0).standardize(x, x) for x in (1.7e9 + seconds, seconds))
    assert_allclose(clock.predict(1.7e9 + seconds) - 1.7e9, plain.predict(seconds), atol=1e-4)


def test_only_identity_outputs_can_be_scaled():
    net = fb.MLP([2, 2], output="sigmoid")
    with pytest.raises(ValueError, match="identity"):
        net.standardize(y=X)
    with pytest.raises(ValueError, match="identity"):
        net.scaling = SCALING


@pytest.mark.parametrize("scale", [[1.0, 0.0], [1.0, np.nan], [1.0, 1.0, 1.0]])
def test_an_unusable_scale_is_refused(scale):
    with pytest.raises(ValueError, match="scale"):
        dense().scaling = fb.Scaling(np.zeros(2), np.array(scale), np.zeros(2), np.ones(2))


@pytest.mark.parametrize("x_dtype", ["float32", "float64", "int16", "bool"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_are_float32_only_when_the_network_and_x_are(dtype, x_dtype):
    net, x = dense(dtype), X.astype(x_dtype)
    expected = np.float32 if dtype == x_dtype == "float32" else np.float64
    assert net.predict(x).dtype == net.step(x[0]).dtype == net.jacobian(x[0]).dtype == expected


def test_initial_state_is_zeros_of_the_network_dtype():
    net = recurrent("float32")
    assert_array_equal(net.initial_state(), np.zeros(10, np.float32), strict=True)
    assert_array_equal(net.initial_state(4), np.zeros((4, 10), np.float32), strict=True)


@pytest.mark.parametrize("buffers", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_out_and_state_of_either_dtype_are_written_in_place(dtype, buffers):
    net = recurrent(dtype)
    out, state = np.empty((7, 2), buffers), np.zeros(10, buffers)
    head, last = out[:6], out[6]
    assert net.predict(X[:6], head, state) is head
    assert net.step(X[6], last, state) is last
    assert_allclose(out, net.predict(X), atol=1e-5)


def test_state_lists_the_layers_in_order_with_h_before_c():
    net, first = recurrent(), fb.Network(2, [fb.LSTM(3)], dtype="float64")
    first.set_weights({name: w for name, w in net.get_weights().items() if name.startswith("0.")})
    state, weights = net.initial_state(), net.get_weights()
    y = net.predict(X, state=state)
    assert_allclose(state[:3], first.predict(X)[-1])
    assert_allclose(weights["2.weight"] @ state[6:] + weights["2.bias"], y[-1])


def test_a_recurrent_step_needs_a_state():
    with pytest.raises((ValueError, TypeError), match="state"):
        recurrent().step(X[0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda a: a.tolist(),
        lambda a: a.astype(int),
        lambda a: a.astype(np.float16),
        lambda a: a.astype(a.dtype.newbyteorder()),
        lambda a: a[..., 1:],
        lambda a: a[None],
        lambda a: np.broadcast_to(a, a.shape),
    ],
    ids=["list", "int", "float16", "byte-swapped", "short", "extra axis", "read-only"],
)
@pytest.mark.parametrize("name", ["out", "state"])
def test_an_unsuitable_out_or_state_is_refused(name, spoil):
    net = recurrent()
    for call, x in ((net.step, X[0]), (net.predict, X)):
        buffers = {"out": np.zeros(x.shape), "state": np.zeros(10)}
        buffers[name] = spoil(buffers[name])
        with pytest.raises((ValueError, TypeError), match=name):
            call(x, **buffers)
        assert not np.any(buffers["state"])


def test_step_may_overwrite_its_input():
    net, x = dense(), X[0].copy()
    net.step(x, x)
    assert_array_equal(x, net.step(X[0]))


@pytest.mark.parametrize("dtype", [None, "float32", "float64"])
def test_copy_and_astype_give_an_independent_equal_network(dtype):
    net = recurrent(readout="last")
    net.scaling = SCALING
    expected = net.predict(X)
    other = net.astype(dtype) if dtype else net.copy()
    assert other.dtype == np.dtype(dtype or "float64")
    assert_allclose(other.predict(X), expected, atol=1e-5, strict=True)
    other.standardize(X).set_parameters(np.zeros(net.parameter_count))
    assert_array_equal(net.predict(X), expected)


def test_print_is_a_table_with_a_row_for_each_layer():
    net = recurrent()
    rows = [next(i for i, row in enumerate(str(net).splitlines()) if k in row) for k in ("LSTM", "GRU", "Dense")]
    assert rows[0] < rows[1] < rows[2]
    assert str(net.parameter_count) in str(net)


def test_out_may_overlap_x_by_whole_sequences():
    net = fb.Network(1, [fb.Elman(4), fb.Dense(1)], dtype="float64", seed=0)
    table = np.random.default_rng(0).normal(size=(5, 40, 1)).transpose(1, 0, 2)
    expected = net.predict(table[:-1])
    np.testing.assert_array_equal(net.predict(table[:-1], out=table[1:]), expected)


def test_standardize_takes_the_ragged_targets_that_fit_takes():
    net = fb.Network(1, [fb.Elman(2), fb.Dense(1)]).standardize([np.ones(3), np.ones(2)], [[1, 2, 3], [4, 5]])
    assert net.scaling.output_offset == pytest.approx([3])

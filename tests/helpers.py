"""The bridge between fastbp's public API and the reference."""

import numpy as np

import fastbp as fb

from . import reference as ref

DTYPES = ["float32", "float64"]
TOLERANCE = {"float32": 1e-5, "float64": 1e-11}
# Rounding errors add up over a run of updates.
TRAINING_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}

CELLS = {
    "elman": fb.Elman,
    "gru": fb.GRU,
    "lstm": fb.LSTM,
    "recurrent": lambda units: fb.Recurrent([fb.Dense(units + 2, "silu", gain=0.8), fb.Dense(units, "tanh")]),
    "residual": lambda units: fb.Recurrent([fb.Dense(units, "tanh", gain=0.2)], residual=True),
}


def assert_close(actual, expected, tolerance, floor=0.0):
    """Compare by relative norm; `floor` stands in for the norm of a value that may cancel to nearly zero."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    error, norm = np.linalg.norm(actual - expected), max(np.linalg.norm(expected), floor)
    assert error <= tolerance * norm, f"error {error:.3g} is over {tolerance:g} of the norm {norm:.3g}"


def random_network(inputs, layers, dtype="float64", seed=0, **options):
    """A network whose weights and biases are all non-zero, and small enough not to saturate it."""
    net, rng = fb.Network(inputs, layers, dtype=dtype, **options), np.random.default_rng(seed)
    weights = net.get_weights()
    for name, array in weights.items():
        size = 0.8 / np.sqrt(array.shape[1]) if array.ndim == 2 else 0.3
        weights[name] = size * rng.uniform(0.2, 1.2, array.shape) * rng.choice([-1, 1], array.shape)
    net.set_weights(weights)
    return net


def random_data(net, shape, seed=1):
    """Inputs and targets in the network's dtype. `shape` is their leading axes, or a list of lengths."""
    if isinstance(shape, list):
        pairs = [random_data(net, (steps,), seed + index) for index, steps in enumerate(shape)]
        return [x for x, _ in pairs], [y for _, y in pairs]
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=(*shape, width)).astype(net.dtype) for width in (net.inputs, net.outputs))


def random_state(net, *batch):
    return np.random.default_rng(2).uniform(-0.8, 0.8, (*batch, net.state_size)).astype(net.dtype)


def reference_layers(inputs, layers):
    result = []
    for layer in layers:
        if isinstance(layer, fb.Dense):
            result.append(ref.Dense(inputs, layer.units, layer.activation, layer.gain))
        elif isinstance(layer, fb.Elman):
            result.append(ref.Elman(inputs, layer.units, layer.activation))
        elif isinstance(layer, fb.Recurrent):
            result.append(ref.Recurrent(reference_layers(layer.f[-1].units + inputs, layer.f), layer.residual))
        else:
            result.append((ref.GRU if isinstance(layer, fb.GRU) else ref.LSTM)(inputs, layer.units))
        inputs = result[-1].units
    return result


def reference_model(net, readout="all"):
    """A float64 copy. Weights go by name, so the reference decides the order of the parameters itself."""
    model, weights = ref.Model(reference_layers(net.inputs, net.layers), readout), net.get_weights()
    assert {k: w.shape for k, w in weights.items()} == {k: w.shape for k, w in model.weights.items()}
    for name, array in model.weights.items():
        array[:] = weights[name]
    for name in ("input_offset", "input_scale", "output_offset", "output_scale"):
        setattr(model, name, np.array(getattr(net.scaling, name), np.float64))
    return model


def trainer_pair(net, readout="all", **settings):
    """A trainer and its reference. A setting such as `lambda lib: lib.SGD(0.1)` is built for each."""

    def built(lib):
        return {name: value(lib) if callable(value) else value for name, value in settings.items()}

    return fb.Trainer(net, **built(fb)), ref.Trainer(reference_model(net, readout), **built(ref))


def assert_same_weights(trainer, reference):
    net = trainer.network
    assert trainer.updates == reference.updates
    tolerance = TRAINING_TOLERANCE[np.dtype(net.dtype).name]
    assert_close(net.get_parameters(), reference.model.get_parameters(), tolerance)


def assert_gradient_matches(net, x, y, sample_weight=None, state=None, **settings):
    trainer, reference = trainer_pair(net, **settings)
    tolerance = TOLERANCE[np.dtype(net.dtype).name]
    expected_state = None if state is None else state.astype(np.float64)
    expected_loss, expected_gradient = reference.gradient(x, y, sample_weight, expected_state)
    loss, gradient = trainer.gradient(x, y, sample_weight, state)
    assert_close(loss, expected_loss, tolerance, floor=1)
    assert_close(gradient, expected_gradient, tolerance)
    if state is not None:
        assert_close(state, expected_state, tolerance, floor=1)


def assert_fit_matches(net, x, y, sample_weight=None, initial_state=None, epochs=2, **settings):
    settings.setdefault("optimizer", lambda lib: lib.SGD(0.02, momentum=0.5))
    trainer, reference = trainer_pair(net, **settings)
    data = {"epochs": epochs, "sample_weight": sample_weight, "initial_state": initial_state}
    expected_losses = reference.fit(x, y, **data)
    history = trainer.fit(x, y, shuffle=False, **data)
    assert_same_weights(trainer, reference)
    assert_close(history.loss, expected_losses, TRAINING_TOLERANCE[np.dtype(net.dtype).name], floor=1)

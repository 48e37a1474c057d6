"""Forward passes written by hand in NumPy, in place where that saves an array."""

import timeit

import numpy as np

from .layout import Units, split_weights


def _affine(x, weight, bias):
    sums = x.reshape(-1, len(weight)) @ weight
    sums += bias
    return sums.reshape(*x.shape[:-1], -1)


def _sigmoid(s):
    return 0.5 * np.tanh(0.5 * s) + 0.5  # NumPy vectorises tanh; SciPy's expit is scalar


def _softmax(s):
    s = np.exp(s - s.max(-1, keepdims=True))
    return s / s.sum(-1, keepdims=True)


ACTIVATIONS = {
    "identity": lambda s: s,
    "tanh": lambda s: np.tanh(s, out=s),
    "relu": lambda s: np.maximum(s, 0, out=s),
    "sigmoid": _sigmoid,
    "leaky_relu": lambda s: np.maximum(s, 0.01 * s, out=s),
    "softplus": lambda s: np.maximum(s, 0) + np.log1p(np.exp(-abs(s))),
    "silu": lambda s: s * _sigmoid(s),
    "sin": lambda s: np.sin(s, out=s),
    "softmax": _softmax,
}


def _recur(kind, cell, x, state):
    """Returns every step's output, and the last state."""
    outputs = np.empty((*x.shape[:2], len(cell["weight_hh"])), x.dtype)
    h, c = state or (np.zeros_like(outputs[0]),) * 2
    units = h.shape[1]
    for t, projected in enumerate(_affine(x, cell["weight_ih"], cell["bias"])):
        fed_back = h @ cell["weight_hh"]
        if kind == "Elman":
            h = np.tanh(projected + fed_back)
        elif kind == "Recurrent":
            h = np.tanh(np.tanh(projected + fed_back) @ cell["1.weight"] + cell["1.bias"])
        elif kind == "GRU":
            rz = _sigmoid(projected[:, :-units] + fed_back[:, :-units])
            n = np.tanh(projected[:, -units:] + rz[:, :units] * (fed_back[:, -units:] + cell["bias_hn"]))
            h = n + rz[:, units:] * (h - n)
        else:
            i, f, g, o = (projected + fed_back).reshape(-1, 4, units).swapaxes(0, 1)
            c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
            h = _sigmoid(o) * np.tanh(c)
        outputs[t] = h
    return outputs, (h, c)


def predictor(case):
    """The function takes `states`, a dict that it fills, to carry on from its last call."""
    (cells, dense), units = split_weights(case), Units(case)
    activations = [ACTIVATIONS[name] for name in [case.activation] * (len(dense) - 1) + [case.output]]
    layers = [(activation, *layer) for activation, layer in zip(activations, dense, strict=True)]

    def predict(x, states=None):
        x, states = units.inputs(x), {} if states is None else states
        for index, cell in enumerate(cells):
            x, states[index] = _recur(case.kind, cell, x, states.get(index))
        for activation, weight, bias in layers:
            x = activation(x @ weight + bias if x.ndim == 1 else _affine(x, weight, bias))
        return units.outputs(x)

    return predict


def step(case, x):
    predict, rows = predictor(case), list(x[:, None, None] if case.recurrent else x)

    def run():
        states = {}
        for row in rows:
            out = predict(row, states)
        return out

    return run


def three_layers(case, rows):
    """The baseline of the single calls' targets: a tanh network as one expression."""
    (w1, b1), (w2, b2), (w3, b3) = split_weights(case)[1]

    def run():
        for x in rows:
            np.tanh(np.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3

    return run


def peak_flops(dtype="float32", size=2048):
    """The speed of a large product: about the most that these cores can do."""
    a, b, out = np.random.default_rng(0).standard_normal((3, size, size), dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=8))

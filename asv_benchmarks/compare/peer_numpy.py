"""Forward passes written by hand in NumPy, in place where that saves an array."""

import timeit

import numpy as np

from .layout import split_weights

ACTIVATIONS = {"tanh": lambda s: np.tanh(s, out=s), "relu": lambda s: np.maximum(s, 0, out=s)}


def _affine(x, weight, bias):
    sums = x.reshape(-1, len(weight)) @ weight
    sums += bias
    return sums.reshape(*x.shape[:-1], -1)


def _sigmoid(s):
    return 0.5 * np.tanh(0.5 * s) + 0.5  # NumPy vectorises tanh; SciPy's expit is scalar


def _recur(kind, cell, x):
    outputs = np.empty((*x.shape[:2], len(cell["weight_hh"])), x.dtype)
    h = c = np.zeros_like(outputs[0])
    units = h.shape[1]
    for t, projected in enumerate(_affine(x, cell["weight_ih"], cell["bias"])):
        fed_back = h @ cell["weight_hh"]
        if kind == "Elman":
            h = np.tanh(projected + fed_back)
        elif kind == "GRU":
            rz = _sigmoid(projected[:, :-units] + fed_back[:, :-units])
            n = np.tanh(projected[:, -units:] + rz[:, :units] * (fed_back[:, -units:] + cell["bias_hn"]))
            h = n + rz[:, units:] * (h - n)
        else:
            i, f, g, o = (projected + fed_back).reshape(-1, 4, units).swapaxes(0, 1)
            c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
            h = _sigmoid(o) * np.tanh(c)
        outputs[t] = h
    return outputs


def predictor(case):
    cell, dense = split_weights(case)

    def predict(x):
        if case.recurrent:
            x = _recur(case.kind, cell, x)
        for layer in dense[:-1]:
            x = ACTIVATIONS[case.kind](_affine(x, *layer))
        return _affine(x, *dense[-1])

    return predict


def step(case, rows):
    (w1, b1), (w2, b2), (w3, b3) = split_weights(case)[1]

    def run():
        for x in rows:
            np.tanh(np.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3

    return run


def peak_flops(size=2048):
    """The speed of a large float32 product: about the most that these cores can do."""
    a, b, out = np.random.default_rng(0).standard_normal((3, size, size), dtype=np.float32)
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(a, b, out=out), number=1, repeat=8))

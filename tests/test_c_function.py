"""`Network.c_function`, called from a real C program."""

import ctypes
import gc
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastbp as fb

X = np.random.default_rng(0).normal(3, 2, size=(9, 2))
CALLER = """
typedef void (*step_function)(void *context, const double *x, double *out, double *state);

void run(step_function step, void *context, const double *x, double *out, double *state, int steps) {
    for (int t = 0; t < steps; t++)
        step(context, x + 2 * t, out + 3 * t, state);
}
"""


def make(layer, dtype="float32"):
    return fb.Network(2, [layer, fb.Dense(3)], dtype=dtype, seed=0).standardize(X, X[:, [0, 1, 0]])


@pytest.fixture(scope="module")
def run_in_c(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("caller")
    (folder / "caller.c").write_text(CALLER)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "caller.so", "caller.c"], cwd=folder, check=True)
    caller = ctypes.CDLL(str(folder / "caller.so")).run
    caller.argtypes, caller.restype = [*[ctypes.c_void_p] * 5, ctypes.c_int], None

    def run(function, state=None):
        out = np.empty((len(X), 3))
        address = None if state is None else state.ctypes.data
        caller(function.address, function.context, X.ctypes.data, out.ctypes.data, address, len(X))
        return out

    return run


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_c_steps_through_a_sequence_with_its_own_state(run_in_c, dtype, tolerance):
    net, (state, expected) = make(fb.LSTM(4), dtype), np.zeros((2, 8))
    assert_allclose(run_in_c(net.c_function(), state), net.predict(X, state=expected), atol=tolerance)
    assert_allclose(state, expected, atol=tolerance)


def test_c_sees_live_weights_and_scaling(run_in_c):
    net = make(fb.Dense(4, "tanh"))
    function = net.c_function()
    for change in (
        lambda: net.set_parameters(net.get_parameters()[::-1]),
        lambda: fb.Trainer(net, optimizer=fb.SGD(0.1)).fit(X, np.ones((9, 3)), epochs=3),
        lambda: net.standardize(X * 2),
    ):
        change()
        assert_allclose(run_in_c(function), net.predict(X), atol=1e-5)


def test_the_function_keeps_its_network_alive(run_in_c):
    function, expected = make(fb.Dense(4)).c_function(), make(fb.Dense(4)).predict(X)
    gc.collect()
    # These would take over the network's memory, had it been freed.
    others = [fb.Network(2, [fb.Dense(4), fb.Dense(3)]) for _ in range(20)]
    assert_allclose(run_in_c(function), expected, atol=1e-5)
    del others


def test_the_function_can_be_called_through_ctypes():
    net, out = make(fb.Dense(4)), np.empty(3)
    function, doubles = net.c_function(), ctypes.POINTER(ctypes.c_double)
    function.ctypes(function.context, X.ctypes.data_as(doubles), out.ctypes.data_as(doubles), None)
    assert_allclose(out, net.step(X[0]), atol=1e-5)

"""Networks and trainers inside the user's own compiled functions."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import numba
import numpy as np
import pytest
from numba.core.runtime import rtsys
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

from .processes import run_python

X, Y = np.random.default_rng(0).normal(size=(2, 12, 2))
CAPTURED = fb.MLP([2, 2], seed=0)


def dense(width=5, dtype="float32"):
    return fb.MLP([2, width, 2], dtype=dtype, seed=0).standardize(X, Y)


def recurrent(width=3, dtype="float32"):
    return fb.Network(2, [fb.LSTM(width), fb.Dense(2)], dtype=dtype, seed=0).standardize(X, Y)


def streaming(net, **options):
    return fb.Trainer(net, **({"bptt": fb.Sliding(3)} if net.state_size else {"batch_size": 2}), **options)


@numba.njit(nogil=True)
def step(net, x, out, state):
    return net.step(x, out, state)


@numba.njit(nogil=True)
def jacobian(net, x, out, state):
    return net.jacobian(x, out, state)


@numba.njit
def predict(net, x, out, state):
    return net.predict(x, out=out, state=state)


@numba.njit
def observe(trainer, x, y, out):
    return trainer.observe(x, y, out)


@numba.njit
def use_network(net, x):
    sizes = np.array([net.inputs, net.outputs, net.state_size, net.parameter_count])
    net.set_parameters(net.get_parameters()[::-1])
    gradient, dx = net.backward(x, x)
    rows = np.empty_like(x)
    net.predict(x, rows)
    state = net.initial_state()
    if net.state_size:
        y, slopes = net.step(x[0], state=state), net.jacobian(x[1], state=state)
    else:
        y, slopes = net.step(x[0]), net.jacobian(x[1])
    return sizes, gradient, dx, rows, y, slopes, state, net.initial_state(3), net.get_parameters()


@numba.njit
def use_trainer(trainer, x, y, weight):
    first, gradient = trainer.gradient(x, y)
    trainer.apply(gradient)
    second = trainer.update(x, y, sample_weight=weight)
    third = 0.0
    for t in range(len(x)):
        third += trainer.observe(x[t], y[t])
    state = trainer.state
    trainer.reset()
    return first, gradient, second, third, state, trainer.state, trainer.network.get_parameters()


@numba.njit
def update_from(trainer, x, y, state):
    return trainer.gradient(x, y, state=state)[0], trainer.update(x, y, None, state)


def assert_same_results(compiled, interpreted):
    for actual, expected in zip(compiled, interpreted, strict=True):
        assert np.shape(actual) == np.shape(expected)
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [dense, recurrent])
def test_network_methods_mean_what_they_do_in_python(make):
    net, twin = make(), make()
    assert_same_results(use_network(net, X), use_network.py_func(twin, X))
    assert_array_equal(net.get_parameters(), make().get_parameters()[::-1])


@pytest.mark.parametrize("make", [dense, recurrent])
def test_trainer_methods_mean_what_they_do_in_python(make):
    trainer, twin = (streaming(make(), l2=0.01, clip=1.0) for _ in range(2))
    weight = np.arange(12.0)
    assert_same_results(use_trainer(trainer, X, Y, weight), use_trainer.py_func(twin, X, Y, weight))
    assert trainer.updates == twin.updates
    assert_allclose(trainer.network.predict(X), twin.network.predict(X), atol=1e-5)


def test_a_batch_of_sequences_advances_the_callers_state():
    x, y, (state, expected) = X.reshape(3, 4, 2), Y.reshape(3, 4, 2), np.zeros((2, 3, 6))
    trainer, twin = fb.Trainer(recurrent()), fb.Trainer(recurrent())
    assert_same_results(update_from(trainer, x, y, state), update_from.py_func(twin, x, y, expected))
    out = predict(trainer.network, x, np.empty_like(x), state)
    assert_same_results((out, state), (twin.network.predict(x, state=expected), expected))


def test_one_compiled_function_serves_any_size_and_sees_live_weights():
    net, out = recurrent(), np.empty(2)
    step(net, X[0], out, np.zeros(6))
    compiled = len(step.signatures)
    fb.Trainer(net, optimizer=fb.SGD(0.5)).update(X, Y)
    for each in (net, recurrent(70), dense(33)):
        step(each, X[0], out, np.zeros(each.state_size))
        assert_allclose(out, each.predict(X)[0], atol=1e-5)
        if each.state_size:
            assert len(step.signatures) == compiled


@pytest.mark.parametrize(("dtype", "arrays"), [("float32", "float64"), ("float64", "float32")])
def test_strided_and_read_only_arrays_of_the_other_dtype(dtype, arrays):
    net, x = recurrent(dtype=dtype), X.astype(arrays)[:2, 0]
    x.flags.writeable = False
    out, state, expected = np.full(5, 9, arrays), np.zeros(6, arrays), np.zeros(6)
    step(net, x, out[3::-2], state)
    assert_allclose(out[3::-2], net.step(X[:2, 0], state=expected), atol=1e-5)
    assert_allclose(state, expected, atol=1e-5)
    assert_array_equal(out[::2], 9)


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (step, (3, 2, 6)),
        (step, (2, 1, 6)),
        (step, (2, 3, 6)),
        (step, (2, 2, 5)),
        (jacobian, (1, (8, 8), 6)),
        (jacobian, (2, (8, 7), 6)),
        (jacobian, (2, (8, 8), 7)),
        (predict, ((3, 4, 3), (3, 4, 2), (3, 6))),
        (predict, ((3, 4, 2), (3, 3, 2), (3, 6))),
        (predict, ((3, 4, 2), (3, 4, 2), (2, 6))),
    ],
)
def test_a_wrong_shape_fills_out_with_nan_and_raises(call, shapes):
    x, out, state = (np.ones(shape) for shape in shapes)
    margin = np.ones(out.size + 40)
    out = margin[20:-20].reshape(out.shape)
    with pytest.raises(ValueError):
        call(recurrent(), x, out, state)
    assert np.isnan(out).all()
    assert_array_equal([*margin[:20], *margin[-20:], *state.flat], 1)


@pytest.mark.parametrize(("x", "y"), [(np.ones(3), Y[0]), (X[0], np.ones(1)), (X[0] * np.nan, Y[0])])
def test_observe_refuses_a_bad_sample_in_the_same_way(x, y):
    trainer, out = streaming(recurrent()), np.zeros(2)
    with pytest.raises(ValueError):
        observe(trainer, x, y, out)
    assert np.isnan(out).all()
    assert not trainer.state.any()


@pytest.mark.parametrize("y", [Y[1:], Y * np.inf])
def test_bad_training_data_is_refused(y):
    trainer = streaming(dense())
    with pytest.raises(ValueError):
        use_trainer(trainer, X, y, np.ones(12))
    assert trainer.updates == 0


@numba.njit
def simulate(trainer, net, x, out, slopes, state, steps):
    for t in range(steps):
        net.step(x[t % 12], out, state)
        net.jacobian(x[t % 12], slopes, state)
        trainer.observe(x[t % 12], x[0], out)


def count_allocations():
    def count(function, *arguments):
        before = rtsys.get_allocation_stats().alloc
        function(*arguments)
        return rtsys.get_allocation_stats().alloc - before

    allocate = numba.njit(lambda: np.ones(3))
    allocate()
    extra = []
    for net in (dense(), dense(1024), recurrent()):
        size = 2 + net.state_size
        arguments = (streaming(net), net, X, np.empty(2), np.empty((size, size)), np.zeros(net.state_size))
        simulate(*arguments, 12)
        # Passing arguments in allocates a little, however many steps follow.
        extra.append(count(simulate, *arguments, 100) - count(simulate, *arguments, 0))
    return count(allocate), extra


def in_new_process(function):
    with get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function).get(120)


def test_per_sample_calls_allocate_nothing(monkeypatch):
    monkeypatch.setenv("NUMBA_NRT_STATS", "1")
    control, extra = in_new_process(count_allocations)
    assert control > 0
    assert extra == [0, 0, 0]


@numba.njit(parallel=True)
def step_cells(net, x, out, slopes, states):
    for cell in numba.prange(len(x)):
        net.jacobian(x[cell], slopes[cell], states[cell])
        net.step(x[cell], out[cell], states[cell])


def cell_arrays():
    return np.tile(X, (200, 1)), np.empty((2400, 2)), np.empty((2400, 34, 34)), np.zeros((2400, 32))


def in_prange_and_in_turn():
    parallel, serial = cell_arrays(), cell_arrays()
    step_cells(recurrent(16), *parallel)
    step_cells.py_func(recurrent(16), *serial)
    return [np.abs(a - b).max() for a, b in zip(parallel, serial, strict=True)]


def test_one_network_is_stepped_inside_prange():
    # Numba's thread pool would make this process unsafe for the tests that fork.
    assert_allclose(in_new_process(in_prange_and_in_turn), 0, atol=1e-5)


def test_one_network_is_stepped_from_many_threads():
    net = recurrent(64)

    def run(x):
        out, slopes, state = np.empty(2), np.empty((130, 130)), np.zeros(128)
        for _ in range(30):
            step(net, x, out, state)
            jacobian(net, x, slopes, state)
        return np.concatenate([out, slopes.ravel(), state])

    expected = [run(x) for x in X]
    with ThreadPoolExecutor(6) as pool:
        assert_array_equal(list(pool.map(run, X)), expected)


def test_a_captured_network_is_never_silently_frozen():
    captured = numba.njit(lambda x: CAPTURED.step(x))
    try:
        captured(X[0])
    except Exception as refusal:
        assert "argument" in str(refusal)
    else:
        CAPTURED.set_parameters(np.ones(6))
        assert_allclose(captured(X[0]), CAPTURED.step(X[0]), atol=1e-6)


USER_PROGRAM = """
import sys, numba, numpy as np, fastbp as fb

@numba.njit(cache=True)
def simulate(net, trainer, x, out):
    trainer.observe(x, x)
    net.step(x, out)

net, x, out = fb.MLP([2, int(sys.argv[1]), 2]), np.ones(2), np.empty(2)
trainer = fb.Trainer(net, batch_size=1)
simulate(net, trainer, x, out)
print(sum(simulate.stats.cache_hits.values()), trainer.updates, np.allclose(out, net.step(x), atol=1e-5))

for bad in (np.ones(3), np.array([1, np.nan]), np.full(2, 1e30)):
    try:
        simulate(net, trainer, bad, out)
    except Exception as fault:
        print(type(fault).__name__, str(fault).partition(":")[0])
"""
FAULTS = [
    "ValueError x has 3 numbers but must have shape (2,)",
    "ValueError x is NaN, infinite or too large for the network's dtype, at row 0, column 1",
    "DivergenceError training diverged at update 2",
]


def test_the_users_cache_hits_in_a_new_process_and_raises_the_same_faults(tmp_path):
    (tmp_path / "program.py").write_text(USER_PROGRAM)
    for width, expected in (("4", "0 1 True"), ("9", "1 1 True")):
        assert run_python(tmp_path / "program.py", width).splitlines() == [expected, *FAULTS]


@numba.njit
def double_after_each_call(trainer, x, y, tiny):
    trainer.network.step(x)
    tiny[0] *= 2
    trainer.observe(x, y)
    tiny[0] *= 2


def test_the_floating_point_mode_is_left_alone_even_by_an_error():
    # Compared as integers, because a mode that flushes subnormals also compares them equal to zero.
    bits, trainer = np.ones(1, np.int64), fb.Trainer(dense(), batch_size=1)
    tiny = bits.view(np.float64)
    double_after_each_call(trainer, X[0], Y[0], tiny)
    assert bits[0] == 4
    with pytest.raises(fb.DivergenceError):
        double_after_each_call(trainer, X[0], Y[0] * 1e30, tiny)
    tiny *= 2
    assert bits[0] == 16


@pytest.mark.parametrize("make", [dense, recurrent])
def test_a_state_may_be_none_on_some_paths(make):
    net = make()
    assert_allclose(step_any(net, X[0]), net.predict(X)[0], atol=1e-5)


@numba.njit
def step_any(net, x):
    state = net.initial_state() if net.state_size else None
    return net.step(x, np.empty(2), state)

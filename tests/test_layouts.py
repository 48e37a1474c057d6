"""Each layout against the reference, on shapes that the cost model would give to the other too."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb
from fastbp._tables import NarrowCost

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
from .test_gradients import check_one_sample, check_samples, check_sequences

pytestmark = pytest.mark.parametrize("dtype", DTYPES)
RAGGED = [9, 0, 3, 9, 1, 14, *[5, 2, 7] * 7, 14, 6]


@pytest.fixture(params=["narrow", "ordinary"])
def build(request, dtype):
    def network(inputs, layers, **options):
        net = random_network(inputs, layers, dtype, **options)
        net._model.narrow_prediction = net._model.narrow_training = NarrowCost(*[request.param == "ordinary"] * 3)
        return net

    return network


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 2, 2), (2, 3, 5), (7, 4, 2), (67, 3, 6), (5, 130, 66), (100, 21, 1)])
def test_dense_networks(build, dtype, sizes):
    net = build(sizes[0], [fb.Dense(sizes[1], "relu"), fb.Dense(sizes[2], "sin")])
    net.scaling = fb.Scaling(np.linspace(-1, 1, sizes[0]), np.linspace(1, 2, sizes[0]), 0, 1)
    for rows in (2, 17, 300, 1030):
        check_samples(net, dtype, rows)


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("form", ["fortran", "strided", "reversed", "integers", "float64"])
def test_every_form_of_array_gives_the_same_bits(build, dtype, columns, form):
    net = build(columns, [fb.Dense(3, "tanh"), fb.Dense(columns)])
    net.scaling = fb.Scaling(0.3, 2, np.arange(columns), 3)
    x = np.random.default_rng(0).integers(-3, 4, (37, columns)).astype(dtype)
    given = {
        "fortran": np.asfortranarray(x),
        "strided": np.repeat(x, 2, 1)[:, ::2],
        "reversed": x[::-1].copy()[::-1],
        "integers": x.astype(np.int64),
        "float64": x.astype(np.float64),
    }[form]
    out = np.empty_like(given, dtype)
    assert_array_equal(net.predict(given, out), net.predict(x))
    assert_close(out, reference_model(net).predict(x)[0], TOLERANCE[dtype])


@pytest.mark.parametrize(("inputs", "units"), [(1, 1), (3, 2), (2, 5), (40, 1), (70, 3), (30, 6), (9, 19)])
@pytest.mark.parametrize("cell", CELLS)
def test_cells(build, dtype, cell, inputs, units):
    net = build(inputs, [CELLS[cell](units), fb.Dense(2)])
    check_one_sample(net, dtype)
    for batch, steps in ((4, 40), (21, 5), (70, 3)):
        check_sequences(net, dtype, batch, steps)


@pytest.mark.parametrize("cell", CELLS)
def test_ragged_sequences_with_states_and_weights(build, dtype, cell):
    net = build(2, [fb.Dense(3, "softplus"), CELLS[cell](2), fb.GRU(3), fb.Dense(2)])
    (x, y), state, model = random_data(net, RAGGED), random_state(net, len(RAGGED)), reference_model(net)
    assert_gradient_matches(net, x, y, np.linspace(0, 2, len(x)), state.copy())
    outputs, finals = zip(*map(model.predict, x, state), strict=True)
    assert_close(np.concatenate(net.predict(x, state=state)), np.concatenate(outputs), TOLERANCE[dtype])
    assert_close(state, finals, TOLERANCE[dtype])


@pytest.mark.parametrize("washout", [0, 4])
@pytest.mark.parametrize("bptt", [None, lambda lib: lib.Chunks(4), lambda lib: lib.Sliding(6, 2)])
def test_truncations(build, dtype, bptt, washout):
    net = build(2, [fb.LSTM(3), fb.Dense(4, "relu"), fb.Dense(1)])
    weights = [np.linspace(0.1, 3, steps) for steps in RAGGED]
    assert_fit_matches(net, *random_data(net, RAGGED), weights, bptt=bptt, washout=washout, batch_size=20)


def test_classes_at_the_last_step(build, dtype):
    net = build(2, [fb.GRU(2), fb.Dense(3, "softmax")], readout="last")
    x = random_data(net, [steps + 1 for steps in RAGGED])[0]
    assert_gradient_matches(net, x, np.arange(len(x)) % 3, readout="last")
    model = reference_model(net, "last")
    assert_close(net.predict(x), [model.predict(one)[0] for one in x], TOLERANCE[dtype])


@pytest.mark.parametrize("units", [1, 5, 6, 9])
def test_equal_rows_get_equal_bits(build, dtype, units):
    net = build(200, [fb.Dense(units)])
    assert len(np.unique(net.predict(np.tile(random_data(net, (1,))[0], (7, 1))), axis=0)) == 1


def test_a_nan_stays_in_its_own_sequence(build, dtype):
    net = build(1, [fb.LSTM(2), fb.Dense(1)])
    x = random_data(net, RAGGED)[0]
    clean = net.predict(x)
    x[5][3] = np.nan
    clean[5][3:] = np.nan
    assert_array_equal(np.concatenate(net.predict(x)), np.concatenate(clean))


def test_a_sequence_that_has_ended_does_not_run_on(build, dtype):
    """Its state would overflow, and a zero delta times infinity would spoil the gradient."""
    net = build(1, [fb.Elman(1, "identity")])
    net.set_parameters([1, 1e10, 0])
    x = [np.zeros((60, 1))] * 5 + [np.ones((1, 1))]
    loss, gradient = fb.Trainer(net, loss="sse").gradient(x, [0 * one for one in x])
    assert (loss, *gradient) == (1, 2, 0, 2)

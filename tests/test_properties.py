"""Random stacks, lengths and truncations."""

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import fastbp as fb

from .helpers import (
    assert_close,
    assert_fit_matches,
    assert_gradient_matches,
    random_data,
    random_network,
    random_state,
    reference_model,
)
from .reference import ELEMENTWISE

seeded = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

widths = st.integers(1, 20)
activations = st.sampled_from(list(ELEMENTWISE))
dense_layers = st.builds(fb.Dense, widths, activations, gain=st.sampled_from([1.0, 0.5, 1.25]))
cells = st.one_of(
    st.builds(fb.Elman, widths, activations),
    st.builds(fb.GRU, widths),
    st.builds(fb.LSTM, widths),
    st.builds(fb.Recurrent, st.lists(dense_layers, min_size=1, max_size=3), residual=st.booleans()),
)
ragged_lengths = st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any)
losses = st.sampled_from(["mse", "sse", "mae", "huber"])


@st.composite
def networks(draw, recurrent=True):
    layers = draw(st.lists(dense_layers | cells if recurrent else dense_layers, max_size=3))
    layers.insert(draw(st.integers(0, len(layers))), draw(cells if recurrent else dense_layers))
    return random_network(draw(widths), layers, seed=draw(st.integers(0, 99)))


@st.composite
def truncations(draw):
    length = draw(st.integers(1, 10))
    stride = draw(st.integers(1, length))
    return draw(st.sampled_from([None, lambda lib: lib.Chunks(length), lambda lib: lib.Sliding(length, stride)]))


def gentle(lib):
    """Small normalised steps, with which no random stack diverges."""
    return lib.Adam(0.003, eps=1e-3)


@seeded
@given(networks(recurrent=False), st.integers(1, 70), st.integers(1, 40), losses)
def test_dense_training_matches_the_reference(net, rows, batch_size, loss):
    x, y = random_data(net, (rows,))
    weights = np.linspace(0.5, 2, rows)
    assert_gradient_matches(net, x, y, weights, loss=loss)
    assert_fit_matches(net, x, y, weights, loss=loss, optimizer=gentle, batch_size=batch_size)


@seeded
@given(networks(), ragged_lengths, losses, st.booleans())
def test_recurrent_gradients_match_the_reference(net, lengths, loss, from_state):
    x, y = random_data(net, lengths)
    for targets in y:
        targets.flat[1::3] = np.nan
    weights = [np.linspace(0.5, 2, steps) for steps in lengths]
    state = random_state(net, len(lengths)) if from_state else None
    assert_gradient_matches(net, x, y, weights, state, loss=loss, l2=0.01)


@seeded
@given(networks(), ragged_lengths, truncations(), st.integers(1, 6), st.integers(0, 3), st.booleans())
def test_recurrent_training_matches_the_reference(net, lengths, bptt, batch_size, washout, from_state):
    assume(washout < max(lengths))
    state = random_state(net, len(lengths)) if from_state else None
    options = {"optimizer": gentle, "bptt": bptt, "batch_size": batch_size, "washout": washout}
    assert_fit_matches(net, *random_data(net, lengths), initial_state=state, **options)


@seeded
@given(networks(), ragged_lengths, st.integers(0, 9))
def test_prediction_is_the_same_wherever_the_sequences_are_cut(net, lengths, cut):
    model, (x, _), state = reference_model(net), random_data(net, lengths), net.initial_state(len(lengths))
    heads = net.predict([sequence[:cut] for sequence in x], state=state)
    tails = net.predict([sequence[cut:] for sequence in x], state=state)
    for sequence, head, tail, final in zip(x, heads, tails, state, strict=True):
        expected, expected_final = model.predict(sequence)
        assert_close(np.concatenate([head, tail]), expected, 1e-11, floor=1)
        assert_close(final, expected_final, 1e-11, floor=1)


@seeded
@given(networks(), ragged_lengths, st.integers(0, 99))
def test_shuffling_does_not_change_a_full_batch(net, lengths, seed):
    x, y = random_data(net, lengths)
    options = {
        "epochs": 2,
        "sample_weight": np.arange(1.0, len(x) + 1),
        "initial_state": random_state(net, len(x)),
    }
    shuffled = net.copy()
    for member in (net, shuffled):
        trainer = fb.Trainer(member, optimizer=gentle(fb), batch_size=None, bptt=fb.Chunks(4), seed=seed)
        trainer.fit(x, y, shuffle=member is shuffled, **options)
    assert_close(shuffled.get_parameters(), net.get_parameters(), 1e-10)

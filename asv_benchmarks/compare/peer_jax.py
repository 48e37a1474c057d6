"""JAX with optax: the whole epoch is one `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ..benchmarks.case import MOMENTA
from . import layout

# Handing each call to another thread only adds latency when the caller waits for the answer.
jax.config.update("jax_cpu_enable_async_dispatch", False)

ACTIVATIONS = {"identity": lambda s: s, "sin": jnp.sin} | {
    name: getattr(jax.nn, name) for name in ("tanh", "relu", "sigmoid", "leaky_relu", "softplus", "silu", "softmax")
}
LOSSES = {  # of the last layer's sums
    "mse": lambda s, y: (s - y) ** 2,
    "sse": lambda s, y: (s - y) ** 2,
    "mae": lambda s, y: abs(s - y),
    "huber": optax.huber_loss,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "cross_entropy": lambda s, y: optax.softmax_cross_entropy_with_integer_labels(s, y)[..., None],
}


def _elman(cell, state, projected):
    return (jnp.tanh(projected + state[0] @ cell["weight_hh"]),)


def _two_layers(cell, state, projected):
    return (jnp.tanh(_elman(cell, state, projected)[0] @ cell["1.weight"] + cell["1.bias"]),)


def _gru(cell, state, projected):
    (h,) = state
    xr, xz, xn = jnp.split(projected, 3, -1)
    hr, hz, hn = jnp.split(h @ cell["weight_hh"], 3, -1)
    n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * (hn + cell["bias_hn"]))
    return (n + jax.nn.sigmoid(xz + hz) * (h - n),)


def _lstm(cell, state, projected):
    h, c = state
    i, f, g, o = jnp.split(projected + h @ cell["weight_hh"], 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


CELLS = {"Elman": _elman, "Recurrent": _two_layers, "GRU": _gru, "LSTM": _lstm}


def precision(case):
    """A context for all of a case's work. Without it JAX rounds float64 to float32."""
    return jax.enable_x64(case.data_dtype == "float64")


def _weights(case):
    return jax.tree.map(jnp.array, layout.split_weights(case))


def _zero_state(case, batch):
    return [(jnp.zeros((batch, units), case.dtype),) * (1 + (case.kind == "LSTM")) for units in case.cell_sizes]


def _recur(case, hoist, cell, state, x):
    """With `hoist`, the inputs of all steps are projected in one product, before the time loop."""

    def project(x):
        return x @ cell["weight_ih"] + cell["bias"]

    def step(state, x):
        state = CELLS[case.kind](cell, state, x if hoist else project(x))
        return state, state[0]

    return jax.lax.scan(step, state, project(x) if hoist else x)


def _forward(case, hoist, weights, state, x, last=None):
    """The last layer's sums, for all steps or only so many `last` ones, and the next state."""
    (cells, dense), state, x = weights, list(state), layout.Units(case).inputs(x)
    for index, cell in enumerate(cells):
        state[index], x = _recur(case, hoist, cell, state[index], x)
    x = x[-last:] if last else x
    for weight, bias in dense[:-1]:
        x = ACTIVATIONS[case.activation](x @ weight + bias)
    weight, bias = dense[-1]
    return x @ weight + bias, state


def _outputs(case, sums):
    return layout.Units(case).outputs(ACTIVATIONS[case.output](sums))


def _summed_loss(case, sums, y, row_weights=None):
    losses = LOSSES[case.loss](sums, layout.Units(case).targets(y))
    return jnp.sum(losses if row_weights is None else losses * row_weights[..., None])


def _optimizer(case):
    if case.optimizer == "Adam":
        return optax.adam(case.learning_rate)
    return optax.sgd(case.learning_rate, MOMENTA[case.optimizer] or None)


def _update(case, hoist, carry, batch):
    (weights, moments, state), (x, *targets) = carry, batch
    last = case.stride if case.truncation == "Sliding" else None
    targets = [a[-last:] for a in targets] if last else targets
    steps = jnp.sign(targets[1]).sum() if case.ragged else case.batch * case.advance
    count = 1 if case.loss == "sse" else steps * layout.numbers_per_row(case)

    def loss(weights):
        sums, end = _forward(case, hoist, weights, state, x, last)
        return _summed_loss(case, sums, *targets) / count, end

    (value, end), gradient = jax.value_and_grad(loss, has_aux=True)(weights)
    change, moments = _optimizer(case).update(gradient, moments)
    weights = optax.apply_updates(weights, change)
    if last:
        state = _forward(case, hoist, weights, state, x[:last])[1]
    return (weights, moments, end if case.truncation == "Chunks" else state), value * count


def _epoch(case, hoist, weights, moments, starts, data, validation):
    """`data` is in batches, or in rows to be gathered from `starts`."""

    def update(carry, batch):
        return _update(case, hoist, carry, batch if starts is None else layout.gather(case, data, batch))

    carry = weights, moments, _zero_state(case, case.batch)
    (weights, moments, _), losses = jax.lax.scan(update, carry, data if starts is None else starts)
    if validation:
        x, *targets = validation
        sums, _ = _forward(case, hoist, weights, _zero_state(case, case.validation_count), x)
        validation = _summed_loss(case, sums, *targets)
    return weights, moments, losses.sum(), validation


def _training(case, epoch, weights, moments, draw):
    epoch, count = jax.jit(epoch, donate_argnums=(0, 1)), layout.scored_count(case)
    is_random = layout.is_random(case)
    data = [jnp.array(a) for a in (layout.rows if is_random else layout.batched_data)(case)]
    validation = [jnp.array(a) for a in layout.validation_data(case)] if case.validated else None

    def run():
        nonlocal weights, moments
        weights, moments, loss, _ = epoch(weights, moments, draw() if is_random else None, data, validation)
        return np.asarray(loss).mean() / count

    return run


def fit(case, hoist):
    weights, draw = _weights(case), partial(layout.starts, case, np.random.default_rng(0))
    return _training(case, partial(_epoch, case, hoist), weights, _optimizer(case).init(weights), draw)


def fit_many(case):
    members, rng = [layout.split_weights(case, seed) for seed in range(case.members)], np.random.default_rng(0)
    weights = jax.tree.map(lambda *arrays: jnp.array(np.stack(arrays)), *members)
    epoch = jax.vmap(partial(_epoch, case, False), in_axes=(0, 0, 0, None, None))
    moments = jax.vmap(_optimizer(case).init)(weights)
    return _training(case, epoch, weights, moments, lambda: np.stack([layout.starts(case, rng) for _ in members]))


def update(case, hoist):
    """One call from Python for each batch, which comes as NumPy arrays."""
    weights, count = _weights(case), layout.scored_count(case)
    learnt, zeros = (weights, _optimizer(case).init(weights)), _zero_state(case, case.batch)
    function, batches = jax.jit(partial(_update, case, hoist)), list(zip(*layout.batched_data(case), strict=True))

    def run():
        nonlocal learnt
        carry, total = (*learnt, zeros), 0.0
        for batch in batches:
            carry, loss = function(carry, batch)
            total += float(loss)
        learnt = carry[:2]
        return total / count

    return run


def least_squares_problem(case):
    """The initial parameters, and functions of the parameters for the residuals and their Jacobian."""
    start, unravel = ravel_pytree(_weights(case))
    x, y = (jnp.array(layout.time_first(case, a)) for a in case.data())

    def residuals(parameters, x=x, y=y):
        return (_forward(case, False, unravel(parameters), _zero_state(case, case.batch), x)[0] - y).ravel()

    def by_samples(parameters):
        return jax.vmap(jax.jacrev(residuals), (None, 0, 0))(parameters, x, y).reshape(y.size, -1)

    return np.asarray(start), jax.jit(residuals), jax.jit(jax.jacfwd(residuals) if case.recurrent else by_samples)


def predictor(case, hoist):
    weights, zeros = _weights(case), partial(_zero_state, case, case.shape[0])
    return jax.jit(lambda x: _outputs(case, _forward(case, hoist, weights, zeros(), x)[0]))


def step(case, x):
    """One sample after another inside a scan, as a simulation written in JAX would."""
    weights, x = _weights(case), jnp.array(x[:, None, None] if case.recurrent else x)

    def one(state, x):
        sums, state = _forward(case, False, weights, state, x)
        return state, _outputs(case, sums)

    function = jax.jit(lambda x: jax.lax.scan(one, _zero_state(case, 1), x)[1])
    return lambda: np.asarray(function(x))[-1]


def observe(case):
    """A stream's samples are predicted one at a time, as each may depend on the prediction before it."""
    learn = fit(case, hoist=False)
    if case.truncation == "Chunks" or (case.batch == 1 and not case.recurrent):
        return learn  # the updates' own forward passes already go a sample at a time
    predict = step(case, layout.rows(case)[0])

    def run():
        predict()
        return learn()

    return run


def jacobian(case, rows):
    function = jax.jit(jax.jacfwd(predictor(case, hoist=False)))

    def run():
        for row in rows:
            function(row).block_until_ready()

    return run

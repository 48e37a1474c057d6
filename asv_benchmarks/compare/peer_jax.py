"""JAX with optax: the whole epoch is one `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .layout import batched_data, split_weights

# Handing each call to another thread only adds latency when the caller waits for the answer.
jax.config.update("jax_cpu_enable_async_dispatch", False)

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
ADAM = optax.adam(1e-3)


def _elman(cell, state, projected):
    return (jnp.tanh(projected + state[0] @ cell["weight_hh"]),)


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


CELLS = {"Elman": _elman, "GRU": _gru, "LSTM": _lstm}


def _zero_state(case):
    return (jnp.zeros((case.batch, case.sizes[1])),) * (case.recurrent + (case.kind == "LSTM"))


def _forward(case, hoist, weights, state, x):
    """With `hoist`, the inputs of all steps are projected in one product, before the time loop."""
    cell, dense = weights

    def project(x):
        return x @ cell["weight_ih"] + cell["bias"]

    def step(state, x):
        state = CELLS[case.kind](cell, state, x if hoist else project(x))
        return state, state[0]

    if case.recurrent:
        state, x = jax.lax.scan(step, state, project(x) if hoist else x)
    for weight, bias in dense[:-1]:
        x = ACTIVATIONS[case.kind](x @ weight + bias)
    weight, bias = dense[-1]
    return x @ weight + bias, state


def _epoch(case, hoist, weights, moments, data):
    def loss(weights, state, x, y):
        output, state = _forward(case, hoist, weights, state, x)
        return jnp.mean((output - y) ** 2), state

    def update(carry, batch):
        weights, moments, state = carry
        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(weights, state, *batch)
        change, moments = ADAM.update(gradient, moments)
        return (optax.apply_updates(weights, change), moments, state), value

    (weights, moments, _), losses = jax.lax.scan(update, (weights, moments, _zero_state(case)), data)
    return weights, moments, losses.mean()


def _training(case, epoch, weights, moments):
    epoch = jax.jit(epoch, donate_argnums=(0, 1))
    data = [jnp.array(a) for a in batched_data(case)]

    def run():
        nonlocal weights, moments
        weights, moments, loss = epoch(weights, moments, data)
        return np.asarray(loss).mean()

    return run


def fit(case, hoist):
    weights = jax.tree.map(jnp.array, split_weights(case))
    return _training(case, partial(_epoch, case, hoist), weights, ADAM.init(weights))


def fit_many(case):
    members = [split_weights(case, seed) for seed in range(case.members)]
    weights = jax.tree.map(lambda *arrays: jnp.array(np.stack(arrays)), *members)
    epoch = jax.vmap(partial(_epoch, case, False), in_axes=(0, 0, None))
    return _training(case, epoch, weights, jax.vmap(ADAM.init)(weights))


def predictor(case, hoist):
    weights = jax.tree.map(jnp.array, split_weights(case))
    return jax.jit(lambda x: _forward(case, hoist, weights, _zero_state(case), x)[0])


def jacobian(case, rows):
    function = jax.jit(jax.jacfwd(predictor(case, hoist=False)))

    def run():
        for row in rows:
            function(row).block_until_ready()

    return run

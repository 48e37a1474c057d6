"""Seeded networks, settings and data at sizes round every tile edge, and every call that can be made on them."""

from typing import NamedTuple

import numpy as np

import fastbp as fb
from fastbp._native.target import PRECISIONS

from .helpers import CELLS, DTYPES, random_network

ROWS = [*range(1, 10), 15, 16, 17, 63, 64, 65, 127, 128, 129, 257]  # round tiles, groups and blocks
FEW_ROWS = ROWS[:12]
TINY = [1, 1, 2, 3, 4, 5]
ACTIVATIONS = ["tanh", "tanh", "identity", "sigmoid", "relu", "leaky_relu", "softplus", "silu", "sin"]
FIRST_ORDER = [fb.Adam(), fb.Adam(weight_decay=0.1), fb.SGD(1e-4), fb.SGD(1e-4, 0.5, True)]


class Case(NamedTuple):
    inputs: int
    layers: list
    readout: str
    is_scaled: bool
    settings: dict
    shape: tuple | list  # the data's leading axes, or its sequences' lengths


def edges(dtype):
    lanes, panel = PRECISIONS[dtype].lanes, PRECISIONS[dtype].panel
    return [1, 1, 2, 3, *(edge + step for edge in (lanes, 2 * lanes, panel) for step in (-1, 0, 1)), 97]


def dense_layers(rng, widths):
    return [fb.Dense(units, rng.choice(ACTIVATIONS)) for units in widths]


def cell(rng, units, widths):
    if rng.random() < 0.2:
        chain = dense_layers(rng, rng.choices(widths, k=rng.randint(1, 2)))
        return fb.Recurrent([*chain, fb.Dense(units, "tanh", gain=0.1)], residual=rng.random() < 0.5)
    return rng.choice([*CELLS.values()])(units)


def sequences(rng):
    count, steps = rng.choice([*FEW_ROWS, 33]), rng.choice(FEW_ROWS)
    return rng.choice([(rng.choice(ROWS),), (count, steps), rng.choices(FEW_ROWS, k=count), [129, 1, steps]])


def complete(rng, inputs, hidden, outputs, shape, **settings):
    """Add a last layer, and draw the settings that were not given."""
    optimizer = settings.setdefault("optimizer", rng.choice(FIRST_ORDER))
    is_recurrent = not all(isinstance(layer, fb.Dense) for layer in hidden)
    activation = rng.choice(["identity", "identity", "sigmoid", "softmax"])
    layers = [*hidden, fb.Dense(outputs + (activation == "softmax"), activation)]
    if is_recurrent and rng.random() < 0.2:
        layers, activation = hidden, None
    readout = "last" if is_recurrent and rng.random() < 0.25 else "all"
    losses = ["mse", "sse"]
    if not isinstance(optimizer, fb.LevenbergMarquardt | fb.Kalman):
        entropy = {"sigmoid": "binary_cross_entropy", "softmax": "cross_entropy"}.get(activation)
        losses += ["mae", "huber", *[entropy] * 4 * bool(entropy)]
    drawn = {"loss": rng.choice(losses), "threads": rng.choice([1, 1, 1, 3]), "seed": 0}
    if not isinstance(optimizer, fb.Kalman):
        drawn["l2"] = rng.choice([0, 0, 1e-3])
    if not isinstance(optimizer, fb.LBFGS | fb.LevenbergMarquardt):
        drawn["batch_size"] = rng.choice([1, *ROWS])
    if optimizer in FIRST_ORDER:
        drawn["clip"] = rng.choice([None, None, 0.1])
        if is_recurrent and readout == "all":
            drawn["bptt"] = rng.choice(
                [None, fb.Chunks(4), fb.Chunks(1), fb.Sliding(5, 3), fb.Sliding(2), fb.Windows(4)]
            )
    if is_recurrent and readout == "all" and (max(shape) if isinstance(shape, list) else shape[-1]) > 4:
        drawn["washout"] = rng.choice([0, 0, 2])
    return Case(inputs, layers, readout, rng.random() < 0.5, drawn | settings, shape)


def dense(rng, dtype):
    inputs, *hidden, outputs = rng.choices(edges(dtype), k=rng.choice([2, 3, 3, 3, 4, 7]))
    return complete(rng, inputs, dense_layers(rng, hidden), outputs, (rng.choice(ROWS),))


def narrow_at_large_batches(rng, dtype):
    inputs, *hidden, outputs = rng.choices([*TINY, *TINY, *edges(dtype)[:10]], k=rng.randint(2, 5))
    rows = rng.choice([*ROWS[-7:], 255, 256, 1023, 1025, 4099])
    batch_size = rng.choice([rows, rows, 127, 129])
    return complete(rng, inputs, dense_layers(rng, hidden), outputs, (rows,), batch_size=batch_size)


def large(rng, dtype):
    """Enough for threads to share one block, and for products to be cut along their depth."""
    widths = [rng.choice([191, 193, 257, 511, 513]), rng.choice([95, 128, 129, 257]), rng.choice(edges(dtype))]
    inputs, hidden, outputs = rng.sample(widths, 3) if rng.random() < 0.3 else widths
    if rng.random() < 0.3:
        layers = [cell(rng, min(hidden, 129), TINY)]
        return complete(rng, inputs, layers, outputs, (rng.choice([17, 33, 65]), 5), threads=3, batch_size=65)
    rows = rng.choice([127, 129, 255, 257, 513])
    batch_size = rng.choice([17, 129, rows, rows])
    return complete(rng, inputs, dense_layers(rng, [hidden]), outputs, (rows,), threads=3, batch_size=batch_size)


def too_wide_for_the_stack(rng, dtype):
    inputs, units = 2**16 + rng.choice([-1, 0, 1]), rng.choice(TINY[:3])
    hidden = rng.choice([fb.Dense(units, "tanh"), fb.Elman(units)])
    return complete(rng, inputs, [hidden], rng.choice(TINY), (3,), batch_size=rng.choice([1, 2]))


def recurrent(rng, dtype):
    inputs, units, outputs = rng.choices(edges(dtype), k=3)
    return complete(rng, inputs, [cell(rng, units, edges(dtype))], outputs, sequences(rng))


def stacked_cells(rng, dtype):
    widths = [*TINY, *edges(dtype)[:10]]
    layers = [cell(rng, units, widths) for units in rng.choices(widths, k=rng.randint(2, 3))]
    for layer in dense_layers(rng, rng.choices(widths, k=rng.randint(0, 2))):
        layers.insert(rng.randint(0, len(layers)), layer)
    return complete(rng, rng.choice(widths), layers, rng.choice(widths), sequences(rng))


def narrow_cell_with_wide_inputs(rng, dtype):
    wide = rng.choice([*edges(dtype)[4:], 129, 513])
    layers = [cell(rng, rng.choice(TINY), TINY)]
    if rng.random() < 0.3:  # then the deltas of the cell's inputs are needed too
        return complete(rng, rng.choice(TINY), [fb.Dense(wide, "tanh"), *layers], rng.choice(TINY), sequences(rng))
    return complete(rng, wide, layers, rng.choice(TINY), sequences(rng))


def second_order(rng, dtype):
    optimizer = rng.choice([fb.LBFGS(1), fb.LBFGS(3), *[fb.LevenbergMarquardt(), fb.Kalman(1.0, 1e-4)] * 2])
    # The matrix methods cost the cube of the parameters, so they get one wide side.
    widths = edges(dtype) if isinstance(optimizer, fb.LBFGS) else TINY
    inputs, units, outputs = rng.sample([rng.choice(edges(dtype)[:10]), *rng.choices(widths, k=2)], 3)
    if isinstance(optimizer, fb.Kalman) or rng.random() < 0.5:
        hidden, shape = dense_layers(rng, [units, 2][: rng.randint(0, 2)]), (rng.choice(ROWS),)
    else:
        units = units if isinstance(optimizer, fb.LBFGS) else min(units, 9)
        hidden, shape = [cell(rng, one, TINY) for one in [units, 2][: rng.randint(1, 2)]], sequences(rng)
    return complete(rng, inputs, hidden, outputs, shape, optimizer=optimizer)


FAMILIES = {
    dense: 150,
    narrow_at_large_batches: 80,
    large: 12,
    too_wide_for_the_stack: 4,
    recurrent: 100,
    stacked_cells: 50,
    narrow_cell_with_wide_inputs: 50,
    second_order: 80,
}


def results_of_every_call(case, dtype, seed, place):
    """`place` puts each of the caller's arrays in memory."""
    net, shape = random_network(case.inputs, case.layers, dtype, readout=case.readout), case.shape
    last_activation = net.layers[-1].activation if isinstance(net.layers[-1], fb.Dense) else None
    if case.is_scaled:
        net.scaling = fb.Scaling(0.1, 2, *((0.2, 3) if last_activation == "identity" else (0, 1)))
    trainer = fb.Trainer(net, **case.settings)
    rng, is_ragged = np.random.default_rng(seed), isinstance(shape, list)
    batch = (len(shape),) if is_ragged else shape[:-1]
    x_type, y_type, other_type = rng.choice(DTYPES, 3)
    has_labels = trainer.loss == "cross_entropy" and rng.random() < 0.5

    def numbers(axes, dtype=other_type):
        return place(rng.uniform(0.1, 1, axes).astype(dtype))

    def targets(axes):
        if has_labels:
            return place(np.asarray(rng.integers(net.outputs, size=axes)))
        return place(rng.dirichlet(np.ones(net.outputs), axes).astype(y_type))

    def per_step(make):
        return [make((steps,)) for steps in shape] if is_ragged else make(shape)

    def per_output(make):
        return make(batch) if net.readout == "last" else per_step(make)

    x, y = per_step(lambda axes: numbers((*axes, net.inputs), x_type)), per_output(targets)
    weight = [None, per_step(numbers), numbers(batch or shape)][rng.integers(3)]
    out, state = per_output(lambda axes: numbers((*axes, net.outputs))), numbers((*batch, net.state_size))
    start = None if isinstance(trainer.bptt, fb.Windows) else state
    epochs = 3 if isinstance(trainer.optimizer, fb.LBFGS) else 1  # to go round the shortest memory
    results = [trainer.fit(x, y, epochs=epochs, sample_weight=weight, initial_state=start).loss]
    results += [trainer.update(x, y, weight, state), *trainer.gradient(x, y, weight, state)]
    results += [trainer.evaluate(x, y, weight, state), *net.predict(x, out, state, threads=trainer.threads), state]
    gradient, dx = net.backward(x, out)
    results += [gradient, *dx] if is_ragged else [gradient, dx]
    if trainer.optimizer in FIRST_ORDER:
        trainer.apply(numbers(net.parameter_count))

    x, out, state = numbers(net.inputs, x_type), numbers(net.outputs), numbers(net.state_size)
    slopes = numbers((net.outputs + net.state_size, net.inputs + net.state_size))
    results += [net.jacobian(x, slopes, state), net.step(x, out, state).copy(), state]
    if isinstance(trainer.bptt, fb.Chunks | fb.Sliding) or (trainer.batch_size and not net.state_size):
        steps = trainer.batch_size + 1 if not net.state_size and trainer.batch_size <= 17 else 9
        results += [trainer.observe(x, targets(()), out) for _ in range(steps)]
        trainer.reset()
    net.set_parameters(place(net.get_parameters()))
    return np.concatenate([*results, out, net.get_parameters()], axis=None)

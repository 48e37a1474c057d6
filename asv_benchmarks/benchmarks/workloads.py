"""fastbp's side of each measurement. A function here prepares the work, and returns a function that does it.

Most of those that train run one epoch a call, and return its loss as `History` would.
"""

import functools
import os
import subprocess
import sys
import time

import numba
import numpy as np

import fastbp as fb

CALLS = 100_000  # per run of `step` or `jacobian`: enough to outlast the core's waking from the pause before it
ESTIMATOR_EPOCHS = 5
MOST_ITERATIONS = 2_000  # of an optimiser that is on its way to a loss

FIRST_JOB = """
import numpy as np
import fastbp as fb

x = np.random.default_rng(0).normal(size=(256, 4))
trainer = fb.Trainer(fb.MLP([4, 32, 32, 2]))
trainer.fit(x, np.sin(x[:, :2]), epochs=1)
trainer.network.predict(x)
"""


def _fit_arguments(case):
    x, y = map(case.unpadded, case.data())
    validation = (x[: case.validation_count], y[: case.validation_count]) if case.validated else None
    return x, y, {"sample_weight": case.sample_weight(), "shuffle": case.shuffled, "validation": validation}


def fit(case, threads=None, epochs=1):
    trainer, (x, y, options) = case.trainer(threads=threads), _fit_arguments(case)
    return lambda: trainer.fit(x, y, epochs=epochs, progress=False, **options).loss[-1]


def fit_many(case):
    trainers, (x, y, options) = [case.trainer(seed) for seed in range(case.members)], _fit_arguments(case)

    def run():
        histories = fb.fit_many(trainers, (x, y), epochs=1, progress=False, **options)
        return np.mean([history.loss[-1] for history in histories])

    return run


def fit_to_loss(case, goal):
    """A run starts from the initial weights, and ends at this loss."""
    x, y = case.data()
    return lambda: case.trainer().fit(x, y, epochs=MOST_ITERATIONS, target_loss=goal, progress=False).loss[-1]


def automatic_fit(case):
    x, y = case.data()
    return lambda: fb.fit(case.network(), x, y, seed=0, progress=False).trainer.evaluate(x, y)


def estimator(case, regressor, classifier):
    """A run fits anew, and returns the estimator. The classes are fastbp's or scikit-learn's."""
    (x, y), weights = case.data(), case.sample_weight()
    model = (classifier if case.loss == "cross_entropy" else regressor)(
        hidden_layer_sizes=case.sizes[1:-1],
        activation=case.kind,
        solver="adam",
        alpha=0.0,
        batch_size=case.batch,
        learning_rate_init=case.learning_rate,
        max_iter=ESTIMATOR_EPOCHS,
        random_state=0,
    )
    y = y[:, 0] if y.shape[1:] == (1,) else y
    return lambda: model.fit(x, y, sample_weight=weights)


def predict(case):
    net, x = case.network(), case.unpadded(case.data()[0])
    return lambda: net.predict(x)


def samples(case):
    return np.random.default_rng(0).standard_normal((CALLS, case.sizes[0]), dtype=np.float32)


def _step_loop(net, x, out, state):
    for i in range(len(x)):
        net.step(x[i], out, state)
    return out


def _observe_loop(trainer, x, y):
    trainer.reset()
    total = 0.0
    for i in range(len(x)):
        total += trainer.observe(x[i], y[i])
    return total


def _update_loop(trainer, x, y, state):
    total = 0.0
    for i in range(len(x)):
        total += trainer.update(x[i], y[i], None, state)
    return total


_compiled = functools.cache(numba.njit)


def _called_from(caller, loop, *arrays):
    """The loop and its arrays. Python gets lists of rows, so that NumPy's slicing is not timed."""
    return (_compiled(loop), *arrays) if caller == "@njit" else (loop, *map(list, arrays))


def step(case, caller, x=None):
    """A run starts from a zero state, and returns its last output."""
    net, x = case.network(), samples(case) if x is None else x
    out = np.empty(net.outputs, x.dtype)
    loop, x = _called_from(caller, _step_loop, x)
    return lambda: loop(net, x, out, net.initial_state() if case.recurrent else None)


def jacobian(case):
    net, rows = case.network(), list(samples(case))
    out = np.empty((net.outputs, net.inputs), np.float32)

    def run():
        for row in rows:
            net.jacobian(row, out)

    return run


def observe(case, caller):
    trainer = case.trainer()
    loop, x, y = _called_from(caller, _observe_loop, *(a[0] if case.recurrent else a for a in case.data()))
    scored = 1 if case.loss == "sse" else case.updates * case.batch * case.advance
    return lambda: loop(trainer, x, y) / scored


def update(case, caller):
    trainer = case.trainer()
    loop, x, y = _called_from(caller, _update_loop, *map(case.batches, case.data()))
    count = 1 if case.loss == "sse" else case.updates
    return lambda: loop(trainer, x, y, trainer.network.initial_state(case.batch) if case.recurrent else None) / count


ONLINE = {"observe": observe, "update": update}


def first_job_seconds(cache_folder):
    """How long a new process takes to import fastbp, fit and predict, with this folder as its cache."""
    start = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_folder}
    subprocess.run([sys.executable, "-c", FIRST_JOB], env=environment, check=True)
    return time.perf_counter() - start

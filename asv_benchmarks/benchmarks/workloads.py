"""fastbp's side of each measurement. A function here prepares the work, and returns a function that does it.

Those that train run one epoch a call, and return its mean loss.
"""

import functools
import os
import subprocess
import sys
import time

import numba
import numpy as np

import fastbp as fb

CALLS = 10_000  # per run of `step` or `jacobian`

FIRST_JOB = """
import numpy as np
import fastbp as fb

x = np.random.default_rng(0).normal(size=(256, 4))
trainer = fb.Trainer(fb.MLP([4, 32, 32, 2]))
trainer.fit(x, np.sin(x[:, :2]), epochs=1)
trainer.network.predict(x)
"""


def fit(case, threads=None, epochs=1):
    trainer, (x, y) = case.trainer(threads=threads), case.data()
    return lambda: trainer.fit(x, y, epochs=epochs, shuffle=False, progress=False).loss[-1]


def fit_many(case):
    trainers, data = [case.trainer(seed) for seed in range(case.members)], case.data()

    def run():
        histories = fb.fit_many(trainers, data, epochs=1, shuffle=False, progress=False)
        return np.mean([history.loss[-1] for history in histories])

    return run


def predict(case):
    net, (x, _) = case.network(), case.data()
    return lambda: net.predict(x)


def samples(case):
    return np.random.default_rng(0).standard_normal((CALLS, case.sizes[0]), dtype=np.float32)


def _step_loop(net, x, out, state):
    for i in range(len(x)):
        net.step(x[i], out, state)


def _observe_loop(trainer, x, y):
    trainer.reset()
    total = 0.0
    for i in range(len(x)):
        total += trainer.observe(x[i], y[i])
    return total / len(x)


def _update_loop(trainer, x, y, state):
    total = 0.0
    for i in range(len(x)):
        total += trainer.update(x[i], y[i], None, state)
    return total / len(x)


_compiled = functools.cache(numba.njit)


def _called_from(caller, loop, *arrays):
    """The loop and its arrays. Python gets lists of rows, so that NumPy's slicing is not timed."""
    return (_compiled(loop), *arrays) if caller == "@njit" else (loop, *map(list, arrays))


def step(case, caller):
    net = case.network()
    loop, x = _called_from(caller, _step_loop, samples(case))
    out = np.empty(net.outputs, np.float32)
    state = net.initial_state() if case.recurrent else None
    return lambda: loop(net, x, out, state)


def jacobian(case):
    net, rows = case.network(), list(samples(case))
    out = np.empty((net.outputs, net.inputs), np.float32)

    def run():
        for row in rows:
            net.jacobian(row, out)

    return run


def observe(case, caller):
    trainer = case.trainer()
    loop, x, y = _called_from(caller, _observe_loop, *(a.reshape(-1, a.shape[-1]) for a in case.data()))
    return lambda: loop(trainer, x, y)


def update(case, caller):
    trainer = case.trainer()
    loop, x, y = _called_from(caller, _update_loop, *map(case.batches, case.data()))
    return lambda: loop(trainer, x, y, trainer.network.initial_state(case.batch) if case.recurrent else None)


ONLINE = {"observe": observe, "update": update}


def first_job_seconds(cache_folder):
    """How long a new process takes to import fastbp, fit and predict, with this folder as its cache."""
    start = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_folder}
    subprocess.run([sys.executable, "-c", FIRST_JOB], env=environment, check=True)
    return time.perf_counter() - start

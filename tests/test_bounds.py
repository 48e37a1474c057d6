"""Kernels touch no byte beyond the caller's arrays: each lies hard against a page that would end the process."""

import ctypes
import mmap
import random
import signal
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb
from fastbp._native.target import PRECISIONS

from .helpers import CELLS, DTYPES, random_network
from .processes import ROOT, run_python

CASES = 250
ROWS = [*range(1, 10), 15, 16, 17, 63, 64, 65, 127, 128, 129, 257]  # round tiles, groups and blocks
PAGE, PROT_NONE = mmap.PAGESIZE, 0


def guarded(array, at_end, backwards=False):
    """A copy whose first or last byte is next to a guard page. `backwards` gives it a negative stride."""
    size = -(-max(array.nbytes, 1) // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
    for guard in (memory[:PAGE], memory[-PAGE:]):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(PAGE), PROT_NONE)
    start = PAGE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy = copy[..., ::-1] if backwards else copy
    copy[...] = array
    return copy


def draw_case(rng, dtype, recurrent):
    """A network, its trainer's settings, and the data's leading axes or its sequences' lengths."""
    lanes, panel = PRECISIONS[dtype].lanes, PRECISIONS[dtype].panel
    widths = [1, 1, 2, 3, *(edge + step for edge in (lanes, 2 * lanes, panel) for step in (-1, 0, 1)), 97]
    inputs, hidden, outputs = rng.choices(widths, k=3)
    first = rng.choice([*CELLS.values()])(hidden) if recurrent else fb.Dense(hidden, "tanh")
    last = fb.Dense(outputs + 1, "softmax") if rng.random() < 0.25 else fb.Dense(outputs)
    readout = "last" if recurrent and rng.random() < 0.25 else "all"
    net = random_network(inputs, [first, last], dtype, readout=readout)
    if rng.random() < 0.5:
        net.scaling = fb.Scaling(0.1, 2, *((0.2, 3) if last.activation == "identity" else (0, 1)))
    settings = {"batch_size": rng.choice(ROWS), "threads": rng.choice([1, 1, 1, 3]), "seed": 0}
    if not recurrent:
        return net, settings, (rng.choice(ROWS),)
    if readout == "all":
        settings["bptt"] = rng.choice([None, fb.Chunks(4), fb.Sliding(5, 3), fb.Windows(4)])
    count, steps = rng.choice(ROWS[:12]), rng.choice(ROWS[:12])
    return net, settings, rng.choice([(rng.choice(ROWS),), (count, steps), rng.choices(ROWS[:12], k=count)])


def results_of_every_call(net, settings, shape, seed, place):
    """`place` puts each array in memory."""
    rng, is_ragged = np.random.default_rng(seed), isinstance(shape, list)
    batch = (len(shape),) if is_ragged else shape[:-1]
    x_type, y_type, other_type = rng.choice(DTYPES, 3)
    has_labels = net.layers[-1].activation == "softmax" and rng.random() < 0.5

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

    net, threads = net.copy(), settings["threads"]
    trainer = fb.Trainer(net, **settings)
    x, y = per_step(lambda axes: numbers((*axes, net.inputs), x_type)), per_output(targets)
    weight = [None, per_step(numbers), numbers(batch or shape)][rng.integers(3)]
    out, state = per_output(lambda axes: numbers((*axes, net.outputs))), numbers((*batch, net.state_size))
    start = None if isinstance(trainer.bptt, fb.Windows) else state
    results = [trainer.fit(x, y, epochs=1, sample_weight=weight, initial_state=start).loss]
    results += [trainer.update(x, y, weight, state), *trainer.gradient(x, y, weight, state)]
    results += [trainer.evaluate(x, y, weight, state), *net.predict(x, out, state, threads=threads), state]
    results.append(net.backward(x, out)[0])
    trainer.apply(numbers(net.parameter_count))

    x, out, state = numbers(net.inputs, x_type), numbers(net.outputs), numbers(net.state_size)
    slopes = numbers((net.outputs + net.state_size, net.inputs + net.state_size))
    results += [net.jacobian(x, slopes, state), net.step(x, out, state).copy(), state]
    if not net.state_size or isinstance(trainer.bptt, fb.Chunks | fb.Sliding):
        results += [trainer.observe(x, targets(()), out) for _ in range(6)]
    return np.concatenate([*results, out, net.get_parameters()], axis=None)


def check_cases(dtype, kind):
    rng = random.Random(f"{dtype} {kind}")
    for seed in range(CASES):
        net, settings, shape = draw_case(rng, dtype, kind == "recurrent")
        backwards = rng.random() < 0.25 and not isinstance(shape, list)
        print(seed, repr(net), settings, shape, backwards, flush=True)  # the last line names the case that crashed
        at_start, at_end = (
            results_of_every_call(
                net, settings, shape, seed, lambda one, e=end, b=backwards: guarded(one, e, b and one.ndim)
            )
            for end in (False, True)
        )
        assert np.isfinite(at_start).all()
        assert_array_equal(at_start, at_end)


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_call_reaches_beyond_its_arrays(dtype, kind):
    assert len(run_python("-m", __name__, dtype, kind, cwd=ROOT).splitlines()) == CASES


OVERRUN = """
import resource, numpy as np, fastbp as fb
from tests.test_bounds import guarded

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
fb.MLP([4, 1]).step(np.lib.stride_tricks.as_strided(guarded(np.ones(3), at_end=True), (4,)))
"""


def test_the_guard_catches_a_read_of_one_number_too_many():
    run_python("-c", OVERRUN, cwd=ROOT, status=-(signal.SIGBUS if sys.platform == "darwin" else signal.SIGSEGV))


if __name__ == "__main__":
    check_cases(*sys.argv[1:])

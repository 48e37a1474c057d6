"""Kernels touch no byte beyond any buffer, the caller's or fastbp's own, and use none that they have not set.

Each case runs twice in a child process: with a guard page before every buffer and one poison in all unset memory,
then with the guard after it and another poison. The results must be the same.
"""

import functools
import gc
import hashlib
import random
import resource
import signal
import sys

import numpy as np
import pytest

from .bounds_cases import FAMILIES, results_of_every_call
from .guard_pages import CORRUPTED, Guards
from .guarded_fastbp import guard_everything
from .helpers import DTYPES
from .processes import ROOT, run_python

# NaN survives a product with zero, and a large number survives a comparison.
NAN_BYTE, LARGE_BYTE = 0xFF, 0x47
BAD_ACCESS = -(signal.SIGBUS if sys.platform == "darwin" else signal.SIGSEGV)


def digests_of_cases(guards, dtype, salt):
    for family, count in FAMILIES.items():
        rng = random.Random(f"{dtype} {family.__name__} {salt}")
        for seed in range(count):
            case = family(rng, dtype)
            backwards = rng.random() < 0.25 and not isinstance(case.shape, list)
            print(family.__name__, seed, case, backwards, flush=True)  # the last line names the case that failed
            results = results_of_every_call(case, dtype, seed, functools.partial(guards.copy, backwards=backwards))
            assert np.isfinite(results).all()
            guards.forget_closed()
            yield hashlib.sha256(results).digest()


def check_cases(dtype, salt=""):
    """`python -m tests.test_bounds float32 anything` draws other cases."""
    guards, expected = Guards(), {}
    unfreed = guard_everything(guards)
    for guards.at_end, guards.poison in ((False, NAN_BYTE), (True, LARGE_BYTE)):
        for number, digest in enumerate(digests_of_cases(guards, dtype, salt)):
            assert expected.setdefault(number, digest) == digest, "the result depends on memory that was never set"
        gc.collect()  # so that no plan, with its buffers, is shared with the next round
        assert not unfreed
        for region in guards.open.copy().values():
            region.check_margins()


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_call_reaches_beyond_a_buffer_or_uses_unset_memory(dtype):
    assert len(run_python("-m", __name__, dtype, cwd=ROOT).splitlines()) == 2 * sum(FAMILIES.values())


PRELUDE = """
import resource, numpy as np, fastbp as fb
from tests import guarded_fastbp as guarded
from tests.guard_pages import Guards

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guards, x = Guards(), np.ones((9, 40))
guards.at_end = True

def give_too_little():
    reserve = guards.reserve
    guards.reserve = lambda size, alignment: reserve(size // 8, alignment)
"""
PLANTED_FAULTS = {
    "one input too many": (
        "fb.MLP([4, 1]).step(np.lib.stride_tricks.as_strided(guards.copy(np.ones(3)), (4,)))",
        BAD_ACCESS,
    ),
    "too little heap": ("guarded.guard_heap(guards); give_too_little(); fb.MLP([40, 40]).predict(x)", BAD_ACCESS),
    "too little stack": ("guarded.guard_stack(guards); give_too_little(); fb.MLP([40, 40]).step(x[0])", BAD_ACCESS),
    "weights a line too early": (
        "guarded.guard_arrays(guards); guards.at_end = False; net = fb.MLP([40, 40])\n"
        "net._model.weights -= 64; net.step(x[0])",
        BAD_ACCESS,
    ),
    "freed weights": (
        "guarded.guard_arrays(guards); net = fb.MLP([40, 40]); net._weights = None; net.step(x[0])",
        BAD_ACCESS,
    ),
    "a write into a margin": (
        "fb.MLP([40, 4]).step(x[0], np.lib.stride_tricks.as_strided(guards.empty(3, float, alignment=64), (4,)))",
        CORRUPTED,
    ),
}


@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_the_guards_catch_a_planted_fault(fault):
    program, status = PLANTED_FAULTS[fault]
    run_python("-c", PRELUDE + program, cwd=ROOT, status=status)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    check_cases(*sys.argv[1:])

"""The sweep: random cases, ranked by fastbp's speed over that of the fastest peer."""

import functools
import math
import statistics
import warnings
from typing import NamedTuple

import jax
from sklearn.neural_network import MLPClassifier, MLPRegressor
from tqdm import tqdm

import fastbp as fb
from fastbp.sklearn import Classifier, Regressor

from ..benchmarks import workloads
from ..benchmarks.case import Case
from . import layout, peer_jax, peer_numpy, random_cases, sides
from .tables import figure, loss_cell, print_table
from .timing import BLAS_PAUSE_SECONDS, Side, race

ROUNDS = 3
LOSS_TOLERANCE = 0.02
PREDICT_SECONDS, MOST_REPEATS = 0.01, 100
TORCH_FLOPS = 5e6  # in one update. Below this, PyTorch's cost for each operation loses to a scan

# The rule: of the cases up to NARROW wide, MOST are FAST times the peer or NEAR_PEAK; none is slower than a peer.
NARROW, MOST, FAST, NEAR_PEAK = 128, 0.9, 2, 0.8

_peak_flops = functools.cache(peer_numpy.peak_flops)


class Result(NamedTuple):
    name: str
    case: Case
    ours: Side
    peer: Side
    share: float  # of a large product's arithmetic

    @property
    def ratio(self):
        return self.peer.seconds / self.ours.seconds

    @property
    def disagrees(self):
        """Each side draws its own random batches, so only the others must reach the same loss."""
        is_random = layout.is_random(self.case) or "estimator" in self.name
        return not is_random and not math.isclose(self.ours.result, self.peer.result, rel_tol=LOSS_TOLERANCE)


def _race(run, peers, repeats=1):
    ours = Side("fastbp", run)
    for side in (ours, *peers):
        side.repeats = repeats
    return ours, min(race([ours], peers, ROUNDS).values(), key=lambda peer: peer.seconds)


def _training_peers(case, in_jax=peer_jax.fit):
    return sides.training(case, case.flops > TORCH_FLOPS or case.kind == "LSTM", in_jax)


def _fit(case, caller):
    return _race(workloads.fit(case), _training_peers(case))


def _update(case, caller):
    in_jax = peer_jax.update if caller == "Python" else peer_jax.fit
    return _race(workloads.update(case, caller), _training_peers(case, in_jax))


def _observe(case, caller):
    return _race(workloads.observe(case, caller), [Side("JAX", peer_jax.observe(case))])


def _fit_many(case, caller):
    return _race(workloads.fit_many(case), [Side("JAX", peer_jax.fit_many(case))])


def _predict(case, caller):
    repeats = min(math.ceil(PREDICT_SECONDS / random_cases.update_seconds("predict", case)), MOST_REPEATS)
    ours, peer = _race(workloads.predict(case), list(sides.predicting(case)), repeats)
    sides.score_predictions(case, ours, [peer])
    return ours, peer


def _step(case, caller):
    x, y = layout.rows(case)
    peers = [Side("NumPy", peer_numpy.step(case, x), BLAS_PAUSE_SECONDS)]
    if caller == "@njit":
        peers.append(Side("JAX", peer_jax.step(case, x)))
    pair = _race(workloads.step(case, caller, x), peers)
    for side in pair:
        side.result = sides.squared_error(y[-1:], side.result)
    return pair


def _estimator(case, caller):
    peer = Side("scikit-learn", workloads.estimator(case, MLPRegressor, MLPClassifier), BLAS_PAUSE_SECONDS)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # too few epochs, or too many classes
        pair = _race(workloads.estimator(case, Regressor, Classifier), [peer])
    x, y = case.data()
    for side in pair:
        if case.loss == "cross_entropy":
            side.result = sides.squared_error(side.result.classes_.searchsorted(y), side.result.predict_proba(x))
        else:
            side.result = sides.squared_error(y, side.result.predict(x))
    return pair


RACES = {
    "fit": _fit,
    "update": _update,
    "observe": _observe,
    "fit_many": _fit_many,
    "predict": _predict,
    "step": _step,
    "estimator": _estimator,
}


def _flops(method, case):
    """Matrix arithmetic in one run, without padding."""
    filled = case.lengths.sum() / math.prod(case.shape)
    if method in ("predict", "step"):
        return case.forward_flops * case.updates * filled
    repeats = workloads.ESTIMATOR_EPOCHS if method == "estimator" else case.members
    return case.flops * case.updates * filled * repeats


def _results(wanted, seed, count):
    for number in tqdm(range(count), "sweep", leave=False, disable=None):
        call, case = random_cases.draw(seed, number)
        if not wanted(name := f"#{number}: {call}, {case}"):
            continue
        method, _, caller = call.partition(" from ")
        try:
            with peer_jax.precision(case):
                ours, peer = RACES[method](case, caller)
        except fb.DivergenceError as error:
            print(f"\nLeft out {name}: {error}")
            continue
        ours.run = peer.run = None  # frees the data
        jax.clear_caches()
        yield Result(name, case, ours, peer, _flops(method, case) / ours.seconds / _peak_flops(case.dtype))


def _row(result):
    return {
        "Case": result.name,
        "Updates": f"{result.case.updates:,}",
        "fastbp": figure(result.ours.seconds * 1e3),
        "Peer": f"{figure(result.peer.seconds * 1e3)} {result.peer.name}",
        "Ratio": f"{figure(result.ratio)}×",
        "Share of peak": f"{result.share:.0%}",
        **loss_cell(result.ours, result.peer),
    }


def _print_summary(results):
    print(f"\nMedian ratio: {figure(statistics.median(result.ratio for result in results))}×. The worst:\n")
    for result in results[:5]:
        print(f"- {figure(result.ratio)}× {result.peer.name}, {result.name}")
    for result in results:
        if result.disagrees:
            print(f"\n**The losses differ** in {result.name}")
    narrow = [result for result in results if max(result.case.sizes) <= NARROW]
    good = sum(result.ratio >= FAST or result.share >= NEAR_PEAK for result in narrow)
    slower = sum(result.ratio < 1 for result in results)
    holds = good >= MOST * len(narrow) and not slower
    print(
        f"\nUp to {NARROW} wide, {good} of {len(narrow)} cases are {FAST}× the fastest peer or at {NEAR_PEAK:.0%} of "
        f"peak; the rule asks for {MOST:.0%}. At any width, {slower} of {len(results)} are slower than a peer; "
        f"it allows none. The rule {'holds' if holds else '**does not hold**'}."
    )


def sweep(wanted, seed, count):
    results = sorted(_results(wanted, seed, count), key=lambda result: result.ratio)
    print_table(f"Random cases of seed {seed}, the worst first: ms per run", map(_row, results))
    if results:
        _print_summary(results)

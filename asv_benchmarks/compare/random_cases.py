"""Cases drawn at random, with their work bounded. A case depends only on the seed and its own number."""

import math
from dataclasses import replace
from random import Random

from ..benchmarks.case import GATES, MOMENTA, Case
from ..benchmarks.workloads import ESTIMATOR_EPOCHS

# Each call, and its share of the cases.
CALLS = {
    "fit": 9,
    "update from Python": 1,
    "update from @njit": 1,
    "observe from @njit": 2,
    "predict": 3,
    "step from Python": 1,
    "step from @njit": 1,
    "fit_many": 2,
    "estimator": 1,
}
ACTIVATIONS = ("tanh", "relu", "sigmoid", "leaky_relu", "softplus", "silu", "sin", "identity")
LOSSES = ("mse", "sse", "mae", "huber", "binary_cross_entropy", "cross_entropy")
RUN_SECONDS = (0.003, 0.06)  # a peer's, roughly; the short runs show what a call costs by itself
LONGEST_UPDATE_SECONDS = 0.15


def _logarithmic(random, low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _size(random, low, high):
    """Uniform in its logarithm. One in three is a power of two, as users like them and caches do not."""
    size = _logarithmic(random, low, high)
    return max(low, 2 ** round(math.log2(size))) if random.random() < 1 / 3 else round(size)


def _coin(random, chance=0.5):
    return random.random() < chance


def _network(random, call):
    is_estimator = call == "estimator"
    layers = random.randint(1 + is_estimator, 6)
    loss = random.choice(("mse", "cross_entropy") if is_estimator else LOSSES)
    width = _size(random, 1, 512)
    hidden = [width if _coin(random) else _size(random, 1, 512) for _ in range(layers - 1)]
    outputs = _size(random, 2 if loss == "cross_entropy" else 1, 512 if _coin(random, 0.2) else 16)
    activation = random.choice(ACTIVATIONS[:2] if is_estimator else ACTIVATIONS)
    case = Case(activation, (_size(random, 1, 512), *hidden, outputs), _size(random, 1, 10_000), loss=loss)
    if hidden and not is_estimator and _coin(random):
        cells = min(random.choice((1, 1, 2, 3)), len(hidden))
        head = activation if cells < len(hidden) else Case.head
        case = replace(case, kind=random.choice(list(GATES)), length=_size(random, 5, 5_000), cells=cells, head=head)
    precision = random.choice(({}, {}, {"dtype": "float64"}, {"float64_data": not is_estimator}))
    return replace(case, scaled=_coin(random, 0.3) and not is_estimator, **precision)


def _settings(random, call, case):
    """Only those that mean something to this call."""
    method, settings = call.split()[0], {}
    if method in ("fit", "fit_many", "update", "observe"):
        settings["optimizer"] = random.choice(("Adam", "Adam", *MOMENTA))
    if method in ("fit", "fit_many"):
        settings |= {"shuffled": _coin(random), "validated": _coin(random, 0.3)}
    if method in ("fit", "fit_many", "estimator"):
        settings["weighted"] = _coin(random, 0.3)
    if method == "fit_many":
        settings["members"] = _size(random, 2, 256)
    if method == "step":
        return {"batch": 1, "length": 1}
    if case.recurrent and method == "observe":
        settings |= {"batch": 1, "bptt": random.choice(("Chunks", "Sliding"))}
    if case.recurrent and method in ("fit", "fit_many"):
        settings["bptt"] = random.choice(("whole", "Chunks", "Sliding", "Windows"))
    if settings.get("bptt") == "Sliding":
        settings["stride"] = min(_size(random, 1, case.length), case.length)
    if case.recurrent and method in ("fit", "fit_many", "predict"):
        settings["ragged"] = settings.get("bptt", "whole") in ("whole", "Chunks") and case.batch > 1 and _coin(random)
    return settings


def update_seconds(call, case):
    """A rough model of the fastest peer: products, work on each unit and weight, and a cost for each operation."""
    units = sum(case.sizes) + GATES.get(case.kind, 0) * sum(case.cell_sizes)
    arithmetic = case.flops / 40e9 + case.batch * case.length * units * 3e-9 + sum(case.matrices) * 2e-9
    seconds = arithmetic * case.members * (1 + (case.data_dtype == "float64")) + case.length * len(case.sizes) * 1e-6
    if call == "estimator":
        return (2 * seconds + len(case.sizes) * 5e-5) * ESTIMATOR_EPOCHS
    return seconds / (3 if call.startswith(("predict", "step")) else 1) + 5e-5 * call.endswith("Python")


def draw(seed, number):
    """A call, and a case for it."""
    random = Random(f"{seed}/{number}")
    (call,) = random.choices(list(CALLS), list(CALLS.values()))
    while True:
        case = _network(random, call)
        case = replace(case, **_settings(random, call, case))
        if (seconds := update_seconds(call, case)) <= LONGEST_UPDATE_SECONDS:
            break
    updates = max(round(_logarithmic(random, *RUN_SECONDS) / seconds), 1)
    return call, replace(case, updates=1 if call == "predict" else updates)

"""The comparison's tables. `__main__` runs this module in a process pinned to the chosen cores."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version

from ..benchmarks import cases, workloads
from . import peer_jax, peer_numpy, peer_scipy, peer_sklearn, sides
from .sweep import sweep
from .tables import figure, loss_cell, print_table, speed_cells, verdict
from .timing import BLAS_PAUSE_SECONDS, Side, race

CORES = len(os.sched_getaffinity(0))


def _training_rows(wanted):
    peak = None
    for case, targets in cases.TRAINING.items():
        if not wanted(case):
            continue
        peak = peak or peer_numpy.peak_flops()
        ours = Side("fastbp", workloads.fit(case))
        others = sides.training(case)
        if not case.recurrent:
            others.append(Side("scikit-learn", peer_sklearn.fit(case), BLAS_PAUSE_SECONDS))
        peers, names = race([ours], others), ("JAX", "PyTorch", "scikit-learn")
        flops = case.flops * case.updates / ours.seconds
        yield {
            "Network": str(case),
            **speed_cells(ours, peers, names, 1e6 / case.updates, targets[CORES - 1]),
            **loss_cell(ours, *(peers[name] for name in names if name in peers)),
            "GFLOP/s": figure(flops / 1e9),
            f"Share of NumPy's {peak / 1e9:.0f}": f"{flops / peak:.0%}",
        }


def training(wanted):
    print_table("Training: µs per update", _training_rows(wanted))


def _per_sample_rows(wanted):
    rows = list(workloads.samples(cases.SMALL))

    def cells(name, ours, peer, target):
        peers = race([ours], [peer])
        return {"Call": name, **speed_cells(ours, peers, ("NumPy", "JAX"), 1e6 / workloads.CALLS, target)}

    for (case, caller), target in cases.STEP.items():
        if wanted(name := f"step from {caller}, {case.network_name}"):
            ours = Side("fastbp", workloads.step(case, caller))
            yield cells(name, ours, Side("NumPy", peer_numpy.three_layers(cases.SMALL, rows)), target)
    for case, target in cases.JACOBIAN.items():
        if wanted(name := f"jacobian from Python, {case.network_name}"):
            ours = Side("fastbp", workloads.jacobian(case))
            yield cells(name, ours, Side("JAX", peer_jax.jacobian(case, rows)), target)


def _online_rows(wanted):
    for (method, case), limit in cases.ONLINE.items():
        if not wanted(name := f"{method}, {case}"):
            continue
        fit = Side("fit", workloads.fit(case))
        callers = [Side(caller, workloads.ONLINE[method](case, caller)) for caller in ("@njit", "Python")]
        race(callers, [fit])
        calls = case.updates * (case.batch * case.length if method == "observe" else 1)
        for side, extra in zip(callers, (0, calls * cases.PYTHON_CALL_SECONDS), strict=True):
            ratio, allowed = side.seconds / fit.seconds, limit + extra / fit.seconds
            yield {
                "Call": name,
                "From": side.name,
                "Time": figure(side.seconds * 1e6 / case.updates),
                "In fit": figure(fit.seconds * 1e6 / case.updates),
                "Cost": f"{figure(ratio)}×",
                "At most": f"{figure(allowed)}×",
                **verdict(ratio <= allowed),
                **loss_cell(side, fit),
            }


def calls(wanted):
    title = f"One sample: µs per call (NumPy runs {cases.SMALL.network_name} in every row)"
    print_table(title, _per_sample_rows(wanted))
    print_table("Online learning: µs per update", _online_rows(wanted))


def _predict_rows(wanted):
    names = ("NumPy", "JAX", "PyTorch", "ONNX Runtime")
    for case, target in cases.PREDICT.items():
        if not wanted(case):
            continue
        ours = Side("fastbp", workloads.predict(case))
        peers = race([ours], list(sides.predicting(case)))
        sides.score_predictions(case, ours, peers.values())
        yield {
            "Network": str(case),
            **speed_cells(ours, peers, names, 1e3, target),
            **loss_cell(ours, *(peers[name] for name in names)),
        }


def predict(wanted):
    print_table("Prediction: ms per call", _predict_rows(wanted))


def _population_rows(wanted):
    for case, target in cases.POPULATION.items():
        if wanted(case):
            ours, peer = Side("fastbp", workloads.fit_many(case)), Side("JAX vmap", peer_jax.fit_many(case))
            peers = race([ours], [peer])
            scale = 1e6 / (case.updates * case.members)
            yield {
                "Networks": str(case),
                **speed_cells(ours, peers, peers, scale, target),
                **loss_cell(ours, peer),
            }


def population(wanted):
    print_table("Populations: µs per member's update", _population_rows(wanted))


def _optimizer_rows(wanted):
    for case, (goal, target) in cases.OPTIMIZERS.items():
        if not wanted(case):
            continue
        ours = Side("fastbp", workloads.fit_to_loss(case, goal))
        with peer_jax.precision(case):
            if case.optimizer == "LBFGS":
                name, runs = "scikit-learn", [peer_scipy.lbfgs(case, goal)]
            else:
                name, runs = "SciPy", [peer_scipy.levenberg_marquardt(case, goal, v) for v in peer_scipy.VARIANTS]
            peers = race([ours], [Side(name, run, BLAS_PAUSE_SECONDS) for run in runs])
        cells = speed_cells(ours, peers, ("scikit-learn", "SciPy"), 1e3, target)
        if ours.result > goal:
            cells |= verdict(False)
        yield {"Problem": str(case), "Loss to reach": f"{goal:g}", **cells, **loss_cell(ours, peers[name])}


def optimizers(wanted):
    print_table("Second-order optimisers: ms to the same loss, from the same weights", _optimizer_rows(wanted))


def _startup_rows(wanted):
    def cells(name, seconds, limit):
        return {
            "Job": name,
            "Time": figure(seconds * 1e3),
            "At most": figure(limit * 1e3),
            **verdict(seconds <= limit),
        }

    cold, warm = (f"new process, fit and predict, {cache} cache" for cache in ("cold", "warm"))
    if wanted(cold) or wanted(warm):
        with tempfile.TemporaryDirectory() as cache:
            yield cells(cold, workloads.first_job_seconds(cache), cases.COLD_START_SECONDS)
            seconds = min(workloads.first_job_seconds(cache) for _ in range(5))
            yield cells(warm, seconds, cases.WARM_START_SECONDS)
    if wanted(name := f"build a network and trainer, {cases.SMALL_BATCHED.network_name}"):
        seconds = min(timeit.repeat(cases.SMALL_BATCHED.trainer, number=100)) / 100
        yield cells(name, seconds, cases.BUILD_SECONDS)


def startup(wanted):
    print_table("Start-up: ms", _startup_rows(wanted))


@contextmanager
def _two_busy_processes():
    # They inherit our cores, and end by themselves if we are killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with ExitStack() as stack:
        for _ in range(2):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def _busy_rows(wanted):
    epochs = 5  # a run must span many of the scheduler's time slices
    for case in filter(wanted, cases.BUSY):
        default = Side("Default threads", workloads.fit(case, None, epochs))
        single = Side("threads=1", workloads.fit(case, 1, epochs))
        with _two_busy_processes():
            race([default], [single])
        # Here the interference is the subject, so a side's luckiest run would hide it.
        times = {s.name: statistics.median(s.times) * 1e6 / (epochs * case.updates) for s in (default, single)}
        yield {
            "Network": str(case),
            **{name: figure(time) for name, time in times.items()},
            "Cost": f"{figure(times[default.name] / times[single.name])}×",
            **loss_cell(default, single),
        }


def busy(wanted):
    if CORES == 1:
        print("\nThe busy section needs two cores: on one, the default is a single thread.")
    else:
        print_table("Beside two busy processes: median µs per update", _busy_rows(wanted))


def main(only, seed, count, *sections):
    libraries = ("numba", "numpy", "jax", "torch", "scikit-learn", "scipy", "onnxruntime")
    print(f"\n## {('One core', 'Two cores')[CORES - 1]}\n")
    print(", ".join(f"{library} {version(library)}" for library in libraries))
    functions = globals() | {"sweep": partial(sweep, seed=int(seed), count=int(count))}
    for section in sections:
        functions[section](lambda name: only.lower() in str(name).lower())


if __name__ == "__main__":
    main(*sys.argv[1:])

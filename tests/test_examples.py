"""Each example that makes its own data runs as a user would run it, and learns."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec

import numpy as np
import pytest

from .processes import ROOT, run_python

NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"

# What each prints before a figure, and the range of figures that shows success.
FIGURES = {
    "quickstart": {"test RMSE:": (0, 2)},
    "sigmoid_333": {"; error": (0, 1.05e-3)},
    "temporal_xor": {"accuracy on new bits:": (99, 100)},
    "classify_sequences": {"test accuracy:": (90, 100)},
    "forecast_chaos": {"one-step RMSE:": (0, 0.2), "on track for": (20, 200)},
    "adaptive_control": {"between them:": (0, 1e-6), "always learning:": (0, 0.15), "after a fifth:": (0.3, 2)},
    "pde_closure": {"between them:": (0, 1e-3), "resolved closure:": (0, 0.1)},
    "solve_ivp": {"from NumPy's path:": (0, 1e-3), "error of the slopes:": (0, 1)},
}


def figure_after(label, output):
    found = re.search(rf"{re.escape(label)} ({NUMBER})", output)
    assert found, f"no {label!r} in:\n{output}"
    return float(found[1])


@pytest.mark.parametrize("name", FIGURES)
def test_an_example_learns(name, tmp_path):
    script = ROOT / "examples" / f"{name}.py"
    output = run_python(script, cwd=tmp_path)
    for label, (lowest, highest) in FIGURES[name].items():
        assert lowest <= figure_after(label, output) <= highest, output
    assert (tmp_path / f"{name}.png").exists() == ("savefig" in script.read_text())


def test_two_mpi_ranks_learn_what_one_process_does(tmp_path):
    # An environment that was not activated has its mpiexec beside its Python, and not on the PATH.
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if not (mpiexec and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and mpiexec")

    def figures(*launcher):
        output = run_python(ROOT / "examples" / "mpi_training.py", cwd=tmp_path, launcher=launcher)
        return [figure_after(label, output) for label in ("ranks:", "first loss:", "final loss:", "parameter norm:")]

    one, two = figures(), figures(mpiexec, "-n", "2")
    assert (one[0], two[0]) == (1, 2)
    np.testing.assert_allclose(two[1:], one[1:], rtol=1e-6)
    assert one[2] < one[1] / 100

"""Running Python in a process of its own, on the fastbp that is under test."""

import os
import subprocess
import sys
from pathlib import Path

import fastbp

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fastbp.__file__).parent


def run_python(*arguments, cwd=None, launcher=(), status=0, **environment):
    """What it printed. The test fails, showing both streams, unless it ends with `status`."""
    environment = {**os.environ, "PYTHONPATH": PACKAGE.parent, "MPLBACKEND": "Agg", **environment}
    command = [*launcher, sys.executable, "-X", "faulthandler", *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout[-2000:]}\n{result.stderr[-6000:]}"
    return result.stdout

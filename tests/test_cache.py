"""The disk cache never serves stale or damaged code, and is never needed. `step` is the cheapest entry to compile."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from .processes import PACKAGE, run_python

RACERS = 8

STEP = """
import numba, numpy as np, fastbp as fb

net = fb.Network(1, [fb.Dense(1, "leaky_relu")], dtype="float64")
net.set_parameters([1, 0])
print(net.step([-100.0])[0])
"""

USER_FUNCTION = """
from fastbp._cpu.entries import NETWORK_ENTRIES

for name in NETWORK_ENTRIES.keys() - {"step"}:  # a handle would have them all compiled
    del NETWORK_ENTRIES[name]

@numba.njit(cache=True)
def simulate(net, out):
    net.step(-100.0, out)
    return out[0]

print(simulate(net, np.empty(1)), "hit" if simulate.stats.cache_hits else "miss")
"""


def entries_in(cache):
    """An entry that is written again is a new file."""
    return {path: path.stat().st_ino for path in cache.glob("fastbp/*/*")}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A cache that eight processes filled at once, and what they printed."""
    cache = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(RACERS) as pool:
        return cache, list(pool.map(lambda _: run_python("-c", STEP, NUMBA_CACHE_DIR=cache), range(RACERS)))


@pytest.fixture
def cache(raced, tmp_path):
    return shutil.copytree(raced[0], tmp_path / "cache")


def test_processes_that_share_a_cold_cache_leave_it_complete(raced, cache):
    assert raced[1] == ["-1.0\n"] * RACERS
    before = entries_in(cache)
    assert before and not any(path.suffix == ".tmp" for path in before)
    assert run_python("-c", STEP, NUMBA_CACHE_DIR=cache) == "-1.0\n"
    assert entries_in(cache) == before


def test_damaged_entries_are_compiled_again(cache):
    damages = [
        lambda stored: b"",
        lambda stored: stored[: len(stored) // 2],
        lambda stored: stored[:100] + bytes(len(stored) - 100),
    ]
    damaged = {}
    for path, damage in zip(sorted(entries_in(cache), key=lambda path: path.stat().st_size), damages, strict=False):
        path.write_bytes(damaged.setdefault(path, damage(path.read_bytes())))
    assert run_python("-c", STEP, NUMBA_CACHE_DIR=cache) == "-1.0\n"
    assert [path.read_bytes() != content for path, content in damaged.items()] == [True] * 3


def test_no_writable_folder_is_needed(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert run_python("-c", STEP, NUMBA_CACHE_DIR=tmp_path / "file" / "cache") == "-1.0\n"


def test_a_changed_source_file_invalidates_the_kernels_and_the_users_function(cache, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "site" / "fastbp", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "program.py").write_text(STEP + USER_FUNCTION)

    def run():
        environment = {"NUMBA_CACHE_DIR": cache, "PYTHONPATH": package.parent, "PYTHONDONTWRITEBYTECODE": "1"}
        return run_python("program.py", cwd=tmp_path, **environment).split()

    assert run() == ["-1.0", "-1.0", "miss"]
    assert run() == ["-1.0", "-1.0", "hit"]
    formulas = package / "_formulas" / "activations.py"
    formulas.write_text(formulas.read_text().replace("LEAK = 0.01", "LEAK = 0.25"))
    assert run() == ["-25.0", "-25.0", "miss"]

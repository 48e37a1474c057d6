"""Numba chooses between a GPU and its simulator at import, so whatever needs either runs in another process."""

import importlib.util
import re
import shutil
import sys

import pytest

import fastbp as fb
import fastbp.cuda

from ..processes import ROOT, run_python

needs_package = pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="numba-cuda is not installed")
WIDE_ARITHMETIC = re.compile(r"^\s*(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt|min|max|neg|abs)\b\S*\.f64.*", re.M)
SINE_REDUCTION = "0d3BF921FB54442D19"  # CUDA's own sinf and cosf reduce huge arguments by this constant


def python(*arguments, simulated=False):
    return run_python(*arguments, cwd=ROOT, NUMBA_ENABLE_CUDASIM=str(int(simulated)))


@pytest.fixture(scope="module")
def has_gpu():
    return python("-c", "import fastbp.cuda; print(fastbp.cuda.is_available())").strip() == "True"


@pytest.fixture(scope="module")
def cuda_compiler():
    if python("-c", "from numba.cuda.cudadrv import nvvm; print(nvvm.is_available())").strip() != "True":
        pytest.skip("the CUDA compiler library is not installed")


@needs_package
def test_on_a_gpu_or_in_the_simulator(has_gpu):
    assert " passed" in python("-m", "pytest", "-q", "tests/cuda/on_device.py", simulated=not has_gpu)


@needs_package
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_compiled_kernels_on_a_mock_driver(has_gpu, cuda_compiler):
    if has_gpu:
        pytest.skip("there is a card")
    options = ("-p", "tests.cuda.mock_driver", "-k", "not another_stream and not many_rows")
    assert " passed" in python("-m", "pytest", "-q", *options, "tests/cuda/on_device.py")


@needs_package
def test_particles_example(has_gpu):
    assert "largest difference" in python("-m", "examples.particles_cuda", "3", "2", simulated=not has_gpu)


@needs_package
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kernel_compiles_to_ptx(dtype, tmp_path, cuda_compiler):
    python("-m", "tests.cuda.compile_to_ptx", str(tmp_path), dtype)
    whole = {path.stem: path.read_text() for path in tmp_path.glob("*.ptx")}
    assert set(whole) == {"scan_values", "run_scripts", "run_tiles", "add_tiles", "finish_tiles", "user_kernel"}
    assert all(".target sm_90" in ptx and ".entry" in ptx for ptx in whole.values())
    assert not re.search(r"\bbar(rier)?\.", whole["user_kernel"])
    for name, ptx in whole.items():
        assert not re.search(r"\b(atom|red)\.(global|shared|add)", ptx), "atomics would make sums depend on timing"
        wide = WIDE_ARITHMETIC.findall((tmp_path / f"{name}.narrow").read_text())
        assert any(SINE_REDUCTION not in line for line in wide) == (dtype == "float64"), (name, wide[:5])


def test_importing_and_using_the_cpu_leave_cuda_alone():
    code = "import sys, fastbp.cuda; fastbp.Trainer(fastbp.MLP([1, 1])); print('numba.cuda' in sys.modules)"
    assert python("-c", code).strip() == "False"


def test_without_the_package_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    net = fb.MLP([1, 1])
    assert not fastbp.cuda.is_available()
    for use in (
        lambda: fb.Trainer(net, device="cuda"),
        lambda: net.predict([1.0], device="cuda"),
        lambda: fastbp.cuda.device_step(net),
    ):
        with pytest.raises(ImportError, match=r"fastbp\[cuda\]"):
            use()


@needs_package
def test_without_a_card_nothing_falls_back(has_gpu):
    if has_gpu:
        pytest.skip("there is a card")
    with pytest.raises(AssertionError, match=r"RuntimeError: .* no usable GPU"):
        python("-c", "import fastbp; fastbp.Trainer(fastbp.MLP([1, 1]), device='cuda')")


@pytest.mark.parametrize("optimizer", [fb.LBFGS(), fb.LevenbergMarquardt(), fb.Kalman()])
def test_other_optimizers_are_refused_by_name(optimizer):
    with pytest.raises(ValueError, match=f"cannot run {type(optimizer).__name__}"):
        fb.Trainer(fb.MLP([1, 1]), optimizer=optimizer, device="cuda")


@pytest.mark.parametrize(("kind", "members"), [("tanh", 3), ("GRU", 3)])
def test_the_gpu_benchmarks_peer_does_the_same_work(kind, members):
    pytest.importorskip("torch")
    code = f"""
from asv_benchmarks.benchmarks.gpu import Case, fit_on
from asv_benchmarks.compare.peer_torch_graph import fit
case = Case({kind!r}, (2, 5, 3), 4, length=6 if {kind == "GRU"} else 1, updates=3, members={members})
for run in (fit_on("cpu", case), fit(case)):
    print([run() for _ in range(10)][-1])
"""
    ours, peers = map(float, python("-c", code).split())
    assert ours == pytest.approx(peers, rel=1e-4)

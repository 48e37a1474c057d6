"""`to_c`, through the system's C and C++ compilers."""

import ctypes
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fastbp as fb

from .export_cases import ACTIVATIONS, activation_alone, clock_network, every_network, scaled_network
from .helpers import DTYPES, TOLERANCE, assert_close, random_data, random_state

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion", "-O2"]
COMPILERS = {"c": ["cc", "-std=c99"], "c++": ["c++", "-std=c++11"]}


def compile_in(folder, language, *arguments):
    if not shutil.which(COMPILERS[language][0]):
        pytest.skip(f"no {language} compiler")
    command = [*COMPILERS[language], *STRICT, "-x", language, *arguments, "-lm"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def compiled_step(net, folder, language="c"):
    fb.to_c(net, folder / "model.h")
    result = compile_in(folder, language, "-Dmodel_EXPORT", "-shared", "-fPIC", "model.h", "-o", f"{language}.so")
    assert result.returncode == 0, result.stderr
    function = ctypes.CDLL(str(folder / f"{language}.so")).model_step

    def step(x, state=None, out=None):
        out = np.empty(net.outputs) if out is None else out
        function(np.asarray(x, np.float64).ctypes, out.ctypes, None if state is None else state.ctypes)
        return out

    return step


@every_network
def test_matches_step_as_c_and_as_cpp(case, dtype, tmp_path):
    net = scaled_network(case, dtype)
    for language in COMPILERS:
        step = compiled_step(net, tmp_path, language)
        state, expected_state = (random_state(net).astype(np.float64) for _ in range(2))
        for x in random_data(net, (6,))[0]:
            expected = net.step(x, state=expected_state)
            assert_close(step(x, state if net.state_size else None), expected, TOLERANCE[dtype], floor=1)
            assert_close(state, expected_state, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "softmax"])
def test_tails_and_nan(activation, dtype, tmp_path):
    net, x = activation_alone(activation, dtype)
    step = compiled_step(net, tmp_path)
    np.testing.assert_allclose([step(row) for row in x], net.predict(x), TOLERANCE[dtype])


def test_scaling_is_in_float64_and_out_may_be_x(tmp_path):
    net, x = clock_network("float32"), np.array([1.7e9 + 7])
    expected = net.step(x)
    assert_close(compiled_step(net, tmp_path)(x, out=x), expected, 1e-5)


@pytest.mark.parametrize("language", COMPILERS)
def test_headers_share_a_program(language, tmp_path):
    plant, other = scaled_network("stack", "float64"), scaled_network("softmax", "float32")
    fb.to_c(plant, tmp_path / "plant.h", name="plant")
    fb.to_c(other, tmp_path / "*other.h", name="Plant")
    includes = '#include "plant.h"\n#include "*other.h"\n#include "plant.h"\n'
    (tmp_path / "unused.c").write_text(includes)
    (tmp_path / "main.c").write_text(
        includes + "#include <stdio.h>\nint main(void) {\n"
        "double x[plant_INPUTS] = {1, 2, 3}, out[plant_OUTPUTS], state[plant_STATE_SIZE] = {0};\n"
        'plant_step(x, out, state); printf("%.17g %.17g", out[0], out[1]); return 0; }\n'
    )
    result = compile_in(tmp_path, language, "main.c", "unused.c", "-o", "main")
    assert result.returncode == 0, result.stderr
    printed = subprocess.check_output([tmp_path / "main"], text=True)
    assert_close([*map(float, printed.split())], plant.step([1, 2, 3], state=plant.initial_state()), 1e-11)


def test_two_networks_of_one_name_do_not_compile(tmp_path):
    for seed in range(2):
        fb.to_c(fb.MLP([2, 2], seed=seed), tmp_path / f"{seed}.h")
    (tmp_path / "both.c").write_text('#include "0.h"\n#include "1.h"\n')
    assert "redefinition" in compile_in(tmp_path, "c", "-c", "both.c").stderr


@pytest.mark.parametrize("name", ["", "2fast", "my-model", "a b", "a\n", "a */", "naïve", "{name}", "double"])
def test_a_bad_name_is_refused_and_the_old_file_kept(name, tmp_path):
    (path := tmp_path / "model.h").write_text("old")
    with pytest.raises(ValueError, match="C identifier"):
        fb.to_c(fb.MLP([1, 1]), path, name)
    assert path.read_text() == "old"


def test_wrong_kinds_and_a_gain_beyond_the_dtype_are_refused(tmp_path):
    with pytest.raises(TypeError, match="name"):
        fb.to_c(fb.MLP([1, 1]), tmp_path / "model.h", None)
    with pytest.raises(TypeError, match="Network"):
        fb.to_c(tmp_path / "model.h", fb.MLP([1, 1]))
    with pytest.raises(ValueError, match="gain"):
        fb.to_c(fb.MLP([1, 1], gain=1e100), tmp_path / "model.h")
    assert not list(tmp_path.iterdir())


def test_only_to_c_works_without_the_optional_libraries(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(torch=None, onnx=None, sklearn=None)
        import fastbp as fb
        assert not [name for name in sys.modules if name.startswith("fastbp._interop.")]
        net = fb.MLP([1, 1])
        fb.to_c(net, sys.argv[1])
        for convert in (fb.from_torch, fb.to_torch, fb.from_sklearn, lambda net: fb.to_onnx(net, sys.argv[1])):
            try:
                convert(net)
            except ImportError as error:
                print(str(error).partition("pip install ")[2])
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.h"], text=True)
    assert printed.split() == ["torch", "torch", "scikit-learn", "onnx"]

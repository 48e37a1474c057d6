"""`to_onnx`, through the ONNX checker and ONNX Runtime."""

import numpy as np
import pytest

import fastbp as fb

from .export_cases import ACTIVATIONS, activation_alone, clock_network, every_network, scaled_network
from .helpers import DTYPES, TOLERANCE, assert_close, random_data, random_state

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def session_of(net, folder):
    fb.to_onnx(net, path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@every_network
def test_matches_predict_at_any_batch_and_length(case, dtype, tmp_path):
    net = scaled_network(case, dtype)
    session = session_of(net, tmp_path)
    for batch, time in [(1, 1), (4, 7), (0, 3)]:
        if net.state_size:
            x, state = random_data(net, (batch, time))[0], random_state(net, batch)
            y, next_state = session.run(["y", "next_state"], {"x": x, "state": state})
            expected = net.predict(x, state=state)
            assert_close(next_state, state, TOLERANCE[dtype])
        else:
            x = random_data(net, (batch,))[0]
            (y,), expected = session.run(None, {"x": x}), net.predict(x)
        assert y.dtype == dtype
        assert_close(y, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "softmax"])
def test_tails_and_nan(activation, dtype, tmp_path):
    net, x = activation_alone(activation, dtype)
    np.testing.assert_allclose(session_of(net, tmp_path).run(None, {"x": x})[0], net.predict(x), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
def test_scaling_is_in_float64(dtype, tmp_path):
    net, x = clock_network(dtype), np.array([[1.7e9], [1.7e9 + 128]], dtype)
    assert_close(session_of(net, tmp_path).run(None, {"x": x})[0], net.predict(x), TOLERANCE[dtype])


def test_the_runtime_does_not_round_scalars_that_it_could_fuse(tmp_path):
    net = fb.MLP([1, 1, 1], "identity", gain=0.1, dtype="float64", seed=0)
    net.scaling, x = fb.Scaling(0, 0.3, 0, 0.7), np.array([[1.1], [-2.3]])
    assert_close(session_of(net, tmp_path).run(None, {"x": x})[0], net.predict(x), 1e-14)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fb.to_onnx(fb.MLP([1, 1]), tmp_path / "absent" / "model.onnx")

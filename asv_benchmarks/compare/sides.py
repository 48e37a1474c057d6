"""The peers' entries for each kind of work: every way of doing it that could be the fastest."""

import jax
import numpy as np

from . import peer_jax, peer_numpy, peer_onnx, peer_torch
from .layout import time_first
from .timing import BLAS_PAUSE_SECONDS, Side

BLOCK_ROWS = 2_000  # few enough for a peer's activations to stay in the cache


def _hoisting_options(case):
    return (True, False) if case.recurrent else (False,)


def training(case, with_torch=True, in_jax=peer_jax.fit):
    sides = [Side("JAX", in_jax(case, hoist)) for hoist in _hoisting_options(case)]
    if with_torch and peer_torch.supports(case):
        sides.append(Side("PyTorch", peer_torch.fit(case)))
    return sides


def predicting(case):
    """Each peer on all the data at once and, for a dense network, in blocks of rows. Each returns a list."""
    x = time_first(case, case.data()[0])
    splits = [[x]]
    if not case.recurrent and len(x) > BLOCK_ROWS:
        splits.append(np.split(x, range(BLOCK_ROWS, len(x), BLOCK_ROWS)))
    optional = {"PyTorch": peer_torch, "ONNX Runtime": peer_onnx}
    numpy = peer_numpy.predictor(case)
    others = {name: peer.predictor(case) for name, peer in optional.items() if peer.supports(case)}
    for blocks in splits:
        yield Side("NumPy", lambda b=blocks: list(map(numpy, b)), BLAS_PAUSE_SECONDS)
        for name, function in others.items():
            yield Side(name, lambda f=function, b=blocks: list(map(f, b)))
        for hoist in _hoisting_options(case):
            function, on_device = peer_jax.predictor(case, hoist), jax.device_put(blocks)
            yield Side("JAX", lambda f=function, b=on_device: jax.block_until_ready(list(map(f, b))))


def squared_error(y, predicted):
    """The mean, against `y` or, where that holds class numbers, their one-hot rows."""
    y = y if y.dtype.kind == "f" else y[..., None] == np.arange(predicted.shape[-1])
    return np.mean((np.reshape(predicted, y.shape) - y) ** 2)


def score_predictions(case, ours, peers):
    """Replace each side's predictions by their error."""
    y = case.data()[1]
    for peer in peers:
        outputs = np.concatenate(peer.result).reshape(*case.shape[::-1], -1)
        peer.result = case.unpadded(time_first(case, outputs))
    join = np.concatenate if case.recurrent else np.asarray
    for side in (ours, *peers):
        side.result = squared_error(join(case.unpadded(y)), join(side.result))

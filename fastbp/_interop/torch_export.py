"""A network as a PyTorch module, made of `torch.nn`'s own modules wherever there is one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastbp._interop.torch_modules import ACTIVATIONS, Gain, Stack, Unrolled, UnrolledElman, nn, torch
from fastbp._layers import GRU, LSTM, Dense, Elman, Layer, Recurrent
from fastbp._network import Network


def module_of(net: Network) -> Any:
    arrays = iter(net.get_weights().values())
    layers = nn.Sequential(*(module for layer in net.layers for module in _modules(layer, arrays)))
    scaling = net.scaling
    is_scaled = any((part != idle).any() for part, idle in zip(scaling, (0, 1, 0, 1), strict=True))
    return Stack(layers, scaling, net.readout) if net.state_size or is_scaled else layers


def _built(kind: Any, sizes: tuple[int, int], arrays: dict[str, np.ndarray], **settings: Any) -> Any:
    module = kind(*sizes, device="meta", **settings)  # so that nothing is drawn from the user's random numbers
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, assign=True)
    return module


def _dense(layer: Dense, weight: np.ndarray, bias: np.ndarray) -> Iterator[Any]:
    yield _built(nn.Linear, (weight.shape[1], layer.units), {"weight": weight, "bias": bias})
    if layer.gain != 1:
        yield Gain(layer.gain)
    if layer.activation != "identity":
        kind, settings = ACTIVATIONS[layer.activation]
        yield kind(**settings)


def _modules(layer: Layer, arrays: Iterator[np.ndarray]) -> list[Any]:
    if isinstance(layer, Dense):
        return list(_dense(layer, next(arrays), next(arrays)))
    if isinstance(layer, Recurrent):
        f = nn.Sequential(*(module for link in layer.f for module in _modules(link, arrays)))
        return [Unrolled(f, layer.units, layer.residual)]

    weight_ih, weight_hh, bias = next(arrays), next(arrays), next(arrays)
    bias_hh, settings = np.zeros_like(bias), {}
    match layer:
        case GRU():
            kind, bias_hh[-layer.units :] = nn.GRU, next(arrays)
        case LSTM():
            kind = nn.LSTM
        case Elman(activation="tanh" | "relu"):
            kind, settings = nn.RNN, {"nonlinearity": layer.activation}
        case _:
            f = nn.Sequential(*_dense(Dense(layer.units, layer.activation), np.hstack([weight_hh, weight_ih]), bias))
            return [UnrolledElman(f, layer.units, residual=False)]
    named = {"weight_ih_l0": weight_ih, "weight_hh_l0": weight_hh, "bias_ih_l0": bias, "bias_hh_l0": bias_hh}
    return [_built(kind, (weight_ih.shape[1], layer.units), named, batch_first=True, **settings)]

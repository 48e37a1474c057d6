"""PyTorch modules as a network. What would not give the same results is refused."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastbp._interop.libraries import overridden
from fastbp._interop.torch_modules import ACTIVATIONS, Gain, Stack, Unrolled, UnrolledElman, nn, torch
from fastbp._layers import GRU, LSTM, Dense, Elman, Layer, Recurrent
from fastbp._network import Network
from fastbp._scaling import Scaling

_NAMES = {kind: name for name, (kind, _) in ACTIVATIONS.items()}
_LISTS = (nn.Sequential, nn.ModuleList)
_KINDS = (*_LISTS, nn.Linear, nn.RNN, nn.GRU, nn.LSTM, nn.Identity, nn.Dropout, Gain, Unrolled, Stack, *_NAMES)
_DTYPES = {torch.float32: "float32", torch.float64: "float64"}


class _Part(NamedTuple):
    inputs: int
    layer: Layer
    arrays: list[np.ndarray]  # in the order of `get_weights`


def network_of(modules: Any, readout: str | None) -> Network:
    scaling = None
    if isinstance(modules, Stack):
        _check_unaltered(modules)
        scaling = Scaling(*(_array(getattr(modules, name)) for name in Scaling._fields))
        modules, readout = modules.layers, modules.readout if readout is None else readout
    leaves = list(_leaves(modules))
    dtypes = {parameter.dtype for leaf in leaves for parameter in leaf.parameters()}
    if not dtypes:
        raise ValueError("there is nothing to convert: no Linear, RNN, GRU or LSTM")
    if len(dtypes) > 1 or not dtypes <= _DTYPES.keys():
        raise ValueError(f"the weights must be all float32 or all float64, not {', '.join(sorted(map(str, dtypes)))}")

    parts = _parts(leaves)
    layers = [part.layer for part in parts]
    net = Network(parts[0].inputs, layers, readout="all" if readout is None else readout, dtype=_DTYPES[dtypes.pop()])
    for leaf in leaves:
        units_axes = (-1, 2) if net.state_size and net.readout == "all" else (-1, 1, None)
        if isinstance(leaf, nn.Softmax) and leaf.dim not in units_axes:
            raise _refusal(leaf, f"dim={leaf.dim} is not the axis of the units; use dim=-1")
    net.set_weights(dict(zip(net.get_weights(), (array for part in parts for array in part.arrays), strict=True)))
    if scaling is not None:
        net.scaling = scaling
    return net


def _refusal(module: Any, reason: str) -> ValueError:
    return ValueError(f"cannot convert {type(module).__name__}: {reason}")


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy().astype(np.float64)


def _check_unaltered(module: Any) -> None:
    base = next((kind for kind in _KINDS if isinstance(module, kind)), None)
    if base is None and any(module.children()):
        raise _refusal(module, "it has its own forward; pass a list of its layers, in the order that it applies them")
    if base is None:
        raise _refusal(module, "fastbp has no such layer")
    if method := overridden(module, base, ("forward", "__call__", "run") if base is Stack else ("forward", "__call__")):
        raise _refusal(module, f"it has its own {method}")
    if module._forward_hooks or module._forward_pre_hooks:
        raise _refusal(module, "it has a forward hook, which may change its results")
    if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
        raise _refusal(module, "its weights are on the meta device, so they have no values")


def _leaves(module: Any) -> Iterator[Any]:
    """The modules that compute something, in order."""
    if not isinstance(module, list | tuple):
        if not isinstance(module, nn.Module):
            raise TypeError(f"from_torch takes a torch.nn.Module or a list of them, not {type(module).__name__}")
        _check_unaltered(module)
    if isinstance(module, (list, tuple, *_LISTS)):
        for child in module:
            yield from _leaves(child)
    elif isinstance(module, Stack):
        raise _refusal(module, "a result of to_torch has its own scaling, so convert it alone or pass its .layers")
    elif isinstance(module, nn.Dropout):
        _check_no_dropout(module, module.p)
    elif not isinstance(module, nn.Identity):
        yield module


def _check_no_dropout(module: Any, probability: float) -> None:
    if probability and module.training:
        raise _refusal(module, "dropout is random in training mode; call .eval() first")


def _parts(leaves: list[Any]) -> list[_Part]:
    weighted = [list(_weighted_parts(leaf)) for leaf in leaves]
    width = next(found[0].inputs for found in weighted if found)
    parts: list[_Part] = []
    for leaf, found in zip(leaves, weighted, strict=True):
        if found:
            if found[0].inputs != width:
                raise _refusal(leaf, f"it takes {found[0].inputs} inputs but is given {width}")
            parts += found
            width = found[-1].layer.units
            continue
        last = parts[-1].layer if parts else None
        if not isinstance(last, Dense) or last.activation != "identity":  # no sums to attach it to
            parts.append(_Part(width, last := Dense(width), [np.eye(width), np.zeros(width)]))
        change: Any = {"gain": last.gain * leaf.gain} if isinstance(leaf, Gain) else {"activation": _activation(leaf)}
        parts[-1] = parts[-1]._replace(layer=replace(last, **change))
    return parts


def _activation(module: Any) -> str:
    name = next(name for kind, name in _NAMES.items() if isinstance(module, kind))
    for setting, needed in ACTIVATIONS[name][1].items():
        value = getattr(module, setting)
        if setting in ("negative_slope", "beta") and value != needed:
            raise _refusal(module, f"{setting} is {value}, but fastbp's is {needed}")
        if setting == "threshold" and value < 20:  # PyTorch's default, where it is within 1e-10 of the true function
            raise _refusal(module, f"threshold is {value}, but must be at least 20")
    return name


def _weighted_parts(module: Any) -> Iterator[_Part]:
    if isinstance(module, nn.Linear):
        weight = _array(module.weight)
        bias = np.zeros(len(weight)) if module.bias is None else _array(module.bias)
        yield _Part(weight.shape[1], Dense(len(weight)), [weight, bias])
    elif isinstance(module, nn.RNNBase):
        yield from _rnn_parts(module)
    elif isinstance(module, Unrolled):
        f, units = _parts(list(_leaves(module.f))), module.hidden_size
        links: list[Any] = [part.layer for part in f]
        arrays = [array for part in f for array in part.arrays]
        layer: Layer = Recurrent(links, residual=module.residual)
        if isinstance(module, UnrolledElman) and layer == Recurrent([Dense(units, links[0].activation)]):
            layer, arrays = Elman(units, links[0].activation), [arrays[0][:, units:], arrays[0][:, :units], arrays[1]]
        yield _Part(f[0].inputs - units, layer, arrays)


def _rnn_parts(module: Any) -> Iterator[_Part]:
    if module.bidirectional:
        raise _refusal(module, "it is bidirectional")
    if module.proj_size:
        raise _refusal(module, f"it has a projection (proj_size={module.proj_size})")
    _check_no_dropout(module, module.dropout if module.num_layers > 1 else 0)
    units = module.hidden_size
    layer: Layer = Elman(units, "relu" if module.mode == "RNN_RELU" else "tanh")
    if not isinstance(module, nn.RNN):
        layer = GRU(units) if isinstance(module, nn.GRU) else LSTM(units)
    for depth in range(module.num_layers):
        weight_ih, weight_hh = (_array(getattr(module, f"weight_{side}_l{depth}")) for side in ("ih", "hh"))
        bias_ih, bias_hh = (
            _array(getattr(module, f"bias_{side}_l{depth}")) if module.bias else np.zeros(len(weight_ih))
            for side in ("ih", "hh")
        )
        biases = [bias_ih + bias_hh]
        if isinstance(layer, GRU):  # the candidate's hidden bias is inside the reset product, so it stays apart
            biases[0][-units:] = bias_ih[-units:]
            biases.append(bias_hh[-units:])
        yield _Part(weight_ih.shape[1], layer, [weight_ih, weight_hh, *biases])

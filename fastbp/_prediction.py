"""`predict` and `backward` on data in any form: what goes to the kernels, and what comes back."""

from typing import Any, TypeAlias

import numpy as np

from fastbp import _arrays, _faults
from fastbp._arrays import Given, in_place
from fastbp._cpu.entries import call
from fastbp._native import lists
from fastbp._native.lists import argument

Network: TypeAlias = Any  # `fastbp.Network`, whose module imports this one


def _empty_like_steps(x: Given, columns: int, dtype: np.dtype, described: Any = None) -> Given:
    """A row for each sample or step of x, in x's form."""
    if isinstance(x, list):
        return lists.empty_like_steps(argument(x) if described is None else described, columns, dtype)
    return np.empty((len(x), columns) if x.ndim == 2 else (*x.shape[: 2 if x.ndim == 3 else 1], columns), dtype)


def empty_prediction(network: Network, x: Given, described: Any = None) -> Given:
    dtype = _arrays.result_dtype(network._dtype, x)
    if network._readout == "all":
        return _empty_like_steps(x, network._model.outputs, dtype, described)
    return np.empty((len(x), network.outputs) if isinstance(x, list) or x.ndim == 3 else network.outputs, dtype)


def prediction_in_place(network: Network, x: Given, out: Any) -> Given | None:
    is_list = isinstance(x, list) and isinstance(out, list) and out and network.readout == "all"
    return _arrays.in_place_sequences("out", out) if is_list else in_place("out", out)


def predict(network: Network, x: Any, out: Any, state: Any, threads: int | None) -> Any:
    model, written = network._model, None
    inputs = lists.described(x, model.inputs) if type(x) is list and model.state_size else None
    if inputs is None:
        x = _arrays.as_inputs(x, model.inputs, model.state_size > 0)
        inputs = argument(x)
    if out is None:
        out = written = empty_prediction(network, x, inputs)
    else:
        written = prediction_in_place(network, x, out)
        if isinstance(x, list):
            inputs = argument([sequence.copy() for sequence in x])  # cheaper than proving that no two arrays overlap
    arrays = (argument(written), in_place("state", state))
    try:
        call(network._entries.predict, network._address, inputs, *arrays, threads=threads)
    except _faults.OverlapError:
        call(network._entries.predict, network._address, np.array(x), *arrays, threads=threads)
    return out


def backward(network: Network, given: Any, dy: Any) -> tuple[np.ndarray, Any]:
    x = _arrays.as_inputs(given, network.inputs, network.state_size > 0)
    dy = _arrays.as_companion("dy", dy, x, per_step=network.readout == "all")
    gradient = np.empty(network.parameter_count, network.dtype)
    inputs = argument(x)
    dx = _empty_like_steps(x, network.inputs, _arrays.result_dtype(network.dtype, x), inputs)
    call(network._entries.backward, network._address, inputs, argument(dy), gradient, argument(dx))
    if isinstance(dx, list):
        return gradient, [one.reshape(np.shape(like)) for one, like in zip(dx, given, strict=True)]
    return gradient, dx.reshape(np.shape(x))

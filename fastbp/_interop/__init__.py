"""Moving networks to and from other tools. Each converter, and its library, is imported on first use."""

import os
from typing import Any

from fastbp._network import Network


def from_torch(modules: Any, *, readout: str | None = None) -> Network:
    """A copy of a PyTorch module, or of a list of modules that are applied in order.

    Give `readout="last"` for a model that uses only each sequence's last step.
    """
    from fastbp._interop.torch_import import network_of

    return network_of(modules, readout)


def to_torch(net: Network) -> Any:
    """A PyTorch module that computes `net.predict`, with copies of the weights and the scaling."""
    _check_network(net)
    from fastbp._interop.torch_export import module_of

    return module_of(net)


def from_sklearn(mlp: Any) -> Network:
    """A copy of a fitted `MLPRegressor`, or of an `MLPClassifier`, whose outputs are then probabilities."""
    from fastbp._interop.sklearn_import import network_of

    return network_of(mlp)


def to_onnx(net: Network, path: str | os.PathLike[str]) -> None:
    """Write an ONNX graph from `x` to `y`. A recurrent one also takes `state` and gives `next_state`."""
    _check_network(net)
    from fastbp._interop.onnx_export import write_model

    write_model(net, path)


def to_c(net: Network, path: str | os.PathLike[str], name: str = "model") -> None:
    """Write a C99 header that defines `void <name>_step(const double *x, double *out, double *state)`."""
    _check_network(net)
    from fastbp._interop.c_export import write_header

    write_header(net, path, name)


def _check_network(net: Network) -> None:
    if not isinstance(net, Network):
        raise TypeError(f"net must be a fastbp.Network, not {type(net).__name__}")

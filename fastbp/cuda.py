"""What belongs to CUDA alone. To train or predict on a GPU, pass `device="cuda"`."""

from typing import Any

from fastbp._device import checked_device, why_unavailable
from fastbp._network import Network

__all__ = ["device_step", "is_available"]


def is_available() -> bool:
    """Whether `device="cuda"` can be used."""
    return why_unavailable() is None


def device_step(network: Network) -> tuple[Any, Any]:
    """`(device_function, device_weights)`, for `device_function(device_weights, x, out, state)` in a CUDA kernel.

    One thread makes the call, on 1-D arrays; `state` is None for a dense network. `device_weights` is a copy
    of the weights and the scaling as they are now.
    """
    if not isinstance(network, Network):
        raise TypeError(f"network must be a fastbp.Network, not {type(network).__name__}")
    checked_device("cuda")
    from fastbp._cuda.step import packed_network, step_function

    function = step_function(network._model.forward_width, network.dtype)
    return function, packed_network(network._plan, network._model, network._weights, network._units.tables)

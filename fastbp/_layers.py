"""Layers: frozen descriptions that hold no weights."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from fastbp import _checks
from fastbp._formulas import activations


@dataclass(frozen=True)
class Dense:
    """`activation(gain · (W x + b))`."""

    units: int
    activation: str = "identity"
    _: KW_ONLY
    gain: float = 1.0

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            units=_checks.whole_number("units", self.units),
            activation=_checks.choice("activation", self.activation, activations.NAMES),
            gain=_checks.positive_number("gain", self.gain),
        )


@dataclass(frozen=True)
class Elman:
    """`h' = activation(W_ih x + W_hh h + b)`."""

    units: int
    activation: str = "tanh"

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            units=_checks.whole_number("units", self.units),
            activation=_checks.choice("an Elman layer's activation", self.activation, activations.ELEMENTWISE),
        )


@dataclass(frozen=True)
class Recurrent:
    """`h' = f([h, x])`, or `h + f([h, x])` if residual. `f` is a list of `Dense` layers."""

    f: Sequence[Dense]
    _: KW_ONLY
    residual: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.f, Sequence) or not all(isinstance(layer, Dense) for layer in self.f):
            raise TypeError(f"f must be a list of Dense layers, not {self.f!r}")
        if not self.f:
            raise ValueError("f is empty; it needs at least one Dense layer")
        if any(layer.activation == "softmax" for layer in self.f):
            raise ValueError("softmax can only be a network's last layer, not a part of f")
        _checks.settle(self, f=tuple(self.f), residual=_checks.flag("residual", self.residual))

    @property
    def units(self) -> int:
        return self.f[-1].units


@dataclass(frozen=True)
class _Gated:
    units: int

    def __post_init__(self) -> None:
        _checks.settle(self, units=_checks.whole_number("units", self.units))


@dataclass(frozen=True)
class GRU(_Gated):
    """A gated recurrent unit in PyTorch's variant, with gates in the order r, z, n."""


@dataclass(frozen=True)
class LSTM(_Gated):
    """Long short-term memory as in PyTorch, with gates in the order i, f, g, o. Its state is h, then c."""


Layer: TypeAlias = Dense | Elman | Recurrent | GRU | LSTM


def checked_stack(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, Sequence) or not all(isinstance(layer, Layer) for layer in layers):
        raise TypeError(f"layers must be a list of Dense, Elman, Recurrent, GRU or LSTM; not {layers!r}")
    if not layers:
        raise ValueError("layers is empty; a network needs at least one layer")
    if any(isinstance(layer, Dense) and layer.activation == "softmax" for layer in layers[:-1]):
        raise ValueError("softmax can only be the last layer's activation")
    return tuple(layers)

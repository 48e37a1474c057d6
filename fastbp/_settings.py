"""A trainer's settings, checked against its network."""

from dataclasses import dataclass

from fastbp import _checks
from fastbp._bptt import Truncation, Windows
from fastbp._formulas import losses
from fastbp._layers import Dense, Layer
from fastbp._optimizers import Optimizer

_LAST_ACTIVATIONS = {"binary_cross_entropy": "sigmoid", "cross_entropy": "softmax"}


@dataclass(frozen=True)
class Settings:
    loss: str
    optimizer: Optimizer
    batch_size: int | None
    bptt: Truncation | None
    washout: int
    l2: float
    clip: float | None
    threads: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"optimizer must be SGD(...) or Adam(...), not {self.optimizer!r}")
        if not isinstance(self.bptt, Truncation | None):
            raise TypeError(f"bptt must be None, Chunks(...), Sliding(...) or Windows(...), not {self.bptt!r}")
        _checks.settle(
            self,
            loss=_checks.choice("loss", self.loss, losses.NAMES),
            batch_size=None if self.batch_size is None else _checks.whole_number("batch_size", self.batch_size),
            washout=_checks.whole_number("washout", self.washout, least=0),
            l2=_checks.real_number("l2", self.l2, least=0),
            clip=None if self.clip is None else _checks.positive_number("clip", self.clip),
            threads=None if self.threads is None else _checks.whole_number("threads", self.threads),
        )
        if isinstance(self.bptt, Windows) and self.washout >= self.bptt.length:
            raise ValueError(f"a washout of {self.washout} leaves nothing to score in {self.bptt}")

    def check_suit(self, last_layer: Layer, recurrent: bool, readout: str) -> None:
        needed = _LAST_ACTIVATIONS.get(self.loss)
        if needed and last_activation(last_layer) != needed:
            raise ValueError(f'{self.loss} needs a last layer Dense(..., "{needed}"), not {last_layer}')
        for name, value in (("bptt", self.bptt), ("washout", self.washout)):
            if value and not recurrent:
                raise ValueError(f"{name} is for recurrent networks, and this one is dense")
            if value and readout == "last":
                raise ValueError(f'{name} cannot be used with readout="last", which scores only the last step')


def last_activation(layer: Layer) -> str | None:
    return layer.activation if isinstance(layer, Dense) else None

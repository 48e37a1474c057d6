"""A trainer's settings, checked against its network."""

from dataclasses import dataclass

from fastbp import _checks
from fastbp._bptt import Truncation, Windows
from fastbp._formulas import losses
from fastbp._layers import Dense, Layer
from fastbp._optimizers import LBFGS, FirstOrder, Kalman, Optimizer

DEFAULT_BATCH_SIZE = 32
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
            raise TypeError(
                f"optimizer must be an SGD, Adam, LBFGS, LevenbergMarquardt or Kalman, not {self.optimizer!r}"
            )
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
        if not isinstance(self.optimizer, FirstOrder):
            self._check_second_order()

    def _check_second_order(self) -> None:
        name, is_kalman = type(self.optimizer).__name__, isinstance(self.optimizer, Kalman)
        for setting, value in (("bptt", self.bptt), ("clip", self.clip), ("l2", is_kalman and self.l2)):
            if value:
                raise ValueError(f"{name} cannot honour {setting}; leave it out, or use Adam or SGD")
        if not isinstance(self.optimizer, LBFGS) and self.loss not in ("mse", "sse"):
            raise ValueError(f"{name} needs the loss mse or sse, not {self.loss}; LBFGS takes any loss")
        if not is_kalman:
            if self.batch_size not in (None, DEFAULT_BATCH_SIZE):
                raise ValueError(f"{name} always uses all the data, so it cannot honour batch_size={self.batch_size}")
            _checks.settle(self, batch_size=None)

    def check_suit(self, last_layer: Layer, recurrent: bool, readout: str) -> None:
        needed = _LAST_ACTIVATIONS.get(self.loss)
        if needed and last_activation(last_layer) != needed:
            raise ValueError(f'{self.loss} needs a last layer Dense(..., "{needed}"), not {last_layer}')
        if recurrent and isinstance(self.optimizer, Kalman):
            raise ValueError("Kalman is for dense networks, and this one is recurrent")
        for name, value in (("bptt", self.bptt), ("washout", self.washout)):
            if value and not recurrent:
                raise ValueError(f"{name} is for recurrent networks, and this one is dense")
            if value and readout == "last":
                raise ValueError(f'{name} cannot be used with readout="last", which scores only the last step')


def last_activation(layer: Layer) -> str | None:
    return layer.activation if isinstance(layer, Dense) else None

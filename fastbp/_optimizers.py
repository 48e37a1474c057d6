"""Optimisers and learning-rate schedules: frozen descriptions that hold no state."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from fastbp import _checks

SMALLEST_EPSILON = 1e-37  # less would be flushed to zero in float32, and 0 / 0 is NaN
LONGEST_MEMORY = 1000


@dataclass(frozen=True)
class Cosine:
    """A learning rate that rises to `peak` over `warmup` updates, then falls to 0 at `updates`."""

    peak: float
    updates: int
    warmup: int = 0

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            peak=_checks.real_number("peak", self.peak, least=0),
            updates=_checks.whole_number("updates", self.updates),
            warmup=_checks.whole_number("warmup", self.warmup, least=0),
        )
        if self.warmup >= self.updates:
            raise ValueError(f"warmup ({self.warmup}) must be less than updates ({self.updates})")


def _checked_rate(lr: Any) -> float | Cosine:
    return lr if isinstance(lr, Cosine) else _checks.real_number("lr, the learning rate,", lr, least=0)


@dataclass(frozen=True)
class SGD:
    """Gradient descent, with momentum as in `torch.optim.SGD`."""

    lr: float | Cosine = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            lr=_checked_rate(self.lr),
            momentum=_checks.real_number("momentum", self.momentum, least=0, below=1),
            nesterov=_checks.flag("nesterov", self.nesterov),
        )
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")


@dataclass(frozen=True)
class Adam:
    """Adam, with weight decay as in `torch.optim.AdamW`."""

    lr: float | Cosine = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ValueError(f"betas must be two numbers, not {self.betas!r}")
        _checks.settle(
            self,
            lr=_checked_rate(self.lr),
            betas=tuple(_checks.real_number("betas", beta, least=0, below=1) for beta in self.betas),
            eps=_checks.real_number("eps", self.eps, least=SMALLEST_EPSILON),
            weight_decay=_checks.real_number("weight_decay", self.weight_decay, least=0),
        )


@dataclass(frozen=True)
class LBFGS:
    """Full-batch L-BFGS with a strong Wolfe line search. It remembers the last `memory` steps."""

    memory: int = 10

    def __post_init__(self) -> None:
        _checks.settle(self, memory=_checks.whole_number("memory", self.memory))
        if self.memory > LONGEST_MEMORY:
            raise ValueError(f"memory must be at most {LONGEST_MEMORY}, not {self.memory}")


@dataclass(frozen=True)
class LevenbergMarquardt:
    """Full-batch Gauss-Newton steps damped with λI, for the squared losses."""


@dataclass(frozen=True)
class Kalman:
    """An extended Kalman filter on a dense network's weights, whose covariance starts as the identity.

    `noise` is a target's variance in scaled units, and `drift` the variance that a weight gains with each sample.
    """

    noise: float = 1e-2
    drift: float = 0.0

    def __post_init__(self) -> None:
        _checks.settle(
            self,
            noise=_checks.positive_number("noise", self.noise),
            drift=_checks.real_number("drift", self.drift, least=0),
        )


FirstOrder: TypeAlias = SGD | Adam
FullBatch: TypeAlias = LBFGS | LevenbergMarquardt
Optimizer: TypeAlias = FirstOrder | FullBatch | Kalman

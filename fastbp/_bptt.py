"""Ways to truncate backpropagation through time: frozen descriptions."""

from dataclasses import dataclass
from typing import TypeAlias

from fastbp import _checks


@dataclass(frozen=True)
class _Truncation:
    length: int

    def __post_init__(self) -> None:
        _checks.settle(self, length=_checks.whole_number("length", self.length))


@dataclass(frozen=True)
class Chunks(_Truncation):
    """Each update scores the next `length` steps, and the state is carried on."""


@dataclass(frozen=True)
class Sliding(_Truncation):
    """Each update unfolds `length` steps from the context and scores the last `stride` of them.

    The context then advances `stride` steps with the new weights.
    """

    stride: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.settle(self, stride=_checks.whole_number("stride", self.stride))
        if self.stride > self.length:
            raise ValueError(f"stride ({self.stride}) must not exceed length ({self.length})")


@dataclass(frozen=True)
class Windows(_Truncation):
    """Each update takes windows of `length` steps from random places, each from a zero state."""


Truncation: TypeAlias = Chunks | Sliding | Windows

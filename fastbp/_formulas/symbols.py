"""Numbers that record what a formula does to them, so that it can be written down in another language."""

from dataclasses import dataclass
from functools import partialmethod
from typing import Any

from fastbp._formulas import Math


@dataclass(frozen=True, eq=False)
class Symbol:
    """A name in the written program. Arithmetic on it is recorded."""

    xp: Math  # its `apply(operation, *operands)` makes the next symbol
    name: str

    def _apply(self, operation: str, *others: Any) -> "Symbol":
        return self.xp.apply(operation, self, *others)

    def _reflect(self, operation: str, other: Any) -> "Symbol":
        return self if (operation, other) in (("*", 1), ("+", 0)) else self.xp.apply(operation, other, self)

    __add__, __radd__ = partialmethod(_apply, "+"), partialmethod(_reflect, "+")
    __sub__, __rsub__ = partialmethod(_apply, "-"), partialmethod(_reflect, "-")
    __mul__, __rmul__ = partialmethod(_apply, "*"), partialmethod(_reflect, "*")
    __truediv__, __rtruediv__ = partialmethod(_apply, "/"), partialmethod(_reflect, "/")
    __neg__, __gt__, __lt__ = partialmethod(_apply, "neg"), partialmethod(_apply, ">"), partialmethod(_apply, "<")
    __eq__ = partialmethod(_apply, "==")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a number; use xp.where")

"""The mathematics, once for every dtype and back end.

A formula is a plain function of numbers. Its first argument, `xp`, supplies what operators cannot:
`where`, `maximum`, `minimum`, `abs`, `sqrt`, `exp`, `log1p`, `tanh`, `sin` and `cos`, and `divide` for a divisor that
is never 0 or infinite. NumPy will do for `xp`; the CPU kernels pass one that works on whole vectors.
"""

from typing import Any, TypeAlias

Math: TypeAlias = Any
Number: TypeAlias = Any

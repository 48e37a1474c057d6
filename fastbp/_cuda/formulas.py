"""The shared formulas as device functions.

A formula calls other plain functions and has bare literals, which Numba would refuse and widen. So each is
run once on symbols, and what it did is written out as straight-line code in its arguments' precision.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp._cuda.primitives import SIMULATED, device, like
from fastbp._formulas import activations, cells, losses, updates
from fastbp._formulas.symbols import Symbol

_FUNCTIONS = ("sqrt", "exp", "log", "log1p", "tanh", "sin", "cos")
# NumPy's functions overflow to infinity, as a GPU's do; Python's would raise.
_NAMESPACE = {"like": like, **{name: getattr(np if SIMULATED else math, name) for name in _FUNCTIONS}}
_TEMPLATES = {
    **{operator: f"{{}} {operator} {{}}" for operator in ("+", "-", "*", "/", "<", ">", "==")},
    "divide": "{} / {}",
    "neg": "-{}",
    "where": "{1} if {0} else {2}",
    "maximum": "{1} if {0} < {1} else {0}",  # a NaN on the left stays
    "minimum": "{1} if {0} > {1} else {0}",
}


class _Tracer:
    """An `xp` that writes a line of code for each operation."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def apply(self, operation: str, *operands: Any) -> Symbol:
        result, template = Symbol(self, f"v{len(self.lines)}"), _TEMPLATES.get(operation, operation + "({})")
        self.lines.append(f"{result.name} = {template.format(*map(_spell, operands))}")
        return result

    def __getattr__(self, function: str) -> Any:
        return partial(self.apply, function)


def _spell(value: Any) -> str:
    return value.name if isinstance(value, Symbol) else f"like(a0, {float(value)!r})"


def _switch(name: str, arity: int, formulas: Sequence[Callable[..., Sequence[Any]]]) -> Any:
    """A device function `(code, *numbers)` that returns the tuple of `formulas[code](xp, *numbers)`."""
    names = [f"a{index}" for index in range(arity)]
    source = [f"def {name}(code, {', '.join(names)}):"]
    for code, formula in enumerate(formulas):
        tracer = _Tracer()
        results = formula(tracer, *(Symbol(tracer, name) for name in names))
        body = [*tracer.lines, f"return ({', '.join(map(_spell, results))},)"]
        if code < len(formulas) - 1:
            body = [f"if code == {code}:", *(f"    {line}" for line in body)]
        source += [f"    {line}" for line in body]
    namespace: dict[str, Any] = {"__name__": __name__, **_NAMESPACE}
    exec(compile("\n".join(source), f"<{name}>", "exec"), namespace)
    return device(namespace[name])


def _filled(values: Sequence[Any], count: int) -> list[Any]:
    return [*values, *[0] * (count - len(values))]


# Every cell is given, and returns, as many sections as the largest has.
SUMS, SAVED, STATES = 4, 5, 2
CELL_FORMULAS = [(cell, formula) for cell in cells.CELLS for formula in cell.formulas]
assert all(cell.sums <= SUMS and cell.saved <= SAVED and cell.states <= STATES for cell in cells.CELLS)


def _forward(cell: cells.Cell, formula: cells.Formula, xp: Any, gain: Any, *values: Any) -> list[Any]:
    sums, state = values[: cell.sums], values[SUMS : SUMS + cell.states]
    saved, state = formula.forward(xp, gain, sums, state)
    kept = [sums[index] if value is None else value for index, value in enumerate(saved)]
    return _filled(kept, SAVED) + _filled(state, STATES)


def _backward(cell: cells.Cell, formula: cells.Formula, xp: Any, gain: Any, *values: Any) -> list[Any]:
    state, deltas = values[SAVED:][: cell.states], values[SAVED + STATES :][: cell.states]
    d_sums, bypass = formula.backward(xp, gain, values[: cell.saved], state, deltas)
    return _filled(d_sums, SUMS) + _filled(bypass, STATES)


def _step(moments: int, xp: Any, g: Any, w: Any, m: Any, v: Any, *coefficients: Any) -> list[Any]:
    return _filled(updates.STEPS[moments](xp, updates.Coefficients(*coefficients), g, w, *(m, v)[:moments]), 3)


def _alone(formula: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [formula(*arguments)]


_ACTIVATIONS = activations.ELEMENTWISE.values()
activate = _switch("activate", 1, [partial(_alone, one.value) for one in _ACTIVATIONS])
slope = _switch("slope", 2, [partial(_alone, one.slope) for one in _ACTIVATIONS])
loss_and_slope = _switch("loss_and_slope", 4, list(losses.FORMULAS.values()))
cell_forward = _switch("cell_forward", 1 + SUMS + STATES, [partial(_forward, *pair) for pair in CELL_FORMULAS])
cell_backward = _switch("cell_backward", 1 + SAVED + 2 * STATES, [partial(_backward, *pair) for pair in CELL_FORMULAS])
optimizer_step = _switch(
    "optimizer_step", 4 + len(updates.Coefficients._fields), [partial(_step, n) for n in range(len(updates.STEPS))]
)
exp, log, sqrt = (_NAMESPACE[name] for name in ("exp", "log", "sqrt"))

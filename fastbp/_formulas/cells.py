"""Recurrent cells: what turns one step's sums and the old state into the new state, and its derivative.

A cell's sums, saved values and state are tuples of sections, each one number for each unit. The matrix
products that make the sums, and that pass their deltas back, are the same for every cell.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from fastbp._formulas import Math, Number
from fastbp._formulas.activations import ELEMENTWISE, Activation, sigmoid

Sections: TypeAlias = tuple[Number, ...]


class Formula(NamedTuple):
    # (xp, gain, sums, state) -> (saved, new state). The saved values replace the sums; None keeps one.
    forward: Callable[[Math, Number, Sections, Sections], tuple[Sections, Sections]]
    # (xp, gain, saved, state, new state's deltas) -> (sums' deltas, old state's deltas that bypass the sums)
    backward: Callable[[Math, Number, Sections, Sections, Sections], tuple[Sections, Sections]]


class Cell(NamedTuple):
    name: str
    formulas: tuple[Formula, ...]  # one, or one for each activation
    sums: int  # sections of each kind; the state's first is the output
    saved: int
    states: int
    gates: tuple[int, ...] = (0,)  # the section that each block of rows of weight_ih feeds
    hidden_gates: tuple[int, ...] = (0,)  # likewise weight_hh


def lstm_forward(xp: Math, gain: Number, sums: Sections, state: Sections) -> tuple[Sections, Sections]:
    i, f, g, o = sigmoid(xp, sums[0]), sigmoid(xp, sums[1]), xp.tanh(sums[2]), sigmoid(xp, sums[3])
    c = f * state[1] + i * g
    squashed = xp.tanh(c)
    return (i, f, g, o, squashed), (o * squashed, c)


def lstm_backward(
    xp: Math, gain: Number, saved: Sections, state: Sections, deltas: Sections
) -> tuple[Sections, Sections]:
    i, f, g, o, squashed = saved
    dh, dc = deltas
    dc = dc + dh * (o * (1 - squashed * squashed))
    di, df, dg = dc * (g * i * (1 - i)), dc * (state[1] * f * (1 - f)), dc * (i * (1 - g * g))
    return (di, df, dg, dh * (squashed * o * (1 - o))), (0, dc * f)


def gru_forward(xp: Math, gain: Number, sums: Sections, state: Sections) -> tuple[Sections, Sections]:
    # The candidate's two sums stay apart, at either end, so that each product fills adjacent sections.
    from_input, r, z, from_state = sums[0], sigmoid(xp, sums[1]), sigmoid(xp, sums[2]), sums[3]
    n = xp.tanh(from_input + r * from_state)
    return (n, r, z, None), (n + z * (state[0] - n),)


def gru_backward(
    xp: Math, gain: Number, saved: Sections, state: Sections, deltas: Sections
) -> tuple[Sections, Sections]:
    n, r, z, from_state = saved
    (dh,) = deltas
    dn = dh * ((1 - z) * (1 - n * n))
    return (dn, dn * (from_state * r * (1 - r)), dh * ((state[0] - n) * z * (1 - z)), dn * r), (dh * z,)


def plain_forward(
    activation: Activation, residual: bool, xp: Math, gain: Number, sums: Sections, state: Sections
) -> tuple[Sections, Sections]:
    y = activation.value(xp, gain * sums[0])
    return (None, y), (state[0] + y if residual else y,)


def plain_backward(
    activation: Activation,
    residual: bool,
    xp: Math,
    gain: Number,
    saved: Sections,
    state: Sections,
    deltas: Sections,
) -> tuple[Sections, Sections]:
    (s, y), (dh,) = saved, deltas
    return (dh * (gain * activation.slope(xp, gain * s, y)),), (dh if residual else 0,)


def _plain_cell(name: str, residual: bool) -> Cell:
    formulas = tuple(
        Formula(partial(plain_forward, activation, residual), partial(plain_backward, activation, residual))
        for activation in ELEMENTWISE.values()
    )
    return Cell(name, formulas, sums=1, saved=2, states=1)


PLAIN = _plain_cell("plain", residual=False)
RESIDUAL = _plain_cell("residual", residual=True)
GRU = Cell("gru", (Formula(gru_forward, gru_backward),), 4, 4, 1, gates=(1, 2, 0), hidden_gates=(1, 2, 3))
LSTM = Cell("lstm", (Formula(lstm_forward, lstm_backward),), 4, 5, 2, (0, 1, 2, 3), (0, 1, 2, 3))
CELLS = (PLAIN, RESIDUAL, GRU, LSTM)

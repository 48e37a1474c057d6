"""One step of a network, run through the shared formulas on symbols, so that an exporter can write it down."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp._formulas import activations, cells
from fastbp._formulas.symbols import Symbol
from fastbp._layers import Dense, Recurrent
from fastbp._network import Network
from fastbp._plan import cell_of


class Tracer(ABC):
    """The formulas' `xp`, and the few operations on whole vectors that join formulas into a network."""

    @abstractmethod
    def apply(self, operation: str, *operands: Symbol | float) -> Symbol:
        """An operator, or one of the functions of `xp`."""

    def __getattr__(self, function: str) -> Callable[..., Symbol]:
        return partial(self.apply, function)

    @abstractmethod
    def each_unit(self, formula: Callable[..., Sequence[Symbol]], units: int, *vectors: Symbol) -> Sequence[Symbol]:
        """The vectors made by applying `formula` to each unit's numbers."""

    @abstractmethod
    def affine(self, x: Symbol, weight: np.ndarray, bias: np.ndarray) -> Symbol: ...

    @abstractmethod
    def section(self, vector: Symbol, start: int, size: int) -> Symbol: ...

    @abstractmethod
    def softmax(self, sums: Symbol, units: int) -> Symbol: ...


def trace_step(xp: Tracer, net: Network, x: Symbol, state: Symbol) -> tuple[Symbol, list[tuple[Symbol, int]]]:
    """The output, in scaled units like x, and the next state's sections with their sizes."""
    for link in (link for layer in net.layers for link in getattr(layer, "f", [layer])):
        if isinstance(link, Dense) and link.gain > float(np.finfo(net.dtype).max):
            raise ValueError(f"a gain of {link.gain} cannot be written in {net.dtype}")
    arrays = iter(net.get_weights().values())
    next_state: list[tuple[Symbol, int]] = []
    for layer in net.layers:
        cell, units = cell_of(layer), layer.units
        if cell is None:
            assert isinstance(layer, Dense)
            x = _activate(xp, layer, xp.affine(x, next(arrays), next(arrays)))
            continue
        start = sum(size for _, size in next_state)
        old = _sections(xp, state, start, cell.states, units)
        if isinstance(layer, Recurrent):
            last, terms = layer.f[-1], [(0, _last_sums_of_f(xp, layer, arrays, x, old[0]))]
        else:
            last = Dense(units, getattr(layer, "activation", "identity"))
            terms = _gate_terms(xp, cell, units, arrays, x, old[0])
        new = _advance(xp, cell, last, terms, old)
        next_state += [(section, units) for section in new]
        x = new[0]
    return x, next_state


def _sections(xp: Tracer, vector: Symbol, start: int, count: int, units: int) -> list[Symbol]:
    return [xp.section(vector, start + index * units, units) for index in range(count)]


def _activate(xp: Tracer, layer: Dense, sums: Symbol) -> Symbol:
    elementwise = "identity" if layer.activation == "softmax" else layer.activation
    if elementwise != "identity" or layer.gain != 1:
        value = activations.ELEMENTWISE[elementwise].value
        (sums,) = xp.each_unit(lambda s: [value(xp, layer.gain * s)], layer.units, sums)
    return xp.softmax(sums, layer.units) if layer.activation == "softmax" else sums


def _last_sums_of_f(xp: Tracer, layer: Recurrent, arrays: Iterator[np.ndarray], x: Symbol, h: Symbol) -> Symbol:
    weight, bias = next(arrays), next(arrays)
    halves = xp.affine(h, weight[:, : layer.units], np.zeros_like(bias)), xp.affine(x, weight[:, layer.units :], bias)
    (sums,) = xp.each_unit(lambda from_state, from_input: [from_state + from_input], len(bias), *halves)
    for link in layer.f[:-1]:
        sums = xp.affine(_activate(xp, link, sums), next(arrays), next(arrays))
    return sums


def _gate_terms(
    xp: Tracer, cell: cells.Cell, units: int, arrays: Iterator[np.ndarray], x: Symbol, h: Symbol
) -> list[tuple[int, Symbol]]:
    """Each block of the two products, with the section of the sums that it feeds."""
    weight_ih, weight_hh, bias = next(arrays), next(arrays), next(arrays)
    hidden_bias = np.zeros_like(bias)
    if cell.sums > len(cell.gates):
        hidden_bias[-units:] = next(arrays)
    products = xp.affine(x, weight_ih, bias), xp.affine(h, weight_hh, hidden_bias)
    blocks = [block for product in products for block in _sections(xp, product, 0, len(cell.gates), units)]
    return list(zip(cell.gates + cell.hidden_gates, blocks, strict=True))


def _advance(
    xp: Tracer, cell: cells.Cell, last: Dense, terms: list[tuple[int, Symbol]], state: list[Symbol]
) -> Sequence[Symbol]:
    forward = cell.formulas[activations.NAMES.index(last.activation)].forward

    def formula(*numbers: Symbol) -> Sequence[Symbol]:
        sums: list[Any] = [0] * cell.sums
        for (section, _), number in zip(terms, numbers, strict=False):
            sums[section] += number
        return forward(xp, last.gain, tuple(sums), numbers[len(terms) :])[1]

    return xp.each_unit(formula, last.units, *(vector for _, vector in terms), *state)

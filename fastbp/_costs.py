"""Rough cycle counts that choose between layouts. They were fitted to timings on AVX-512."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastbp._native.target import Precision

MOST_NARROW_ROWS = 128  # in a block, or in a span of steps
_PACKED_STEP = 24  # products of vectors that a step must save, to repay reading across them
_LANE_SUM = 3  # adding up a vector's lanes
_SOFTMAX_ROW = 30
_ELEMENTWISE = {"identity": 0, "relu": 1, "leaky_relu": 2, "tanh": 7, "softplus": 18, "gru": 30, "lstm": 48}
_OTHER_ELEMENTWISE = 10


class Matmul(NamedTuple):
    inputs: int
    outputs: int
    flipped: bool
    passes: int  # in training: forward, the gradient, and the deltas of any but the first layer's inputs


class Elementwise(NamedTuple):
    units: int
    name: str  # of an activation or a gated cell


def flips(inputs: int, units: int, precision: Precision) -> bool:
    """Whether a layer is so narrow that its weights are better stored with a row for each unit."""
    by_dots, vectors = units * (math.ceil(inputs / precision.lanes) + 2), math.ceil(units / precision.lanes)
    return units <= precision.panel and by_dots < inputs * vectors * (1 if vectors == 1 else 0.85)


def packs_gates(inputs: int, units: int, gates: int, precision: Precision) -> bool:
    """Whether a cell's gates are better side by side than each in whole vectors."""
    spared = (gates * precision.padded(units) - precision.padded(gates * units)) // precision.lanes
    return spared * (inputs + units) >= _PACKED_STEP or flips(inputs, gates * units, precision)


def narrow_cost(
    products: Sequence[Matmul], maps: Sequence[Elementwise], moved: int, precision: Precision, training: bool
) -> tuple[float, float]:
    """With samples in the lanes, what a row costs and what a block adds, each in rows laid out the ordinary way.

    `moved` counts a row's inputs and outputs.
    """
    lanes, per_block = precision.lanes, 0.0
    by_row, narrow = (20 if training else 9) + moved / lanes, 2 + 0.3 * moved
    for inputs, outputs, flipped, passes in products:
        share = 0.5 * passes if training else 0.5
        if flipped:
            by_row += outputs * (share * math.ceil(inputs / lanes) + _LANE_SUM) + 5 * training
        else:
            by_row += share * inputs * math.ceil(outputs / lanes) + 5 * training
        narrow += (1.15 * share * inputs + 1 + training) * outputs / lanes
        per_block += 1.5 * (inputs + 1) * outputs * training  # each weight's gradient ends as a sum over lanes
    for units, name in maps:
        cycles = _ELEMENTWISE.get(name, _OTHER_ELEMENTWISE) * (1.3 if training else 1)
        by_row += cycles * math.ceil(units / lanes) + _SOFTMAX_ROW * (name == "softmax")
        narrow += cycles * units / lanes
    return narrow / by_row, per_block / by_row

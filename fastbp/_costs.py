"""Rough cycle counts that choose between layouts. They were fitted to timings on AVX-512."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastbp._native.target import Precision

MOST_NARROW_ROWS = 512  # in a block
_PACKED_STEP = 24  # products of vectors that a lone step must save, to repay loads that straddle recent stores
_LANE_SUM = 2.2  # adding up a vector's lanes
_LANE_SUM_OF_MANY = 0.8  # the same, for several samples at once
_UNCACHED_BYTE = 0.4
_SOFTMAX_ROW = 14
_ELEMENTWISE = {"identity": 0, "relu": 1, "leaky_relu": 2, "tanh": 7, "softplus": 18, "gru": 30, "lstm": 48}
_OTHER_ELEMENTWISE = 10


class Matmul(NamedTuple):
    inputs: int
    outputs: int
    flipped: bool
    passes: int  # in training: forward, the gradient, and the deltas of any but the first layer's inputs
    reads_rows: bool = False


class Elementwise(NamedTuple):
    units: int
    name: str  # of an activation or a gated cell


def flips(inputs: int, units: int, precision: Precision) -> bool:
    """Whether a layer is so narrow that its weights are better stored with a row for each unit."""
    by_dots, vectors = units * (math.ceil(inputs / precision.lanes) + 2), math.ceil(units / precision.lanes)
    return units <= precision.panel and by_dots < inputs * vectors * (1 if vectors == 1 else 0.85)


def reads_rows(inputs: int, units: int) -> bool:
    """Whether a flipped first layer has too many inputs to repay transposing them for the narrow layout."""
    return inputs > 20 + 2 * units


def packs_gates(inputs: int, units: int, gates: int, precision: Precision) -> bool:
    """Whether a cell's gates are better side by side than each in whole vectors."""
    spared = (gates * precision.padded(units) - precision.padded(gates * units)) // precision.lanes
    is_tiny = 2 * units <= precision.lanes
    return is_tiny or spared * (inputs + units) >= _PACKED_STEP or flips(inputs, gates * units, precision)


def mirrored_rows(products: Sequence[Matmul], precision: Precision) -> int:
    """Below this, dot products pass deltas back sooner than the weights can be transposed. Long ones cost least."""
    inputs = sum(one.inputs for one in products if not one.flipped)
    weights = sum(one.inputs * one.outputs for one in products if not one.flipped)
    return min(max(4 * weights // (precision.lanes * max(inputs, 1)), 6), 24)


def narrow_cost(
    products: Sequence[Matmul],
    maps: Sequence[Elementwise],
    moved: int,
    width: int,
    precision: Precision,
    training: bool,
) -> tuple[float, float, float]:
    """With samples in the lanes, the fields of a `NarrowCost`.

    `moved` counts a row's inputs and outputs, and `width` all its numbers.
    """
    lanes, per_block = precision.lanes, 170.0
    as_row, as_column = 1.6 / lanes, 0.3 + 0.025 * precision.itemsize  # moving one number
    by_row, narrow = 6 + as_row * moved, as_column * moved
    for inputs, outputs, flipped, passes, in_rows in products:
        product, vectors = 0.45 * (passes if training else 1), math.ceil(outputs / lanes)
        by_row += outputs * (product * math.ceil(inputs / lanes) + _LANE_SUM) if flipped else product * inputs * vectors
        by_row += vectors * (10.5 if training else 1.5)
        narrow += (9 if training else 3) * outputs / lanes
        if in_rows:
            narrow, per_block = narrow + 3 + (as_row - as_column) * inputs, per_block - 50
            narrow += outputs * (product * math.ceil(inputs / lanes) + _LANE_SUM_OF_MANY)
        else:
            narrow += product * inputs * outputs / lanes
            per_block += 1.4 * (inputs + 1) * outputs * training  # each weight's gradient ends as a sum over lanes
    for units, name in maps:
        cycles = _ELEMENTWISE.get(name, _OTHER_ELEMENTWISE) * (1.6 if training else 1)
        by_row += cycles * math.ceil(units / lanes) + _SOFTMAX_ROW * (name == "softmax")
        narrow += cycles * units / lanes
    return narrow / by_row, per_block / by_row, (narrow + _UNCACHED_BYTE * width * precision.itemsize) / by_row

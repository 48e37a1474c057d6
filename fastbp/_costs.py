"""Rough cycle counts that choose between layouts. They were fitted to timings on AVX-512."""

import math
from collections.abc import Sequence
from itertools import pairwise

from fastbp._native.target import Precision

MOST_NARROW_ROWS = 128  # in a block
_LANE_SUM = 6  # adding up a vector's lanes
_PACKED_STEP = 24  # products of vectors that a step must save, to repay reading across them
_ACTIVATION = 10
_SOFTMAX_ROW = 30


def flips(inputs: int, units: int, precision: Precision) -> bool:
    """Whether a layer is so narrow that its weights are better stored with a row for each unit."""
    by_dots, vectors = units * (math.ceil(inputs / precision.lanes) + 2), math.ceil(units / precision.lanes)
    return units <= precision.panel and by_dots < inputs * vectors * (1 if vectors == 1 else 0.85)


def packs_gates(inputs: int, units: int, gates: int, precision: Precision) -> bool:
    """Whether a cell's gates are better side by side than each in whole vectors."""
    spared = (gates * precision.padded(units) - precision.padded(gates * units)) // precision.lanes
    return spared * (inputs + units) >= _PACKED_STEP or flips(inputs, gates * units, precision)


def fewest_rows_for_narrow_blocks(sizes: Sequence[int], softmax: bool, precision: Precision, training: bool) -> int:
    """From how many samples on it pays to fill vectors with samples in place of units; 0 for never."""
    if max(sizes) > precision.panel:
        return 0
    lanes, product, activation = precision.lanes, 1.5 if training else 0.5, _ACTIVATION + 3 * training
    by_row, narrow, parameters = 20.0 if training else 9.0, 2 + 0.3 * (sizes[0] + sizes[-1]), 0
    for index, (inputs, units) in enumerate(pairwise(sizes)):
        if flips(inputs, units, precision):
            by_row += product * units * math.ceil(inputs / lanes) + _LANE_SUM
        else:
            by_row += product * inputs * math.ceil(units / lanes)
        is_hidden = index < len(sizes) - 2
        by_row += is_hidden * activation * math.ceil(units / lanes) + 5 * training
        narrow += (product * inputs + is_hidden * activation) * units / lanes
        parameters += (inputs + 1) * units
    if softmax:
        by_row, narrow = by_row + _SOFTMAX_ROW, narrow + activation * sizes[-1] / lanes
    if narrow >= by_row:
        return 0
    per_block = 2 * parameters * training  # each weight's gradient ends as a sum over lanes
    rows = math.ceil(max(per_block / (by_row - narrow), (lanes * narrow + per_block) / by_row))
    return max(rows, 2) if rows <= MOST_NARROW_ROWS else 0

"""The records that kernels read. Every address in them is the device's."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbp._cuda.formulas import CELL_FORMULAS
from fastbp._cuda.primitives import records
from fastbp._native.records import Record
from fastbp._plan import Plan
from fastbp._script import Pass, Stretch
from fastbp._tables import Model, Piece, Stage

NO_CELL = -1


class Link(Record):
    """A stage of the plan, in the order in which a time step runs them."""

    stage: Stage
    head: Stage  # the first stage of its layer, which has the state
    formula: int  # of the cell that it ends, or NO_CELL
    sums: int  # that cell's sections
    saved: int
    section: int  # from one section of the state to the next
    panel: int  # the plan's layout of weights
    lanes: int


class Strided(Record):
    """An array seen as sequences of steps of columns. Strides are in bytes."""

    kind: int  # 0 if there is no array
    address: int
    starts: int  # a table of each sequence's address, if they lie apart
    sequence_stride: int
    step_stride: int
    column_stride: int


class Task(Record):
    """One network's work in a launch."""

    model: Model  # its `stages` are links
    x: Strided
    y: Strided
    weights: Strided
    state: Strided
    out: Strided
    labels: int  # whether y holds class numbers
    weight_factor: float
    sum_tolerance: float  # for a row of probabilities
    loss: int
    l2: float
    clip: float  # or 0
    shrink: float  # keeps the square of any finite number finite
    moment_count: int
    updates_allowed: int
    pass_count: int
    passes: int
    stretches: int
    order: int  # of the samples, or 0
    update_table: int
    moments: int
    gradient: int
    carried: int  # a state for each slot
    # How blocks work. Each has `block_bytes` of scratch: its scores, a gradient, then a workspace.
    tile: int  # samples or sequences at a time
    capacity: int  # rows of a workspace
    shared_weights: int  # their bytes in shared memory, or 0 if they do not fit
    shared_workspace: int  # whether that fits after them
    scratch: int
    block_bytes: int
    gradient_at: int
    workspace_at: int
    # Results: of the latest pass, then of all of them.
    loss_sum: float
    weight_sum: float
    targets: float
    penalty: float
    total_loss: float
    total_weight: float
    updates: int
    fault: int


link_at, model_at, pass_at, piece_at, stretch_at, task_at = map(records, (Link, Model, Pass, Piece, Stretch, Task))


def as_bytes(record: Any) -> np.ndarray:
    """A view of a record, or of a table of them."""
    return np.frombuffer(record, np.uint8)


def links_of(plan: Plan) -> np.ndarray:
    """The plan's links, as bytes."""
    precision, inner, links = plan.precision, iter(plan.stages[len(plan.cells) :]), []
    for head, cell in zip(plan.stages, plan.cells, strict=False):
        for stage in (head, *(next(inner) for _ in range(head.inner_count))):
            section = precision.padded(stage.outputs.columns)
            links.append(Link(stage, head, NO_CELL, 0, 0, section, precision.panel, precision.lanes))
        if cell is not None:
            formula = cell.formulas[stage.activation if len(cell.formulas) > 1 else 0]
            last = links[-1]
            last.formula, last.sums, last.saved = CELL_FORMULAS.index((cell, formula)), cell.sums, cell.saved
    return np.concatenate([*map(as_bytes, links)])


def model_on_device(model: Model, links: np.ndarray, units: Sequence[np.ndarray], addresses: Sequence[Any]) -> Model:
    """A copy of `model`, given the addresses of its links, its weights and its two tables of units."""
    copy = Model.from_buffer_copy(model)
    copy.stages, copy.weights, *starts = addresses
    copy.stage_count = len(links) // ctypes.sizeof(Link)
    for rescaling, table, start in zip((copy.input_units, copy.output_units), units, starts, strict=True):
        rescaling.offset, rescaling.scale, rescaling.reciprocal = (start + row * table.strides[0] for row in range(3))
    return copy

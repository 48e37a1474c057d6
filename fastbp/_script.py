"""A script: the passes that one launch on a GPU makes. The CPU's schedule writes it and the GPU reads it."""

from fastbp._formulas.updates import Coefficients
from fastbp._native.records import Record

# A pass's goal. ADVANCE only moves states on; APPLY steps along a gradient that is given.
ADVANCE, PREDICT, EVALUATE, GRADIENT, UPDATE, APPLY = range(6)
# Where states are read and written: the caller's array, by sequence, or between passes, by slot.
NOWHERE, CALLER, CARRIED = range(3)
# A row of the table of updates holds `Coefficients`, then the two betas' powers after that update.
UPDATE_COLUMNS = len(Coefficients._fields) + 2


class Stretch(Record):
    """The steps of one sequence that a pass unfolds."""

    sequence: int
    slot: int
    start: int
    steps: int
    scored: int  # the first step that is scored or predicted, counted from `start`


class Pass(Record):
    """One batch."""

    goal: int
    first: int  # of its stretches, or of its samples' places in the order
    count: int
    steps: int  # of its longest stretch
    reads: int
    writes: int

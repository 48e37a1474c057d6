"""Whether a trainer's updates are quicker on one thread, found by trying. The results are the same either way.

Where cores share no cache, passing a small update between them can cost more than it saves.
"""

import math

from fastbp._native.compiler import kernel
from fastbp._native.records import Record
from fastbp._native.system import larger, smaller

MOST_TRIED_CYCLES = 1.5e6  # of an update; threads always pay on a longer one
# A spell outlasts the start of a helper, and the move of the weights between caches.
SPELL_UPDATES, SPELL_SECONDS = 4, 0.0004
FEWEST_SPELLS, MOST_SPELLS = 2, 128  # between two trials


class Pace(Record):
    is_alone: int
    is_trial: int
    spells: int  # since the last trial
    interval: int  # in spells; it grows while trials change nothing
    to_beat: float
    # The spell in hand. Its speed is its best update's, which no interruption has slowed.
    updates: int
    seconds: float
    speed: float


@kernel
def note_update(pace: Pace, cycles: float, seconds: float) -> None:
    if cycles > MOST_TRIED_CYCLES:
        pace.is_alone = pace.is_trial = 0
        return
    pace.updates, pace.seconds = pace.updates + 1, pace.seconds + seconds
    pace.speed = larger(pace.speed, cycles / seconds if seconds else math.inf)
    if pace.updates < SPELL_UPDATES or pace.seconds < SPELL_SECONDS:
        return
    pace.spells += 1
    if pace.is_trial:
        is_better = pace.speed > pace.to_beat
        pace.is_alone, pace.is_trial, pace.spells = pace.is_alone if is_better else 1 - pace.is_alone, 0, 0
        pace.interval = smaller(4 * larger(0 if is_better else pace.interval, FEWEST_SPELLS), MOST_SPELLS)
    elif pace.spells >= larger(pace.interval, FEWEST_SPELLS):
        pace.is_alone, pace.is_trial, pace.to_beat = 1 - pace.is_alone, 1, pace.speed
    pace.updates, pace.seconds, pace.speed = 0, 0.0, 0.0

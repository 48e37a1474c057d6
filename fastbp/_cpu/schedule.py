"""Which samples, and which stretches of which sequences, each update of an epoch trains on."""

from fastbp._cpu.batch import copy_state, run_blocks, use_states
from fastbp._cpu.binding import length_of
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, Lane
from fastbp._cpu.learner import CHUNKS, SLIDING, WHOLE, WINDOWS, Learner, Progress
from fastbp._native.bridge import ABSENT
from fastbp._native.compiler import inline
from fastbp._native.records import Ints
from fastbp._native.system import clear_bytes, copy_bytes, high_product, larger, pieces_of, size_of, smaller

_GOLDEN, _MIX1, _MIX2 = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@inline
def random_below(progress: Progress, bound: int) -> int:
    """SplitMix64. The masks make the shifts logical."""
    progress.random += _GOLDEN
    bits = progress.random
    bits = (bits ^ (bits >> 30 & (1 << 34) - 1)) * _MIX1
    bits = (bits ^ (bits >> 27 & (1 << 37) - 1)) * _MIX2
    return high_product(bits ^ (bits >> 31 & (1 << 33) - 1), bound)


@inline
def windows_in(learner: Learner, length: int) -> int:
    """Enough windows to score a sequence's steps about once."""
    return pieces_of(larger(length - learner.washout, 0), learner.length - learner.washout)


@inline
def put_in_order(learner: Learner, job: Job, order: Ints, items: int, shuffle: int) -> None:
    """List an epoch's samples or sequences; under `Windows`, a sequence once for each of its windows."""
    if learner.truncation == WINDOWS:
        place = 0
        for sequence in range(job.data.sequences):
            for _ in range(windows_in(learner, length_of(job.data, sequence))):
                order[place], place = sequence, place + 1
    else:
        for place in range(items):
            order[place] = place
    for place in range(items - 1 if shuffle else 0, 0, -1):
        other = random_below(learner.progress, place + 1)
        order[place], order[other] = order[other], order[place]


@inline
def carries_state(learner: Learner) -> bool:
    return (learner.truncation == CHUNKS) | (learner.truncation == SLIDING)


@inline
def open_lanes(learner: Learner, job: Job) -> None:
    """Give each of the batch's sequences a lane, set at its first window."""
    data, model = job.data, job.model
    for index in range(job.count):
        lane, place = job.lanes[index], job.first + index
        lane.sequence = job.order[place] if job.order else place if data.sequences > 1 else 0
        length = length_of(data, lane.sequence)
        lane.slot, lane.start = index, 0
        lane.steps = length if learner.truncation == WHOLE else smaller(length, learner.length)
        lane.scored = lane.steps - 1 if model.last_only else learner.washout
        if learner.truncation == SLIDING:
            lane.scored = larger(lane.scored, lane.steps - learner.stride)
        elif learner.truncation == WINDOWS:
            lane.start = random_below(learner.progress, length - lane.steps + 1)


@inline
def begin_sequences(learner: Learner, job: Job) -> None:
    """Open the batch's lanes, and set their states."""
    data = job.data
    open_lanes(learner, job)
    for index in range(job.count if data.state.kind else 0):
        copy_state(data.state, job.lanes[index].sequence, job.states, index, job.model.state_size)
    use_states(job.state_in, job.states)
    use_states(job.state_out, job.states)
    if learner.truncation != CHUNKS:
        job.state_out.kind = ABSENT
    if not data.state.kind:
        if carries_state(learner):
            clear_bytes(job.states.address, job.count * job.states.sequence_stride)
        else:
            job.state_in.kind = ABSENT


@inline
def advance_contexts(job: Job) -> None:
    """Run the lanes' states forward over their steps with the present weights."""
    job.goal, job.state_out.kind = PREDICT, job.states.kind
    run_blocks(job)
    job.goal, job.state_out.kind = DIFFERENTIATE, ABSENT


@inline
def move_lanes(learner: Learner, job: Job) -> bool:
    """Move each lane on after an update, and drop those that have run out.

    Returns whether the lanes now hold steps for the contexts to advance over, before `slide_lanes`.
    """
    running = 0
    for index in range(job.count if carries_state(learner) else 0):
        lane = job.lanes[index]
        left = length_of(job.data, lane.sequence) - (lane.start + lane.steps)
        if left:
            if learner.truncation == SLIDING:
                lane.steps = smaller(left, learner.stride)
            else:
                lane.start, lane.steps = lane.start + lane.steps, smaller(left, learner.length)
                lane.scored = learner.washout - lane.start
            copy_bytes(lane, job.lanes[running], size_of(Lane))
            running += 1
    job.count = running
    return running > 0 and learner.truncation == SLIDING


@inline
def slide_lanes(learner: Learner, job: Job) -> None:
    for index in range(job.count):
        lane = job.lanes[index]
        lane.start += lane.steps
        lane.scored = larger(learner.length - lane.steps, learner.washout - lane.start)
        lane.steps = learner.length


@inline
def next_windows(learner: Learner, job: Job) -> None:
    if move_lanes(learner, job):
        advance_contexts(job)
        slide_lanes(learner, job)

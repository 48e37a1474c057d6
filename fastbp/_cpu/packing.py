"""Which row of a workspace each step of a block's sequences takes, and where that step is in the caller's arrays."""

from fastbp._cpu.binding import Data
from fastbp._cpu.cutting import FEWEST_NARROW_LANES, SPAN_ROWS, narrow_pays
from fastbp._cpu.job import Job, Lane, indices_of, workspace_of
from fastbp._cpu.scratch import ADDRESS_ROOM, LANE_TABLES, capacity_for
from fastbp._cpu.sources import CACHED_NUMBERS, LONG_ROW, Picks, Source, locate, prefetch_rows, row_size, steps_from
from fastbp._cpu.team import Team
from fastbp._cpu.time_loop import first_row
from fastbp._cpu.workspace import Rows
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter, Value
from fastbp._native.records import Ints, Reals, Record, Ref
from fastbp._native.system import copy_bytes, larger, padded, pieces_of, size_of, smaller, unset


class Block(Record):
    memory: Reals
    capacity: int
    narrow: int
    team: Ref[Team]
    lanes: Ref[Lane]  # longest first
    sequences: int
    span: int  # steps that go through all the layers together
    all_scored: int  # the first step that every lane scores
    unread: int  # nothing reads the outputs of this many first steps, so the last dense layers skip them
    origin: int  # the step of the lanes that is step 0 of the workspace
    offsets: Ints
    addresses: Ints  # scratch for the rows of one span
    # The address of each lane's first step.
    x_starts: Ints
    y_starts: Ints
    weight_starts: Ints
    out_starts: Ints


@inline
def _sort_longest_first(lanes: Lane, count: int) -> None:
    moved = unset(Lane)
    for index in range(1, count):
        place = index
        while place and lanes[place - 1].steps < lanes[index].steps:
            place -= 1
        if place < index:
            copy_bytes(lanes[index], moved, size_of(Lane))
            copy_bytes(lanes[place], lanes[place + 1], (index - place) * size_of(Lane))
            copy_bytes(moved, lanes[place], size_of(Lane))


@inline
def open_block(job: Job, task: int, thread: int, block: Block) -> None:
    first, memory = (job.first_block + task) * job.block_size, workspace_of(job, task, thread)
    lanes, count = job.lanes[first], smaller(job.block_size, job.count - first)
    _sort_longest_first(lanes, count)
    rows, padded_rows, all_scored = 0, 0, 0
    for index in range(count):
        rows, all_scored = rows + lanes[index].steps, larger(all_scored, lanes[index].scored)
        padded_rows += padded(1) * lanes[index].steps if index == padded(index) else 0
    # The block takes only the room that it needs, so that it touches few pages.
    narrow_capacity = capacity_for(job, float(padded_rows), padded(count), True)
    may_be_narrow = job.may_be_narrow != 0 and count >= FEWEST_NARROW_LANES and narrow_capacity <= job.capacity
    block.narrow = may_be_narrow and narrow_pays(job, rows, padded_rows, pieces_of(padded_rows, SPAN_ROWS))
    block.capacity = int(narrow_capacity if block.narrow else capacity_for(job, float(rows), count, False))
    block.memory, block.lanes, block.sequences, block.team = memory, lanes, count, job.idle_team
    block.span = SPAN_ROWS // first_row(count, block.narrow != 0)
    block.all_scored, block.origin, block.addresses = all_scored, 0, indices_of(job, memory)
    block.offsets = block.addresses + (1 + LANE_TABLES) * ADDRESS_ROOM
    block.offsets[0] = 0


@inline
def starts_in(source: Source, block: Block, table: int) -> Ints:
    starts = block.addresses + (1 + table) * ADDRESS_ROOM
    for index in range(block.sequences if source.kind else 0):
        starts[index] = locate(source, block.lanes[index].sequence, block.lanes[index].start)
    return starts


@inline
def pack(block: Block, steps: int) -> None:
    running, row = block.sequences, 0
    for t in range(steps):
        while block.lanes[running - 1].steps <= block.origin + t:
            running -= 1
        block.offsets[t], row = row, first_row(row, block.narrow != 0) + running
    block.offsets[steps], block.offsets[steps + 1] = row, first_row(row, block.narrow != 0)


@inline
def rows_of(block: Block, start: int, stop: int) -> Rows:
    """In a narrow block, with the idle rows that fill each step's last vector."""
    narrow = block.narrow != 0
    first = first_row(block.offsets[start], narrow)
    total = first_row(block.offsets[stop], narrow) - first
    return Rows(block.memory, block.capacity, first, total, False, narrow, first, block.team)


@primitive()
def _list_step(e: Emitter, starts: Value, running: Value, shift: Value, addresses: Value) -> None:
    """Idle rows repeat the last lane: it is safe to read, and `write_columns` writes it after them."""
    last = e.load_scalar(starts + (running - 1))
    with e.loop(0, running, e.lanes) as lane:
        e.store(addresses + lane, e.where(e.first_lanes(running - lane), e.load(starts + lane), last) + shift)


@kernel
def pick(source: Source, starts: Ints, block: Block, start: int, stop: int) -> Picks:
    """The source's rows for a span of steps, in the workspace's order."""
    if block.sequences == 1:
        return steps_from(source, block.lanes.sequence, block.lanes.start + block.origin + start)
    first = rows_of(block, start, stop).first
    for t in range(start, stop):
        row, shift = first_row(block.offsets[t], block.narrow != 0), (block.origin + t) * source.step_stride
        _list_step(starts, block.offsets[t + 1] - row, shift, block.addresses + (row - first))
    return Picks(source.kind, 0, 1, block.addresses, source.column_stride)


@inline
def prefetch_span(
    data: Data, source: Source, starts: Ints, columns: int, narrow: bool, block: Block, start: int, stop: int
) -> None:
    """Ask for the span after this one, as the processor cannot follow so many streams."""
    if (
        block.sequences > 1
        and data.total * columns > CACHED_NUMBERS
        and source.step_stride == row_size(source, columns)
        and (narrow or source.step_stride < LONG_ROW)
    ):
        running = rows_of(block, stop - 1, stop).total if block.origin + stop < block.lanes.steps else 0
        following = Picks(source.kind, (block.origin + stop) * source.step_stride, 1, starts, source.column_stride)
        prefetch_rows(following, smaller(running, block.sequences), (stop - start) * source.step_stride)

"""The memory that a job's blocks work in."""

from fastbp import _faults as faults
from fastbp._cpu.cutting import GROUP_ROWS, SPAN_ROWS, block_size, is_cooperative, may_be_narrow
from fastbp._cpu.job import DIFFERENTIATE, Job, Lane, Room, Rooms
from fastbp._native.bridge import FLOAT64, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import ALIGNMENT, Address
from fastbp._native.system import (
    align,
    allocate,
    clear_bytes,
    free,
    itemsize,
    lanes,
    larger,
    padded,
    pieces_of,
    size_of,
    smaller,
)

ADDRESS_ROOM, LANE_TABLES = SPAN_ROWS + 16, 4  # a table of addresses may be overrun by a vector
MOST_NARROW_WASTE = 4  # rows of a narrow workspace for each step of the data


@kernel
def grow(call: Call, job: Job, room: Room, size: int) -> int:
    """To at least `size` bytes. What it held is lost, unless that fails."""
    if size > room.size:
        memory = allocate(size + ALIGNMENT) if size <= job.model.memory_limit else 0
        if not memory:
            return refuse(call, faults.TOO_LARGE, faults.X, size // 10**6, 0, 0)
        free(room.memory)
        room.memory, room.size, room.start = memory, size, align(memory)
    return faults.OK


@inline
def _take(job: Job, size: int) -> Address:
    job.workspaces += align(size)
    return job.workspaces - align(size)


@inline
def capacity_for(job: Job, rows: float, running: int, narrow: bool) -> float:
    """Of a workspace for a block of so many rows, and for the next states of the sequences that are running."""
    keeps_one_span = job.model.state_size != 0 and job.goal != DIFFERENTIATE
    rows = (smaller(rows, float(SPAN_ROWS)) if keeps_one_span else rows) + running
    # An odd number of vectors, so that the rows of a narrow matrix spread over the cache, and one to spare.
    return float((pieces_of(int(rows), lanes()) + 1 | 1) * lanes()) if narrow else rows


@kernel
def _reserve(call: Call, job: Job, items: int, longest: int, total: int, threads: int) -> int:
    model, training = job.model, job.goal == DIFFERENTIATE
    block = block_size(job, items, longest)
    blocks, cooperative = pieces_of(items, block), is_cooperative(model, job.goal, items)
    narrow, indices = may_be_narrow(job, items, longest), 0.0
    capacity = capacity_for(job, float(block), 0, narrow)
    if model.state_size:
        steps, running = float(longest if training else smaller(longest, SPAN_ROWS)), padded(block) if narrow else block
        rows = smaller(running * steps, float(total) * (MOST_NARROW_WASTE if narrow else 1))
        capacity, indices = capacity_for(job, rows, running, narrow), (1 + LANE_TABLES) * ADDRESS_ROOM + steps + 2.0
    job.width = model.width if training else model.forward_width
    workspace = capacity * job.width * itemsize() + 8.0 * indices  # in floats, which cannot overflow
    parameters = model.size * itemsize() if training else 0
    mirror = model.mirror_size * itemsize() if training else 0
    per_item = size_of(Lane) + 8.0 * model.state_size if model.state_size else 0.0
    while True:
        wave = 1 if cooperative or threads == 1 else smaller(blocks, threads * (4 if training else 32))
        spares = wave if blocks > 1 and (wave > 1 or model.state_size) else 0
        tasks = larger(larger(wave, model.piece_count), pieces_of(block, GROUP_ROWS))
        workspaces = smaller(threads, wave)
        size = workspaces * (workspace + 2 * ALIGNMENT) + (1.0 + spares) * parameters + mirror
        size += items * per_item + 24.0 * tasks + 8 * ALIGNMENT
        if threads == 1 or size <= model.memory_limit // 2:
            break
        threads = 1

    job.reserved_items = 0
    if size > model.memory_limit or grow(call, job, job.rooms.scratch, int(size)):
        code = faults.TOO_LONG if training and model.state_size else faults.TOO_LARGE
        return refuse(call, code, faults.X, int(size / 1e6), longest, 0)
    if job.backup_size and grow(call, job, job.backup, job.backup_size):
        return faults.TOO_LARGE

    job.threads, job.block_size, job.cooperative, job.wave = threads, block, cooperative, wave
    job.may_be_narrow = narrow
    job.capacity, job.workspace_size, job.workspaces = int(capacity), align(int(workspace)), job.rooms.scratch.start
    job.gradient, job.mirror_room = _take(job, parameters), _take(job, mirror)
    job.spare_gradients, job.partials = _take(job, spares * parameters), _take(job, 24 * tasks)
    job.lanes = _take(job, items * size_of(Lane) if model.state_size else 0)
    job.states.kind, job.states.address = FLOAT64, _take(job, items * model.state_size * 8)
    job.states.sequence_stride, job.states.column_stride = model.state_size * 8, 8
    job.reserved_items, job.reserved_longest, job.reserved_total = items, longest, total
    return faults.OK


@inline
def reserve(call: Call, job: Job, items: int, longest: int, total: int, threads: int) -> int:
    """Make room for batches of up to `items` samples or lanes, of `longest` steps each and `total` in all."""
    fits = (job.reserved_items == items) & (job.reserved_longest == longest) & (job.reserved_total == total)
    if not (fits and job.reserved_threads == threads and job.reserved_goal == job.goal):
        job.reserved_threads, job.reserved_goal = threads, job.goal
        return _reserve(call, job, items, longest, total, threads)
    return faults.OK


@kernel
def release(job: Job) -> int:
    for index in range(size_of(Rooms) // size_of(Room)):
        if job.rooms.scratch[index].memory:
            free(job.rooms.scratch[index].memory)
    clear_bytes(job.rooms, size_of(Rooms))
    job.reserved_items = 0
    return faults.OK

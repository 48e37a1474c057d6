"""The work of one batch: how it is cut into blocks, and the scratch that they use.

Shapes alone decide the blocks, and sums over blocks are taken in order, so threads change no bit.
"""

from fastbp import _faults as faults
from fastbp._costs import MOST_NARROW_ROWS
from fastbp._cpu.binding import Data
from fastbp._cpu.passes import Score
from fastbp._cpu.sources import Source
from fastbp._cpu.team import MOST_THREADS, Team
from fastbp._formulas.activations import SOFTMAX
from fastbp._formulas.losses import CROSS_ENTROPY
from fastbp._native.bridge import FLOAT64, Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import ALIGNMENT, NULL, Address, Doubles, Ints, Reals, Record, Ref
from fastbp._native.system import (
    align,
    allocate,
    as_ints,
    as_reals,
    free,
    itemsize,
    lanes,
    larger,
    padded,
    panel,
    pieces_of,
    size_of,
    smaller,
)
from fastbp._tables import Model

PREDICT, EVALUATE, DIFFERENTIATE = range(3)

SPAN_ROWS = MOST_NARROW_ROWS  # steps × sequences that go through all the layers together, while they are in cache
ADDRESS_ROOM, LANE_TABLES = SPAN_ROWS + 16, 4  # a table of addresses may be overrun by a vector
CACHED_BYTES = 8 * 2**20  # of a workspace, that can be expected to stay in the last level of cache
INPUT_BYTES = 20_000
FEWEST_NARROW_LANES = 4  # fewer wait on latency in either layout
MOST_NARROW_WASTE = 4  # rows of a narrow workspace for each step of the data
MOST_NARROW_STEPS = 2**14  # to unfold; the idle rows of longer sequences could take much memory
GROUP_ROWS = 16  # threads that work on one block split it at multiples of this
SHARED_SIZE = 8192  # parameters; work on fewer is quicker than handing it to another core
LARGE_SIZE = 65536  # parameters; more cost too much to stream for a few rows, or to copy for each block
# The least work, in cycles, that pays for a thread that is waiting, and for one that must be started.
CYCLES_PER_WAITING_THREAD, CYCLES_PER_NEW_THREAD = 25_000, 800_000
MAY_ASK_FOR_TEAM = 1  # in place of a team's address


class Lane(Record):
    """The stretch of one sequence that a batch unfolds."""

    sequence: int
    slot: int  # its row in the table of states
    start: int
    steps: int
    scored: int  # the first of those steps to be scored


class Job(Record):
    model: Ref[Model]
    data: Ref[Data]
    team: Ref[Team]
    goal: int
    loss: int
    # The batch: `count` lanes, or the samples from place `first` of `order` (null is 0, 1, 2, ...).
    count: int
    first: int
    order: Ints
    state_in: Source  # absent means zeros
    state_out: Source
    defers_gradient: int  # the optimiser will form each piece's gradient as it needs it, while it is in cache
    first_pieces: int  # of the first layer, if threads split its product by panels; or 0
    is_narrow: int  # for a dense network; each block of sequences chooses for itself
    # Its score.
    loss_sum: float
    weight_sum: float
    targets: float
    # The cut, from `reserve`.
    reserved_items: int
    reserved_longest: int
    reserved_total: int
    reserved_threads: int
    reserved_goal: int
    threads: int
    block_size: int  # samples or lanes
    may_be_narrow: int  # the workspaces have room for that layout
    cooperative: int  # threads split each block's rows, then its parameters, in place of taking whole blocks
    wave: int  # blocks that are offered to the threads at once
    first_block: int  # of the wave in hand
    capacity: int
    width: int
    workspace_size: int  # in bytes
    # The scratch, all in one allocation.
    memory: int
    memory_size: int
    workspaces: int
    gradient: Reals
    spare_gradients: Reals  # one for each block of a wave
    mirror_room: Reals
    mirror: Reals  # that room, or null if the batch in hand has too few rows to repay transposing the weights
    partials: Doubles  # three sums for each task
    lanes: Ref[Lane]
    states: Source
    # For the second-order optimisers.
    row_cycles: float  # their own work for each row
    row_threads: int  # how many threads can share that
    is_evaluated: int  # the score, `objective` and the gradient are those of the present weights
    objective: float  # the loss with its penalty
    has_converged: int
    extra_memory: int
    extra_size: int
    extra: int  # their scratch


@inline
def cycles(model: Model, rows: int, goal: int) -> float:
    """A rough cost, for choosing threads and for pausing in time."""
    passes, cost = (3.0, model.narrow_training) if goal == DIFFERENTIATE else (1.0, model.narrow_prediction)
    share = smaller(cost.row, 1.0) if rows >= SPAN_ROWS and not model.state_size else 1.0
    vectors = share * rows * (passes * 0.5 * model.size + 4.0 * model.forward_width) + 3.0 * passes * model.size
    return vectors / lanes() + 0.5 * rows * (model.inputs + model.outputs)


@inline
def _is_cooperative(model: Model, goal: int, items: int) -> bool:
    if model.state_size or goal != DIFFERENTIATE:
        return False
    return model.size >= LARGE_SIZE or (model.size >= SHARED_SIZE and items <= 2 * SPAN_ROWS)


@inline
def _cached_narrow_rows(model: Model) -> int:
    return CACHED_BYTES // (model.narrow_width * itemsize())


@inline
def narrow_pays(job: Job, rows: int, padded_rows: int, blocks: int) -> bool:
    model = job.model
    cost = model.narrow_training if job.goal == DIFFERENTIATE else model.narrow_prediction
    keeps_steps = job.goal == DIFFERENTIATE and model.state_size != 0
    row = cost.uncached_row if keeps_steps and padded_rows > _cached_narrow_rows(model) else cost.row
    return padded_rows * row + blocks * cost.block < rows


@inline
def _may_be_narrow(job: Job, items: int, longest: int) -> bool:
    model = job.model
    if job.goal == DIFFERENTIATE:
        # Only the cross-entropy spares softmax its backward pass, which has no narrow form.
        if model.stages[model.stage_count - 1].activation == SOFTMAX and job.loss != CROSS_ENTROPY:
            return False
        if longest > MOST_NARROW_STEPS or _is_cooperative(model, job.goal, items):
            return False
    rows = smaller(items, SPAN_ROWS)
    if not model.state_size:
        return narrow_pays(job, rows, padded(rows), 1)
    fewest = smaller(rows, lanes()) * longest
    return rows >= FEWEST_NARROW_LANES and narrow_pays(job, fewest, lanes() * longest, lanes() * longest // SPAN_ROWS)


@kernel
def _block_size(job: Job, items: int, longest: int) -> int:
    model, narrow = job.model, _may_be_narrow(job, items, longest)
    if not model.state_size:
        if _is_cooperative(model, job.goal, items):
            return smaller(items, 2 * SPAN_ROWS)
        if narrow and model.stages.product.reads_rows:  # the gradient should find the inputs in the level-1 cache
            cached = INPUT_BYTES // (model.x.stride * itemsize()) & -GROUP_ROWS
            return smaller(items, smaller(larger(cached, 2 * GROUP_ROWS), SPAN_ROWS))
        return smaller(items, SPAN_ROWS if narrow or model.size >= SHARED_SIZE else SPAN_ROWS // 2)
    most = panel() if narrow else 32 if model.size >= LARGE_SIZE else 16
    if narrow and job.goal == DIFFERENTIATE:
        most = larger(smaller(most, _cached_narrow_rows(model) // larger(longest, 1) & -lanes()), lanes())
    if cycles(model, items, job.goal) * longest < 2 * CYCLES_PER_WAITING_THREAD:
        return smaller(items, most)
    blocks = 2 * pieces_of(items, 2 * most)  # equal, and an even number, so that threads finish together
    size = larger(pieces_of(items, blocks), 4)
    return smaller(padded(size) if narrow else size, items)


@kernel
def ask_for_team(call: Call, job: Job, items: int, longest: int, rows: int, cycles_per_thread: int) -> int:
    """Have a caller that can start threads call again with as many as pay. Otherwise take its team."""
    job.team = NULL if call.team == MAY_ASK_FOR_TEAM else call.team
    if call.team == MAY_ASK_FOR_TEAM:
        model = job.model
        threads = int(smaller(cycles(model, rows, job.goal) / cycles_per_thread, float(MOST_THREADS)))
        if threads > 1 and not _is_cooperative(model, job.goal, items):
            threads = smaller(threads, pieces_of(items, _block_size(job, items, longest)))
        threads = larger(threads, int(smaller(rows * job.row_cycles / cycles_per_thread, float(job.row_threads))))
        if threads > 1:
            return refuse(call, faults.WANTS_TEAM, faults.X, threads, 0, 0)
    return faults.OK


@inline
def _take(job: Job, size: int) -> Address:
    job.workspaces += align(size)
    return job.workspaces - align(size)


@inline
def capacity_for(job: Job, rows: float, running: int, narrow: bool) -> float:
    """Of a workspace for a block of so many rows, and for the next states of the sequences that are running."""
    rows = (rows if job.goal == DIFFERENTIATE else smaller(rows, float(SPAN_ROWS))) + running
    # An odd number of vectors, so that the rows of a narrow matrix spread over the cache, and one to spare.
    return float((pieces_of(int(rows), lanes()) + 1 | 1) * lanes()) if narrow else rows


@kernel
def _reserve(call: Call, job: Job, items: int, longest: int, total: int, threads: int) -> int:
    model, training = job.model, job.goal == DIFFERENTIATE
    block = _block_size(job, items, longest)
    blocks, cooperative = pieces_of(items, block), _is_cooperative(model, job.goal, items)
    narrow, indices = _may_be_narrow(job, items, longest), 0.0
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
    if size > job.memory_size:
        memory = allocate(int(size)) if size <= model.memory_limit else 0
        if not memory:
            code = faults.TOO_LONG if training and model.state_size else faults.TOO_LARGE
            return refuse(call, code, faults.X, int(size / 1e6), longest, 0)
        free(job.memory)
        job.memory, job.memory_size = memory, int(size)

    job.threads, job.block_size, job.cooperative, job.wave = threads, block, cooperative, wave
    job.may_be_narrow = narrow
    job.capacity, job.workspace_size, job.workspaces = int(capacity), align(int(workspace)), align(job.memory)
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
        code = _reserve(call, job, items, longest, total, threads)
        if code:
            return code
    if job.threads == 1:
        job.team = NULL
    return faults.OK


@inline
def reserve_extra(call: Call, job: Job, size: int) -> int:
    if size > job.extra_size:
        memory = allocate(size + ALIGNMENT) if size <= job.model.memory_limit else 0
        if not memory:
            return refuse(call, faults.TOO_LARGE, faults.X, size // 10**6, 0, 0)
        free(job.extra_memory)
        job.extra_memory, job.extra_size, job.extra = memory, size, align(memory)
    return faults.OK


@kernel
def release(job: Job) -> int:
    free(job.memory)
    free(job.extra_memory)
    job.memory = job.memory_size = job.reserved_items = job.extra_memory = job.extra_size = 0
    return faults.OK


@inline
def workspace_of(job: Job, task: int, thread: int) -> Reals:
    return as_reals(job.workspaces + (task if job.wave <= job.threads else thread) * job.workspace_size)


@inline
def indices_of(job: Job, workspace: Reals) -> Ints:
    """Room for the tables of addresses and then the steps' offsets, after a recurrent network's buffers."""
    return as_ints(workspace + job.capacity * job.width)


@inline
def gradient_of(job: Job, task: int) -> Reals:
    """Where a wave's block puts its gradient. Going straight to the total must give the same bits."""
    return job.gradient if task < first_spare(job) else job.spare_gradients + task * job.model.size


@inline
def first_spare(job: Job) -> int:
    # A block of sequences adds to its gradient more than once, so it may only start the total.
    return 0 if job.model.state_size and job.first_block else 1


@inline
def put_partial(job: Job, task: int, sums: Score) -> None:
    job.partials[3 * task], job.partials[3 * task + 1], job.partials[3 * task + 2] = sums


@inline
def add_scores(job: Job, tasks: int) -> None:
    for task in range(tasks):
        job.loss_sum += job.partials[3 * task]
        job.weight_sum += job.partials[3 * task + 1]
        job.targets += job.partials[3 * task + 2]

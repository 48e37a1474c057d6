"""The work of one batch, as a record, and where each of its blocks finds its scratch."""

from fastbp._cpu.binding import Data
from fastbp._cpu.sources import Source
from fastbp._cpu.team import Team
from fastbp._native.compiler import inline
from fastbp._native.records import Address, Doubles, Ints, Reals, Record, Ref
from fastbp._native.system import as_ints, as_reals
from fastbp._tables import Model

PREDICT, EVALUATE, DIFFERENTIATE = range(3)


class Lane(Record):
    """The stretch of one sequence that a batch unfolds."""

    sequence: int
    slot: int  # its row in the table of states
    start: int
    steps: int
    scored: int  # the first of those steps to be scored


class Room(Record):
    """Memory that only grows, until it is released."""

    memory: int
    size: int
    start: Address  # on a cache line


class Rooms(Record):
    scratch: Room
    backup: Room  # of what was learnt, to undo training
    extra: Room  # for a second-order optimiser
    order: Room  # for `fit`, as is the next
    best: Room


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
    idle_team: Ref[Team]  # the team, while one thread has all the rows in hand; otherwise null
    is_narrow: int  # for a dense network; each block of sequences chooses for itself
    # Its score.
    loss_sum: float
    weight_sum: float
    targets: float
    wanted_threads: int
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
    rooms: Rooms
    backup: Ref[Room]  # if it trains: its own, or that of the trainer's job
    backup_size: int  # in bytes
    # The parts of the scratch.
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
def put_partial(job: Job, task: int, sums: tuple[float, float, float]) -> None:
    job.partials[3 * task], job.partials[3 * task + 1], job.partials[3 * task + 2] = sums


@inline
def add_scores(job: Job, tasks: int) -> None:
    for task in range(tasks):
        job.loss_sum += job.partials[3 * task]
        job.weight_sum += job.partials[3 * task + 1]
        job.targets += job.partials[3 * task + 2]

"""A trainer as data."""

from fastbp import _faults as faults
from fastbp._cpu.binding import Data
from fastbp._cpu.job import Job
from fastbp._cpu.pacing import Pace
from fastbp._native.bridge import Call, refuse
from fastbp._native.compiler import indirect, inline, kernel
from fastbp._native.records import Doubles, Reals, Record, Ref, offset_of
from fastbp._native.system import address, atomic_write, clear_bytes, compare_and_swap, thread_identity
from fastbp._tables import Model

WHOLE, CHUNKS, SLIDING, WINDOWS = range(4)
_OWNER_AT = offset_of(Model, "trainer_thread")


class Progress(Record):
    """With the weights and the moments, all that training changes."""

    updates: int
    beta1_power: float
    beta2_power: float
    random: int
    pairs: int  # that L-BFGS has remembered since it last forgot them all
    damping: float  # Levenberg-Marquardt's; 0 at first


class Stream(Record):
    """What `observe` remembers."""

    seen: int  # steps since the sequence began
    pending: int  # samples waiting for an update
    capacity: int  # samples in an update, or 0 if these settings allow no stream
    x: Reals  # those samples, scaled and padded
    y: Reals
    state: Doubles  # after the latest step
    context: Doubles  # before the first pending step


class Learner(Record):
    model: Ref[Model]
    loss: int
    batch_size: int
    truncation: int
    length: int
    stride: int
    washout: int
    l2: float
    clip: float  # or 0
    moment_count: int  # also picks the optimiser's formula
    rate: float
    schedule_length: int  # or 0 for a constant rate
    warmup: int
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    nesterov: int
    moments: Reals
    learnt_size: int  # in bytes, of the weights, the moments and the covariance
    goal: int  # of the jobs that it updates from
    # For the second-order optimisers.
    iterate: int  # the kernel that makes an update; 0 for the others
    searches: int  # whether that only ever takes steps that lower the loss of all the data
    row_stride: int  # of matrices with a column for each parameter
    noise: float
    drift: float
    covariance: Doubles
    progress: Progress
    stream: Stream
    pace: Pace
    job: Job  # for the calls that make one update; `fit` has its own
    data: Data


@indirect
def iterate(address: int, learner: Learner, job: Job, call: Call, undoable: bool) -> int:  # type: ignore[empty-body]
    """One update from the job's batch. The loss before it goes in `call.value`."""


@inline
def count_update(learner: Learner) -> None:
    learner.progress.updates, learner.model.as_built = learner.progress.updates + 1, 0


@inline
def forget_stream(learner: Learner) -> None:
    stream, size = learner.stream, learner.model.state_size * 8
    stream.seen = stream.pending = 0
    clear_bytes(stream.state, size)
    clear_bytes(stream.context, size)


@inline
def claim_as(model: Model, thread: int) -> int:
    """Returns 1 if that thread now trains the network, 0 if it did already, and -1 if another does."""
    owner = compare_and_swap(address(model) + _OWNER_AT, 0, thread)
    return 1 if not owner else 0 if owner == thread else -1


@inline
def claim(model: Model) -> int:
    return claim_as(model, thread_identity())


@inline
def unclaim(model: Model, claimed: int) -> None:
    if claimed > 0:
        atomic_write(address(model) + _OWNER_AT, 0)


@kernel
def claim_for_python(model: Model) -> int:
    return claim(model)


@kernel
def unclaim_for_python(model: Model, claimed: int) -> int:
    unclaim(model, claimed)
    return 0


@inline
def refuse_plainly(call: Call, code: int, number: int) -> int:
    return refuse(call, code, faults.X, number, 0, 0)

"""A trainer as data."""

from fastbp import _faults as faults
from fastbp._cpu.binding import Data
from fastbp._cpu.job import Job
from fastbp._native.bridge import Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Doubles, Reals, Record, Ref, offset_of
from fastbp._native.system import address, atomic_write, compare_and_swap, thread_identity
from fastbp._tables import Model

WHOLE, CHUNKS, SLIDING, WINDOWS = range(4)
_OWNER_AT = offset_of(Model, "trainer_thread")


class Progress(Record):
    """With the weights and the moments, all that training changes."""

    updates: int
    beta1_power: float
    beta2_power: float
    random: int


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
    backup: Reals  # of the weights, then the moments
    progress: Progress
    stream: Stream
    job: Job  # for the calls that make one update; `fit` has its own
    data: Data


@inline
def claim(model: Model) -> int:
    """Returns 1 if this thread now trains the network, 0 if it did already, and -1 if another does."""
    me = thread_identity()
    owner = compare_and_swap(address(model) + _OWNER_AT, 0, me)
    return 1 if not owner else 0 if owner == me else -1


@inline
def unclaim(model: Model, claimed: int) -> None:
    if claimed > 0:
        atomic_write(address(model) + _OWNER_AT, 0)


@kernel
def claim_for_python(model: Model) -> int:
    return claim(model)


@inline
def refuse_plainly(call: Call, code: int, number: int) -> int:
    return refuse(call, code, faults.X, number, 0, 0)

"""What the CPU does for work that runs on a GPU: it checks the arrays, and writes the schedule down."""

from fastbp._cpu.batch_calls import bind_prediction
from fastbp._cpu.binding import Data, bind_examples
from fastbp._cpu.job import Job
from fastbp._cpu.learner import CHUNKS, Learner
from fastbp._cpu.optimize import coefficients_of, scheduled_rate
from fastbp._cpu.runs import Run
from fastbp._cpu.scan import IN_FULL, check_values
from fastbp._cpu.schedule import move_lanes, open_lanes, put_in_order, slide_lanes
from fastbp._native.bridge import Call
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Doubles, Record, Ref
from fastbp._native.system import larger, smaller
from fastbp._script import ADVANCE, CALLER, CARRIED, NOWHERE, UPDATE, UPDATE_COLUMNS, Pass, Stretch
from fastbp._tables import Model


class Batch(Record):
    model: Ref[Model]
    loss: int
    washout: int
    state_argument: int
    data: Data


@kernel
def describe_prediction(batch: Batch, call: Call) -> int:
    """Takes x, out and state, which may be on the device."""
    return bind_prediction(batch.model, call, batch.data)


@kernel
def describe_examples(batch: Batch, call: Call) -> int:
    """Likewise for x, y, sample_weight and a state."""
    return bind_examples(batch.model, call, batch.data, batch.loss, batch.state_argument)


@kernel
def check_examples(batch: Batch, call: Call) -> int:
    """The same arrays, on the host. The call's value is the number of scored targets."""
    code = describe_examples(batch, call)
    if code:
        return code
    return check_values(batch.model, call, batch.data, batch.loss, batch.washout, batch.state_argument, IN_FULL)


class Script(Record):
    passes: Ref[Pass]
    stretches: Ref[Stretch]  # room for a batch for each pass
    room: int  # for passes; at least 2
    pass_count: int
    stretch_count: int
    reads: int  # where the batch in hand has its states


@inline
def _add_pass(script: Script, job: Job, goal: int, writes: int) -> None:
    new = script.passes[script.pass_count]
    new.goal, new.first, new.count, new.steps = goal, job.first, job.count, 1
    new.reads, new.writes = script.reads, writes
    script.pass_count += 1
    if job.model.state_size:
        new.first, new.steps = script.stretch_count, 0
        script.stretch_count += job.count
        for index in range(job.count):
            lane, stretch = job.lanes[index], script.stretches[new.first + index]
            stretch.sequence, stretch.slot, stretch.start = lane.sequence, lane.slot, lane.start
            stretch.steps, stretch.scored = lane.steps, lane.scored
            new.steps = larger(new.steps, lane.steps)


@kernel
def write_script(run: Run, script: Script) -> int:
    """Write the run's next passes. Returns 1 if they end an epoch, and 0 if there was no room for that."""
    learner, job = run.learner, run.job
    script.pass_count = script.stretch_count = 0
    while script.pass_count + 2 <= script.room:
        if not job.count:
            if not run.place and job.order:
                put_in_order(learner, job, job.order, run.items, run.orders.shuffle)
            job.first, job.count = run.place, smaller(run.batch_size, run.items - run.place)
            run.place, script.reads = run.place + job.count, CALLER
            if job.model.state_size:
                open_lanes(learner, job)
        _add_pass(script, job, UPDATE, CARRIED if learner.truncation == CHUNKS else NOWHERE)
        if move_lanes(learner, job):
            _add_pass(script, job, ADVANCE, CARRIED)
            slide_lanes(learner, job)
        script.reads = CARRIED
        if run.place == run.items and not job.count:
            run.place = 0
            return 1
    return 0


@kernel
def tabulate_updates(learner: Learner, table: Doubles, count: int) -> int:
    """Fill a row for each of the next updates. Returns how many of them the learning rate's schedule allows."""
    progress, beta1, beta2 = learner.progress, learner.beta1, learner.beta2
    power1, power2 = progress.beta1_power, progress.beta2_power
    if learner.schedule_length:
        count = smaller(count, larger(learner.schedule_length - progress.updates, 0))
    for index in range(count):
        rate = scheduled_rate(learner.rate, learner.schedule_length, learner.warmup, progress.updates + index)
        power1, power2 = power1 * beta1, power2 * beta2
        coefficients = coefficients_of(learner, rate, power1, power2)
        row = table + index * UPDATE_COLUMNS
        for column in range(UPDATE_COLUMNS - 2):
            row[column] = coefficients[column]
        row[UPDATE_COLUMNS - 2], row[UPDATE_COLUMNS - 1] = power1, power2
    return count

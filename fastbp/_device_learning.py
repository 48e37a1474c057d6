"""`evaluate`, `gradient`, `update` and `apply` with device="cuda"."""

import math
from typing import Any

import numpy as np

from fastbp import _arrays, _faults
from fastbp._arrays import as_finite
from fastbp._cpu import delegate
from fastbp._cpu.scan import SUM_TOLERANCE
from fastbp._cuda import memory
from fastbp._cuda.launch import Launcher, Member
from fastbp._cuda.tables import Task
from fastbp._device_arrays import on_device, original_of, readable, stand_in
from fastbp._device_calls import NOTHING, PASS, Session, all_data, bind, member_for, task_for
from fastbp._examples import Examples, examples_for
from fastbp._formulas.losses import SSE
from fastbp._learning import Learning
from fastbp._native.records import address_of
from fastbp._network import Network
from fastbp._script import (
    ADVANCE,
    APPLY,
    CALLER,
    CARRIED,
    EVALUATE,
    GRADIENT,
    NOWHERE,
    UPDATE,
    UPDATE_COLUMNS,
)


def _described(session: Session, learning: Learning, examples: Examples, batch: delegate.Batch) -> Task:
    bind(delegate.describe_examples, learning.network, batch, *map(session.residents.argument, examples))
    task = task_for(batch.data)
    task.weight_factor, task.sum_tolerance, task.loss = 1.0, SUM_TOLERANCE, learning.record.loss
    return task


def batch_for(learning: Learning, washout: int, state_argument: int = _faults.INITIAL_STATE) -> delegate.Batch:
    return delegate.Batch(learning.network._address, learning.record.loss, washout, state_argument)


def examples_task(session: Session, learning: Learning, examples: Examples, weight_factor: float) -> Task:
    """A task that reads examples which have passed their checks."""
    task = _described(session, learning, examples, batch_for(learning, 0))
    task.weight_factor = weight_factor
    return task


def scan_on_device(
    session: Session, learning: Learning, examples: Examples, batch: delegate.Batch, window: int = 0
) -> float | None:
    """The number of scored targets; it also sets the batch's weight factor. `window` is `Sliding`'s length.

    None leaves the scan to the CPU, because the examples are all on the host, or have a fault to be worded.
    """
    if not any(map(original_of, examples)):
        return None
    member = all_data(learning.network, _described(session, learning, examples, batch), batch, EVALUATE, NOWHERE)
    steps, scored = member.stretches["steps"], member.stretches["scored"]
    np.maximum(scored, np.minimum(steps, window) - learning.record.stride, out=scored)
    faults, weight, targets = session.launcher.scan(member)
    if faults or 0 < batch.washout >= batch.data.longest:
        return None
    if targets:
        if not (0 < weight < math.inf and targets / weight < math.inf):
            return None
        batch.data.weight_factor = 1.0 if batch.loss == SSE else targets / weight
    return targets


def on_host(examples: Examples) -> Examples:
    return Examples(*(original.on_host() if (original := original_of(array)) else array for array in examples))


def equip_to_learn(member: Member, learning: Learning) -> None:
    task, learner, count = member.task, learning.record, len(member.passes)
    task.l2, task.clip, task.moment_count = learner.l2, learner.clip, learner.moment_count
    member.moments, member.gradient = learning.moments.copy(), np.zeros_like(member.weights)
    member.update_table = table = np.zeros((count, UPDATE_COLUMNS))
    tabulate = delegate.tabulate_updates.callable(member.plan.precision)
    task.updates_allowed = tabulate(learning.address, address_of(table), count)


def keep_updates(member: Member, learning: Learning) -> None:
    """Make the launch's updates the trainer's, unless it diverged, and raise its fault if it has one."""
    task, progress = member.task, learning.record.progress
    if task.fault == _faults.DIVERGED:
        raise _faults.exception(task.fault, 0, progress.updates + task.updates + 1)
    if task.updates:
        powers = member.update_table[task.updates - 1, -2:]
        learning.network._weights[:], learning.moments[:] = member.weights, member.moments
        progress.updates, progress.beta1_power, progress.beta2_power = progress.updates + task.updates, *powers
        learning.network._model.as_built = False
    if task.fault:
        raise _faults.exception(task.fault, 0, learning.record.schedule_length)


def _scan(session: Session, learning: Learning, examples: Examples, batch: delegate.Batch) -> float:
    targets = scan_on_device(session, learning, examples, batch)
    return bind(delegate.check_examples, learning.network, batch, *on_host(examples)) if targets is None else targets


def _mean_loss(task: Task) -> float:
    return task.loss_sum / (1 if task.loss == SSE else task.targets) + task.penalty if task.weight_sum else 0.0


def evaluate(session: Session, learning: Learning, examples: Examples) -> float:
    batch = batch_for(learning, learning.record.washout)
    if not _scan(session, learning, examples, batch):
        raise _faults.exception(_faults.NOTHING_TO_SCORE, 0)
    task = examples_task(session, learning, examples, batch.data.weight_factor)
    session.launcher.run([all_data(learning.network, task, batch, EVALUATE, NOWHERE)])
    return _mean_loss(task)


def device_examples(network: Network, x: Any, y: Any, weights: Any, initial_state: Any) -> Examples:
    state = None if initial_state is None else _arrays.as_numbers("initial_state", stand_in(initial_state))
    return examples_for(network, stand_in(x), stand_in(y), stand_in(weights), state)


def train_on_batch(learning: Learning, x: Any, y: Any, weights: Any, state: Any, gradient: np.ndarray | None) -> float:
    """Given an array for the gradient, it makes no update."""
    network, session, state = learning.network, Session(), on_device(state) or _arrays.in_place("state", state)
    examples = device_examples(network, x, y, weights, None)._replace(state=state)
    washout = learning.record.washout if state is None else 0  # a state in mid-sequence is past its washout
    batch = batch_for(learning, washout, _faults.STATE)
    _scan(session, learning, examples, batch)
    task = examples_task(session, learning, examples, batch.data.weight_factor)
    with learning.exclusively():
        member = all_data(network, task, batch, UPDATE if gradient is None else GRADIENT, CARRIED)
        member.carried = network.initial_state(len(member.stretches))
        if state is not None:  # the caller's state changes only if all goes well
            hand_back = np.array([(ADVANCE, 0, len(member.stretches), 0, CARRIED, CALLER)], PASS)
            member.passes = np.concatenate([member.passes, hand_back])
        equip_to_learn(member, learning)
        session.launcher.run([member])
        keep_updates(member, learning)
    session.residents.bring_back(state)
    if gradient is not None:
        gradient[:] = member.gradient[network._plan.places]
    return _mean_loss(task)


def beside(x: Any, gradient: np.ndarray) -> Any:
    """The gradient, on the device if `x` is."""
    if memory.interface_of(x) is None:
        return gradient
    result = memory.empty(gradient.shape, gradient.dtype)
    result.copy_to_device(gradient)
    return result


def apply(learning: Learning, gradient: Any) -> None:
    network = learning.network
    gradient = as_finite("gradient", readable(gradient), (network.parameter_count,), network.dtype)
    with learning.exclusively():
        member = member_for(network, Task(), 1, np.array([(APPLY, 0, 0, 0, NOWHERE, NOWHERE)], PASS), NOTHING)
        equip_to_learn(member, learning)
        member.gradient[network._plan.places] = gradient
        Launcher().run([member])
        keep_updates(member, learning)

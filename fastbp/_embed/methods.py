"""The attributes and methods that networks and trainers have inside `@njit`."""

# Numba wants an overload's signature and its implementation's to be the same, annotations included.
# mypy: disable-error-code="no-untyped-def"

import functools
from typing import Any

import numpy as np
from numba import extending, types
from numba.core.errors import TypingError

from fastbp._cpu.learner import Learner
from fastbp._embed.calling import caller
from fastbp._embed.handles import NetworkType, TrainerType, network_of
from fastbp._native.system import as_record
from fastbp._tables import Model

# Inlined by Numba, a call leaves the user's loop free of reference counting, which costs more than a step.
_attribute = functools.partial(extending.overload_attribute, inline="always")
_network_method = functools.partial(extending.overload_method, NetworkType, inline="always")
_trainer_method = functools.partial(extending.overload_method, TrainerType, inline="always")

_step, _jacobian, _predict = (caller(name, out=1, written=(2,)) for name in ("step", "jacobian", "predict"))
_backward, _get, _set = caller("backward"), caller("get_parameters"), caller("set_parameters")
_train, _observe = caller("train_on_batch", written=(3,)), caller("observe", out=2)
_apply, _reset = caller("apply"), caller("reset")


def _dtype(owner: Any, x: Any = types.float32) -> Any:
    return getattr(np, owner.dtype) if getattr(x, "dtype", x) == types.float32 else np.float64


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


_attribute(NetworkType, "inputs")(lambda net: lambda net: as_record(Model, net._handle.owner).inputs)
_attribute(NetworkType, "outputs")(lambda net: lambda net: as_record(Model, net._handle.owner).outputs)
_attribute(NetworkType, "state_size")(lambda net: lambda net: as_record(Model, net._handle.owner).state_size)
_attribute(NetworkType, "parameter_count")(lambda net: lambda net: as_record(Model, net._handle.owner).parameter_count)
_attribute(TrainerType, "network")(lambda trainer: lambda trainer: network_of(trainer))
_attribute(TrainerType, "updates")(
    lambda trainer: lambda trainer: as_record(Learner, trainer._handle.owner).progress.updates
)


@_network_method("step")
def step(net, x, out=None, state=None):
    dtype = _dtype(net, x)

    def allocating(net, x, out=None, state=None):
        return net.step(x, np.empty(net.outputs, dtype), state)

    def in_place(net, x, out=None, state=None):
        _step(net, (x, out, state))
        return out

    return allocating if _is_absent(out) else in_place


@_network_method("jacobian")
def jacobian(net, x, out=None, state=None):
    dtype = _dtype(net, x)

    def allocating(net, x, out=None, state=None):
        return net.jacobian(x, np.empty((net.outputs + net.state_size, net.inputs + net.state_size), dtype), state)

    def in_place(net, x, out=None, state=None):
        _jacobian(net, (x, out, state))
        return out

    return allocating if _is_absent(out) else in_place


@_network_method("predict")
def predict(net, x, out=None, state=None):
    if _is_absent(out):
        raise TypingError("in compiled code, predict needs out")

    def in_place(net, x, out=None, state=None):
        _predict(net, (x, out, state))
        return out

    return in_place


@_network_method("backward")
def backward(net, x, dy):
    own, dtype = _dtype(net), _dtype(net, x)

    def implementation(net, x, dy):
        gradient, dx = np.empty(net.parameter_count, own), np.empty(x.shape, dtype)
        _backward(net, (x, dy, gradient, dx))
        return gradient, dx

    return implementation


@_network_method("initial_state")
def initial_state(net, batch=None):
    dtype = _dtype(net)
    if _is_absent(batch):
        return lambda net, batch=None: np.zeros(net.state_size, dtype)
    return lambda net, batch=None: np.zeros((batch, net.state_size), dtype)


@_network_method("get_parameters")
def get_parameters(net):
    dtype = _dtype(net)

    def implementation(net):
        vector = np.empty(net.parameter_count, dtype)
        _get(net, (vector,))
        return vector

    return implementation


@_network_method("set_parameters")
def set_parameters(net, vector):
    def implementation(net, vector):
        _set(net, (vector,))

    return implementation


@_attribute(TrainerType, "state")
def state(trainer):
    def implementation(trainer):
        latest, copy = as_record(Learner, trainer._handle.owner).stream.state, trainer.network.initial_state()
        for index in range(len(copy)):
            copy[index] = latest[index]
        return copy

    return implementation


@_trainer_method("update")
def update(trainer, x, y, sample_weight=None, state=None):
    return lambda trainer, x, y, sample_weight=None, state=None: _train(trainer, (x, y, sample_weight, state, None))


@_trainer_method("gradient")
def gradient(trainer, x, y, sample_weight=None, state=None):
    dtype = _dtype(trainer)

    def implementation(trainer, x, y, sample_weight=None, state=None):
        vector = np.empty(trainer.network.parameter_count, dtype)
        return _train(trainer, (x, y, sample_weight, state, vector)), vector

    return implementation


@_trainer_method("apply")
def apply(trainer, gradient):
    def implementation(trainer, gradient):
        _apply(trainer, (gradient,))

    return implementation


@_trainer_method("observe")
def observe(trainer, x, y, out=None):
    return lambda trainer, x, y, out=None: _observe(trainer, (x, y, out))


@_trainer_method("reset")
def reset(trainer):
    def implementation(trainer):
        _reset(trainer, (None,))

    return implementation

"""`predict` with device="cuda", and what every such call needs: the CPU checks, and the GPU computes."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp import _arrays, _faults
from fastbp._cpu import delegate
from fastbp._cpu.binding import Data
from fastbp._cpu.entries import call
from fastbp._cuda import memory
from fastbp._cuda.launch import Launcher, Member
from fastbp._cuda.tables import Strided, Task
from fastbp._device_arrays import OnDevice, Residents, has_kernel_dtype, on_device, readable
from fastbp._native.bridge import builtin
from fastbp._native.compiler import Kernel
from fastbp._native.lists import argument
from fastbp._native.records import address_of
from fastbp._native.target import Precision
from fastbp._prediction import Network, empty_prediction, prediction_in_place
from fastbp._script import CALLER, PREDICT, Pass, Stretch

PASS, STRETCH = np.dtype(Pass), np.dtype(Stretch)
NOTHING = np.empty(0)


class Session:
    """What one public call has on the device."""

    def __init__(self) -> None:
        self.residents, self.launcher = Residents(), Launcher()


@functools.cache
def _entry(kernel: Kernel[Any, int], precision: Precision) -> Callable[..., Any]:
    return builtin(kernel, precision, releases_gil=True)


def bind(kernel: Kernel[Any, int], network: Network, batch: delegate.Batch, *arrays: Any) -> float:
    return call(_entry(kernel, network._plan.precision), address_of(batch), *arrays)


def task_for(data: Data) -> Task:
    task = Task(labels=data.labels)
    for name in ("x", "y", "weights", "state", "out"):
        setattr(task, name, Strided(*(getattr(getattr(data, name), field[0]) for field in Strided._fields_)))
    return task


def member_for(network: Network, task: Task, longest: int, passes: np.ndarray, stretches: np.ndarray) -> Member:
    """It works on a copy of the weights, so that a launch that diverges spoils nothing."""
    longest = longest if network.state_size else 1
    script = (passes, stretches, NOTHING, NOTHING)
    changing = (network._weights.copy(), NOTHING, NOTHING, NOTHING)
    return Member(task, network._plan, network._model, network._units.tables, longest, *script, *changing)


def all_data(network: Network, task: Task, batch: delegate.Batch, goal: int, writes: int) -> Member:
    """One pass over every sample, or every sequence from start to end."""
    data, recurrent = batch.data, network.state_size > 0
    stretches = np.zeros(data.sequences if recurrent else 0, STRETCH)
    stretches["sequence"] = stretches["slot"] = np.arange(len(stretches))
    lengths: Any = data.lengths
    stretches["steps"] = (ctypes.c_int64 * data.sequences).from_address(lengths) if lengths else data.longest
    stretches["scored"] = stretches["steps"] - 1 if network.readout == "last" else batch.washout
    count, steps = (data.sequences, data.longest) if recurrent else (data.total, 1)
    return member_for(network, task, steps, np.array([(goal, 0, count, steps, CALLER, writes)], PASS), stretches)


def predict(network: Network, x: Any, out: Any, state: Any) -> Any:
    session, device_x = Session(), on_device(x)
    inputs: Any = device_x
    if device_x is None or not has_kernel_dtype(device_x):
        inputs = _arrays.as_inputs(readable(x), network.inputs, network.state_size > 0)
    if out is None:
        out = empty_prediction(network, inputs) if device_x is None else _empty_on_device(network, device_x)
    written = on_device(out) or argument(prediction_in_place(network, inputs, out))
    state = on_device(state) or _arrays.in_place("state", state)
    residents, batch = session.residents, delegate.Batch(network._address)
    source = residents.argument(argument(inputs))
    others = (residents.argument(written, copies=False), residents.argument(state))
    try:
        bind(delegate.describe_prediction, network, batch, source, *others)
    except _faults.OverlapError:
        bind(delegate.describe_prediction, network, batch, residents.argument(np.array(readable(x))), *others)
    session.launcher.run([all_data(network, task_for(batch.data), batch, PREDICT, CALLER)])
    residents.bring_back(written)
    residents.bring_back(state)
    return out


def _empty_on_device(network: Network, x: OnDevice) -> Any:
    leading = x.shape[: 2 if len(x.shape) == 3 else 1][: -1 if network.readout == "last" else None]
    return memory.empty((*leading, network.outputs), _arrays.result_dtype(network.dtype, x))  # type: ignore[arg-type]

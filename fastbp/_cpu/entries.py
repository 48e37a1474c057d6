"""The kernels that Python calls, each loaded or compiled when it is first needed."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from fastbp import _faults
from fastbp._cpu import batch_calls, epochs, parameters, queue, runs, sample_calls, stream
from fastbp._cpu.helpers import POOL
from fastbp._cpu.sequence_blocks import run_sequence_block
from fastbp._cpu.time_loop import cell_kernels
from fastbp._machine import clock, usable_cores
from fastbp._native.bridge import builtin
from fastbp._native.compiler import Kernel
from fastbp._native.records import address_of
from fastbp._native.target import Precision
from fastbp._plan import Plan
from fastbp._tables import Model

_RECOUNT_SECONDS = 0.02  # counting the cores costs as much as a small call
_Entry: TypeAlias = Kernel[Any, int] | Callable[[bool], Kernel[Any, int]]  # or one for each value of `is_recurrent`
NETWORK_ENTRIES: dict[str, _Entry] = {
    "step": sample_calls.step_for,
    "jacobian": sample_calls.jacobian,
    "predict": batch_calls.predict,
    "backward": batch_calls.backward,
    "get_parameters": parameters.get_parameters,
    "set_parameters": parameters.set_parameters,
}
TRAINER_ENTRIES: dict[str, _Entry] = {
    "train_on_batch": batch_calls.train_on_batch,
    "apply": batch_calls.apply,
    "observe": stream.observe_for,
    "reset": stream.reset,
}
_ENTRIES = {
    **NETWORK_ENTRIES,
    **TRAINER_ENTRIES,
    "evaluate": batch_calls.evaluate,
    "claim_run": runs.claim_run,
    "begin_run": runs.begin_run,
    "add_validation": runs.add_validation,
    "continue_run": epochs.continue_run,
    "close_epoch": runs.close_epoch_for_python,
    "end_run": runs.end_run,
    "continue_queue": queue.continue_queue,
    "end_queue": queue.end_queue,
}
# Too brief to be worth the wait that getting the GIL back can cost.
_KEEP_GIL = {"step", "jacobian", "observe", "reset", "claim_run", "begin_run", "close_epoch", "end_run"}


class Entries:
    """Has each entry as a builtin, `entry(owner, threads, *arrays)`."""

    def __init__(self, precision: Precision, is_recurrent: bool) -> None:
        self.precision, self.is_recurrent = precision, is_recurrent

    def kernel(self, name: str) -> Kernel[Any, int]:
        entry = _ENTRIES[name]
        return entry if isinstance(entry, Kernel) else entry(self.is_recurrent)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _ENTRIES:
            raise AttributeError(name)
        setattr(self, name, builtin(self.kernel(name), self.precision, releases_gil=name not in _KEEP_GIL))
        return getattr(self, name)


_entries_in = functools.cache(Entries)


def entries_for(plan: Plan, model: Model) -> Entries:
    """The entries, once the plan's recurrent stages know their cells' kernels."""
    if not plan.linked:
        for stage, cell in zip(plan.stages, plan.cells, strict=False):
            if cell is not None:
                kernels = cell_kernels(cell, stage.inner_count > 0)
                stage.unfold, stage.fold, stage.lone_step = (one.address(plan.precision) for one in kernels)
        plan.linked = True
    model.pool = address_of(POOL)
    if model.state_size:  # by address, so that a dense network does not wait for it to compile
        model.run_sequence_block = run_sequence_block.address(plan.precision)
    return _entries_in(plan.precision, model.state_size > 0)


def value_of(result: Any) -> float:
    if isinstance(result, tuple):
        raise _faults.exception(*result)
    return result


def cores_for(fault: tuple[int, ...]) -> int:
    """If the entry lacked only a count of the cores, that count, to call it again with. Otherwise 0."""
    if fault[0] != _faults.CORES_UNKNOWN:
        return 0
    POOL.cores = cores = usable_cores()
    POOL.cores_known_until = clock() + _RECOUNT_SECONDS
    return cores


def call(entry: Callable[..., Any], owner: int, *arrays: Any, threads: int | None = 1) -> float:
    """Call an entry, with as many threads as it wants and may have, and raise its fault if it has one."""
    result = entry(owner, threads or 0, *arrays)
    if type(result) is float:
        return result
    return value_of(entry(owner, cores, *arrays) if (cores := cores_for(result)) else result)

"""Sends networks and their scripts to the device, runs them, and fetches what changed.

The host keeps the weights between launches, so no failure on the device can lose them.
"""

import contextlib
import ctypes
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp._cuda import kernels
from fastbp._cuda.memory import Buffer, aligned, needing, wait_for_streams
from fastbp._cuda.primitives import THREADS
from fastbp._cuda.tables import Task, as_bytes, links_of, model_on_device
from fastbp._formulas.updates import shrink_factor
from fastbp._native.records import Address
from fastbp._plan import Plan
from fastbp._script import EVALUATE, GRADIENT
from fastbp._tables import Model

SHARED_BYTES = 48 * 1024  # what every GPU gives a block without being asked for more
DENSE_TILES, SEQUENCE_TILES = (32, 16, 8), (4, 2, 1)  # the first that fits in shared memory, or else the first
FEWEST_TILES_TO_SPREAD = 4
MOST_BLOCKS, MOST_SCRATCH = 1024, 2**30  # of one network at a time; further tiles wait for the next wave
MOST_SCANNING_BLOCKS = 128


@dataclass
class Member:
    """One network's part in a launch. The task and the last four arrays change in place."""

    task: Task
    plan: Plan
    model: Model
    units: Sequence[np.ndarray]
    longest: int  # steps in any pass that it may ever have, so that its tiles do not depend on the script
    passes: np.ndarray
    stretches: np.ndarray
    order: np.ndarray  # from the first pass's first sample on; empty for the natural order
    update_table: np.ndarray
    weights: np.ndarray
    moments: np.ndarray
    gradient: np.ndarray
    carried: np.ndarray

    def plan_blocks(self) -> int:
        """Choose the tile, and what goes in shared memory, from shapes alone. Returns the shared bytes."""
        task, model, size = self.task, self.model, aligned(self.weights.nbytes)
        unfolds = self.passes["goal"].max() >= GRADIENT
        steps, width = (max(self.longest, 1), model.width) if unfolds else (1, model.forward_width)
        lane_bytes, tiles = steps * width * self.weights.itemsize, SEQUENCE_TILES if model.state_size else DENSE_TILES
        task.shared_weights = size if size <= SHARED_BYTES else 0
        fitting = [tile for tile in tiles if task.shared_weights + tile * lane_bytes <= SHARED_BYTES]
        task.tile, task.shared_workspace = (fitting or tiles)[0], bool(fitting)
        lanes = min(task.tile, max(int(self.passes["count"].max()), 1))
        task.capacity, task.gradient_at = lanes * steps, aligned(3 * 8 * max(THREADS, task.tile))
        task.workspace_at = task.gradient_at + (size if unfolds else 0)
        task.block_bytes = task.workspace_at + (0 if fitting else aligned(lanes * lane_bytes))
        return task.shared_weights + (lanes * lane_bytes if fitting else 0)


def _start(kernel: Any, blocks: int, shared: int, *arguments: Any) -> None:
    kernel[blocks, THREADS, 0, max(aligned(shared), 16)](*arguments)


@contextlib.contextmanager
def _launching() -> Iterator[None]:
    with needing("the memory for a kernel's code and stacks"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Grid size")  # one small network does leave a GPU idle
        yield
    wait_for_streams()


class Launcher:
    """Keeps its buffers from one launch to the next."""

    def __init__(self) -> None:
        self._constant, self._changing, self._scratch, self._tasks = (Buffer() for _ in range(4))
        self._plans: dict[Plan, tuple[np.ndarray, list[Address], Buffer]] = {}

    def run(self, members: Sequence[Member]) -> None:
        """The members have one dtype, and at least one pass each."""
        shared, first = max(member.plan_blocks() for member in members), members[0]
        tiles = -(-int(first.passes["count"].max()) // first.task.tile)
        spreads = len(members) == 1 and tiles >= FEWEST_TILES_TO_SPREAD
        blocks = max(min(tiles, MOST_BLOCKS, MOST_SCRATCH // first.task.block_bytes), 1) if spreads else 1
        changing = [array for one in members for array in (one.weights, one.moments, one.gradient, one.carried)]
        self._point_tasks(members, changing, blocks)
        tasks = [as_bytes(member.task) for member in members]
        table = np.concatenate(tasks)
        arguments = (self._tasks.send([table])[0], first.weights.dtype.type(0))
        with _launching():
            if spreads:
                _spread(first, blocks, shared, arguments)
            else:
                _start(kernels.run_scripts, len(members), shared, *arguments)
        self._tasks.fetch([table])
        self._changing.fetch(changing)
        for task, row in zip(tasks, table.reshape(-1, ctypes.sizeof(Task)), strict=True):
            task[:] = row

    def scan(self, member: Member) -> list[float]:
        """Over the member's first pass: the faults in its data, the scored targets' weight, and their count."""
        count, steps = member.passes[["count", "steps"]][0].tolist()
        blocks = min(count * steps // THREADS + 1, MOST_SCANNING_BLOCKS)
        scores = np.empty((blocks, THREADS, 3))
        member.task.block_bytes = scores[0].nbytes
        self._point_tasks([member], [member.weights[:0]] * 4, blocks)
        (task,) = self._tasks.send([as_bytes(member.task)])
        with _launching():
            _start(kernels.scan_values, blocks, 0, task, member.weights.dtype.type(0))
        self._scratch.fetch([scores])
        with np.errstate(all="ignore"):  # bad weights may overflow
            return scores.sum((0, 1)).tolist()

    def _point_tasks(self, members: Sequence[Member], changing: list[np.ndarray], blocks: int) -> None:
        """Send the members' arrays, and tell their tasks where they are."""
        constant = [a for one in members for a in (*one.units, one.passes, one.stretches, one.order, one.update_table)]
        scratch = self._scratch.lay_out([blocks * member.task.block_bytes for member in members])
        sent, live = self._constant.send(constant), self._changing.send(changing)
        for index, member in enumerate(members):
            task, (links, (links_at, pieces_at), _) = member.task, self._tables_of(member.plan)
            *units, task.passes, task.stretches, order, task.update_table = sent[6 * index : 6 * index + 6]
            weights, task.moments, task.gradient, task.carried = live[4 * index : 4 * index + 4]
            task.model = model_on_device(member.model, links, member.units, (links_at, weights, *units))
            task.model.pieces, task.scratch, task.pass_count = pieces_at, scratch[index], len(member.passes)
            task.order = order - 8 * int(member.passes["first"][0]) if member.order.size else 0
            task.shrink = shrink_factor(is_single=member.weights.itemsize == 4)

    def _tables_of(self, plan: Plan) -> tuple[np.ndarray, list[Address], Buffer]:
        if plan not in self._plans:
            links, buffer = links_of(plan), Buffer()
            self._plans[plan] = (links, buffer.send([links, as_bytes(plan.pieces)]), buffer)
        return self._plans[plan]


def _spread(member: Member, most_blocks: int, shared: int, arguments: tuple[Any, ...]) -> None:
    """The launches are queued in one stream, and the host does not wait between them."""
    for number, (goal, count) in enumerate(member.passes[["goal", "count"]].tolist()):
        tiles, adders = -(-count // member.task.tile), -(-member.model.size // THREADS) if goal >= GRADIENT else 1
        for first in range(0, tiles, most_blocks):
            blocks = min(most_blocks, tiles - first)
            _start(kernels.run_tiles, blocks, shared, *arguments, number, first)
            if goal >= EVALUATE:
                _start(kernels.add_tiles, adders, 0, *arguments, number, first, blocks)
        if goal >= GRADIENT:
            _start(kernels.finish_tiles, 1, 0, *arguments, number)

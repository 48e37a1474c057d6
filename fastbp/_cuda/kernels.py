"""The kernels. `run_scripts` gives each network a block; the three for tiles spread one network over many.

Both ways add the same tiles' gradients in the same order, so the choice does not change a result.
"""

from typing import Any

from numba import cuda, float64

from fastbp._cuda.doubles import add_tile_score
from fastbp._cuda.layers import Work, meet
from fastbp._cuda.optimize import finish_pass
from fastbp._cuda.primitives import DOUBLE, THREADS, kernel, pointer, start_of
from fastbp._cuda.scan import scan_step
from fastbp._cuda.tables import pass_at, task_at
from fastbp._cuda.tiles import run_tile
from fastbp._script import EVALUATE, GRADIENT


@cuda.jit(device=True)
def _take_block(task: Any, block: int, zero: Any) -> Work:
    """Bring the weights into shared memory, and put the workspace there, where they fit."""
    shared = start_of(cuda.shared.array(0, float64))
    weights, workspace = task.model.weights, task.scratch + block * task.block_bytes + task.workspace_at
    if task.shared_weights:
        source, copy, weights = pointer(weights, zero), pointer(shared, zero), shared
        for index in range(cuda.threadIdx.x, task.model.size, THREADS):
            copy[index] = source[index]
    if task.shared_workspace:
        workspace = shared + task.shared_weights
    cuda.syncthreads()
    return Work(cuda.threadIdx.x + 0, THREADS, pointer(weights, zero), pointer(workspace, zero), task.capacity, zero)


@kernel
def scan_values(tasks: int, zero: Any) -> None:
    """Each thread checks its share of the first pass's steps, and leaves its own score in the scratch."""
    task, thread = task_at(tasks, 0), cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    batch, scores = pass_at(task.passes, 0), pointer(task.scratch, DOUBLE)
    scores[3 * thread] = scores[3 * thread + 1] = scores[3 * thread + 2] = 0.0
    steps = max(batch.steps, 1)  # empty sequences have states too
    for row in range(thread, batch.count * steps, cuda.gridDim.x * THREADS):
        scan_step(task, zero, scores, thread, row // steps, row % steps)


@kernel
def run_scripts(tasks: int, zero: Any) -> None:
    task = task_at(tasks, cuda.blockIdx.x)
    work, gradient = _take_block(task, 0, zero), pointer(task.gradient, zero)
    for number in range(task.pass_count):
        if task.fault:
            break
        batch = pass_at(task.passes, number)
        for tile in range((batch.count + task.tile - 1) // task.tile):
            run_tile(work, task, batch, tile, 0, gradient, tile > 0)
            if work.thread == 0 and batch.goal >= EVALUATE:
                add_tile_score(task, 0, tile == 0)
            meet(work)
        finish_pass(work, task, batch.goal)
    weights = pointer(task.model.weights, zero)
    for index in range(work.thread, task.model.size if task.shared_weights else 0, THREADS):
        weights[index] = work.weights[index]


@kernel
def run_tiles(tasks: int, zero: Any, number: int, first_tile: int) -> None:
    """A block for each tile. Each leaves its gradient in its own scratch."""
    task, block = task_at(tasks, 0), cuda.blockIdx.x + 0
    if not task.fault:
        gradient = pointer(task.scratch + block * task.block_bytes + task.gradient_at, zero)
        work = _take_block(task, block, zero)
        run_tile(work, task, pass_at(task.passes, number), first_tile + block, block, gradient, False)


@kernel
def add_tiles(tasks: int, zero: Any, number: int, first_tile: int, blocks: int) -> None:
    """A thread for each parameter adds up the blocks' gradients, in order."""
    task, index = task_at(tasks, 0), cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if task.fault:
        return
    if index < task.model.size and pass_at(task.passes, number).goal >= GRADIENT:
        gradient = pointer(task.gradient, zero)
        total = gradient[index] if first_tile else zero
        for block in range(blocks):
            total += pointer(task.scratch + block * task.block_bytes + task.gradient_at, zero)[index]
        gradient[index] = total
    for block in range(blocks if index == 0 else 0):
        add_tile_score(task, block, first_tile + block == 0)


@kernel
def finish_tiles(tasks: int, zero: Any, number: int) -> None:
    """One block."""
    task = task_at(tasks, 0)
    if not task.fault:
        weights = pointer(task.model.weights, zero)
        work = Work(cuda.threadIdx.x + 0, THREADS, weights, weights, 0, zero)
        finish_pass(work, task, pass_at(task.passes, number).goal)

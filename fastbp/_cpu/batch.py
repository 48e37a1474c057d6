"""A whole batch: its blocks are handed to the threads, and their sums combined in order."""

from typing import Any

from fastbp._cpu.binding import length_of
from fastbp._cpu.cutting import GROUP_ROWS, LARGE_SIZE, SHARED_SIZE, WIDE_SIZE, narrow_pays
from fastbp._cpu.dense_blocks import (
    differentiate_piece,
    differentiate_sample,
    gather_part,
    multiply_first_panel,
    parts_of_block,
    propagate_part,
    run_dense_block,
    run_narrow_block,
    samples_in,
)
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, add_scores, first_spare
from fastbp._cpu.layers import mirror_piece
from fastbp._cpu.matrix import Matrix, map_vectors
from fastbp._cpu.sources import Source, locate, read_number, write_number
from fastbp._cpu.team import no_team, run_task, share, share_range
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.emitter import Emitter
from fastbp._native.records import NULL, Reals
from fastbp._native.system import address, address_of_kernel, copy_bytes, padded, panel, pieces_of, size_of, smaller
from fastbp._plan import PIECE_ROWS
from fastbp._tables import Piece


@inline
def piece_in(numbers: Reals, piece: Piece) -> Matrix:
    """A piece of the parameters, or of anything laid out like them, as one row."""
    return Matrix(numbers + piece.at, 1, piece.rows * piece.columns, 0)


@inline
def share_pieces(job: Job, task: int, context: int) -> None:
    if job.first_pieces:  # on their own, so that each thread gets the panels that it multiplied by
        share(job.team, task, context, job.first_pieces, True)
    share_range(job.team, task, context, job.first_pieces, job.model.piece_count, job.model.size >= SHARED_SIZE)


@primitive()
def _add(e: Emitter, part: Any, total: Any) -> None:
    map_vectors(e, lambda a, b: [a + b], [total, part], [total], masked=False)


@kernel
def _add_spare_gradients(job: Job, index: int, thread: int) -> None:
    piece = job.model.pieces[index]
    for task in range(first_spare(job), smaller(job.wave, pieces_of(job.count, job.block_size) - job.first_block)):
        _add(piece_in(job.spare_gradients + task * job.model.size, piece), piece_in(job.gradient, piece))


@kernel
def _mirror(job: Job, index: int, thread: int) -> None:
    mirror_piece(job.model, job.model.pieces[index], job.mirror)


_ADD_SPARES, _MIRROR = address_of_kernel(_add_spare_gradients), address_of_kernel(_mirror)
_PART, _PIECE = address_of_kernel(propagate_part), address_of_kernel(differentiate_piece)
_GATHER, _FIRST_PANEL = address_of_kernel(gather_part), address_of_kernel(multiply_first_panel)
_DENSE, _NARROW = address_of_kernel(run_dense_block), address_of_kernel(run_narrow_block)


@inline
def _has_many_rows(job: Job) -> bool:
    return job.count * job.reserved_longest >= job.model.mirrored_rows


@inline
def _first_pieces(job: Job) -> int:
    """Threads that split a large first layer by panels, not rows, keep its weights in their own caches."""
    product = job.model.stages.product
    if not (job.team and job.cooperative) or product.flipped or product.rows * product.columns < LARGE_SIZE:
        return 0
    is_even = product.columns % (panel() * job.threads) == 0
    return product.columns // panel() * pieces_of(product.rows, PIECE_ROWS) if is_even else 0


@inline
def _block_kernel(job: Job) -> int:
    return job.model.run_sequence_block if job.model.state_size else _NARROW() if job.is_narrow else _DENSE()


@kernel
def _make_mirror(job: Job) -> None:
    job.mirror = job.mirror_room
    share_pieces(job, _MIRROR(), address(job))


@kernel
def _run_waves(job: Job, blocks: int) -> None:
    while job.first_block < blocks and job.count:
        tasks = smaller(job.wave, blocks - job.first_block)
        is_lone = (parts_of_block(job) if job.cooperative else tasks) == 1
        job.idle_team = job.team if is_lone and job.model.size >= WIDE_SIZE else no_team()
        if job.cooperative:
            if job.first_pieces:
                share(job.team, _GATHER(), address(job), parts_of_block(job), True)
                share(job.team, _FIRST_PANEL(), address(job), job.model.stages.product.columns // panel(), True)
            share(job.team, _PART(), address(job), parts_of_block(job), True)
            add_scores(job, pieces_of(samples_in(job, job.first_block), GROUP_ROWS))
            if not job.defers_gradient:
                share_pieces(job, _PIECE(), address(job))
        else:
            share(job.team, _block_kernel(job), address(job), tasks, True)
            if job.goal != PREDICT:
                add_scores(job, tasks)
            if job.goal == DIFFERENTIATE and tasks > first_spare(job):
                share_pieces(job, _ADD_SPARES(), address(job))
        job.first_block += tasks


@kernel
def run_blocks(job: Job) -> None:
    job.loss_sum = job.weight_sum = job.targets = 0.0
    blocks, job.first_block = 1 if job.count <= job.block_size else pieces_of(job.count, job.block_size), 0
    may_be_narrow = job.may_be_narrow != 0 and not job.model.state_size
    job.is_narrow = may_be_narrow and narrow_pays(job, job.count, padded(job.count), blocks)
    job.mirror, job.idle_team, job.first_pieces = NULL, NULL, _first_pieces(job)
    if job.goal == DIFFERENTIATE and job.model.mirror_size and not job.is_narrow and _has_many_rows(job):
        _make_mirror(job)
    if blocks > 1 or job.team or job.cooperative:
        _run_waves(job, blocks)
    elif job.count:  # what that would do, without the cost of finding it out
        run_task(_block_kernel(job), address(job), 0, 0)
        add_scores(job, 0 if job.goal == PREDICT else 1)


@inline
def differentiate(job: Job) -> None:
    """Leave the batch's score, and the gradient of its summed loss, in the job."""
    if job.count == 1 and not job.model.state_size:
        differentiate_sample(job)
    else:
        run_blocks(job)


@inline
def take_all_data(job: Job, washout: int) -> None:
    """Make the batch every sample, or every sequence from start to end."""
    data = job.data
    job.first, job.order, job.count = 0, NULL, data.sequences if job.model.state_size else data.total
    for index in range(job.count if job.model.state_size else 0):
        lane = job.lanes[index]
        lane.sequence, lane.slot, lane.start, lane.steps = index, index, 0, length_of(data, index)
        lane.scored = lane.steps - 1 if job.model.last_only else washout


@inline
def use_states(destination: Source, source: Source) -> None:
    copy_bytes(source, destination, size_of(Source))


@kernel
def copy_state(source: Source, row: int, destination: Source, to_row: int, size: int) -> None:
    start, to_start = locate(source, row, 0), locate(destination, to_row, 0)
    for column in range(size):
        number = read_number(source.kind, start + column * source.column_stride)
        write_number(destination.kind, to_start + column * destination.column_stride, number)

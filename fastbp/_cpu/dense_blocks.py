"""A block of independent samples through a dense network."""

from fastbp._cpu.cutting import GROUP_ROWS
from fastbp._cpu.gather import read_inputs, read_targets, read_weights, write_input_deltas, write_outputs
from fastbp._cpu.job import DIFFERENTIATE, PREDICT, Job, gradient_of, put_partial, workspace_of
from fastbp._cpu.layers import piece_gradient, weight_gradients
from fastbp._cpu.matmul import multiply
from fastbp._cpu.matrix import Matrix, Panels, column_range, repeated
from fastbp._cpu.passes import backward, backward_rows, forward, forward_one, forward_rows, no_steps, score
from fastbp._cpu.sources import CACHED_NUMBERS, LONG_ROW, ROWS_AHEAD, Picks, Source, own_kind, prefetch_rows, row_size
from fastbp._cpu.team import no_team
from fastbp._cpu.workspace import Rows, input_rows, other_rows, view
from fastbp._native.compiler import inline, kernel
from fastbp._native.records import Reals
from fastbp._native.system import as_ints, as_reals, itemsize, larger, padded, panel, pieces_of, smaller
from fastbp._native.target import HAS_MASKS
from fastbp._tables import Piece

FEWEST_PREFETCHED = 32  # of samples in order; the processor keeps ahead of smaller blocks by itself
PREFETCH_DISTANCE = 8  # samples, at least


@inline
def _samples(job: Job, source: Source, first: int) -> Picks:
    place = job.first + first
    if job.order:
        return Picks(source.kind, source.address, source.step_stride, job.order + place, source.column_stride)
    start = source.address + place * source.step_stride
    return Picks(source.kind, start, source.step_stride, as_ints(0), source.column_stride)


@inline
def _weights(job: Job, rows: Rows) -> Reals:
    return view(rows, job.model.row_weights).data if job.data.weights.kind else job.model.ones


@inline
def _prefetch(job: Job, source: Source, columns: int, narrow: bool, first: int, count: int) -> None:
    picks, size = _samples(job, source, first), row_size(source, columns)
    if not picks.indices and picks.stride == size:
        size, count = size * count, 1
    elif size >= LONG_ROW and not narrow:
        count = smaller(count, ROWS_AHEAD)
    prefetch_rows(picks, count, size)


@inline
def _prefetch_following(job: Job, rows: Rows, first: int) -> None:
    """The processor foresees neither shuffled samples nor the order in which they are transposed."""
    model, data, start = job.model, job.data, first + larger(rows.total, PREFETCH_DISTANCE)
    is_unforeseen = bool(job.order) or (input_rows(model, rows).narrow and rows.total >= FEWEST_PREFETCHED)
    if is_unforeseen and data.total * (model.inputs + model.outputs) > CACHED_NUMBERS:
        count = smaller(rows.total, data.total - job.first - start)
        if count > 0:
            _prefetch(job, data.x, model.inputs, input_rows(model, rows).narrow, start, count)
            y = data.y if data.y.kind else data.out
            _prefetch(job, y, 1 if data.labels else model.outputs, rows.narrow, start, count)


@inline
def _can_stay(job: Job, rows: Rows) -> bool:
    """Whether the first layer can read the caller's x where it lies. The gradient would read it too slowly."""
    model, x = job.model, job.data.x
    if job.goal == DIFFERENTIATE or rows.single or job.order or model.input_units.active:
        return False
    reads_padding = model.stages.product.flipped and not (HAS_MASKS and rows.narrow)
    needs_padding = reads_padding and model.inputs != padded(model.inputs)
    is_plain = x.kind == own_kind() and x.column_stride == itemsize() and not x.step_stride & itemsize() - 1
    return is_plain and not (needs_padding or input_rows(model, rows).narrow)


@inline
def _gather(job: Job, rows: Rows, first: int) -> Matrix:
    """Returns the inputs."""
    model, data = job.model, job.data
    picks = _samples(job, data.x, first)
    if _can_stay(job, rows):
        x = Matrix(as_reals(picks.address), rows.total, model.inputs, picks.stride // itemsize())
    else:
        x = read_inputs(model, picks, data.is_scaled, rows)
    if job.goal != PREDICT:
        read_targets(model, _samples(job, data.y, first), job.loss, data.labels, data.is_scaled, rows)
        if data.weights.kind:
            read_weights(model, data, _samples(job, data.weights, first), rows)
    _prefetch_following(job, rows, first)
    return x


@kernel
def differentiate_sample(job: Job) -> None:
    """A batch of one. Everything is inlined, so no loop over rows is left."""
    model, rows = job.model, Rows(as_reals(job.workspaces), 1, 0, 1, True, False, 0, job.team)
    _gather(job, rows, 0)
    forward_one(model, rows, False, False)
    job.loss_sum, job.weight_sum, job.targets = score(model, rows, _weights(job, rows), job.loss, True)
    backward(model, model.whole, as_reals(0), rows, no_steps(), job.loss, False)
    if not job.defers_gradient:
        weight_gradients(model, model.whole, rows, job.gradient, False)


@inline
def samples_in(job: Job, block: int) -> int:
    return smaller(job.block_size, job.count - block * job.block_size)


@inline
def _run_block(job: Job, task: int, thread: int, narrow: bool) -> None:
    """The passes are inlined, as calls would take a fifth of a small update."""
    model, out, block = job.model, job.data.out, job.first_block + task
    memory, first = workspace_of(job, task, thread), block * job.block_size
    rows = Rows(memory, job.capacity, 0, samples_in(job, block), False, narrow, 0, job.idle_team)
    forward(model, model.stage_count, _gather(job, rows, first), rows, no_steps())
    if job.goal == PREDICT:
        write_outputs(model, rows, _samples(job, out, first))
        return
    put_partial(job, task, score(model, rows, _weights(job, rows), job.loss, job.goal == DIFFERENTIATE))
    if job.goal == DIFFERENTIATE:
        backward(model, model.whole, job.mirror, rows, no_steps(), job.loss, out.kind != 0)
        if out.kind:
            write_input_deltas(model, rows, _samples(job, out, first))
        weight_gradients(model, model.whole, rows, gradient_of(job, task), task == 0 and block > 0)


@kernel
def run_dense_block(job: Job, task: int, thread: int) -> None:
    _run_block(job, task, thread, False)


@kernel
def run_narrow_block(job: Job, task: int, thread: int) -> None:
    _run_block(job, task, thread, True)


@inline
def parts_of_block(job: Job) -> int:
    return smaller(job.threads if job.team else 1, pieces_of(samples_in(job, job.first_block), GROUP_ROWS))


@inline
def _rows_of_block(job: Job) -> Rows:
    return Rows(
        as_reals(job.workspaces), job.capacity, 0, samples_in(job, job.first_block), False, False, 0, job.idle_team
    )


@inline
def _rows_of_part(job: Job, part: int) -> Rows:
    """One thread's rows of a block that all work on."""
    rows, parts = _rows_of_block(job), parts_of_block(job)
    groups = pieces_of(rows.total, GROUP_ROWS)
    start, stop = groups * part // parts * GROUP_ROWS, smaller(groups * (part + 1) // parts * GROUP_ROWS, rows.total)
    return other_rows(rows, start, stop - start)


@kernel
def gather_part(job: Job, part: int, thread: int) -> None:
    rows = _rows_of_part(job, part)
    _gather(job, rows, job.first_block * job.block_size + rows.first)


@kernel
def multiply_first_panel(job: Job, index: int, thread: int) -> None:
    """One panel of the first layer's sums, for all the rows of that block."""
    model, stage, rows, first = job.model, job.model.stages, _rows_of_block(job), index * panel()
    count = smaller(stage.product.columns - first, panel())
    w = Panels(model.weights + (stage.product.at + first * model.inputs), model.inputs, count)
    sums = column_range(view(rows, stage.sums), first, count)
    multiply(
        view(rows, model.x), w, repeated(model.weights + (stage.bias + first), sums), sums, stage.floor, False, False
    )


@kernel
def propagate_part(job: Job, part: int, thread: int) -> None:
    """It is scored a group of rows at a time, so that the sums do not depend on how many parts there are."""
    model, rows, out = job.model, _rows_of_part(job, part), job.data.out
    x = Matrix(as_reals(0), 0, 0, 0) if job.first_pieces else view(rows, model.x)
    if not job.first_pieces:
        gather_part(job, part, thread)
    forward_rows(model, model.whole, x, rows, no_steps())
    for first in range(rows.first, rows.first + rows.total, GROUP_ROWS):
        group = other_rows(rows, first, smaller(GROUP_ROWS, rows.first + rows.total - first))
        put_partial(job, first // GROUP_ROWS, score(model, group, _weights(job, group), job.loss, True))
    backward_rows(model, model.whole, job.mirror, rows, no_steps(), job.loss, out.kind != 0)
    if out.kind:
        write_input_deltas(model, rows, _samples(job, out, job.first_block * job.block_size + rows.first))


@kernel
def differentiate_piece(job: Job, index: int, thread: int) -> None:
    """One piece's gradient over all the rows of that block."""
    piece = job.model.pieces[index]
    piece_gradient(job.model, piece, _rows_of_block(job), job.gradient + piece.at, job.first_block > 0)


@inline
def deferred_gradient(job: Job, piece: Piece, out: Reals) -> None:
    single = job.count == 1
    rows = Rows(as_reals(job.workspaces), 1 if single else job.capacity, 0, job.count, single, False, 0, no_team())
    piece_gradient(job.model, piece, rows, out, False)

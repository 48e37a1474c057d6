"""How a batch is cut into blocks, which layout they take, and how many threads they are worth.

Shapes alone decide the blocks, and sums over blocks are taken in order, so threads change no bit.
"""

from fastbp import _faults as faults
from fastbp._costs import MOST_NARROW_ROWS
from fastbp._cpu.helpers import Pool, affordable_threads
from fastbp._cpu.job import DIFFERENTIATE, Job
from fastbp._cpu.team import MOST_THREADS
from fastbp._formulas.activations import SOFTMAX
from fastbp._formulas.losses import CROSS_ENTROPY
from fastbp._native.bridge import Call, refuse
from fastbp._native.compiler import inline, kernel
from fastbp._native.system import as_record, clock, itemsize, lanes, larger, padded, panel, pieces_of, smaller
from fastbp._tables import Model

SPAN_ROWS = 128  # steps × sequences that go through all the layers together, while they are in cache
CACHED_BYTES = 8 * 2**20  # of a workspace, that can be expected to stay in the last level of cache
BLOCK_BYTES = 20_000  # of a narrow block, that can be expected to stay in the first level
FEWEST_NARROW_LANES = 4  # fewer wait on latency in either layout
FEWEST_STREAMED_LANES = 4  # a block of fewer waits for its weights
MOST_NARROW_STEPS = 2**14  # to unfold; the idle rows of longer sequences could take much memory
GROUP_ROWS = 16  # threads that work on one block split it at multiples of this
SHARED_SIZE = 8192  # parameters; work on fewer is quicker than handing it to another core
LARGE_SIZE = 65536  # parameters; more cost too much to stream for a few rows, or to copy for each block
WIDE_SIZE = 2 * LARGE_SIZE  # parameters; with more, threads that have no block of their own share its products
UPDATE_OVERHEAD = 400.0  # cycles
# The least work that pays for a thread that is waiting. Only training finds out when it does not.
CYCLES_PER_THREAD, CYCLES_PER_UNTRIED_THREAD = 25_000, 70_000


@inline
def cycles(model: Model, rows: int, goal: int) -> float:
    """A rough cost, for choosing threads and for spacing the looks at the clock."""
    passes, cost = (3.0, model.narrow_training) if goal == DIFFERENTIATE else (1.0, model.narrow_prediction)
    share = smaller(cost.row, 1.0) if rows >= SPAN_ROWS and not model.state_size else 1.0
    vectors = share * rows * (passes * 0.5 * model.size + 4.0 * model.forward_width) + 3.0 * passes * model.size
    return vectors / lanes() + 0.5 * rows * (model.inputs + model.outputs)


@inline
def update_cycles(job: Job, rows: int) -> float:
    return cycles(job.model, rows, DIFFERENTIATE) + rows * job.row_cycles + UPDATE_OVERHEAD


@inline
def all_cycles(job: Job) -> float:
    """Of one pass over the job's data."""
    return cycles(job.model, job.data.total, job.goal) + job.data.total * job.row_cycles


@inline
def is_cooperative(model: Model, goal: int, items: int) -> bool:
    if model.state_size or goal != DIFFERENTIATE:
        return False
    return model.size >= LARGE_SIZE or (model.size >= SHARED_SIZE and items <= 2 * SPAN_ROWS)


@inline
def _cached_narrow_rows(model: Model) -> int:
    return CACHED_BYTES // (model.narrow_width * itemsize())


@inline
def narrow_pays(job: Job, rows: int, padded_rows: int, blocks: int) -> bool:
    model = job.model
    cost = model.narrow_training if job.goal == DIFFERENTIATE else model.narrow_prediction
    keeps_steps = job.goal == DIFFERENTIATE and model.state_size != 0
    row = cost.uncached_row if keeps_steps and padded_rows > _cached_narrow_rows(model) else cost.row
    return padded_rows * row + blocks * cost.block < rows


@inline
def may_be_narrow(job: Job, items: int, longest: int) -> bool:
    model = job.model
    if job.goal == DIFFERENTIATE:
        # Only the cross-entropy spares softmax its backward pass, which has no narrow form.
        if model.stages[model.stage_count - 1].activation == SOFTMAX and job.loss != CROSS_ENTROPY:
            return False
        if longest > MOST_NARROW_STEPS or is_cooperative(model, job.goal, items):
            return False
    rows = smaller(items, SPAN_ROWS)
    if not model.state_size:
        return narrow_pays(job, rows, padded(rows), 1)
    fewest = smaller(rows, lanes()) * longest
    return rows >= FEWEST_NARROW_LANES and narrow_pays(job, fewest, lanes() * longest, lanes() * longest // SPAN_ROWS)


@inline
def _even_size(items: int, most: int) -> int:
    """For an even number of equal blocks, so that threads finish together."""
    return pieces_of(items, 2 * pieces_of(items, 2 * most))


@kernel
def block_size(job: Job, items: int, longest: int) -> int:
    model, narrow = job.model, may_be_narrow(job, items, longest)
    if not model.state_size:
        if is_cooperative(model, job.goal, items):
            return smaller(items, 2 * SPAN_ROWS)
        if narrow:
            cached = BLOCK_BYTES // (model.narrow_width * itemsize())
            if model.stages.product.reads_rows and cached < SPAN_ROWS:  # the gradient reads the inputs again
                return smaller(items, larger(cached & -GROUP_ROWS, 2 * GROUP_ROWS))
            return smaller(items, smaller(larger(cached & -panel(), SPAN_ROWS), MOST_NARROW_ROWS))
        if model.size < SHARED_SIZE:
            return smaller(items, SPAN_ROWS // 2)
        return _even_size(items, SPAN_ROWS) if items > SPAN_ROWS else items
    most = panel() if narrow else 32 if model.size >= LARGE_SIZE else 16
    if narrow and job.goal == DIFFERENTIATE:
        most = larger(smaller(most, _cached_narrow_rows(model) // larger(longest, 1) & -lanes()), lanes())
    if cycles(model, items, job.goal) * longest < 2 * CYCLES_PER_THREAD:
        return smaller(items, most)
    if items < 2 * FEWEST_STREAMED_LANES and model.size >= WIDE_SIZE:
        return items
    size = larger(_even_size(items, most), FEWEST_STREAMED_LANES)
    return smaller(padded(size) if narrow else size, items)


@inline
def pool_of(job: Job) -> Pool:
    return as_record(Pool, job.model.pool)


@kernel
def _useful_threads(job: Job, items: int, longest: int, rows: int, passes: float) -> int:
    model, work = job.model, cycles(job.model, rows, job.goal)
    least = CYCLES_PER_THREAD if job.goal == DIFFERENTIATE else CYCLES_PER_UNTRIED_THREAD
    threads = int(smaller(work / least, float(MOST_THREADS)))
    if threads > 1 and not is_cooperative(model, job.goal, items):
        blocks = pieces_of(items, block_size(job, items, longest))
        threads = smaller(threads, blocks if blocks > 1 else 2 * model.size // WIDE_SIZE)
    threads = larger(threads, int(smaller(rows * job.row_cycles / CYCLES_PER_THREAD, float(job.row_threads))))
    return affordable_threads(pool_of(job), threads, passes * (work + rows * job.row_cycles)) if threads > 1 else 1


@inline
def choose_threads(call: Call, job: Job, items: int, longest: int, rows: int, passes: float) -> int:
    """Set how many the job wants for so many such batches, of those that the call allows."""
    job.wanted_threads = 1 if call.threads == 1 else _useful_threads(job, items, longest, rows, passes)
    if job.wanted_threads > 1:
        if not call.threads and clock() > pool_of(job).cores_known_until:  # only Python can count them
            return refuse(call, faults.CORES_UNKNOWN, faults.X, 0, 0, 0)
        job.wanted_threads = smaller(job.wanted_threads, call.threads if call.threads else pool_of(job).cores)
    return faults.OK

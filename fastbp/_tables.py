"""A network as data: the records that kernels read. Offsets count numbers, not bytes."""

from fastbp._native.records import Doubles, Int32, Pointer, Reals, Record, Ref

NO_FLOOR = float("-inf")


class Buffer(Record):
    """A matrix in a workspace of `capacity` rows. It starts `at × capacity` numbers in."""

    at: int
    columns: int
    stride: int
    is_passing: int  # only the head uses it, so each span of steps may take the place of the one before


class Product(Record):
    """A weight matrix among the parameters, stored in panels of columns as the tiles read it.

    It has a row for each input, unless it is flipped: a narrow layer has a row for each unit instead,
    so that its vectors are full.
    """

    at: int
    rows: int
    columns: int
    flipped: int
    mirror: int  # where its transpose is kept during a batch, or -1
    reads_rows: int  # its inputs are so many that they stay in rows, even in a narrow workspace


class Gates(Record):
    """Where the sections of a cell's sums begin in a row. The values that it saves besides come after them."""

    first: int
    pitch: int  # the units, padded unless `_costs.packs_gates` says otherwise


class Stage(Record):
    """A layer, or one of the later layers of a `Recurrent`'s f."""

    product: Product
    bias: int
    activation: int
    gain: float
    floor: float  # 0 where the product applies relu as it stores its sums, and otherwise NO_FLOOR
    inputs: Buffer
    sums: Buffer
    outputs: Buffer
    d_outputs: Buffer
    d_sums: Buffer
    d_inputs: Buffer
    # The rest is for recurrent layers.
    gates: Gates
    unfold: int  # the kernels that run its cell over time; 0 in a dense layer
    fold: int
    lone_step: int  # and for one step forward of one sequence
    hidden: Product
    hidden_column: int  # the first of the sums that the state feeds
    state: Buffer  # before each step
    carry: Buffer  # a row for each sequence: its latest state, or in the backward pass that state's deltas
    sections: int  # of the state, each `state.columns` wide
    state_at: int  # its place in the caller's state
    inner: Ref["Stage"]
    inner_count: int


class Piece(Record):
    """Adjacent parameters whose gradient is one product, `leftᵀ · right`. Threads share out pieces."""

    at: int
    rows: int
    columns: int  # whole vectors, at most one panel
    is_bias: int
    left: Buffer
    left_column: int
    right: Buffer
    right_column: int
    product: Product  # the matrix that it is cut from, and where
    first_row: int
    first_column: int


class Rescaling(Record):
    """Between physical and scaled units. The arrays are padded to whole vectors."""

    active: int
    safe_size: float  # no smaller number overflows float32 when it is scaled
    offset: Doubles
    scale: Doubles
    reciprocal: Doubles


class NarrowCost(Record):
    """Of the layout with samples in the lanes, in rows laid out the ordinary way."""

    row: float
    block: float
    uncached_row: float  # its many short streams are slow once the steps of a block outgrow the cache


class Part(Record):
    """Adjacent layers, and the pieces of their parameters."""

    first_stage: int
    stop_stage: int
    first_piece: int
    stop_piece: int


class Model(Record):
    inputs: int
    outputs: int
    state_size: int
    parameter_count: int
    last_only: int
    stages: Ref[Stage]
    stage_count: int  # layers, that is; inner stages come after them
    pieces: Ref[Piece]
    piece_count: int
    whole: Part
    body: Part  # up to the last recurrent layer
    head: Part  # the dense layers after it
    size: int  # of the parameters with their padding
    mirror_size: int
    mirrored_rows: int  # the fewest in a batch that repay transposing the weights
    places: Pointer[Int32]  # where each public parameter is among the padded ones
    narrow_width: int  # the numbers of a row that the narrow layout touches
    narrow_prediction: NarrowCost
    narrow_training: NarrowCost
    forward_width: int  # of a workspace's row, without deltas
    width: int
    x: Buffer
    dx: Buffer
    y: Buffer
    dy: Buffer
    body_dy: Buffer
    last_sums: Buffer
    last_gain: float
    targets: Buffer
    row_weights: Buffer
    zeros: Reals  # as long as the widest row, even when read as doubles
    ones: Reals  # one for each row of a block
    memory_limit: int
    # The rest differs between networks with the same layers.
    weights: Reals
    run_sequence_block: int  # that kernel, if the network is recurrent
    pool: int  # the process's threads
    input_units: Rescaling
    output_units: Rescaling
    as_built: int  # never trained, scaled or given weights, so `fastbp.fit` may standardize it
    trainer_thread: int  # the thread that is training it, or 0

"""Turns layers into the tables of `_tables`: where each weight and each intermediate matrix lives."""

import weakref
from typing import ClassVar, NamedTuple

import numpy as np

from fastbp import _costs, _layers
from fastbp._formulas import activations, cells
from fastbp._layers import Dense, Layer
from fastbp._machine import MEMORY
from fastbp._native.records import address_of, aligned_zeros
from fastbp._native.target import Precision
from fastbp._tables import NO_FLOOR, Buffer, Gates, Model, NarrowCost, Part, Piece, Product, Stage

MOST_PARAMETERS = 2**28  # with their padding they can still be counted in 32 bits
PIECE_ROWS = 96  # a multiple of every tile's height and every vector's length
ONES = Buffer(0, 1, 0)  # stands for `Model.ones`, so that a bias's gradient is a product like the others


class PublicArray(NamedTuple):
    """One of the arrays of `get_weights`, as a part of the vector of `get_parameters`."""

    shape: tuple[int, ...]
    span: slice


def cell_of(layer: Layer) -> cells.Cell | None:
    match layer:
        case _layers.GRU():
            return cells.GRU
        case _layers.LSTM():
            return cells.LSTM
        case _layers.Elman():
            return cells.PLAIN
        case _layers.Recurrent():
            return cells.RESIDUAL if layer.residual else cells.PLAIN
    return None


def array_shapes(inputs: int, layers: tuple[Layer, ...]) -> dict[str, tuple[int, ...]]:
    """The arrays of `get_weights`, in order."""
    shapes: dict[str, tuple[int, ...]] = {}
    for index, layer in enumerate(layers):
        units, cell = layer.units, cell_of(layer)
        if cell is None:
            shapes |= {f"{index}.weight": (units, inputs), f"{index}.bias": (units,)}
        elif isinstance(layer, _layers.Recurrent):
            inner = array_shapes(units + inputs, tuple(layer.f))
            shapes |= {f"{index}.{name}": shape for name, shape in inner.items()}
        else:
            rows = len(cell.gates) * units
            shapes |= {f"{index}.weight_ih": (rows, inputs), f"{index}.weight_hh": (rows, units)}
            shapes[f"{index}.bias"] = (rows,)
            if cell.sums > len(cell.gates):
                shapes[f"{index}.bias_hn"] = (units,)
        inputs = units
    return shapes


class Plan:
    """Everything about a network but its weights and scaling. Networks with the same layers share one."""

    _alive: ClassVar[weakref.WeakValueDictionary[object, "Plan"]] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, inputs: int, layers: tuple[Layer, ...], precision: Precision) -> "Plan":
        key = (inputs, layers, precision)
        return cls._alive.get(key) or cls._alive.setdefault(key, cls(*key))

    def __init__(self, inputs: int, layers: tuple[Layer, ...], precision: Precision) -> None:
        self.precision = precision
        self.arrays: dict[str, PublicArray] = {}
        count = 0
        for name, shape in array_shapes(inputs, layers).items():
            start, count = count, count + shape[0] * (shape[1] if len(shape) == 2 else 1)
            self.arrays[name] = PublicArray(shape, slice(start, count))
        if count > MOST_PARAMETERS:
            raise ValueError(f"these layers have {count:,} parameters; the limit is {MOST_PARAMETERS:,}")

        builder = _Builder(inputs, layers, precision)
        self.cells = [cell_of(layer) for layer in layers]
        self.stages = (Stage * (len(layers) + len(builder.inner)))(*builder.stages, *builder.inner)
        self.pieces = (Piece * len(builder.pieces))(*builder.pieces)
        self.places = np.concatenate(builder.places, axis=None, dtype=np.int32)
        self.zeros = aligned_zeros(max(builder.widest, _costs.MOST_NARROW_ROWS), np.float64)
        self.ones = aligned_zeros(2 * _costs.MOST_NARROW_ROWS, precision.name)
        self.ones.fill(1)

        inner = len(layers)
        for stage in self.stages[: len(layers)]:
            if stage.inner_count:
                stage.inner = address_of(self.stages[inner])
                inner += stage.inner_count
        self.model = model = builder.model
        model.parameter_count, model.memory_limit = count, MEMORY
        model.stages, model.stage_count = address_of(self.stages), len(layers)
        model.pieces, model.piece_count = address_of(self.pieces), len(self.pieces)
        model.places, model.zeros, model.ones = map(address_of, (self.places, self.zeros, self.ones))
        model.mirrored_rows = _costs.mirrored_rows(builder.products[1:], precision)
        work = (builder.products, builder.maps, inputs + model.outputs, model.narrow_width, precision)
        model.narrow_prediction = NarrowCost(*_costs.narrow_cost(*work, training=False))
        model.narrow_training = NarrowCost(*_costs.narrow_cost(*work, training=True))
        self.linked = False  # whether the stages have their cells' kernels yet


class _Builder:
    """Hands out room in the parameters and in a workspace, layer by layer."""

    def __init__(self, inputs: int, layers: tuple[Layer, ...], precision: Precision) -> None:
        self.precision = precision
        self.model = model = Model(inputs, layers[-1].units)
        self.stages: list[Stage] = []
        self.inner: list[Stage] = []
        self.pieces: list[Piece] = []
        self.places: list[np.ndarray] = []
        self.products: list[_costs.Matmul] = []
        self.maps: list[_costs.Elementwise] = []
        self.width = self.widest = self.delta_width = 0
        self.in_head = False

        x, dx = self.buffer(inputs), self.delta_buffer(inputs)
        model.x, model.dx = x, dx
        last_cell = max((index for index, layer in enumerate(layers) if cell_of(layer)), default=len(layers))
        for index, layer in enumerate(layers):
            self.in_head = index > last_cell
            mirrored, cell = index > 0, cell_of(layer)  # training needs no deltas of the first layer's inputs
            if cell is None:
                assert isinstance(layer, Dense)
                stage = last = self.dense(layer, x, dx, mirrored, is_output=index == len(layers) - 1)
            else:
                stage, last = self.recurrent(layer, cell, x, dx, mirrored)
                model.body, model.body_dy = Part(0, index + 1, 0, len(self.pieces)), last.d_outputs
            self.stages.append(stage)
            x, dx = last.outputs, last.d_outputs
        model.whole = Part(0, len(layers), 0, len(self.pieces))
        model.head = Part(model.body.stop_stage, len(layers), model.body.stop_piece, len(self.pieces))
        model.y, model.dy, model.last_sums, model.last_gain = x, dx, last.sums, last.gain
        self.in_head = True
        model.targets, model.row_weights = self.buffer(model.outputs), self.buffer(1)
        model.row_weights.stride = 1
        self.put_deltas_last()

    def buffer(self, columns: int, room: int = 0) -> Buffer:
        stride = self.precision.padded(max(columns, room))
        self.widest = max(self.widest, stride)
        self.model.narrow_width += columns
        if stride * self.precision.itemsize % 512 == 0:  # the rows would compete for a few cache sets
            stride += 64 // self.precision.itemsize
        self.width += stride
        return Buffer(self.width - stride, columns, stride, self.in_head)

    def delta_buffer(self, columns: int) -> Buffer:
        """A buffer that prediction does without. Its place counts back from the end until all are known."""
        buffer = self.buffer(columns)
        self.width -= buffer.stride
        self.delta_width += buffer.stride
        buffer.at = -self.delta_width
        return buffer

    def put_deltas_last(self) -> None:
        self.model.forward_width, self.model.width = self.width, self.width + self.delta_width
        buffers = [self.model.dx, self.model.dy, self.model.body_dy]
        buffers += [side for piece in self.pieces for side in (piece.left, piece.right)]
        buffers += [side for s in self.stages + self.inner for side in (s.d_outputs, s.d_sums, s.d_inputs)]
        for buffer in buffers:
            buffer.at %= self.model.width

    def matrix(
        self,
        left: Buffer,
        right: Buffer,
        columns: int,
        start: int = 0,
        mirrored: bool = False,
        reads_rows: bool = False,
    ) -> Product:
        """Parameters with a row for each column of `left`, and `columns` columns of `right` from `start`."""
        model, rows, padded = self.model, left.columns, self.precision.padded
        product = Product(model.size, rows, columns, False, model.mirror_size if mirrored else -1, reads_rows)
        model.mirror_size += padded(rows) * padded(columns) if mirrored else 0
        for column in range(0, columns, self.precision.panel):
            width = min(self.precision.panel, padded(columns) - column)
            for row in range(0, rows, PIECE_ROWS):
                height = min(PIECE_ROWS, rows - row)
                sides = (left, row, right, start + column)
                self.pieces.append(Piece(model.size, height, width, left is ONES, *sides, product, row, column))
                model.size += height * width
        if model.size >= 2**31:
            raise ValueError("these layers are too large: with padding they have over 2**31 parameters")
        return product

    def locate(self, product: Product, columns: np.ndarray) -> np.ndarray:
        """Where the given columns' numbers are, shaped (columns, rows)."""
        panel = self.precision.panel
        start = columns // panel * panel
        width = np.minimum(panel, self.precision.padded(product.columns) - start)
        first = product.at + start * (product.rows - 1) + columns
        return first[:, None] + width[:, None] * np.arange(product.rows)

    def weigh_inputs(self, stage: Stage, columns: np.ndarray, mirrored: bool) -> np.ndarray:
        """The weights from a stage's inputs to these columns of its sums. Returns where they are."""
        x, fed = stage.inputs, int(columns.max()) + 1
        flipped = _costs.flips(x.columns, fed, self.precision)
        reads_rows = flipped and not self.products and _costs.reads_rows(x.columns, fed)
        self.products.append(_costs.Matmul(x.columns, fed, flipped, 2 + mirrored, reads_rows))
        if not flipped:
            stage.product = self.matrix(x, stage.d_sums, fed, mirrored=mirrored)
            return self.locate(stage.product, columns)
        deltas = Buffer(stage.d_sums.at, fed, stage.d_sums.stride, self.in_head)
        stage.product = self.matrix(deltas, x, x.columns, reads_rows=reads_rows)
        stage.product.flipped = True
        return self.locate(stage.product, np.arange(x.columns)).T[columns]

    def affine(self, stage: Stage, mirrored: bool) -> None:
        units = np.arange(stage.sums.columns)
        self.places.append(self.weigh_inputs(stage, units, mirrored))
        stage.bias = self.matrix(ONES, stage.d_sums, len(units)).at
        self.places.append(stage.bias + units)

    def place_gates(self, cell: cells.Cell, inputs: int, units: int) -> Gates:
        padded, fed = self.precision.padded, len(cell.gates)
        if not _costs.packs_gates(inputs, units, fed, self.precision):
            return Gates(0, padded(units))
        # Padding in the inputs' weights must not feed a later section, or it would have a gradient.
        has_gap = fed < cell.sums and not _costs.flips(inputs, fed * units, self.precision)
        return Gates(padded(fed * units) - fed * units if has_gap else 0, units)

    def dense_buffers(self, layer: Dense, x: Buffer, dx: Buffer, is_output: bool = False) -> Stage:
        stage = Stage(activation=activations.NAMES.index(layer.activation), gain=layer.gain, floor=NO_FLOOR)
        stage.inputs, stage.d_inputs = x, dx
        stage.sums = stage.outputs = self.buffer(layer.units)
        self.maps.append(_costs.Elementwise(layer.units, layer.activation))
        for_entropy = is_output and layer.activation in ("sigmoid", "softmax")
        if for_entropy or activations.ELEMENTWISE[layer.activation].keeps_sums:
            stage.outputs = self.buffer(layer.units)
        stage.d_outputs = stage.d_sums = self.delta_buffer(layer.units)
        return stage

    def cell_buffers(self, layer: Dense, cell: cells.Cell, x: Buffer, dx: Buffer) -> Stage:
        stage = Stage(activation=activations.NAMES.index(layer.activation), gain=layer.gain, floor=NO_FLOOR)
        stage.inputs, stage.d_inputs = x, dx
        padded, gates = self.precision.padded, self.place_gates(cell, x.columns, layer.units)
        stage.gates, columns = gates, layer.units
        self.maps.append(_costs.Elementwise(layer.units, cell.name if cell.sums > 1 else layer.activation))
        if cell.sums > 1:  # up to the end of the last vector that the state's product writes
            columns = gates.first + min(cell.hidden_gates) * gates.pitch + padded(len(cell.hidden_gates) * gates.pitch)
        room = padded(columns) + (cell.saved - cell.sums) * padded(layer.units)
        sums = self.buffer(columns, max(room, gates.first + (cell.sums - 1) * gates.pitch + padded(layer.units)))
        stage.sums = stage.d_sums = sums  # the deltas replace what the forward pass saved
        stage.outputs, stage.d_outputs = self.buffer(layer.units), self.delta_buffer(layer.units)
        return stage

    def dense(self, layer: Dense, x: Buffer, dx: Buffer, mirrored: bool, is_output: bool) -> Stage:
        stage = self.dense_buffers(layer, x, dx, is_output)
        self.affine(stage, mirrored)
        if layer.activation == "relu" and layer.gain == 1 and not stage.product.flipped:
            stage.floor = 0
        return stage

    def recurrent(self, layer: Layer, cell: cells.Cell, x: Buffer, dx: Buffer, mirrored: bool) -> tuple[Stage, Stage]:
        """The layer's first stage and its last. Every cell is a chain of dense layers, most of just one."""
        is_chain = isinstance(layer, _layers.Recurrent)
        f = getattr(layer, "f", None) or [Dense(layer.units, getattr(layer, "activation", "identity"))]
        chain = []
        for link in f[:-1]:
            chain.append(self.dense_buffers(link, x, dx))
            x, dx = chain[-1].outputs, chain[-1].d_outputs
        chain.append(self.cell_buffers(f[-1], cell, x, dx))

        head, *inner = chain
        room = cell.states * self.precision.padded(layer.units)
        head.state, head.carry = self.buffer(layer.units, room), self.buffer(layer.units, room)
        head.sections, head.state_at, head.inner_count = cell.states, self.model.state_size, len(inner)
        self.model.state_size += cell.states * layer.units

        units = head.gates.first + np.arange(f[0].units)
        gates, hidden_gates = (
            np.concatenate([units + head.gates.pitch * gate for gate in order])
            for order in (cell.gates, cell.hidden_gates)
        )
        head.hidden_column = start = int(hidden_gates.min())
        from_inputs = self.weigh_inputs(head, gates, mirrored)
        head.hidden = self.matrix(head.state, head.d_sums, int(hidden_gates.max()) + 1 - start, start, True)
        self.products.append(_costs.Matmul(layer.units, head.hidden.columns, False, 3))
        head.bias = self.matrix(ONES, head.d_sums, head.sums.columns).at
        weights = [from_inputs, self.locate(head.hidden, hidden_gates - start)]
        self.places += [np.hstack(weights[::-1])] if is_chain else weights  # f takes [h, x]
        self.places += [head.bias + gates, head.bias + hidden_gates[hidden_gates > gates.max()]]
        for stage in inner:
            self.affine(stage, mirrored=True)
        self.inner += inner
        return head, chain[-1]

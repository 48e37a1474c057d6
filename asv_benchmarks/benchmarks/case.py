"""One piece of work, described once for fastbp and its peers: a network, its training settings and its data."""

from dataclasses import dataclass, fields
from itertools import pairwise

import numpy as np

import fastbp as fb

# The sums for each unit of a cell. Recurrent's f is two tanh layers.
GATES = {"Elman": 1, "Recurrent": 1, "GRU": 3, "LSTM": 4}
OUTPUTS = {"binary_cross_entropy": "sigmoid", "cross_entropy": "softmax"}
MOMENTA = {"SGD": 0.0, "momentum": 0.9}
_IN_THE_NAME = ("kind", "sizes", "batch", "length", "updates", "members")


@dataclass(frozen=True)
class Case:
    """A network and `updates` batches of data for it."""

    kind: str  # a dense network's activation, or the cell in front of a dense read-out
    sizes: tuple[int, ...]
    batch: int
    length: int = 1  # time steps in one update
    updates: int = 1
    members: int = 1  # networks trained side by side
    cells: int = 1  # how many of a recurrent network's first layers are cells
    head: str = "tanh"  # the activation of the hidden layers after them
    loss: str = "mse"
    optimizer: str = "Adam"  # or one of MOMENTA, or a second-order optimiser's name
    bptt: str = "Chunks"  # or "Sliding", "Windows" or "whole"
    stride: int = 1  # of Sliding
    dtype: str = "float32"
    float64_data: bool = False  # into a float32 network
    ragged: bool = False
    shuffled: bool = False
    scaled: bool = False
    weighted: bool = False
    validated: bool = False

    def __repr__(self):
        members = f"{self.members} of " if self.members > 1 else ""
        length = f", T {self.length}" if self.recurrent else ""
        settings = ""
        for field in fields(self):
            if field.name not in _IN_THE_NAME and (value := getattr(self, field.name)) != field.default:
                label = f"{field.name} {value}" if field.name in ("cells", "stride") else value
                settings += f", {field.name.replace('_', ' ') if value is True else label}"
        return f"{members}{self.network_name}, batch {self.batch}{length}{settings}"

    @property
    def network_name(self):
        return f"{self.kind} {'-'.join(map(str, self.sizes))}"

    @property
    def recurrent(self):
        return self.kind in GATES

    @property
    def cell_sizes(self):
        return self.sizes[1 : 1 + self.cells * self.recurrent]

    @property
    def activation(self):
        return self.head if self.recurrent else self.kind

    @property
    def output(self):
        return OUTPUTS.get(self.loss, "identity")

    @property
    def truncation(self):
        return self.bptt if self.recurrent else None

    @property
    def advance(self):
        """The steps that each update scores, and moves on by."""
        return self.stride if self.truncation == "Sliding" else self.length

    @property
    def data_dtype(self):
        return "float64" if self.float64_data else self.dtype

    @property
    def learning_rate(self):
        """Adam's default; for SGD, low enough to be stable at any width."""
        if self.optimizer == "Adam":
            return 1e-3
        summed = self.batch * self.advance * self.sizes[-1] if self.loss == "sse" else 1
        return 0.03 * (1 - MOMENTA[self.optimizer]) / (sum(self.sizes) * summed)

    @property
    def matrices(self):
        """The number of weights in each matrix."""
        matrices = []
        for layer, (inputs, units) in enumerate(pairwise(self.sizes)):
            if layer < len(self.cell_sizes):
                matrices += [GATES[self.kind] * units * width for width in (inputs, units)]
                matrices += [units**2] * (self.kind == "Recurrent")
            else:
                matrices.append(inputs * units)
        return matrices

    @property
    def forward_flops(self):
        return 2 * self.batch * self.length * sum(self.matrices)

    @property
    def flops(self):
        """Matrix arithmetic in one update: forward, deltas and gradient, with no deltas for the input."""
        return 3 * self.forward_flops - 2 * self.batch * self.length * self.matrices[0]

    def network(self, seed=0):
        def cell(units):
            return getattr(fb, self.kind)([fb.Dense(units, "tanh")] * 2 if self.kind == "Recurrent" else units)

        layers = [cell(units) for units in self.cell_sizes]
        layers += [fb.Dense(units, self.activation) for units in self.sizes[1 + len(layers) : -1]]
        net = fb.Network(self.sizes[0], [*layers, fb.Dense(self.sizes[-1], self.output)], dtype=self.dtype, seed=seed)
        if self.scaled:
            net.scaling = fb.Scaling(*self.scaling)
        return net

    @property
    def scaling(self):
        """The offset and scale of the inputs, then of the outputs."""
        inputs, outputs = np.ones(self.sizes[0]), np.ones(self.sizes[-1])
        offset, scale = (-20, 4) if self.output == "identity" else (0, 1)
        return 10 * inputs, 3 * inputs, offset * outputs, scale * outputs

    def trainer(self, seed=0, threads=None):
        if self.optimizer in MOMENTA:
            optimizer = fb.SGD(self.learning_rate, MOMENTA[self.optimizer])
        else:
            optimizer = getattr(fb, self.optimizer)()
        bptt = None
        if self.truncation == "Sliding":
            bptt = fb.Sliding(self.length, self.stride)
        elif self.truncation in ("Chunks", "Windows"):
            bptt = getattr(fb, self.bptt)(self.length)
        batch = None if self.optimizer in ("LBFGS", "LevenbergMarquardt") else self.batch
        settings = {"loss": self.loss, "optimizer": optimizer, "batch_size": batch, "bptt": bptt}
        return fb.Trainer(self.network(seed), **settings, seed=seed, threads=threads)

    @property
    def shape(self):
        """Of the data, without its columns: (samples,) or (sequences, steps)."""
        if not self.recurrent:
            return (self.updates * self.batch,)
        if self.bptt == "whole":
            return self.updates * self.batch, self.length
        return self.batch, self.length + (self.updates - 1) * self.advance

    def data(self):
        """A smooth function of noise; for a recurrent network it also depends on the step before."""
        rng = np.random.default_rng(0)
        inputs, outputs = self.sizes[0], self.sizes[-1]
        x = rng.standard_normal((*self.shape, inputs), dtype=self.data_dtype)
        y = np.sin(x @ rng.standard_normal((inputs, outputs), dtype=self.data_dtype) / inputs**0.5)
        if self.recurrent:
            y[:, 1:] += 0.5 * y[:, :-1]
        if self.scaled:
            x_offset, x_scale, y_offset, y_scale = (a.astype(x.dtype) for a in self.scaling)
            x, y = x * x_scale + x_offset, y * y_scale + y_offset
        if self.loss == "cross_entropy":
            return x, y.argmax(-1)
        return x, (y > 0).astype(y.dtype) if self.loss == "binary_cross_entropy" else y

    @property
    def lengths(self):
        """Of each sequence; ones for samples. A ragged case's longest fills the data's time axis."""
        count, steps = (*self.shape, 1)[:2]
        lengths = np.full(count, steps)
        if self.ragged:
            lengths[1:] = np.random.default_rng(1).integers(max(steps // 4, 1), steps + 1, count - 1)
        return lengths

    def unpadded(self, array):
        return [a[:length] for a, length in zip(array, self.lengths, strict=True)] if self.ragged else array

    def sample_weight(self):
        """One for each sample or sequence, with a mean of 1 over the steps; or None."""
        if not self.weighted:
            return None
        weights = np.random.default_rng(2).uniform(0.5, 1.5, self.shape[0])
        return (weights / np.average(weights, weights=self.lengths)).astype(self.data_dtype)

    @property
    def validation_count(self):
        """The first quarter of the data serves for validation too, which costs the same as other data would."""
        return max(self.shape[0] // 4, 1)

    def batches(self, array):
        """`array` as (updates, batch, ...), or in chunks as (updates, batch, time, ...)."""
        if not self.recurrent:
            return array.reshape(self.updates, self.batch, *array.shape[1:])
        chunks = array.reshape(self.batch, self.updates, self.length, *array.shape[2:])
        return np.ascontiguousarray(chunks.swapaxes(0, 1))

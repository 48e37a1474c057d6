"""The networks, data and targets that are measured. Everything is float32."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

import fastbp as fb

GATES = {"Elman": 1, "GRU": 3, "LSTM": 4}


@dataclass(frozen=True)
class Case:
    """A network and `updates` batches of data for it."""

    kind: str  # a dense network's activation, or the cell in front of a dense read-out
    sizes: tuple[int, ...]
    batch: int
    length: int = 1  # time steps in one update
    updates: int = 1
    members: int = 1  # networks trained side by side

    def __repr__(self):
        members = f"{self.members} of " if self.members > 1 else ""
        length = f", T {self.length}" if self.recurrent else ""
        return f"{members}{self.network_name}, batch {self.batch}{length}"

    @property
    def network_name(self):
        return f"{self.kind} {'-'.join(map(str, self.sizes))}"

    @property
    def recurrent(self):
        return self.kind in GATES

    @property
    def flops(self):
        """Matrix arithmetic in one update: forward, deltas and gradient, with no deltas for the input."""
        matrices = [inputs * units for inputs, units in pairwise(self.sizes)]
        if self.recurrent:
            gates = GATES[self.kind]
            matrices = [gates * matrices[0], gates * self.sizes[1] ** 2, matrices[1]]
        return 2 * self.batch * self.length * (3 * sum(matrices) - matrices[0])

    def network(self, seed=0):
        if not self.recurrent:
            return fb.MLP(list(self.sizes), self.kind, seed=seed)
        inputs, units, outputs = self.sizes
        return fb.Network(inputs, [getattr(fb, self.kind)(units), fb.Dense(outputs)], seed=seed)

    def trainer(self, seed=0, threads=None):
        bptt = fb.Chunks(self.length) if self.recurrent else None
        return fb.Trainer(self.network(seed), loss="mse", batch_size=self.batch, bptt=bptt, threads=threads)

    def data(self):
        """A smooth function of noise; for a recurrent network it also depends on the step before."""
        rng = np.random.default_rng(0)
        inputs, outputs = self.sizes[0], self.sizes[-1]
        rows = (self.batch, self.updates * self.length) if self.recurrent else (self.updates * self.batch,)
        x = rng.standard_normal((*rows, inputs), dtype=np.float32)
        y = np.sin(x @ rng.standard_normal((inputs, outputs), dtype=np.float32) / inputs**0.5)
        if self.recurrent:
            y[:, 1:] += 0.5 * y[:, :-1]
        return x, y

    def batches(self, array):
        """`array` as (updates, batch, columns), or as (updates, batch, time, columns)."""
        if not self.recurrent:
            return array.reshape(self.updates, self.batch, -1)
        return np.ascontiguousarray(array.reshape(self.batch, self.updates, self.length, -1).swapaxes(0, 1))


SMALL = Case("tanh", (4, 32, 32, 2), 1, updates=5_000)
SMALL_BATCHED = Case("tanh", (4, 32, 32, 2), 32, updates=2_000)
MEDIUM = Case("relu", (64, 128, 128, 10), 64, updates=400)
LARGE = Case("relu", (784, 256, 128, 10), 128, updates=60)
SMALL_ELMAN = Case("Elman", (1, 16, 1), 1, 32, updates=600)
BATCHED_ELMAN = Case("Elman", (8, 64, 4), 32, 64, updates=40)
SMALL_LSTM = Case("LSTM", (1, 32, 1), 1, 100, updates=150)
BATCHED_LSTM = Case("LSTM", (8, 64, 4), 32, 64, updates=20)

# Case: the target speed-up over the fastest peer, on one core and on two.
TRAINING = {
    Case("tanh", (3, 3, 3), 1, updates=10_000): (6, 6),
    SMALL: (3, 3),
    SMALL_BATCHED: (4, 4),
    MEDIUM: (1.3, 2.2),
    LARGE: (1.15, 1.6),
    Case("relu", (512, 1024, 1024, 10), 256, updates=8): (1, 1.1),
    SMALL_ELMAN: (10, 10),
    BATCHED_ELMAN: (2.8, 4.5),
    Case("GRU", (8, 32, 4), 16, 50, updates=50): (3.5, 5),
    SMALL_LSTM: (6, 6),
    BATCHED_LSTM: (2, 2.5),
    Case("LSTM", (64, 256, 16), 64, 64, updates=3): (1.4, 1.5),
}

# Case: the target speed-up over the fastest peer.
PREDICT = {
    Case("tanh", (3, 8, 3), 100_000): 2,
    Case("tanh", (4, 32, 32, 2), 100_000): 2,
    Case("relu", (16, 64, 64, 4), 100_000): 2,
    Case("relu", (64, 128, 128, 10), 100_000): 1,
    Case("relu", (64, 256, 256, 10), 100_000): 1,
    Case("Elman", (1, 16, 1), 100, 200): 2,
    Case("GRU", (8, 32, 4), 100, 200): 2,
    Case("LSTM", (8, 64, 4), 100, 200): 2,
    Case("LSTM", (64, 256, 16), 100, 200): 1,
}
POPULATION = {
    Case("tanh", (4, 32, 32, 2), 32, updates=500, members=64): 4,
    Case("tanh", (2, 8, 1), 16, updates=2_000, members=256): 3,
}

# (Case, caller): the target speed-up over SMALL's three layers written as one NumPy expression.
STEP = {(SMALL, "Python"): 8, (SMALL, "@njit"): 60, (SMALL_LSTM, "@njit"): 32}
JACOBIAN = {SMALL: 15}

# (Method, case): the most that an update from @njit may cost, as a multiple of the same update in `fit`.
# A stream is one sequence, so a recurrent network observes at batch 1 only.
ONLINE = {
    ("observe", SMALL): 1.3,
    ("observe", SMALL_BATCHED): 2,
    ("observe", SMALL_ELMAN): 2,
    ("update", SMALL): 1.3,
    ("update", SMALL_BATCHED): 1.3,
    ("update", SMALL_ELMAN): 1.3,
    ("update", BATCHED_ELMAN): 1.3,
}
PYTHON_CALL_SECONDS = 1e-6  # allowed on top, for each call from Python

BUSY = [SMALL_BATCHED, MEDIUM, LARGE, BATCHED_ELMAN, BATCHED_LSTM]

COLD_START_SECONDS = 15
WARM_START_SECONDS = 1
BUILD_SECONDS = 0.3e-3

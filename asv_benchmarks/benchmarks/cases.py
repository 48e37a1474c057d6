"""The networks and targets that are measured on every run."""

from .case import Case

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

# Case: the loss to reach, and the target speed-up. Both peers use SciPy's optimisers, which work in float64.
OPTIMIZERS = {
    Case("tanh", (4, 16, 1), 300, optimizer="LBFGS", dtype="float64"): (1e-4, 5),
    Case("tanh", (8, 50, 1), 1_000, optimizer="LBFGS", dtype="float64"): (1e-3, 5),
    Case("tanh", (4, 32, 32, 2), 4_000, optimizer="LBFGS", dtype="float64"): (1e-4, 5),
    Case("tanh", (4, 16, 1), 300, optimizer="LevenbergMarquardt", dtype="float64"): (1e-5, 3),
    Case("tanh", (8, 30, 2), 1_000, optimizer="LevenbergMarquardt", dtype="float64"): (1e-4, 3),
    Case("GRU", (2, 4, 1), 1, 1_000, optimizer="LevenbergMarquardt", bptt="whole", dtype="float64"): (1e-5, 3),
}
KALMAN = [Case("tanh", sizes, 1, updates=2_000, optimizer="Kalman") for sizes in ((2, 8, 1), (4, 32, 2))]

# For `fb.fit`, which takes only the network and the data from these.
AUTOMATIC = [
    Case("tanh", (8, 50, 1), 500),
    Case("tanh", (8, 16, 1), 50_000),
    Case("tanh", (16, 32, 4), 1_000, loss="cross_entropy"),
    Case("GRU", (2, 8, 1), 1, 2_000),
]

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

"""Why a kernel refused a call. It reports a code and four numbers; here they become an exception."""

from collections.abc import Callable
from typing import Any


class DivergenceError(ArithmeticError):
    """The loss, a weight or the optimiser's state stopped being finite. After `fit`, see `.history`."""

    history: Any = None


class OverlapError(ValueError):
    """Python answers this by copying x."""


ARGUMENTS = ("x", "y", "sample_weight", "state", "out", "dy", "gradient", "parameters", "initial_state")
X, Y, WEIGHTS, STATE, OUT, DY, GRADIENT, PARAMETERS, INITIAL_STATE = range(len(ARGUMENTS))

_FAULTS: list[tuple[type[Exception], Callable[..., str]]] = []


def _fault(kind: type[Exception], message: str | Callable[..., str]) -> int:
    """In a plain message, {name} is the argument and {0}, {1}, {2} are the other numbers."""
    if isinstance(message, str):
        _FAULTS.append((kind, lambda argument, *numbers: message.format(*numbers, name=ARGUMENTS[argument])))
    else:
        _FAULTS.append((kind, message))
    return len(_FAULTS)


def _bad_value(problem: str) -> int:
    def message(argument: int, *indices: int) -> str:
        axes = zip(("sequence", "step" if indices[0] >= 0 else "row", "column"), indices, strict=True)
        place = ", ".join(f"{axis} {index}" for axis, index in axes if index >= 0)
        return f"{ARGUMENTS[argument]} {problem}" + (f", at {place}" if place else "")

    return _fault(ValueError, message)


def exception(code: int, *numbers: int) -> Exception:
    kind, message = _FAULTS[code - 1]
    return kind(message(*numbers))


OK = 0

# Python answers these two by calling again.
NOT_AN_ARRAY = _fault(TypeError, "{name} must be an array of numbers")
CORES_UNKNOWN = _fault(RuntimeError, "this call is worth threads, and the cores have not been counted lately")

NOT_FLOATS = _fault(TypeError, "{name} is written in place, so it must be a NumPy array of float32 or float64")
READ_ONLY = _fault(ValueError, "{name} is written in place, but it is read-only")
OVERLAP = _fault(OverlapError, "out overlaps x in memory, other than row for row")
NO_STATE = _fault(ValueError, "step on a recurrent network needs a state; make one with initial_state()")
NOT_A_VECTOR = _fault(ValueError, "{name} has {0} axes but must have shape ({1},)")
WRONG_LENGTH = _fault(ValueError, "{name} has {0} numbers but must have shape ({1},)")
ONE_SAMPLE = _fault(
    ValueError,
    "x is 1-D but the network takes {0} inputs, so x must have shape (rows, {0}); "
    "for one sample use step or observe, or pass x[None]",
)
X_AXES = _fault(ValueError, "x has {0} axes; a dense network takes (rows, inputs), a recurrent one 1 to 3 axes")
X_COLUMNS = _fault(ValueError, "x has {0} columns but the network takes {1} inputs")
AXES = _fault(ValueError, "{name} has {0} axes, but for this x and network it must have {1}")
COLUMNS = _fault(ValueError, "{name} has {0} columns but the network has {1} outputs")
CLASS_COLUMNS = _fault(
    ValueError,
    "y has {0} columns but the network has {1} outputs; "
    "give a probability for each, or class numbers with no column axis",
)
STATE_COLUMNS = _fault(ValueError, "{name} has {0} numbers for each sequence but the network's state has {1}")
ROWS = _fault(ValueError, "{name} has {0} rows but x has {1}")
SEQUENCES = _fault(ValueError, "{name} is for {0} sequences but x has {1}")
STEPS = _fault(ValueError, "{name} has {0} steps but x has {1}, in sequence {2}")
JACOBIAN_SHAPE = _fault(ValueError, "out must have shape ({0}, {1})")
EMPTY_SEQUENCE = _fault(ValueError, 'sequence {0} of x is empty, so readout="last" has no step to read')

NOT_FINITE = _bad_value("is NaN, infinite or too large for the network's dtype")
INFINITE_TARGET = _bad_value("is infinite or too large for the network's dtype")
NOT_A_CLASS = _bad_value("is not a class number (a whole number from 0 to outputs - 1)")
NOT_A_PROBABILITY = _bad_value("is not a probability between 0 and 1")
NOT_A_DISTRIBUTION = _bad_value("holds probabilities that do not sum to 1")
BAD_WEIGHT = _bad_value("is negative or not finite")
ZERO_WEIGHTS = _fault(ValueError, "sample_weight is zero for every scored target")
HUGE_WEIGHTS = _fault(ValueError, "sample_weight is too large or too small to sum; rescale it")
NOTHING_TO_SCORE = _fault(
    ValueError, "there is no target to score: the data is empty, or every target is missing or within washout"
)

NO_STREAM = _fault(
    ValueError,
    "observe needs a batch_size for a dense network, and bptt=Chunks or Sliding for a recurrent one; "
    "one update's samples must fit in memory",
)
NEEDS_ALL_DATA = _fault(
    ValueError, "LBFGS and LevenbergMarquardt work on all the data at once; to observe, use Kalman, Adam or SGD"
)
NEEDS_DATA = _fault(ValueError, "apply is for SGD and Adam; the other optimizers need the data, so use update or fit")
SCHEDULE_ENDED = _fault(
    ValueError, "the Cosine schedule ended after {0} updates; to train on, set trainer.learning_rate"
)
BUSY = _fault(RuntimeError, "another thread is training this network")
TOO_LARGE = _fault(MemoryError, "this call needs {0:,} MB of scratch, more than the machine can give")
TOO_LONG = _fault(
    MemoryError,
    "unfolding {1:,} steps needs {0:,} MB, more than the machine can give; "
    "train with bptt=Chunks(length) or bptt=Windows(length), under Adam or SGD",
)
DIVERGED = _fault(
    DivergenceError,
    "training diverged at update {0}: the loss, a weight or the optimiser's state is no longer finite. "
    "Try network.standardize(x, y), or with SGD and Adam a lower learning rate or clip=1.0",
)

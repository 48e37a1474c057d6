"""What fastbp should compute, in plain float64 NumPy. Nothing here imports fastbp or aims at speed."""

from .activations import ELEMENTWISE, activate
from .layers import GRU, LSTM, Dense, Elman, Recurrent
from .model import Model
from .optimizers import SGD, Adam, Cosine
from .training import Chunks, Sliding, Trainer

__all__ = [
    "ELEMENTWISE",
    "GRU",
    "LSTM",
    "SGD",
    "Adam",
    "Chunks",
    "Cosine",
    "Dense",
    "Elman",
    "Model",
    "Recurrent",
    "Sliding",
    "Trainer",
    "activate",
]

"""fastbp: train and run small and medium neural networks fast, from Python or inside Numba code."""

from fastbp._bptt import Chunks, Sliding, Windows
from fastbp._faults import DivergenceError
from fastbp._history import History
from fastbp._interop import from_sklearn, from_torch, to_c, to_onnx, to_torch
from fastbp._layers import GRU, LSTM, Dense, Elman, Recurrent
from fastbp._loading import load
from fastbp._network import MLP, Network
from fastbp._optimizers import LBFGS, SGD, Adam, Cosine, Kalman, LevenbergMarquardt
from fastbp._population import fit_many
from fastbp._recipe import fit
from fastbp._scaling import Scaling
from fastbp._trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LBFGS",
    "LSTM",
    "MLP",
    "SGD",
    "Adam",
    "Chunks",
    "Cosine",
    "Dense",
    "DivergenceError",
    "Elman",
    "History",
    "Kalman",
    "LevenbergMarquardt",
    "Network",
    "Recurrent",
    "Scaling",
    "Sliding",
    "Trainer",
    "Windows",
    "fit",
    "fit_many",
    "from_sklearn",
    "from_torch",
    "load",
    "to_c",
    "to_onnx",
    "to_torch",
]

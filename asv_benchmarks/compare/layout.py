"""fastbp's weights and data, arranged as the peers like them. None of this is timed."""

import numpy as np

from ..benchmarks.cases import Case


def split_weights(case: Case, seed=0):
    """The recurrent cell's arrays by name, and each dense layer's (weight, bias). Matrices are (in, out)."""
    weights = {name: np.ascontiguousarray(a.T) for name, a in case.network(seed).get_weights().items()}
    cell = {name[2:]: a for name, a in weights.items() if case.recurrent and name.startswith("0.")}
    layers = range(int(case.recurrent), len(case.sizes) - 1)
    return cell, [(weights[f"{i}.weight"], weights[f"{i}.bias"]) for i in layers]


def hidden_bias(cell):
    """The second bias that PyTorch and ONNX give a cell: zero, but for a GRU's candidate gate."""
    bias = np.zeros_like(cell["bias"])
    if "bias_hn" in cell:
        bias[-len(cell["bias_hn"]) :] = cell["bias_hn"]
    return bias


def batched_data(case: Case):
    """x and y as (updates, batch, columns), or with time first as (updates, time, batch, columns)."""
    batches = map(case.batches, case.data())
    return [np.ascontiguousarray(a.swapaxes(1, 2)) if case.recurrent else a for a in batches]

"""fastbp's weights and data, arranged as the peers like them. Only `starts` and `Units` are ever timed."""

import numpy as np

from ..benchmarks.case import Case


def split_weights(case: Case, seed=0):
    """Each cell's arrays by name, and each dense layer's (weight, bias). Matrices are (in, out)."""
    layers = [{} for _ in case.sizes[1:]]
    for name, array in case.network(seed).get_weights().items():
        index, name = name.split(".", 1)
        layers[int(index)][name] = np.ascontiguousarray(array.T)
    cells, dense = layers[: len(case.cell_sizes)], layers[len(case.cell_sizes) :]
    if case.kind == "Recurrent":  # f's first layer is an Elman cell
        for cell, units in zip(cells, case.cell_sizes, strict=True):
            cell["weight_hh"], cell["weight_ih"] = np.split(cell.pop("0.weight"), [units])
            cell["bias"] = cell.pop("0.bias")
    return cells, [(layer["weight"], layer["bias"]) for layer in dense]


def hidden_bias(cell):
    """The second bias that PyTorch and ONNX give a cell: zero, but for a GRU's candidate gate."""
    bias = np.zeros_like(cell["bias"])
    if "bias_hn" in cell:
        bias[-len(cell["bias_hn"]) :] = cell["bias_hn"]
    return bias


class Units:
    """To and from the network's units and dtype, for any library's arrays. Does nothing that the case does not need."""

    def __init__(self, case: Case, as_array=np.asarray, cast=lambda array, dtype: array.astype(dtype)):
        self.case, self.cast = case, cast
        scaling = [as_array(a.astype(case.data_dtype)) for a in case.scaling]
        self.input_scaling = scaling[:2] if case.scaled else None
        self.output_scaling = scaling[2:] if case.scaled and case.output == "identity" else None

    def _inward(self, array, scaling):
        if scaling:
            array = (array - scaling[0]) / scaling[1]
        return self.cast(array, self.case.dtype) if self.case.float64_data else array

    def inputs(self, x):
        return self._inward(x, self.input_scaling)

    def targets(self, y):
        return y if self.case.loss == "cross_entropy" else self._inward(y, self.output_scaling)

    def outputs(self, y):
        y = self.cast(y, "float64") if self.case.float64_data else y
        return y * self.output_scaling[1] + self.output_scaling[0] if self.output_scaling else y


def padded_data(case: Case):
    """x, y and, where rows differ in weight, their weights. Padding weighs nothing."""
    if not (case.weighted or case.ragged):
        return list(case.data())
    weights = case.sample_weight() if case.weighted else np.ones(case.shape[0])
    if case.recurrent:
        weights = weights[:, None] * (np.arange(case.shape[1]) < case.lengths[:, None])
    return [*case.data(), weights.astype(case.dtype)]


def time_first(case: Case, array):
    return np.ascontiguousarray(array.swapaxes(0, 1)) if case.recurrent else array


def validation_data(case: Case):
    x, y, *weights = (time_first(case, a[: case.validation_count]) for a in padded_data(case))
    return [x, y, np.sign(weights[0])] if case.ragged else [x, y]


def rows(case: Case):
    """`padded_data` with its sequences joined end to end."""
    return [a.reshape(-1, *a.shape[len(case.shape) :]) for a in padded_data(case)]


def is_random(case: Case):
    """Whether each epoch has batches of its own. Chunks and sliding windows take all the sequences at once."""
    return case.truncation == "Windows" or (case.shuffled and case.truncation in (None, "whole"))


def starts(case: Case, rng=None):
    """The row where each member of each batch starts, as (updates, batch)."""
    count, steps = (*case.shape, 1)[:2]
    if case.truncation in (None, "whole"):
        return (rng.permutation(count) if case.shuffled else np.arange(count)).reshape(case.updates, -1) * steps
    if case.truncation == "Windows":
        return np.arange(count) * steps + rng.integers(steps - case.length + 1, size=(case.updates, count))
    return np.arange(count) * steps + case.advance * np.arange(case.updates)[:, None]


def gather(case: Case, arrays, first):
    """One batch of `rows`, time first."""
    index = first + np.arange(case.length)[:, None] if case.recurrent else first
    return [array[index] for array in arrays]


def batched_data(case: Case):
    """`padded_data` as (updates, batch, ...), or with time first as (updates, time, batch, ...)."""
    first = starts(case)
    return gather(case, rows(case), first[:, None] if case.recurrent else first)


def scored_count(case: Case):
    """What an epoch's summed loss is divided by."""
    if case.loss == "sse":
        return 1
    steps = case.lengths.sum() if case.ragged else case.updates * case.batch * case.advance
    return steps * numbers_per_row(case)


def numbers_per_row(case: Case):
    return 1 if case.loss == "cross_entropy" else case.sizes[-1]

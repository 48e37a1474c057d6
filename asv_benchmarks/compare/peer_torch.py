"""PyTorch with fused Adam, and its built-in recurrent layers."""

import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..benchmarks.case import MOMENTA
from . import layout

torch.set_num_threads(len(os.sched_getaffinity(0)))
torch.set_flush_denormal(True)  # as XLA and fastbp do: denormal moments slow Adam down

ACTIVATIONS = {
    "identity": lambda s: s,
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "sigmoid": torch.sigmoid_,
    "leaky_relu": functional.leaky_relu_,
    "softplus": functional.softplus,
    "silu": functional.silu,
    "sin": torch.sin,
    "softmax": lambda s: s.softmax(-1),
}
LOSSES = {  # of the last layer's sums
    "mse": functional.mse_loss,
    "sse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
    "binary_cross_entropy": functional.binary_cross_entropy_with_logits,
    "cross_entropy": lambda s, y, reduction: functional.cross_entropy(s.flatten(0, -2), y.ravel(), reduction=reduction),
}
CELLS = {"Elman": nn.RNN, "GRU": nn.GRU, "LSTM": nn.LSTM}


def supports(case):
    return case.kind != "Recurrent"


def _units(case):
    return layout.Units(case, torch.tensor, lambda tensor, dtype: tensor.to(getattr(torch, dtype)))


def _recurrent_layer(case, cell):
    layer = CELLS[case.kind](len(cell["weight_ih"]), len(cell["weight_hh"]), dtype=getattr(torch, case.dtype))
    arrays = cell["weight_ih"].T, cell["weight_hh"].T, cell["bias"], layout.hidden_bias(cell)
    layer.load_state_dict(dict(zip(layer.state_dict(), map(torch.tensor, arrays), strict=True)))
    # Training the redundant entries of the second bias would double the biases' learning rate.
    if case.kind == "GRU":
        candidate_gate = torch.arange(3 * layer.hidden_size) >= 2 * layer.hidden_size
        layer.bias_hh_l0.register_hook(lambda gradient: gradient * candidate_gate)
    else:
        layer.bias_hh_l0.requires_grad_(False)
    return layer


def model(case):
    """The forward function and its parameters. Plain functions cost less per call than modules."""
    (cells, dense), units = layout.split_weights(case), _units(case)
    cells = [_recurrent_layer(case, cell) for cell in cells]
    dense = [[nn.Parameter(torch.tensor(a.T.copy())) for a in layer] for layer in dense]
    parameters = [parameter for layer in [*dense, *(cell.parameters() for cell in cells)] for parameter in layer]
    activation = ACTIVATIONS[case.activation]

    def forward(x, state=None, last=None):
        """The last layer's sums, for all steps or only so many `last` ones, and the next state."""
        x, state = units.inputs(x), list(state or [None] * len(cells))
        for index, cell in enumerate(cells):
            x, end = cell(x, state[index])
            state[index] = tuple(part.detach() for part in end) if case.kind == "LSTM" else end.detach()
        x = x[-last:] if last else x
        for layer in dense[:-1]:
            x = activation(functional.linear(x, *layer))
        return functional.linear(x, *dense[-1]), state

    return forward, parameters


def _batches(case):
    """A function that gives one epoch's batches."""
    if layout.is_random(case):
        rows, rng = list(map(torch.tensor, layout.rows(case))), np.random.default_rng(0)
        return lambda: (layout.gather(case, rows, first) for first in layout.starts(case, rng))
    batches = list(zip(*map(torch.tensor, layout.batched_data(case)), strict=True))
    return lambda: batches


def fit(case):
    (forward, parameters), units, batches = model(case), _units(case), _batches(case)
    if case.optimizer == "Adam":
        optimizer = torch.optim.Adam(parameters, case.learning_rate, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, case.learning_rate, MOMENTA[case.optimizer], fused=True)
    validation = list(map(torch.tensor, layout.validation_data(case))) if case.validated else None
    last, scored = case.stride if case.truncation == "Sliding" else None, layout.scored_count(case)

    def loss_and_count(sums, y, row_weights=None):
        if row_weights is None:
            is_sum = case.loss == "sse"
            loss = LOSSES[case.loss](sums, units.targets(y), reduction="sum" if is_sum else "mean")
            return loss, 1 if is_sum else y.numel()
        losses = LOSSES[case.loss](sums, units.targets(y), reduction="none").reshape(row_weights.numel(), -1)
        count = 1 if case.loss == "sse" else int(row_weights.count_nonzero()) * losses.shape[1]
        return (row_weights.ravel() @ losses).sum() / count, count

    def run():
        total, state = 0.0, None
        for x, *targets in batches():
            optimizer.zero_grad()
            sums, end = forward(x, state, last)
            loss, count = loss_and_count(sums, *([a[-last:] for a in targets] if last else targets))
            loss.backward()
            optimizer.step()
            total += loss.item() * count
            if last:
                with torch.no_grad():
                    state = forward(x[:last], state)[1]
            elif case.truncation == "Chunks":
                state = end
        if validation:
            with torch.no_grad():
                loss_and_count(forward(validation[0])[0], *validation[1:])
        return total / scored

    return run


def predictor(case):
    (forward, _), units, output = model(case), _units(case), ACTIVATIONS[case.output]
    return torch.inference_mode()(lambda x: units.outputs(output(forward(torch.from_numpy(x))[0])).numpy())

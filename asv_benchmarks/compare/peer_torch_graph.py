"""PyTorch with a whole epoch in one CUDA graph. Tensors go to PyTorch's default device."""

import numpy as np
import torch
from torch.nn import functional

from . import layout, peer_torch


def _stacked(case):
    """Every member's cells and dense layers, with members on the first axis. Biases are (members, 1, units)."""

    def parameter(arrays):
        return torch.tensor(np.stack([np.atleast_2d(array) for array in arrays]), requires_grad=True)

    cells, dense = zip(*(layout.split_weights(case, seed) for seed in range(case.members)), strict=True)
    return (
        [{name: parameter(c[name] for c in same) for name in same[0]} for same in zip(*cells, strict=True)],
        [[parameter(arrays) for arrays in zip(*same, strict=True)] for same in zip(*dense, strict=True)],
    )


def _gru(cell, h, x):
    """cuDNN has no batch of weights, so the time loop is written out. x is (members, time × batch, inputs)."""
    units, steps = h.shape[-1], []
    for projected in torch.baddbmm(cell["bias"], x, cell["weight_ih"]).split(h.shape[1], 1):
        (x_gates, xn), (h_gates, hn) = (sums.split(2 * units, -1) for sums in (projected, h @ cell["weight_hh"]))
        r, z = (x_gates + h_gates).sigmoid().chunk(2, -1)
        steps.append(h := torch.lerp(torch.addcmul(xn, r, hn + cell["bias_hn"]).tanh(), h, z))
    return torch.cat(steps, 1), h.detach()


def _population(case):
    """Like `peer_torch.model`, for dense networks or GRUs, in batched products."""
    if case.recurrent and case.kind != "GRU":
        raise ValueError(f"there is no batched {case.kind}")
    (cells, dense), activation = _stacked(case), peer_torch.ACTIVATIONS[case.activation]

    def forward(x, state):
        rows = x.shape[:-1]
        x = x.flatten(0, -2).expand(case.members, -1, -1)
        state = list(state or [x.new_zeros(case.members, case.batch, units) for units in case.cell_sizes])
        for index, cell in enumerate(cells):
            x, state[index] = _gru(cell, state[index], x)
        for weight, bias in dense[:-1]:
            x = activation(torch.baddbmm(bias, x, weight))
        weight, bias = dense[-1]
        return torch.baddbmm(bias, x, weight).unflatten(1, rows), state

    return forward, [parameter for layer in [*dense, *(cell.values() for cell in cells)] for parameter in layer]


def _replayed(epoch):
    """The first call runs `epoch` and then records it, which trains nothing. Later calls replay the record."""
    graph, loss = torch.cuda.CUDAGraph(), None

    def run():
        nonlocal loss
        if loss is not None:
            graph.replay()
            return loss
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch wants the warm-up off the default stream
            first = epoch()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            loss = epoch()
        return first

    return run


def fit(case):
    """Adam on the mean squared error, in order, with sequences in chunks. On a CPU there is no graph."""
    forward, parameters = _population(case) if case.members > 1 else peer_torch.model(case)
    batches, on_gpu = list(zip(*map(torch.tensor, layout.batched_data(case)), strict=True)), parameters[0].is_cuda
    optimizer = torch.optim.Adam(parameters, case.learning_rate, fused=True, capturable=on_gpu)

    def epoch():
        losses, state = [], None
        for x, y in batches:
            optimizer.zero_grad()
            outputs, state = forward(x, state)
            loss = functional.mse_loss(outputs, y.expand_as(outputs))
            (loss * case.members if case.members > 1 else loss).backward()  # each member's own mean
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    run = _replayed(epoch) if on_gpu else epoch
    return lambda: run().item()

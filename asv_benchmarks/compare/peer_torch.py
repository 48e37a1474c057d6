"""PyTorch with fused Adam, and its built-in recurrent layers."""

import os

import torch
from torch import nn

from .layout import batched_data, hidden_bias, split_weights

torch.set_num_threads(len(os.sched_getaffinity(0)))
torch.set_flush_denormal(True)  # as XLA and fastbp do: denormal moments slow Adam down

ACTIVATIONS = {"tanh": torch.tanh_, "relu": torch.relu_}
CELLS = {"Elman": nn.RNN, "GRU": nn.GRU, "LSTM": nn.LSTM}


def _recurrent_layer(case, cell):
    layer = CELLS[case.kind](*case.sizes[:2])
    arrays = cell["weight_ih"].T, cell["weight_hh"].T, cell["bias"], hidden_bias(cell)
    layer.load_state_dict(dict(zip(layer.state_dict(), map(torch.tensor, arrays), strict=True)))
    # Training the redundant entries of the second bias would double the biases' learning rate.
    if case.kind == "GRU":
        candidate_gate = torch.arange(3 * layer.hidden_size) >= 2 * layer.hidden_size
        layer.bias_hh_l0.register_hook(lambda gradient: gradient * candidate_gate)
    else:
        layer.bias_hh_l0.requires_grad_(False)
    return layer


def _model(case):
    """The forward function and its parameters. Plain functions cost less per call than modules."""
    cell, dense = split_weights(case)
    dense = [[nn.Parameter(torch.tensor(a.T.copy())) for a in layer] for layer in dense]
    parameters = [parameter for layer in dense for parameter in layer]
    if case.recurrent:
        recurrent_layer = _recurrent_layer(case, cell)
        parameters += recurrent_layer.parameters()

    def forward(x, state=None):
        if case.recurrent:
            x, state = recurrent_layer(x, state)
            state = tuple(part.detach() for part in state) if case.kind == "LSTM" else state.detach()
        for layer in dense[:-1]:
            x = ACTIVATIONS[case.kind](nn.functional.linear(x, *layer))
        return nn.functional.linear(x, *dense[-1]), state

    return forward, parameters


def fit(case):
    forward, parameters = _model(case)
    adam = torch.optim.Adam(parameters, fused=True)
    batches = list(zip(*map(torch.tensor, batched_data(case)), strict=True))

    def run():
        total, state = 0.0, None
        for x, y in batches:
            adam.zero_grad()
            output, state = forward(x, state)
            loss = nn.functional.mse_loss(output, y)
            loss.backward()
            adam.step()
            total += loss.item()
        return total / len(batches)

    return run


def predictor(case):
    forward, _ = _model(case)
    return torch.inference_mode()(lambda x: forward(torch.from_numpy(x))[0].numpy())

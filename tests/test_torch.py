"""PyTorch checks the conventions: gate order, the two biases, the losses and the optimisers."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import DTYPES, TOLERANCE, TRAINING_TOLERANCE, assert_close, random_data, random_network

torch = pytest.importorskip("torch")
functional = torch.nn.functional

INPUTS, UNITS, OUTPUTS = 3, 11, 4
ACTIVATIONS = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "softplus": functional.softplus,
    "silu": functional.silu,
    "sin": torch.sin,
}
HIDDEN = {name: fb.Dense(UNITS, name) for name in ACTIVATIONS}
HIDDEN |= {"elman": fb.Elman(UNITS), "gru": fb.GRU(UNITS), "lstm": fb.LSTM(UNITS)}
MODULES = {"elman": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}
OPTIMIZERS = {
    "sgd": (fb.SGD, torch.optim.SGD, {"lr": 0.1}),
    "momentum": (fb.SGD, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    "nesterov": (fb.SGD, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    "adamw": (fb.Adam, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.05}),
}


class Twin:
    """A float64 PyTorch copy of a network of one hidden layer, up to the sums of its output layer."""

    def __init__(self, net, kind):
        self.kind = kind
        self.weights = {
            name: torch.tensor(array, dtype=torch.float64, requires_grad=True)
            for name, array in net.get_weights().items()
        }

    def hidden(self, x):
        """The hidden layer's outputs, and its final state if it has one."""
        w = self.weights
        if self.kind in ACTIVATIONS:
            return ACTIVATIONS[self.kind](functional.linear(x, w["0.weight"], w["0.bias"])), None
        # PyTorch's second bias is redundant, and held at zero, except inside a GRU's reset product.
        bias_hh = torch.zeros_like(w["0.bias"])
        if self.kind == "gru":
            bias_hh = torch.cat([bias_hh[:-UNITS], w["0.bias_hn"]])
        arrays = {
            "weight_ih_l0": w["0.weight_ih"],
            "weight_hh_l0": w["0.weight_hh"],
            "bias_ih_l0": w["0.bias"],
            "bias_hh_l0": bias_hh,
        }
        module = MODULES[self.kind](INPUTS, UNITS, batch_first=True, dtype=torch.float64)
        y, state = torch.func.functional_call(module, arrays, (x,))
        return y, (torch.cat(state, dim=-1) if self.kind == "lstm" else state)[0]

    def __call__(self, x):
        return functional.linear(self.hidden(as_tensor(x))[0], self.weights["1.weight"], self.weights["1.bias"])

    def gradient(self, loss):
        return join(torch.autograd.grad(loss, list(self.weights.values())))


def as_tensor(array):
    return torch.tensor(array, dtype=torch.float64)


def join(tensors):
    return np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors])


def problem(kind, dtype, output="identity"):
    net = random_network(INPUTS, [HIDDEN[kind], fb.Dense(OUTPUTS, output)], dtype)
    return net, Twin(net, kind), *random_data(net, (5, 9) if kind in MODULES else (21,))


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_and_gradients(dtype, kind):
    net, twin, x, y = problem(kind, dtype)
    state = net.initial_state(len(x)) if kind in MODULES else None
    tolerance = {"float32": 1e-5, "float64": 1e-12}[dtype]
    assert_close(net.predict(x, state=state), twin(x).detach().numpy(), tolerance)
    if state is not None:
        assert_close(state, twin.hidden(as_tensor(x))[1].detach().numpy(), tolerance)
    expected = twin.gradient(functional.mse_loss(twin(x), as_tensor(y)))
    assert_close(fb.Trainer(net).gradient(x, y)[1], expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("loss", "output", "torch_loss"),
    [
        ("mse", "identity", functional.mse_loss),
        ("mae", "identity", functional.l1_loss),
        ("huber", "identity", functional.huber_loss),
        ("binary_cross_entropy", "sigmoid", functional.binary_cross_entropy_with_logits),
        ("cross_entropy", "softmax", functional.cross_entropy),
    ],
)
def test_losses(loss, output, torch_loss):
    net, twin, x, y = problem("tanh", "float64", output)
    if output != "identity":
        y = np.exp(y) / np.exp(y).sum(axis=1, keepdims=True)
    expected = torch_loss(twin(x), as_tensor(y))
    value, gradient = fb.Trainer(net, loss=loss).gradient(x, y)
    assert_close(value, expected.item(), 1e-12)
    assert_close(gradient, twin.gradient(expected), 1e-11)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["tanh", *MODULES])
@pytest.mark.parametrize("dtype", DTYPES)
def test_ten_updates(dtype, kind, optimizer):
    net, twin, x, y = problem(kind, dtype)
    ours, theirs, settings = OPTIMIZERS[optimizer]
    trainer = fb.Trainer(net, optimizer=ours(**settings))
    torch_optimizer = theirs(twin.weights.values(), **settings)
    for _ in range(10):
        torch_optimizer.zero_grad()
        loss = functional.mse_loss(twin(x), as_tensor(y))
        loss.backward()
        torch_optimizer.step()
        assert_close(trainer.update(x, y), loss.item(), TRAINING_TOLERANCE[dtype])
        assert_close(net.get_parameters(), join(twin.weights.values()), TRAINING_TOLERANCE[dtype])

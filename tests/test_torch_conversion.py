"""`from_torch` and `to_torch`, against PyTorch's own results."""

import pickle

import numpy as np
import pytest

import fastbp as fb

from .export_cases import ACTIVATIONS, activation_alone, clock_network, every_network, scaled_network
from .helpers import DTYPES, TOLERANCE, assert_close, random_data, random_state

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@every_network
def test_to_torch_matches_predict_and_backward(case, dtype):
    net = scaled_network(case, dtype)
    module = pickle.loads(pickle.dumps(fb.to_torch(net)))
    for shape in [(4, 6), (6,)] if net.state_size else [(6,)]:
        x = random_data(net, shape)[0]
        y = module(tensor := torch.tensor(x, requires_grad=True))
        assert y.dtype == tensor.dtype
        assert_close(y.detach().numpy(), net.predict(x), TOLERANCE[dtype])
        y.backward(dy := torch.randn_like(y))
        assert_close(tensor.grad.numpy(), net.backward(x, dy.numpy())[1], 10 * TOLERANCE[dtype])
        if net.state_size:
            state = random_state(net, *shape[:-1])
            y, next_state = module.run(tensor, torch.tensor(state))
            assert_close(y.detach().numpy(), net.predict(x, state=state), TOLERANCE[dtype])
            assert_close(next_state.detach().numpy(), state, TOLERANCE[dtype])
    assert all(parameter.grad is not None for parameter in module.parameters())


@every_network
def test_the_round_trip_changes_nothing(case, dtype):
    net = scaled_network(case, dtype)
    back = fb.from_torch(fb.to_torch(net))
    assert repr(back) == repr(net)
    np.testing.assert_equal((back.get_weights(), back.scaling), (net.get_weights(), net.scaling))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_tails_and_nan(activation):
    net, x = activation_alone(activation, "float64")
    np.testing.assert_allclose(fb.to_torch(net)(torch.tensor(x)).detach().numpy(), net.predict(x), 1e-13)


def test_scaling_is_in_float64():
    net, x = clock_network("float32"), 1.7e9 + np.arange(5.0)[:, None]
    assert_close(fb.to_torch(net)(torch.tensor(x)).detach().numpy(), net.predict(x), 1e-5)


def test_a_plain_mlp_is_stock_modules_and_draws_no_random_numbers():
    before = torch.get_rng_state()
    module = fb.to_torch(fb.MLP([2, 3, 1], "relu"))
    assert [type(one) for one in (module, *module)] == [nn.Sequential, nn.Linear, nn.ReLU, nn.Linear]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [nn.Sigmoid, nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.Softplus, nn.SiLU, nn.Identity])
def test_from_sequential(kind, dtype):
    shared, normed = kind(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))
    inner = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Dropout(), shared, nn.Tanh())
    module = nn.Sequential(shared, inner, normed, nn.Softmax(1)).to(getattr(torch, dtype)).eval()
    net = fb.from_torch(module)
    x = random_data(net, (9,))[0]
    assert net.dtype == dtype
    assert_close(net.predict(x), module(torch.tensor(x)).detach().numpy(), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "bias", "batch_first"), [(1, True, True), (3, True, False), (2, False, True)])
@pytest.mark.parametrize("kind", [nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k), nn.GRU, nn.LSTM])
def test_from_recurrent_modules(kind, depth, bias, batch_first, dtype):
    rnn, head = kind(3, 5, depth, bias=bias, batch_first=batch_first), nn.Sequential(nn.ReLU(), nn.Linear(5, 2))
    modules = nn.ModuleList([rnn, head]).to(getattr(torch, dtype))
    net = fb.from_torch([rnn, head])
    x, axes = random_data(net, (4, 6))[0], (0, 1, 2) if batch_first else (1, 0, 2)
    expected = head(rnn(torch.tensor(x).permute(axes))[0]).permute(axes).detach().numpy()
    assert_close(net.predict(x), expected, TOLERANCE[dtype])
    assert_close(fb.from_torch(modules, readout="last").predict(x), expected[:, -1], TOLERANCE[dtype])


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def altered(change):
    change(module := nn.Linear(2, 2))
    return module


class Residual(nn.ModuleList):
    def forward(self, x):
        return x + self[0](x)


REFUSED = {
    "Residual: it has its own forward": lambda: nn.Sequential(Residual([nn.Linear(2, 2)])),
    "bidirectional": lambda: nn.GRU(2, 2, bidirectional=True),
    "proj_size": lambda: nn.LSTM(2, 3, proj_size=2),
    "Doubled: it has its own forward": lambda: nn.Sequential(Doubled(2, 2)),
    "Linear: it has its own forward": lambda: altered(lambda module: setattr(module, "forward", abs)),
    "list of its layers": lambda: nn.TransformerEncoderLayer(2, 1, 2),
    "hook": lambda: altered(lambda module: module.register_forward_hook(lambda _, x, y: -y)),
    "GELU": lambda: [nn.Linear(2, 2), nn.GELU()],
    "ReLU6": lambda: [nn.Linear(2, 2), nn.ReLU6()],
    "negative_slope": lambda: [nn.Linear(2, 2), nn.LeakyReLU(0.2)],
    "beta": lambda: [nn.Linear(2, 2), nn.Softplus(2)],
    "threshold": lambda: [nn.Linear(2, 2), nn.Softplus(1, 3)],
    "dim=0": lambda: [nn.Linear(2, 2), nn.Softmax(0)],
    "dim=1": lambda: [nn.GRU(2, 2), nn.Softmax(1)],
    "softmax can only": lambda: [nn.Linear(2, 2), nn.Softmax(-1), nn.Linear(2, 2)],
    "Dropout.*eval": lambda: [nn.Linear(2, 2), nn.Dropout()],
    "LSTM.*eval": lambda: nn.LSTM(2, 2, 2, dropout=0.1),
    "float16": lambda: nn.Linear(2, 2).half(),
    "torch.float32, torch.float64": lambda: [nn.Linear(2, 2), nn.Linear(2, 2).double()],
    "meta": lambda: nn.Linear(2, 2, device="meta"),
    "takes 4 inputs but is given 3": lambda: [nn.Linear(2, 3), nn.Linear(4, 1)],
    "nothing to convert": lambda: [nn.Tanh()],
    "alone": lambda: [fb.to_torch(clock_network("float32")), nn.Tanh()],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_reproduced_is_refused_by_name(cause):
    with pytest.raises(ValueError, match=cause):
        fb.from_torch(REFUSED[cause]())


def test_a_module_list_is_applied_in_order():
    modules = [nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)]
    x = torch.ones(1, 2)
    expected = nn.Sequential(*modules)(x).detach().numpy()
    assert_close(fb.from_torch(nn.ModuleList(modules)).predict(x.numpy()), expected, TOLERANCE["float32"])


def test_wrong_kinds_are_refused():
    with pytest.raises(TypeError, match="OrderedDict"):
        fb.from_torch(nn.Linear(2, 2).state_dict())
    with pytest.raises(TypeError, match="Linear"):
        fb.to_torch(nn.Linear(2, 2))

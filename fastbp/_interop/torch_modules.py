"""PyTorch modules for what `torch.nn` lacks, and which module stands for which of fastbp's parts."""

from typing import Any

from fastbp._formulas.activations import LEAK
from fastbp._interop.libraries import require
from fastbp._scaling import Scaling

torch = require("torch", "torch")
nn = torch.nn
Module: Any = nn.Module


class Sin(Module):
    def forward(self, x: Any) -> Any:
        return torch.sin(x)


class Gain(Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Any) -> Any:
        return self.gain * x

    def extra_repr(self) -> str:
        return str(self.gain)


class Unrolled(Module):
    """`h' = f([h, x])`, or `h + f([h, x])`, called like a batch-first `nn.RNN`."""

    def __init__(self, f: Any, hidden_size: int, residual: bool) -> None:
        super().__init__()
        self.f, self.hidden_size, self.residual = f, hidden_size, residual

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        h, steps = state[0], []
        for row in x.unbind(-2):
            y = self.f(torch.cat([h, row], -1))
            h = h + y if self.residual else y
            steps.append(h)
        return torch.stack(steps, -2), h[None]


class UnrolledElman(Unrolled):
    """An Elman layer with an activation that `nn.RNN` lacks."""


class Stack(Module):
    """`layers` in order, with a network's scaling, state and readout. Sequences are batch first."""

    def __init__(self, layers: Any, scaling: Scaling, readout: str) -> None:
        super().__init__()
        self.layers, self.readout = layers, readout
        for name, array in scaling._asdict().items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, x: Any) -> Any:
        return self.run(x)[0]

    def run(self, x: Any, state: Any = None) -> tuple[Any, Any]:
        """The outputs and the next state, which is laid out as fastbp's is. `state` is not changed."""
        dtype = next(self.parameters()).dtype
        result_dtype = dtype if x.dtype == dtype else torch.float64
        if x.shape[-1] != len(self.input_offset):  # the scaling would broadcast a single column
            raise ValueError(f"x has shape {tuple(x.shape)} but must have {len(self.input_offset)} columns")
        x = ((x.to(self.input_offset.dtype) - self.input_offset) / self.input_scale).to(dtype)
        sizes = [_state_sizes(layer) for layer in self.layers]
        flat = [size for layer_sizes in sizes for size in layer_sizes]
        state = x.new_zeros(*x.shape[:-2], sum(flat)) if state is None else state.to(dtype)
        old, new = iter(state.split(flat, -1) if flat else ()), []
        for layer, layer_sizes in zip(self.layers, sizes, strict=True):
            sections = tuple(next(old)[None].contiguous() for _ in layer_sizes)
            if len(sections) == 2:
                x, (h, c) = layer(x, sections)
                new += [h[0], c[0]]
            elif sections:
                x, h = layer(x, *sections)
                new.append(h[0])
            else:
                x = layer(x)
        x = x[..., -1, :] if self.readout == "last" else x
        return (x * self.output_scale + self.output_offset).to(result_dtype), torch.cat(new, -1) if new else state


def _state_sizes(layer: Any) -> list[int]:
    if not isinstance(layer, nn.RNNBase | Unrolled):
        return []
    return [layer.hidden_size] * (2 if isinstance(layer, nn.LSTM) else 1)


# Each activation's module and its settings. Above its threshold, Softplus returns its input: at 40 that is exact.
ACTIVATIONS: dict[str, tuple[Any, dict[str, float]]] = {
    "sigmoid": (nn.Sigmoid, {}),
    "tanh": (nn.Tanh, {}),
    "relu": (nn.ReLU, {}),
    "leaky_relu": (nn.LeakyReLU, {"negative_slope": LEAK}),
    "softplus": (nn.Softplus, {"beta": 1, "threshold": 40}),
    "silu": (nn.SiLU, {}),
    "sin": (Sin, {}),
    "softmax": (nn.Softmax, {"dim": -1}),
}

"""A stack of layers with its scaling, run on one sequence. A dense batch is a sequence without state."""

import numpy as np

from .layers import by_full_name


def join(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


class Model:
    def __init__(self, layers, readout="all"):
        self.layers, self.readout = layers, readout
        self.weights, self.gradients = by_full_name(layers, "weights"), by_full_name(layers, "gradients")
        self.outputs = layers[-1].units
        self.state_size = sum(layer.state_size for layer in layers)
        self.input_offset, self.input_scale, self.output_offset, self.output_scale = 0.0, 1.0, 0.0, 1.0

    def get_parameters(self):
        return join(self.weights.values())

    def set_parameters(self, vector):
        for array in self.weights.values():
            array.flat, vector = vector[: array.size], vector[array.size :]

    def is_weight(self):
        """Which parameters are not biases."""
        return join(np.full(array.size, "weight" in name) for name, array in self.weights.items())

    def split_state(self, state):
        state = np.zeros(self.state_size) if state is None else np.array(state, np.float64)
        return np.split(state, np.cumsum([layer.state_size for layer in self.layers[:-1]], dtype=int))

    def forward(self, x, state=None, stop_at_sums=False):
        """From physical inputs to scaled outputs, the final state, and `back` -> (gradient, dx, dstate)."""
        value = (np.asarray(x, np.float64) - self.input_offset) / self.input_scale
        finals, backs = [], []
        for layer, part in zip(self.layers, self.split_state(state), strict=True):
            options = {"activation": "identity"} if stop_at_sums and layer is self.layers[-1] else {}
            value, final, layer_back = layer.forward(value, part, **options)
            finals.append(final)
            backs.append(layer_back)

        def back(delta, dstate=None):
            for gradient in self.gradients.values():
                gradient[:] = 0
            dstates = self.split_state(dstate)
            for index in reversed(range(len(backs))):
                delta, dstates[index] = backs[index](delta, dstates[index])
            return join(self.gradients.values()), delta / self.input_scale, join(dstates)

        return value, join(finals), back

    def predict(self, x, state=None):
        """Return the physical outputs and the final state."""
        y, state, _ = self.forward(x, state)
        y = y * self.output_scale + self.output_offset
        return (y[-1] if self.readout == "last" else y), state

    def backward(self, x, dy):
        y, _, back = self.forward(x)
        delta = np.zeros_like(y)
        delta[-1 if self.readout == "last" else slice(None)] = dy
        return back(delta * self.output_scale)[:2]

    def jacobian(self, x, state=None):
        _, _, back = self.forward([x], state)
        return np.array(
            [
                join(back(row[None, : self.outputs] * self.output_scale, row[self.outputs :])[1:])
                for row in np.eye(self.outputs + self.state_size)
            ]
        )

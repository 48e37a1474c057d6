"""Layers.

`forward(x, state)` takes (time, inputs) and returns the outputs, the final state and a function `back`.
`back(dy, dstate)` adds to the layer's `gradients` and returns the deltas of `x` and of the first state.
"""

import numpy as np

from .activations import activate, sigmoid


class Layer:
    def __init__(self, units, state_size, **shapes):
        self.units, self.state_size = units, state_size
        self.weights = {name: np.zeros(shape) for name, shape in shapes.items()}
        self.gradients = {name: np.zeros(shape) for name, shape in shapes.items()}

    def multiply_back(self, name, x, delta):
        """Go back through `weights[name] @ x`, for one row or many."""
        self.gradients[name] += np.atleast_2d(delta).T @ np.atleast_2d(x)
        return delta @ self.weights[name]


def by_full_name(layers, attribute):
    """The layers' own arrays (not copies), as "<index>.<name>"."""
    return {
        f"{index}.{name}": array
        for index, layer in enumerate(layers)
        for name, array in getattr(layer, attribute).items()
    }


class Dense(Layer):
    def __init__(self, inputs, units, activation="identity", gain=1.0):
        super().__init__(units, 0, weight=(units, inputs), bias=units)
        self.activation, self.gain = activation, gain

    def forward(self, x, state=(), activation=None):
        s = self.gain * (x @ self.weights["weight"].T + self.weights["bias"])
        y, activation_back = activate(activation or self.activation, s)

        def back(dy, dstate=()):
            delta = self.gain * activation_back(dy)
            self.gradients["bias"] += np.atleast_2d(delta).sum(axis=0)
            return self.multiply_back("weight", x, delta), dstate

        return y, state, back


class Cell(Layer):
    """`step(x, state)` gives the next state, whose first `units` numbers are the output, and its `back`."""

    def forward(self, x, state):
        y, backs = np.zeros((len(x), self.units)), []
        for t in range(len(x)):
            state, step_back = self.step(x[t], state)
            y[t] = state[: self.units]
            backs.append(step_back)

        def back(dy, dstate):
            dx, dstate = np.zeros_like(x), dstate.copy()
            for t in reversed(range(len(x))):
                dstate[: self.units] += dy[t]
                dx[t], dstate = backs[t](dstate)
            return dx, dstate

        return y, state, back

    def sums(self, x, h):
        return self.weights["weight_ih"] @ x + self.weights["weight_hh"] @ h + self.weights["bias"]

    def sums_back(self, x, h, delta):
        self.gradients["bias"] += delta
        return self.multiply_back("weight_ih", x, delta), self.multiply_back("weight_hh", h, delta)


class Elman(Cell):
    def __init__(self, inputs, units, activation="tanh"):
        super().__init__(units, units, weight_ih=(units, inputs), weight_hh=(units, units), bias=units)
        self.activation = activation

    def step(self, x, h):
        next_h, activation_back = activate(self.activation, self.sums(x, h))
        return next_h, lambda dh: self.sums_back(x, h, activation_back(dh))


class Recurrent(Cell):
    """`f` is a list of `Dense` that reads the context followed by the input."""

    def __init__(self, f, residual=False):
        super().__init__(f[-1].units, f[-1].units)
        self.f, self.residual = f, residual
        self.weights, self.gradients = by_full_name(f, "weights"), by_full_name(f, "gradients")

    def step(self, x, h):
        value, backs = np.concatenate([h, x]), []
        for layer in self.f:
            value, _, layer_back = layer.forward(value)
            backs.append(layer_back)

        def back(dh):
            delta = dh
            for layer_back in reversed(backs):
                delta, _ = layer_back(delta)
            return delta[self.units :], delta[: self.units] + self.residual * dh

        return value + self.residual * h, back


class GRU(Cell):
    def __init__(self, inputs, units):
        rows = 3 * units
        super().__init__(units, units, weight_ih=(rows, inputs), weight_hh=(rows, units), bias=rows, bias_hn=units)

    def step(self, x, h):
        xr, xz, xn = (self.weights["weight_ih"] @ x + self.weights["bias"]).reshape(3, -1)
        hr, hz, hn = (self.weights["weight_hh"] @ h).reshape(3, -1)
        hn = hn + self.weights["bias_hn"]
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        n = np.tanh(xn + r * hn)

        def back(dh):
            dn = dh * (1 - z) * (1 - n**2)
            dr = dn * hn * r * (1 - r)
            dz = dh * (h - n) * z * (1 - z)
            input_delta, context_delta = np.concatenate([dr, dz, dn]), np.concatenate([dr, dz, dn * r])
            self.gradients["bias"] += input_delta
            self.gradients["bias_hn"] += dn * r
            dx = self.multiply_back("weight_ih", x, input_delta)
            return dx, self.multiply_back("weight_hh", h, context_delta) + dh * z

        return (1 - z) * n + z * h, back


class LSTM(Cell):
    def __init__(self, inputs, units):
        rows = 4 * units
        super().__init__(units, 2 * units, weight_ih=(rows, inputs), weight_hh=(rows, units), bias=rows)

    def step(self, x, state):
        h, c = state.reshape(2, -1)
        i, f, g, o = self.sums(x, h).reshape(4, -1)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        next_c = f * c + i * g
        squashed = np.tanh(next_c)

        def back(dstate):
            dh, dc = dstate.reshape(2, -1)
            dc = dc + dh * o * (1 - squashed**2)
            di, df = dc * g * i * (1 - i), dc * c * f * (1 - f)
            dg, do = dc * i * (1 - g**2), dh * squashed * o * (1 - o)
            dx, dh = self.sums_back(x, h, np.concatenate([di, df, dg, do]))
            return dx, np.concatenate([dh, dc * f])

        return np.concatenate([o * squashed, next_c]), back

"""A learned right-hand side, with its exact Jacobian, in SciPy's solver for stiff equations."""

import time

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import fastbp as fb


def van_der_pol(t, point):
    u, v = point
    return np.array([1000 * (u - u**3 / 3 - v), u])


points = np.random.default_rng(0).uniform([-2.3, -1], [2.3, 1], size=(3200, 2))
slopes = van_der_pol(0, points.T).T

# float64, because an adaptive solver takes float32's rounding for error and shrinks its steps to nothing.
net = fb.MLP([2, 32, 32, 2], dtype="float64", seed=0).standardize(points, slopes)
fb.Trainer(net, optimizer=fb.Adam(fb.Cosine(0.01, 30_000)), seed=0).fit(points, slopes, epochs=300)

# The same network in NumPy, with its scaling folded into the first and last layers.
w1, b1, w2, b2, w3, b3 = net.get_weights().values()
scaling = net.scaling
w1 = w1 / scaling.input_scale
b1 = b1 - w1 @ scaling.input_offset
w3, b3 = (w3.T * scaling.output_scale).T, b3 * scaling.output_scale + scaling.output_offset


def numpy_slope(t, point):
    return w3 @ np.tanh(w2 @ np.tanh(w1 @ point + b1) + b2) + b3


def numpy_jacobian(t, point):
    h1 = np.tanh(w1 @ point + b1)
    h2 = np.tanh(w2 @ h1 + b2)
    return ((w3 * (1 - h2**2)) @ w2 * (1 - h1**2)) @ w1


def solve(slope, jacobian=None):
    start = time.perf_counter()
    solution = solve_ivp(slope, (0, 10), [2.0, 0.0], "LSODA", jac=jacobian, rtol=1e-8, atol=1e-10)
    return solution, time.perf_counter() - start


fastbp_functions = (lambda t, point: net.step(point), lambda t, point: net.jacobian(point))
solve(*fastbp_functions)  # loads the kernels
learned, fastbp_seconds = solve(*fastbp_functions)
by_numpy, numpy_seconds = solve(numpy_slope, numpy_jacobian)
exact, _ = solve(van_der_pol)

print(f"RMS error of the slopes: {100 * np.sqrt(np.mean(((net.predict(points) - slopes) / slopes.std(0)) ** 2)):.2f}%")
print(f"{learned.nfev} slopes and {learned.njev} Jacobians")
print(f"fastbp: {fastbp_seconds * 1e3:.1f} ms; NumPy: {numpy_seconds * 1e3:.1f} ms (both include the solver)")
print(f"final distance from NumPy's path: {np.abs(learned.y[:, -1] - by_numpy.y[:, -1]).max():.1e}")
print(f"end point: fastbp {learned.y[:, -1]}, NumPy {by_numpy.y[:, -1]}, true equation {exact.y[:, -1]}")

plt.figure(figsize=(9, 3.5), layout="constrained")
plt.plot(exact.t, exact.y[0], label="van der Pol oscillator")
plt.plot(learned.t, learned.y[0], "--", label="learned right-hand side")
plt.xlabel("time")
plt.legend()
plt.savefig("solve_ivp.png")

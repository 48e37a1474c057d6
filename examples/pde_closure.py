"""A reaction-diffusion solver calls a learned closure in every cell, from all threads of a `prange` loop.

The closure is a cell's mean reaction rate, given its mean concentration and the change across it.
"""

import time

import matplotlib.pyplot as plt
import numba
import numpy as np

import fastbp as fb

CELLS, STEPS, DT, DIFFUSION = 400, 2000, 0.05, 0.4  # lengths are in cells


def resolved_rate(features):
    """What the network replaces: the reaction averaged over 32 points within each cell."""
    u = features[:, :1] + features[:, 1:] * np.linspace(-0.5, 0.5, 32)
    return np.mean(u * (1 - u) * (u - 0.25), axis=1, keepdims=True)


@numba.njit(parallel=True)
def solve(net, initial, steps):
    u, u_next = initial.copy(), initial.copy()
    features, rate = np.empty((len(u), 2)), np.empty((len(u), 1))  # a row per cell, so threads share none
    for _ in range(steps):
        for i in numba.prange(1, len(u) - 1):
            features[i, 0] = u[i]
            features[i, 1] = (u[i + 1] - u[i - 1]) / 2
            net.step(features[i], rate[i])
            u_next[i] = u[i] + DT * (DIFFUSION * (u[i - 1] - 2 * u[i] + u[i + 1]) + rate[i, 0])
        u, u_next = u_next, u
    return u


def solve_in_numpy(closure, initial, steps):
    u = initial.copy()
    for _ in range(steps):
        rate = closure(np.column_stack([u[1:-1], (u[2:] - u[:-2]) / 2]))
        u[1:-1] += DT * (DIFFUSION * np.diff(u, 2) + rate[:, 0])
    return u


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


samples = np.random.default_rng(0).uniform([-0.1, -0.5], [1.1, 0.5], size=(3200, 2))
rates = resolved_rate(samples)
net = fb.MLP([2, 16, 16, 1], seed=0)
fb.Trainer(net, optimizer=fb.Adam(fb.Cosine(0.01, 100_000)), seed=0).fit(samples, rates, epochs=1000)
w1, b1, w2, b2, w3, b3 = (array.T for array in net.get_weights().values())


def numpy_network(features):
    return np.tanh(np.tanh(features.astype(np.float32) @ w1 + b1) @ w2 + b2) @ w3 + b3


# Three patches: the weak one dies out, and the others spread.
cells = np.arange(CELLS)
initial = sum(peak * np.exp(-(((cells - at) / 12) ** 2)) for at, peak in [(90, 0.9), (200, 0.2), (310, 0.5)])

solve(net, initial, 1)  # compiles
learned, fastbp_seconds = timed(solve, net, initial, STEPS)
by_numpy, numpy_seconds = timed(solve_in_numpy, numpy_network, initial, STEPS)
resolved = solve_in_numpy(resolved_rate, initial, STEPS)

print(f"{CELLS} cells, {STEPS} steps: fastbp {fastbp_seconds * 1e3:.1f} ms; NumPy {numpy_seconds * 1e3:.1f} ms")
print(f"largest difference between them: {np.abs(learned - by_numpy).max():.1e}")
print(f"largest difference from the resolved closure: {np.abs(learned - resolved).max():.1e}")

plt.figure(figsize=(9, 3.5), layout="constrained")
plt.plot(initial, color="0.7", label="start")
plt.plot(resolved, label="resolved closure")
plt.plot(learned, "--", label="learned closure")
plt.xlabel("cell")
plt.ylabel("concentration")
plt.legend()
plt.savefig("pde_closure.png")

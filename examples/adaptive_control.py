"""A controller learns a drifting plant while it steers it, all inside one compiled loop.

The plant is x' = f(x) + u. A network estimates f, and the control u = reference - estimate cancels it.
"""

import time

import matplotlib.pyplot as plt
import numba
import numpy as np

import fastbp as fb

STEPS, RATE = 50_000, 0.01
reference = np.sin(0.3 * np.arange(STEPS))


@numba.njit
def plant(x, t):
    return 0.3 * x + 0.5 * np.sin(2 * x + 2e-4 * t)


@numba.njit
def control(net, trainer, reference, learning_steps):
    x, estimate, measured = np.zeros(1), np.zeros(1), np.zeros(1)
    errors = np.empty(len(reference))
    for t in range(len(reference)):
        net.step(x, estimate)
        u = reference[t] - estimate[0]
        x_next = plant(x[0], t) + u
        if t < learning_steps:
            measured[0] = x_next - u
            trainer.observe(x, measured)
        x[0] = x_next
        errors[t] = x_next - reference[t]
    return errors


def control_in_numpy(net, reference):
    w1, b1, w2, b2 = (array.ravel() for array in net.get_weights().values())
    x, errors = 0.0, np.empty(len(reference))
    for t in range(len(reference)):
        hidden = np.tanh(w1 * x + b1)
        estimate = w2 @ hidden + b2[0]
        u = reference[t] - estimate
        x_next = plant(x, t) + u
        change = 2 * RATE * (estimate - (x_next - u))
        hidden_change = change * w2 * (1 - hidden**2)
        w1 -= hidden_change * x
        b1 -= hidden_change
        w2 -= change * hidden
        b2 -= change
        x = x_next
        errors[t] = x_next - reference[t]
    return errors


def new_controller():
    net = fb.MLP([1, 16, 1], dtype="float64", seed=0)
    return net, fb.Trainer(net, optimizer=fb.SGD(RATE), batch_size=1)


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


frozen = control(*new_controller(), reference, STEPS // 5)  # also compiles the loop
adaptive, fastbp_seconds = timed(control, *new_controller(), reference, STEPS)
by_numpy, numpy_seconds = timed(control_in_numpy, new_controller()[0], reference)

print(f"{STEPS} steps: fastbp {fastbp_seconds * 1e3:.1f} ms; NumPy {numpy_seconds * 1e3:.1f} ms")
print(f"largest difference between them: {np.abs(adaptive - by_numpy).max():.1e}")
plt.figure(figsize=(9, 3.5), layout="constrained")
for label, errors in {"always learning": adaptive, "frozen after a fifth": frozen}.items():
    print(f"RMS tracking error, {label}: {np.sqrt(np.mean(errors**2)):.3f}")
    plt.semilogy(np.arange(0, STEPS, 250), np.sqrt(np.mean(errors.reshape(-1, 250) ** 2, axis=1)), label=label)
plt.xlabel("step")
plt.ylabel("RMS tracking error")
plt.legend()
plt.savefig("adaptive_control.png")

"""Fit a small network to data in physical units: the range of a thrown ball."""

import numpy as np

import fastbp as fb

rng = np.random.default_rng(0)
x = rng.uniform([5, 10, 0], [40, 80, 20], size=(800, 3))  # speed (m/s), angle (degrees), height (m)
speed, angle, height = x.T
across, up = speed * np.cos(np.radians(angle)), speed * np.sin(np.radians(angle))
y = across * (up + np.sqrt(up**2 + 2 * 9.81 * height)) / 9.81
train, test = slice(300), slice(300, None)

net = fb.MLP([3, 12, 1], seed=0)
history = fb.fit(net, x[train], y[train], seed=0)

error = net.predict(x[test])[:, 0] - y[test]
print(net)
print(history)  # with the settings that fit chose
print(f"test RMSE: {np.sqrt(np.mean(error**2)):.2f} m, on ranges of up to {y.max():.0f} m")

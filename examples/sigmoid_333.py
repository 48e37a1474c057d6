"""Textbook backpropagation: a 3-3-3 sigmoid network learns to rotate three bits, a sample at a time."""

from itertools import product

import numpy as np

import fastbp as fb

x = np.array(list(product([0, 1], repeat=3)))
y = 0.1 + 0.8 * np.roll(x, 1, axis=1)  # a sigmoid never reaches 0 or 1

net = fb.MLP([3, 3, 3], "sigmoid", "sigmoid", gain=1.0, seed=0)
trainer = fb.Trainer(net, loss="sse", optimizer=fb.SGD(0.5), batch_size=1, seed=0)
history = trainer.fit(x, y, epochs=20_000, target_loss=1e-3)

print(f"stopped by {history.stop_reason} after {len(history.loss)} epochs; error {history.loss[-1]:.2g}")
for bits, output in zip(x, net.predict(x), strict=True):
    print(bits, "->", output.round(2))

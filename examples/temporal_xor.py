"""An Elman network learns the XOR of the last two bits of a stream, by backpropagation through time."""

import numpy as np

import fastbp as fb

rng = np.random.default_rng(0)


def stream(steps):
    """Random bits and their targets. The first bit has none before it, so its target is missing."""
    bits = rng.integers(2, size=steps)
    return bits, np.r_[np.nan, bits[1:] ^ bits[:-1]]


net = fb.Network(1, [fb.Elman(8), fb.Dense(1, "sigmoid")], seed=0)
trainer = fb.Trainer(net, loss="sse", optimizer=fb.SGD(0.1), bptt=fb.Sliding(4), seed=0)
history = trainer.fit(*stream(1000), epochs=100, target_loss=0.5)

bits, targets = stream(1000)
answers = (net.predict(bits)[:, 0] > 0.5).astype(int)
print(f"stopped by {history.stop_reason} after {len(history.loss)} epochs")
print("bits:   ", *bits[:30])
print("answers: -", *answers[1:30])
print(f"accuracy on new bits: {np.mean(answers[1:] == targets[1:]):.1%}")

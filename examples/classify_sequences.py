"""A GRU tells noisy waveforms apart. The sequences differ in length, and need no padding or mask."""

import matplotlib.pyplot as plt
import numpy as np

import fastbp as fb

WAVES = {
    "sine": lambda phase: np.sin(2 * np.pi * phase),
    "square": lambda phase: np.where(phase % 1 < 0.5, 1, -1),
    "sawtooth": lambda phase: 2 * (phase % 1) - 1,
}
NAMES = list(WAVES)
rng = np.random.default_rng(0)


def recording(label):
    phase = rng.random() + np.arange(rng.integers(20, 80)) / rng.uniform(8, 20)
    return rng.uniform(0.7, 1.3) * WAVES[NAMES[label]](phase) + rng.normal(0, 0.15, len(phase))


def dataset(count):
    labels = rng.integers(len(WAVES), size=count)
    return [recording(label) for label in labels], labels


net = fb.Network(1, [fb.GRU(24), fb.Dense(len(WAVES), "softmax")], readout="last", seed=0)
trainer = fb.Trainer(net, optimizer=fb.Adam(0.01), clip=1.0, seed=0)
history = trainer.fit(*dataset(900), epochs=60, validation=dataset(200), patience=15)

sequences, labels = dataset(300)
guesses = net.predict(sequences).argmax(axis=1)
print(f"stopped by {history.stop_reason} after {len(history.loss)} epochs")
print(f"test accuracy: {np.mean(guesses == labels):.1%}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
history.plot(left)
for i in range(6):
    right.plot(sequences[i] + 3 * i)
right.set_yticks(3 * np.arange(6), [NAMES[guess] for guess in guesses[:6]])
right.set(xlabel="step", title="Test sequences and the network's answers")
figure.savefig("classify_sequences.png")

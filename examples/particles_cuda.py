"""Move a million particles through a learned velocity field, with the network inside our own CUDA kernel.

python examples/particles_cuda.py [particles] [steps]
"""

import sys

import numpy as np
from numba import cuda

import fastbp as fb
import fastbp.cuda

PARTICLES = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 100
DT = np.float32(0.01)

if not fastbp.cuda.is_available():
    sys.exit("This example needs an NVIDIA GPU and pip install 'fastbp[cuda]'.")


def vortex(positions):
    x, y = np.pi * positions.T
    return np.stack([np.sin(x) * np.cos(y), -np.cos(x) * np.sin(y)], axis=1)


rng = np.random.default_rng(0)
samples = rng.random((4000, 2))
net = fb.MLP([2, 16, 16, 2], seed=0).standardize(samples)
history = fb.Trainer(net, optimizer=fb.Adam(3e-3), seed=0).fit(samples, vortex(samples))
print(f"learned the field to a mean squared error of {history.loss[-1]:.1e}")

step, weights = fastbp.cuda.device_step(net)


@cuda.jit
def advect(weights, positions, steps):
    particle = cuda.grid(1)
    if particle < len(positions):
        position, velocity = positions[particle], cuda.local.array(2, np.float32)
        for _ in range(steps):
            step(weights, position, velocity, None)
            position[0] += DT * velocity[0]
            position[1] += DT * velocity[1]


start = rng.random((PARTICLES, 2), np.float32)
positions = cuda.to_device(start)
advect[-(-PARTICLES // 128), 128](weights, positions, STEPS)

on_cpu = start[:1000].copy()
for _ in range(STEPS):
    on_cpu += DT * net.predict(on_cpu)
difference = np.abs(positions.copy_to_host()[:1000] - on_cpu).max()
print(f"moved {PARTICLES:,} particles {STEPS} steps; largest difference from the CPU: {difference:.1e}")
assert difference < 1e-3

"""Data-parallel training inside an MPI simulation: `mpiexec -n 2 python mpi_training.py`.

Each rank moves its share of a swarm of pendulums, and all learn one model of their acceleration.
The printed numbers are the same, to rounding, for any number of ranks.
"""

import numpy as np
from mpi4py import MPI

import fastbp as fb

PENDULUMS, STEPS, DT = 256, 2000, 0.01
world = MPI.COMM_WORLD

swarm = np.random.default_rng(0).uniform(-1.5, 1.5, size=(PENDULUMS, 2))  # angle, angular velocity
mine = np.array_split(swarm, world.size)[world.rank]

# The same seed and the same gradients keep every rank's weights equal, so they are never sent.
net = fb.MLP([2, 16, 1], dtype="float64", seed=0)
trainer = fb.Trainer(net, optimizer=fb.Adam(fb.Cosine(0.01, STEPS)), threads=1)

losses = []
for _ in range(STEPS):
    acceleration = -np.sin(mine[:, 0]) - 0.05 * mine[:, 1]

    # A rank's loss and gradient are means over its own pendulums, so they count by its share.
    loss, gradient = trainer.gradient(mine, acceleration)
    total = np.append(gradient, loss) * len(mine) / PENDULUMS
    world.Allreduce(MPI.IN_PLACE, total)
    trainer.apply(total[:-1])
    losses.append(total[-1])

    mine[:, 1] += DT * acceleration
    mine[:, 0] += DT * mine[:, 1]

if world.rank == 0:
    print(f"ranks: {world.size}")
    print(f"first loss: {losses[0]:.12e}")
    print(f"final loss: {losses[-1]:.12e}")
    print(f"parameter norm: {np.linalg.norm(net.get_parameters()):.12e}")

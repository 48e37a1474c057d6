"""Print fastbp's speed on a GPU beside JAX's and PyTorch's. Needs the CUDA builds of both."""

import argparse
import os
from dataclasses import replace

import jax
import torch

import fastbp.cuda

from ..benchmarks.gpu import TARGETS, fit_on
from . import peer_jax, peer_torch_graph
from .tables import loss_cell, print_table, speed_cells
from .timing import Side, race


def _peers(case):
    if case.members > 1:
        yield Side("JAX", peer_jax.fit_many(case))
    elif not case.recurrent:  # one recurrent network's baseline is cuDNN alone
        yield Side("JAX", peer_jax.fit(case, hoist=False))
    yield Side("PyTorch", peer_torch_graph.fit(case))


def _row(case, target, device):
    ours = Side("fastbp", fit_on(device, case))
    peers = race([ours], list(_peers(case)))
    cells = speed_cells(ours, peers, ("JAX", "PyTorch"), 1e6 / case.updates, target)
    return {"Work": repr(case), **cells, **loss_cell(ours, *(peers[name] for name in sorted(peers)))}


def _tiny(case):
    return replace(case, batch=min(case.batch, 8), length=min(case.length, 5), updates=3, members=min(case.members, 3))


def main():
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.compare.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes on the CPU; only the losses mean anything")
    if parser.parse_args().rehearse:
        jax.config.update("jax_platforms", "cpu")
        print_table("A rehearsal on the CPU", (_row(_tiny(case), aim, "cpu") for case, aim in TARGETS.items()))
        return

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the card's memory
    ready = {
        "fastbp": fastbp.cuda.is_available(),
        "JAX": jax.default_backend() == "gpu",
        "PyTorch": torch.cuda.is_available(),
    }
    if missing := [name for name, has_gpu in ready.items() if not has_gpu]:
        parser.exit(1, f"No GPU is found by {', '.join(missing)}; see docs/cuda.md for what to install.\n")
    torch.set_default_device("cuda")
    title = f"µs for each update, on {torch.cuda.get_device_name()}"
    print_table(title, (_row(case, aim, "cuda") for case, aim in TARGETS.items()))


if __name__ == "__main__":
    main()

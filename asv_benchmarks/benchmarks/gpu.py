"""One epoch on a GPU, with the data already there. Skipped without a card."""

from functools import partial

import numpy as np

import fastbp as fb
import fastbp.cuda

from .cases import Case
from .suite import _TracksLoss, _Workload

# Case: the target speed-up over the fastest peer on the same card.
TARGETS = {
    Case("tanh", (4, 32, 32, 2), 32, updates=500, members=1024): 3,
    Case("GRU", (1, 16, 1), 16, length=50, updates=20, members=1024): 3,
    Case("GRU", (8, 64, 1), 64, length=200, updates=20): 2,
    Case("LSTM", (8, 64, 1), 64, length=200, updates=20): 2,
    Case("tanh", (16, 64, 64, 4), 65_536, updates=20): 2,
}


def fit_on(device, case):
    data, bptt = case.data(), fb.Chunks(case.length) if case.recurrent else None
    if device == "cuda":
        if not fastbp.cuda.is_available():
            raise NotImplementedError("there is no GPU")  # asv's way to skip
        from numba import cuda

        data = tuple(map(cuda.to_device, data))
    networks = map(case.network, range(case.members))
    trainers = [fb.Trainer(network, batch_size=case.batch, bptt=bptt, device=device) for network in networks]

    def run():
        histories = fb.fit_many(trainers, data, epochs=1, shuffle=False, progress=False)
        return np.mean([history.loss[-1] for history in histories])

    return run


class Gpu(_Workload, _TracksLoss):
    param_names = ("case",)
    params = (list(TARGETS),)
    prepare = staticmethod(partial(fit_on, "cuda"))

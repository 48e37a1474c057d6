"""Timing on a noisy machine: the sides take turns, and each keeps its best."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

ROUNDS = 5
PAUSE_SECONDS = 0.03
BLAS_PAUSE_SECONDS = 0.15  # OpenBLAS's idle threads spin for about 0.1 s, the other libraries' for 0.01 s
HOPELESS = 3  # a peer this many times slower than the best peer is not timed again


@dataclass
class Side:
    """One library doing the work in one way. A library may enter several sides under one name."""

    name: str
    run: Callable
    pause: float = PAUSE_SECONDS
    repeats: int = 1  # runs in one timing, for a run so short that it would find the caches cold after a pause
    times: list[float] = field(default_factory=list)
    result: object = None

    @property
    def seconds(self):
        return min(self.times)

    def time(self):
        start = time.perf_counter()
        for _ in range(self.repeats):
            result = self.run()
        self.times.append((time.perf_counter() - start) / self.repeats)
        time.sleep(self.pause)
        return result


def race(ours, peers, rounds=ROUNDS):
    """Time the sides, and return each peer library's fastest by name.

    Every side's `result` is that of its second run, so losses are compared after equally many updates.
    """
    for side in [*ours, *peers]:
        side.time()  # compiles
        side.result = side.time()
    for _ in range(rounds - 1):
        limit = HOPELESS * min(peer.seconds for peer in peers)
        for side in [*ours, *(peer for peer in peers if peer.seconds < limit)]:
            side.time()
    return {peer.name: peer for peer in sorted(peers, key=lambda peer: -peer.seconds)}

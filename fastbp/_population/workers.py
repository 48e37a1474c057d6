"""Python threads that share the members of `fit_many`, and stop together."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeAlias

OnProgress: TypeAlias = Callable[[float], None]  # takes how many members are done
_POLL_SECONDS = 0.1


class _Abandoned(Exception):
    """The caller was interrupted, or another member failed."""


def run_workers(work: Callable[[OnProgress], None], count: int, show: OnProgress) -> None:
    """Call `work` on each thread, this one too. It must often report how many members it has done."""
    if count == 1:
        work(show)
        return
    stop, done = threading.Event(), [0.0] * count

    def run(worker: int) -> None:
        def report(members: float) -> None:
            if stop.is_set():
                raise _Abandoned
            done[worker] = members
            if not worker:
                show(sum(done))

        try:
            work(report)
        except _Abandoned:
            pass
        except BaseException:
            stop.set()
            raise

    with concurrent.futures.ThreadPoolExecutor(count - 1) as pool:
        try:
            others = [pool.submit(run, worker) for worker in range(1, count)]
            run(0)
            while concurrent.futures.wait(others, _POLL_SECONDS).not_done:
                show(sum(done))
        finally:
            stop.set()
    for other in others:
        other.result()

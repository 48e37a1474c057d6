import time
from concurrent.futures import ThreadPoolExecutor

from fastbp._native.compiler import Kernel, kernel_factory


def test_threads_that_ask_at_once_get_the_same_kernel():
    @kernel_factory
    def kernel_for(variant):
        def made_once() -> int:
            return 0

        time.sleep(0.05)  # lets the other threads in
        return Kernel(made_once, variant)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(kernel_for, ["_a"] * 4)
    assert all(other is first for other in others)
    assert kernel_for("_b") is not first

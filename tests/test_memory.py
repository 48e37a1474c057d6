"""Long sequences and streams need no more memory than short ones."""

import re
import threading
import tracemalloc
from multiprocessing import get_context
from pathlib import Path

import numba
import numpy as np
import pytest

import fastbp as fb

STATUS = Path("/proc/self/status")
STEPS = 4_000_000
# Less than one byte a step, so that even a mask over the whole sequence would show.
ALLOWED_BYTES = STEPS // 2
TRUNCATIONS = {"chunks": fb.Chunks(64), "sliding": fb.Sliding(64, 48), "windows": fb.Windows(64)}

needs_anonymous_rss = pytest.mark.skipif(
    not STATUS.exists() or "RssAnon" not in STATUS.read_text(), reason="needs Linux's RssAnon"
)


def anonymous_rss():
    """Resident bytes, leaving out the pages of mapped files."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", STATUS.read_text())[1])


def peak_growth(work):
    """Sampling sees compiled code's memory; tracing sees NumPy temporaries too brief to be sampled."""
    start = peak = anonymous_rss()
    done = threading.Event()

    def sample():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, anonymous_rss())

    sampler = threading.Thread(target=sample)
    tracemalloc.start()
    sampler.start()
    try:
        work()
        return max(peak - start, anonymous_rss() - start, tracemalloc.get_traced_memory()[1])
    finally:
        done.set()
        sampler.join()
        tracemalloc.stop()


def growth_on_a_longer_sequence(call, folder):
    np.sin(np.arange(STEPS, dtype=np.float32)).tofile(folder / "x")
    x = np.memmap(folder / "x", np.float32, "r", shape=(STEPS, 1))
    out = np.memmap(folder / "out", np.float32, "w+", shape=(STEPS, 1))
    layer = fb.Dense(4, "tanh") if call == "dense" else fb.Elman(4)
    net = fb.Network(1, [layer, fb.Dense(1)], seed=0)
    trainer = fb.Trainer(net, bptt=TRUNCATIONS.get(call), seed=0, threads=1)

    def run(steps):
        if call == "predict":
            net.predict(x[:steps], out[:steps], threads=1)
        elif call == "evaluate":
            trainer.evaluate(x[:steps], x[:steps])
        else:
            trainer.fit(x[:steps], x[:steps], epochs=1, shuffle=call != "dense")

    run(STEPS // 10)
    return peak_growth(lambda: run(STEPS))


def growth_on_a_stream():
    trainer = fb.Trainer(fb.Network(1, [fb.Elman(4), fb.Dense(1)], seed=0), bptt=fb.Sliding(4))
    x, out = np.ones(1), np.empty(1)

    def run(steps):
        for _ in range(steps):
            trainer.observe(x, x, out)

    run(100)
    return peak_growth(lambda: run(100_000))


@numba.njit
def observe_a_square_wave(trainer, steps):
    x, out = np.ones(1), np.empty(1)
    for _ in range(steps):
        x[0] = -x[0]
        loss = trainer.observe(x, x, out)
    return loss


def growth_on_a_compiled_stream(steps):
    trainer = fb.Trainer(fb.MLP([1, 1], seed=0), optimizer=fb.SGD(0.1), batch_size=1)
    observe_a_square_wave(trainer, 1)
    growth = peak_growth(lambda: observe_a_square_wave(trainer, steps - 2))
    return growth, observe_a_square_wave(trainer, 1), trainer.updates


def growth_with_short_companions():
    """Over that of one long sequence alone."""
    net = fb.Network(1, [fb.LSTM(4), fb.Dense(1)], seed=0)
    x = [np.ones((steps, 1), np.float32) for steps in [16_000] + [20] * 255]
    trainers = [fb.Trainer(net, threads=1) for _ in range(3)]
    trainers[0].gradient(x[1:], x[1:])
    return peak_growth(lambda: trainers[1].gradient(x, x)) / peak_growth(lambda: trainers[2].gradient(x[0], x[0]))


def in_new_process(function, *arguments):
    with get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(120)


@needs_anonymous_rss
@pytest.mark.parametrize("call", [*TRUNCATIONS, "dense", "predict", "evaluate"])
def test_mapped_data_is_not_copied_and_scratch_does_not_grow(call, tmp_path):
    assert in_new_process(growth_on_a_longer_sequence, call, tmp_path) < ALLOWED_BYTES


@needs_anonymous_rss
def test_a_stream_is_learnt_in_constant_memory():
    assert in_new_process(growth_on_a_stream) < ALLOWED_BYTES


@needs_anonymous_rss
def test_a_hundred_million_compiled_steps_take_no_memory():
    growth, loss, updates = in_new_process(growth_on_a_compiled_stream, 10**8)
    assert growth < ALLOWED_BYTES
    assert loss < 1e-10
    assert updates == 10**8


@needs_anonymous_rss
def test_short_sequences_are_not_given_the_room_of_the_longest():
    assert in_new_process(growth_with_short_companions) < 2


def unfold_a_terabyte(call):
    x = np.zeros(50_000_000, np.float32)
    getattr(fb.Trainer(fb.Network(1, [fb.LSTM(1024), fb.Dense(1)])), call)(x, x)


@pytest.mark.parametrize("call", ["fit", "gradient"])
def test_an_unfolding_too_large_for_memory_is_refused(call):
    with pytest.raises(MemoryError, match=r"Chunks.*Windows"):
        in_new_process(unfold_a_terabyte, call)

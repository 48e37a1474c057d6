"""`load` meets damaged and hostile files of every kind of model, in a child process with little memory and time."""

import json
import random
import re
import resource
import struct
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fastbp as fb

from .processes import ROOT, run_python
from .test_file_format import pack, places_in, replace, unpack

SPARE_BYTES = 2**28
CPU_SECONDS = 120  # many times what is needed; it ends a load that would never return
FILES_PER_DAMAGE = 150
HUGE_SIZES = [10**4, 10**6, 10**8, 2**28, 2**31 - 1, 2**31, 2**32 + 1, 2**53, 2**61, 2**63 - 1, 2**63, 2**64 + 1]
X, Y = np.random.default_rng(0).normal(size=(2, 7, 2))


def models():
    def network(*layers, **options):
        return fb.Network(2, [*layers, fb.Dense(2)], seed=0, **options).standardize(X, Y)

    dense, chain = fb.Dense(3, "tanh"), fb.Recurrent([fb.Dense(4, "tanh"), fb.Dense(3, "tanh")])
    yield network(dense)
    yield network(fb.LSTM(2), fb.GRU(3), fb.Elman(2), chain, dtype="float64", readout="last")
    for layer, settings in (
        (dense, {"batch_size": 4, "optimizer": fb.Adam(fb.Cosine(0.01, 100, 2)), "threads": 2}),
        (dense, {"batch_size": 4, "optimizer": fb.Kalman()}),
        (dense, {"optimizer": fb.LBFGS(2)}),
        (fb.GRU(2), {"optimizer": fb.LevenbergMarquardt(), "washout": 1}),
        (fb.LSTM(2), {"bptt": fb.Sliding(4, 2), "optimizer": fb.SGD(0.01, 0.9)}),
        (chain, {"bptt": fb.Chunks(4)}),
        (fb.Elman(2), {"bptt": fb.Windows(4)}),
    ):
        trainer = fb.Trainer(network(layer), seed=0, **settings)
        train(trainer)
        yield trainer


def train(trainer):
    """It leaves a stream between two updates."""
    trainer.fit(X, Y, epochs=2)
    if trainer.batch_size and (not trainer.network.state_size or isinstance(trainer.bptt, fb.Chunks | fb.Sliding)):
        for x, y in zip(X, Y, strict=True):
            trainer.observe(x, y)


def truncate(rng, path):
    content = path.read_bytes()
    path.write_bytes(content[: rng.randrange(rng.choice([32, len(content)]))])


def flip_a_bit(rng, content):
    content = bytearray(content)
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return bytes(content)


def flip_anywhere(rng, path):
    path.write_bytes(flip_a_bit(rng, path.read_bytes()))


def declare_a_huge_file(rng, path):
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, 16, rng.choice(HUGE_SIZES) % 2**64)
    path.write_bytes(content)


def flip_in_the_header(rng, path):
    header, numbers = unpack(path)
    pack(path, flip_a_bit(rng, json.dumps(header).encode()), numbers)


def overwrite_numbers(rng, path):
    header, numbers = unpack(path)
    at, patch = rng.randrange(len(numbers) - 8), rng.choice([b"\xff" * 8, b"\x7f" * 8, bytes(8), rng.randbytes(8)])
    pack(path, header, numbers[:at] + patch + numbers[at + 8 :])


def declare_huge_sizes(rng, path):
    def value_at(place):
        node = header
        for key in place:
            node = node[key]
        return node

    header, numbers = unpack(path)
    sizes = [place for place in places_in(header) if type(value_at(place)) is int]
    settings = [place for place in sizes if place[0] != "arrays"]  # few, and they decide what is allocated
    for place in rng.choices(rng.choice([sizes, settings, settings]), k=rng.randint(1, 2)):
        replace(header, place, rng.choice(HUGE_SIZES))
    pack(path, header, numbers)


ALWAYS_REFUSED = [truncate, flip_anywhere, declare_a_huge_file]
WITH_A_VALID_CHECKSUM = [flip_in_the_header, overwrite_numbers, declare_huge_sizes]


def limit_resources():
    mapped = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    used = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    for name, limit in (("AS", mapped + SPARE_BYTES), ("CPU", used + CPU_SECONDS), ("CORE", 0)):
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))


def outcome_of_loading(path):
    try:
        model = fb.load(path)
    except ValueError as error:
        assert str(error).startswith("cannot load")
        return "refused"
    assert getattr(model, "network", model).predict(X).shape[-1] == 2
    try:
        if isinstance(model, fb.Trainer):
            train(model)
    except (ValueError, MemoryError, fb.DivergenceError):  # valid settings can still be bad ones
        return "unusable"
    return "usable"


def count_outcomes(folder, seed="0"):
    path, rng, originals = Path(folder, "model"), random.Random(seed), []
    for model in models():  # compile everything before the limits apply
        model.save(path)
        assert outcome_of_loading(path) == "usable"
        originals.append(path.read_bytes())
    limit_resources()
    with pytest.raises(MemoryError):
        bytearray(2 * SPARE_BYTES)
    outcomes = {damage.__name__: Counter() for damage in ALWAYS_REFUSED + WITH_A_VALID_CHECKSUM}
    for damage in ALWAYS_REFUSED + WITH_A_VALID_CHECKSUM:
        for content in originals * FILES_PER_DAMAGE:
            path.write_bytes(content)  # after a failure, the file that caused it is still there
            damage(rng, path)
            outcomes[damage.__name__][outcome_of_loading(path)] += 1
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the address space")
def test_a_damaged_file_is_refused_or_harmless(tmp_path):
    outcomes = json.loads(run_python("-m", __name__, tmp_path, cwd=ROOT))
    for damage in ALWAYS_REFUSED:
        assert outcomes[damage.__name__].keys() == {"refused"}
    for damage in WITH_A_VALID_CHECKSUM:
        assert outcomes[damage.__name__].keys() >= {"refused", "usable"}


if __name__ == "__main__":
    count_outcomes(*sys.argv[1:])

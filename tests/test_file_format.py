"""Version 1 files stay readable, and no header with a valid checksum can do worse than a ValueError."""

import contextlib
import hashlib
import json
import random
import signal
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastbp as fb

from .processes import run_python

# Written by fastbp 0.1.0. Never write them again: they stand for the files that users have.
FIXTURES = Path(__file__).parent / "fixtures"
NETWORK, TRAINER = FIXTURES / "network_v1.fastbp", FIXTURES / "trainer_v1.fastbp"
EXPECTED = json.loads((FIXTURES / "expected_v1.json").read_text())


def unpack(path):
    """The header and the arrays' bytes, as docs/file-format.md describes them."""
    content = path.read_bytes()
    magic, version, header_size, size = struct.unpack_from("<8sIIQ", content)
    assert (magic, version, size) == (b"\x89FASTBP\n", 1, len(content))
    assert hashlib.sha256(content[:-32]).digest() == content[-32:]
    return json.loads(content[24 : 24 + header_size]), content[24 + header_size : -32]


def pack(path, header, numbers, version=1, header_size=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    prefix = struct.pack("<8sIIQ", b"\x89FASTBP\n", version, header_size or len(text), 56 + len(text) + len(numbers))
    path.write_bytes(prefix + text + numbers + hashlib.sha256(prefix + text + numbers).digest())
    return path


def test_a_version_1_network_predicts_what_it_did():
    net = fb.load(NETWORK)
    assert [type(layer) for layer in net.layers] == [fb.LSTM, fb.GRU, fb.Elman, fb.Recurrent, fb.Dense, fb.Dense]
    assert_allclose(net.predict(EXPECTED["x"]), EXPECTED["predictions"], rtol=1e-12)


def test_a_version_1_trainer_goes_on_from_mid_stream():
    trainer = fb.load(TRAINER)
    assert (trainer.optimizer, trainer.bptt) == (fb.Adam(fb.Cosine(0.05, 40, 2), weight_decay=0.01), fb.Sliding(4, 2))
    losses = [trainer.observe(x, y) for x, y in zip(EXPECTED["x"], EXPECTED["y"], strict=True)]
    assert_allclose(losses, EXPECTED["losses"], rtol=1e-4)
    assert_allclose(trainer.network.get_parameters(), EXPECTED["parameters"], atol=1e-5)


@pytest.mark.parametrize("fixture", [NETWORK, TRAINER], ids=["network", "trainer"])
def test_save_still_writes_version_1(fixture, tmp_path):
    fb.load(fixture).save(tmp_path / "again")
    (header, numbers), (old_header, old_numbers) = unpack(tmp_path / "again"), unpack(fixture)
    assert (header["network"], header["arrays"], numbers) == (old_header["network"], old_header["arrays"], old_numbers)


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        fb.load(pack(tmp_path / "newer", *unpack(NETWORK), version=2))


def replace(header, place, value):
    for key in place[:-1]:
        header = header[key]
    header[place[-1]] = value


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("network", "inputs"), 10**7),
        (("network", "inputs"), 10**30),
        (("network", "layers", 0, "units"), 5000),
        (("network", "layers", 0, "units"), 2**53),
        (("arrays", 0, 2), [10**4, 10**4]),
        (("arrays", 0, 2), [2**62, 2**62]),
        (("arrays", 0, 2), [0, 10**30]),
        (("arrays", 0, 2), [-1, 2]),
        (("arrays", 0, 1), "object"),
        (("trainer", "bptt", "length"), 2**50),
        (("trainer", "bptt", "length"), 2),
    ],
)
def test_absurd_sizes_are_refused_before_memory_is_taken(place, value, tmp_path):
    header, numbers = unpack(TRAINER)
    replace(header, place, value)
    path = pack(tmp_path / "absurd", header, numbers)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="cannot load"):
            fb.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_settings_that_need_more_memory_than_there_is_are_refused(monkeypatch):
    def exhausted(*_):
        raise MemoryError("Unable to allocate")

    monkeypatch.setattr("fastbp._learning.aligned_zeros", exhausted)
    with pytest.raises(ValueError, match=r"cannot load .* do not fit in memory"):
        fb.load(TRAINER)


@pytest.mark.parametrize(
    ("text", "size"),
    [(b"[" * 10**5, None), (b"\xff\xfe{", None), (b"[]", None), (b"null", None), (b"{}", 2**32 - 1), (b"{}", 2**20)],
    ids=["deep", "not text", "list", "null", "huge", "beyond the end"],
)
def test_a_header_that_is_no_description_is_refused(text, size, tmp_path):
    with pytest.raises(ValueError, match="cannot load"):
        fb.load(pack(tmp_path / "malformed", text, b"", header_size=size))


def places_in(node, place=()):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from places_in(child, (*place, key))
        yield (*place, key)


ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 0.5, 1e308, float("nan"), 2**53, 2**64, 10**400, "", "relu", "GRU", "float64"]
ODD_VALUES += [[], [1], [[]], {}, {"type": "Chunks", "length": 9}, {"type": "SGD"}, {"type": "LSTM", "units": 3}]


@pytest.mark.parametrize("fixture", [NETWORK, TRAINER], ids=["network", "trainer"])
def test_a_fuzzed_header_is_refused_or_gives_a_model_that_works(fixture, tmp_path):
    rng, loaded, (x, y) = random.Random(0), 0, np.array([EXPECTED["x"], EXPECTED["y"]])
    places = list(places_in(unpack(fixture)[0]))
    for _ in range(2000):
        header, numbers = unpack(fixture)
        replace(header, rng.choice(places), rng.choice(ODD_VALUES))
        try:
            model = fb.load(pack(tmp_path / "fuzzed", header, numbers))
        except ValueError:
            continue
        loaded += 1
        assert getattr(model, "network", model).predict(x).shape == y.shape, header
        if isinstance(model, fb.Trainer):
            with contextlib.suppress(ValueError, fb.DivergenceError):  # valid settings can still be bad ones
                for sample in zip(x, y, strict=True):
                    model.observe(*sample)
            assert np.isfinite(model.network.get_parameters()).all(), header
    assert 0 < loaded < 1000


KILLERS = {
    # The kernel ends the process at the write that passes the limit.
    signal.SIGXFSZ: "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); setrlimit(RLIMIT_FSIZE, (50_000, 50_000))",
    signal.SIGKILL: "os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)",
}


@pytest.mark.parametrize("killer", KILLERS, ids=["half written", "written"])
def test_a_process_killed_during_save_leaves_the_old_file(killer, tmp_path):
    old = fb.MLP([2, 2])
    old.save(tmp_path / "model")
    program = [
        "import os, signal, fastbp as fb",
        "from resource import RLIMIT_CORE, RLIMIT_FSIZE, setrlimit",
        "net = fb.MLP([200, 200])",
        "setrlimit(RLIMIT_CORE, (0, 0))",
        KILLERS[killer],
        "net.save('model')",
    ]
    run_python("-B", "-c", "\n".join(program), cwd=tmp_path, status=-killer)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) >= 50_000  # it died in mid-save
    assert_array_equal(fb.load(tmp_path / "model").get_parameters(), old.get_parameters())

"""Files, pickles and copies resume exactly, and damaged files are refused."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastbp as fb

X, Y = np.random.default_rng(0).normal(3, 2, size=(2, 30, 2))
CELLS = [fb.LSTM(3), fb.GRU(3), fb.Elman(2, "relu"), fb.Recurrent([fb.Dense(3, "tanh")], residual=True)]
DENSE = [fb.Dense(5, "silu", gain=0.7)]


def make(layers=DENSE, dtype="float32", **options):
    net = fb.Network(2, [*layers, fb.Dense(2)], dtype=dtype, seed=0).standardize(X, Y)
    return fb.Trainer(net, seed=1, **options)


@pytest.fixture(params=["file", "pickle", "deepcopy"])
def clone(request, tmp_path):
    def through_file(model):
        model.save(tmp_path / "model")
        return fb.load(tmp_path / "model")

    ways = {
        "file": through_file,
        "pickle": lambda m: pickle.loads(pickle.dumps(m)),
        "deepcopy": copy.deepcopy,
    }
    return ways[request.param]


@pytest.fixture
def saved(tmp_path):
    trainer = make()
    trainer.fit(X, Y, epochs=1)
    trainer.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(("dtype", "readout"), [("float32", "all"), ("float64", "last")])
def test_a_network_comes_back_whole(clone, dtype, readout):
    net = fb.Network(2, [*CELLS, *DENSE, fb.Dense(2)], dtype=dtype, readout=readout).standardize(X, Y)
    other = clone(net)
    assert (type(other), other.layers, other.dtype) == (fb.Network, net.layers, net.dtype)
    assert_array_equal(other.predict(X), net.predict(X), strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7, "optimizer": fb.Adam(fb.Cosine(0.01, 50, 4), (0.8, 0.9), 1e-6, 0.1)},
        {"dtype": "float64", "loss": "huber", "l2": 0.01, "clip": 0.1, "optimizer": fb.SGD(0.1, 0.9, True)},
        {"layers": CELLS, "bptt": fb.Windows(8), "washout": 2, "batch_size": 2},
        {"layers": CELLS, "bptt": fb.Sliding(6, 4), "batch_size": None},
    ],
)
def test_ten_epochs_equal_five_and_five(clone, options):
    whole, first = make(**options), make(**options)
    expected = whole.fit(X, Y, epochs=10).loss
    first.fit(X, Y, epochs=5)
    # Going on with both shows that they share nothing.
    for trainer in (clone(first), first):
        assert_array_equal(trainer.fit(X, Y, epochs=5).loss, expected[5:])
        assert_array_equal(trainer.network.get_parameters(), whole.network.get_parameters())
        assert trainer.updates == whole.updates


def test_an_unseeded_trainer_with_a_changed_rate_resumes_too(clone):
    trainer = fb.Trainer(fb.MLP([2, 2]), batch_size=4)
    trainer.learning_rate = 0.03
    assert_array_equal(clone(trainer).fit(X, Y, epochs=2).loss, trainer.fit(X, Y, epochs=2).loss)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"layers": CELLS, "bptt": fb.Chunks(4)}, {"layers": CELLS, "bptt": fb.Sliding(5, 3)}],
)
def test_a_stream_resumes_between_two_updates(clone, options):
    trainer = make(**options)
    for x, y in zip(X[:10], Y[:10], strict=True):
        trainer.observe(x, y)
    other = clone(trainer)
    assert_array_equal(other.state, trainer.state)
    for x, y in zip(X[10:], Y[10:], strict=True):
        assert other.observe(x, y) == trainer.observe(x, y)
    assert_array_equal(other.network.get_parameters(), trainer.network.get_parameters())


@pytest.mark.parametrize("name", ["model", "model.v1.bin"])
def test_save_replaces_exactly_the_path_given(name, tmp_path):
    path, net = tmp_path / name, fb.MLP([2, 2])
    make().save(path)
    net.save(str(path))
    assert list(tmp_path.iterdir()) == [path]
    assert_array_equal(fb.load(str(path)).get_parameters(), net.get_parameters())


def test_a_failed_save_keeps_the_old_file(saved):
    resource = pytest.importorskip("resource")
    before, limits, net = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE), fb.MLP([200, 200])
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as if the disk were full
    try:
        with pytest.raises(OSError):
            net.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_holds_no_padding(tmp_path):
    net = fb.MLP([1, 5000, 1])
    net.save(tmp_path / "narrow")
    assert (tmp_path / "narrow").stat().st_size < 4 * net.parameter_count + 8192


def test_a_truncated_file_is_refused(saved):
    content = saved.read_bytes()
    for size in [*range(0, len(content), 37), len(content) - 1]:
        saved.write_bytes(content[:size])
        with pytest.raises(ValueError):
            fb.load(saved)


def test_an_altered_file_is_refused(saved):
    content = saved.read_bytes()
    for place in range(0, len(content), 7):
        altered = bytearray(content)
        altered[place] ^= 1 << place % 8
        saved.write_bytes(altered)
        with pytest.raises(ValueError):
            fb.load(saved)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"a,b\n1,2\n" * 50),
        lambda file: np.save(file, X),
        lambda file: np.savez(file, weights=X),
        lambda file: pickle.dump(make(), file),
    ],
    ids=["csv", "npy", "npz", "pickle"],
)
def test_a_foreign_file_is_refused(write, tmp_path):
    with open(tmp_path / "foreign", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match="fastbp"):
        fb.load(tmp_path / "foreign")

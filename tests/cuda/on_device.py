"""The tests that need a device: a GPU, or Numba's simulator. `test_cuda.py` runs them in a process of their own."""

import copy
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda

import fastbp as fb
import fastbp.cuda
from fastbp._cuda import launch, memory
from fastbp._cuda.primitives import SIMULATED

from .. import reference as ref
from ..helpers import (
    CELLS,
    DTYPES,
    TOLERANCE,
    assert_close,
    assert_fit_matches,
    assert_gradient_matches,
    random_data,
    random_network,
    random_state,
    reference_model,
)

if SIMULATED:
    from . import watch

    watch.install()

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size")


@pytest.fixture(autouse=True)
def on_gpu_by_default(monkeypatch):
    """So that the helpers of the CPU's tests serve here too."""
    monkeypatch.setitem(fb.Trainer.__init__.__kwdefaults__, "device", "cuda")


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few rows are many tiles, in several waves."""
    for name, value in (("DENSE_TILES", (2,)), ("SEQUENCE_TILES", (1,)), ("MOST_BLOCKS", 3)):
        monkeypatch.setattr(launch, name, value)


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel and number of blocks."""
    seen, start = [], launch._start
    monkeypatch.setattr(launch, "_start", lambda k, n, *rest: (seen.append((k.__name__, n)), start(k, n, *rest)))
    return seen


def dense(dtype="float64", seed=0):
    return random_network(2, [fb.Dense(3, "tanh"), fb.Dense(2)], dtype, seed)


def recurrent(cell="gru", dtype="float64", seed=0, **options):
    return random_network(2, [CELLS[cell](2), fb.Dense(1)], dtype, seed, **options)


def to_device(array):
    result = memory.empty(array.shape, array.dtype)
    result.copy_to_device(array)
    return result


def foreign(array, **changes):
    """Another library's view of a device array."""
    return SimpleNamespace(__cuda_array_interface__={**memory.interface_of(array), **changes}, owner=array)


def assert_like_the_cpu(make_network, data, settings, **options):
    ours, cpu = (fb.Trainer(make_network(), seed=1, device=device, **settings) for device in ("cuda", "cpu"))
    history, expected = ours.fit(*data, **options), cpu.fit(*data, **options)
    assert (ours.updates, history.stop_reason) == (cpu.updates, expected.stop_reason)
    assert_close(history.loss + history.validation_loss, expected.loss + expected.validation_loss, 1e-10)
    assert_close(ours.network.get_parameters(), cpu.network.get_parameters(), 1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [*ref.ELEMENTWISE, "softmax"])
def test_dense_gradient(activation, dtype):
    net = random_network(2, [fb.Dense(3, "tanh"), fb.Dense(2, activation, gain=0.7)], dtype)
    assert_gradient_matches(net, *random_data(net, (3,)), loss="mse", l2=0.1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cell", CELLS)
def test_ragged_gradient_through_a_stack(cell, dtype):
    net = random_network(1, [fb.Dense(2, "sin"), CELLS[cell](2), fb.Elman(1, "softplus")], dtype)
    assert_gradient_matches(net, *random_data(net, [3, 0, 1]), np.array([1.0, 2, 3]), random_state(net, 3))


@pytest.mark.parametrize("loss", ["mse", "sse", "mae", "huber", "binary_cross_entropy", "cross_entropy", "labels"])
def test_losses_with_weights_and_missing_targets(loss):
    last = {"binary_cross_entropy": "sigmoid", "cross_entropy": "softmax", "labels": "softmax"}.get(loss, "identity")
    net = random_network(2, [fb.Dense(3, last, gain=1.3)])
    x, y = random_data(net, (4,))
    if last != "identity":
        y = np.array([2.0, 0, 1, 1]) if loss == "labels" else np.exp(y) / np.exp(y).sum(1, keepdims=True)
    y.flat[1] = np.nan
    assert_gradient_matches(net, x, y, np.array([1, 2, 0, 0.5]), loss=None if loss == "labels" else loss)


@pytest.mark.parametrize("shared_bytes", [0, 2048, launch.SHARED_BYTES])
def test_layers_wider_than_a_panel_in_and_out_of_shared_memory(monkeypatch, shared_bytes):
    monkeypatch.setattr(launch, "SHARED_BYTES", shared_bytes)
    net = random_network(1, [fb.Dense(2), fb.Dense(101, "tanh"), fb.Dense(1)], "float32")
    assert_fit_matches(net, *random_data(net, (2,)), epochs=1)


@pytest.mark.skipif(SIMULATED, reason="too slow to simulate")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("layers", "shape"),
    [([fb.Dense(300, "tanh")] * 2, (40_000,)), ([fb.LSTM(70), fb.GRU(33)], (37, 50))],
    ids=["many_rows", "sequences"],
)
def test_full_sizes(layers, shape, dtype):
    net = random_network(5, [*layers, fb.Dense(3)], dtype)
    assert_gradient_matches(net, *random_data(net, shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda lib: lib.SGD(0.05),
        lambda lib: lib.SGD(0.05, momentum=0.8, nesterov=True),
        lambda lib: lib.Adam(lib.Cosine(0.02, 4, 1), weight_decay=0.1),
    ],
)
def test_optimizers(optimizer, dtype):
    net = dense(dtype)
    x, y = random_data(net, (3,))
    net.standardize(x, y)
    assert_fit_matches(net, x, y, np.array([1.0, 0.5, 2]), optimizer=optimizer, batch_size=2, l2=0.01, clip=0.5)


@pytest.mark.parametrize("bptt", [None, lambda lib: lib.Chunks(2), lambda lib: lib.Sliding(3, 2)])
@pytest.mark.parametrize("spread", [False, True])
def test_truncations(bptt, spread, request):
    if spread:
        request.getfixturevalue("small_tiles")
    net = recurrent("lstm" if spread else "elman")
    x, y = random_data(net, [6, 2, 0, 1, 3])
    assert_fit_matches(net, x, y, None, random_state(net, 5), epochs=1, bptt=bptt, washout=1, batch_size=4)


def test_shuffling_and_windows_follow_the_cpus_schedule():
    assert_like_the_cpu(dense, random_data(dense(), (11,)), {"batch_size": 1}, epochs=2)
    settings = {"batch_size": 2, "bptt": fb.Windows(2)}
    assert_like_the_cpu(lambda: recurrent("elman"), random_data(recurrent(), [5, 1]), settings, epochs=2)


def test_windows_that_miss_every_target_are_drawn_again_as_on_the_cpu():
    x, y = random_data(recurrent(), (7,))
    y[:-1] = np.nan
    assert_like_the_cpu(lambda: recurrent("elman"), (x, y), {"bptt": fb.Windows(3)}, epochs=4)


def test_last_readout():
    x, y = random_data(recurrent(), [3, 1])[0], np.array([0.5, -1])
    assert_like_the_cpu(lambda: recurrent(readout="last"), (x, y), {}, epochs=1)
    net = recurrent(readout="last")
    assert_close(net.predict(x, device="cuda"), net.predict(x), 1e-11)


def test_stopping_rules_and_a_callback_that_changes_the_trainer():
    def callback(trainer, history):
        trainer.learning_rate *= 2
        trainer.network.set_parameters(0.9 * trainer.network.get_parameters())

    x, y = random_data(dense(), (3,))
    options = {"validation": (x, -y), "patience": 1, "callback": callback, "epochs": 9}
    assert_like_the_cpu(dense, (x, y), {"optimizer": fb.SGD(0.3)}, **options)


def test_update_apply_and_evaluate():
    ours, cpu = (fb.Trainer(recurrent(), clip=0.1, washout=1, device=device) for device in ("cuda", "cpu"))
    x, y = random_data(cpu.network, (3,))
    results = []
    for trainer in (ours, cpu):
        state = random_state(cpu.network)
        losses = [trainer.update(x, y, state=state), trainer.update(x, y * np.nan)]
        trainer.apply(np.ones(cpu.network.parameter_count))
        results.append([*losses, trainer.evaluate(x, y), trainer.updates, *state, *trainer.network.get_parameters()])
    assert_close(*results, 1e-11)


@pytest.mark.parametrize("dtype", DTYPES)
def test_predict(dtype, small_tiles):
    net = recurrent("lstm", dtype)
    net.scaling = fb.Scaling(1.7e9, 2.0, -3.0, 5.0)
    x = [1.7e9 + one.astype(np.float64) for one in random_data(net, [2, 0, 3, 1])[0]]
    state = random_state(net, 4)
    expected = [reference_model(net).predict(*pair) for pair in zip(x, state, strict=True)]
    outputs = net.predict(x, state=state, device="cuda")
    assert_close(np.concatenate(outputs), np.concatenate([y for y, _ in expected]), TOLERANCE[dtype])
    assert_close(state, [final for _, final in expected], TOLERANCE[dtype])


def test_nan_stays_in_its_own_row_and_no_rows_give_none():
    net = random_network(1, [fb.Dense(2, "relu"), fb.Dense(1)])
    assert np.isnan(net.predict([1, np.nan, 2], device="cuda")).ravel().tolist() == [False, True, False]
    assert net.predict(np.empty((0, 1)), device="cuda").shape == (0, 1)


def test_a_population_ends_as_each_own_fit_would(small_tiles, launches):
    def members():
        return [
            fb.Trainer(dense("float32"), batch_size=8, seed=1),
            fb.Trainer(dense("float32", 1), batch_size=5, optimizer=fb.SGD(0.1), clip=0.2, seed=2),
            fb.Trainer(recurrent("elman"), bptt=fb.Sliding(8), seed=3),
            fb.Trainer(dense(), seed=4, device="cpu"),
        ]

    together, alone = members(), members()
    data = [random_data(trainer.network, (9,)) for trainer in alone]
    histories = fb.fit_many(together, data, epochs=2)
    assert launches == [("run_scripts", 2), ("run_scripts", 1)] * 2
    for ours, own, history, pair in zip(together, alone, histories, data, strict=True):
        assert history.loss == own.fit(*pair, epochs=2).loss
        assert np.array_equal(ours.network.get_parameters(), own.network.get_parameters())
    assert ("run_tiles", 3) in launches


@pytest.mark.parametrize("rows", [2, 8])
def test_divergence_changes_nothing(rows, small_tiles):
    trainer = fb.Trainer(recurrent("elman", "float32"), optimizer=fb.SGD(1e38))
    before, state = trainer.network.get_parameters(), random_state(trainer.network, rows)
    x, y = random_data(trainer.network, (rows, 1))
    with pytest.raises(fb.DivergenceError, match="update 1"):
        trainer.update(x, 1e3 * y, state=state)
    with pytest.raises(fb.DivergenceError):
        trainer.fit(x, 1e3 * y)
    assert np.array_equal(trainer.network.get_parameters(), before) and trainer.updates == 0
    assert np.array_equal(state, random_state(trainer.network, rows))


def test_one_member_diverges_and_the_other_finishes():
    members = [fb.Trainer(dense("float32"), optimizer=fb.SGD(rate), batch_size=1) for rate in (1e30, 0.1)]
    with pytest.warns(RuntimeWarning, match="trainer 0"):
        histories = fb.fit_many(members, random_data(dense(), (3,)), epochs=2)
    assert [history.stop_reason for history in histories] == ["diverged", "epochs"]
    assert np.array_equal(members[0].network.get_parameters(), dense("float32").get_parameters())


def test_training_past_a_schedule_is_refused():
    trainer = fb.Trainer(dense(), optimizer=fb.SGD(fb.Cosine(0.1, 2)), batch_size=1)
    with pytest.raises(ValueError, match="ended after 2"):
        trainer.fit(*random_data(dense(), (3,)))
    assert trainer.updates == 2


def test_device_arrays_are_used_in_place(monkeypatch):
    net = dense()
    x, y = random_data(net, (3,))
    columns_first = foreign(to_device(x.T.copy()), shape=x.shape, strides=(8, 24))
    with monkeypatch.context() as patch:
        patch.setattr("fastbp._device_arrays.Residents._place", lambda *_: pytest.fail("an array was copied"))
        patch.setattr(memory, "download", lambda *_: pytest.fail("an array visited the host"))
        result, out = net.predict(columns_first, device="cuda"), to_device(np.zeros((3, 2), np.float32))
        net.predict(to_device(x), foreign(out), device="cuda")
        history = fb.Trainer(dense(), seed=0).fit(columns_first, foreign(to_device(y)), epochs=1)
    assert_close(result.copy_to_host(), net.predict(x), 1e-11)
    assert_close(out.copy_to_host(), net.predict(x), 1e-6)
    assert history.loss == fb.Trainer(dense(), seed=0).fit(x, y, epochs=1).loss


def every_call(net, arrays, **settings):
    """What `evaluate`, `update` and `fit` each give, or the words in which they refuse."""
    trainer, (x, y, weights, state) = fb.Trainer(net.copy(), optimizer=fb.SGD(0.1), seed=0, **settings), arrays
    for call in (
        lambda: trainer.evaluate(x, y, weights, state),
        lambda: trainer.fit(x, y, sample_weight=weights, initial_state=state, epochs=1).loss[0],
        lambda: trainer.update(x, y, weights, state),
        lambda: trainer.network.get_parameters().sum(),
    ):
        try:
            yield float(call())
        except ValueError as error:
            yield str(error)


def scan_case(name):
    """A network, its settings, and x, y, sample_weight and a state that pass the checks."""
    if name in ("sliding", "washout", "last"):
        net = recurrent("elman", readout="last" if name == "last" else "all")
        x, y = random_data(recurrent(), (2, 3))
        y[0, 2], weights = np.nan, np.arange(1.0, 7).reshape(2, 3)
        settings = {"sliding": {"bptt": fb.Sliding(3, 2)}, "washout": {"washout": 1}}.get(name, {})
        state = None if name == "washout" else random_state(net, 2)
        return net, settings, [x, y[:, 2].copy() if name == "last" else y, weights, state]
    last = {"binary_cross_entropy": "sigmoid", "cross_entropy": "softmax", "labels": "softmax"}.get(name, "identity")
    net = random_network(2, [fb.Dense(2, last)], "float32" if name == "mse" else "float64")
    net.scaling = fb.Scaling(0.0, 1e-10 if name == "mse" else 1.0, 0.0, 1.0)
    x = random_data(net, (4,))[0].astype(np.float64) * net.scaling.input_scale
    y = np.array([1, 0, np.nan, 1]) if name == "labels" else np.array([[1, 0], [0.5, np.nan], [0.3, 0.7], [0, 1]])
    return net, {"loss": None if name == "labels" else name}, [x, y, np.array([1, 2, 0.5, 4]), None]


@pytest.mark.parametrize(
    "name", ["mse", "sse", "binary_cross_entropy", "cross_entropy", "labels", "sliding", "washout", "last"]
)
def test_good_data_is_checked_without_leaving_the_device(name, monkeypatch):
    monkeypatch.setattr(memory, "download", lambda *_: pytest.fail("an array visited the host"))
    monkeypatch.setattr(launch, "MOST_SCANNING_BLOCKS", 2)
    net, settings, arrays = scan_case(name)
    ours = list(every_call(net, [a if a is None else to_device(a) for a in arrays], **settings))
    assert_close(ours, list(every_call(net, arrays, device="cpu", **settings)), TOLERANCE[net.dtype.name])


@pytest.mark.parametrize(
    ("name", "argument", "place", "value"),
    [
        ("sse", 0, (3, 1), np.nan),
        ("mse", 0, (2, 0), 1e30),  # too large for float32 only once it is scaled
        ("mse", 1, (3, 1), 1e39),
        ("binary_cross_entropy", 1, (2, 0), 1.1),
        ("cross_entropy", 1, (2, 0), 0.31),
        ("cross_entropy", 1, (1, 0), -0.1),
        ("labels", 1, 3, 2),
        ("labels", 1, 3, 0.5),
        ("sse", 2, 1, -1),
        ("sse", 2, ..., 0),
        ("sse", 2, ..., 1e308),
        ("washout", 1, (1, 0), np.inf),
        ("washout", 2, (1, 0), np.inf),
        ("last", 1, 1, -np.inf),
        ("sliding", 3, (1, 1), np.nan),
    ],
)
def test_bad_data_on_the_device_is_refused_in_the_cpus_words(name, argument, place, value):
    net, settings, arrays = scan_case(name)
    arrays[argument][place] = value
    ours = list(every_call(net, [a if a is None else to_device(a) for a in arrays], **settings))
    assert ours == list(every_call(net, arrays, device="cpu", **settings))
    assert all(isinstance(result, str) for result in ours[:3])


@pytest.mark.parametrize(("steps", "washout"), [(0, 0), (2, 0), (2, 2)])
def test_nothing_to_score_on_the_device(steps, washout):
    room, net = to_device(np.zeros((1, 2, 2))), recurrent("elman")
    x, y = np.zeros((1, steps, 2)), np.full((1, steps), np.nan)
    ours = every_call(net, [foreign(room, shape=x.shape), y, None, None], washout=washout)
    assert list(ours) == list(every_call(net, [x, y, None, None], washout=washout, device="cpu"))


def test_the_gradient_lies_where_x_does_and_apply_takes_it():
    ours, cpu, (x, y) = fb.Trainer(dense()), fb.Trainer(dense(), device="cpu"), random_data(dense(), (3,))
    gradient, expected = ours.gradient(to_device(x), y)[1], cpu.gradient(x, y)[1]
    assert memory.interface_of(gradient) and isinstance(ours.gradient(x, to_device(y))[1], np.ndarray)
    assert_close(gradient.copy_to_host(), expected, 1e-11)
    ours.apply(gradient)
    cpu.apply(expected)
    assert_close(ours.network.get_parameters(), cpu.network.get_parameters(), 1e-11)


@pytest.mark.parametrize(("offset", "row"), [(4, 16), (0, 20)])
def test_a_misaligned_device_array_is_refused(offset, row):
    room = to_device(np.zeros(10))
    x = foreign(room, shape=(3, 2), strides=(row, 8), data=(memory.address_on_device(room) + offset, False))
    with pytest.raises(ValueError, match="misaligned"):
        dense().predict(x, device="cuda")


def test_a_state_on_the_device_is_advanced_there():
    net = recurrent()
    (x, y), expected = random_data(net, (2,)), random_state(net)
    state = to_device(expected)
    fb.Trainer(net).gradient(x, y, state=state)
    net.predict(x, state=state, device="cuda")
    net.predict(np.concatenate([x, x]), state=expected)
    assert_close(state.copy_to_host(), expected, 1e-11)


def test_out_may_overlap_x_on_the_device(small_tiles):
    net, table = dense(), random_data(dense(), (6,))[0]
    shared = to_device(table)
    net.predict(shared[:5], shared[1:], device="cuda")
    assert_close(shared.copy_to_host()[1:], net.predict(table[:5]), 1e-11)


@pytest.mark.skipif(SIMULATED, reason="the simulator has no streams")
def test_work_queued_on_another_stream_is_waited_for():
    @cuda.jit
    def fill_slowly(x):
        for _ in range(2000):
            cuda.nanosleep(100_000)
        x[0, 0] = x[0, 1] = 1

    x = to_device(np.zeros((1, 2)))
    fill_slowly[1, 1, cuda.stream()](x)
    assert_close(dense().predict(x, device="cuda").copy_to_host(), dense().predict([[1, 1]]), 1e-11)


def test_shared_data_is_copied_once(monkeypatch):
    (x, y), sent, send = random_data(dense(), (2,)), [], memory.Buffer.send
    monkeypatch.setattr(memory.Buffer, "send", lambda self, arrays: (sent.extend(arrays), send(self, arrays))[1])
    fb.fit_many([fb.Trainer(dense(seed=seed)) for seed in range(2)], (x, y), validation=(x, y), epochs=2)
    assert sum(array is x for array in sent) == 1


def test_a_saved_trainer_resumes_on_either_device(tmp_path):
    data = random_data(dense(), (3,))
    trainer = fb.Trainer(dense(), batch_size=2, seed=0)
    trainer.fit(*data, epochs=1)
    trainer.save(tmp_path / "trainer")
    copies = [copy.deepcopy(trainer), fb.load(tmp_path / "trainer", device="cuda"), fb.load(tmp_path / "trainer")]
    assert [one.device for one in copies] == ["cuda", "cuda", "cpu"]
    trainer.fit(*data, epochs=1)
    for one, tolerance in zip(copies, (0, 0, 1e-11), strict=True):
        one.fit(*data, epochs=1)
        assert_close(one.network.get_parameters(), trainer.network.get_parameters(), tolerance)


@pytest.mark.parametrize("when", ["allocating", "launching"])
def test_running_out_of_memory_loses_no_weights(monkeypatch, when):
    def fail(*_):
        raise RuntimeError("Call to the driver results in CUDA_ERROR_OUT_OF_MEMORY")

    def exhaust(trainer, history):
        kept.append(trainer.network.get_parameters())
        if when == "launching":
            monkeypatch.setattr(launch, "_start", fail)
        else:
            monkeypatch.setattr(memory.Buffer, "lay_out", lambda *_: memory.empty(2**40))
            monkeypatch.setattr(cuda, "device_array", fail)

    trainer, kept = fb.Trainer(dense()), []
    with pytest.raises(MemoryError, match="GPU"):
        trainer.fit(*random_data(dense(), (2,)), callback=exhaust)
    assert np.array_equal(trainer.network.get_parameters(), kept[0]) and trainer.updates == 1


def test_what_cannot_be_done_is_refused_by_name():
    trainer, (x, y) = fb.Trainer(dense()), random_data(dense(), (2,))
    with pytest.raises(ValueError, match="observe"):
        trainer.observe(x[0], y[0])
    with pytest.raises(TypeError, match="@njit"):
        numba.njit(lambda trainer: 0)(trainer)
    with pytest.raises(TypeError, match="list of device arrays"):
        recurrent().predict([to_device(x)], device="cuda")
    with pytest.raises(ValueError, match="3 columns"):
        trainer.network.predict(to_device(np.zeros((2, 3))), device="cuda")
    with pytest.raises(ValueError, match="read-only"):
        out = to_device(y)
        trainer.network.predict(x, foreign(out, data=(memory.address_on_device(out), True)), device="cuda")
    with pytest.raises(ValueError, match="each thread"):
        fastbp.cuda.device_step(fb.MLP([1, 20_000, 1]))
    x[1, 0] = np.inf
    with pytest.raises(ValueError, match="row 1, column 0"):
        trainer.fit(to_device(x), y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_device_step(dtype):
    net, head = recurrent("lstm", dtype), random_network(2, [fb.Dense(2, "softmax")], dtype)
    net.scaling = fb.Scaling(0.5, 2.0, -3.0, 5.0)
    (step, weights), (classify, head_weights) = fastbp.cuda.device_step(net), fastbp.cuda.device_step(head)

    @cuda.jit
    def kernel(weights, head_weights, x, out, state, classes, misfits):
        row = cuda.grid(1)
        if row < len(x):  # the other threads leave, so the step must have no barrier
            for t in range(x.shape[1]):
                step(weights, x[row, t], out[row, t], state[row])
            classify(head_weights, x[row, 0], classes[row], None)
            step(weights, x[row, 0], misfits[row], state[row])

    x, state = random_data(net, (3, 2))[0], random_state(net, 3)
    arrays = [to_device(a) for a in (x, np.zeros((3, 2, 1)), state, np.zeros((3, 2)), np.zeros((3, 2)))]
    kernel[2, 2](weights, head_weights, *arrays)
    expected = [net.predict(x, state=state), state, head.predict(x[:, 0])]
    for array, values in zip(arrays[1:], expected, strict=False):
        assert_close(array.copy_to_host(), values, TOLERANCE[dtype])
    assert np.isnan(arrays[-1].copy_to_host()).all()

"""Imports point down only, and code is compiled for kinds of network, never for sizes or settings."""

import ast
from graphlib import TopologicalSorter

import numpy as np

import fastbp as fb
from fastbp._native.compiler import Kernel

from .processes import PACKAGE, run_python

# From the bottom up. A part may import only from the lines above its own.
LAYERS = [
    "_checks _arrays _faults _files _formulas _history _machine _progress _summary",
    "_layers _optimizers _bptt _scaling",
    "_settings _storage _initial",
    "_native",
    "_tables _costs _script _device",
    "_plan _units",
    "_cpu _cuda",
    "_embed _device_arrays _prediction",
    "_device_calls",
    "_network",
    "_learning _examples",
    "_epochs _device_learning",
    "_device_epochs",
    "_fitting",
    "_trainer",
    "_loading _population _interop cuda",
    "_recipe",
    "sklearn",
    "__init__",
]
HEIGHT = {part: height for height, line in enumerate(LAYERS) for part in line.split()}
FILES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Absolute names, those inside functions too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports_of(module):
    for name in imports_of(module):
        if name.startswith("fastbp."):
            name = name.removeprefix("fastbp.")
            parent = name.rpartition(".")[0]
            yield next(
                (one for one in (name, f"{name}.__init__", parent, f"{parent}.__init__") if one in FILES), "__init__"
            )


def part_of(module):
    return module.partition(".")[0]


def test_imports_point_down():
    assert {*map(part_of, FILES)} == {*HEIGHT}, "give each part of the package its place in LAYERS"
    upward = [
        f"{module} imports {other}"
        for module in FILES
        for other in own_imports_of(module)
        if part_of(other) != part_of(module) and HEIGHT[part_of(other)] >= HEIGHT[part_of(module)]
    ]
    assert upward == []


def test_no_modules_import_each_other():
    graph = {module: {*own_imports_of(module)} for module in FILES}
    assert {*TopologicalSorter(graph).static_order()} == {*FILES}


def test_descriptions_and_formulas_know_nothing_of_numba():
    for module in FILES:
        if HEIGHT[part_of(module)] < HEIGHT["_native"]:
            assert not {"numba", "llvmlite"} & {*map(part_of, imports_of(module))}, module


IMPORT_ONLY = """
import sys
from numba.core import event

with event.install_recorder("numba:run_pass") as compilations:
    import fastbp as fb
    fb.Trainer(fb.Network(2, [fb.LSTM(3), fb.Dense(1)]))

optional = {"torch", "sklearn", "onnx", "matplotlib", "pandas", "numba.cuda", "tqdm"}
print(len(compilations.buffer), sorted(optional & {*sys.modules}))
"""


def test_importing_and_building_compile_nothing_and_load_no_optional_library(tmp_path):
    assert run_python("-c", IMPORT_ONLY, NUMBA_CACHE_DIR=tmp_path).strip() == "0 []"
    assert not any(tmp_path.iterdir())


def use(net, rows, dtype, **settings):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, net.inputs)).astype(dtype), rng.dirichlet(np.ones(net.outputs), rows)
    trainer = fb.Trainer(net, threads=1, **settings)
    trainer.fit(x, y, epochs=1, validation=(x, y))
    trainer.update(x[::-1], np.asfortranarray(y), sample_weight=np.arange(rows))
    trainer.observe(x[0], y[0])
    net.predict(x, threads=1)
    net.step(x[0], state=net.initial_state())
    return trainer.updates


def test_new_sizes_and_settings_compile_nothing(monkeypatch):
    use(fb.Network(2, [fb.GRU(3), fb.Dense(2)]), 8, "float32", bptt=fb.Chunks(4))
    loaded, load = [], Kernel._load
    monkeypatch.setattr(Kernel, "_load", lambda kernel: loaded.append(kernel.name) or load(kernel))

    deep = fb.Network(5, [fb.Dense(9, "sin"), fb.GRU(70), fb.GRU(2), fb.Dense(3, "sigmoid")])
    schedule = fb.Adam(fb.Cosine(0.01, 100), weight_decay=0.1)
    assert use(deep, 30, "float64", bptt=fb.Sliding(5, 2), washout=2, loss="binary_cross_entropy", optimizer=schedule)
    assert use(fb.MLP([130, 300, 7], "silu", "softmax"), 40, "float64", l2=0.1, clip=1.0, optimizer=fb.SGD(0.1, 0.9))
    assert use(fb.MLP([1, 2, 2], "relu", gain=0.5), 300, "float32", batch_size=200, loss="huber", optimizer=fb.SGD())
    assert loaded == []

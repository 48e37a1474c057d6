"""ONNX Runtime, on a graph of its own fused operators."""

import os

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from .layout import Units, hidden_bias, split_weights

# Each cell's operator, the place in fastbp's order of each of ONNX's gates, and the operator's attributes.
CELLS = {
    "Elman": ("RNN", [0], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
}


def supports(case):
    return case.dtype == "float32" and case.kind != "Recurrent"


def _model(case):
    nodes, constants = [], []

    def append(operator, *arrays, **attributes):
        """Apply an operator to the latest value and these constants."""
        source = nodes[-1].output[0] if nodes else "x"
        names = [f"constant{len(constants) + i}" for i in range(len(arrays))]
        constants.extend(map(numpy_helper.from_array, arrays, names))
        nodes.append(helper.make_node(operator, [source, *names], [f"value{len(nodes)}"], **attributes))

    def activate(name):
        sums = nodes[-1].output[0]
        append("Sigmoid" if name == "silu" else name.title().replace("_", ""))
        if name == "silu":
            append("Mul")
            nodes[-1].input.append(sums)

    cells, dense = split_weights(case)
    for cell, units in zip(cells, case.cell_sizes, strict=True):
        operator, order, attributes = CELLS[case.kind]
        w, r, *biases = (
            np.concatenate([np.split(a, len(order))[gate] for gate in order])[None]
            for a in (cell["weight_ih"].T, cell["weight_hh"].T, cell["bias"], hidden_bias(cell))
        )
        append(operator, w, r, np.hstack(biases), hidden_size=units, **attributes)
        append("Squeeze", np.array([1]))
    if cells:
        append("Flatten", axis=2)
    for layer in dense[:-1]:
        append("Gemm", *layer)
        activate(case.activation)
    append("Gemm", *dense[-1])
    activate(case.output)

    rows = ["time", "batch"] if case.recurrent else ["batch"]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [*rows, case.sizes[0]])
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["rows", case.sizes[-1]])
    graph = helper.make_graph(nodes, "network", [x], [y], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def predictor(case):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs only
    session = onnxruntime.InferenceSession(_model(case).SerializeToString(), options)
    units = Units(case)
    return lambda x: units.outputs(session.run(None, {"x": units.inputs(x)})[0])

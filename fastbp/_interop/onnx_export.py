"""A network as an ONNX graph. A recurrent one is a `Scan` of its step, which serves every cell in both dtypes."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp._files import write_atomically
from fastbp._interop.libraries import require
from fastbp._interop.tracing import Symbol, Tracer, trace_step
from fastbp._network import Network

onnx = require("onnx", "onnx")
helper = onnx.helper

OPSET, IR_VERSION = 17, 8  # old enough for the runtimes in use
_OPERATORS = {
    **{"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "==": "Equal", "<": "Less", ">": "Greater"},
    **{"maximum": "Max", "minimum": "Min"},
    **{name: name.title() for name in ("neg", "where", "abs", "sqrt", "exp", "log", "tanh", "sin", "cos")},
}


class _Graph(Tracer):
    """A symbol is a tensor whose last axis is the units."""

    def __init__(self, prefix: str, dtype: np.dtype) -> None:
        self.prefix, self.dtype, self.element = prefix, dtype, helper.np_dtype_to_tensor_dtype(dtype)
        self.names = (f"{prefix}_{number}" for number in itertools.count())
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def name_of(self, operand: Any) -> str:
        if isinstance(operand, Symbol):
            return operand.name
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, self.dtype)
        self.constants.append(onnx.numpy_helper.from_array(array, next(self.names)))
        return self.constants[-1].name

    def node(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> Symbol:
        output = output or next(self.names)
        self.nodes.append(helper.make_node(operator, [*map(self.name_of, operands)], [output], **attributes))
        return Symbol(self, output)

    def apply(self, operation: str, *operands: Symbol | float) -> Symbol:
        return self.node(_OPERATORS[operation], *operands)

    def log1p(self, x: Any) -> Symbol:
        """ONNX has none. Dividing by what the sum really added cancels its rounding error."""
        rounded = 1 + x
        return self.where(rounded == 1, x, self.log(rounded) * (x / (rounded - 1)))

    def each_unit(self, formula: Callable[..., Sequence[Symbol]], units: int, *vectors: Symbol) -> Sequence[Symbol]:
        return formula(*vectors)

    def affine(self, x: Symbol, weight: np.ndarray, bias: np.ndarray) -> Symbol:
        return self.node("Gemm", x, weight, bias, transB=1)

    def section(self, vector: Symbol, start: int, size: int) -> Symbol:
        return self.node("Slice", vector, *np.array([[start], [start + size], [-1]], np.int64))

    def softmax(self, sums: Symbol, units: int) -> Symbol:
        return self.node("Softmax", sums, axis=-1)

    def in_float64(self, value: Symbol, *steps: tuple[str, np.ndarray, int]) -> Symbol:
        """Each step is an operator, its operand, and the number that would make it change nothing."""
        if not (needed := [(operator, operand) for operator, operand, idle in steps if (operand != idle).any()]):
            return value
        value = self.node("Cast", value, to=onnx.TensorProto.DOUBLE)
        for operator, operand in needed:
            value = self.node(operator, value, operand)
        return self.node("Cast", value, to=self.element)

    def finished(self, inputs: dict[str, list[Any]], outputs: dict[str, list[Any]]) -> Any:
        sides = (
            [helper.make_tensor_value_info(name, self.element, shape) for name, shape in side.items()]
            for side in (inputs, outputs)
        )
        return helper.make_graph(self.nodes, self.prefix, *sides, self.constants)


def _step_graph(net: Network) -> Any:
    step = _Graph("step", net.dtype)
    y, next_state = trace_step(step, net, Symbol(step, "step_x"), Symbol(step, "step_state"))
    step.node("Concat", *(section for section, _ in next_state), axis=-1, output="step_next_state")
    step.node("Identity", y, output="step_y")
    return step.finished(
        {"step_state": ["batch", net.state_size], "step_x": ["batch", net.inputs]},
        {"step_next_state": ["batch", net.state_size], "step_y": ["batch", net.outputs]},
    )


def write_model(net: Network, path: str | os.PathLike[str]) -> None:
    if net.parameter_count * net.dtype.itemsize > 2e9:
        raise ValueError(f"an ONNX file holds at most 2 GB, not {net.parameter_count:,} parameters in {net.dtype}")
    graph, scaling = _Graph("network", net.dtype), net.scaling
    axes = ["batch", "time"] if net.state_size else ["batch"]
    inputs: dict[str, list[Any]] = {"x": [*axes, net.inputs]}
    outputs: dict[str, list[Any]] = {"y": [*(axes if net.readout == "all" else axes[:1]), net.outputs]}

    x = graph.in_float64(Symbol(graph, "x"), ("Sub", scaling.input_offset, 0), ("Div", scaling.input_scale, 1))
    if net.state_size:
        inputs["state"] = outputs["next_state"] = ["batch", net.state_size]
        # Scan can take time as axis 1 itself, but then an empty array crashes ONNX Runtime.
        x = graph.node("Transpose", x, perm=[1, 0, 2])
        scan = helper.make_node(
            "Scan", ["state", x.name], ["next_state", "steps"], body=_step_graph(net), num_scan_inputs=1
        )
        graph.nodes.append(scan)
        if net.readout == "last":
            y = graph.node("Gather", Symbol(graph, "steps"), np.array(-1, np.int64))
        else:
            y = graph.node("Transpose", Symbol(graph, "steps"), perm=[1, 0, 2])
    else:
        y, _ = trace_step(graph, net, x, Symbol(graph, "state"))
    y = graph.in_float64(y, ("Mul", scaling.output_scale, 1), ("Add", scaling.output_offset, 0))
    graph.node("Identity", y, output="y")

    versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": IR_VERSION}
    model = helper.make_model(graph.finished(inputs, outputs), producer_name="fastbp", **versions)
    write_atomically(path, [model.SerializeToString()])

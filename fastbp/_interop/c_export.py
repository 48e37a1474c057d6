"""A network's step as a C99 header."""

import itertools
import os
import re
import textwrap
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp._files import write_atomically
from fastbp._interop.tracing import Symbol, Tracer, trace_step
from fastbp._network import Network

_KEYWORDS = (
    "auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|inline|int|long|"
    "register|restrict|return|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while|"
    "_Bool|_Complex|_Imaginary"
)
_COMPARISONS = ("==", "<", ">")
_EXPRESSIONS = {
    **{operator: f"{{0}} {operator} {{1}}" for operator in ("+", "-", "*", "/", *_COMPARISONS)},
    **{function: function + "{f}({0})" for function in ("sqrt", "exp", "log1p", "tanh", "sin", "cos")},
    "abs": "fabs{f}({0})",
    "neg": "-{0}",
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} < {1} ? {1} : {0}",  # fmax would turn a NaN into a number
    "minimum": "{0} > {1} ? {1} : {0}",
}
_HEADER = """\
/* A neural network, written by fastbp.to_c. It computes in {real}.
 *
 * {name}_step reads {name}_INPUTS numbers from x and writes {name}_OUTPUTS to out, which may be x.
 * It advances the {name}_STATE_SIZE numbers of state, which are zeros at the start of a sequence;
 * state may be NULL if there are none. Define {name}_EXPORT in one file to give it external C linkage.
 */
#ifndef {guard}
#define {guard}

#include <math.h>

#define {name}_INPUTS {net.inputs}
#define {name}_OUTPUTS {net.outputs}
#define {name}_STATE_SIZE {net.state_size}

{tables}

#if !defined({name}_EXPORT)
static inline
#elif defined(__cplusplus)
extern "C"
#endif
void {name}_step(const double *x, double *out, double *state)
{{
{body}
}}

#endif
"""


def _literal(number: np.floating) -> str:
    """The shortest text that reads back as the same number."""
    return np.format_float_scientific(number, trim="0") + ("f" if number.dtype == np.float32 else "")


class _Program(Tracer):
    """Vectors are arrays on the stack; inside `each_unit`, symbols are one unit's numbers."""

    def __init__(self, prefix: str, dtype: np.dtype) -> None:
        self.prefix, self.dtype = prefix, dtype
        self.real, self.suffix = ("float", "f") if dtype == np.float32 else ("double", "")
        self.tables: list[str] = []
        self.lines: list[str] = []
        self.numbers = itertools.count()

    def table(self, array: np.ndarray) -> str:
        name, real = f"{self.prefix}_table{len(self.tables)}", "float" if array.dtype == np.float32 else "double"
        values = [_literal(number) for number in array.ravel()]
        rows = ",\n    ".join(", ".join(values[start : start + 4]) for start in range(0, len(values), 4))
        self.tables.append(f"static const {real} {name}[{array.size}] = {{\n    {rows}\n}};")
        return name

    def vector(self, size: int, element: str | None = None) -> Symbol:
        name = f"v{next(self.numbers)}"
        self.lines.append(f"{self.real} {name}[{size}];")
        if element:
            self.loop(size, f"{name}[i] = {element};")
        return Symbol(self, name)

    def loop(self, size: int, statement: str) -> None:
        self.lines.append(f"for (long i = 0; i < {size}; i++) {statement}")

    def apply(self, operation: str, *operands: Symbol | float) -> Symbol:
        texts = [one.name if isinstance(one, Symbol) else _literal(self.dtype.type(one)) for one in operands]
        name, kind = f"t{next(self.numbers)}", "int" if operation in _COMPARISONS else self.real
        self.lines.append(f"    const {kind} {name} = {_EXPRESSIONS[operation].format(*texts, f=self.suffix)};")
        return Symbol(self, name)

    def each_unit(self, formula: Callable[..., Sequence[Symbol]], units: int, *vectors: Symbol) -> Sequence[Symbol]:
        start = len(self.lines)
        results = formula(*(Symbol(self, f"{vector.name}[i]") for vector in vectors))
        body, self.lines = self.lines[start:], self.lines[:start]
        outputs = [self.vector(units) for _ in results]
        body += [f"    {output.name}[i] = {result.name};" for output, result in zip(outputs, results, strict=True)]
        self.loop(units, "\n".join(["{", *body, "}"]))
        return outputs

    def affine(self, x: Symbol, weight: np.ndarray, bias: np.ndarray) -> Symbol:
        units, inputs = weight.shape
        sums = self.vector(units, f"{self.table(bias)}[i]" if bias.any() else "0")
        # Transposed, so that a compiler can vectorise the inner loop without reordering a sum.
        term = f"{self.table(weight.T)}[i * {units} + j] * {x.name}[i]"
        self.loop(inputs, f"\n    for (long j = 0; j < {units}; j++) {sums.name}[j] += {term};")
        return sums

    def section(self, vector: Symbol, start: int, size: int) -> Symbol:
        return Symbol(self, f"({vector.name} + {start})") if start else vector

    def softmax(self, sums: Symbol, units: int) -> Symbol:
        self.lines.append(f"{self.real} largest = {sums.name}[0], total = 0;")
        self.loop(units, f"if ({sums.name}[i] > largest) largest = {sums.name}[i];")
        powers = self.vector(units, f"exp{self.suffix}({sums.name}[i] - largest)")
        self.loop(units, f"total += {powers.name}[i];")
        return self.vector(units, f"{powers.name}[i] / total")


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    match = re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)
    if not match or re.fullmatch(_KEYWORDS, name):
        raise ValueError(f"name must be a C identifier, not {name!r}")
    return match[0]


def write_header(net: Network, path: str | os.PathLike[str], name: str) -> None:
    name = _checked_name(name)
    c, scaling = _Program(name, net.dtype), net.scaling
    scaled = f"(x[i] - {c.table(scaling.input_offset)}[i]) / {c.table(scaling.input_scale)}[i]"
    x = c.vector(net.inputs, f"({c.real})({scaled})")
    if net.state_size:
        state = c.vector(net.state_size, f"({c.real})state[i]")
    else:
        state = Symbol(c, "state")
        c.lines.append("(void)state;")
    y, next_state = trace_step(c, net, x, state)
    start = 0
    for section, size in next_state:
        c.loop(size, f"state[{start} + i] = (double){section.name}[i];")
        start += size
    physical = f"(double){y.name}[i] * {c.table(scaling.output_scale)}[i] + {c.table(scaling.output_offset)}[i]"
    c.loop(net.outputs, f"out[i] = {physical};")

    tables, body = "\n".join(c.tables), textwrap.indent("\n".join(c.lines).replace(" \n", "\n"), "    ")
    # With the contents in the guard, two networks of one name clash instead of one hiding the other.
    guard = f"{name}_H_{zlib.crc32((tables + body).encode()):08X}"
    text = _HEADER.format(name=name, net=net, real=c.real, guard=guard, tables=tables, body=body)
    write_atomically(path, [text.encode("ascii")])

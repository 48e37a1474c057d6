"""A network's scaling as kernels read it."""

import hashlib

import numpy as np

from fastbp import _scaling
from fastbp._layers import Layer, Recurrent
from fastbp._native.records import address_of, aligned_zeros
from fastbp._native.target import Precision
from fastbp._scaling import Scaling
from fastbp._tables import Model


def can_scale_outputs(last: Layer) -> bool:
    return getattr(last.f[-1] if isinstance(last, Recurrent) else last, "activation", None) == "identity"


def check_outputs_can_be_scaled(last: Layer) -> None:
    if not can_scale_outputs(last):
        raise ValueError(f"outputs can be scaled only after an identity last layer, not {last}; leave y out")


class Units:
    """Offset, scale and reciprocal for each side. Kernels keep their addresses, so they change in place."""

    def __init__(self, model: Model, last: Layer, precision: Precision) -> None:
        self._sizes, self._last = (model.inputs, model.outputs), last
        self._records = (model.input_units, model.output_units)
        self.tables = [aligned_zeros(3 * precision.padded(size), np.float64).reshape(3, -1) for size in self._sizes]
        self.fingerprint = b""  # equal only for equal scalings
        for table, record in zip(self.tables, self._records, strict=True):
            table[1:] = 1
            start, row = address_of(table), table.strides[0]
            record.offset, record.scale, record.reciprocal = start, start + row, start + 2 * row

    def get(self) -> Scaling:
        inputs, outputs = (table[:2, :size].copy() for table, size in zip(self.tables, self._sizes, strict=True))
        inputs.flags.writeable = outputs.flags.writeable = False
        return Scaling(*inputs, *outputs)

    def set(self, scaling: Scaling) -> None:
        new = _scaling.checked(scaling, *self._sizes)
        sides = [(offset, scale, bool(offset.any() or (scale != 1).any())) for offset, scale in (new[:2], new[2:])]
        if sides[1][2]:
            check_outputs_can_be_scaled(self._last)
        for (offset, scale, active), table, record in zip(sides, self.tables, self._records, strict=True):
            table[:, : len(offset)], record.active = (offset, scale, 1 / scale), active
            record.safe_size = (np.minimum(scale, 1e200) * 1e37 - np.abs(offset)).min()
        is_active = any(active for _, _, active in sides)
        self.fingerprint = hashlib.sha256(np.concatenate(new).tobytes()).digest() if is_active else b""

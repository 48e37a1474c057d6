"""`Network`: a stack of layers with its weights and its scaling."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp import _arrays, _checks, _faults, _scaling, _storage
from fastbp._arrays import Given, as_numbers, in_place
from fastbp._cpu.entries import Entries, call, entries_for
from fastbp._device import checked_device
from fastbp._embed import NETWORK_TYPES, CFunction, Handle, network_handle
from fastbp._formulas import activations
from fastbp._initial import initial_parameters
from fastbp._layers import Dense, Layer, Recurrent, checked_stack
from fastbp._native.bridge import argument
from fastbp._native.records import address_of, aligned_zeros
from fastbp._native.target import PRECISIONS
from fastbp._plan import Plan, array_shapes
from fastbp._scaling import Scaling
from fastbp._tables import Model


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    for candidate in (_arrays.FLOAT32, _arrays.FLOAT64):
        if dtype is not None and candidate == dtype:
            return candidate
    raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')


class Network:
    """Layers applied in order to `inputs` numbers. It is recurrent if any layer is, but holds no state."""

    def __init__(
        self,
        inputs: int,
        layers: Sequence[Layer],
        *,
        readout: str = "all",
        dtype: DTypeLike = "float32",
        seed: int | None = None,
    ) -> None:
        seed = _checks.seed(seed)
        self._allocate(inputs, layers, readout, dtype)
        spans = {name: array.span for name, array in self._plan.arrays.items()}
        self._weights[self._plan.places] = initial_parameters(
            self.inputs, self.layers, spans, self.parameter_count, seed
        )
        self._model.as_built = True

    def _allocate(self, inputs: int, layers: Sequence[Layer], readout: str, dtype: DTypeLike) -> None:
        self._layers, self._dtype = checked_stack(layers), _checked_dtype(dtype)
        self._readout = _checks.choice("readout", readout, ("all", "last"))
        precision = PRECISIONS["float32" if self._dtype is _arrays.FLOAT32 else "float64"]
        self._plan = Plan.of(_checks.whole_number("inputs", inputs), self._layers, precision)
        self._model = model = Model.from_buffer_copy(self._plan.model)
        if readout == "last" and not model.state_size:
            raise ValueError('readout="last" needs a recurrent layer')
        # Products and transposes read, and ignore, up to a vector's length of rows beyond a matrix.
        self._weights = aligned_zeros(model.size + precision.lanes * precision.panel, self._dtype)[: model.size]
        model.weights, model.last_only = address_of(self._weights), readout == "last"
        # Offset, scale and reciprocal for each side. Kernels keep their addresses, so they change in place.
        self._units = [np.zeros((3, size + precision.lanes)) for size in (model.inputs, model.outputs)]
        for units, rescaling in zip(self._units, (model.input_units, model.output_units), strict=True):
            units[1:] = 1
            start, row = address_of(units), units.strides[0]
            rescaling.offset, rescaling.scale, rescaling.reciprocal = start, start + row, start + 2 * row
        self._address, self._numba_type_ = address_of(model), NETWORK_TYPES[precision.name]

    @functools.cached_property
    def _entries(self) -> Entries:
        return entries_for(self._plan)

    @functools.cached_property
    def _handle(self) -> Handle:
        return network_handle(self, self._address, self._entries.precision)

    @property
    def inputs(self) -> int:
        return self._model.inputs

    @property
    def outputs(self) -> int:
        return self._model.outputs

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def readout(self) -> str:
        return self._readout

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def state_size(self) -> int:
        return self._model.state_size

    @property
    def parameter_count(self) -> int:
        return self._model.parameter_count

    def initial_state(self, batch: int | None = None) -> np.ndarray:
        """Zeros, for one sequence or for `batch` of them."""
        rows = () if batch is None else (_checks.whole_number("batch", batch, least=0),)
        return np.zeros((*rows, self.state_size), self._dtype)

    def step(self, x: Any, out: np.ndarray | None = None, state: np.ndarray | None = None) -> np.ndarray:
        """The output for one sample, or for one time step, which advances `state` in place."""
        if out is None:
            x = as_numbers("x", x)
            out = np.empty(self._model.outputs, _arrays.result_dtype(self._dtype, x))
        if self._entries.step(self._address, 0, x, out, state):
            call(
                self._entries.step,
                self._address,
                as_numbers("x", x),
                in_place("out", out),
                in_place("state", state),
            )
        return out

    def jacobian(self, x: Any, out: np.ndarray | None = None, state: Any = None) -> np.ndarray:
        """∂[output, next state] / ∂[x, state] at one sample. `state` is not changed."""
        if out is None:
            x, model = as_numbers("x", x), self._model
            shape = (model.outputs + model.state_size, model.inputs + model.state_size)
            out = np.empty(shape, _arrays.result_dtype(self._dtype, x))
        if self._entries.jacobian(self._address, 0, x, out, state):
            state = None if state is None else as_numbers("state", state)
            call(self._entries.jacobian, self._address, as_numbers("x", x), in_place("out", out), state)
        return out

    def predict(
        self,
        x: Any,
        out: Any = None,
        state: np.ndarray | None = None,
        *,
        threads: int | None = None,
        device: str = "cpu",
    ) -> Any:
        """The outputs for many samples, or for sequences, which start from `state` and advance it."""
        threads = None if threads is None else _checks.whole_number("threads", threads)
        if checked_device(device) == "cuda":
            from fastbp import _device_calls

            return _device_calls.predict(self, x, out, state)
        x = _arrays.as_inputs(x, self.inputs, self.state_size > 0)
        written: Given | None
        if out is None:
            out = written = self._empty_prediction(x)
        else:
            written = self._prediction_in_place(x, out)
            if isinstance(x, list):
                x = [sequence.copy() for sequence in x]  # cheaper than proving that no two arrays overlap
        arrays = (argument(written), in_place("state", state))
        try:
            call(self._entries.predict, self._address, argument(x), *arrays, threads=threads)
        except _faults.OverlapError:
            call(self._entries.predict, self._address, np.array(x), *arrays, threads=threads)
        return out

    def _prediction_in_place(self, x: Given, out: Any) -> Given | None:
        is_list = isinstance(x, list) and isinstance(out, list) and out and self._readout == "all"
        return _arrays.in_place_sequences("out", out) if is_list else in_place("out", out)

    def _empty_prediction(self, x: Given) -> Given:
        dtype = _arrays.result_dtype(self._dtype, x)
        if self._readout == "all":
            return _arrays.empty_like_steps(x, self.outputs, dtype)
        return np.empty((len(x), self.outputs) if isinstance(x, list) or x.ndim == 3 else self.outputs, dtype)

    def backward(self, x: Any, dy: Any) -> tuple[np.ndarray, Any]:
        """The gradients of `sum(dy * predict(x))` by the parameters and by x."""
        x = _arrays.as_inputs(shaped := x, self.inputs, self.state_size > 0)
        dy = _arrays.as_companion("dy", dy, x, per_step=self._readout == "all")
        gradient = np.empty(self.parameter_count, self._dtype)
        dx = _arrays.empty_like_steps(x, self.inputs, _arrays.result_dtype(self._dtype, x))
        call(self._entries.backward, self._address, argument(x), argument(dy), gradient, argument(dx))
        if isinstance(dx, list):
            return gradient, [one.reshape(np.shape(like)) for one, like in zip(dx, shaped, strict=True)]
        return gradient, dx.reshape(np.shape(x))

    def get_parameters(self) -> np.ndarray:
        """The arrays of `get_weights`, raveled and joined."""
        return self._weights[self._plan.places]

    def set_parameters(self, vector: ArrayLike) -> None:
        self._weights[self._plan.places] = self._checked_numbers("parameters", vector, (self.parameter_count,))
        self._model.as_built = False

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies of the arrays, named "<layer index>.<name>"."""
        parameters = self.get_parameters()
        return {name: parameters[span].reshape(shape) for name, (shape, span) in self._plan.arrays.items()}

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Set the arrays that are named, or none of them if any is unsuitable."""
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict like that of get_weights(), not {type(weights).__name__}")
        arrays, checked = self._plan.arrays, []
        for name, value in weights.items():
            if name not in arrays:
                raise ValueError(f"the network has no array {name!r}; it has {', '.join(arrays)}")
            checked.append((arrays[name].span, self._checked_numbers(name, value, arrays[name].shape)))
        for span, value in checked:
            self._weights[self._plan.places[span]] = value.ravel()
            self._model.as_built = False

    def _checked_numbers(self, name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        array = as_numbers(name, value)
        if array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape} but must have shape {shape}")
        with np.errstate(over="ignore", under="ignore"):
            array = array.astype(self._dtype, copy=False)
        if not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite in {self._dtype}")
        return array

    @property
    def scaling(self) -> Scaling:
        """Read-only copies; to change it, assign a new `Scaling`."""
        inputs, outputs = self._units[0][:2, : self.inputs].copy(), self._units[1][:2, : self.outputs].copy()
        inputs.flags.writeable = outputs.flags.writeable = False
        return Scaling(*inputs, *outputs)

    @scaling.setter
    def scaling(self, scaling: Scaling) -> None:
        new = _scaling.checked(scaling, self.inputs, self.outputs)
        sides = [(offset, scale, bool(offset.any() or (scale != 1).any())) for offset, scale in (new[:2], new[2:])]
        if sides[1][2]:
            self._check_outputs_can_be_scaled()
        records = (self._model.input_units, self._model.output_units)
        for (offset, scale, active), units, rescaling in zip(sides, self._units, records, strict=True):
            units[:, : len(offset)], rescaling.active = (offset, scale, 1 / scale), active
            rescaling.safe_size = (np.minimum(scale, 1e200) * 1e37 - np.abs(offset)).min()
        self._model.as_built = False

    def _check_outputs_can_be_scaled(self) -> None:
        last = self._layers[-1]
        if getattr(last.f[-1] if isinstance(last, Recurrent) else last, "activation", None) != "identity":
            raise ValueError(f"outputs can be scaled only after an identity last layer, not {last}; leave y out")

    def standardize(self, x: Any = None, y: Any = None) -> Self:
        """Set the scaling of the inputs, the outputs or both from the data's means and deviations."""
        scaling = list(self.scaling)
        if x is not None:
            x = self._table("x", x, self.inputs)
            scaling[:2] = _scaling.mean_and_deviation("x", x, self.inputs, False)
        if y is not None:
            self._check_outputs_can_be_scaled()
            y = _arrays.as_companion("y", y, x, self._readout == "all") if isinstance(x, list) else y
            scaling[2:] = _scaling.mean_and_deviation("y", self._table("y", y, self.outputs), self.outputs, True)
        self.scaling = Scaling(*scaling)
        return self

    def _table(self, name: str, value: Any, columns: int) -> Given:
        recurrent, per_sequence = self.state_size > 0, name == "y" and self._readout == "last"
        given = _arrays.as_inputs(value, columns, recurrent and not per_sequence, name)
        if not isinstance(given, list):
            most = 3 if recurrent and not per_sequence else 2
            lacks_axis = columns == 1 and 0 < given.ndim < (most if name == "y" else 2)
            has_axis = (1 if per_sequence else 2) <= given.ndim <= most and given.shape[-1] == columns
            if not (lacks_axis or has_axis):
                raise ValueError(f"{name} has shape {given.shape} but must have rows of {columns} columns")
        return given

    def astype(self, dtype: DTypeLike) -> "Network":
        """A copy that computes in another precision."""
        contents = self._contents()
        contents.header["network"]["dtype"] = dtype
        return network_from(contents)

    def copy(self) -> "Network":
        return network_from(self._contents())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network to exactly `path`, for `fastbp.load`."""
        _storage.write(path, self._contents())

    def c_function(self) -> CFunction:
        """`step` as `void (*)(void *context, const double *x, double *out, double *state)`."""
        return CFunction(self, self._address, self._entries.precision)

    def _contents(self) -> _storage.Contents:
        header = {
            "inputs": self.inputs,
            "layers": self._layers,
            "readout": self._readout,
            "dtype": self._dtype.name,
        }
        arrays = {**self.get_weights(), **self.scaling._asdict()}
        return _storage.Contents({"network": header, "as_built": bool(self._model.as_built)}, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return network_from, (self._contents(),)

    def __repr__(self) -> str:
        readout = ', readout="last"' if self._readout == "last" else ""
        return f'Network({self.inputs}, {list(self._layers)}{readout}, dtype="{self._dtype}")'

    def __str__(self) -> str:
        counts = [0] * len(self._layers)
        for name, (_, span) in self._plan.arrays.items():
            counts[int(name.partition(".")[0])] += span.stop - span.start
        rows = [("", "layer", "outputs", "parameters")]
        rows += [(str(i), str(layer), str(layer.units), f"{counts[i]:,}") for i, layer in enumerate(self._layers)]
        rows.append(("", "total", "", f"{self.parameter_count:,}"))
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        facts = [f"{self.inputs} inputs", self._dtype.name]
        facts += [f"state of {self.state_size}", f"readout {self._readout}"] if self.state_size else []
        facts += ["scaled"] if self._model.input_units.active or self._model.output_units.active else []
        lines = (f"{index:>{a}}  {layer:<{b}}  {units:>{c}}  {count:>{d}}" for index, layer, units, count in rows)
        return "\n".join([f"Network: {', '.join(facts)}", *lines])


def network_from(contents: _storage.Contents) -> Network:
    header, arrays = contents.header["network"], contents.arrays
    # Before anything is allocated, so that a small file cannot ask for a huge network.
    shapes = array_shapes(_checks.whole_number("inputs", header["inputs"]), checked_stack(header["layers"]))
    for name, shape in shapes.items():
        if arrays[name].shape != shape:
            raise ValueError(f"its array {name!r} has shape {arrays[name].shape} but its layers need {shape}")
    network = Network.__new__(Network)
    network._allocate(**header)
    network.set_weights({name: arrays[name] for name in shapes})
    network.scaling = Scaling(*(arrays[name] for name in Scaling._fields))
    network._model.as_built = _checks.flag("as_built", contents.header["as_built"])
    return network


def MLP(
    sizes: Sequence[int],
    activation: str = "tanh",
    output: str = "identity",
    *,
    gain: float = 1.0,
    dtype: DTypeLike = "float32",
    seed: int | None = None,
) -> Network:
    """A dense network. `sizes` counts its inputs, then each layer's units; `gain` is every layer's."""
    if not isinstance(sizes, Sequence | np.ndarray):
        raise TypeError(f"sizes must be a list of whole numbers, not {sizes!r}")
    if len(sizes) < 2:
        raise ValueError(f"sizes must give the inputs and at least one layer, not {sizes!r}")
    _checks.choice("activation", activation, activations.NAMES)  # even if no hidden layer uses it
    hidden = [Dense(units, activation, gain=gain) for units in sizes[1:-1]]
    return Network(sizes[0], [*hidden, Dense(sizes[-1], output, gain=gain)], dtype=dtype, seed=seed)

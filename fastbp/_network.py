"""`Network`: a stack of layers with its weights and its scaling."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastbp import _arrays, _checks, _prediction, _scaling, _storage
from fastbp._arrays import as_finite, as_numbers, in_place
from fastbp._cpu.entries import Entries, call, cores_for, entries_for
from fastbp._device import checked_device
from fastbp._embed import NETWORK_TYPES, CFunction, Handle, network_handle
from fastbp._formulas import activations
from fastbp._initial import initial_parameters
from fastbp._layers import Dense, Layer, checked_stack
from fastbp._native.records import address_of, aligned_zeros
from fastbp._native.target import PRECISIONS
from fastbp._plan import Plan, array_shapes
from fastbp._scaling import Scaling
from fastbp._summary import summary
from fastbp._tables import Model
from fastbp._units import Units, check_outputs_can_be_scaled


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
        self._units = Units(model, self._layers[-1], precision)
        self._address, self._numba_type_ = address_of(model), NETWORK_TYPES[precision.name]

    @functools.cached_property
    def _entries(self) -> Entries:
        return entries_for(self._plan, self._model)

    @functools.cached_property
    def _handle(self) -> Handle:
        return network_handle(self, self._address, self._entries)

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
            call(self._entries.step, self._address, as_numbers("x", x), in_place("out", out), in_place("state", state))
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
        if type(x) is np.ndarray and threads is None and device == "cpu":  # most calls need nothing more
            result = _prediction.empty_prediction(self, x) if out is None else out
            fault = self._entries.predict(self._address, 0, x, result, state)
            if fault and (cores := cores_for(fault)):
                fault = self._entries.predict(self._address, cores, x, result, state)
            if not fault:
                return result
        threads = None if threads is None else _checks.whole_number("threads", threads)
        if checked_device(device) == "cuda":
            from fastbp import _device_calls

            return _device_calls.predict(self, x, out, state)
        return _prediction.predict(self, x, out, state, threads)

    def backward(self, x: Any, dy: Any) -> tuple[np.ndarray, Any]:
        """The gradients of `sum(dy * predict(x))` by the parameters and by x."""
        return _prediction.backward(self, x, dy)

    def get_parameters(self) -> np.ndarray:
        """The arrays of `get_weights`, raveled and joined."""
        return self._weights[self._plan.places]

    def set_parameters(self, vector: ArrayLike) -> None:
        self._weights[self._plan.places] = as_finite("parameters", vector, (self.parameter_count,), self._dtype)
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
            checked.append((arrays[name].span, as_finite(name, value, arrays[name].shape, self._dtype)))
        for span, value in checked:
            self._weights[self._plan.places[span].reshape(value.shape)] = value
            self._model.as_built = False

    @property
    def scaling(self) -> Scaling:
        """Read-only copies; to change it, assign a new `Scaling`."""
        return self._units.get()

    @scaling.setter
    def scaling(self, scaling: Scaling) -> None:
        self._units.set(scaling)
        self._model.as_built = False

    def standardize(self, x: Any = None, y: Any = None) -> Self:
        """Set the scaling of the inputs, the outputs or both from the data's means and deviations."""
        if y is not None:
            check_outputs_can_be_scaled(self._layers[-1])
        self.scaling = _scaling.standardized(self.scaling, x, y, self.state_size > 0, self._readout == "all")
        return self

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
        return CFunction(self, self._address, self._entries)

    def _contents(self) -> _storage.Contents:
        header = {"inputs": self.inputs, "layers": self._layers, "readout": self._readout, "dtype": self._dtype.name}
        arrays = {**self.get_weights(), **self.scaling._asdict()}
        return _storage.Contents({"network": header, "as_built": bool(self._model.as_built)}, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return network_from, (self._contents(),)

    def __repr__(self) -> str:
        readout = ', readout="last"' if self._readout == "last" else ""
        return f'Network({self.inputs}, {list(self._layers)}{readout}, dtype="{self._dtype}")'

    def __str__(self) -> str:
        return summary(self)


def network_of_zeros(inputs: int, layers: Sequence[Layer], readout: str, dtype: DTypeLike) -> Network:
    """For a caller that has weights, as drawing them takes longer than the rest of building a network."""
    network = Network.__new__(Network)
    network._allocate(inputs, layers, readout, dtype)
    return network


def network_from(contents: _storage.Contents) -> Network:
    header, arrays = contents.header["network"], contents.arrays
    # Before anything is allocated, so that a small file cannot ask for a huge network.
    shapes = array_shapes(_checks.whole_number("inputs", header["inputs"]), checked_stack(header["layers"]))
    for name, shape in shapes.items():
        if arrays[name].shape != shape:
            raise ValueError(f"its array {name!r} has shape {arrays[name].shape} but its layers need {shape}")
    network = network_of_zeros(**header)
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
    layers = dense_layers(sizes, activation, output, gain)
    return Network(sizes[0], layers, dtype=dtype, seed=seed)


def dense_layers(sizes: Sequence[int], activation: str, output: str, gain: float = 1.0) -> list[Dense]:
    if not isinstance(sizes, Sequence | np.ndarray):
        raise TypeError(f"sizes must be a list of whole numbers, not {sizes!r}")
    if len(sizes) < 2:
        raise ValueError(f"sizes must give the inputs and at least one layer, not {sizes!r}")
    _checks.choice("activation", activation, activations.NAMES)  # even if no hidden layer uses it
    return [*(Dense(units, activation, gain=gain) for units in sizes[1:-1]), Dense(sizes[-1], output, gain=gain)]

"""A fitted scikit-learn MLP as a network."""

from typing import Any

import numpy as np

from fastbp._interop.libraries import overridden, require
from fastbp._network import MLP, Network

neural_network = require("sklearn.neural_network", "scikit-learn")

_ACTIVATIONS = {"logistic": "sigmoid", **{name: name for name in ("identity", "tanh", "relu", "softmax")}}


def network_of(mlp: Any) -> Network:
    name, bases = type(mlp).__name__, (neural_network.MLPRegressor, neural_network.MLPClassifier)
    base = next((base for base in bases if isinstance(mlp, base)), None)
    if base is None:
        raise TypeError(f"from_sklearn takes a fitted MLPRegressor or MLPClassifier, not {name}")
    if method := overridden(mlp, base, ("predict", "predict_proba", "_predict", "_forward_pass_fast")):
        raise ValueError(f"cannot convert {name}: it has its own {method}")
    if not hasattr(mlp, "coefs_"):
        raise ValueError(f"this {name} is not fitted yet")
    for activation in (mlp.activation, mlp.out_activation_):
        if activation not in _ACTIVATIONS:
            cause = ' (from loss="poisson")' if activation == "exp" else ""
            raise ValueError(f"cannot convert {name}: fastbp has no activation {activation!r}{cause}")

    sizes = [len(mlp.coefs_[0]), *map(len, mlp.intercepts_)]
    dtype = np.result_type(*mlp.coefs_, *mlp.intercepts_)
    net = MLP(sizes, _ACTIVATIONS[mlp.activation], _ACTIVATIONS[mlp.out_activation_], dtype=dtype)
    for index, (weight, bias) in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        net.set_weights({f"{index}.weight": weight.T, f"{index}.bias": bias})
    return net

"""scikit-learn estimators. Their settings mean what those of `MLPRegressor` and `MLPClassifier` do."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError("fastbp.sklearn needs scikit-learn 1.6 or later: pip install -U scikit-learn") from error

from fastbp import _checks
from fastbp._history import History
from fastbp._layers import Dense
from fastbp._network import Network, dense_layers, network_of_zeros
from fastbp._optimizers import LBFGS, SGD, Adam, Optimizer
from fastbp._recipe.data import Data
from fastbp._recipe.rules import Recipe, choose_recipe, minibatch_recipe
from fastbp._recipe.run import fit_by
from fastbp._settings import last_activation
from fastbp._trainer import Trainer

__all__ = ["Classifier", "Regressor"]

_DTYPES = [np.float64, np.float32]
_LOSSES = {"identity": "mse", "sigmoid": "binary_cross_entropy", "softmax": "cross_entropy"}
# What "auto" stands for where fastbp.fit's rules are not in use: scikit-learn's defaults.
_DEFAULTS: dict[str, Any] = {"alpha": 1e-4, "batch_size": 200, "learning_rate_init": 1e-3, "max_iter": 200}


def _has_minibatches(estimator: Any) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError('partial_fit needs the solver "auto", "adam" or "sgd"')
    return True


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden_layer_sizes: Any = (50,),
        activation: str = "tanh",
        *,
        solver: str = "auto",
        alpha: float | str = "auto",
        batch_size: int | str = "auto",
        learning_rate_init: float | str = "auto",
        max_iter: int | str = "auto",
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes, self.activation = hidden_layer_sizes, activation
        self.solver, self.alpha = solver, alpha
        self.batch_size, self.learning_rate_init = batch_size, learning_rate_init
        self.max_iter, self.random_state = max_iter, random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def _given(self) -> dict[str, Any]:
        """The settings that are not "auto", checked."""
        _checks.choice("solver", self.solver, ("auto", "adam", "sgd", "lbfgs"))
        checks: dict[str, Any] = {
            "alpha": lambda name, value: _checks.real_number(name, value, least=0),
            "batch_size": _checks.whole_number,
            "learning_rate_init": _checks.positive_number,
            "max_iter": _checks.whole_number,
        }
        return {name: check(name, value) for name, check in checks.items() if (value := getattr(self, name)) != "auto"}

    def _train(self, x: np.ndarray, y: np.ndarray, weights: Any, outputs: int, output: str, partial: bool) -> Self:
        given, continues = self._given(), partial and self.__sklearn_is_fitted__()
        random, is_automatic = check_random_state(self.random_state), self.solver == "auto" and not partial
        if weights is not None:
            weights = _check_sample_weight(weights, x, dtype=np.float64, ensure_non_negative=True)
        if is_automatic:
            seed = _seed(random)
            network = Network(x.shape[1], self._layers(x, outputs, output), dtype=x.dtype, seed=seed)
            history = fit_by(lambda data: _recipe(data, given), network, x, y, weights, seed=seed, progress=False)
        else:
            if continues:
                network = self.network_
            else:
                network = _drawn_network(x, self._layers(x, outputs, output), self.activation, random)
            settings = _DEFAULTS | given
            trainer = _trainer(network, self.solver, settings, len(x), weights, _seed(random))
            if continues and self.solver == self._solver_of_trainer:
                trainer._learning.restore(*self._trainer._learning.contents())
            epochs = 1 if partial else settings["max_iter"]
            history = trainer.fit(x, y, sample_weight=weights, epochs=epochs, progress=False)
        self._keep(history, continues)
        return self

    def _layers(self, x: np.ndarray, outputs: int, output: str) -> list[Dense]:
        hidden = self.hidden_layer_sizes
        sizes = [x.shape[1], *(hidden if np.iterable(hidden) else [hidden]), outputs]
        activation = "sigmoid" if self.activation == "logistic" else self.activation
        return dense_layers(sizes, activation, output)

    def _keep(self, history: History, continues: bool) -> None:
        self.history_ = history
        self.network_: Network = history.trainer.network
        self.loss_curve_: list[float] = (self.loss_curve_ if continues else []) + history.loss
        self.loss_, self.n_iter_ = history.loss[-1], len(self.loss_curve_)
        # partial_fit goes on with this trainer's moments, unless its schedule has run out.
        self._trainer: Trainer = history.trainer
        self._solver_of_trainer: str | None = None if history.choices else self.solver

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.network_.predict(validate_data(self, x, dtype=_DTYPES, reset=False))


def _seed(random: np.random.RandomState) -> int:
    return int(random.randint(2**31 - 1))


def _drawn_network(x: np.ndarray, layers: list[Dense], activation: str, random: np.random.RandomState) -> Network:
    """As scikit-learn does, since where a short run ends depends much on where it starts."""
    network = network_of_zeros(x.shape[1], layers, "all", x.dtype)
    gain = 2 if activation in ("logistic", "sigmoid") else 6
    for index in range(len(layers)):
        units, inputs = network._plan.arrays[f"{index}.weight"].shape
        bound = np.sqrt(gain / (inputs + units))
        weight, bias = random.uniform(-bound, bound, (inputs, units)), random.uniform(-bound, bound, units)
        network.set_weights({f"{index}.weight": weight.T, f"{index}.bias": bias})
    return network


def _loss_ratio(network: Network) -> float:
    """scikit-learn's loss over fastbp's: it sums over the outputs, and halves a square."""
    ratios = {"identity": network.outputs / 2, "sigmoid": network.outputs, "softmax": 1}
    return ratios[str(last_activation(network.layers[-1]))]


def _l2(alpha: float, network: Network, batch_size: int | None, rows: int, weights: Any) -> float:
    """scikit-learn adds alpha/2 · Σw² to a batch's summed loss."""
    batch_weight = min(batch_size or rows, rows) * (1.0 if weights is None else float(weights.mean()))
    return alpha / (2 * batch_weight * _loss_ratio(network))


def _recipe(data: Data, given: dict[str, Any]) -> Recipe:
    """That of `fastbp.fit`, but for the settings that were given."""
    batch_size, rate = given.get("batch_size"), given.get("learning_rate_init")
    recipe = minibatch_recipe(data, batch_size, rate) if batch_size or rate else choose_recipe(data)
    if "alpha" in given:
        recipe = replace(recipe, l2=_l2(given["alpha"], data.network, recipe.batch_size, data.items, data.part.weights))
    return replace(recipe, epochs=given.get("max_iter", recipe.epochs))


def _trainer(network: Network, solver: str, settings: dict[str, Any], rows: int, weights: Any, seed: int) -> Trainer:
    rate, batch_size = settings["learning_rate_init"], settings["batch_size"]
    optimizer: Optimizer = Adam(rate)
    if solver == "sgd":
        optimizer = SGD(rate * _loss_ratio(network), momentum=0.9, nesterov=True)
    elif solver == "lbfgs":
        optimizer, batch_size = LBFGS(), None
    loss = _LOSSES[str(last_activation(network.layers[-1]))]
    l2 = _l2(settings["alpha"], network, batch_size, rows, weights)
    return Trainer(network, loss=loss, optimizer=optimizer, batch_size=batch_size, l2=l2, seed=seed)


class Regressor(RegressorMixin, _Estimator):
    """A multilayer perceptron for one or several real targets.

    With `solver="auto"` it standardizes the data, and `fastbp.fit` chooses whatever is left as "auto".
    With "adam", "sgd" or "lbfgs" it trains as `MLPRegressor` does, and "auto" is that class's default.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network."""
        return self._fit(X, y, sample_weight, partial=False)

    @available_if(_has_minibatches)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on this data. It never sets the scaling."""
        return self._fit(X, y, sample_weight, partial=True)

    def _fit(self, x: Any, y: Any, weights: Any, partial: bool) -> Self:
        is_new = not (partial and self.__sklearn_is_fitted__())
        x, y = validate_data(self, x, y, dtype=_DTYPES, multi_output=True, y_numeric=True, reset=is_new)
        y = y.reshape(len(y), -1)
        return self._train(x, y, weights, y.shape[1], "identity", partial)

    def predict(self, X: Any) -> np.ndarray:
        """Shaped (n,) for one target, and (n, targets) for several."""
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs


class Classifier(ClassifierMixin, _Estimator):
    """A multilayer perceptron for labels of any type, or for a table of 0 and 1 with a column for each label.

    With `solver="auto"` it standardizes the inputs, and `fastbp.fit` chooses whatever is left as "auto".
    With "adam", "sgd" or "lbfgs" it trains as `MLPClassifier` does, and "auto" is that class's default.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new network."""
        return self._fit(X, y, sample_weight, None, partial=False)

    @available_if(_has_minibatches)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch, on this data. The first call needs `classes`. It never sets the scaling."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit")
        return self._fit(X, y, sample_weight, classes, partial=True)

    def _fit(self, x: Any, y: Any, weights: Any, classes: Any, partial: bool) -> Self:
        is_new = not (partial and self.__sklearn_is_fitted__())
        x, y = validate_data(self, x, y, dtype=_DTYPES, multi_output=True, reset=is_new)
        y = y.toarray() if hasattr(y, "toarray") else y
        check_classification_targets(y)
        is_multilabel = y.ndim == 2 and type_of_target(y) == "multilabel-indicator"
        y = y if is_multilabel else column_or_1d(y, warn=True)
        classes = self.classes_ if classes is None and not is_new else unique_labels(y if classes is None else classes)
        if not is_new and not (np.array_equal(classes, self.classes_) and is_multilabel == self._is_multilabel):
            raise ValueError(f"the classes must stay as they were in the first call: {self.classes_}")
        if not is_multilabel:
            if not (known := np.isin(y, classes)).all():
                raise ValueError(f"y has labels that are not in classes: {np.unique(y[~known])}")
            y = np.searchsorted(classes, y)
        if len(classes) == 2 and not is_multilabel:
            self._train(x, y, weights, 1, "sigmoid", partial)
        else:
            self._train(x, y, weights, len(classes), "sigmoid" if is_multilabel else "softmax", partial)
        self.classes_: np.ndarray = classes
        self._is_multilabel: bool = is_multilabel
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        outputs = self._outputs(X)
        return outputs if outputs.shape[1] == len(self.classes_) else np.hstack([1 - outputs, outputs])

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        return (probabilities > 0.5).astype(int) if self._is_multilabel else self.classes_[probabilities.argmax(1)]

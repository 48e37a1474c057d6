"""`from_sklearn`, against scikit-learn's own predictions."""

import numpy as np
import pytest

import fastbp as fb

from .helpers import DTYPES, TOLERANCE, assert_close

neural_network = pytest.importorskip("sklearn.neural_network")
MLPClassifier, MLPRegressor = neural_network.MLPClassifier, neural_network.MLPRegressor
pytestmark = pytest.mark.filterwarnings("ignore:.*Maximum iterations")

X = np.random.default_rng(0).normal(size=(40, 3))
QUICK = {"max_iter": 3, "random_state": 0}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
@pytest.mark.parametrize(("hidden", "outputs"), [((5, 4), 1), (6, 2), ((), 2)])
def test_regressor(hidden, outputs, activation, dtype):
    x = X.astype(dtype)
    mlp = MLPRegressor(hidden_layer_sizes=hidden, activation=activation, **QUICK).fit(x, x[:, :outputs].squeeze())
    net = fb.from_sklearn(mlp)
    assert net.dtype == dtype
    assert_close(net.predict(x), mlp.predict(x).reshape(-1, outputs), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("labels", "columns"),
    [(np.array(["a", "b", "c"])[X.argmax(1)], [0, 1, 2]), (X[:, 0] > 0, [1]), (X[:, :2] > 0, [0, 1])],
    ids=["three classes", "two classes", "multilabel"],
)
def test_classifier_gives_probabilities(labels, columns):
    mlp = MLPClassifier((5,), **QUICK).fit(X, labels)
    assert_close(fb.from_sklearn(mlp).predict(X), mlp.predict_proba(X)[:, columns], 1e-12)


def test_refusals():
    pytest.importorskip("sklearn", "1.7")  # for its Poisson loss

    class Doubled(MLPRegressor):
        def predict(self, x):
            return 2 * super().predict(x)

    with pytest.raises(ValueError, match="not fitted"):
        fb.from_sklearn(MLPRegressor())
    with pytest.raises(ValueError, match="poisson"):
        fb.from_sklearn(MLPRegressor(loss="poisson", **QUICK).fit(X, abs(X[:, 0])))
    with pytest.raises(ValueError, match="Doubled: it has its own predict"):
        fb.from_sklearn(Doubled(**QUICK).fit(X, X[:, 0]))
    with pytest.raises(TypeError, match="BernoulliRBM"):
        fb.from_sklearn(neural_network.BernoulliRBM())

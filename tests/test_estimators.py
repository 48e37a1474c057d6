"""The scikit-learn estimators, under scikit-learn's own checks and beside its own MLPs."""

import pickle

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("sklearn")

from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastbp as fb
from fastbp.sklearn import Classifier, Regressor

X = np.random.default_rng(0).normal(size=(120, 3))
VALUES = np.tanh(X[:, 0]) + 0.5 * X[:, 1]
NAMES = np.array(["low", "middle", "high"])[np.digitize(VALUES, [-0.5, 0.5])]


@parametrize_with_checks(
    [Regressor((5,), max_iter=30), Classifier((5,), max_iter=30), Classifier((5,), solver="lbfgs")],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": "folds and batches are random, and rounding differs"
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("solver", "tolerance"), [("sgd", 1e-10), ("adam", 1e-4)])
@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (Regressor, MLPRegressor, VALUES),
        (Regressor, MLPRegressor, X**2),
        (Classifier, MLPClassifier, NAMES),
        (Classifier, MLPClassifier, VALUES > 0),
        (Classifier, MLPClassifier, (X > 0).astype(int)),
    ],
)
def test_settings_mean_what_they_do_in_scikit_learn(ours, theirs, y, solver, tolerance):
    pytest.importorskip("sklearn", "1.7")  # for its sample_weight
    settings = {"hidden_layer_sizes": (4,), "activation": "logistic", "solver": solver, "alpha": 3.0}
    settings |= {"learning_rate_init": 0.05, "max_iter": 8, "random_state": 0}
    weights = 1.0 + np.arange(len(X)) % 3
    model, peer = (kind(**settings).fit(X, y, sample_weight=weights) for kind in (ours, theirs))
    method = "predict" if ours is Regressor else "predict_proba"
    np.testing.assert_allclose(getattr(model, method)(X), getattr(peer, method)(X), atol=tolerance)


def test_the_defaults_are_fb_fit():
    model = Regressor(random_state=0).fit(X * 1000, VALUES * 1e6)
    seed = np.random.RandomState(0).randint(2**31 - 1)
    net = fb.MLP([3, 50, 1], dtype="float64", seed=seed)
    fb.fit(net, X * 1000, VALUES * 1e6, seed=seed)
    assert (net.get_parameters() == model.network_.get_parameters()).all()
    assert model.score(X * 1000, VALUES * 1e6) > 0.999


def test_given_settings_override_the_rules():
    model = Regressor(alpha=0.5, batch_size=10, learning_rate_init=0.003, max_iter=7).fit(X, VALUES)
    trainer = model.history_.trainer
    assert (trainer.l2, trainer.batch_size, trainer.optimizer.lr.peak, model.n_iter_) == (0.05, 10, 0.003, 7)
    assert not model.history_.held_out_loss


def test_pipelines_searches_and_cross_validation():
    pipeline = make_pipeline(StandardScaler(), Regressor((5,), random_state=0))
    search = GridSearchCV(pipeline, {"regressor__alpha": [1e4, 0.01]}, cv=2, n_jobs=2).fit(X, VALUES)
    assert search.best_params_ == {"regressor__alpha": 0.01} and search.best_score_ > 0.98
    assert cross_val_score(Classifier((5,), random_state=0), X, NAMES, cv=2).min() > 0.85


def test_data_frames_and_text_labels():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = Classifier((5,), random_state=0).fit(frame, pd.Series(NAMES, dtype="category"))
    assert [*model.feature_names_in_] == ["a", "b", "c"] and [*model.classes_] == ["high", "low", "middle"]
    assert np.mean(model.predict(frame) == NAMES) > 0.95
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize(("given", "used"), [("float32", "float32"), ("float64", "float64"), ("int64", "float64")])
def test_precision_follows_x(given, used):
    model = Regressor((3,), max_iter=2).fit(X.astype(given), VALUES)
    assert model.network_.dtype == used == model.predict(X.astype(given)).dtype


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_is_one_more_epoch_even_after_pickling(solver):
    settings = {"solver": solver, "batch_size": 16, "random_state": 0}
    whole = Classifier(max_iter=3, **settings).fit(X, NAMES)
    model = Classifier(**settings).partial_fit(X, NAMES, classes=["low", "middle", "high"])
    model = pickle.loads(pickle.dumps(model)).partial_fit(X, NAMES).partial_fit(X, NAMES)
    assert (model.predict_proba(X) == whole.predict_proba(X)).all() and model.loss_curve_ == whole.loss_curve_


def test_partial_fit_goes_on_from_an_automatic_fit():
    model = Regressor((5,), batch_size=16, random_state=0).fit(X, VALUES + 100)
    assert model.partial_fit(X[:1], VALUES[:1] + 100).partial_fit(X, VALUES + 100).score(X, VALUES + 100) > 0.98


def test_partial_fit_keeps_its_classes():
    with pytest.raises(ValueError, match="classes must be passed"):
        Classifier().partial_fit(X, NAMES)
    model = Classifier().partial_fit(X[:1], ["low"], classes=["low", "middle"])
    with pytest.raises(ValueError, match=r"not in classes.*high"):
        model.partial_fit(X, NAMES)
    with pytest.raises(ValueError, match="must stay"):
        model.partial_fit(X, NAMES, classes=NAMES)
    assert not hasattr(Classifier(solver="lbfgs"), "partial_fit")


@pytest.mark.parametrize(
    "setting",
    [{"solver": "newton"}, {"activation": "step"}, {"alpha": -1}, {"batch_size": 0}, {"max_iter": 0.5}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Regressor(**setting).fit(X, VALUES)

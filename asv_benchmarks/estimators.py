"""fastbp's estimators and `fb.fit` beside scikit-learn's MLPs: python -m asv_benchmarks.estimators DATA_FOLDER

The folder holds concrete.csv. Scores are on test rows that neither side saw; times are of `fit`, once warm.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import fastbp as fb
from fastbp.sklearn import Classifier, Regressor

from .compare.tables import figure, print_table, verdict

SAME_SETTINGS = {
    "hidden_layer_sizes": (100,),
    "activation": "relu",
    "solver": "adam",
    "alpha": 1e-4,
    "batch_size": 200,
    "learning_rate_init": 1e-3,
    "max_iter": 200,
}
GRID = {"activation": ["tanh", "relu"], "alpha": [1e-3, 1e-2, 0.1, 1.0, 10.0]}


class Recipe:
    """`fb.fit` on one hidden layer of 50 units, on one thread."""

    def __init__(self, classes, seed):
        self.classes, self.seed = classes, seed

    def fit(self, x, y):
        output = "softmax" if self.classes else "identity"
        self.net = fb.MLP([x.shape[1], 50, self.classes or 1], output=output, seed=self.seed)
        fb.fit(self.net, x, y, seed=self.seed, threads=1, progress=False)

    def predict(self, x):
        return self.net.predict(x).argmax(1) if self.classes else self.net.predict(x)[:, 0]


def grid_search(classes, seed):
    mlp = (MLPClassifier if classes else MLPRegressor)(hidden_layer_sizes=(50,), solver="lbfgs", random_state=seed)
    model = make_pipeline(StandardScaler(), GridSearchCV(mlp, GRID, cv=3))
    return model if classes else TransformedTargetRegressor(model, transformer=StandardScaler())


def splits(x, y, train_rows, count):
    random = np.random.RandomState(1)
    for _ in range(count):
        train, test = np.split(random.permutation(len(x)), [train_rows])
        yield x[train], y[train], x[test], y[test]


def measure(make, cases, classifies):
    """The mean test accuracy or RMSE, and the median seconds. `make` takes a seed."""
    scores, seconds = [], []
    for seed, (x, y, test_x, test_y) in enumerate(cases):
        model, start = make(seed), time.perf_counter()
        model.fit(x, y)
        seconds.append(time.perf_counter() - start)
        predicted = model.predict(test_x)
        scores.append(np.mean(predicted == test_y) if classifies else np.sqrt(np.mean((predicted - test_y) ** 2)))
    return np.mean(scores), np.median(seconds)


def cells(name, ours, theirs, classifies):
    scores = [f"{score:.1%}" if classifies else figure(score) for score, _ in (ours, theirs)]
    return {
        "Data": f"{name}, {'accuracy' if classifies else 'RMSE'}",
        **dict(zip(("fastbp", "scikit-learn"), scores, strict=True)),
        "fastbp, s": figure(ours[1]),
        "scikit-learn, s": figure(theirs[1]),
        "Ratio": f"{figure(theirs[1] / ours[1])}×",
    }


def estimator_rows(concrete, count, same_settings):
    for name, (x, y), share, pair in (
        ("Digits", datasets.load_digits(return_X_y=True), 0.75, (Classifier(), MLPClassifier())),
        ("Concrete", (concrete[:, :-1], concrete[:, -1]), 0.9, (Regressor(), MLPRegressor())),
    ):
        cases, classifies = list(splits(x, y, round(share * len(x)), count)), is_classifier(pair[0])
        if same_settings:
            pair = [model.set_params(**SAME_SETTINGS) for model in pair]
            pair[1].set_params(n_iter_no_change=np.inf)  # so that both run every epoch
        clone(pair[0]).fit(x[:100], y[:100])  # loads the kernels

        def side(model, seed):
            model = clone(model).set_params(random_state=seed)
            return make_pipeline(StandardScaler(), model) if same_settings else model

        ours, theirs = (measure(lambda seed, one=one: side(one, seed), cases, classifies) for one in pair)
        as_good = ours[0] >= theirs[0] if classifies else ours[0] <= theirs[0]
        as_good |= same_settings and np.isclose(ours[0], theirs[0], rtol=0.005 if classifies else 0.02)
        yield cells(name, ours, theirs, classifies) | verdict(
            as_good and (not same_settings or theirs[1] >= 5 * ours[1])
        )


def untuned_kinds():
    """None of these was used in settling `fb.fit`'s rules. Yields a name, data, the training rows and the classes."""
    random = np.random.default_rng(0)
    yield "Diabetes", datasets.load_diabetes(return_X_y=True), 330, 0
    yield "Friedman 1", datasets.make_friedman1(2500, noise=1.0, random_state=0), 500, 0
    yield "Friedman 2", datasets.make_friedman2(2200, noise=125.0, random_state=0), 200, 0
    yield "Friedman 3", datasets.make_friedman3(2200, noise=0.1, random_state=0), 200, 0
    yield "Friedman 1, 50 noisy rows", datasets.make_friedman1(2050, noise=3.0, random_state=1), 50, 0
    yield "Pure noise", (random.normal(size=(2200, 10)), random.normal(size=2200)), 200, 0
    yield "Iris", datasets.load_iris(return_X_y=True), 100, 3
    yield "Wine", datasets.load_wine(return_X_y=True), 120, 3
    yield "Breast cancer", datasets.load_breast_cancer(return_X_y=True), 400, 2
    yield "Digits", datasets.load_digits(return_X_y=True), 900, 10
    yield "Two moons", datasets.make_moons(2200, noise=0.3, random_state=0), 200, 2


def recipe_rows(count):
    for name, (x, y), train_rows, classes in untuned_kinds():
        cases = list(splits(x, y, train_rows, count))
        Recipe(classes, 0).fit(x[:20], y[:20])  # loads the kernels
        sides = [
            measure(lambda seed, make=make, classes=classes: make(classes, seed), cases, classes)
            for make in (Recipe, grid_search)
        ]
        yield cells(name, *sides, classes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_folder", type=Path)
    parser.add_argument("--splits", type=int, default=3, help="random splits of each data set")
    arguments = parser.parse_args()
    concrete = np.loadtxt(arguments.data_folder / "concrete.csv", delimiter=",", skiprows=1)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for title, same in (("The same settings, on standardized inputs", True), ("Each side's defaults", False)):
        print_table(title, estimator_rows(concrete, arguments.splits, same))
    with threadpool_limits(1):
        print_table("`fb.fit` and a grid-searched MLP, on one core", recipe_rows(arguments.splits))


if __name__ == "__main__":
    main()

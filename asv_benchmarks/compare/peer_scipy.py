"""SciPy's optimisers, stopped at a given loss: L-BFGS through scikit-learn, and `least_squares` on a JAX Jacobian."""

import copy
import warnings

import numpy as np
from scipy.optimize import least_squares
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from ..benchmarks.workloads import MOST_ITERATIONS
from . import peer_jax, peer_sklearn

# MINPACK's Levenberg-Marquardt and SciPy's default method, with each way of damping. Which is fastest varies.
VARIANTS = [{"method": method, "x_scale": scale} for method in ("lm", "trf") for scale in (1.0, "jac")]


class _Reached(Exception):
    """Carries the loss out of an optimiser, as neither has a rule for stopping at one."""


def _until_reached(optimise):
    def run():
        try:
            return optimise()
        except _Reached as reached:
            return reached.args[0]

    return run


def lbfgs(case, goal):
    class Stopping(MLPRegressor):
        def _loss_grad_lbfgs(self, *arguments):
            half_loss, gradient = super()._loss_grad_lbfgs(*arguments)
            if 2 * half_loss <= goal:
                raise _Reached(2 * half_loss)
            return half_loss, gradient

    x, y = case.data()
    y = y[:, 0] if y.shape[1] == 1 else y
    model = Stopping(hidden_layer_sizes=case.sizes[1:-1], activation=case.kind, solver="lbfgs", alpha=0, tol=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        peer_sklearn.take_weights(model.set_params(max_iter=1).fit(x, y), case)
    model.set_params(max_iter=MOST_ITERATIONS, warm_start=True)
    return _until_reached(lambda: 2 * copy.deepcopy(model).fit(x, y).loss_)


def levenberg_marquardt(case, goal, variant):
    start, residuals, jacobian = peer_jax.least_squares_problem(case)

    def checked_residuals(parameters):
        values = np.asarray(residuals(parameters))
        if (loss := values @ values / len(values)) <= goal:
            raise _Reached(loss)
        return values

    options = {"jac": lambda parameters: np.array(jacobian(parameters)), "max_nfev": MOST_ITERATIONS, **variant}
    return _until_reached(lambda: np.mean(least_squares(checked_residuals, start, **options).fun ** 2))

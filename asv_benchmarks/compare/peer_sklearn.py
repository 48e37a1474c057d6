"""scikit-learn's MLP, which has dense layers only."""

from sklearn.neural_network import MLPRegressor

from .layout import split_weights


def take_weights(model, case):
    model.coefs_, model.intercepts_ = map(list, zip(*split_weights(case)[1], strict=True))


def fit(case):
    x, y = case.data()
    model = MLPRegressor(
        hidden_layer_sizes=case.sizes[1:-1],
        activation=case.kind,
        alpha=0,
        batch_size=case.batch,
        shuffle=False,
    )
    # It takes no initial weights: let it build itself, then replace them and forget Adam's moments.
    model.partial_fit(x[: case.batch], y[: case.batch])
    take_weights(model, case)
    del model._optimizer
    return lambda: 2 * model.partial_fit(x, y).loss_  # its loss has a factor of ½

"""Optimisers. `step(parameters, gradient, update)` returns the new parameters; updates count from 0."""

import numpy as np


class Cosine:
    def __init__(self, peak, updates, warmup=0):
        self.peak, self.updates, self.warmup = peak, updates, warmup

    def __call__(self, update):
        if update < self.warmup:
            return self.peak * (update + 1) / self.warmup
        return self.peak * (1 + np.cos(np.pi * (update - self.warmup) / (self.updates - self.warmup))) / 2


def rate(lr, update):
    return lr(update) if callable(lr) else lr


class SGD:
    def __init__(self, lr=0.01, momentum=0.0, nesterov=False):
        self.lr, self.momentum, self.nesterov = lr, momentum, nesterov
        self.velocity = 0.0

    def step(self, parameters, gradient, update):
        self.velocity = self.momentum * self.velocity + gradient
        direction = gradient + self.momentum * self.velocity if self.nesterov else self.velocity
        return parameters - rate(self.lr, update) * direction


class Adam:
    def __init__(self, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.mean = self.square = 0.0

    def step(self, parameters, gradient, update):
        beta1, beta2 = self.betas
        self.mean = beta1 * self.mean + (1 - beta1) * gradient
        self.square = beta2 * self.square + (1 - beta2) * gradient**2
        mean, square = self.mean / (1 - beta1 ** (update + 1)), self.square / (1 - beta2 ** (update + 1))
        direction = mean / (np.sqrt(square) + self.eps) + self.weight_decay * parameters
        return parameters - rate(self.lr, update) * direction

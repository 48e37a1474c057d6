"""Reaching the optional libraries, and recognising their classes."""

import importlib
from collections.abc import Iterable
from typing import Any


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this conversion needs {package}: pip install {package}") from error


def overridden(instance: object, base: type, methods: Iterable[str]) -> str | None:
    """The first of base's methods that a subclass, or the instance itself, has replaced."""
    for method in methods:
        if method in vars(instance) or getattr(type(instance), method, None) is not getattr(base, method, None):
            return method
    return None

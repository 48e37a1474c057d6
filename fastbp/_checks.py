"""Checks of single settings. Each returns the setting as a plain Python value."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

LARGEST_COUNT = 2**53  # kernels multiply counts by small numbers in 64 bits


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value <= LARGEST_COUNT:
        raise ValueError(f"{name} must be at least {least} and at most 2**53, not {value}")
    return int(value)


def real_number(name: str, value: Any, *, least: float = -math.inf, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    value = float(value)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    if not least <= value < below:
        bound = f"at least {least:g}" if value < least else f"below {below:g}"
        raise ValueError(f"{name} must be {bound}, not {value}")
    return value


def positive_number(name: str, value: Any) -> float:
    number = real_number(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(options)}; not {value!r}")
    return str(value)


def seed(value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
        raise TypeError(f"seed must be a whole number or None, not {value!r}")
    if value is not None and value < 0:
        raise ValueError(f"seed must be at least 0, not {value}")
    return None if value is None else int(value)


def settle(description: object, **settings: Any) -> None:
    """Store checked settings in a frozen dataclass."""
    vars(description).update(settings)

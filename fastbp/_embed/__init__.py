"""Networks and trainers inside other compiled code: the user's `@njit` functions, and C."""

from fastbp._embed import methods as _methods  # noqa: F401  (registers them with Numba)
from fastbp._embed.c_function import CFunction
from fastbp._embed.handles import NETWORK_TYPES, TRAINER_TYPES, Handle, network_handle, trainer_handle

__all__ = ["NETWORK_TYPES", "TRAINER_TYPES", "CFunction", "Handle", "network_handle", "trainer_handle"]

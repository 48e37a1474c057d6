"""The setting `device`. Nothing here imports CUDA until it is asked for."""

import importlib.util
from typing import Any

from fastbp import _checks

_INSTALL = "install it with: pip install 'fastbp[cuda]'"


def why_unavailable() -> Exception | None:
    if importlib.util.find_spec("numba_cuda") is None:
        return ImportError(f'device="cuda" needs the package numba-cuda; {_INSTALL}')
    try:
        from numba import cuda
    except ImportError as error:
        return ImportError(f'device="cuda" needs a working numba-cuda ({error}); {_INSTALL}')
    if not cuda.is_available():
        return RuntimeError(
            'device="cuda" found no usable GPU. It needs an NVIDIA card, its driver, and the CUDA compiler library; '
            f"if that library is missing, {_INSTALL}"
        )
    return None


def checked_device(value: Any) -> str:
    device = _checks.choice("device", value, ("cpu", "cuda"))
    if device == "cuda" and (error := why_unavailable()):
        raise error
    return device

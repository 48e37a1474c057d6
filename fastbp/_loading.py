"""`fastbp.load`."""

import os
from typing import Any

from fastbp import _storage
from fastbp._device import checked_device
from fastbp._network import network_from
from fastbp._trainer import trainer_from


def load(path: str | os.PathLike[str], *, device: str = "cpu") -> Any:
    """The `Network` or `Trainer` that was saved at `path`. A damaged or foreign file is a `ValueError`.

    A file does not record a device: a trainer will train on `device`.
    """
    path, device = os.fspath(path), checked_device(device)
    try:
        contents = _storage.read(path)
        network = network_from(contents)
        return trainer_from(network, contents, device) if "trainer" in contents.header else network
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except MemoryError as error:
        raise ValueError(f"cannot load {path}: it declares sizes that do not fit in memory ({error})") from error
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: its header is malformed ({error!r})") from error

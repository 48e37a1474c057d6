"""The file format, which docs/file-format.md describes: a JSON header, plain arrays and a checksum."""

import dataclasses
import hashlib
import json
import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from fastbp import _bptt, _layers, _optimizers
from fastbp._files import write_atomically

MAGIC, VERSION = b"\x89FASTBP\n", 1
_PREFIX = struct.Struct("<8sIIQ")  # the magic, the version, the header's size and the file's
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_LARGEST_HEADER = 2**24
_DTYPES = {"float32": "<f4", "float64": "<f8"}
_DESCRIPTIONS = {
    kind.__name__: kind
    for kind in (
        *(_layers.Dense, _layers.Elman, _layers.Recurrent, _layers.GRU, _layers.LSTM),
        *(_optimizers.SGD, _optimizers.Adam, _optimizers.Cosine),
        *(_optimizers.LBFGS, _optimizers.LevenbergMarquardt, _optimizers.Kalman),
        *(_bptt.Chunks, _bptt.Sliding, _bptt.Windows),
    )
}


class Contents(NamedTuple):
    header: dict[str, Any]  # numbers, text, lists, dicts and frozen descriptions
    arrays: dict[str, np.ndarray]


def _encode(description: Any) -> dict[str, Any]:
    name, kind = next(entry for entry in _DESCRIPTIONS.items() if isinstance(description, entry[1]))
    return {
        "type": name,
        **{field.name: getattr(description, field.name) for field in dataclasses.fields(kind)},
    }


def _decode(fields: dict[str, Any]) -> Any:
    return _DESCRIPTIONS[fields.pop("type")](**fields) if "type" in fields else fields


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    listed = [[name, array.dtype.name, array.shape] for name, array in contents.arrays.items()]
    header = json.dumps({**contents.header, "arrays": listed}, default=_encode, allow_nan=False).encode()
    parts = [
        header,
        *(array.astype(_DTYPES[array.dtype.name]).tobytes() for array in contents.arrays.values()),
    ]
    parts.insert(0, _PREFIX.pack(MAGIC, VERSION, len(header), _PREFIX.size + sum(map(len, parts)) + _CHECKSUM_SIZE))
    write_atomically(path, [*parts, hashlib.sha256(b"".join(parts)).digest()])


def read(path: str | os.PathLike[str]) -> Contents:
    """Memory grows with the file's real size, whatever it declares."""
    with open(os.fspath(path), "rb") as file:
        prefix = file.read(_PREFIX.size)
        if not prefix.startswith(MAGIC):
            raise ValueError("it is not a fastbp file")
        if len(prefix) < _PREFIX.size:
            raise ValueError("it is truncated")
        _, version, header_size, size = _PREFIX.unpack(prefix)
        if version > VERSION:
            raise ValueError(f"it has format version {version}, newer than this fastbp's {VERSION}; upgrade fastbp")
        if size != (actual := os.fstat(file.fileno()).st_size):
            raise ValueError(f"it is truncated or damaged: it has {actual} bytes but declares {size}")
        stored = memoryview(prefix + file.read())
    if hashlib.sha256(stored[:-_CHECKSUM_SIZE]).digest() != stored[-_CHECKSUM_SIZE:]:
        raise ValueError("it is damaged: its checksum does not match")
    if version < 1 or header_size > _LARGEST_HEADER:
        raise ValueError(f"it declares version {version} and a header of {header_size} bytes")

    body = stored[_PREFIX.size : -_CHECKSUM_SIZE]
    header, rest, arrays = json.loads(bytes(body[:header_size]), object_hook=_decode), body[header_size:], {}
    for name, dtype, shape in header.pop("arrays"):
        if len(shape) > 2 or not all(type(extent) is int and extent >= 0 for extent in shape):
            raise ValueError(f"its array {name!r} has an impossible shape")
        size = math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize
        if size > len(rest):
            raise ValueError(f"its array {name!r} declares more numbers than the file holds")
        arrays[name], rest = np.frombuffer(rest[:size], _DTYPES[dtype]).reshape(shape), rest[size:]
    if len(rest):
        raise ValueError("it holds more bytes than its arrays declare")
    return Contents(header, arrays)

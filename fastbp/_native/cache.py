"""Compiled kernels on disk.

A file's name is a hash of everything that decides its contents, so an entry is never stale and never
rewritten with other code; and it appears whole or not at all, so processes need no locks.
"""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import llvmlite
import numba

from fastbp._files import write_atomically
from fastbp._native import target

_CHECKSUM_SIZE = hashlib.sha256().digest_size


@functools.cache
def source_digest() -> str:
    """Changes whenever any source file of the package does."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    compiler = (numba.__version__, llvmlite.__version__, object.__basicsize__)  # the bridge reads objects
    key = repr((source_digest(), compiler, target.TRIPLE, target.CPU, target.FEATURES, target.SHAPE))
    return Path(numba.config.CACHE_DIR or home, "fastbp", hashlib.sha256(key.encode()).hexdigest()[:24])


def read(symbol: str) -> bytes | None:
    """The entry for a kernel, or None if it is absent or damaged."""
    try:
        stored = (_folder() / symbol).read_bytes()
    except OSError:
        return None
    checksum, entry = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
    return entry if hashlib.sha256(entry).digest() == checksum else None


def write(symbol: str, entry: bytes) -> None:
    """Keep an entry. With nowhere to write, each process compiles for itself."""
    with contextlib.suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        write_atomically(_folder() / symbol, [hashlib.sha256(entry).digest(), entry], durable=False)

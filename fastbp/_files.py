"""Writing a file so that readers see the old one or the new one, never a part."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], parts: Iterable[bytes], *, durable: bool = True) -> None:
    final = Path(os.path.realpath(path))  # write through a link, as open() would
    temporary = final.with_name(f".fastbp-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(final, temporary)
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary.unlink(missing_ok=True)

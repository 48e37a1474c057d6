"""The progress bar."""

import sys
import time
from typing import Any

_QUIET_SECONDS = 2.0


class ProgressBar:
    """Shown if `wanted`; if that is None, on a terminal or in a notebook once the run has lasted a while."""

    def __init__(self, wanted: bool | None, total: int, unit: str) -> None:
        self._wanted, self._total, self._unit = wanted, total, unit
        self._start = time.perf_counter()
        self._bar: Any = None

    def show(self, done: float, loss: float | None = None) -> None:
        if self._wanted is None and time.perf_counter() - self._start > _QUIET_SECONDS:
            self._wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if not self._wanted:
            return
        if self._bar is None:
            from tqdm.auto import tqdm  # slow to import, and most runs are over before they need it

            layout = "{l_bar}{bar}| {n:.1f}/{total} {unit} [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._total, initial=done, unit=self._unit, bar_format=layout)
        if loss is not None:
            self._bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        self._bar.update(min(done, self._total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

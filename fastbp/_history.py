"""`History`: what one call of `fit` did."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """Each finished epoch's losses, and why training stopped. After `fastbp.fit`, also what that chose."""

    trainer: Any = field(repr=False)
    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    stop_reason: str | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    held_out_loss: dict[float, float] = field(default_factory=dict)  # for each l2 that was tried

    def plot(self, ax: Any = None) -> Any:
        """Draw the losses against the epoch, on new axes unless given some, and return the axes."""
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("History.plot needs matplotlib: pip install matplotlib") from error
            ax = pyplot.subplots()[1]
        for label, losses in (("training", self.loss), ("validation", self.validation_loss)):
            if losses:
                ax.plot(range(1, len(losses) + 1), losses, label=label, marker="." if len(losses) < 30 else None)
        ax.set(xlabel="epoch", ylabel=self.trainer.loss)
        if self.loss:
            ax.set_yscale("log" if min(self.loss + self.validation_loss) > 0 else "linear")
            ax.legend()
        return ax

    def __repr__(self) -> str:
        last = "".join(
            f", {name}={losses[-1]:.4g}"
            for name, losses in (("loss", self.loss), ("validation_loss", self.validation_loss))
            if losses
        )
        chosen = "".join(
            f"\n  {name}: {format(value, '.3g') if isinstance(value, float) else value}"
            for name, value in self.choices.items()
        )
        return f"History(epochs={len(self.loss)}{last}, stop_reason={self.stop_reason!r}){chosen}"

"""Draw docs/speed.svg from the training tables of docs/performance.md: `python -m asv_benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "speed.svg"
COLOURS = {"One core": "#2a72b5", "Two cores": "#e69f00"}  # by the caption of each table
BAR = 0.4  # of the distance between networks
STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fastbp",  # the same element ids on every run
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "figure.constrained_layout.w_pad": 0.12,
    "figure.constrained_layout.h_pad": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "ytick.left": False,
}


def training_ratios(page):
    """For each caption, each network's ratio as the page writes it, such as "9.40×"."""
    section = page.partition("\n## Training\n")[2].partition("\n## ")[0]
    ratios = {}
    for caption in COLOURS:
        table = re.search(rf"{caption}:\n\n((?:\|.*\n)+)", section)
        if not table:
            raise ValueError(f"the Training section has no table after '{caption}:'")
        heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[1].splitlines())
        ratios[caption] = {row[0]: row[heading.index("Ratio")] for row in rows}
    if len({tuple(table) for table in ratios.values()}) != 1:
        raise ValueError("the training tables must list the same networks in the same order")
    return ratios


def draw(ratios, path):
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **STYLE}):
        # An opaque background keeps the text legible on a dark page too.
        figure = Figure(figsize=(8, 6), facecolor="white", layout="constrained")
        axes = figure.subplots()
        for offset, (caption, table) in zip((-BAR / 2, BAR / 2), ratios.items(), strict=True):
            places, labels = np.arange(len(table)), list(table.values())
            lengths = [float(label.removesuffix("×")) for label in labels]
            bars = axes.barh(places + offset, lengths, BAR, color=COLOURS[caption], label=caption)
            axes.bar_label(bars, labels, padding=3, fontsize=8.5)
        axes.axvline(1, color="black", linewidth=1, linestyle="--", label="1×: the fastest peer")
        axes.set_yticks(places, list(table))
        axes.set_ylim(len(table) - 0.4, -0.6)
        axes.margins(x=0.09)
        axes.set_xlabel("Fastest peer's time ÷ fastbp's time")
        figure.suptitle("Training speed beside the fastest of JAX, PyTorch and scikit-learn")
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(training_ratios(PAGE.read_text(encoding="utf-8")), CHART)

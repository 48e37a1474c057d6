"""Print fastbp's accuracy on measured data beside published figures, as a Markdown table.

The folder holds these files, each with a heading:
  concrete.csv         I-C. Yeh, 1998; UCI. The last column is the target.
  yacht.csv            J. Gerritsma, R. Onnink and A. Versluis, 1981; UCI. Likewise.
  japanese_vowels.csv  M. Kudo, J. Toyama and M. Shimbo, 1999; UCI. Columns: split, seq, t, speaker, c1 to c12.
  cascaded_tanks.csv   M. Schoukens and co-authors, nonlinearbenchmark.org. See examples/cascaded_tanks.py.
  silverbox.csv        T. Wigren and J. Schoukens, ECC 2013. See examples/silverbox.py.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastbp as fb
from examples import cascaded_tanks, silverbox

from .compare.tables import figure, print_table, verdict

SEEDS = range(5)
SPLITS = 20
SOURCES = """
Published figures: the results table of yaringal/DropoutUncertaintyExps (concrete, yacht); Kudo et al., and Tóth,
Oberhauser and Szabó, arXiv 2311.12214 (vowels; read second-hand); Champneys, Beintema, Tóth, Schoukens and Rogers,
arXiv 2405.10779 (tanks, Silverbox)."""


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


# Each experiment yields, for each seed, its scores and the seconds that one model took to train.


def regression(path):
    """The mean RMSE over the customary random splits, each with a tenth of the rows held out."""
    table, random = np.loadtxt(path, delimiter=",", skiprows=1), np.random.RandomState(1)
    splits = [np.split(table[random.permutation(len(table))], [round(0.9 * len(table))]) for _ in range(SPLITS)]
    for seed in SEEDS:
        results = []
        for number, (train, test) in enumerate(splits, seed * SPLITS):
            net = fb.MLP([table.shape[1] - 1, 50, 1], seed=number)
            _, seconds = timed(fb.fit, net, train[:, :-1], train[:, -1], seed=number, progress=False)
            results.append((np.sqrt(np.mean((net.predict(test[:, :-1])[:, 0] - test[:, -1]) ** 2)), seconds))
        error, seconds = np.mean(results, axis=0)
        yield [error], seconds


def vowels(path):
    table = np.loadtxt(path, delimiter=",", skiprows=1, dtype=str)

    def read(split):
        frames = table[table[:, 0] == split, 2:].astype(float)
        sequences = np.split(frames, np.flatnonzero(frames[:, 0] == 0)[1:])
        return [sequence[:, 2:] for sequence in sequences], np.array([int(s[0, 1]) - 1 for s in sequences])

    train, (x, speakers) = read("train"), read("test")
    for seed in SEEDS:
        net = fb.Network(12, [fb.LSTM(32), fb.Dense(9, "softmax")], readout="last", seed=seed)
        _, seconds = timed(fb.fit, net, *train, seed=seed, progress=False)
        yield [100 * np.mean(net.predict(x).argmax(axis=1) == speakers)], seconds


def tanks(path):
    training, test = cascaded_tanks.read(path)
    for seed in SEEDS:
        nets, seconds = timed(cascaded_tanks.train, *training, range(8 * seed, 8 * seed + 8))
        yield [cascaded_tanks.free_run_error(nets, *test)], seconds


def silverbox_lagged(path):
    training, tests = silverbox.read(path)
    for seed in SEEDS:
        model, seconds = timed(silverbox.train, *training, seed)
        yield [silverbox.free_run_error(model, *record) for record in tests.values()], seconds


def silverbox_lstm(path):
    """The settings were chosen on the last fifth of the training record."""
    (u, y), tests = silverbox.read(path)
    length, washout, batch, epochs = 400, 100, 4, 300
    rate = fb.Cosine(0.01, epochs * math.ceil(len(u) / (batch * (length - washout))), warmup=100)
    settings = {"optimizer": fb.Adam(rate), "batch_size": batch, "bptt": fb.Windows(length), "washout": washout}
    for seed in SEEDS:
        net = fb.Network(1, [fb.LSTM(32), fb.Dense(1)], seed=seed).standardize(u, y)
        _, seconds = timed(fb.Trainer(net, **settings, clip=1.0, seed=seed).fit, u, y, epochs=epochs, progress=False)
        yield [silverbox.millivolts_off(net.predict(u)[:, 0], y) for u, y in tests.values()], seconds


class Row(NamedTuple):
    data: str
    model: str
    file: str
    experiment: Callable
    published: str
    targets: tuple[float, ...]  # for the first scores
    seconds: float = math.inf
    higher_is_better: bool = False


_SILVERBOX, _SILVERBOX_PUBLISHED = "Silverbox, free-run RMSE in mV", "LSTM: 1.50 / 2.68 / 0.96"
ROWS = [
    Row("Concrete, RMSE", "fb.fit, MLP 50", "concrete.csv", regression, "4.82", (4.9,)),
    Row("Yacht, RMSE", "fb.fit, MLP 50", "yacht.csv", regression, "0.67", (0.45,)),
    Row("Japanese Vowels, % right", "fb.fit, LSTM 32", "japanese_vowels.csv", vowels, "96.2 to 98.6", (97,), 0.3, True),
    Row("Cascaded Tanks, free-run RMSE in V", "8 of GRU 4", "cascaded_tanks.csv", tanks, "GRU: 0.396", (0.33,), 2),
    Row(_SILVERBOX, "6-10-1 on lags", "silverbox.csv", silverbox_lagged, _SILVERBOX_PUBLISHED, (0.35, 0.6, 0.35)),
    Row(_SILVERBOX, "LSTM 32", "silverbox.csv", silverbox_lstm, _SILVERBOX_PUBLISHED, (1.1,)),
]


def measure(row, folder):
    scores, times = zip(*row.experiment(folder / row.file), strict=True)
    medians, seconds, first = np.median(scores, axis=0), np.median(times), [score[0] for score in scores]
    margins = medians[: len(row.targets)] - row.targets
    is_accurate = all(margins >= 0 if row.higher_is_better else margins <= 0)
    return {
        "Data": row.data,
        "Model": row.model,
        "Published": row.published,
        "fastbp": " / ".join(map(figure, medians)),
        "Range of the first": f"{figure(min(first))} to {figure(max(first))}",
        "Seconds to train": figure(seconds),
        "Target": " / ".join(map(str, row.targets)) + (f" in {row.seconds} s" if row.seconds < math.inf else ""),
        **verdict(is_accurate and seconds <= row.seconds),
    }


def main():
    parser = argparse.ArgumentParser(
        "python -m asv_benchmarks.real_data", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose data or model contains TEXT")
    args = parser.parse_args()
    rows = [row for row in ROWS if args.only.lower() in f"{row.data}, {row.model}".lower()]
    if not rows:
        parser.error(f"no row contains {args.only!r}")
    if missing := sorted({row.file for row in rows if not (args.folder / row.file).is_file()}):
        parser.error(f"{args.folder} lacks {', '.join(missing)}")
    print_table(f"Measured data: the median of {len(SEEDS)} seeds", (measure(row, args.folder) for row in rows))
    print(SOURCES)


if __name__ == "__main__":
    main()

"""Print fastbp's speed beside its peers', as Markdown tables. Needs Linux and the `benchmark` extra."""

import argparse
import os
import subprocess
import sys
from functools import partial

SECTIONS = ("training", "calls", "predict", "population", "optimizers", "startup", "busy", "sweep")

# These would hold OpenBLAS to older kernels, or a library to another number of threads.
DROPPED_VARIABLES = {
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.compare", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"{', '.join(SECTIONS)}; default: all")
    parser.add_argument("--cores", type=int, choices=(1, 2), help="default: one, then two")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose name contains TEXT")
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's cases; default: 0")
    parser.add_argument("--cases", type=int, default=40, help="in the sweep; default: 40")
    args = parser.parse_args()
    for section in args.sections:
        if section not in SECTIONS:
            parser.error(f"there is no section {section!r}; choose from {', '.join(SECTIONS)}")
    if args.seed < 0 or args.cases < 1:
        parser.error("--seed must be at least 0, and --cases at least 1")
    available = sorted(os.sched_getaffinity(0))
    if args.cores and args.cores > len(available):
        parser.error(f"this process may use only {len(available)} core")

    # Libraries size their thread pools as they load, so the affinity is set before the child starts.
    environment = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
    arguments = [args.only, str(args.seed), str(args.cases), *(args.sections or SECTIONS)]
    command = [sys.executable, "-u", "-m", f"{__package__}.sections", *arguments]
    for cores in [args.cores] if args.cores else (1, 2)[: len(available)]:
        pin = partial(os.sched_setaffinity, 0, available[:cores])
        if status := subprocess.call(command, env=environment, preexec_fn=pin):
            sys.exit(status)


if __name__ == "__main__":
    main()

"""Run random cases of the property test for a long time, and print a small program that repeats each failure.

python tools/soak.py --minutes 30 --seed 1000
"""

import argparse
import faulthandler
import itertools
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from properties.cases import draw_case
from properties.shrink import as_program, shrink, signature
from properties.trial import run_case

SHARES = {"numpy": 10, "llvm": 9, "cuda": 3, "opencl": 1}  # of the cases; an OpenCL case takes far longer
LARGE_SHARE = 0.04
TEAMS = (None, None, None, 4, 32, 64)  # the loops of a CPU, or of a GPU with teams of that many threads


def soak(first_seed: int, minutes: float, backends: list[str], shrink_seconds: float, verbose: bool) -> Counter[str]:
    tally: Counter[str] = Counter()
    seen = set()
    deadline = time.monotonic() + 60 * minutes
    for seed in itertools.count(first_seed):
        rng = random.Random(f"soak {seed}")
        backend, large = rng.choices(backends, [SHARES[name] for name in backends])[0], rng.random() < LARGE_SHARE
        team = None if backend in ("llvm", "cuda") else rng.choice(TEAMS)
        case, title = draw_case(seed, backend, large, team), f"draw_case({seed}, {backend!r}, {large=}, {team=})"
        if verbose:
            print(title, flush=True)
        tally.update(["cases", f"{backend} cases", *["large cases"] * large])
        try:
            tally += run_case(case)
        except Exception as error:
            tally["failures"] += 1
            print(f"\n# FAILED: {title}: {error!r}", flush=True)
            smallest, its_error = shrink(case, error, 0 if signature(error) in seen else shrink_seconds)
            seen.add(signature(error))
            print(as_program(smallest))
            print("".join(traceback.format_exception(its_error, limit=-3)), flush=True)
        if time.monotonic() >= deadline:
            break
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="how long to run; 0 runs one case")
    parser.add_argument("--seed", type=int, default=1000, help="of the first case; the others count up from it")
    parser.add_argument("--backends", nargs="+", choices=list(SHARES), default=list(SHARES))
    parser.add_argument("--shrink-seconds", type=float, default=20, help="to spend on each new kind of failure")
    parser.add_argument("--verbose", action="store_true", help="name each case first, to find one that crashes")
    arguments = parser.parse_args()
    if arguments.seed < 0:
        parser.error("--seed must be 0 or more")
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as cache:  # so that random kernels do not crowd real ones out
        os.environ["FUSEDOPT_CACHE_DIR"] = os.environ["POCL_CACHE_DIR"] = cache
        tally = soak(arguments.seed, arguments.minutes, arguments.backends, arguments.shrink_seconds, arguments.verbose)
    tally["CPU seconds"] = round(time.process_time())
    print(", ".join(f"{count:,} {name}" for name, count in sorted({"failures": 0, **tally}.items())))
    return 1 if tally["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())

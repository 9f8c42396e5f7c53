"""Measures `ft.compare`: its false alarms on correct ports, and its misses and wrong causes on planted mistakes.

python tools/verdicts.py [-v] [PATTERN]      the exit status is 1 if there are any
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pytorch import ports

FAULTS = ("false alarm", "miss", "wrong cause")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for `set/name` of the cases to run"
    )
    parser.add_argument("-v", action="store_true", help="print what compare says of each case")
    options = parser.parse_args()
    pairs = list(ports.catalogue())
    planted = [case for pair in pairs for case in ports.planted_in(pair)]
    sets = {"catalogue": pairs, "ports": ports.PORTS, "mistakes": ports.MISTAKES, "planted": planted}
    tallies = {title: Counter[str]() for title in sets}
    for title, cases in sets.items():
        for case in (case for case in cases if re.search(options.pattern, f"{title}/{case.name}")):
            verdict, said = ports.judge(case)
            tallies[title][verdict] += 1
            print(f"{title}/{case.name}: {verdict}", flush=True)
            if options.v or verdict in FAULTS:
                print(re.sub("(?m)^", "    ", said))
    for title, tally in tallies.items():
        print(f"{title}: {tally.total()} cases", *(f"{count} {verdict}" for verdict, count in tally.items()), sep=", ")
    return int(any(tally[fault] for tally in tallies.values() for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())

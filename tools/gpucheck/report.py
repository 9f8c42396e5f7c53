"""Tests fusedopt on an NVIDIA GPU, and writes all that happens into one report. Fails if any part fails or hangs."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# In seconds. "machine" always runs first, and nothing else does if it fails.
LIMITS = {"machine": 30, "tests": 160, "bits": 100, "checks": 70, "benchmark": 110}
PASSED = "passed"


class Part(NamedTuple):
    name: str
    command: Sequence[str]
    seconds: float


def files_of_gpu_tests() -> list[Path]:
    """Collecting any other file might need a package that is not installed."""
    uses_a_gpu = re.compile(r"^from pytorch\.gpus import|def test_\w+\([^)]*\bgpu\b", re.MULTILINE)
    return [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if uses_a_gpu.search(file.read_text("utf-8"))]


def command_of(name: str, simulated: bool) -> list[str]:
    if name != "tests":
        return [sys.executable, "-m", f"gpucheck.{name}", *["--simulator"] * simulated]
    options = ["-m", "simulated" if simulated else "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", *options, *map(str, files_of_gpu_tests())]


@contextlib.contextmanager
def environment_of_checkout() -> Iterator[dict[str, str]]:
    """In it, Python imports this checkout, whether or not any fusedopt is installed."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "fusedopt").symlink_to(ROOT / "fusedopt")
        Path(scratch, "fusedopt_templates").symlink_to(ROOT / "templates")
        paths = [scratch, str(ROOT / "tools"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
        yield {
            "FUSEDOPT_CACHE_DIR": str(Path(scratch, "kernels")),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",  # so that the last line of a part that hangs names what it was doing
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }


def run_part(part: Part, report: Path, environment: Mapping[str, str]) -> str:
    """Appends its output to the report, and returns how it ended."""
    with report.open("ab") as file:
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "cwd": ROOT, "env": environment}
        process = subprocess.Popen(part.command, start_new_session=True, **options)
    try:
        status = process.wait(part.seconds)
    except subprocess.TimeoutExpired:
        return f"FAILED: stopped at its limit of {part.seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)  # one that is stuck in the driver may never end
    if status < 0:
        return f"FAILED: ended by signal {-status}, {signal.strsignal(-status)}"
    return f"FAILED: exit status {status}" if status else PASSED


def run_all(parts: Sequence[Part], report: Path, environment: Mapping[str, str]) -> bool:
    """Returns whether all passed. The others depend on the first."""

    def write(text: str) -> None:
        with report.open("a", encoding="utf-8") as file:
            print(text, file=file)

    report.write_text(f"# fusedopt's GPU report, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}\n")
    endings, summary = [], []
    for part in parts:
        write(f"\n## {part.name}\n")
        start, can_run = time.monotonic(), not endings or endings[0] == PASSED
        endings.append(run_part(part, report, environment) if can_run else f"not run, as {parts[0].name} failed")
        summary.append(f"{part.name:<10} {time.monotonic() - start:4.0f} s  {endings[-1]}")
        write(f"\n{summary[-1]}")
        print(summary[-1], flush=True)
    write("\n".join(["\n## Summary\n", *summary]))
    return set(endings) == {PASSED}


def main() -> None:
    first, *others = LIMITS
    parser = argparse.ArgumentParser(prog="tools/test-gpu.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(others)}; by default all")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="by default %(default)s")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="for each part, in place of its own")
    parser.add_argument("--simulator", action="store_true", help="use the tests' simulated GPU, at small sizes")
    arguments = parser.parse_args()
    for unknown in set(arguments.parts) - LIMITS.keys():
        parser.error(f"there is no part {unknown!r}. There are: {', '.join(others)}.")
    if arguments.limit is not None and not 0 < arguments.limit < float("inf"):
        parser.error("--limit must be a number of seconds above 0.")
    try:
        arguments.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write {arguments.report} ({error.strerror}). Name another file with --report.")
    names = dict.fromkeys([first, *(arguments.parts or others)])
    parts = [Part(name, command_of(name, arguments.simulator), arguments.limit or LIMITS[name]) for name in names]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C does, it then stops the part too
    with environment_of_checkout() as environment:
        has_passed = run_all(parts, arguments.report, environment)
    print(f"{'All passed' if has_passed else 'Not all passed'}. The report is {arguments.report}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()

"""Counts the instructions of AdamW's loop in NVIDIA's machine code. It needs ptxas and nvdisasm, but no GPU."""

import collections
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fusedopt as fo
from fusedopt.backends.llvm.nvptx import ptx
from fusedopt.inspection.dry import dry_runtime
from fusedopt.inspection.listing import kernels

from .race import Figure

ARCHITECTURE = 90
ROOT = "MUFU.RSQ"  # AdamW takes one root for each element
# The dtypes of the weights and the state, and the most instructions an element that we aim for.
CASES = [
    ("float32", "float32", None),
    ("bfloat16", "bfloat16", None),
    ("bfloat16", "int8", 90),
    ("float32", "int8", None),
    ("float32", "int4", None),
]


def instructions() -> Iterator[Figure]:
    counts = []
    for dtype, state_dtype, goal in CASES:
        work = f"AdamW on sm_{ARCHITECTURE}, {dtype} weights, {state_dtype} state"
        try:
            code, registers = assembled(adamw(dtype, state_dtype))
        except importlib.metadata.PackageNotFoundError as error:
            yield Figure(work, "the limit", None, None, note=str(error))
            continue
        counts.append(per_element(code))
        against, theirs = ("the limit", goal) if goal else ("all in float32", counts[0])
        yield Figure(work, against, counts[-1], theirs, goal and 1, "instructions", f"({registers} registers)")


def adamw(dtype: str, state_dtype: str) -> str:
    """The IR of the pass that updates. 16-bit weights are rounded stochastically."""
    options = {"state_dtype": state_dtype, "rounding": "nearest" if dtype == "float32" else "stochastic"}
    found = kernels(dry_runtime(fo.rules.adamw(), "nvvm", dtype, (1024, 4096), **options))
    return max(found, key=lambda kernel: kernel.bytes_per_element).source


def assembled(source: str, architecture: int = ARCHITECTURE) -> tuple[str, int]:
    """The machine code of some IR, and how many registers it takes."""
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        text.write_text(ptx(source, architecture))
        notes = output_of("ptxas", "-v", f"-arch=sm_{architecture}", text, "-o", binary)
        (registers,) = re.findall(r"Used (\d+) registers", notes)
        return output_of("nvdisasm", "--print-code", binary), int(registers)


def output_of(program: str, *arguments: str | Path) -> str:
    package = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}[program]
    (path,) = (file.locate() for file in importlib.metadata.files(package) or () if file.name == program)
    done = subprocess.run([path, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{program} failed: {done.stderr}")
    return done.stdout + done.stderr


def per_element(code: str) -> float:
    """In the turn that aligned arrays of ordinary numbers take. What a thread does before its loop is not counted."""
    return min(len(turn) / sum(ROOT in text for text in turn) for turn in turns(code, ROOT))


def turns(code: str, opcode: str) -> Iterator[list[str]]:
    """For each loop that has this opcode, the instructions on the shortest way around it that calls no slow routine."""
    texts: list[str] = []
    places = {}
    for label, text in re.findall(r"^(\S+):$|^\s*/\*[0-9a-f]+\*/\s*(.*?)\s*;", code, re.MULTILINE):
        if label:
            places[label] = len(texts)
        else:
            texts.append(text)

    def following(place: int) -> Iterator[int]:
        text = texts[place]
        if branch := re.search(r"\bBRA(?!\.DIV)\b.*`\((.*)\)", text):  # BRA.DIV is for a warp that has split
            yield places[branch[1]]
        if not re.match(r"BRA `|EXIT|RET|CALL", text) and place + 1 < len(texts):
            yield place + 1

    seen: set[int] = set()
    for start in (place for place, text in enumerate(texts) if opcode in text and place not in seen):
        before: dict[int, int] = {}
        pending = collections.deque([start])
        while pending and start not in before:
            place = pending.popleft()
            new = [after for after in following(place) if after not in before]
            before |= dict.fromkeys(new, place)
            pending += new
        if start in before:
            way = [before[start]]
            while way[-1] != start:
                way.append(before[way[-1]])
            seen.update(way)
            yield [texts[place] for place in reversed(way)]

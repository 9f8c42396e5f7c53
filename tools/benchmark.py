"""Measures every speed and memory goal beside fusedopt's peers, and marks each as met or missed.

    python tools/benchmark.py                 # everything
    python tools/benchmark.py adamw sparse    # some sections

Run it on Linux, with nothing else running. docs/performance.md gives the method.
"""

import argparse
import dataclasses
import json
from pathlib import Path

from bench import (
    adapter,
    catalogue,
    changing,
    cuda,
    dense,
    machine_code,
    matrices,
    memory,
    offload,
    portable,
    report,
    sharded,
    sparse,
    splatting,
    stacked,
    sweep,
    training,
)
from bench.isolation import isolated

AVX2 = {"FUSEDOPT_CPU_FEATURES": "avx2,f16c", "ATEN_CPU_CAPABILITY": "avx2", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2"}
UNPOOLED = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or freed arrays would count as memory in use

SECTIONS = {
    "adamw": (dense.adamw, {}),
    "monitor": (dense.monitor, {}),
    "first-step": (dense.first_step, {}),
    "command": (dense.command, {"environment": {"PYTHONDONTWRITEBYTECODE": ""}}),  # an installed copy has bytecode
    "memory": (memory.memory, {"environment": UNPOOLED}),
    "training": (training.training, {"environment": UNPOOLED}),
    "training-torchao": (training.against_torchao, {"environment": UNPOOLED}),
    "opencl": (dense.opencl, {"environment": {"POCL_AFFINITY": "1"}}),  # or its threads may share a core
    "cuda": (cuda.cuda, {}),
    "cuda-instructions": (machine_code.instructions, {}),
    "rules": (catalogue.one_pass, {}),
    "torch-rules": (catalogue.against_torch, {}),
    "other-rules": (catalogue.against_others, {}),
    "sparse": (sparse.sparse, {}),
    "splatting": (splatting.splatting, {}),
    "bound": (sparse.bound, {}),
    "hogwild": (sparse.hogwild, {}),
    "formats": (dense.formats, {}),
    "adapter": (adapter.adapter, {}),
    "changing": (changing.changing, {}),
    "offload": (offload.offload, {}),
    "stacked": (stacked.stacked, {}),
    "torch-back-end": (portable.speed, {}),
    "torch-back-end-memory": (portable.memory, {"environment": UNPOOLED}),
    "muon": (matrices.muon, {}),
    "soap": (matrices.soap, {}),
    "psgd": (matrices.psgd, {}),
    "dion2": (matrices.dion2, {}),
    "many-shapes": (matrices.many_shapes, {}),
    "heavyball": (matrices.against_heavyball, {}),
    "sharded": (sharded.sharded, {}),
    "sweep": (sweep.sweep, {}),
    "sweep-one-thread": (sweep.sweep, {"one_cpu": True}),
    "sweep-avx2": (sweep.sweep, {"environment": AVX2}),
    "rules-avx2": (catalogue.one_pass, {"environment": AVX2}),
    "formats-avx2": (dense.formats, {"environment": AVX2}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--json", type=Path, help="write the figures here, keeping those of other sections")
    parser.add_argument("--chart", type=Path, help="draw the sweep, as an .svg file")
    arguments = parser.parse_args()
    for unknown in set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown!r}. There are: {', '.join(SECTIONS)}.")
    results = json.loads(arguments.json.read_bytes()) if arguments.json and arguments.json.exists() else {}
    chosen = arguments.sections or list(SECTIONS)
    if arguments.chart and "sweep" not in [*chosen, *results]:
        parser.error("--chart draws the section sweep, so run that too.")

    for name in chosen:
        section, conditions = SECTIONS[name]
        results[name] = [dataclasses.asdict(figure) for figure in isolated(section, **conditions)]
        print(f"\n## {name}\n\n{report.table(results[name])}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    verdicts = [figure["verdict"] for name in chosen for figure in results[name]]
    print("\n" + ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in ("met", "missed", "cannot run")))
    if not arguments.json:
        print(json.dumps(results))
    if arguments.chart:
        report.chart(results["sweep"], arguments.chart)


if __name__ == "__main__":
    main()

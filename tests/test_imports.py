"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusedopt as fo

SOURCE = Path(fo.__file__).parent
BELOW_THE_RUNTIME = {"language", "formats", "compiler", "codegen", "backends", "cache", "trees"}
MAY_IMPORT = {
    "language": set(),
    "rules": {"language"},
    "formats": {"language"},
    "compiler": {"language", "formats"},
    "cache": set(),
    "trees": set(),
    "codegen": {"language", "formats", "compiler"},
    "backends": {"language", "formats", "compiler", "codegen", "cache"},
    "runtime": BELOW_THE_RUNTIME,
    "transfer": BELOW_THE_RUNTIME | {"runtime"},
    "checkpoint": BELOW_THE_RUNTIME | {"rules", "runtime"},
    "inspection": BELOW_THE_RUNTIME | {"rules", "runtime", "checkpoint", "transfer"},
    "optimizer": BELOW_THE_RUNTIME | {"runtime", "checkpoint", "inspection"},
    "torch": BELOW_THE_RUNTIME | {"rules", "runtime", "checkpoint", "inspection"},
}
ENTRY_POINTS = {"__init__", "__main__", "cli"}


def imports():
    """Each file's path within the package, and the full name of each thing that it imports."""
    for file in SOURCE.rglob("*.py"):
        path = file.relative_to(SOURCE)
        package = ".".join(("fusedopt", *path.parent.parts))
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


def part_of(path):
    return path.parts[0].removesuffix(".py")


def test_each_part_imports_only_those_below_it():
    ours = {(part_of(path), name.split(".")[1]) for path, name in imports() if name.startswith("fusedopt.")}
    assert ("rules", "language") in ours
    assert not [
        (part, other) for part, other in ours if part not in ENTRY_POINTS and other not in {part, *MAY_IMPORT[part]}
    ]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""

    def name_of(path):
        return ".".join(("fusedopt", *path.with_suffix("").parts)).removesuffix(".__init__")

    modules = {name_of(file.relative_to(SOURCE)) for file in SOURCE.rglob("*.py")}
    needs = {module: set() for module in modules}
    for path, name in imports():
        needs[name_of(path)] |= {name} & modules or {name.rpartition(".")[0]} & modules
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("fusedopt.runtime.runtime") < order.index("fusedopt.optimizer")


def test_the_front_doors_and_readers_touch_nothing_private_of_the_runtime():
    def attributes(parts):
        files = [file for file in SOURCE.rglob("*.py") if part_of(file.relative_to(SOURCE)) in parts]
        nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
        return [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]

    doors = {"torch", "optimizer", "cli", "checkpoint", "inspection"}
    private = {node.attr for node in attributes({"runtime"})} - {"_replace"}  # a named tuple's is public
    assert "_prepare" in private
    reached = [ast.unparse(node) for node in attributes(doors) if node.attr in private]
    assert not [
        text for text in reached if re.search("runtime|program|step|tensor|entry|path", text.rpartition(".")[0])
    ]
    assert not [name for path, name in imports() if part_of(path) in doors and re.match(r"fusedopt.*\._[a-z]", name)]


@pytest.mark.parametrize(
    ("library", "home"), [("torch", "torch"), ("pyopencl", "backends/opencl"), ("llvmlite", "backends/llvm")]
)
def test_a_library_is_imported_in_one_folder(library, home):
    importers = {path for path, name in imports() if name.split(".")[0] == library} - {Path("transfer.py")}
    assert importers
    assert not [path for path in importers if not path.is_relative_to(home)]


def test_built_in_rules_use_only_the_public_language():
    used = {name for path, name in imports() if part_of(path) == "rules" and name.startswith("fusedopt.language")}
    assert used
    assert used <= {"fusedopt.language", *(f"fusedopt.language.{name}" for name in fo.language.__all__)}


def test_a_step_on_the_cpu_loads_nothing_slow_that_it_does_not_need():
    program = (
        "import sys, numpy as np, fusedopt as fo\n"
        "fo.Optimizer(np.ones(9), fo.rules.adamw()).step(np.ones(9))\n"
        "print(*sorted({'torch', 'pyopencl', 'llvmlite', 'numpy.ma'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "llvmlite\n"


def test_bfloat16_state_loads_where_nothing_has_imported_ml_dtypes(tmp_path):
    opt = fo.Optimizer(np.ones(9, "f"), fo.rules.sgd(momentum=0.9), state_dtype="bfloat16")
    opt.step(np.full(9, 0.5, "f"))
    opt.save(tmp_path / "state")
    program = (
        "import sys, numpy as np, fusedopt as fo\n"
        "opt = fo.Optimizer(np.ones(9, 'f'), fo.rules.sgd(momentum=0.9))\n"
        "assert 'ml_dtypes' not in sys.modules\n"
        "opt.load('state')\n"
        "print(opt.state['0']['momentum_buffer'][8])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "0.5\n", done.stderr

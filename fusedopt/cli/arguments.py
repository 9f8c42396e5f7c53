"""The command's grammar."""

import argparse
import ast
import re
from collections.abc import Callable
from typing import Any, NoReturn

from .. import __version__
from ..inspection.checking import BACKENDS, DTYPES
from ..inspection.dry import TARGETS
from ..runtime.options import ROUNDINGS, STATE_DTYPES
from . import commands

_EXAMPLES = """\
examples:
  fusedopt emit adamw --target opencl --dtype bfloat16 --set lr=0.1
  fusedopt explain lamb --wrap clip_by_global_norm
  fusedopt check my_rules.py:tiger
  fusedopt compare my_rules.py:my_adam Adam --set lr=0.1"""
_WORDS = {"true": True, "false": False, "none": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fusedopt: error: {message}. See `{self.prog} --help`.\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(
        prog="fusedopt",
        description="See, check and time the kernels that an optimizer rule becomes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=f"fusedopt {__version__}")
    choices = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        own = choices.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        own.set_defaults(run=run)
        return own

    command("list", commands.list_rules, "list the built-in rules and wrappers")

    emit = command("emit", commands.emit, "print the code of a rule's first step")
    _add_rule(emit)
    emit.add_argument("--target", choices=(*TARGETS, "asm"), default="llvm", help="asm is this CPU's (default: llvm)")
    _add_step(emit, None)

    explain = command("explain", commands.explain, "describe a rule's passes, kernels and memory")
    _add_rule(explain)
    explain.add_argument("--target", choices=TARGETS, default="llvm", help="(default: llvm)")
    _add_step(explain, "1024,1024")

    check = command("check", commands.check, "look for mistakes in every branch, and test the kernels against float64")
    _add_rule(check)
    check.add_argument("--backend", choices=BACKENDS, action="append", help="may be repeated (default: all available)")
    check.add_argument("--dtype", choices=DTYPES, action="append", help="may be repeated (default: all)")

    compare = command("compare", commands.compare, "run a rule beside a torch optimizer, and say why they differ")
    _add_rule(compare)
    add = compare.add_argument
    add("peer", metavar="PEER", help="a class of torch.optim, FILE.py:name or module:name")
    add("--peer-set", metavar="NAME=VALUE", type=_setting, action="append", default=[], help="for the peer alone")
    add("--shape", type=_shape, action="append", help="may be repeated (default: two matrices and a vector)")
    add("--steps", type=_count, metavar="N", help="(default: until each branch on the count has been taken)")
    add("--scale", type=float, action="append", metavar="X", help="of the gradients (default: 1, 1e-8 and 1e4)")
    add("--tolerance", type=float, default=1e-9, metavar="X", help="relative to the update (default: 1e-9)")

    bench = command("bench", commands.bench, "time a rule's step, as a share of this machine's memory speed")
    _add_rule(bench)
    bench.add_argument("--backend", "--target", choices=("llvm", "opencl"), default="llvm", help="(default: llvm)")
    _add_step(bench, "4096,4096")
    bench.add_argument("--steps", type=_count, default=30, metavar="N", help="how many to time (default: 30)")
    bench.add_argument("--threads", type=_count, metavar="N", help="of the llvm back end (default: all CPUs)")

    command("devices", commands.devices, "list the CPU and the CUDA and OpenCL devices")

    cache = command("cache", commands.cache, "show or clear the compiled kernels on disk")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), help="(default: show)")
    cache.add_argument("--clear", action="store_true", help="the same as clear")
    return root


def _add_rule(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("rule", metavar="RULE", help="a built-in name, FILE.py:name or module:name")
    add("--wrap", metavar="WRAPPER", action="append", default=[], help="put a wrapper around it; the last is outermost")
    add("--set", metavar="NAME=VALUE", type=_setting, action="append", default=[], help="as in lr=0.1")


def _add_step(command: argparse.ArgumentParser, shape: str | None) -> None:
    add = command.add_argument
    add("--dtype", choices=DTYPES, default="float32", help="of the parameter and its gradient (default: float32)")
    add("--shape", type=_shape, default=shape, help=f"of the parameter (default: {shape or 'one the rule takes'})")
    add("--state-dtype", choices=STATE_DTYPES, help="(default: float32, or float64 for a float64 parameter)")
    add("--rounding", choices=ROUNDINGS, help="of a 16-bit parameter (default: stochastic)")
    add("--zero-grads", action="store_true", help="clear the gradient in the same pass")
    add("--skip-nonfinite", action="store_true", help="skip a step whose gradient has NaN or infinity")


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, as lr=0.1 and betas=0.9,0.99 are")
    if value.lower() in _WORDS:
        return name, _WORDS[value.lower()]
    for read in (float, ast.literal_eval):
        try:
            return name, read(value)
        except (ValueError, SyntaxError):
            continue
    return name, value


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x]\s*|\s+", text.strip("()[], ")) if text.strip("()[] ") else []
    if not all(re.fullmatch(r"[1-9][0-9_]{0,30}", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not sizes of 1 or more, as 768,3072 and 768x3072 are")
    return tuple(map(int, sizes))


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000000")
    return int(text)

"""What each subcommand does."""

import functools
import importlib.util
import inspect
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from .. import cache as kernel_cache
from .. import inspection, rules
from ..backends.llvm.jit import host
from ..backends.llvm.threads import default_threads
from ..inspection.checking import DTYPES, check_showing
from ..inspection.dry import dry_runtime
from ..inspection.emitting import as_one_file
from ..inspection.words import counted, paragraphs, section, size, table
from ..language.errors import RuleError
from ..language.rule import Rule, layers_of, title_of
from ..runtime.runtime import Runtime
from .loading import failure, load_rule
from .peers import arguments_for, load_peer
from .terminal import print_code, progress


def list_rules(options: Namespace) -> None:
    definitions = [getattr(rules, name) for name in rules.__all__]
    lines = table(
        [[own.name, " ".join(inspect.cleandoc(own.__doc__ or "").split("\n\n")[0].split())] for own in definitions]
    )
    plain, wrappers = ([x for x, own in zip(lines, definitions, strict=True) if own.wraps == w] for w in (False, True))
    print(paragraphs(section("Rules:", plain), section("Wrappers:", wrappers)))


def emit(options: Namespace) -> None:
    if options.target == "asm":
        source = "\n".join(str(kernel.assembly) for kernel in inspection.kernels(_planned(options, "llvm")))
    else:
        source = as_one_file(_planned(options, options.target), options.target)
    print_code(source, options.target)


def explain(options: Namespace) -> None:
    print(inspection.explain(_planned(options, options.target)))


def check(options: Namespace) -> int:
    report = check_showing(progress, _rule(options), options.backend, options.dtype or DTYPES)
    print(report)
    return 0 if report.ok else 1


def compare(options: Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise RuntimeError("compare needs PyTorch: pip install 'fusedopt[torch]'")
    from ..torch.compare import SCALES, Difference, compare

    rule, peer = _rule(options), load_peer(options.peer)
    arguments = arguments_for(peer, rule, dict(options.peer_set))
    listed = ", ".join(["params", *(f"{name}={value!r}" for name, value in arguments.items())])
    print(f"rule: {rule!r}\npeer: {getattr(peer, '__name__', options.peer)}({listed})\n")
    make = functools.partial(peer, **arguments)
    run = {"steps": options.steps, "shapes": options.shape, "scales": options.scale or SCALES}
    try:
        agreement = compare(rule, make, tolerance=options.tolerance, **run)
    except Difference as difference:
        print(difference)
        return 1
    except (RuleError, ValueError, TypeError):
        raise
    except Exception as error:  # the peer's code may raise anything
        raise RuntimeError(failure(options.peer, error)) from None
    print(agreement)
    return 0


def bench(options: Namespace) -> None:
    from .timing import measure

    rule, where = _rule(options), (options.backend, options.dtype, options.shape)
    timing = measure(rule, *where, options.steps, options.threads, **_step_options(options))
    print(
        f"{title_of(layers_of(rule))}, {options.dtype} of shape {options.shape}, {options.backend} on {timing.device}"
    )
    rows = [
        ["a step", f"{timing.seconds * 1e3:.3g} ms, the median of {options.steps}"],
        ["moves", f"{size(timing.moved)} at {size(timing.speed)}/s"],
        ["only moving the bytes", f"{size(timing.memory_speed)}/s"],
        ["share of memory speed", f"{timing.speed / timing.memory_speed:.0%}"],
    ]
    print("\n".join(table(rows)))


def devices(options: Namespace) -> None:
    from ..backends.opencl import devices as opencl

    machine, found = host(), opencl.all_devices()
    cpu = f"{8 * machine.vector_bytes}-bit vectors, {counted(default_threads(), 'thread')}"
    rows = [["llvm", f"the CPU ({machine.triple}): {cpu}"]]
    rows += [["cuda", words] for words in _cuda_devices()]
    for device in found:
        facts = [counted(device.max_compute_units, "compute unit"), size(device.global_mem_size)]
        facts += ["float64" if opencl.target_of(device).wide == "float64" else "no float64"]
        facts += ["the default"] * (device == opencl.default_queue().device)
        rows.append(["opencl", f"{opencl.describe(device)}: {', '.join(facts)}"])
    rows += [["opencl", "no device. Install your GPU's driver, or for the CPU: pip install 'fusedopt[pocl]'"]] * (
        not found
    )
    print("\n".join(table(rows)))


def _cuda_devices() -> Iterator[str]:
    from ..backends.cuda import driver

    try:
        for device in map(driver.device, range(driver.driver().count)):
            yield f"{device.name}: compute capability {device.capability / 10}"
    except RuntimeError as error:
        yield f"no device: {error}"


def cache(options: Namespace) -> None:
    files, nbytes = kernel_cache.disk_usage()
    held = f"{counted(files, 'kernel')} ({size(nbytes)})"
    if options.action != "clear" and not options.clear:
        print(f"{held} in {kernel_cache.folder()}")
        return
    kernel_cache.clear_cache()
    if files and (left := kernel_cache.disk_usage()[0]):
        raise OSError(f"{counted(left, 'kernel')} could not be removed from {kernel_cache.folder()}. Is it read-only?")
    print(f"Removed {held} from {kernel_cache.folder()}")


def _rule(options: Namespace) -> Rule:
    return load_rule(options.rule, options.wrap, dict(options.set))


def _step_options(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("state_dtype", "rounding", "zero_grads", "skip_nonfinite")}


def _planned(options: Namespace, target: str) -> Runtime:
    return dry_runtime(_rule(options), target, options.dtype, options.shape, **_step_options(options))

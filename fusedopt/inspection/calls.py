"""The library calls of a rule over matrices, in words, for `explain`."""

from ..compiler.buffers import Call, Factor, Move, Ref
from ..compiler.strides import is_dense
from ..language.formula import name_of, place_of
from ..runtime.batches import LibraryCall
from .words import counted, section


def call_lines(call: Call) -> list[str]:
    names = [_name(ref) for ref in call.inputs]
    shapes = [" x ".join(map(str, ref.shape)) for ref in call.inputs]
    if call.op == "matmul":
        formula = f"{_times(call.alpha)}{names[0]} @ {names[1]}" + "".join(
            f" + {_times(call.beta)}{c}" for c in names[2:]
        )
        notes = [" by ".join(shapes[:2]), *["symmetric"] * call.symmetric]
        notes += [f"{name} is {side} triangular" for name, side in zip(names, call.triangles, strict=False) if side]
        notes += ["stored as bfloat16" if call.outputs[0].buffer.dtype == "bfloat16" else ""]
    else:
        formula, notes = (
            f"{call.op}({', '.join(names)})",
            [shapes[0], *(name for name, on in call.options.items() if on)],
        )
    title = f"Call: {call.outputs[0].buffer.label} = {formula} ({', '.join(filter(None, notes))})"
    return section(title, [place_of(call.node.origin)] if call.node.origin else []) or [title]


def move_line(move: Move) -> str:
    way = "from all processes to the matrix's home" if move.gathers else "from the matrix's home to all processes"
    return f"Move {move.source.buffer.label} {way}"


def instruction_line(instruction: LibraryCall) -> str:
    call = next(iter(instruction.calls.values()))
    return f"Call {call.op}, a batch of {counted(len(instruction.calls), 'tensor')}"


def _name(ref: Ref) -> str:
    """Transposed, that is, from how it is stored."""
    swapped = [(*own[:-2], *own[:-3:-1]) for own in (ref.shape, ref.strides)]
    is_transposed = not is_dense(ref.shape, ref.strides) and is_dense(*swapped)
    return ref.buffer.label + ".mT" * is_transposed


def _times(factor: Factor) -> str:
    text = " * ".join(f"({name_of(n)})" if n.args and not n.label else name_of(n) for n in factor.times)
    return "-" * (factor.sign < 0) + (f"{text} * " if text else "")

"""How reports are worded and shown."""

from collections.abc import Iterable, Iterator, Sequence

MOST_ITEMS = 8  # of one kind in a report; a model may have thousands of tensors

_LEXERS = {"llvm": "llvm", "opencl": "c", "asm": "gas", "numpy": "python"}
_LEXERS |= {"cuda": "llvm", "nvvm": "llvm", "ptx": "ptx"}


class Text(str):
    """A report. It is a string that a REPL or a notebook shows as it would be printed."""

    __slots__ = ()
    __repr__ = str.__str__


class Findings(Text):
    """A report that also says whether all is well."""

    ok: bool

    def __new__(cls, text: str, ok: bool = True) -> "Findings":
        findings = super().__new__(cls, text)
        findings.ok = ok
        return findings


def highlighted(source: str, language: str, medium: str) -> str:
    """For a "terminal", or as "html" that needs no style sheet."""
    from pygments import formatters, highlight, lexers

    formatter = formatters.get_formatter_by_name(medium, noclasses=True, prestyles="color: black")
    text: str = highlight(source, lexers.get_lexer_by_name(_LEXERS[language]), formatter)
    return text


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return counted(round(nbytes), "byte")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else line for line in lines]


def some(items: Sequence[Sequence[str]], most: int = MOST_ITEMS) -> Iterator[str]:
    """The lines of the first few items."""
    for lines in items[:most]:
        yield from lines
    if len(items) > most:
        yield f"and {len(items) - most:,} more"


def section(title: str, lines: Iterable[str]) -> list[str]:
    """Nothing, if there are no lines."""
    body = indented(lines)
    return [title, *body] if body else []


def paragraphs(*blocks: Sequence[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

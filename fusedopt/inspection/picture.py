"""Draws a plan as SVG, for notebooks.

Each operation is a box in a row of its own. The arrays that last stand on its left. Each array in scratch memory is a
line on the right, from the row that makes it to the last row that reads it.
"""

import html
import textwrap
from collections.abc import Hashable, Iterator, Sequence

from ..language.formula import place_of
from .outline import Block, Operation

LINE, LETTER, GAP = 15, 6.7, 9  # in pixels, for a monospaced font of 11
BOX_LETTERS, MOST_LETTERS = 66, 22  # in a line of a box, and in an array's name
FILLS = {"pass": "#dbeafe", "stage": "#f1f5f9", "call": "#ffedd5", "move": "#f3e8ff"}
INK, FAINT, WRITTEN, SCRATCH = "#1e293b", "#64748b", "#15803d", "#b45309"


def page(plans: Sequence[tuple[str, Sequence[Block]]], text: str) -> str:
    """HTML with a picture of each plan under its title, and the whole `text` folded away."""
    figures = "".join(f"<p><b>{html.escape(title)}</b></p>{_picture(blocks)}" for title, blocks in plans if blocks)
    key = (
        f'<p style="color:{FAINT}">Left: what each operation reads and <span style="color:{WRITTEN}">writes'
        f'</span>. Right: <span style="color:{SCRATCH}">arrays in scratch memory</span>, from where each is made to '
        "where it is last read.</p>"
    )
    words = f"<details><summary>In words</summary><pre>{html.escape(text)}</pre></details>"
    return f'<div style="background:white;color:{INK};padding:8px;font:13px sans-serif">{figures}{key}{words}</div>'


def _picture(blocks: Sequence[Block]) -> str:
    operations = [each for block in blocks for each in block.operations]
    longest = max((len(_short(name)) for each in operations for name in (*each.reads, *each.writes)), default=0)
    left = longest * LETTER + 44
    right = left + BOX_LETTERS * LETTER + 16
    parts, rows, top = list[str](), list[tuple[float, float]](), 4.0
    quoted: set[object] = set()
    for block in blocks:
        start, top = top, top + (LINE + GAP) * bool(block.loop)
        for each in block.operations:
            texts = list(_texts(each, quoted))
            ports = len(each.takes) + len(each.leaves)
            height = max(len(texts) * LINE, (len(each.reads) + len(each.writes)) * LINE, ports * 11) + 10
            parts += _box(each, texts, left, right, top, height)
            rows.append((top, height))
            top += height + GAP
        if block.loop:
            frame = f'fill="none" stroke="{FAINT}" stroke-dasharray="5 3"'
            parts.append(_rectangle(left - 7, start, right + 7, top - 2, frame))
            parts.append(_text(left + 2, start + LINE + 1, block.loop, INK, 'font-weight="bold"'))
            top += GAP
    lanes, width = _lanes(operations, rows, right)
    size = f'width="{width:.0f}" viewBox="0 0 {width:.0f} {top:.0f}" style="max-width:100%;height:auto"'
    return f'<svg {size} font-family="monospace" font-size="11">{"".join(parts + lanes)}</svg>'


def _texts(operation: Operation, quoted: set[object]) -> Iterator[tuple[str, str]]:
    title = operation.title.partition(" reads ")[0]
    for line in textwrap.wrap(f"{title}: {operation.detail}", BOX_LETTERS, subsequent_indent="  "):
        yield line, INK
    for origin in (origin for origin in operation.lines if origin not in quoted):
        quoted.add(origin)
        for line in textwrap.wrap(place_of(origin), BOX_LETTERS, subsequent_indent="  ", max_lines=3, placeholder=" …"):
            yield line, FAINT


def _box(
    each: Operation, texts: list[tuple[str, str]], left: float, right: float, top: float, height: float
) -> list[str]:
    parts = [_rectangle(left, top, right, top + height, f'fill="{FILLS[each.kind]}" stroke="#94a3b8"')]
    first = top + (height - len(texts) * LINE) / 2 + 11
    parts += [_text(left + 8, first + i * LINE, *pair, 'style="white-space:pre"') for i, pair in enumerate(texts)]
    arrays = [(name, INK) for name in each.reads] + [(name, WRITTEN) for name in each.writes]
    for i, (name, colour) in enumerate(arrays):
        y, ends = top + height / 2 + (i - (len(arrays) - 1) / 2) * LINE, (left - 32, left)
        parts.append(_text(left - 37, y + 4, _short(name), colour, 'text-anchor="end"'))
        parts.append(_arrow(*(ends if colour == INK else ends[::-1]), y, colour))
    return parts


def _lanes(
    operations: Sequence[Operation], rows: Sequence[tuple[float, float]], edge: float
) -> tuple[list[str], float]:
    """The arrays in scratch memory, and the width of the whole picture."""
    ports: dict[Hashable, list[tuple[float, bool]]] = {}  # the height of each use, and whether it is a write
    names: dict[Hashable, str] = {}
    for each, (top, height) in zip(operations, rows, strict=True):
        uses = [(array, False) for array in each.takes] + [(array, True) for array in each.leaves]
        for i, (array, is_write) in enumerate(uses):
            ports.setdefault(array, []).append((top + height * (i + 0.5) / len(uses), is_write))
        names = each.takes | each.leaves | names
    pitch = max((len(_short(name)) for name in names.values()), default=0) * LETTER + 18
    parts, ends = list[str](), list[float]()  # where each lane is free again
    for array, own in ports.items():
        (start, _), (end, _) = own[0], own[-1]
        lane = next((i for i, free in enumerate(ends) if free + 6 < start), len(ends))
        ends[lane : lane + 1], x = [end], edge + 30 + lane * pitch
        parts.append(f'<path d="M{x:.0f} {start:.0f}V{end:.0f}" stroke="{SCRATCH}" stroke-width="2"/>')
        for y, is_write in own:
            parts.append(_arrow(edge, x - 3, y, SCRATCH) if is_write else _arrow(x, edge, y, SCRATCH))
            parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{3 if is_write else 2}" fill="{SCRATCH}"/>')
        parts.append(_text(x + 7, start + 4, _short(names[array]), SCRATCH, 'font-weight="bold"'))
    return parts, edge + 30 + len(ends) * pitch


def _short(name: str) -> str:
    return name if len(name) <= MOST_LETTERS else "…" + name[1 - MOST_LETTERS :]


def _rectangle(left: float, top: float, right: float, bottom: float, style: str) -> str:
    return f'<rect x="{left:.0f}" y="{top:.0f}" width="{right - left:.0f}" height="{bottom - top:.0f}" rx="5" {style}/>'


def _text(x: float, y: float, text: str, colour: str, style: str) -> str:
    """All of the user's text goes through here."""
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {style}>{html.escape(text)}</text>'


def _arrow(start: float, end: float, y: float, colour: str) -> str:
    back = 6 if end < start else -6
    return f'<path d="M{start:.0f} {y:.0f}H{end:.0f}l{back} -2.5v5l{-back} -2.5" fill="{colour}" stroke="{colour}"/>'

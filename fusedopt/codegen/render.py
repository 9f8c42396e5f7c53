"""What the renderers share: the templates, and the only two ways by which a user's text enters emitted code."""

import functools
import os
import re
from collections.abc import Iterable, Iterator

import jinja2

from ..language.errors import Origin
from ..language.graph import Node


@functools.cache
def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("fusedopt_templates", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        cache_size=-1,  # a bounded cache has a lock, which a forked child could find held
    )


class Names:
    """Gives out distinct identifiers, as close to the user's names as the target language allows."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._tries: dict[str, int] = {}

    def fresh(self, label: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:48]
        stem = stem if stem[:1].isalpha() else f"x{stem}"
        name = stem
        while name in self._taken:
            self._tries[stem] = self._tries.get(stem, 1) + 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


def comment(text: str) -> str:
    """`text` made safe for a one-line comment. C joins lines at a final backslash, which ??/ also spells."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"\?(?=\?)", "? ", printable).rstrip("\\ ")


def with_source_lines(nodes: Iterable[Node]) -> Iterator[tuple[str | None, Node]]:
    """Each node, with the comment that goes above it where a new line of the rule starts."""
    last: Origin | None = None
    nodes = list(nodes)
    lines = [i for i, node in enumerate(nodes) if node.origin and node.op not in ("const", "splat")]
    after = nodes[lines[-1] + 1 :] if lines else []
    storing = any(node.op in ("store_run", "store_packed", "scatter") for node in after) and next(
        node for node in after if node.op not in ("const", "splat")
    )
    for node in nodes:
        origin = node.origin
        if node is storing:
            yield "Encode the results in their stored formats, and write them.", node
        elif origin is None or origin == last or node.op in ("const", "splat"):
            yield None, node
        else:
            last = origin
            yield comment(f"{os.path.basename(origin.file)}:{origin.line}   {origin.text}"), node

"""Nested dicts, lists and tuples of arrays. A leaf's name is its path, as in "encoder.0.weight"."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MAX_DEPTH = 100

Path = tuple[object, ...]


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) if path else "0"


def _children(tree: object) -> Iterable[tuple[object, Any]] | None:
    if isinstance(tree, Mapping):
        return tree.items()
    return enumerate(tree) if isinstance(tree, list | tuple) else None


def flatten(tree: object, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves by name, in order. A container counts as one if `is_leaf` says so."""
    leaves: dict[str, Any] = {}
    _collect(tree, (), leaves, is_leaf)
    return leaves


def _collect(node: object, path: Path, leaves: dict[str, Any], is_leaf: Callable[[Any], bool] | None) -> None:
    children = None if is_leaf and is_leaf(node) else _children(node)
    if children is None:
        name = name_of(path)
        if name in leaves:
            raise ValueError(f'two places in the tree are both named "{name}". Rename one of their keys.')
        leaves[name] = node
    elif len(path) == MAX_DEPTH:
        raise ValueError(f"the tree is more than {MAX_DEPTH} levels deep. Does it contain itself?")
    for key, child in children or ():
        _collect(child, (*path, key), leaves, is_leaf)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure. `function` sees the leaves in the order of `flatten`."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        children = [map_leaves(function, child) for child in tree]
        return children if isinstance(tree, list) else getattr(tree, "_make", tuple)(children)
    return function(tree)


def reader(params: object, path: Path = ()) -> Callable[[Any], list[Any]]:
    """What lists a gradient tree's leaves, one for each parameter that is not `None`, checking its structure."""
    children = _children(params)
    if children is None:
        return (lambda _: []) if params is None else (lambda leaf: [leaf])
    keys, nodes = tuple(zip(*children, strict=True)) or ((), ())
    is_mapping = isinstance(params, Mapping)
    usual: Any = dict if is_mapping else type(params)
    allowed: Any = Mapping if is_mapping else (list, tuple)
    pick = operator.itemgetter(*keys) if len(keys) > 1 else lambda tree: [tree[key] for key in keys]
    flat = all(node is not None and _children(node) is None for node in nodes)
    readers = [] if flat else [reader(node, (*path, key)) for key, node in zip(keys, nodes, strict=True)]

    def read(tree: Any) -> list[Any]:
        if type(tree) is not usual or len(tree) != len(keys):
            if tree is None and path:
                tree = dict.fromkeys(keys)  # None stands for a whole subtree
            elif not isinstance(tree, allowed) or len(tree) != len(keys) or (is_mapping and set(tree) != set(keys)):
                raise _mismatch(tree, keys, is_mapping, path)
        try:
            items = pick(tree)
        except KeyError:
            raise _mismatch(tree, keys, is_mapping, path) from None
        if flat:
            return list(items)
        return [leaf for read_child, item in zip(readers, items, strict=True) for leaf in read_child(item)]

    return read


def _mismatch(tree: Any, keys: tuple[object, ...], is_mapping: bool, path: Path) -> Exception:
    where = f' at "{name_of(path)}"' if path else ""
    if not isinstance(tree, Mapping if is_mapping else list | tuple):
        return TypeError(
            f"the parameters have a {'dict' if is_mapping else 'list or tuple'}{where}, but the gradients have "
            f"{type(tree).__name__}. Give the gradients the same structure. Nothing was updated."
        )
    given = list(tree) if is_mapping else range(len(tree))
    faults = [
        f"{phrase} " + ", ".join(f'"{name_of((*path, key))}"' for key in odd[:5]) + (", ..." if len(odd) > 5 else "")
        for phrase, odd in (
            ("there is no gradient for", _without(keys, given)),
            ("there is no parameter for the gradient", _without(given, keys)),
        )
        if odd
    ]
    return ValueError(f"{', and '.join(faults)}. Give each parameter a gradient, or None. Nothing was updated.")


def _without(keys: Iterable[object], others: Iterable[object]) -> list[object]:
    known = set(others)
    return [key for key in keys if key not in known]

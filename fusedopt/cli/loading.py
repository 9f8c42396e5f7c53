"""From the words RULE, --wrap and --set to a rule."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import rules
from ..language.errors import RuleError
from ..language.rule import Definition, Rule, suggest
from ..runtime.hyper import hyperparameters_of
from ..runtime.keywords import full_names, with_values

_FILE_MODULE = "__rules__"  # not "__main__", so that a script's training loop does not start


def load_rule(spec: str, wrappers: Sequence[str], settings: Mapping[str, Any]) -> Rule:
    found = _find(spec)
    if isinstance(found, Rule):
        nest = found
    elif found.wraps:
        print(f"fusedopt: {found.name} wraps sgd here. For another, give RULE --wrap {spec}", file=sys.stderr)
        nest = Rule(found, found.defaults, rules.sgd())
    else:
        nest = Rule(found, found.defaults, None)
    for name in wrappers:
        wrapper = _find(name)
        if not isinstance(wrapper, Definition) or not wrapper.wraps:
            raise ValueError(f"--wrap needs a wrapper, such as ema, but {name} is a rule.")
        nest = Rule(wrapper, wrapper.defaults, nest)
    return _bound(nest, settings)


def _bound(nest: Rule, settings: Mapping[str, Any]) -> Rule:
    values = hyperparameters_of(nest)
    for name, value in settings.items():
        if any(isinstance(values[full], bool) for full in full_names(name, values)) and value not in (True, False):
            raise ValueError(f"{name} must be true or false, not {value!r}.")
    return with_values(nest, settings)


def _find(spec: str) -> Definition | Rule:
    source, colon, name = (spec, ":", "") if spec.lower().endswith(".py") else spec.rpartition(":")
    if not colon:
        if name not in rules.__all__:
            advice = suggest(name.lower(), rules.__all__)
            raise ValueError(f"there is no built-in rule {name!r}. {advice} For your own, write FILE.py:name.")
        builtin: Definition = getattr(rules, name)
        return builtin
    module = load_module(source)
    offered = {key: value for key, value in vars(module).items() if isinstance(value, Definition | Rule)}
    if not name and len(offered) == 1:
        (name,) = offered
    if name in offered:
        return offered[name]
    if not name:
        raise ValueError(f"say which rule, as in {source}:name. {suggest('', offered)}")
    if hasattr(module, name):
        raise TypeError(f"{name} in {source} is not a rule. Decorate a function of (p, g, s) with @fo.rule.")
    raise ValueError(f"{source} has no rule {name!r}. {suggest(name, offered)}")


def load_module(source: str) -> ModuleType:
    is_file = source.lower().endswith(".py") or os.sep in source or os.path.isfile(source)
    return _run_file(source) if is_file else _import(source)


def _run_file(source: str) -> ModuleType:
    path = Path(os.path.expanduser(source)).absolute()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {source}: {error.strerror}.") from None
    module = sys.modules[_FILE_MODULE] = ModuleType(_FILE_MODULE)
    module.__file__ = str(path)
    with _as_users_code(source, path.resolve().parent):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def _import(source: str) -> ModuleType:
    if not all(part.isidentifier() for part in source.split(".")):
        raise ValueError(f"{source!r} names no file or module. RULE is a built-in name, FILE.py:name or module:name.")
    with _as_users_code(source, Path.cwd()):
        return importlib.import_module(source)


@contextlib.contextmanager
def _as_users_code(source: str, folder: Path) -> Iterator[None]:
    """It imports its neighbours, sees none of our arguments, and prints to standard error, out of the pipe's way."""
    sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, [source]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except RuleError:
        raise
    except SystemExit:
        raise RuntimeError(f'{source} exits as it loads. Put its work under `if __name__ == "__main__":`.') from None
    except Exception as error:
        raise RuntimeError(failure(source, error)) from None
    finally:
        sys.argv = arguments


def failure(source: str, error: Exception) -> str:
    """One message, at the last line of the user's that ran."""
    if isinstance(error, SyntaxError) and error.lineno:
        where, line, message = f"{error.filename}:{error.lineno}", error.text, error.msg
    else:
        not_users = (str(Path(rules.__file__).parents[1]) + os.sep, str(Path(contextlib.__file__).parent) + os.sep, "<")
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(not_users)]
        where, line = (f"{frames[-1].filename}:{frames[-1].lineno}", frames[-1].line) if frames else (source, None)
        message = str(error)
    return f"{where}: {type(error).__name__}: {message}" + (f"\n    {line.strip()}" if line else "")

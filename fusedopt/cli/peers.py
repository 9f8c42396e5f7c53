"""From the words PEER and --peer-set to a torch optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..language.rule import Rule, layers_of, suggest
from .loading import load_module


def load_peer(spec: str) -> Callable[..., Any]:
    """A class of `torch.optim` by its name, or any class or function as FILE.py:name, module:name or module.name."""
    source, _, name = spec.rpartition(":" if ":" in spec else ".")
    if spec.lower().endswith(".py") or not name:
        raise ValueError(f"say which class or function, as in {spec.removesuffix(':')}:name.")
    module = load_module(source or "torch.optim")
    if not callable(peer := getattr(module, name, None)):
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        alike = [key for key in offered if key.lower() == name.lower()]
        if len(alike) != 1:
            raise ValueError(f"{source or 'torch.optim'} has no optimizer {name!r}. {suggest(name, offered)}")
        peer = getattr(module, alike[0])
    return peer


def arguments_for(peer: Callable[..., Any], rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The rule's hyperparameters that the peer has a name for, then `settings`."""
    parameters = dict(list(inspect.signature(peer).parameters.items())[1:])
    if not any(own.kind == own.VAR_KEYWORD for own in parameters.values()):
        for name in settings.keys() - parameters.keys():
            raise ValueError(f"the peer takes no {name!r}. {suggest(name, parameters)}")
    shared = {name: value for layer in layers_of(rule) for name, value in layer.hyper.items() if name in parameters}
    arguments = shared | dict(settings)
    for name, value in arguments.items():
        # The command line reads every number as a float, which will not do for a count.
        if name in parameters and type(parameters[name].default) is int and type(value) is float and value.is_integer():
            arguments[name] = int(value)
    return arguments

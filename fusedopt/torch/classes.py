"""torch's optimizers by name. Each takes its arguments, defaults and checks from torch's class, and steps by a rule."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from .. import rules
from ..language import Expr, State, rule
from ..language.containers import builtin
from ..language.rule import layers_of, title_of
from ..rules.terms import is_used
from ..runtime.hyper import hyperparameters_of, is_per_tensor
from .optimizer import Optimizer
from .rule_classes import OPTIONS, RuleClass
from .runtime import TorchRuntime
from .state.reading import slot_of


class _Named(RuleClass):
    """The base of a class that is named after one of torch's, and that lists torch's as its next base."""

    _torchs: ClassVar[Mapping[str, inspect.Parameter]]  # the arguments of torch's class
    _lists_state = False
    _follows_bfloat16 = True

    @classmethod
    def _own_arguments(cls) -> list[inspect.Parameter]:
        peer = next(own for own in cls.__mro__ if not issubclass(own, Optimizer) and not issubclass(Optimizer, own))
        cls._torchs = inspect.signature(vars(peer)["__init__"]).parameters
        return list(cls._torchs.values())

    @classmethod
    def _described(cls) -> str:
        return f"`torch.optim.{cls.__name__}`, with the options of `Optimizer`."

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        options = {option.name: kwargs[option.name] for option in OPTIONS if option.name in kwargs}
        if "capturable" in options:
            options["capturable"] = bool(options["capturable"])  # torch takes any value, such as None
        self._arguments = args, {k: value for k, value in kwargs.items() if k in self._torchs or k not in options}
        super().__init__(params, **options)

    def eval(self) -> None:
        """Does nothing, as torch's class has no evaluation weights, unless a group has a rule of its own."""
        if any("rule" in group for group in self.param_groups):
            super().eval()

    def _add_groups(self, params: ParamsT) -> None:
        args, kwargs = vars(self).pop("_arguments")
        names, usual = list(self._torchs)[2:], hyperparameters_of(self._rule)  # after self and params
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {name: builtin(value, usual.get(name)) for name, value in given.items() if is_per_tensor(value)}
        args = [*(_checkable(given[name]) for name in names[: len(args)]), *args[len(names) :]]
        kwargs = {name: _checkable(given[name]) for name in kwargs}
        try:
            super(Optimizer, self).__init__(params, *args, **kwargs)
        except TypeError as error:
            if any(isinstance(value, Mapping) or callable(value) for value in (*args, *kwargs.values())):
                raise TypeError(
                    f"{error}. {type(self).__name__} takes numbers, as torch's class does. For patterns or a schedule, "
                    f"use as_class(fusedopt.rules.{title_of(layers_of(self._rule))})."
                ) from None
            raise
        for name in (name for name, value in given.items() if is_per_tensor(value) and name in self.defaults):
            for group in [own for own in (*self.param_groups, self.defaults) if own[name] is self.defaults[name]]:
                group[name] = given[name]
        if any(group.get("capturable") for group in self.param_groups):
            self._setup.options = dataclasses.replace(self._setup.options, capturable=True)
        self._setup.differentiable |= bool(self.defaults.get("differentiable"))  # which may be given by position
        self.state.clear()  # Adagrad's, which has the parameter's precision


def _checkable(value: Any) -> Any:
    """The value to give torch's constructor. That refuses an array of several numbers, so it gets the largest."""
    if isinstance(value, Mapping) or not is_per_tensor(value):
        return value
    if isinstance(value, tuple | list):
        return tuple(float(_checkable(item)) for item in value)
    return float(value.max())


def _is_set(value: Any) -> bool:
    return is_per_tensor(value) or bool(value)


@rule
def sgd(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, momentum: float = 0.0, dampening: float = 0.0,
    weight_decay: float = 0.0, nesterov: bool = False, maximize: bool = False,
) -> Expr:  # fmt: skip
    """SGD that, like torch's, ignores `nesterov` while the momentum is 0, as it may be in a group or a warm-up."""
    same = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "maximize": maximize}
    return rules.sgd.function(p, g, s, nesterov=nesterov and bool(is_used(momentum)), **same)


class SGD(_Named, torch.optim.SGD, rule=sgd):
    _optional_state = ("momentum_buffer",)

    @staticmethod
    def _densifies(group: Mapping[str, Any]) -> bool:
        return _is_set(group["momentum"]) or _is_set(group["weight_decay"])

    def _before_step(self, runtime: TorchRuntime, params: list[Any]) -> None:
        """Make each count start with its buffer, as the rule tells the first, undamped gradient by the count."""
        for group in runtime.dicts:
            dampening = group.get("dampening")
            if type(dampening) in (int, float) and not dampening:  # the usual case, with no call
                continue
            if not (_is_set(dampening) and _is_set(group.get("momentum"))):
                continue
            for own in filter(None, map(runtime.state.entries.get, group["params"])):
                if own.get("momentum_buffer") is None and not any(slot_of(key) != key for key in own):
                    own.pop("step", None)
                elif not own.get("step"):
                    own["step"] = 1

    def _converted(self, state: Any) -> Any:
        # torch keeps no count. All that the rule asks of it is whether the buffer has been started.
        if isinstance(state, dict) and state.get("momentum_buffer") is not None:
            return {"step": 1} | state
        return state


class Adam(_Named, torch.optim.Adam, rule=rules.adam):
    _optional_state = ("max_exp_avg_sq",)


@rule
def adamw(
    p: Expr, g: Expr, s: State, *, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
    weight_decay: float = 1e-2, amsgrad: bool = False, maximize: bool = False, decoupled_weight_decay: bool = True,
) -> Expr:  # fmt: skip
    """AdamW that, like torch's, obeys a group that says not to decouple the decay, as one of `Adam`'s does."""
    same = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
    if decoupled_weight_decay:
        return rules.adamw.function(p, g, s, maximize=maximize, **same)
    return rules.adam.function(p, g, s, maximize=maximize, decoupled_weight_decay=False, **same)


class AdamW(_Named, torch.optim.AdamW, rule=adamw):
    _after_load = {"decoupled_weight_decay": True}  # noqa: RUF012 (as in torch)
    _optional_state = ("max_exp_avg_sq",)


class AdamW8bit(AdamW, rule=adamw, state_dtype="int8"):
    """`AdamW` with `state_dtype="int8"`: about two bytes of state for each weight, in place of eight."""


class AdamW4bit(AdamW, rule=adamw, state_dtype="int4"):
    """`AdamW` with `state_dtype="int4"`: about one byte of state for each weight, in place of eight."""


class Adagrad(_Named, torch.optim.Adagrad, rule=rules.adagrad):
    _starts_state = True

    def share_memory(self) -> None:
        """As in torch: processes that get this optimizer step the same sums, and each counts its own steps."""
        for own in self.state.values():
            own["sum"].share_memory_()


class RMSprop(_Named, torch.optim.RMSprop, rule=rules.rmsprop):
    _optional_state = ("momentum_buffer", "grad_avg")


class Adadelta(_Named, torch.optim.Adadelta, rule=rules.adadelta):
    pass


class Adamax(_Named, torch.optim.Adamax, rule=rules.adamax):
    pass


class NAdam(_Named, torch.optim.NAdam, rule=rules.nadam):
    pass


class RAdam(_Named, torch.optim.RAdam, rule=rules.radam):
    pass


class ASGD(_Named, torch.optim.ASGD, rule=rules.asgd):
    pass


class Rprop(_Named, torch.optim.Rprop, rule=rules.rprop):
    pass


class Adafactor(_Named, torch.optim.Adafactor, rule=rules.adafactor):
    def _before_step(self, runtime: TorchRuntime, params: list[Any]) -> None:
        for index in itertools.compress(itertools.count(), map(torch.is_complex, params)):
            if params[index].grad is not None:
                name = runtime.tensors[index].name
                raise RuntimeError(f'{type(self).__name__} does not support complex parameters, such as "{name}".')


class SparseAdam(_Named, torch.optim.SparseAdam, rule=rules.sparse_adam):
    def _before_step(self, runtime: TorchRuntime, params: list[Any]) -> None:
        """Let kernels see a gradient's several sparse axes as one, so that only the listed elements move."""
        grads = enumerate(param.grad for param in params)
        axes = {i: max(grad.sparse_dim(), 1) for i, grad in grads if grad is not None and grad.is_sparse}
        if any(runtime.tensors[i].merged != count for i, count in axes.items()):
            runtime.refresh(params, axes)

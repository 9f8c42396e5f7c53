"""`param_groups`: tells a model's hidden matrices from its embeddings, its output layer and its vectors."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ..language.rule import as_rule, layers_of, title_of
from ..runtime.hyper import hyperparameters_of

_MATRIX = re.compile(r"(.*_)?(weight|kernel|proj|w\d*)(_.*)?", re.IGNORECASE)  # what layers call theirs
_HEAD = re.compile(r"(.*_)?(head|classifier)|score|logits|qa_outputs")
_QKV = re.compile(r"c_attn|w?qkv(_proj)?|to_qkv|query_key_value", re.IGNORECASE)


class _Use(NamedTuple):
    """One place where a model holds a parameter. A tied one has several."""

    name: str
    param: torch.Tensor
    path: list[str]  # the names down to the layer, then the parameter's own in it
    modules: list[Module]  # from the model down to the layer

    @property
    def is_vector(self) -> bool:
        is_flat = sum(length > 1 for length in self.param.shape) < 2 and not self.is_layers_weight
        is_gain = re.search(r"Norm(\dd)?$", type(self.modules[-1]).__name__) and not self.is_kernel
        return self.param.ndim < 2 or is_flat or bool(is_gain) or self.path[-1].endswith("bias")

    @property
    def is_kernel(self) -> bool:
        return hasattr(self.modules[-1], "kernel_size")

    @property
    def is_layers_weight(self) -> bool:
        """Whether it is a matrix even if a side has length 1."""
        is_layer = self.is_kernel or isinstance(self.modules[-1], torch.nn.Linear | torch.nn.Embedding)
        return is_layer and self.path[-1] == "weight"

    @property
    def is_matrix(self) -> bool:
        """Whether a layer multiplies by it. One that we cannot place, such as a table of positions, is not."""
        if re.search("embed", " ".join([type(self.modules[-1]).__name__, *self.path[-3:]]), re.IGNORECASE):
            return False
        is_table = isinstance(self.modules[-1], torch.nn.Embedding | torch.nn.EmbeddingBag)
        is_named = _MATRIX.fullmatch(self.path[-1]) or "experts" in self.path[-2:]
        return bool(is_named) and not (is_table or self.is_vector)


def param_groups(
    model: Module, *, hidden: Any, other: Any, output: Module | Iterable[Module] | None = None, split_qkv: bool = False
) -> list[dict[str, Any]]:
    """Named groups of a model's trainable parameters, each with its rule, for `Optimizer`.

    `hidden` is the rule for the inner matrices and kernels. `other` is for embeddings, the output layer, whatever is
    tied to those, and vectors, which get no weight decay. A rule that has `flatten` and `transposed`, as `muon` has,
    is told of stacks of experts and of matrices that are stored as inputs by outputs.

    The output layer is what `get_output_embeddings()` gives, or the last layer of a module with a name such as `head`
    or `classifier`, or else the model's last layer. `output` names it, or several, if that guess is wrong.
    With `split_qkv`, the rule takes the queries, keys and values of a fused projection as separate matrices.
    """
    if not isinstance(model, Module):
        raise TypeError(f"param_groups takes the model itself, a torch.nn.Module, not a {type(model).__name__}.")
    hidden, other, uses = as_rule(hidden), as_rule(other), list(_uses(model))
    takes = hyperparameters_of(hidden)
    if split_qkv and "split" not in takes:
        raise ValueError(f"split_qkv needs a rule that has `split`, as muon does, not {title_of(layers_of(hidden))}.")
    outer = {id(param) for layer in _output_layers(model, uses, output) for param in layer.parameters()}
    outer |= {id(use.param) for use in uses if not use.is_matrix}
    no_decay = {name: 0.0 for name in hyperparameters_of(other) if name.split(".")[-1].startswith("weight_decay")}
    groups: dict[str, dict[str, Any]] = {}
    keys: dict[str, Any]
    firsts = {id(use.param): use for use in reversed(uses)}
    for use in (use for use in uses if use.param.requires_grad and firsts[id(use.param)] is use):
        if use.is_vector:
            name, keys = "vectors", {"rule": other} | no_decay
        elif id(use.param) in outer:
            name, keys = "other", {"rule": other}
        else:
            layout = [own for own in _layout(use, split_qkv) if own[1] in takes]
            name = "/".join(["hidden", *(label for label, _, _ in layout)])
            keys = {"rule": hidden} | {key: value for _, key, value in layout}
        groups.setdefault(name, {"name": name, "params": []} | keys)["params"].append((use.name, use.param))
    if not groups:
        raise ValueError("the model has no parameter that requires a gradient.")
    if split_qkv and not any("split" in group for group in groups.values()):
        raise ValueError(
            "split_qkv found no trainable fused projection, by a name such as qkv_proj or c_attn. Leave it out, and "
            "give the rule `split` by pattern if there is one."
        )
    return [groups[name] for name in sorted(groups)]


def _uses(model: Module) -> Iterator[_Use]:
    modules = dict(model.named_modules(remove_duplicate=False))
    # Module's own method, as wrappers override it to leave themselves out of the names.
    for name, param in Module.named_parameters(model, remove_duplicate=False):
        if torch.nn.parameter.is_lazy(param):
            raise ValueError(f'"{name}" has no shape yet. Run the model once before param_groups.')
        path = re.sub(r"\bparametrizations\.(\w+)\.original1?$", r"\1", name).split(".")
        use = _Use(name, param, path, [modules[".".join(path[:end])] for end in range(len(path))])
        if param.requires_grad and (path[-1] == "_flat_param" or (use.is_layers_weight and param.ndim < 2)):
            raise ValueError(
                f'"{name}" has been flattened, as by FSDP1 or ZeRO-3, so matrices cannot be told from vectors. '
                "Shard the model with fully_shard."
            )
        yield use


def _output_layers(model: Module, uses: list[_Use], given: Module | Iterable[Module] | None) -> list[Module]:
    if given is not None:
        layers = [given] if isinstance(given, Module) else list(given)
        if not set(map(id, layers)) <= set(map(id, model.modules())):
            raise ValueError("output must be a module of the model, such as model.fc, or a list of them.")
        return layers
    asks = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    layers = [layer for ask in filter(callable, asks) if isinstance(layer := ask(), Module)]
    matrices = [use for use in uses if use.is_matrix]
    heads = {
        tuple(use.path[: i + 1]): use.modules[-1]
        for use in matrices
        for i, name in enumerate(use.path[:-1])
        if _HEAD.fullmatch(name)
    }
    return [*layers, *heads.values()] or [use.modules[-1] for use in matrices[-1:] if use.path[-1] == "weight"]


def _layout(use: _Use, split_qkv: bool) -> Iterator[tuple[str, str, Any]]:
    """What the rule must be told of a hidden matrix: a word for its group's name, a hyperparameter and a value."""
    layer = use.modules[-1]
    is_stack = use.param.ndim > 2 and not use.is_kernel
    is_transposed = any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__) and not use.is_kernel
    if is_stack:
        yield "stacked", "flatten", False
        up, down = (getattr(getattr(layer, name, None), "shape", None) for name in ("gate_up_proj", "down_proj"))
        is_transposed = bool(getattr(layer, "is_transposed", up and down and up[-1] == 2 * down[-2]))
    if is_transposed:
        yield "transposed", "transposed", True
    is_fused = use.path[-1] == "in_proj_weight" or (len(use.path) > 1 and _QKV.fullmatch(use.path[-2]))
    if split_qkv and is_fused and not is_stack:
        outputs, inputs = use.param.shape[1::-1] if is_transposed else use.param.shape[:2]
        split = 3 if use.path[-1] == "in_proj_weight" else _qkv_blocks(use, outputs, inputs)
        yield "split_" + "_".join(map(str, split if isinstance(split, tuple) else [split])), "split", split


def _qkv_blocks(use: _Use, outputs: int, inputs: int) -> int | tuple[int, ...]:
    """Blocks of a fused projection's outputs, none of which mixes queries, keys and values."""
    attention = use.modules[-2]
    config = next((own.config for own in use.modules[::-1] if hasattr(own, "config")), None)

    def setting(*names: str) -> int | None:
        found = (getattr(owner, name, None) for owner in (attention, config) for name in names)
        return next((value for value in found if type(value) is int and value > 0), None)

    heads = setting("num_attention_heads", "num_heads", "n_head", "n_heads", "heads")
    size = setting("head_dim", "head_size", "dim_head") or (heads and inputs // heads)
    kind = getattr(config, "model_type", None)
    is_by_head = kind == "codegen" or (kind == "gpt_bigcode" and not getattr(config, "multi_query", True))
    if hasattr(attention, "q_attn"):  # GPT-2's cross-attention fuses only the keys and values
        return 2
    if is_by_head or use.path[-2] == "query_key_value":  # these interleave the three, so each head is a block
        if size and outputs % size == 0:
            return outputs // size
    else:
        shared = setting("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
        if heads and shared and outputs % (heads + 2 * shared) == 0:
            size = outputs // (heads + 2 * shared)
        queries = heads * size if heads and size else inputs
        if outputs == 3 * queries:
            return 3
        if heads and size and queries < outputs < 3 * queries and (outputs - queries) % (2 * size) == 0:
            return queries, (outputs - queries) // 2, (outputs - queries) // 2
    raise ValueError(
        f'cannot tell where the {outputs} outputs of "{use.name}" divide into queries, keys and values: the config '
        "has no numbers of heads that fit. Leave out split_qkv, and give the rule `split` by pattern."
    )

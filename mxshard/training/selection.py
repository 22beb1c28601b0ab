"""Which of a model's weights are cast, and why the others are not."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from mxshard.formats.blocks import BAND
from mxshard.formats.recipe import INPUTS
from mxshard.runtime.checks import check_dtype, check_shape

Select = Callable[[str, nn.Parameter], bool]

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_HEADS = {"lm_head", "head", "output", "classifier", "score", "embed_out", "unembed", "lm_out", "logits"}


class Use(NamedTuple):
    """One place where a model holds a parameter. A tied weight has several."""

    path: tuple[str, ...]
    module: nn.Module
    parent: nn.Module | None


class Weight(NamedTuple):
    name: str
    param: nn.Parameter
    uses: list[Use]


def plain_name(name: str) -> str:
    """A dotted name without the parts that `torch.compile` and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def weights_of(model: nn.Module) -> list[Weight]:
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    found: dict[int, Weight] = {}
    for prefix, module in modules.items():
        parent = modules[prefix.rpartition(".")[0]] if prefix else None
        for leaf, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            found.setdefault(id(param), Weight(leaf, param, [])).uses.append(
                Use(tuple(leaf.split(".")), module, parent)
            )
    return list(found.values())


def _is_router(use: Use) -> bool:
    kind, names = type(use.module).__name__, use.path[-2:]
    if "Router" in kind or kind.endswith("Gate") or any("router" in part for part in use.path):
        return True
    # "gate" also names one half of a gated MLP. A router has experts beside it.
    holder = use.module if names[-1] == "gate" else use.parent
    beside = [] if holder is None else [*holder._modules, *holder._parameters]
    return bool({"gate", "wg"} & set(names)) and any("expert" in name for name in beside)


def _role(use: Use, head: nn.Module | None) -> str | None:
    *modules, leaf = use.path
    # A head may be a Sequential, but it lies inside no numbered layer.
    outer = itertools.takewhile(lambda part: not part.isdigit(), modules)
    if use.module is head or not _HEADS.isdisjoint(outer):
        return "output head"
    if isinstance(use.module, (nn.Embedding, nn.EmbeddingBag)) or any("embed" in name for name in use.path[-2:]):
        return "embedding"
    if "Norm" in type(use.module).__name__:
        return "norm"
    if "bias" in leaf:
        return "bias"
    return "router gate" if _is_router(use) else None


def _default_reason(weight: Weight, head: nn.Module | None) -> str | None:
    if roles := [role for use in weight.uses if (role := _role(use, head))]:
        return roles[0]
    if weight.param.dim() < 2:
        return "not a matrix"
    if weight.param.dtype not in INPUTS:
        return f"dtype {weight.param.dtype}"
    return (
        f"tiny matrices: a side is under {BAND}"
        if min(weight.param.shape[-2:]) < BAND or not weight.param.numel()
        else None
    )


def _excluded(weights: list[Weight], exclude: Sequence[str]) -> Iterator[str]:
    """The weights that a glob matches, by any of their names or by that of a module around them."""
    for pattern in exclude:
        matched = [
            weight.name
            for weight in weights
            if any(
                fnmatch.fnmatchcase(".".join(use.path[:length]), pattern)
                for use in weight.uses
                for length in range(1, len(use.path) + 1)
            )
        ]
        if not matched:
            raise ValueError(f"exclude has {pattern!r}, which matches no parameter or module; correct or remove it")
        yield from matched


def choose(
    model: nn.Module, weights: list[Weight], select: Select | None, exclude: Sequence[str] = ()
) -> dict[str, str]:
    """The reason for each weight that is left as it is. All others are cast."""
    if select is None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        skipped = {weight.name: reason for weight in weights if (reason := _default_reason(weight, head))}
    elif callable(select):
        skipped = {weight.name: "not selected" for weight in weights if not select(weight.name, weight.param)}
    else:
        raise TypeError(f"select must be a function of (name, param), or None; got {select!r}")
    skipped |= dict.fromkeys(_excluded(weights, exclude), "excluded")
    for name, param, _ in weights:
        if name not in skipped:
            if param.dim() < 2:
                raise ValueError(f"select chose {name}, which is not a matrix; add `and param.dim() >= 2` to it")
            check_shape(f"the shape of {name}", param.shape)
            check_dtype(name, param.dtype)
    if len(skipped) == len(weights):
        examples = ", ".join(f"{name} ({reason})" for name, reason in list(skipped.items())[:6])
        raise ValueError(
            f"no weight is selected, so nothing would be cast: {examples}. Pass a select that matches one."
        )
    return skipped

"""Which of a model's weights are cast, and why the others are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from mxshard.policy.default_rule import DefaultRule
from mxshard.policy.patterns import excluded_names, plain_name
from mxshard.runtime.checks import check_dtype, check_shape

Select = Callable[[str, nn.Parameter], bool]


class Use(NamedTuple):
    """One place where a model holds a parameter. A tied weight has several."""

    path: tuple[str, ...]
    module: nn.Module
    parent: nn.Module | None


class Weight(NamedTuple):
    name: str
    param: nn.Parameter
    uses: list[Use]

    @property
    def names(self) -> list[str]:
        return [".".join(use.path) for use in self.uses]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def _modules_of(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def weights_of(model: nn.Module) -> list[Weight]:
    modules = _modules_of(model)
    found: dict[int, Weight] = {}
    for prefix, module in modules.items():
        parent = modules[prefix.rpartition(".")[0]] if prefix else None
        for leaf, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            found.setdefault(id(param), Weight(leaf, param, [])).uses.append(
                Use(tuple(leaf.split(".")), module, parent)
            )
    return list(found.values())


def choose(
    model: nn.Module, weights: list[Weight], select: Select | None, exclude: Sequence[str] = ()
) -> dict[str, str]:
    """The reason for each weight that is left as it is. All others are cast.

    `weights` may be only some of the model's. The globs of `exclude` are matched against all of them.
    """
    if select is not None and not callable(select):
        raise TypeError(f"select must be a function of (name, param), or None; got {select!r}")
    all_names = [name for weight in weights_of(model) for name in weight.names]
    excluded = excluded_names("exclude", all_names, exclude)
    rule = DefaultRule(all_names, _modules_of(model))
    skipped = {}
    for weight in weights:
        if not excluded.isdisjoint(weight.names):
            skipped[weight.name] = "excluded"
        elif select is not None:
            if not select(weight.name, weight.param):
                skipped[weight.name] = "not selected"
        elif reason := rule.reason(weight.names, weight.param.shape, weight.param.dtype):
            skipped[weight.name] = reason
    _check_choice(weights, skipped)
    return skipped


def _check_choice(weights: list[Weight], skipped: dict[str, str]) -> None:
    for name, param, _ in weights:
        if name not in skipped:
            if param.dim() < 2:
                raise ValueError(f"select chose {name}, which is not a matrix; add `and param.dim() >= 2` to it")
            check_shape(f"the shape of {name}", param.shape)
            check_dtype(name, param.dtype)
    if len(skipped) == len(weights):
        examples = ", ".join(f"{name} ({reason})" for name, reason in list(skipped.items())[:6])
        fix = "Exclude less." if "excluded" in skipped.values() else "Pass a select that matches one."
        raise ValueError(f"no weight is selected, so nothing would be cast: {examples}. {fix}")

"""Which of a model's weights are cast, and why the others are not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxshard.formats.recipe import Recipe
from mxshard.policy.default_rule import DefaultRule
from mxshard.policy.patterns import excluded_names, plain_name
from mxshard.runtime.checks import check_dtype, check_shape

Select = Callable[[str, nn.Parameter], bool]


class Use(NamedTuple):
    """One place where a model holds a parameter. A tied weight has several.

    `ancestors` has the modules around `module`, from the model inwards, by their names.
    """

    path: tuple[str, ...]
    module: nn.Module
    ancestors: dict[str, nn.Module]

    @property
    def parent(self) -> nn.Module | None:
        return next(reversed(self.ancestors.values()), None)


class Weight(NamedTuple):
    name: str
    param: nn.Parameter
    uses: list[Use]


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def names_by_place(weights: Iterable[Weight]) -> dict[tuple[nn.Module, str], str]:
    """A place is a module and the name of its attribute. A tied weight has several."""
    return {(use.module, use.path[-1]): weight.name for weight in weights for use in weight.uses}


def weights_of(model: nn.Module) -> list[Weight]:
    modules = modules_of(model)
    found: dict[int, Weight] = {}
    for prefix, module in modules.items():
        steps = prefix.split(".") if prefix else []
        ancestors = {name: modules[name] for name in (".".join(steps[:depth]) for depth in range(len(steps)))}
        for leaf, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            weight = found.setdefault(id(param), Weight(leaf, param, []))
            weight.uses.append(Use(tuple(leaf.split(".")), module, ancestors))
    return list(found.values())


def is_inputs_first(uses: Sequence[Use]) -> bool:
    """Those of transformers' modules that multiply by the transpose of a linear layer's weight."""
    kinds = "Conv1D", "Llama4TextExperts"
    return any(
        getattr(use.module, "is_transposed", False) is True or type(use.module).__name__.endswith(kinds) for use in uses
    )


def is_cast_transposed(weight: Weight, recipe: Recipe) -> bool:
    """Engines read stacks of experts with their blocks along the inputs."""
    is_rowwise_four_bits = recipe.format.has_four_bits and recipe.format.kind == "rowwise"
    return is_rowwise_four_bits and weight.param.dim() == 3 and is_inputs_first(weight.uses)


def choose(
    model: nn.Module, weights: list[Weight], select: Select | None, exclude: Sequence[str] = ()
) -> dict[str, str]:
    """The reason for each weight that is left as it is. All others are cast.

    `weights` may be only some of the model's. The globs of `exclude` are matched against all of them.
    """
    if select is not None and not callable(select):
        raise TypeError(f"select must be a function of (name, param), or None; got {select!r}")
    all_weights = weights_of(model)
    params = {".".join(use.path): weight.param for weight in all_weights for use in weight.uses}
    offered = {weight.name for weight in weights}

    def by_select(names: list[str], param: Any) -> str | None:
        return None if select is None or names[0] not in offered or select(names[0], param) else "not selected"

    rule = DefaultRule(params, modules_of(model)).reason if select is None else by_select
    reasons = reasons_to_skip(params, rule, excluded_names("exclude", params, exclude))
    skipped = {weight.name: reasons[weight.name] for weight in weights if weight.name in reasons}
    _check_not_quantized(all_weights, offered - skipped.keys())
    _check_choice(weights, skipped)
    return skipped


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """All the names of each tensor."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    return list(names.values())


def reasons_to_skip(
    tensors: Mapping[str, Tensor], rule: Callable[[list[str], Tensor], str | None], excluded: set[str]
) -> dict[str, str]:
    """For a model and a checkpoint alike. Tied tensors get one reason, under each of their names."""
    reasons = {}
    for names in tied_names(tensors):
        if reason := rule(names, tensors[names[0]]) if excluded.isdisjoint(names) else "excluded":
            reasons.update(dict.fromkeys(names, reason))
    return reasons


def _check_not_quantized(weights: list[Weight], chosen: set[str]) -> None:
    """Beside a quantized weight, what looks like a weight to cast is its scales."""
    holders = {use.module for weight in weights if weight.name in chosen for use in weight.uses}
    for name, param, uses in weights:
        if param.dim() >= 2 and param.itemsize == 1 and (not chosen or uses[0].module in holders):
            raise ValueError(
                f"model is already quantized: {name} is {param.dtype}. Load it with mxshard.from_pretrained, or with "
                "dequantize=True in its quantization_config."
            )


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

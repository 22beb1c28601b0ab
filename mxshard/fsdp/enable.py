"""`enable_fsdp` and its handle."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch import nn

from mxshard.formats.recipe import BLOCKS, SQUARE, Recipe
from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.private import Group, Param, groups_of
from mxshard.fsdp.two_planes import COMPILED_CHECKPOINT, TwoPlaneGather
from mxshard.runtime.agreement import agree
from mxshard.runtime.checks import check_dtype, check_recipe
from mxshard.runtime.comm import Comm
from mxshard.training.report import Report
from mxshard.training.selection import Select, check_model, choose, weights_of


class FSDPHandle:
    """What `enable_fsdp` did to a model. `print(handle)` shows the report."""

    def __init__(self, gathers: list[GroupGather], skipped: dict[str, str]) -> None:
        self._gathers, self._skipped, self._attached = gathers, skipped, True

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        cast = {hooks.name: hooks.param.shape for gather in self._gathers for hooks in gather.hooks}
        mxfp8, bf16, exchanged = map(sum, zip(*(gather.step_bytes() for gather in self._gathers), strict=True))
        notes = dict.fromkeys(filter(None, (gather.note() for gather in self._gathers)))
        return Report(cast, dict(self._skipped), mxfp8, bf16, exchanged, tuple(notes))

    def remove(self) -> None:
        """Restores FSDP2's own all-gather. Call it on every rank, between steps."""
        if self._attached:
            _check_between_steps([hooks.param for gather in self._gathers for hooks in gather.hooks])
            for gather in self._gathers:
                gather.detach()
            self._attached = False

    def __str__(self) -> str:
        return str(self.report())


def enable_fsdp(
    model: nn.Module, recipe: Recipe = SQUARE, select: Select | None = None, exclude: Sequence[str] = ()
) -> FSDPHandle:
    """Makes FSDP2 gather `model`'s weights as MXFP8. Call it on every rank, after `fully_shard`, between steps.

    Modules receive the decoded weights, and gradients pass straight through to the masters.

    Args:
        model: The root of the sharded model. It may still be on the meta device.
        recipe: One plane for both passes, or rowwise for the forward pass and colwise for the backward pass.
        select: `select(name, param)` says whether to cast a weight. By default all matrices are cast except
            embeddings, the output head, router gates, norms, biases and tiny weights.
    """
    check_model(model)
    groups = groups_of(model)
    if not groups:
        raise ValueError("model has no parameters under FSDP2; call fully_shard on it first")
    process_groups = {id(pg): pg for group in groups for param in group.params for pg in param.process_groups()}
    skipped: dict[str, str] = {}
    chosen = agree(
        [Comm(process_group) for process_group in process_groups.values()],
        lambda: _choose(model, groups, recipe, select, exclude, skipped),
        lambda chosen: {"the recipe": recipe} | {name: "it cast" for params in chosen.values() for name in params},
    )
    kind = GroupGather if len(recipe.planes) == 1 else TwoPlaneGather
    gathers = [kind(group, params, recipe) for group, params in chosen.items()]
    for gather in gathers:
        gather.attach()
    handle = FSDPHandle(gathers, skipped)
    for note in handle.report().notes:
        warnings.warn(note, stacklevel=2)
    return handle


def _check_between_steps(params: list[Param]) -> None:
    if any(param.holds_gradient() for param in params):
        raise ValueError("gradients are being accumulated and would be lost; make this call after the optimizer step")


def _choose(
    model: nn.Module,
    groups: list[Group],
    recipe: Recipe,
    select: Select | None,
    exclude: Sequence[str],
    skipped: dict[str, str],
) -> dict[Group, dict[str, Param]]:
    """The weights to cast in each group, in FSDP2's order. Fills `skipped` with the others."""
    check_recipe(recipe)
    if len(recipe.planes) > 1 and "square" in recipe.planes:
        raise ValueError(f"recipe.planes is {recipe.planes}; FSDP2 takes one plane, or rowwise with colwise")
    if any(param.hooked for group in groups for param in group.params):
        raise ValueError("enable_fsdp is already on for this model; call remove() on its handle first")
    weights = weights_of(model)
    skipped |= choose(model, weights, select, exclude)
    names = {(use.module, use.path[-1]): weight.name for weight in weights for use in weight.uses}
    chosen = {}
    for group in groups:
        params = {names[param.place]: param for param in group.params if names[param.place] not in skipped}
        if params and group.process_group is not None:
            _check_group(group, params, recipe)
            chosen[group] = params
    gathered = {name for params in chosen.values() for name in params}
    for name in (weight.name for weight in weights if weight.name not in skipped and weight.name not in gathered):
        if select is not None or not chosen:
            raise ValueError(f"{name} is selected, but FSDP2 does not gather it; shard it, or leave it out with select")
        skipped[name] = "not gathered by FSDP2"
    return chosen


def _check_group(group: Group, params: dict[str, Param], recipe: Recipe) -> None:
    if group.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{group.name} is sharded on device {group.device}; use a CPU or CUDA mesh")
    if group.reshards_to_fewer_ranks:
        raise ValueError(f"{group.name} has an integer reshard_after_forward, which MXFP8 cannot follow; use a bool")
    if len(recipe.planes) > 1 and group.compiles_a_checkpoint():
        raise ValueError(COMPILED_CHECKPOINT)
    _check_between_steps(list(params.values()))
    for name, param in params.items():
        check_dtype(f"the gathered {name}", param.compute_dtype)
        for plane in recipe.planes:
            if obstacle := param.obstacle(BLOCKS[plane]):
                raise ValueError(f"{name} cannot be cast exactly: {obstacle}, or leave it out with select")

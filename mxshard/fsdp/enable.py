"""`enable_fsdp` and its handle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from mxshard.compute.choice import fp8_gemms_of
from mxshard.compute.fp8_weight import FP8Weight
from mxshard.core.handle import Handle, check_is_off
from mxshard.core.plan import Plan, follow_the_checkpoint
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.fsdp.frozen import gather_loaded_as, guard_loading, loaded_params
from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.gradients import GroupReduction, gradient_bytes
from mxshard.fsdp.masters import master_view
from mxshard.fsdp.passes import Passes
from mxshard.fsdp.private.groups import Group, groups_of
from mxshard.fsdp.private.params import Param
from mxshard.fsdp.two_planes import COMPILED_CHECKPOINT, TwoPlaneGather
from mxshard.policy.options import Policy, check_compute
from mxshard.policy.selection import Select, check_model, choose, names_by_place, weights_of
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.checks import check_dtype, check_recipe, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import hops_of
from mxshard.weights.loaded import is_loaded
from mxshard.weights.masters import MasterView

_Cast = dict[Group, dict[str, Param]]  # in FSDP2's order


class FSDPHandle(Handle):
    """What `enable_fsdp` did to a model."""

    def __init__(self, model: nn.Module, plan: Plan, cast: _Cast, groups: list[Group], comms: list[Comm]) -> None:
        super().__init__(model, plan)
        policy, self._passes = plan.policy, Passes()
        self._reductions = agree(comms, lambda: _reductions(cast, policy)) if policy.gradients == "mxfp8" else []
        kind = GroupGather if policy.recipe and len(policy.recipe.planes) == 1 else TwoPlaneGather
        self.gathers = [kind(group, params, self._passes, plan) for group, params in cast.items()]
        for gather in self.gathers:
            gather.attach()
            self._undo.callback(gather.detach)
        for reduction in self._reductions:
            reduction.attach()
        for group in groups:
            if not group.is_taken_over:
                self._undo.callback(group.take_over_copy_in())
        units = {cast: gather for gather in self.gathers for cast in gather.casts.values()}
        self._passes.attach(model, units, self._check_values)
        self._undo.callback(self._passes.detach)
        loaded = loaded_params(model, groups)
        if multiplied := [param for name, param in loaded.items() if name in plan.choice.as_bytes]:
            gather_loaded_as(FP8Weight, multiplied, groups)
            self._undo.callback(gather_loaded_as, None, multiplied, groups)
        if held := loaded | {name: param for gather in self.gathers for name, param in gather.frozen_params.items()}:
            self._undo.enter_context(guard_loading(model, held, comms))
        self._attach()

    def exchange_at_every_gather(self) -> None:
        """For a model that changes its masters inside a forward or backward pass. Call it on every rank."""
        self._passes.exchange_at_every_gather()

    def master_view(self) -> MasterView:
        return master_view(self.model)

    def _check_values(self) -> None:
        if self.policy.recipe and self.policy.recipe.format.has_four_bits:
            view = self.master_view()
            masters = {name: view.master_of(param) for name, param, _ in weights_of(self.model)}
            values = {name: master.values for name, master in masters.items() if not master.is_held_as_bytes}
            view.together(lambda: self.plan.check_values(values))

    def _traffic(self) -> dict[str, Any]:
        totals = Counter(gradient_bytes({each.group: each.params.values() for each in self.gathers}, self._reductions))
        for gather in self.gathers:
            totals.update(gather.step_bytes())
        params = {name: param for gather in self.gathers for name, param in gather.params.items()}
        cast = {name: param.shape for name, param in params.items() if param.is_tensor_parallel}
        notes = dict.fromkeys(filter(None, (gather.note() for gather in self.gathers)))
        return {"cast": self.plan.cast | cast, "notes": list(notes), **totals}

    def _hand_back(self) -> None:
        _check_between_steps([param for gather in self.gathers for param in gather.group.params])


def enable_fsdp(
    model: nn.Module,
    recipe: Recipe = SQUARE,
    select: Select | None = None,
    exclude: Sequence[str] = (),
    compute: str = "decoded",
    gradients: str = "exact",
    frozen: str = "masters",
    ranks_per_node: int | None = None,
) -> FSDPHandle:
    """Makes FSDP2 gather `model`'s weights quantized. Call it on every rank, after `fully_shard`, between steps.

    Modules compute with the cast weights, and gradients pass straight through to the masters.

    Args:
        model: The root of the sharded model. It may still be on the meta device, if `frozen` is "masters".
        recipe: One plane for both passes, or rowwise for the forward pass and colwise for the backward pass.
            With `NVFP4` or `MXFP4`, the model trains on weights of four bits, whose products are decoded.
        select: `select(name, param)` says whether to cast a weight. By default all matrices are cast except
            embeddings, the output head, router gates, norms, biases and tiny weights.
        exclude: Globs of parameter or module names, which are taken out of that selection.
        compute: "decoded" gives modules plain tensors. With "fp8", large linear layers multiply the gathered bytes on
            FP8 tensor cores. With "auto" they do so where that pays, by their shapes, the tokens and the device.
        gradients: With "mxfp8", the cast weights' gradients travel as MXFP8, and are summed in FP32.
        frozen: With "mxfp8", "nvfp4" or "mxfp4", cast weights that need no gradient are cast to that now, and only
            their bytes are kept.
        ranks_per_node: How many ranks of the job share a node, for the two hops of MXFP8 gradients. By default it is
            found from their host names and boot ids.
    """
    check_model(model)
    groups = groups_of(model)
    if not groups:
        raise ValueError("model has no parameters under FSDP2; call fully_shard on it first")
    process_groups = {id(pg): pg for group in groups for param in group.params for pg in param.process_groups()}
    comms = [Comm(process_group) for process_group in process_groups.values()]
    options = recipe, select, exclude, compute, gradients, frozen, ranks_per_node
    chosen = agree(comms, lambda: _choose(model, groups, Policy(*options)), _facts)
    return FSDPHandle(model, *chosen, groups, comms)


def _reductions(cast: _Cast, policy: Policy) -> list[GroupReduction]:
    """Collective. Uneven nodes may show in one shard group only, so the caller makes the ranks agree."""
    comms = {group: comm for group in cast if (comm := Comm(group.process_group)).size > 1}
    hops, fault = {}, None
    for group, comm in comms.items():
        try:
            hops[group] = hops_of(comm, policy.ranks_per_node, group.device)
        except ValueError as error:  # ranks that have not seen it are waiting in the next group's collectives
            fault = error
    if fault is not None:
        raise fault
    return [GroupReduction(group, cast[group].values(), each) for group, each in hops.items()]


def _check_between_steps(params: list[Param]) -> None:
    if any(param.holds_gradient() for param in params):
        raise ValueError("gradients are being accumulated and would be lost; make this call after the optimizer step")


def _facts(chosen: tuple[Plan, _Cast]) -> Facts:
    plan, _ = chosen
    return plan.policy.facts() | dict.fromkeys(plan.cast, "it cast") | dict.fromkeys(plan.frozen, "it frozen")


def _choose(model: nn.Module, groups: list[Group], policy: Policy) -> tuple[Plan, _Cast]:
    recipe = policy.recipe
    check_recipe(recipe)
    assert recipe is not None
    check_compute(policy.compute, recipe, {group.device for group in groups})
    if len(recipe.planes) > 1 and "square" in recipe.planes:
        raise ValueError(f"recipe.planes is {recipe.planes}; FSDP2 takes one plane, or rowwise with colwise")
    check_is_off(model)
    weights = weights_of(model)
    skipped = choose(model, weights, policy.select, policy.exclude)
    names = names_by_place(weights)
    skipped = follow_the_checkpoint(policy, weights, skipped)
    loaded = {name for name, param, _ in weights if is_loaded(param)}  # FSDP2 gathers these itself
    uncast = skipped.keys() | loaded
    chosen = {}
    for group in groups:
        params = {names[param.place]: param for param in group.params if names[param.place] not in uncast}
        if params and group.process_group is not None:
            _check_group(group, params, recipe, policy.gradients)
            chosen[group] = params
    gathered = {name for params in chosen.values() for name in params}
    for name in (weight.name for weight in weights if weight.name not in uncast and weight.name not in gathered):
        if policy.select is not None or not (chosen or loaded):
            raise ValueError(
                f"{name} is selected, but FSDP2 does not gather it; shard it, or leave it out with exclude"
            )
        skipped[name] = "not gathered by FSDP2"
    cast = {name: param for params in chosen.values() for name, param in params.items()}
    parallel = {name: param.shape for name, param in cast.items() if param.is_tensor_parallel}
    transposable = [name for name, param in cast.items() if param.shard_dim == 0 and not param.is_tensor_parallel]
    plan = Plan(policy, weights, skipped, fp8_gemms_of(groups[0].device), parallel, transposable)
    for name in plan.transposed:
        cast[name].transpose()
    frozen = set(plan.frozen)
    for group, params in chosen.items():
        for name, param in params.items():
            for format in plan.recipe_of(name).formats:
                if obstacle := param.obstacle(format, Comm(group.process_group).size):
                    raise ValueError(f"{name} cannot be cast exactly: {obstacle}, or leave it out with exclude")
    casters = {name: (group, name in frozen) for group, params in chosen.items() for name in params}
    plan.check_scale_groups(casters.get, "give them one fully_shard call, and freeze both or neither")
    for name in (name for name in plan.frozen if name not in loaded):
        if cast[name].master().is_meta:
            raise ValueError(
                f'{name} is on the meta device, and frozen="{policy.frozen}" casts it now; call enable_fsdp after the '
                "weights are loaded"
            )
        check_tensor(name, cast[name].master())
    plan.check_values({name: param for name, param, _ in weights})
    return plan, chosen


def _check_group(group: Group, params: dict[str, Param], recipe: Recipe, gradients: str) -> None:
    if group.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{group.name} is sharded on device {group.device}; use a CPU or CUDA mesh")
    if group.reshards_to_fewer_ranks:
        raise ValueError(f"{group.name} has an integer reshard_after_forward, which mxshard cannot follow; use a bool")
    if len(recipe.planes) > 1 and group.compiles_a_checkpoint():
        raise ValueError(COMPILED_CHECKPOINT)
    if gradients == "mxfp8" and not group.has_default_reduce_scatter:
        raise ValueError(
            f'{group.name} has a reduce-scatter of its own, or symmetric memory, which gradients="mxfp8" would '
            'replace; take that off, or use gradients="exact"'
        )
    _check_between_steps(group.params)
    for name, param in params.items():
        check_dtype(f"the gathered {name}", param.compute_dtype)

"""`enable_fsdp` and its handle."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence

from torch import nn

from mxshard.compute.choice import Plan, fp8_gemms_of
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.fsdp.frozen import guard_loading
from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.gradients import GroupReduction, gradient_bytes
from mxshard.fsdp.masters import master_view
from mxshard.fsdp.passes import Passes
from mxshard.fsdp.private.groups import Group, groups_of
from mxshard.fsdp.private.params import Param
from mxshard.fsdp.two_planes import COMPILED_CHECKPOINT, TwoPlaneGather
from mxshard.policy.options import Policy, check_compute
from mxshard.policy.report import Report
from mxshard.policy.selection import Select, check_model, choose, weights_of
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.checks import check_dtype, check_recipe, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import hops_of
from mxshard.weights.health import Health, HealthCheck

_Cast = dict[Group, dict[str, Param]]  # in FSDP2's order


class FSDPHandle:
    """What `enable_fsdp` did to a model. `print(handle)` shows the report. `remove()` clears `is_attached`."""

    def __init__(self, model: nn.Module, planned: Plan, cast: _Cast, groups: list[Group], comms: list[Comm]) -> None:
        policy = planned.policy
        self._reductions = agree(comms, lambda: _reductions(cast, policy)) if policy.gradients == "mxfp8" else []
        self.policy, self._planned, self._passes, self.is_attached = policy, planned, Passes(), True
        self._model, self._health = model, HealthCheck()
        kind = GroupGather if policy.recipe and len(policy.recipe.planes) == 1 else TwoPlaneGather
        self._gathers = [kind(group, params, self._passes, planned) for group, params in cast.items()]
        for gather in self._gathers:
            gather.attach()
        for reduction in self._reductions:
            reduction.attach()
        self._undo_copy_ins = [group.take_over_copy_in() for group in groups if not group.is_taken_over]
        planned.attach()
        self._passes.attach(model, (cast for gather in self._gathers for cast in gather.casts.values()))
        held = {name: param for gather in self._gathers for name, param in gather.frozen_params.items()}
        self._guard = guard_loading(model, held, comms) if held else None

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        totals = Counter(gradient_bytes({each.group: each.params.values() for each in self._gathers}, self._reductions))
        for gather in self._gathers:
            totals.update(gather.step_bytes())
        cast = {name: param.shape for gather in self._gathers for name, param in gather.params.items()}
        notes = dict.fromkeys(filter(None, (gather.note() for gather in self._gathers)))
        return self._planned.report(cast=cast, notes=list(notes), **totals)

    def health(self) -> Health:
        """Whether quantization is hurting: print it for the worst few weights. Call it on every rank, between steps."""
        if not self.is_attached:
            raise ValueError("this handle was removed, so nothing is cast; call enable_fsdp again")
        return self._health(master_view(self._model), self.policy.recipe)

    def remove(self) -> None:
        """Restores FSDP2's own collectives. Call it on every rank, between steps.

        Weights that were held as bytes become plain shards of their decoded values.
        """
        if self.is_attached:
            _check_between_steps([param for gather in self._gathers for param in gather.group.params])
            for gather in self._gathers:
                gather.detach()
            for undo in self._undo_copy_ins:
                undo()
            self._passes.detach()
            self._planned.detach()
            if self._guard is not None:
                self._guard.remove()
            self.is_attached = False

    def exchange_at_every_gather(self) -> None:
        """For a model that changes its masters inside a forward or backward pass. Call it on every rank."""
        self._passes.exchange_at_every_gather()

    def __str__(self) -> str:
        return str(self.report())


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
    handle = FSDPHandle(model, *chosen, groups, comms)
    for note in handle.report().notes:
        warnings.warn(note, stacklevel=2)
    return handle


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
    planned, _ = chosen
    return planned.policy.facts() | dict.fromkeys(planned.cast, "it cast") | dict.fromkeys(planned.frozen, "it frozen")


def _choose(model: nn.Module, groups: list[Group], policy: Policy) -> tuple[Plan, _Cast]:
    recipe = policy.recipe
    check_recipe(recipe)
    assert recipe is not None
    check_compute(policy.compute, recipe, {group.device for group in groups})
    if len(recipe.planes) > 1 and "square" in recipe.planes:
        raise ValueError(f"recipe.planes is {recipe.planes}; FSDP2 takes one plane, or rowwise with colwise")
    if any(group.is_taken_over for group in groups):
        raise ValueError("enable_fsdp is already on for this model; call remove() on its handle first")
    weights = weights_of(model)
    skipped = choose(model, weights, policy.select, policy.exclude)
    names = {(use.module, use.path[-1]): weight.name for weight in weights for use in weight.uses}
    chosen = {}
    for group in groups:
        params = {names[param.place]: param for param in group.params if names[param.place] not in skipped}
        if params and group.process_group is not None:
            _check_group(group, params, recipe, policy.gradients)
            chosen[group] = params
    gathered = {name for params in chosen.values() for name in params}
    for name in (weight.name for weight in weights if weight.name not in skipped and weight.name not in gathered):
        if policy.select is not None or not chosen:
            raise ValueError(
                f"{name} is selected, but FSDP2 does not gather it; shard it, or leave it out with exclude"
            )
        skipped[name] = "not gathered by FSDP2"
    cast = {name: param for params in chosen.values() for name, param in params.items()}
    parallel = {name: param.shape for name, param in cast.items() if param.is_tensor_parallel}
    planned = Plan(policy, weights, skipped, fp8_gemms_of(groups[0].device), parallel)
    frozen = set(planned.frozen)
    for group, params in chosen.items():
        for name, param in params.items():
            for format in (policy.frozen_recipe if name in frozen else recipe).formats:
                if obstacle := param.obstacle(format, Comm(group.process_group).size):
                    raise ValueError(f"{name} cannot be cast exactly: {obstacle}, or leave it out with exclude")
    casters = {name: (group, name in frozen) for group, params in chosen.items() for name in params}
    planned.check_scale_groups(casters.get, "give them one fully_shard call, and freeze both or neither")
    for name in planned.frozen:
        if cast[name].master().is_meta:
            raise ValueError(
                f'{name} is on the meta device, and frozen="{policy.frozen}" casts it now; call enable_fsdp after the '
                "weights are loaded"
            )
        check_tensor(name, cast[name].master())
    return planned, chosen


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

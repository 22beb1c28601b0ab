"""`enable_fsdp` and its handle."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from mxshard.compute.choice import Compute, check_compute, choose_compute
from mxshard.formats.recipe import BLOCKS, SQUARE, Recipe
from mxshard.fsdp.frozen_loading import guard_loading
from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.gradients import GroupReduction, gradient_bytes
from mxshard.fsdp.passes import Passes
from mxshard.fsdp.private.groups import Group, groups_of
from mxshard.fsdp.private.params import Param
from mxshard.fsdp.two_planes import COMPILED_CHECKPOINT, TwoPlaneGather
from mxshard.policy.frozen import check_frozen, choose_frozen, frozen_notes
from mxshard.policy.options import check_gradients
from mxshard.policy.report import Report
from mxshard.policy.selection import Select, check_model, choose, weights_of
from mxshard.runtime.agreement import agree
from mxshard.runtime.checks import check_dtype, check_recipe, check_tensor
from mxshard.runtime.comm import Comm
from mxshard.runtime.nodes import hops_of


class _Options(NamedTuple):
    recipe: Recipe
    compute: str
    gradients: str
    frozen: str
    ranks_per_node: int | None


class _Choice(NamedTuple):
    cast: dict[Group, dict[str, Param]]  # in FSDP2's order
    skipped: dict[str, str]
    compute: Compute
    frozen: tuple[str, ...]  # the weights that are held as bytes
    notes: list[str]


class FSDPHandle:
    """What `enable_fsdp` did to a model. `print(handle)` shows the report."""

    def __init__(
        self,
        gathers: list[GroupGather],
        reductions: list[GroupReduction],
        passes: Passes,
        choice: _Choice,
        guard: RemovableHandle | None,
    ) -> None:
        self._gathers, self._passes, self._choice, self._attached = gathers, passes, choice, True
        self._reductions, self._guard = reductions, guard

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        cast = {name: param.shape for gather in self._gathers for name, param in gather.params.items()}
        mxfp8, bf16, exchanged = map(sum, zip(*(gather.step_bytes() for gather in self._gathers), strict=True))
        notes = dict.fromkeys(filter(None, (gather.note() for gather in self._gathers)))
        _, skipped, (fp8, decoded), frozen, more_notes = self._choice
        reduced = gradient_bytes({gather.group: gather.params.values() for gather in self._gathers}, self._reductions)
        return Report(
            cast, dict(skipped), mxfp8, bf16, exchanged, (*notes, *more_notes), fp8, dict(decoded), frozen, **reduced
        )

    def remove(self) -> None:
        """Restores FSDP2's own collectives. Call it on every rank, between steps.

        Weights that were held as bytes become plain shards of their decoded values.
        """
        if self._attached:
            _check_between_steps([param for gather in self._gathers for param in gather.group.params])
            for gather in self._gathers:
                gather.detach()
            self._passes.detach()
            if self._guard is not None:
                self._guard.remove()
            self._attached = False

    @property
    def is_attached(self) -> bool:
        """False after `remove()`."""
        return self._attached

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
    """Makes FSDP2 gather `model`'s weights as MXFP8. Call it on every rank, after `fully_shard`, between steps.

    Modules compute with the cast weights, and gradients pass straight through to the masters.

    Args:
        model: The root of the sharded model. It may still be on the meta device, unless `frozen` is "mxfp8".
        recipe: One plane for both passes, or rowwise for the forward pass and colwise for the backward pass.
        select: `select(name, param)` says whether to cast a weight. By default all matrices are cast except
            embeddings, the output head, router gates, norms, biases and tiny weights.
        exclude: Globs of parameter or module names, which are taken out of that selection.
        compute: "decoded" gives modules plain tensors. With "fp8", large linear layers multiply the gathered bytes on
            FP8 tensor cores.
        gradients: With "mxfp8", the cast weights' gradients travel as MXFP8, and are summed in FP32.
        frozen: With "mxfp8", cast weights that need no gradient are cast now, and only their bytes are kept.
        ranks_per_node: How many ranks of the job share a node, for the two hops of MXFP8 gradients. By default it is
            found from their host names.
    """
    check_model(model)
    groups = groups_of(model)
    if not groups:
        raise ValueError("model has no parameters under FSDP2; call fully_shard on it first")
    process_groups = {id(pg): pg for group in groups for param in group.params for pg in param.process_groups()}
    comms = [Comm(process_group) for process_group in process_groups.values()]
    options = _Options(recipe, compute, gradients, frozen, ranks_per_node)
    choice = agree(
        comms,
        lambda: _choose(model, groups, select, exclude, options),
        lambda choice: {"the recipe": recipe} | options._asdict() | _describe(choice),
    )
    reductions = agree(comms, lambda: _reductions(choice, ranks_per_node)) if gradients == "mxfp8" else []
    kind, passes = GroupGather if len(recipe.planes) == 1 else TwoPlaneGather, Passes()
    gathers = [
        kind(group, params, recipe, passes, choice.compute.fp8, choice.frozen) for group, params in choice.cast.items()
    ]
    for gather in gathers:
        gather.attach()
    for reduction in reductions:
        reduction.attach()
    passes.attach(model, (cast for gather in gathers for cast in gather.casts.values()))
    held = {name: param for gather in gathers for name, param in gather.frozen_params.items()}
    handle = FSDPHandle(gathers, reductions, passes, choice, guard_loading(model, held, comms) if held else None)
    for note in handle.report().notes:
        warnings.warn(note, stacklevel=2)
    return handle


def _reductions(choice: _Choice, ranks_per_node: int | None) -> list[GroupReduction]:
    """Collective. Uneven nodes may show in one shard group only, so the caller makes the ranks agree."""
    comms = {group: comm for group in choice.cast if (comm := Comm(group.process_group)).size > 1}
    hops, fault = {}, None
    for group, comm in comms.items():
        try:
            hops[group] = hops_of(comm, ranks_per_node, group.device)
        except ValueError as error:  # ranks that have not seen it are waiting in the next group's collectives
            fault = error
    if fault is not None:
        raise fault
    return [GroupReduction(group, choice.cast[group].values(), each) for group, each in hops.items()]


def _check_between_steps(params: list[Param]) -> None:
    if any(param.holds_gradient() for param in params):
        raise ValueError("gradients are being accumulated and would be lost; make this call after the optimizer step")


def _describe(choice: _Choice) -> dict[str, str]:
    cast = {name: "it cast" for params in choice.cast.values() for name in params}
    return cast | dict.fromkeys(choice.frozen, "it frozen")


def _choose(
    model: nn.Module, groups: list[Group], select: Select | None, exclude: Sequence[str], options: _Options
) -> _Choice:
    recipe, compute, gradients, frozen, ranks_per_node = options
    check_recipe(recipe)
    check_compute(compute, recipe, {group.device for group in groups})
    check_gradients(gradients, ranks_per_node, recipe)
    check_frozen(frozen, recipe)
    if len(recipe.planes) > 1 and "square" in recipe.planes:
        raise ValueError(f"recipe.planes is {recipe.planes}; FSDP2 takes one plane, or rowwise with colwise")
    if any(group.is_taken_over for group in groups):
        raise ValueError("enable_fsdp is already on for this model; call remove() on its handle first")
    weights = weights_of(model)
    skipped = choose(model, weights, select, exclude)
    names = {(use.module, use.path[-1]): weight.name for weight in weights for use in weight.uses}
    chosen = {}
    for group in groups:
        params = {names[param.place]: param for param in group.params if names[param.place] not in skipped}
        if params and group.process_group is not None:
            _check_group(group, params, recipe, gradients)
            chosen[group] = params
    gathered = {name for params in chosen.values() for name in params}
    for name in (weight.name for weight in weights if weight.name not in skipped and weight.name not in gathered):
        if select is not None or not chosen:
            raise ValueError(
                f"{name} is selected, but FSDP2 does not gather it; shard it, or leave it out with exclude"
            )
        skipped[name] = "not gathered by FSDP2"
    parallel = {name for params in chosen.values() for name, param in params.items() if param.is_tensor_parallel}
    cast = [weight for weight in weights if weight.name in gathered]
    held = choose_frozen(frozen, cast)
    _check_masters({name: param for params in chosen.values() for name, param in params.items() if name in held})
    products = choose_compute(compute, cast, parallel)
    return _Choice(chosen, skipped, products, held, products.notes() + frozen_notes(frozen, held))


def _check_masters(frozen: dict[str, Param]) -> None:
    for name, param in frozen.items():
        if param.master().is_meta:
            raise ValueError(
                f'{name} is on the meta device, and frozen="mxfp8" casts it now; call enable_fsdp after the weights '
                "are loaded"
            )
        check_tensor(name, param.master())


def _check_group(group: Group, params: dict[str, Param], recipe: Recipe, gradients: str) -> None:
    if group.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{group.name} is sharded on device {group.device}; use a CPU or CUDA mesh")
    if group.reshards_to_fewer_ranks:
        raise ValueError(f"{group.name} has an integer reshard_after_forward, which MXFP8 cannot follow; use a bool")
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
        for plane in recipe.planes:
            if obstacle := param.obstacle(BLOCKS[plane], Comm(group.process_group).size):
                raise ValueError(f"{name} cannot be cast exactly: {obstacle}, or leave it out with exclude")

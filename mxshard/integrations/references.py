"""The reference model of a TRL trainer. Unless it is cast like its policy, the cast's error counts as a reward."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from mxshard.compute.choice import DECODED_IN_THE_POLICY
from mxshard.compute.decoders.binding import LayerBinding
from mxshard.compute.layers import fused_binding
from mxshard.core.handle import Handle
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.groups import reshard
from mxshard.integrations.callback import attached_handle, enable_on_all_ranks
from mxshard.integrations.enabling import is_deepspeed_engine
from mxshard.policy.selection import Use, weights_of
from mxshard.weights.masters import loaded_format

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")


def check_settings(args: Any) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise ValueError(
            "precompute_ref_log_probs=True runs the reference before its weights are cast, so an untrained policy "
            "would seem to differ from it; set precompute_ref_log_probs=False"
        )


def is_synchronized(args: Any) -> bool:
    return getattr(args, "sync_ref_model", False)


def check_sync_is_exact(model: nn.Module, reference: nn.Module, recipe: Recipe) -> None:
    reshard(reference)  # after an evaluation, its parameters may not be its masters
    for master, copy in zip(model.parameters(), reference.parameters(), strict=False):
        if copy.itemsize < master.itemsize and copy.dtype != recipe.round_through:
            raise ValueError(
                f"sync_ref_model=True would round the policy's masters to ref_model's {copy.dtype}, and the two would "
                f"then be cast to different values; load model, and any ref_model, with dtype={master.dtype}"
            )


def check_both_or_neither_cast(model: nn.Module, reference: nn.Module | None) -> None:
    if reference is not None and bool(attached_handle(model)) != bool(attached_handle(reference)):
        raise ValueError(
            "only one of model and ref_model is cast, so they cannot be compared; call remove() on both "
            "callback.handle and callback.reference_handle"
        )


def cast_like(reference: nn.Module, model: Any, handle: Handle) -> Handle:
    """Collective. The reference keeps its masters, since `sync_ref_model` writes to them, and has no gradients."""
    if is_deepspeed_engine(reference):  # it has no optimizer, and so no masters but its parameters
        reference = reference.get_submodule("module")
    if earlier := attached_handle(reference):
        earlier.remove()
    options = dataclasses.replace(handle.policy, frozen="masters", gradients="exact", ranks_per_node=None)
    report = handle.report()
    formats = {handle.plan.loaded.get(name) or handle.plan.recipe_of(name).format for name in report.frozen}
    if foreign := formats - {*map(loaded_format, reference.parameters()), handle.policy.recipe.format}:  # type: ignore[union-attr]
        raise ValueError(
            f"ref_model cannot be cast like a policy with frozen weights in {foreign.pop().name}; leave ref_model out, "
            "so that the policy's own base is the reference"
        )
    ids = {weight.name: id(weight.param) for weight in weights_of(model)}
    cast, decoded = ({ids[name] for name in names} for names in (report.cast, report.decoded))
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    twins = {_PEFT_WRAPPERS.sub("", ".".join(use.path)): each for each in weights_of(base) for use in each.uses}
    # Adapters change the names that `select` and `exclude` see, so only another architecture is given those.
    if not all(weight.name in twins for weight in weights_of(reference)):
        return enable_on_all_ranks(reference, **vars(options))
    options = dataclasses.replace(options, select=lambda name, _: id(twins[name].param) in cast, exclude=())
    earlier_names = DECODED_IN_THE_POLICY.set({name for name, twin in twins.items() if id(twin.param) in decoded})
    try:
        reference_handle = enable_on_all_ranks(reference, **vars(options))
    finally:
        DECODED_IN_THE_POLICY.reset(earlier_names)
    _fuse_alike([(weight.uses[0], twins[weight.name].uses[0]) for weight in weights_of(reference)])
    return reference_handle


def _fuse_alike(pairs: Sequence[tuple[Use, Use]]) -> None:
    """Of each weight in the reference and in the policy. What is fused rounds otherwise than what is not."""
    in_nodes = {
        linear
        for layer in _fused_layers([twin for _, twin in pairs])
        for product in layer.fused_products()
        for linear in product
    }
    kept_out = {use.module for use, twin in pairs if twin.module not in in_nodes}
    for layer in _fused_layers([use for use, _ in pairs]):
        layer.keep_out(kept_out)
    for use, twin in pairs:  # the parent is an MLP for a linear layer, and a decoder layer for its norms
        if (binding := fused_binding(use.parent)) and not fused_binding(twin.parent):
            binding.reason_not_to_fuse = "the same module of its policy is not fused"


def _fused_layers(uses: Sequence[Use]) -> list[LayerBinding]:
    around = dict.fromkeys(module for use in uses for module in use.ancestors.values())
    return [binding for module in around if isinstance(binding := fused_binding(module), LayerBinding)]

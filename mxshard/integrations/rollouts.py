"""TRL's sync to vLLM. It reads the masters, which are not the policy that is trained."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mxshard.integrations.callback import attached_handle
from mxshard.policy.default_rule import unwrapped_path
from mxshard.policy.selection import weights_of
from mxshard.tensors.planes import plane_of
from mxshard.weights.amax import amax_of_each
from mxshard.weights.masters import assemble, local_part


def send_cast_weights(generation: Any) -> None:
    """`generation` is a trainer's `vllm_generation`."""
    if not hasattr(type(generation), "_iter_model_params"):
        raise RuntimeError("this release of TRL would send vLLM weights that are not cast; use TRL 1.21, or no vLLM")
    generation.lora_sync = False  # the server's own base is not cast, so it gets merged weights and not the adapter
    generation._iter_model_params = lambda: _with_casts(
        generation.model, type(generation)._iter_model_params(generation)
    )


@torch.no_grad()
def _with_casts(model: nn.Module, weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Collective. DeepSpeed's parameters, and those that are held as bytes, already have their cast values."""
    if (handle := attached_handle(model)) is None:
        yield from weights
        return
    view, recipe = handle.master_view(), handle.policy.recipe
    named = {name: view.master_of(param) for name, param, _ in weights_of(model) if "original_module" not in name}
    masters = {name: each for name, each in named.items() if each.policy and not (each.cut or each.is_held_as_bytes)}
    amax = amax_of_each(masters, recipe, view.device)
    names = {".".join(unwrapped_path(name)).removeprefix("base_model.model."): name for name in masters}
    for sent_name, sent in weights:
        if (name := names.get(sent_name)) is not None:
            is_merged = "base_layer" in name
            master = masters[name].values if is_merged else sent
            master = assemble(local_part(master), master) if isinstance(master, DTensor) else master.contiguous()
            cast = plane_of(master, recipe, amax.get(name), masters[name].is_transposed).dequantize()
            sent = (cast + (sent.float() - master) if is_merged else cast).to(sent.dtype)
        yield sent_name, sent

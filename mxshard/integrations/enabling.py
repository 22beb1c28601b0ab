"""`enable`: the one call, for a model in any form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from mxshard.core.handle import Handle
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.fsdp.enable import enable_fsdp
from mxshard.plain.handle import enable_plain
from mxshard.policy.selection import Select, check_model


def enable(
    model: nn.Module,
    recipe: Recipe = SQUARE,
    select: Select | None = None,
    exclude: Sequence[str] = (),
    compute: str = "auto",
    gradients: str = "exact",
    frozen: str = "masters",
    ranks_per_node: int | None = None,
) -> Handle:
    """Makes `model` compute with the cast of its weights, in FP8 where that pays. Gradients pass straight through.

    Call it between steps, once the model is on its device and has its adapters. If the model is shared between ranks,
    call it on each. The keywords are those of `enable_fsdp`.

    By default these weights are not cast, by their names or by their modules:

        embeddings     "embed", wte, wpe, shared, *_emb; nn.Embedding, nn.EmbeddingBag
        output heads   "lm_head", embed_out, unembed, lm_out; outside the numbered layers, head, heads, output,
                       output_layer, classifier, score, logits; the result of get_output_embeddings()
        routers        "router", shared_expert_gate, gate.wg, a gate beside experts; *Router*, *Gate
        norms          "norm", ln_*; *Norm*, but never an nn.Linear
        convolutions   "conv", with three or more dimensions; torch's convolutions
        others         "bias", A_log, LoRA's adapters, a side under 32; transformers' _keep_in_fp32_modules

    The rule sees through PEFT's wrappers and parametrizations. A checkpoint has only names, so there a gate is a
    router unless an up* or down* lies beside it.

    Args:
        model: A plain module, one in DistributedDataParallel, one under FSDP2, or a DeepSpeed engine. The parameters
            of the first two stay the masters, so optimizers and checkpoints need no change.
        compute: With a recipe that has no FP8 products, "auto" decodes, and the report says so.
    """
    check_model(model)
    obstacle = obstacle_to_fp8(model, recipe) if compute == "auto" else None
    options: dict[str, Any] = {"recipe": recipe, "select": select, "exclude": exclude, "gradients": gradients}
    options |= {"compute": "decoded" if obstacle else compute, "frozen": frozen, "ranks_per_node": ranks_per_node}
    handle: Handle
    if is_deepspeed_engine(model):
        from mxshard.integrations import deepspeed

        handle = deepspeed.enable(model, **options)
    else:
        handle = (enable_fsdp if is_sharded(model) else enable_plain)(model, **options)
    if obstacle:
        handle.plan.notes.append(f"Products are decoded: {obstacle}.")
    return handle


def obstacle_to_fp8(model: nn.Module, recipe: object) -> str | None:
    if isinstance(recipe, Recipe) and (recipe.formats != SQUARE.formats if is_sharded(model) else recipe != SQUARE):
        return "FP8 products need recipe=mxshard.SQUARE"
    return None


def is_deepspeed_engine(model: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())

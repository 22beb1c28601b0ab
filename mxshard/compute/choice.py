"""How each cast weight is held and multiplied, and why."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import nn

from mxshard.policy.options import Policy
from mxshard.policy.report import Report
from mxshard.policy.selection import Weight

SHORTEST_SIDE = 1024  # below it, casting the activations costs far more than the faster product saves


def plan(
    policy: Policy, weights: Sequence[Weight], skipped: dict[str, str], tensor_parallel: Collection[str] = ()
) -> Report:
    """The report, with no bytes counted yet."""
    cast, notes = [weight for weight in weights if weight.name not in skipped], []
    multiplied = cast if policy.compute == "fp8" else []
    reasons = {weight.name: _reason_to_decode(weight, weight.name in tensor_parallel) for weight in multiplied}
    decoded = {name: reason for name, reason in reasons.items() if reason}
    fp8 = tuple(name for name in reasons if name not in decoded)
    if decoded and not fp8:
        example = "{} ({})".format(*next(iter(decoded.items())))
        notes.append(f'compute="fp8" changes nothing here, since every cast weight is decoded, such as {example}.')
    frozen = tuple(name for name, param, _ in cast if policy.frozen == "mxfp8" and not param.requires_grad)
    if policy.frozen == "mxfp8" and not frozen:
        notes.append('frozen="mxfp8" changes nothing here, since no cast weight is frozen. Freeze the weights first.')
    shapes = {name: tuple(param.shape) for name, param, _ in cast}
    return Report(shapes, skipped, 0, 0, 0, tuple(notes), fp8, decoded, frozen)


def _reason_to_decode(weight: Weight, is_tensor_parallel: bool) -> str | None:
    modules = [use.module for use in weight.uses]
    if weight.param.dim() > 2:
        return "a stack of matrices, for which a grouped FP8 GEMM does not repay its casts"
    if min(weight.param.shape) < SHORTEST_SIDE:
        return f"too small to gain: a side is under {SHORTEST_SIDE}"
    if all(isinstance(module, (nn.Embedding, nn.EmbeddingBag)) for module in modules):
        return "an embedding, which is not multiplied"
    whole = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
    if any(isinstance(holder, whole) for use in weight.uses for holder in (use.module, use.parent)):
        return "multiplied inside one of torch's own functions"
    if any("parametrizations" in use.path for use in weight.uses):
        return "parametrized, so its layer multiplies another tensor"
    if is_tensor_parallel and not all(map(_has_plain_linear_forward, modules)):
        return "tensor-parallel, and not in a plain nn.Linear"
    return None


def _has_plain_linear_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Linear.forward

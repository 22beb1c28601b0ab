"""Which of the cast weights are multiplied in FP8 under `compute="fp8"`, and why the others are decoded."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import nn

from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import Weight

SHORTEST_SIDE = 1024  # below it, casting the activations costs far more than the faster product saves


class Compute(NamedTuple):
    """The fields of the same names in a `Report`."""

    fp8: tuple[str, ...] = ()
    decoded: dict[str, str] = {}  # noqa: RUF012

    def notes(self) -> list[str]:
        if self.fp8 or not self.decoded:
            return []
        name, reason = next(iter(self.decoded.items()))
        return [f'compute="fp8" changes nothing here, since every cast weight is decoded, such as {name} ({reason}).']


def check_compute(compute: object, recipe: Recipe | None, devices: Iterable[torch.device]) -> None:
    if compute not in ("decoded", "fp8"):
        raise ValueError(f'compute must be "decoded" or "fp8"; got {compute!r}')
    if compute == "decoded":
        return
    if recipe is None or recipe.planes != ("square",) or recipe.element != torch.float8_e4m3fn:
        raise ValueError(f'compute="fp8" needs one square E4M3 plane, and recipe is {recipe}; use mxshard.SQUARE')
    for device in devices:
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
            raise ValueError(
                f'compute="fp8" needs the FP8 tensor cores of an NVIDIA GPU from Ada or Hopper on, which '
                f'{torch.cuda.get_device_name(device)} is not; use compute="decoded"'
            )


def choose_compute(compute: str, cast: Iterable[Weight], tensor_parallel: Collection[str] = ()) -> Compute:
    if compute == "decoded":
        return Compute()
    reasons = {weight.name: _reason_to_decode(weight, weight.name in tensor_parallel) for weight in cast}
    fp8 = tuple(name for name, reason in reasons.items() if reason is None)
    return Compute(fp8, {name: reason for name, reason in reasons.items() if reason is not None})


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

"""The options that `enable_fsdp`, `ZeroOptimizer`, the callbacks and DeepSpeed share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from mxshard.formats.recipe import MXFP4, NVFP4, SQUARE, Recipe
from mxshard.policy.patterns import check_patterns
from mxshard.policy.selection import Select
from mxshard.runtime.checks import check_recipe
from mxshard.runtime.nodes import check_ranks_per_node

FOUR_BITS = {"nvfp4": NVFP4, "mxfp4": MXFP4}


@dataclass(frozen=True)
class Policy:
    """`enable_fsdp` describes the fields. Construction checks them, so make one inside `agree`."""

    recipe: Recipe | None = SQUARE
    select: Select | None = None
    exclude: Sequence[str] = ()
    compute: str = "decoded"
    gradients: str = "exact"
    frozen: str = "masters"
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        recipe = self.recipe
        if recipe is not None:
            check_recipe(recipe)
        object.__setattr__(self, "exclude", tuple(check_patterns("exclude", self.exclude)))
        check_compute(self.compute, recipe, ())
        if self.gradients not in ("exact", "mxfp8"):
            raise ValueError(f'gradients must be "exact" or "mxfp8"; got {self.gradients!r}')
        if self.gradients == "mxfp8" and recipe is None:
            raise ValueError('gradients="mxfp8" needs cast weights, and recipe is None; pass a recipe')
        if self.frozen not in ("masters", "mxfp8", *FOUR_BITS):
            raise ValueError(f'frozen must be "masters", "mxfp8", "nvfp4" or "mxfp4"; got {self.frozen!r}')
        if self.frozen != "masters" and (recipe is None or len(recipe.planes) != 1):
            raise ValueError(
                f'frozen="{self.frozen}" keeps one plane of a weight, and recipe is {recipe}; use mxshard.SQUARE'
            )
        name = recipe.format.name.lower() if recipe else None
        if name in FOUR_BITS and self.frozen not in ("masters", name):
            raise ValueError(f'frozen is "{self.frozen}", but a model in four bits has one format; use frozen="{name}"')
        check_ranks_per_node(self.ranks_per_node)

    @property
    def frozen_recipe(self) -> Recipe:
        """That of the weights which are held as bytes."""
        recipe = self.recipe or SQUARE
        return recipe if recipe.format.has_four_bits else FOUR_BITS.get(self.frozen, recipe)

    def facts(self) -> dict[str, object]:
        """What all ranks must agree on. They compare the outcome of `select` and `exclude` instead of those."""
        names = "compute", "gradients", "frozen", "ranks_per_node"
        return {"the recipe": self.recipe} | {name: getattr(self, name) for name in names}


def has_fp8_gemm(gpu: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(gpu) >= (8, 9)


def check_compute(compute: object, recipe: Recipe | None, devices: Iterable[torch.device]) -> None:
    if compute not in ("decoded", "fp8", "auto"):
        raise ValueError(f'compute must be "decoded", "fp8" or "auto"; got {compute!r}')
    if compute == "decoded":
        return
    if recipe is not None and recipe.format.has_four_bits:
        raise ValueError(
            f'compute is "{compute}", but products of {recipe.format.name} weights are decoded; leave it out'
        )
    if recipe is None or recipe.formats != SQUARE.formats:
        raise ValueError(f'compute="{compute}" needs one square E4M3 plane, and recipe is {recipe}; use mxshard.SQUARE')
    for device in devices:
        if compute == "fp8" and device.type == "cuda" and not has_fp8_gemm(device):
            raise ValueError(
                f'compute="fp8" needs the FP8 tensor cores of an NVIDIA GPU from Ada or Hopper on, which '
                f'{torch.cuda.get_device_name(device)} is not; use compute="auto" or "decoded"'
            )

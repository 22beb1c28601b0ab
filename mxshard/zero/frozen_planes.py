"""The frozen weights that ZeRO holds as bytes, under `frozen="mxfp8"`. They have no masters."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import Weight
from mxshard.tensors.planes import MXTensor, quantize
from mxshard.zero import plane_parameters


class FrozenPlanes:
    """Every rank has the whole weights, so it casts them itself. The model's parameters then share these planes."""

    def __init__(
        self, weights: Iterable[Weight], recipe: Recipe | None, fp8: Collection[str], dtype: torch.dtype | None
    ) -> None:
        self._recipe = recipe
        self.tensors: dict[str, MXTensor] = {}
        for weight in weights:
            self.tensors[weight.name] = tensor = self._cast(weight.param)
            (plane,) = tensor.planes.values()
            plane_parameters.freeze(weight, plane, dtype or weight.param.dtype, multiplies_bytes=weight.name in fp8)

    def values(self, name: str) -> Tensor:
        """What a checkpoint holds in place of the master."""
        return self.tensors[name].dequantize(torch.float32)

    def load(self, name: str, values: Tensor) -> None:
        """Its own values leave the bytes alone, since casting them again may give other bytes."""
        if not torch.equal(values, self.values(name)):
            (held,), (new,) = self.tensors[name].planes.values(), self._cast(values).planes.values()
            plane_parameters.copy_plane(held.data, held.scales, new)

    def _cast(self, values: Tensor) -> MXTensor:
        assert self._recipe is not None
        return quantize(values.detach(), self._recipe)

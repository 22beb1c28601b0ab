"""What becomes of gathered planes. A consumer keeps its weights in one buffer, which FSDP2 frees when it reshards."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mxshard.compute.fp8_weight import PlaneWeight
from mxshard.formats.blocks import scale_shape
from mxshard.formats.recipe import BLOCKS, Recipe
from mxshard.fsdp.private.params import Param, alias, reallocate
from mxshard.sharded.packet import ChunkPlace
from mxshard.sharded.unpack import Slot, Unpacker


class Consumer:
    """Turns the planes of some of a group's weights into their unsharded parameters."""

    def __init__(
        self, params: Sequence[Param], places: Sequence[ChunkPlace], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._unpacker = Unpacker(places, dtype)
        with torch.inference_mode(False), torch.no_grad():
            self._memory = torch.empty(self._unpacker.size, dtype=dtype, device=device)
            for param, slot in zip(params, self._unpacker.slots, strict=True):
                param.set_unsharded(self._weight(param, slot), self._memory)

    def consume(self, packets: Tensor, recipe: Recipe) -> None:
        reallocate(self._memory)
        self._unpacker(packets, recipe, self._memory)

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        raise NotImplementedError


class Decoder(Consumer):
    """Gives modules plain tensors of `dtype`."""

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        return alias(self._memory, slot.elements, param.shape, self._memory.dtype)


class PlaneKeeper(Consumer):
    """Gives modules weights that are backed by their planes. Its `dtype` is uint8."""

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        return PlaneWeight(
            alias(self._memory, slot.elements, param.shape, torch.uint8),
            alias(self._memory, slot.scales, scale_shape(param.shape, BLOCKS["square"]), torch.uint8),
            alias(self._memory, slot.largest_scale, (), torch.float32),
            param.compute_dtype,
        )

"""What becomes of gathered planes. A consumer keeps its weights in one buffer, which FSDP2 frees when it reshards."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mxshard.formats.blocks import scale_shape
from mxshard.formats.recipe import BLOCKS, Recipe
from mxshard.fsdp.private.params import Param
from mxshard.sharded.packet import ChunkPlace
from mxshard.sharded.unpack import Slot, Unpacker
from mxshard.training.plane_weight import PlaneWeight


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
        self._storage, self._bytes = self._memory.untyped_storage(), self._memory.nbytes

    def consume(self, packets: Tensor, recipe: Recipe) -> None:
        if self._storage.nbytes() != self._bytes:
            self._storage.resize_(self._bytes)
        self._unpacker(packets, recipe, self._memory)

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        raise NotImplementedError

    def _alias(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Part of the buffer. Unlike a view it has its own version, so autograd does not see the buffer refilled."""
        return self._memory.new_empty(0, dtype=dtype).set_(self._memory.untyped_storage(), offset, shape)


class Decoder(Consumer):
    """Gives modules plain tensors of `dtype`."""

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        return self._alias(slot.elements, param.shape, self._memory.dtype)


class PlaneKeeper(Consumer):
    """Gives modules weights that are backed by their planes. Its `dtype` is uint8."""

    def _weight(self, param: Param, slot: Slot) -> Tensor:
        return PlaneWeight(
            self._alias(slot.elements, param.shape, torch.uint8),
            self._alias(slot.scales, scale_shape(param.shape, BLOCKS["square"]), torch.uint8),
            self._alias(slot.largest_scale, (), torch.int32),
            param.compute_dtype,
        )

"""What becomes of gathered planes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.params import Param, alias, reallocate
from mxshard.sharded.packet import ChunkPlace
from mxshard.sharded.unpack import Unpacker
from mxshard.weights.byte_backed import Encoding


class Consumer:
    """Turns planes into unsharded parameters: plain tensors of `dtype`, or if that is uint8, FP8 weights.

    They lie in one buffer, which FSDP2 frees when it reshards.
    """

    def __init__(self, places: Mapping[Param, ChunkPlace], dtype: torch.dtype, device: torch.device) -> None:
        self._unpacker = Unpacker(list(places.values()), dtype)
        with torch.inference_mode(False), torch.no_grad():
            self._memory = memory = torch.empty(self._unpacker.size, dtype=dtype, device=device)
            for param, slot in zip(places, self._unpacker.slots, strict=True):
                weight = alias(memory, slot.elements, param.shape, dtype)
                if dtype == torch.uint8:
                    scales = alias(memory, slot.scales, SQUARE_FORMAT.scale_shape(param.shape), dtype)
                    largest = alias(memory, slot.largest_scale, (), torch.float32)
                    weight = FP8Weight(weight, scales, Encoding(SQUARE_FORMAT), param.compute_dtype, largest=largest)
                param.set_unsharded(weight, memory)

    def consume(self, packets: Tensor, recipe: Recipe) -> None:
        reallocate(self._memory)
        self._unpacker(packets, recipe, self._memory)

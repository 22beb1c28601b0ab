"""What becomes of gathered planes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.compute.ready import ReadyWeights
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.params import Param, alias, reallocate
from mxshard.sharded.packet import ChunkPlace
from mxshard.sharded.unpack import Products, Unpacker
from mxshard.weights.byte_backed import Encoding


class Consumer:
    """Turns planes into unsharded parameters: plain tensors of `dtype`, or if that is uint8, FP8 weights.

    They lie in one buffer, which FSDP2 frees when it reshards.
    """

    def __init__(
        self, places: Mapping[Param, ChunkPlace], dtype: torch.dtype, device: torch.device, products: Products | None
    ) -> None:
        """`products` is None, unless the weights are matrices that are multiplied in FP8: see `Unpacker`."""
        self._ready: ReadyWeights | None = None
        with torch.inference_mode(False), torch.no_grad():
            self._unpacker = unpacker = Unpacker(list(places.values()), dtype, device, products)
            self._memory = memory = torch.empty(unpacker.size, dtype=dtype, device=device)
            weights = []
            for index, (param, slot) in enumerate(zip(places, unpacker.slots, strict=True)):
                weight = alias(memory, slot.elements, param.shape, dtype)
                if dtype == torch.uint8:
                    scales = alias(memory, slot.scales, SQUARE_FORMAT.scale_shape(param.shape), dtype)
                    encoding, largest = Encoding(SQUARE_FORMAT), None if products is None else unpacker.largest[index]
                    weight = FP8Weight(weight, scales, encoding, param.compute_dtype, largest=largest)
                weights.append(param.set_unsharded(weight, memory))
            if products:
                self._ready = ReadyWeights(unpacker, weights)

    def consume(self, packets: Tensor, recipe: Recipe, in_backward: bool) -> None:
        reallocate(self._memory)
        ready = () if self._ready is None else self._ready.begin_gather(in_backward, packets.device)
        self._unpacker(packets, recipe, self._memory, *ready)

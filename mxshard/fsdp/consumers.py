"""What becomes of gathered planes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from mxshard.compute.fp8_weight import FP8Weight
from mxshard.compute.ready import ReadyWeights
from mxshard.compute.watching import Deferral
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.params import Param, alias, reallocate
from mxshard.runtime.dispatch import current_stream, never_traced
from mxshard.sharded.packet import ChunkPlace
from mxshard.sharded.unpack import Products, Unpacker
from mxshard.weights.byte_backed import Encoding


class Consumer:
    """Turns planes into unsharded parameters: plain tensors of `dtype`, or if that is uint8, FP8 weights.

    They lie in one buffer, which FSDP2 frees when it reshards.
    """

    def __init__(
        self,
        places: Mapping[Param, ChunkPlace],
        dtype: torch.dtype,
        device: torch.device,
        products: Products | None,
        fused_layers: Collection[nn.Module],
    ) -> None:
        """`products` is None, unless the weights are matrices that are multiplied in FP8: see `Unpacker`."""
        self._ready: ReadyWeights | None = None
        self.deferral = Deferral((), ())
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
                self._ready = ReadyWeights(unpacker, weights, fused_layers)
                self.deferral = self._ready.deferral
            memory.untyped_storage().resize_(0)  # as between passes

    def consume(self, packets: Tensor, recipe: Recipe, in_backward: bool) -> None:
        operands = () if self._ready is None else self._ready.begin_gather(in_backward, packets.device)
        stream = current_stream(packets.get_device()) if packets.is_cuda else None
        if self.deferral.defers(functools.partial(self._decode_late, packets, recipe, in_backward, stream)):
            self._unpacker(packets, recipe, None, *operands)
        else:
            reallocate(self._memory)
            self._unpacker(packets, recipe, self._memory, *operands)

    @never_traced
    def _decode_late(self, packets: Tensor, recipe: Recipe, in_backward: bool, stream: Any) -> None:
        """On the `stream` of the pass. The caller may be on another, and no mode that it has set is to see this."""
        on_the_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
        with on_the_stream, torch.no_grad(), _disable_current_modes(), torch._C._DisableFuncTorch():
            reallocate(self._memory)
            # The launch of a gather that writes values, so that no third kernel is compiled.
            self._unpacker(packets, recipe, self._memory, packets.new_empty(1), 0, int(not in_backward))
        if stream is not None:
            packets.record_stream(stream)  # the streams of the gather have waited only for the first unpacking
            current_stream(packets.get_device()).wait_stream(stream)

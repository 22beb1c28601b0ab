"""The all-gather hooks of one FSDP2 group: one cast before the collective, one decode for each weight after it."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.blocks import Stack
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private import Group, Param
from mxshard.runtime.comm import Comm
from mxshard.sharded.packet import pack_evenly
from mxshard.sharded.pipeline import Pipeline
from mxshard.sharded.plan import Cuts
from mxshard.tensors.ops import decode_chunks


class WeightHooks:
    """What FSDP2 takes for one weight's sharded tensor."""

    def __init__(self, owner: GroupGather, name: str, param: Param, place: slice, scales_at: int) -> None:
        self._owner, self._scales_at = owner, scales_at
        self.name, self.param, self.place = name, param, place
        self.weight = torch.empty(0)  # the unsharded parameter's memory
        self.plane: str | None = None  # what was last decoded into it

        # The form with five arguments demands the padded shard's shape, and raises on the short ranks alone.
        def pre_all_gather(mesh: Any) -> tuple[tuple[Tensor], str]:
            return owner.fragment(self)

        # FSDP2 inspects the signature at every gather, which takes longer than the hook unless it is stored.
        pre_all_gather.__signature__ = inspect.signature(pre_all_gather)  # type: ignore[attr-defined]
        self.fsdp_pre_all_gather = pre_all_gather

    def to(self, *_: Any, **__: Any) -> WeightHooks:
        """FSDP2 calls this under CPU offload. The group's cast moves the masters itself."""
        return self

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], plane: str, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor]] | None:
        (fragments,) = gathered
        if out is None:
            with torch.inference_mode(False):
                self.weight = torch.empty(self.param.shape, dtype=dtype, device=fragments.device)
        self.decode(fragments, self.place.stop - self.place.start, plane)
        self._owner.release(self, fragments)
        return (self.weight, (self.weight,)) if out is None else None

    def decode(self, fragments: Tensor, stride: int, plane: str) -> None:
        # `.data` has its own version counter; autograd has saved the weight and must not see it change.
        scales, element = fragments[self._scales_at :], self._owner.recipe.element
        decode_chunks(fragments, scales, self.weight.data, plane, element, self.param.chunk_rows, stride)
        self.plane = plane


class GroupGather:
    """Sends one plane for both passes."""

    def __init__(self, group: Group, params: dict[str, Param], recipe: Recipe) -> None:
        self.group, self.recipe, self._comm = group, recipe, Comm(group.process_group)
        shapes = [param.shape for param in params.values()]
        stack = Stack.of_many(shapes)
        chunks = np.array([param.chunk_rows for param in params.values()]) * stack.cols
        bounds = np.minimum(np.arange(self._comm.size + 1)[:, None] * chunks, stack.numel)
        cuts = Cuts(shapes, bounds[:-1], bounds[1:])
        packing = pack_evenly(cuts, recipe.planes)
        self._size = packing.size
        self._pipelines = {
            plane: Pipeline(
                cuts,
                packing,
                dataclasses.replace(recipe, planes=(plane,)),
                "seams",
                self._comm,
                group.device,
                list(params),
                offloaded=True,
            )
            for plane in recipe.planes
        }
        starts, scales = packing.data[0, 0].tolist(), packing.scales[0, 0].tolist()
        self.hooks = [
            WeightHooks(self, name, param, slice(start, stop), first - start)
            for (name, param), start, stop, first in zip(
                params.items(), starts, [*starts[1:], packing.size], scales, strict=True
            )
        ]
        self._bf16_bytes = 2 * int(chunks.sum()) * self._comm.size
        self._outgoing: tuple[Tensor, str] | None = None

    def attach(self) -> None:
        self.group.reshard()
        for hooks in self.hooks:
            hooks.param.set_hooks(hooks)

    def detach(self) -> None:
        self.group.reshard()
        for hooks in self.hooks:
            hooks.param.set_hooks(None)

    def plane_needed(self) -> str:
        return self.recipe.planes[0]

    def cast(self, plane: str) -> Tensor:
        """A new packet from the masters as they are now: nothing tells reliably whether they have changed.

        It lives only until it is sent. Buffers kept for every group would add a byte to each master element.
        """
        pipeline = self._pipelines[plane]
        masters = [self.hooks[index].param.master() for index in pipeline.plan.owned]
        packet = torch.empty(self._size, dtype=torch.uint8, device=self.group.device)
        pipeline.cast(masters, packet)
        return packet

    def fragment(self, hooks: WeightHooks) -> tuple[tuple[Tensor], str]:
        """FSDP2 asks for a group's weights in order; the first request casts them all."""
        if hooks is self.hooks[0]:
            plane = self.plane_needed()
            self._outgoing = self.cast(plane), plane
        assert self._outgoing is not None
        packet, plane = self._outgoing
        if hooks is self.hooks[-1]:
            self._outgoing = None
        return (packet[hooks.place],), plane

    def release(self, hooks: WeightHooks, fragments: Tensor) -> None:
        """Frees a weight's gathered bytes once decoded, where FSDP2 would keep them until it reshards."""
        fragments.untyped_storage().resize_(0)

    def planes_sent(self) -> list[str]:
        """One entry for each gather of a step."""
        return [self.recipe.planes[0]] * (1 + self.group.gathers_in_backward)

    def step_bytes(self) -> tuple[int, int, int]:
        """Gathered as MXFP8, gathered if it were BF16, and exchanged."""
        sent = self.planes_sent()
        exchanged = sum(self._pipelines[plane].exchange.buffer.numel() for plane in sent)
        return (
            len(sent) * self._size * self._comm.size,
            (1 + self.group.gathers_in_backward) * self._bf16_bytes,
            exchanged,
        )

    def note(self) -> str | None:
        """What in the set-up cancels the saving."""
        return None

"""The cast weights of one FSDP2 group: one cast into the collective's input, and one launch from its output."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from mxshard.core.plan import Plan
from mxshard.formats.chunks import Chunks
from mxshard.formats.recipe import Recipe
from mxshard.fsdp.consumers import Consumer
from mxshard.fsdp.frozen import FrozenShards
from mxshard.fsdp.passes import Passes
from mxshard.fsdp.private.groups import Group
from mxshard.fsdp.private.params import Param
from mxshard.fsdp.seams import GroupCast
from mxshard.runtime.comm import Comm
from mxshard.runtime.profiling import profiled
from mxshard.sharded.packet import ChunkPlace, EvenPacking, pack_evenly
from mxshard.sharded.pipeline import CastPiece
from mxshard.tensors.gemm import has_mxfp8_gemm
from mxshard.weights.masters import whole_indices
from mxshard.weights.unit import Unit


class GroupGather(Unit):
    """Sends one plane for both passes. Its packet is that of the masters, followed by that of the `frozen` weights."""

    def __init__(self, group: Group, params: dict[str, Param], passes: Passes, plan: Plan) -> None:
        assert plan.policy.recipe is not None
        self.group, self.params = group, params
        self.recipe = recipe = plan.policy.recipe
        self._plan, self._passes = plan, passes
        self.transposed = [name for name, param in params.items() if param.is_transposed]
        self._comm = Comm(group.process_group)
        frozen = params.keys() & plan.frozen
        self._recipes = {plane: dataclasses.replace(recipe, planes=(plane,)) for plane in recipe.planes}
        self._places: dict[str, ChunkPlace] = {}
        self.packet_size = 0
        self.casts: dict[str, GroupCast] = {}
        self._with_masters = with_masters = {name: param for name, param in params.items() if name not in frozen}
        if with_masters:
            packing = self._add_to_packet(with_masters, recipe)
            for plane, of_plane in self._recipes.items():
                self.casts[plane] = GroupCast(group, with_masters, packing, of_plane, self._comm)
        self._frozen_start = self.packet_size
        self.frozen_params = {name: param for name, param in params.items() if name in frozen}
        self._frozen: FrozenShards | None = None
        self._consumers: list[tuple[Consumer, Recipe | None]] = []  # with a recipe, if it is not that of the masters
        self._plane_in_flight = self.plane_held = recipe.planes[0]

    def _add_to_packet(self, params: dict[str, Param], recipe: Recipe) -> EvenPacking:
        chunks = [Chunks.of(param.shape, param.shard_dim, self._comm.size) for param in params.values()]
        packing = pack_evenly(chunks, recipe.formats, [self._plan.scale_groups.get(name) for name in params])
        for name, place in zip(params, packing.places, strict=True):
            self._places[name] = place.moved_by(self.packet_size)
        self.packet_size += packing.size
        return packing

    def attach(self) -> None:
        """Collective if there are frozen weights."""
        self.group.take_over(self, self.params.values())
        if self.frozen_params:
            packing = self._add_to_packet(self.frozen_params, recipe := self._plan.policy.frozen_recipe)
            self._frozen = FrozenShards(self.group, self.frozen_params, packing, recipe, self._comm)

    def detach(self) -> None:
        self.group.hand_back()
        if self._frozen is not None:
            self._frozen.restore_masters()
            self._frozen = None

    def masters(self) -> dict[str, Tensor]:
        return {name: param.master() for name, param in self._with_masters.items() if param.sharded.requires_grad}

    def pieces(self) -> dict[str, list[CastPiece]]:
        first, *others = (cast.cast_pieces() for cast in self.casts.values())
        for other in others:
            for name, pieces in first.items():
                pairs = zip(pieces, other[name], strict=True)
                first[name] = [one._replace(planes=[*one.planes, *two.planes]) for one, two in pairs]
        return first

    def indexer(self, name: str, piece: CastPiece) -> Callable[[Tensor], Tensor]:
        return whole_indices(self.params[name].sharded)  # type: ignore[arg-type]

    def plane_needed(self) -> str:
        return self.recipe.planes[0]

    def pack(self, row: Tensor) -> None:
        self._plane_in_flight = self.plane_needed()
        self._fill(row, self._plane_in_flight)

    def _fill(self, packet: Tensor, plane: str) -> None:
        if self.casts:
            self._passes.cast(self.casts[plane], packet)
        if self._frozen is not None:
            self._frozen.copy_into(packet[self._frozen_start : self.packet_size])
            if fault := self._frozen.fault():
                self._passes.report_frozen(fault, self._comm, packet)

    def unpack(self, packets: Tensor) -> None:
        plane = self._plane_in_flight
        if not self._passes.accepts(self._comm, packets):
            packets = self.gather_now(plane)
        self.consume(packets, plane)

    def before_pass(self) -> None:
        for consumer, _ in self._consumers:
            consumer.deferral.watch()

    def before_reshard(self) -> None:
        for consumer, _ in self._consumers:
            consumer.deferral.end()

    def before_reduction(self) -> None:
        self._passes.end_backward(self, self.casts.values())
        if self.group.reshards_after_backward:  # FSDP2 reads only their gradients until then
            for consumer, _ in self._consumers:
                consumer.deferral.stop_watching()

    def gather_now(self, plane: str) -> Tensor:
        """Every rank's packet, gathered on the current stream."""
        packet = torch.empty(self.packet_size, dtype=torch.uint8, device=self.group.device)
        self._fill(packet, plane)
        with profiled("gather"):
            packets = self._comm.gather(packet).view(self._comm.size, -1)
        return packets if self._passes.accepts(self._comm, packets) else self.gather_now(plane)

    def consume(self, packets: Tensor, plane: str) -> None:
        if not self._consumers:
            self._consumers = self._make_consumers()
        for consumer, recipe in self._consumers:
            consumer.consume(packets, recipe or self._recipes[plane], self.group.in_backward)
        for name in self.transposed:
            self.params[name].transpose_back()
        self.plane_held = plane

    def _make_consumers(self) -> list[tuple[Consumer, Recipe | None]]:
        """At the first gather, since the model may be converted to another dtype until then."""
        choice = self._plan.choice
        members: dict[tuple[torch.dtype, bool, Recipe | None], list[str]] = {}
        frozen_recipe = None if self._plan.policy.frozen_recipe == self.recipe else self._plan.policy.frozen_recipe
        for name, param in self.params.items():
            if name in choice.as_bytes:
                kind = torch.uint8, len(param.shape) == 2
            else:  # FP16 would round the values that are left ready
                is_ready = name in choice.fp8 and self._can_be_ready(name) and param.compute_dtype != torch.float16
                kind = param.compute_dtype, is_ready
            members.setdefault((*kind, frozen_recipe if name in self.frozen_params else None), []).append(name)
        consumers = []
        for (dtype, is_multiplied, recipe), names in members.items():
            inside = [
                each for each in choice.products if all(name in names and self._can_be_ready(name) for name in each)
            ]
            products = [tuple(map(names.index, each)) for each in inside] if is_multiplied else None
            places = {self.params[name]: self._places[name] for name in names}
            layers = choice.fused_layers_of(names)
            consumers.append((Consumer(places, dtype, self.group.device, products, layers), recipe))
        return consumers

    def _can_be_ready(self, name: str) -> bool:
        return not (self.params[name].is_tensor_parallel or has_mxfp8_gemm(self.group.device))

    def planes_sent(self) -> list[str]:
        """One entry for each gather of a step."""
        return [self.recipe.planes[0]] * (1 + self.group.gathers_in_backward)

    def step_bytes(self) -> dict[str, int]:
        """The fields of a `Report` about weights."""
        ranks, sent = self._comm.size, self.planes_sent()
        if ranks == 1:
            return {}
        elements = ranks * sum(place.chunks.parts * place.chunks.elements for place in self._places.values())
        exchanged = sum(
            cast.agreed.nbytes * (sent.count(plane) if cast.exchanges_at_every_gather else 1)
            for plane, cast in self.casts.items()
        )
        bf16 = (1 + self.group.gathers_in_backward) * 2 * elements
        return {"mxfp8_bytes": len(sent) * ranks * self.packet_size, "bf16_bytes": bf16, "exchange_bytes": exchanged}

    def note(self) -> str | None:
        """What in the set-up cancels the saving."""
        return None

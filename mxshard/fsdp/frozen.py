"""Frozen weights that are held as bytes: one packet for each group, cast once, in place of their masters."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from mxshard.formats.recipe import Recipe
from mxshard.fsdp.private.groups import Group
from mxshard.fsdp.private.params import Param, read_sharded
from mxshard.fsdp.seams import GroupCast, exchange_seams
from mxshard.policy.patterns import plain_name
from mxshard.policy.selection import names_by_place, weights_of
from mxshard.runtime.agreement import refuse_together
from mxshard.runtime.comm import Comm
from mxshard.sharded.packet import ChunkPlace, EvenPacking
from mxshard.sharded.unpack import global_scales_of
from mxshard.weights.byte_backed import THAW, UNFROZEN, ByteBacked, Encoding
from mxshard.weights.loaded import is_loaded


class FrozenShards:
    """Construction is collective. It frees the masters, and the sharded parameters then stand for the packet."""

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self, group: Group, params: dict[str, Param], packing: EvenPacking, recipe: Recipe, comm: Comm
    ) -> None:
        self.params = params
        cast = GroupCast(group, params, packing, recipe, comm)
        if len(cast.agreed):
            exchange_seams([cast])
        packet = torch.zeros(packing.size, dtype=torch.uint8, device=group.device)
        cast.cast(packet, may_be_stale=False)
        if any(param.offloaded for param in params.values()):
            packet = torch.empty_like(packet, device="cpu", pin_memory=packet.is_cuda).copy_(packet)
        self._packet = packet
        shards = [
            _shard_in(packet, place, comm.rank, recipe, param)
            for param, place in zip(params.values(), packing.places, strict=True)
        ]
        for param, shard in zip(params.values(), shards, strict=True):
            param.replace_master(shard)
        self._codes = [shard.codes for shard in shards]
        self._read_trainable = read_sharded(params.values(), "requires_grad")
        self._read_codes = read_sharded(params.values(), "_local_tensor.codes")

    def copy_into(self, packet: Tensor) -> None:
        packet.copy_(self._packet, non_blocking=True)

    def fault(self) -> ValueError | None:
        """What was done to these weights that may not be. It is asked at every gather."""
        try:
            if not any(self._read_trainable()) and all(map(operator.is_, self._read_codes(), self._codes)):
                return None
        except AttributeError:  # a plain tensor has no codes
            pass
        trainable = [name for name, param in self.params.items() if param.sharded.requires_grad]
        for name in trainable:  # a gradient on some ranks only would make the reduction hang, before they all raise
            self.params[name].sharded.requires_grad_(False)
        if trainable:
            return ValueError(f"{trainable[0]} {UNFROZEN}")
        pairs = zip(self.params.items(), self._codes, strict=True)
        name = next(name for (name, param), codes in pairs if getattr(param.master(), "codes", None) is not codes)
        return ValueError(f"{name} was moved, converted or replaced while it was frozen as bytes. {THAW}")

    @torch.inference_mode(False)
    @torch.no_grad()
    def restore_masters(self) -> None:
        """The new masters are the decoded values."""
        for param in self.params.values():
            shard = param.master()
            param.restore_master(shard.decoded() if isinstance(shard, ByteBacked) else shard)


def _shard_in(packet: Tensor, place: ChunkPlace, rank: int, recipe: Recipe, param: Param) -> ByteBacked:
    master = param.master().mT if param.is_transposed else param.master()
    (format,), chunks, shape = recipe.formats, place.chunks, tuple(master.shape)
    is_cut_by_rows = chunks.dim == len(shape) - 2 and master.numel() > 0
    rows_above = rank * chunks.length % format.block[0] if is_cut_by_rows else 0

    def view(start: int, room: int, shape: tuple[int, ...]) -> Tensor:
        parts = packet[start : start + chunks.parts * room].view(chunks.parts, room)
        return parts[:, : math.prod(shape) // chunks.parts].view(shape)

    grid = format.scale_shape((*shape[:-2], rows_above + shape[-2], shape[-1]))
    codes = view(place.data, place.data_in_part, format.code_shape(shape))
    scales = view(place.scales, place.scales_in_part, grid)
    if (global_scale := global_scales_of(place, packet, format)) is not None:
        if chunks.dim < global_scale.dim():
            global_scale = global_scale.narrow(
                chunks.dim, min(rank * chunks.length, chunks.shape[chunks.dim]), shape[chunks.dim]
            )
        global_scale = global_scale.clone(memory_format=torch.contiguous_format)
    has_odd_cols = format.leaves_half_a_byte(shape[-1])
    encoding = Encoding(format, True, rows_above, True, has_odd_cols, is_transposed=param.is_transposed)
    return ByteBacked(codes, scales, encoding, master.dtype, global_scale=global_scale)


def loaded_params(model: nn.Module, groups: Sequence[Group]) -> dict[str, Param]:
    """Those that were loaded as bytes, by name."""
    names = names_by_place(weights_of(model))
    return {names[param.place]: param for group in groups for param in group.params if is_loaded(param.sharded)}


def gather_loaded_as(kind: type | None, params: Sequence[Param], groups: Sequence[Group]) -> None:
    """Sets the class of their unsharded parameters."""
    for group in groups:
        if not set(params).isdisjoint(group.params):
            group.reshard_and_drop_buffers()
    for param in params:
        if isinstance(shard := param.master(), ByteBacked):
            shard.encoding = shard.encoding._replace(gathered_as=kind)


def guard_loading(model: nn.Module, frozen: dict[str, Param], comms: Sequence[Comm]) -> RemovableHandle:
    """Makes all ranks refuse other values for the `frozen` weights, before anything is loaded.

    A state dict without them, such as an adapter's, loads with no collective.
    """

    def before_loading(state: dict[str, Any], prefix: str, *_: Any) -> None:
        names = {key: plain_name(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
        given = {key: frozen[name] for key, name in names.items() if name in frozen}
        if given:
            other = next((key for key, param in given.items() if not _is_held(state[key], param)), None)
            fault = f"{other} in state_dict is not the sharded weight that is frozen as bytes. {THAW}"
            refuse_together(comms, other and fault)
        # The dict is torch's own copy. With `assign=True`, the given tensors would take the place of the bytes.
        state.update({key: param.sharded for key, param in given.items()})

    return model._register_load_state_dict_pre_hook(before_loading)


def _is_held(value: Tensor, param: Param) -> bool:
    shard, sharded = param.master(), param.sharded
    if not (isinstance(value, DTensor) and isinstance(sharded, DTensor) and isinstance(shard, ByteBacked)):
        return False
    return (value.shape, value.placements) == (sharded.shape, sharded.placements) and shard.holds(value.to_local())

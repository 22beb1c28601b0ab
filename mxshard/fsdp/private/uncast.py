"""The parameters of a group that are not cast. They travel behind the packet, in the same collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

from mxshard.formats.ranges import Runs, offsets_of, round_up
from mxshard.fsdp.private.params import Param, alias, reallocate
from mxshard.sharded.exchange import copier
from mxshard.sharded.packet import LINE


class PlainShards:
    """Ordinary parameters of one dtype, such as norms and biases: one copy for all of them, each way."""

    def __init__(self, params: Sequence[Param], start: int, ranks: int) -> None:
        self._params, self._dtype, self._ranks = params, params[0].compute_dtype, ranks
        self._lengths = [param.padded_shard().numel() for param in params]
        self._place = slice(start, start + sum(self._lengths) * self._dtype.itemsize)
        self.end = round_up(self._place.stop, LINE)
        self._memory: Tensor | None = None

    def copy_in(self, row: Tensor) -> None:
        targets = row[self._place].view(self._dtype).split_with_sizes(self._lengths)
        torch._foreach_copy_(targets, [param.padded_shard() for param in self._params])

    def copy_out(self, rows: Tensor) -> None:
        if self._memory is None:
            self._memory = self._make_unsharded(rows)
        reallocate(self._memory)
        self._copy(rows.view(-1), self._memory)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _make_unsharded(self, rows: Tensor) -> Tensor:
        sizes, ranks = np.array(self._lengths) * self._dtype.itemsize, np.arange(self._ranks)[:, None]
        rooms = round_up(sizes * self._ranks, 2 * LINE)
        sources = ranks * rows.shape[1] + self._place.start + offsets_of(sizes)
        self._copy = copier(Runs.of(sources, offsets_of(rooms) + ranks * sizes, sizes), rows.device)
        memory = torch.empty(int(rooms.sum()), dtype=torch.uint8, device=rows.device)
        for param, offset in zip(self._params, (offsets_of(rooms) // self._dtype.itemsize).tolist(), strict=True):
            param.set_unsharded(alias(memory, offset, param.shape, self._dtype), memory)
        return memory


class OtherShards:
    """Any other parameters, such as those with all-gather hooks of their own. FSDP2's own functions copy them."""

    def __init__(self, params: Sequence[Param], start: int, process_group: dist.ProcessGroup) -> None:
        self._params, self._start, self._process_group = [param._param for param in params], start, process_group
        self._shards: list[Tensor] = []

    def prepare(self) -> int:
        """Makes this rank's shards, and returns where they will end."""
        inputs = collectives._get_param_all_gather_inputs(self._params)
        dtypes, numels, self._dtype = collectives._get_all_gather_input_metadatas(inputs)
        self._shards = [shard.view(self._dtype) for shards in inputs for shard in shards]
        self._lengths = [shard.numel() for shard in self._shards]
        self._description: tuple[Any, ...] = dtypes, numels, self._lengths
        self._place = slice(self._start, self._start + sum(self._lengths) * self._dtype.itemsize)
        return round_up(self._place.stop, LINE)

    def copy_in(self, row: Tensor) -> None:
        torch._foreach_copy_(row[self._place].view(self._dtype).split_with_sizes(self._lengths), self._shards)
        self._shards = []

    def copy_out(self, rows: Tensor) -> None:
        arrived = collectives.AllGatherResult(rows[:, self._place].view(self._dtype), None, None, *self._description)
        collectives.foreach_all_gather_copy_out(arrived, self._params, self._process_group)
        for param in self._params:
            param.init_unsharded_param()

"""A benchmark's ranks: torchrun's, or one process with stand-ins for the others."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from mxshard.cli.world import Parser, Refusal, run


def _gather_own_part(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> None:
    """An all-gather in which every rank has sent what this one did."""
    part = input_tensor.view(-1).view(torch.uint8)
    whole = output_tensor.view(-1).view(torch.uint8)
    # torch's broadcasting copy moves one element at a time, so it needs wide ones to be as fast as a link's writes.
    if all(number % 16 == 0 for number in (len(part), part.storage_offset(), whole.storage_offset())):
        part = part.view(torch.complex128)
        whole = whole.view(torch.complex128)
    rows = whole.view(-1, len(part))
    is_in_place = whole.data_ptr() == part.data_ptr()
    (rows[1:] if is_in_place else rows).copy_(part)


def _keep_own_part(output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> None:
    """A reduce-scatter to which no other rank adds."""
    output.view(-1).copy_(input.view(-1)[: output.numel()])


@contextlib.contextmanager
def first_rank_of(ranks: int, device: torch.device) -> Iterator[None]:
    """The other ranks are torch's fake process group. Stand-in collectives keep the values real, and send nothing."""
    if dist.is_initialized():  # the ranks are torchrun's
        ranks = 0
    with contextlib.ExitStack() as undo:
        if ranks == 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        elif ranks:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stand_ins: dict[str, Any] = dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], _gather_own_part)
            stand_ins |= dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter_single"], _keep_own_part)
            undo.enter_context(mock.patch.multiple(dist, create=True, **stand_ins))
        if ranks:
            undo.callback(dist.destroy_process_group)
        yield


def run_alone_or_as_a_rank(parser: Parser, program: Callable[[argparse.Namespace, torch.device], None]) -> None:
    """Alone, the program has no process group, and so may make its own."""
    if "WORLD_SIZE" in os.environ:
        run(parser, lambda args, world: program(args, world.device))
    try:
        args = parser.parse_args()
        program(args, torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu")))
    except Refusal as refusal:
        raise SystemExit(f"{parser.prog}: error: {refusal}") from None

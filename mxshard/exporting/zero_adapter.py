"""All that an export reads from a `ZeroOptimizer`."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from mxshard.runtime.comm import Comm
from mxshard.weights.masters import FlatPiece, HeldTensor, Training, held_bytes
from mxshard.zero.optimizer import ZeroOptimizer


def model_of(optimizer: ZeroOptimizer) -> nn.Module:
    return optimizer._model_state._model


def ranks_of(optimizer: ZeroOptimizer) -> tuple[Comm, torch.device]:
    return optimizer._comm, optimizer._device


def settle_masters(optimizer: ZeroOptimizer) -> None:
    """Collective. Raises, as a step would, if the model no longer holds what the masters stand for."""
    optimizer._check_model_is_intact()
    optimizer._model_state.follow_left_out()
    publishers = optimizer._trained, optimizer._frozen
    comm, device = ranks_of(optimizer)
    if any(comm.share(any(publisher.writes.written() for publisher in publishers), device)):
        for publisher in publishers:
            publisher.check_unchanged()


def read_zero(optimizer: ZeroOptimizer) -> Training:
    comm, held, cast = optimizer._comm, {}, set()
    for bucket in optimizer._buckets:
        edges = np.arange(comm.size + 1) * (bucket.size // comm.size)
        for slot in bucket.slots:
            piece = FlatPiece(slot.master, (edges - slot.whole.start).clip(0, slot.shape.numel()), comm)
            with_master = HeldTensor(tuple(slot.shape), slot.param.dtype, piece)
            held[id(slot.param)] = held_bytes(slot.param) if bucket.is_held_as_bytes else with_master
            if bucket.cast:
                cast.add(id(slot.param))
    return Training(held, optimizer._recipe if cast else None, cast, set())

"""FSDP2's data ranks in one process, with mxshard's own kernels, so that a whole step fits in a CUDA graph.

tests/project/test_simulated_ranks.py holds its gradients to those of real ranks.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import mxshard as mx
from launch.llama import Llama
from mxshard.compute import choice
from mxshard.core.held_bytes import hold_as_bytes
from mxshard.core.plan import Plan
from mxshard.core.publisher import Publisher
from mxshard.policy.options import Policy
from mxshard.policy.selection import choose, weights_of
from mxshard.runtime.comm import Comm
from mxshard.sharded.gradient_packets import PartLayout, Piece, cast_parts, sum_parts
from mxshard.weights.starts.preparing import Starts


class Casting(NamedTuple):
    recipe: mx.Recipe | None = None
    gradients: bool = False
    products: bool = False


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())


class SimulatedRanks:
    """Computes in BF16 and reduces in FP32. With `products`, layers of any size multiply in FP8."""

    def __init__(self, masters: Llama, casting: Casting, ranks: int) -> None:
        self.model, self._casting, self._ranks = copy.deepcopy(masters).bfloat16(), casting, ranks
        self._masters, self._weights = list(masters.parameters()), weights_of(self.model)
        assert not any(len(master) % ranks for master in self._masters)
        left_out = choose(self.model, self._weights, None, ())
        self._is_cast = [casting.recipe is not None and each.name not in left_out for each in self._weights]
        skipped = {each.name: "" for each, is_cast in zip(self._weights, self._is_cast, strict=True) if not is_cast}
        with mock.patch.object(choice, "SHORTEST_SIDE", 1):
            policy = Policy(casting.recipe, compute="fp8" if casting.products else "decoded")
            plan = Plan(policy, self._weights, skipped, choice.fp8_gemms_of(self._masters[0].device))
        plan.choice.attach()
        params = {weight.name: weight.param for weight in self._weights}
        hold_as_bytes(params, [name for name in plan.cast if name in plan.choice.as_bytes], plan)
        self._lengths = [master.numel() // ranks for master in self._masters]
        self._layout = PartLayout(map(Piece, self._lengths, self._is_cast))
        cast = list(itertools.compress(zip(self._weights, self._masters, strict=True), self._is_cast))
        shards = {weight.name: mx.Shard(master.data.view(-1), master.shape) for weight, master in cast}
        with mock.patch.object(torch.distributed, "is_initialized", lambda: False):  # this process holds them whole
            self._publishers = [Publisher(params, shards, plan, Comm(None))] if shards else []

    def move_ties(self) -> None:
        """As training does before its first update."""
        self.publish()
        Starts(self._publishers).prepare_now()

    @torch.no_grad()
    def publish(self) -> None:
        """Gives the model what an all-gather of the masters would."""
        for weight, master, is_cast in zip(self._weights, self._masters, self._is_cast, strict=True):
            if not is_cast:
                weight.param.copy_(master)
        for publisher in self._publishers:
            publisher.fill(publisher.gather(cast=True))

    def backward(self, batches: Sequence[Tensor]) -> None:
        """Sets the masters' gradients to the average over the ranks, each of which has one of `batches`."""
        self.publish()
        ranks, params = self._ranks, [weight.param for weight in self._weights]
        inputs = self._masters[0].new_empty(ranks, ranks, self._layout.length)  # by sender and by owner
        for batch, whole in zip(batches, inputs, strict=True):
            torch._chunk_cat(torch.autograd.grad(next_token_loss(self.model, batch), params), 0, ranks, out=whole)
        averages = inputs.mean(0)
        if self._casting.gradients:
            sent = [cast_parts(inputs[rank, :, None], rank, self._layout) for rank in range(ranks)]
            for owner in range(ranks):
                packets = torch.stack([sent[rank][owner - (owner > rank)] for rank in range(ranks) if rank != owner])
                sum_parts(
                    inputs[owner, :, None], owner, packets, self._layout, averages[owner, None], 1.0, float(ranks)
                )
        for master, parts in zip(self._masters, averages.split(self._lengths, 1), strict=True):
            master.grad = parts.contiguous().view_as(master)

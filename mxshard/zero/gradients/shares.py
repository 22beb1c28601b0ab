"""This rank's share of the averaged gradients, and the reduce-scatters that fill it."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.runtime.comm import Comm
from mxshard.runtime.profiling import profiled
from mxshard.zero.buckets import Bucket
from mxshard.zero.gradients.mx_reduction import BackgroundReducer

_MOST_PENDING = 2  # whole buckets held while they are reduced


class _Reduction(NamedTuple):
    bucket: int
    wait: Callable[[], object]
    summed: Tensor
    whole: Tensor


def _wait_for(reductions: Iterable[_Reduction]) -> None:
    for reduction in reductions:
        reduction.wait()


class GradientShares:
    """Parameters are numbered through all buckets, in order. With a `reducer`, cast buckets travel as MXFP8.

    Attributes:
        members: For each bucket, the numbers of its parameters.
        flats: For each bucket, this rank's share in FP32.
        pieces: For each parameter, its part of that share; it may be empty.
        sent: The reduce-scatters started since the last step. The same on every rank.
    """

    def __init__(
        self, buckets: Sequence[Bucket], dtype: torch.dtype, comm: Comm, reducer: BackgroundReducer | None
    ) -> None:
        self._buckets = buckets
        self._dtype = dtype
        self._comm = comm
        self._reducer = reducer
        self.slots = [slot for bucket in buckets for slot in bucket.slots]
        ends = list(itertools.accumulate(len(bucket.slots) for bucket in buckets))
        self.members = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
        self.bucket_of = [bucket for bucket, members in enumerate(self.members) for _ in members]
        self.flats = [torch.zeros_like(bucket.masters) for bucket in buckets]
        self.pieces = [self.flats[bucket][slot.own] for bucket, slot in zip(self.bucket_of, self.slots, strict=True)]
        self.sent = 0
        self._places = [
            (slot.shape, torch.empty(slot.shape, device="meta").stride(), slot.whole.start) for slot in self.slots
        ]
        self._owned = [index for index, piece in enumerate(self.pieces) if len(piece)]
        self._owned_on_device = torch.tensor(self._owned, dtype=torch.int64, device=self.flats[0].device)
        self._pending: collections.deque[_Reduction] = collections.deque()
        if reducer is not None and self.flats[0].is_cuda:  # its stream may still use what would be freed with this
            weakref.finalize(self, _wait_for, self._pending).atexit = False
        self._filled: set[int] = set()  # the other buckets count as zero, whatever their memory holds

    @torch.no_grad()
    def send(self, bucket: int, gradients: Sequence[Tensor | None], *, in_backward: bool = False) -> None:
        """Starts to add the ranks' average of `gradients`, one for each member of the bucket, to its shares."""
        flat = self.flats[bucket]
        # On the CPU a wait blocks the backward pass, in which another rank may be waiting for this one.
        if flat.is_cuda or not in_backward or self._comm.size == 1:
            self.wait(keep=_MOST_PENDING - 1)
        with profiled("reduce"):
            whole = self._pack(bucket, gradients)
            is_taken = bucket in self._filled or any(reduction.bucket == bucket for reduction in self._pending)
            summed = torch.empty_like(flat, dtype=self._dtype) if is_taken or self._dtype != flat.dtype else flat
            self._pending.append(_Reduction(bucket, self._reduce_scatter(bucket, summed, whole), summed, whole))
        self.sent += 1

    def _reduce_scatter(self, bucket: int, summed: Tensor, whole: Tensor) -> Callable[[], object]:
        """Starts summing a bucket's flat gradients over the ranks, into this rank's `summed`. Returns its wait."""
        if self._reducer is not None and self._buckets[bucket].cast:
            return self._reducer.start(summed, whole)
        work = self._comm.reduce_scatter(summed, whole)
        return (lambda: None) if work is None else work.wait

    def step_bytes(self) -> dict[str, int]:
        """The fields of a `Report` about gradients."""
        shares = [bucket.size // self._comm.size for bucket in self._buckets if bucket.cast and self._comm.size > 1]
        plain = sum(shares) * self._comm.size * self._dtype.itemsize
        sent = plain if self._reducer is None else sum(map(self._reducer.bytes_for, shares))
        node_size = 0 if self._reducer is None else self._reducer.node_size
        return {"gradient_bytes": sent, "plain_gradient_bytes": plain, "node_size": node_size}

    def _pack(self, bucket: int, gradients: Sequence[Tensor | None]) -> Tensor:
        whole = self.flats[bucket].new_zeros(self._buckets[bucket].size, dtype=self._dtype)
        targets, sources = [], []
        for index, gradient in zip(self.members[bucket], gradients, strict=True):
            # The gradient of a resized parameter is left out: the step refuses that on all ranks.
            if gradient is not None and gradient.shape == self.slots[index].shape:
                targets.append(whole.as_strided(*self._places[index]))
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if targets:
            torch._foreach_copy_(targets, sources)
        return whole

    @torch.no_grad()
    def wait(self, keep: int = 0) -> None:
        """Completes the pending reduce-scatters, except for the last `keep`."""
        while len(self._pending) > keep:
            bucket, wait, summed, _ = self._pending.popleft()
            wait()
            if bucket in self._filled:
                self.flats[bucket].add_(summed.float().div_(self._comm.size))
            else:
                self.flats[bucket].copy_(summed).div_(self._comm.size)
                self._filled.add(bucket)

    def drop(self, indices: Iterable[int]) -> None:
        self.wait()
        if pieces := [self.pieces[index] for index in indices if self.bucket_of[index] in self._filled]:
            torch._foreach_zero_(pieces)

    def drop_all(self) -> None:
        self.wait()
        self._filled.clear()

    def zero_the_unfilled(self) -> None:
        for bucket, flat in enumerate(self.flats):
            if bucket not in self._filled:
                flat.zero_()
                self._filled.add(bucket)

    def sum_of_squares(self) -> Tensor:
        """Of this rank's share, as one FP64 element."""
        self.wait()
        if not self._filled:
            return self.flats[0].new_zeros(1, dtype=torch.float64)
        norms = torch._foreach_norm([self.flats[bucket] for bucket in sorted(self._filled)])
        return torch.stack(norms).double().square().sum(0, keepdim=True)

    def norms(self, order: float) -> Tensor:
        """The norm of each parameter's whole gradient. Collective."""
        self.zero_the_unfilled()
        partial = self.flats[0].new_zeros(len(self.pieces))
        if self._owned:
            owned = torch._foreach_norm([self.pieces[index] for index in self._owned], order)
            partial.index_copy_(0, self._owned_on_device, torch.stack(owned))
        by_rank = self._comm.gather(partial).view(self._comm.size, -1)
        return torch.linalg.vector_norm(by_rank.double(), order, dim=0).float()

"""Noticing that something else has written to parameters which the masters will overwrite."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mxshard.kernels.samples import prepare_sampling
from mxshard.runtime.checksums import checksums
from mxshard.runtime.dispatch import uses_triton
from mxshard.weights.byte_backed import Geometry

_LONGEST_STRIDE = 509  # a prime, so that the samples visit every column of a tall weight


class Sampler:
    """Reads at least one 16-bit word from each row of some tensors, for as long as they stay where they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        views = list(map(_samples_of, tensors))
        self.counts, self._device = [len(view) for view in views], tensors[0].device
        self.dtypes, self._total = [tensor.dtype for tensor in tensors], sum(self.counts)
        self._collect: Callable[[Tensor], object]
        if uses_triton(self._device):  # it keeps only addresses, so a model that leaves the GPU frees its memory
            addresses = np.array([tensor.data_ptr() for tensor in tensors])
            strides = np.array([view.stride(0) for view in views])
            self._collect = prepare_sampling(addresses, strides, np.array(self.counts), self._device)
        else:  # views that were kept would miss a new storage at an old address
            self._collect = lambda samples: torch.cat(list(map(_samples_of, tensors)), out=samples)

    def read(self) -> Tensor:
        samples = torch.empty(self._total, dtype=torch.int16, device=self._device)
        self._collect(samples)
        return samples


def _samples_of(tensor: Tensor) -> Tensor:
    """Evenly spaced words of all that lies between its first element and its last, whatever its strides."""
    reach = Geometry(tensor.shape, tensor.stride()).end if tensor.numel() else 0
    words = tensor.detach().as_strided((reach,), (1,)).view(torch.int16)
    step = min(tensor.shape[1:].numel() - 1, _LONGEST_STRIDE)
    # The low word of a decoded FP32 weight is zero, so each FP32 row is sampled in a high word too.
    if tensor.itemsize == 4 and step % 2 == 0:
        step -= 1
    return words[:: max(1, step)]


class WriteWatch:
    """A write in place changes a parameter's version, and an assignment to `.data` changes its address.

    A write in place through `.data` shows only in the values. Reading them all would slow a step by several percent,
    so every step compares a sample, and only steps 1, 2, 4, 8 and so on compare a checksum.
    """

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self._params, self._steps = params, 0
        self._versions: list[int] = []
        self._addresses: list[int] = []
        self._sampler: Sampler | None = None
        self._samples = torch.empty(0)
        self._checksums: Tensor | None = None

    def remember(self, *, for_one_step: bool) -> None:
        """Called after each fill. `for_one_step` says that the next step will fill the parameters again."""
        self._versions, addresses = self._read_versions(), self._read_addresses()
        if addresses != self._addresses:
            self._addresses = addresses
            self._sampler = Sampler(list(self._params.values())) if self._params else None
        if self._sampler is not None:
            needs_checksums = not for_one_step or (self._steps + 1).bit_count() == 1
            self._samples = self._sampler.read()
            self._checksums = checksums(self._params.values()) if needs_checksums else None

    def versions_or_addresses_differ(self) -> bool:
        return self._read_versions() != self._versions or self.any_has_moved()

    def any_has_moved(self) -> bool:
        return self._read_addresses() != self._addresses

    def values_differ(self) -> list[Tensor]:
        """For each step: booleans on the device, without waiting for it. No parameter may have moved."""
        self._steps += 1
        return [each.any() for each in self._differences(with_checksums=self._steps.bit_count() == 1)]

    def written(self) -> list[str]:
        """The parameters that something else may have written to since they were filled."""
        # After a move only samples can be compared, which could miss a write, so every parameter is listed.
        suspects = self._params if self.any_has_moved() else set(self.with_other_values())
        entries = zip(self._params.items(), self._versions, self._addresses, strict=True)
        return [name for (name, each), *old in entries if [each._version, each.data_ptr()] != old or name in suspects]

    def with_other_values(self) -> list[str]:
        """The parameters that surely differ from what they were filled with, wherever they have moved to."""
        if self._sampler is None:
            return []
        if not self.any_has_moved():
            samples, *sums = self._differences(with_checksums=True)
            differs = torch.stack([part.any() for part in samples.split(self._sampler.counts)])
            return sorted(itertools.compress(self._params, torch.stack([differs, *sums]).any(0).tolist()))
        old = self._samples.cpu().split(self._sampler.counts)
        return [
            name
            for (name, param), dtype, before in zip(self._params.items(), self._sampler.dtypes, old, strict=True)
            # A parameter whose memory was freed has no address, and no values.
            if param.data_ptr() and not torch.equal(_samples_of(param.detach().to(dtype)).cpu(), before)
        ]

    def _read_versions(self) -> list[int]:
        return [param._version for param in self._params.values()]

    def _read_addresses(self) -> list[int]:
        return [param.data_ptr() for param in self._params.values()]

    def _differences(self, *, with_checksums: bool) -> list[Tensor]:
        if self._sampler is None:
            return []
        differences = [self._sampler.read() != self._samples]
        if with_checksums and self._checksums is not None:
            differences.append(checksums(self._params.values()) != self._checksums)
        return differences

"""Noticing that something else has written to parameters which the masters will overwrite."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mxshard.kernels.samples import prepare_sampling
from mxshard.runtime.checksums import checksums
from mxshard.runtime.dispatch import uses_triton
from mxshard.weights.byte_backed import ByteBacked

_LONGEST_STRIDE = 509  # a prime, so that the samples visit every column of a tall weight


class Sampler:
    """Reads at least one 16-bit word from each row of some tensors, for as long as they stay where they are."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        views, strides = list(map(_samples_of, tensors)), list(map(_stride_of_samples, tensors))
        self.counts, self._device = [len(view) for view in views], tensors[0].device
        self.dtypes, self._total = [tensor.dtype for tensor in tensors], sum(self.counts)
        self._collect: Callable[[Tensor], object]
        if uses_triton(self._device):  # it keeps only addresses, so a model that leaves the GPU frees its memory
            addresses = np.array([tensor.data_ptr() for tensor in tensors])
            self._collect = prepare_sampling(addresses, np.array(strides), np.array(self.counts), self._device)
        else:
            self._collect = lambda samples: torch.cat(views, out=samples)

    def read(self) -> Tensor:
        samples = torch.empty(self._total, dtype=torch.int16, device=self._device)
        self._collect(samples)
        return samples


def _samples_of(tensor: Tensor) -> Tensor:
    return _words_of(tensor)[:: _stride_of_samples(tensor)]


def _stride_of_samples(tensor: Tensor) -> int:
    """In words. The low word of a decoded FP32 weight is zero, so each FP32 row is sampled in a high word too."""
    stride = min(tensor.shape[1:].numel() - 1, _LONGEST_STRIDE)
    if tensor.itemsize == 4 and stride % 2 == 0:
        stride -= 1
    return max(1, stride)


def _words_of(tensor: Tensor) -> Tensor:
    """All that lies between its first element and its last, whatever its strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.int16)


class WriteWatch:
    """A write in place changes a parameter's version, and an assignment to `.data` changes its address.

    A write in place through `.data` shows only in the values. Reading them all would slow a step by several percent,
    so every step compares a sample, and only steps 1, 2, 4, 8 and so on compare a checksum.
    """

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self._params, self._steps = params, 0
        self._versions: list[int] = []
        self._addresses: list[int] = []
        self._plain: dict[str, Tensor] = {}
        self._sampler: Sampler | None = None
        self._samples = torch.empty(0)
        self._checksums: Tensor | None = None

    def remember(self, *, for_one_step: bool) -> None:
        """Called after each fill. `for_one_step` says that the next step will fill the parameters again."""
        self._versions, addresses = self._read_marks()
        if addresses != self._addresses:
            self._addresses = addresses
            self._plain = {name: param for name, param in self._params.items() if not isinstance(param, ByteBacked)}
            self._sampler = Sampler(list(self._plain.values())) if self._plain else None
        if self._sampler is not None:
            needs_checksums = not for_one_step or (self._steps + 1).bit_count() == 1
            self._samples = self._sampler.read()
            self._checksums = checksums(self._plain.values()) if needs_checksums else None

    def marks_differ(self) -> bool:
        return self._read_marks() != (self._versions, self._addresses)

    def any_has_moved(self) -> bool:
        return self._read_marks()[1] != self._addresses

    def values_differ(self) -> list[Tensor]:
        """For each step: booleans on the device, without waiting for it. The marks must be as they were."""
        self._steps += 1
        return [each.any() for each in self._differences(with_checksums=self._steps.bit_count() == 1)]

    def written(self) -> list[str]:
        """The parameters that something else may have written to since they were filled."""
        versions, addresses = self._read_marks()
        if addresses != self._addresses:  # the samples cannot be read again, so any may have been written to
            moved = zip(self._params, addresses, self._addresses, strict=True)
            suspects = set(self._plain) | {name for name, now, before in moved if now != before}
        else:
            suspects = self._differing_in_place()
        marks = zip(self._params, versions, self._versions, strict=True)
        return [name for name, now, before in marks if now != before or name in suspects]

    def with_other_values(self) -> list[str]:
        """The parameters that surely differ from what they were filled with, wherever they have moved to."""
        if self._sampler is None:
            return []
        if not self.any_has_moved():
            return sorted(self._differing_in_place())
        samples = self._samples.cpu().split(self._sampler.counts)
        return [
            name
            for (name, param), dtype, before in zip(self._plain.items(), self._sampler.dtypes, samples, strict=True)
            # A parameter whose memory was freed has no address, and no values.
            if param.data_ptr() and not torch.equal(_samples_of(param.detach().to(dtype)).cpu(), before)
        ]

    def _differing_in_place(self) -> set[str]:
        if self._sampler is None:
            return set()
        samples, *sums = self._differences(with_checksums=True)
        differs = torch.stack([part.any() for part in samples.split(self._sampler.counts)])
        flags = torch.stack([differs, *sums]).any(0).tolist()
        return {name for name, flag in zip(self._plain, flags, strict=True) if flag}

    def _read_marks(self) -> tuple[list[int], list[int]]:
        params = self._params.values()
        return [param._version for param in params], [param.data_ptr() for param in params]

    def _differences(self, *, with_checksums: bool) -> list[Tensor]:
        if self._sampler is None:
            return []
        differences = [self._sampler.read() != self._samples]
        if with_checksums and self._checksums is not None:
            differences.append(checksums(self._plain.values()) != self._checksums)
        return differences

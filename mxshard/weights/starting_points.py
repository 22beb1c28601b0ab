"""Masters that were loaded from fewer bits, and so lie at special places in their rounding intervals.

One BF16 value in 16 is a tie between two E4M3 values. The smallest update would flip half of those by a whole step, so
they are first moved off the tie. A value that was already quantized is in the middle of its interval, and never flips.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import Recipe

SAMPLES = 256  # of each master
_MANTISSA, _EXPONENT = 0x007FFFFF, 0x7F800000
_BELOW_FP16, _BELOW_BF16 = 0x1FFF, 0xFFFF  # the bits of a float32 that those dtypes lack
_LOADED_SHARE = 0.25  # of a sample, in 16 bits: it tells a master of which only a part was loaded
_MOVED_AT_ONCE = 1 << 22


def _step_of(recipe: Recipe) -> int:
    """From one element to the next, in the bits of a float32. Scales are powers of two, and do not change it."""
    return int(torch.finfo(recipe.element).eps * (_MANTISSA + 1))


def move_off_ties(master: Tensor, sample: Ints, recipe: Recipe) -> None:
    """Moves each tie by just under half a step of the dtype that `sample` came from, to the side that it rounds to.

    So neither the cast nor the 16-bit value changes, and a tie is as far from flipping as in 16-bit training.
    """
    is_fp16 = (sample[sample & _BELOW_FP16 == 0] & _BELOW_BF16).any()
    step, distance = _step_of(recipe), (_BELOW_FP16 if is_fp16 else _BELOW_BF16) // 2
    # Through `.data`, since a backward pass that is under way may have saved the master, as for a penalty on it.
    for bits in master.data.view(-1).view(torch.int32).split(_MOVED_AT_ONCE):
        is_tie = (bits & (step - 1) == step // 2) & (bits & _EXPONENT != 0)
        bits += is_tie * torch.where(bits & step != 0, distance, -distance).int()


def is_in_16_bits(samples: Ints) -> Ints:
    """For each row of float32 bits."""
    return samples.any(-1) & ~(samples & _BELOW_FP16).any(-1)


def was_quantized(sample: Ints) -> bool:
    """Whether these float32 bits have many values but few mantissas, as FP8 or FP4 under a few scales gives."""
    values = sample[sample & _EXPONENT != 0]
    mantissas = len(np.unique(values & _MANTISSA))
    return len(values) >= max(SAMPLES // 4, 4 * mantissas) and len(np.unique(values)) >= 10


def sample_of(master: Tensor) -> Tensor:
    """A view of at most `SAMPLES` elements. The stride is odd, so that they come from many columns."""
    return master.detach().view(-1)[:: max(master.numel() // SAMPLES - 1, 0) | 1][:SAMPLES]


class StartWatch:
    """Finds such masters before each update, since nothing tells reliably that a master has been loaded.

    It keeps nothing that a resumed run would lack, and communicates nothing. Trained values never look so by chance.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._is_first, self._has_warned = recipe, True, False
        self._addresses: list[int] = []
        self._names: list[str] = []  # of the rows of the copy
        self._views: list[Tensor] = []
        self._copy: Tensor | None = None
        self._copied: torch.cuda.Event | None = None
        self._due: dict[str, Ints] = {}

    def start(self, masters: Mapping[str, Tensor]) -> None:
        """Starts to copy a sample of each master to the host. They lie on one device."""
        self._copy, self._due = None, {}
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        if (addresses := list(map(Tensor.data_ptr, masters.values()))) != self._addresses or not self._views:
            # The cast reports a master that is unsound, on all ranks.
            sound = {name: each for name, each in masters.items() if each.data_ptr() and each.is_contiguous()}
            parts = map(sample_of, sound.values())
            views = [each for part in parts for each in (part, part.new_zeros(SAMPLES - len(part))) if len(each)]
            self._addresses, self._names, self._views = addresses, list(sound), views
            # The views must not keep the memory of a model that has left the device.
            self._on_release = [weakref.ref(each, lambda _: views.clear()) for each in sound.values()]
        if self._views:
            samples = torch.cat(self._views).float()
            self._copy = samples.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(samples.device).record_event() if samples.is_cuda else None

    def finish(self, names: Collection[str], master_of: Callable[[str], Tensor]) -> None:
        """Prepares the named masters for an update."""
        if self._copy is not None:
            if self._copied is not None:
                self._copied.synchronize()
            self._examine(self._copy.view(torch.int32).view(-1, SAMPLES).numpy())
            self._copy, self._is_first = None, False
        for name in self._due.keys() & names if self._due else ():
            master, sample = master_of(name), self._due.pop(name)
            if master.dtype == torch.float32 and self._recipe.round_through != torch.bfloat16:
                move_off_ties(master, sample, self._recipe)

    def _examine(self, samples: Ints) -> None:
        step = _step_of(self._recipe)
        is_partly_loaded = is_in_16_bits(samples[..., None]).mean(1) >= _LOADED_SHARE
        is_loaded = is_in_16_bits(samples) | (is_partly_loaded & (samples & (step - 1) == step // 2).any(1))
        for index in np.flatnonzero(is_loaded | self._is_first):
            name, sample = self._names[index], samples[index]
            if is_loaded[index]:
                self._due[name] = sample
            if not self._has_warned and was_quantized(sample):
                self._has_warned = True
                warnings.warn(
                    f"{name} was quantized before, so small updates do not change its cast, and training stalls. "
                    "Call mxshard.spread_masters on the model or the ZeroOptimizer, between the load and step 1.",
                    stacklevel=1,
                )

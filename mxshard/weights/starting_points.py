"""Masters that were loaded from fewer bits, and so lie at special places in their rounding intervals.

One BF16 value in 16 is a tie between two E4M3 values. The smallest update would flip half of those by a whole step, so
they are first moved off the tie. A value that was already quantized is in the middle of its interval, and never flips.

With four bits, the scale decides which values are ties, so they are found with the scales of the last cast. A block's
amax can be a tie too, between two scales.
"""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mxshard.formats.ranges import Ints
from mxshard.formats.recipe import Recipe
from mxshard.sharded.pipeline import CastPiece
from mxshard.tensors import reference
from mxshard.tensors.windows import windows

SAMPLES = 256  # of each master
RUN = 16  # neighbours, which in four bits share a scale
_MANTISSA, _EXPONENT = 0x007FFFFF, 0x7F800000
_BELOW_FP16, _BELOW_BF16 = 0x1FFF, 0xFFFF  # the bits of a float32 that those dtypes lack
_LOADED_SHARE = 0.25  # of a sample, in 16 bits: it tells a master of which only a part was loaded
_MOVED_AT_ONCE = 1 << 22
_NEAR = 4  # float32 steps: NVFP4's roundings leave a tie no further from where its code changes


def step_of(recipe: Recipe) -> int:
    """From one FP8 element to the next, in the bits of a float32. Scales are powers of two, and do not change it."""
    return int(torch.finfo(recipe.element).eps * (_MANTISSA + 1))


def move_off_ties(master: Tensor, sample: Ints, recipe: Recipe, pieces: Sequence[CastPiece] = ()) -> None:
    """Moves each tie to the side that it rounds to, by a part of a step of the dtype that `sample` came from.

    So neither the cast nor the 16-bit value changes. In FP8 the part is a quarter: from a half, the cast would lose
    more of a small update than 16-bit training does, and from an eighth it would move further than the masters.
    Four bits take a half, since a tie between scales changes a whole block. They need `pieces`: the cast of each of the
    equal parts of the master.
    """
    is_fp16 = (sample[sample & _BELOW_FP16 == 0] & _BELOW_BF16).any()
    # The distance is odd, so that a moved tie no longer looks loaded.
    distance = (_BELOW_FP16 if is_fp16 else _BELOW_BF16) // (2 if recipe.format.has_four_bits else 4)
    # Through `.data`, since a backward pass that is under way may have saved the master, as for a penalty on it.
    flat = master.data.view(-1)
    if recipe.format.has_four_bits:
        for part, piece in zip(flat.view(len(pieces), -1), pieces, strict=True):
            _move_off_ties_of_four_bits(part, piece, distance, dataclasses.replace(recipe, round_through=None))
        return
    step = step_of(recipe)
    for bits in flat.view(torch.int32).split(_MOVED_AT_ONCE):
        is_tie = (bits & (step - 1) == step // 2) & (bits & _EXPONENT != 0)
        bits += is_tie * torch.where(bits & step != 0, distance, -distance).int()


def _move_off_ties_of_four_bits(shard: Tensor, piece: CastPiece, distance: int, recipe: Recipe) -> None:
    stack, start, (format, _, grid, first, of_the_stack) = piece
    grid, of_the_stack = grid.to(shard.device), None if of_the_stack is None else of_the_stack.to(shard.device)
    for window in windows(stack, start, start + len(shard), shard.device):
        blocks = window.to_blocks(window.read(shard, start), format.block)
        scales = window.scales(grid, first, format.block, blocks), window.global_scales(of_the_stack, blocks)
        bits = blocks.abs().view(torch.int32)
        lower, level, higher = (_level(bits + shift, *scales, recipe) for shift in (-_NEAR, 0, _NEAR))
        moved = bits + distance * ((lower != level).int() - (higher != level).int())
        may_move = (bits & _BELOW_FP16 == 0) & (bits & _EXPONENT != 0) & (bits < _EXPONENT)
        moved = moved.where(may_move & (_level(moved, *scales, recipe) == level), bits)
        window.write(shard, start, window.from_blocks(moved.view(torch.float32).copysign(blocks)))


def _level(bits: Tensor, byte: Tensor, global_scale: Tensor | None, recipe: Recipe) -> Tensor:
    """Rises with a magnitude wherever its code does, and where as an amax it would reach or pass its block's scale."""
    size = bits.view(torch.float32)
    own_scale = reference.block_scales(size, global_scale, recipe).int()
    return reference.encode_e2m1(size, byte, global_scale) + (own_scale - byte).sign()


def is_in_16_bits(samples: Ints) -> Ints:
    """For each row of float32 bits."""
    return samples.any(-1) & ~(samples & _BELOW_FP16).any(-1)


def was_quantized(sample: Ints) -> bool:
    """Whether these float32 bits have many values but few mantissas, as FP8 or FP4 under a few scales gives."""
    values = sample[sample & _EXPONENT != 0]
    mantissas = len(np.unique(values & _MANTISSA))
    return len(values) >= max(SAMPLES // 4, 4 * mantissas) and len(np.unique(values)) >= 10


def is_in_four_bits(runs: Tensor, blocks: int = 3) -> bool:
    """For the magnitudes of runs of `RUN` elements, which touch at most `blocks`. Each has two mantissas, and zero."""
    mantissas = runs.frexp().mantissa.sort().values
    return bool((mantissas.diff().count_nonzero(1) <= 2 * blocks).all())


def sample_of(master: Tensor) -> Tensor:
    """A view of at most `SAMPLES` elements."""
    return _some_of(master.detach().view(-1))


def sample_of_runs(master: Tensor) -> Tensor:
    """A view of at most `SAMPLES` whole runs."""
    return _some_of(master.detach().view(-1)[: master.numel() // RUN * RUN].view(-1, RUN))


def _some_of(parts: Tensor) -> Tensor:
    """The stride is odd, so that they come from many columns."""
    return parts[:: max(len(parts) // SAMPLES - 1, 0) | 1][:SAMPLES]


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
        self._searched: dict[str, bytes] = {}  # four bits have so few ties that a sample may not show their move

    def start(self, masters: Mapping[str, Tensor]) -> None:
        """Starts to copy a sample of each master to the host. They lie on one device."""
        self._copy, self._due = None, {}
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        if not self._views or self._read_addresses(masters) != self._addresses:
            # The cast reports a master that is unsound, on all ranks.
            sound = {name: each for name, each in masters.items() if each.data_ptr() and each.is_contiguous()}
            parts = map(sample_of, sound.values())
            views = [each for part in parts for each in (part, part.new_zeros(SAMPLES - len(part))) if len(each)]
            self._names, self._views = list(sound), views
            self._addresses = self._read_addresses(masters)
            # The views must not keep the memory of a model that has left the device.
            self._on_release = [weakref.ref(each, lambda _: views.clear()) for each in sound.values()]
        if self._views:
            samples = torch.cat(self._views).float()
            self._copy = samples.to("cpu", non_blocking=True)
            self._copied = torch.cuda.current_stream(samples.device).record_event() if samples.is_cuda else None

    def finish(
        self,
        names: Collection[str],
        master_of: Callable[[str], Tensor],
        cast_pieces: Callable[[], Mapping[str, Sequence[CastPiece]]],
    ) -> None:
        """Prepares the named masters for an update. `cast_pieces` is called only if four bits need them."""
        if self._copy is not None:
            if self._copied is not None:
                self._copied.synchronize()
            self._examine(self._copy.view(torch.int32).view(-1, SAMPLES).numpy())
            self._copy, self._is_first = None, False
        due = {name: self._due.pop(name) for name in self._due.keys() & names} if self._due else {}
        due = {name: sample for name, sample in due.items() if master_of(name).dtype == torch.float32}
        if not due or self._recipe.round_through == torch.bfloat16:
            return
        pieces = cast_pieces() if self._recipe.format.has_four_bits else {}
        for name, sample in due.items():
            move_off_ties(master_of(name), sample, self._recipe, pieces.get(name, ()))
            if pieces:
                self._searched[name] = sample.tobytes()

    def forget(self, is_updated: Callable[[str], bool]) -> None:
        """Before an update, after which the same values may be loaded again."""
        self._searched = {name: sample for name, sample in self._searched.items() if not is_updated(name)}

    def _read_addresses(self, masters: Mapping[str, Tensor]) -> list[int]:
        """Of the views too: a master's new storage may take the address of the freed one that they still read."""
        return list(map(Tensor.data_ptr, (*masters.values(), *self._views)))

    def _examine(self, samples: Ints) -> None:
        is_partly_loaded = is_in_16_bits(samples[..., None]).mean(1) >= _LOADED_SHARE
        if self._recipe.format.has_four_bits:  # no sample shows that its few ties have been moved
            is_partly_loaded &= self._is_first & samples.any(1)
        else:
            step = step_of(self._recipe)
            is_partly_loaded &= (samples & (step - 1) == step // 2).any(1)
        is_loaded = is_in_16_bits(samples) | is_partly_loaded
        if self._searched:  # of those that were updated by hand
            self.forget({self._names[index] for index in np.flatnonzero(~is_loaded)}.__contains__)
        for index in np.flatnonzero(is_loaded | self._is_first):
            name, sample = self._names[index], samples[index]
            if is_loaded[index] and self._searched.get(name) != sample.tobytes():
                self._due[name] = sample
            if not self._has_warned and was_quantized(sample):
                self._has_warned = True
                warnings.warn(
                    f"{name} was quantized before, so small updates do not change its cast, and training stalls. "
                    "Call mxshard.spread_masters on the model or the ZeroOptimizer, between the load and step 1.",
                    stacklevel=1,
                )

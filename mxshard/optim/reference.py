"""The torch twin of `kernels/adamw_many.py` and `kernels/moments.py`.

Each operation rounds once, so that an element's result does not depend on its place in a vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxshard.formats import moments
from mxshard.formats.moments import LARGEST_SIZE, NAN_CODE, ROOT_KNEE, ROOT_SHIFT, SIZE_KNEE, SIZE_SHIFT
from mxshard.kernels.adamw import Coefficients
from mxshard.optim.places import Place

_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}  # elements, so that temporaries stay small
_EXPONENT, _NAN = 0x7F800000, 0x7FC00000
NEAREST = -0x7FFFF800  # the noise that rounds both moments to nearest


class Options(NamedTuple):
    """Those of a group. The first three may be tensors."""

    lr: Any
    beta1: Any
    beta2: Any
    eps: float
    weight_decay: float
    sign: float

    @classmethod
    def of(cls, group: dict[str, Any], kind: str = "fp32") -> Options:
        """A root below its offset may be stored as zero, and `eps` must then bound the update."""
        eps = max(group["eps"], moments.ROOT_OFFSET) if kind == "8bit" else group["eps"]
        beta1, beta2 = group["betas"]
        return cls(group["lr"], beta1, beta2, eps, group["weight_decay"], -1.0 if group["maximize"] else 1.0)

    def coefficients(self, step: int) -> Coefficients:
        lr, beta1, beta2, eps, weight_decay, sign = map(float, self)
        return Coefficients(
            decay=1 - lr * weight_decay,
            gain1=1 - beta1,
            beta2=beta2,
            gain2=1 - beta2,
            step_size=lr / (1 - _power(beta1, step)),
            correction=1 / math.sqrt(1 - _power(beta2, step)),
            eps=eps,
            sign=sign,
        )


def _power(base: float, count: int) -> float:
    result = 1.0
    while count:
        result = result * base if count & 1 else result
        base *= base
        count >>= 1
    return result


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def parts_of(*tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """The same few elements of each flattened tensor, after the index of the first."""
    assert tensors[0] is not None
    length = _AT_ONCE[tensors[0].device.type]
    for start in range(0, tensors[0].numel(), length):
        yield start, *(each if each is None else each.view(-1)[start : start + length] for each in tensors)


def root_of(x: Tensor) -> Tensor:
    """torch's float32 root is not always the nearest."""
    return x.double().sqrt().float()


def noise_at(places: Tensor, step: int) -> Tensor:
    bits = places.int() * moments.MIXERS[0]
    return (bits ^ ((bits >> 16) & 0xFFFF)) * moments.MIXERS[1] + ((step * moments.GOLDEN + 2**31) % 2**32 - 2**31)


def _shortened(steps: Tensor, knee: int) -> Tensor:
    return torch.minimum(steps, (steps >> 2) + 3 * knee // 4)


def _lengthened(steps: Tensor, knee: int) -> Tensor:
    return torch.maximum(steps, steps * 4 - 3 * knee)


def _raised_root(code: Tensor) -> Tensor:
    """The bits of the root plus its offset."""
    return _lengthened(code << ROOT_SHIFT, ROOT_KNEE) + moments.ROOT_OFFSET_BITS


def decode(high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """The first moment, and the root of the second."""
    word = (high.int() << 8) | low
    code = word & NAN_CODE
    raised = _raised_root(code)
    root = (_float(raised) - moments.ROOT_OFFSET).masked_fill_(code == NAN_CODE, math.nan)
    steps = ((word >> 9) & LARGEST_SIZE) << SIZE_SHIFT
    size = _float(_lengthened(steps, SIZE_KNEE) + moments.SIZE_OFFSET_BITS) - moments.SIZE_OFFSET
    return size * _float((raised & _EXPONENT) | (word & -0x80000000)), root


def encode(first: Tensor, root: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    steps = _shortened(_bits(root + moments.ROOT_OFFSET) - moments.ROOT_OFFSET_BITS, ROOT_KNEE)
    code = ((steps + ((noise >> 12) & 0xFFFFF)) >> ROOT_SHIFT).clamp_(max=NAN_CODE - 1)
    inverse_unit = _float((254 << 23) - (_raised_root(code) & _EXPONENT))
    steps = _bits(first.abs() * inverse_unit + moments.SIZE_OFFSET) - moments.SIZE_OFFSET_BITS
    size = ((_shortened(steps, SIZE_KNEE) + ((noise & 0xFFF) << 7)) >> SIZE_SHIFT).clamp_(max=LARGEST_SIZE)
    word = ((_bits(first) >> 16) & 0x8000) | (size << 9) | code
    word.masked_fill_(root.isnan(), NAN_CODE)
    return (word >> 8).char(), word.byte()


def join(param: Tensor, remainder: Tensor) -> Tensor:
    x = _float(_bits(param.float()) + (remainder.int() << 8))
    return torch.where(x.isnan(), param, x)


def split(x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    bits = _bits(x).masked_fill(x.isnan(), _NAN) + (((noise * moments.REMAINDER_MIXER) >> 24) & 0xFF)
    return ((bits + 0x8000) >> 16).short().view(torch.bfloat16), (bits >> 8).char()


def step(tensors: Sequence[Tensor | None], place: Place, count: int, options: Options) -> None:
    """`tensors` are a parameter, its gradient, its moments or their two bytes, and its remainder or None."""
    given = options.coefficients(count)
    for start, param, grad, first, second, remainder in parts_of(*tensors):
        is_packed = first.dtype == torch.int8
        if is_packed or remainder is not None:
            noise = noise_at(place.of(torch.arange(start, start + len(param), device=param.device)), count)
        x = param if remainder is None else join(param, remainder)
        grad = grad.float()
        m, v = first, second
        if is_packed:
            m, root = decode(first, second)
            v = root * root
        m = m + given.gain1 * (grad * given.sign - m)
        v = given.beta2 * v + given.gain2 * grad * grad
        root = root_of(v)
        x = x * given.decay - given.step_size * (m / (root * given.correction + given.eps))
        if is_packed:
            m, v = encode(m, root, noise)
        first.copy_(m)
        second.copy_(v)
        if remainder is not None:
            x, rest = split(x, noise)
            remainder.copy_(rest)
        param.copy_(x)

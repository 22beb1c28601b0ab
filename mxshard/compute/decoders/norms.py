"""Recognizes an RMS norm, however its code spells it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxshard.compute.expressions import Evaluation, Expression, parts_of
from mxshard.compute.reading import INPUT, Reading
from mxshard.formats.layers import Norm
from mxshard.tensors.activations import normalized

# These are analytic, so an expression of them that agrees with a formula on random values agrees with it everywhere.
SMOOTH = {"input", "object", "dtype", "to", "float", "type_as", "contiguous", "mul", "add", "sub", "neg"}
_IN_A_NORM = SMOOTH | {"tensor", "pow", "square", "mean", "rsqrt", "rms_norm"}


def random_values(*shape: int, seed: int = 0) -> Tensor:
    """They leave torch's generator alone."""
    return torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), dtype=torch.float32, device="cpu")


def agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found.float(), expected, rtol=1e-5, atol=1e-5)


class NormForm(NamedTuple):
    module: nn.Module
    weight_name: str
    width: int
    numbers: Norm
    expression: Expression

    def computed(self, x: Tensor, weight: Tensor) -> Tensor:
        """By the module's own operations."""
        weights = {id(each): weight for each in parts_of(self.expression) if each[0] == "tensor"}
        return Evaluation({}, {id(INPUT): x, **weights})(self.expression)

    def result_dtype(self, dtype: torch.dtype, weight_dtype: torch.dtype) -> torch.dtype:
        x = random_values(self.width)
        return self.computed(x.to(dtype), x.to(weight_dtype)).dtype


def read_norm(module: nn.Module) -> tuple[NormForm | None, Reading]:
    reading = Reading(module, "forward")
    parts = parts_of(reading.expression)
    places = {each[1:] for each in parts if each[0] == "tensor"}
    if len(places) != 1 or type(reading.expression) is not Expression or any(p[0] not in _IN_A_NORM for p in parts):
        return None, reading
    name, *deeper = places.pop()
    weight: Any = module._parameters.get(name)
    if deeper or weight is None or weight.dim() != 1:
        return None, reading
    width = weight.shape[0]
    constants = {each for part in parts for each in part if type(each) is float and 0 < each < 1}
    for numbers in itertools.starmap(Norm, itertools.product(constants, (0.0, 1.0))):
        form = NormForm(module, name, width, numbers, reading.expression)
        sizes = torch.tensor([[numbers.eps**0.5], [1.0], [100.0]], dtype=torch.float32, device="cpu")
        x, gain = random_values(2, 2, 3, width) * sizes, random_values(width, seed=1)
        try:
            if agree(form.computed(x, gain), normalized(x, gain, numbers)):
                return form, reading
        except (RuntimeError, TypeError, IndexError):  # it takes inputs of another shape
            break
    return None, reading

"""What to quantize to: block shapes, element format and rounding."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mxshard.formats.format import BLOCKS, ELEMENTS, FORMATS, Format

INPUTS = (torch.float32, torch.bfloat16, torch.float16)


def check_element(element: object) -> None:
    if element not in ELEMENTS:
        raise ValueError(f"element must be torch.float8_e4m3fn or torch.float8_e5m2; got {element!r}")


@dataclass(frozen=True)
class Recipe:
    """How a tensor is cast to MXFP8.

    Attributes:
        planes: Any of "rowwise" (1×32 blocks), "colwise" (32×1) and "square" (32×32). Order does not matter.
        element: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        rounding: "up" picks the smallest scale that does not saturate; "floor" follows OCP MX 1.0.
        round_through: `torch.bfloat16` or `torch.float16` rounds the input to that dtype first.
    """

    planes: tuple[str, ...] = ("rowwise", "colwise")
    element: torch.dtype = torch.float8_e4m3fn
    rounding: str = "up"
    round_through: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.planes, (tuple, list)):
            raise TypeError(f"planes must be a tuple of names, such as ('square',); got {self.planes!r}")
        planes = tuple(name for name in BLOCKS if name in self.planes)
        if not planes or len(planes) != len(self.planes):
            raise ValueError(f"planes must name one or more of {tuple(BLOCKS)}, each once; got {self.planes!r}")
        object.__setattr__(self, "planes", planes)
        check_element(self.element)
        if self.rounding not in ("up", "floor"):
            raise ValueError(f"rounding must be 'up' or 'floor'; got {self.rounding!r}")
        if self.round_through not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"round_through must be None, torch.bfloat16 or torch.float16; got {self.round_through!r}")

    @property
    def formats(self) -> tuple[Format, ...]:
        """One for each of `planes`."""
        return tuple([FORMATS[kind, self.element] for kind in self.planes])


DEFAULT = Recipe()
SQUARE = Recipe(planes=("square",))

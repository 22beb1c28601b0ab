"""What to quantize to: block shapes, element format and rounding."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from mxshard.formats.format import BLOCKS, E2M1, E4M3, E8M0, ELEMENTS, FORMATS, Format

INPUTS = (torch.float32, torch.bfloat16, torch.float16)


def check_element(element: object) -> None:
    if element not in ELEMENTS:
        raise ValueError(f"element must be torch.float8_e4m3fn or torch.float8_e5m2; got {element!r}")


@dataclass(frozen=True)
class Recipe:
    """How a tensor is cast: to MXFP8, MXFP4 or NVFP4.

    Attributes:
        planes: Any of "rowwise" (1×32 blocks), "colwise" (32×1) and "square" (32×32). Order does not matter.
            Four bits have one plane, rowwise or square.
        element: `torch.float8_e4m3fn`, `torch.float8_e5m2` or `torch.float4_e2m1fn_x2`.
        rounding: "up" picks the smallest scale that does not saturate; "floor" follows OCP MX 1.0.
        round_through: `torch.bfloat16` or `torch.float16` rounds the input to that dtype first.
        scale: `torch.float8_e8m0fnu`; or for NVFP4 `torch.float8_e4m3fn`, whose blocks are 1×16 or 16×16.
    """

    planes: tuple[str, ...] = ("rowwise", "colwise")
    element: torch.dtype = torch.float8_e4m3fn
    rounding: str = "up"
    round_through: torch.dtype | None = None
    scale: torch.dtype = E8M0

    def __post_init__(self) -> None:
        if not isinstance(self.planes, (tuple, list)):
            raise TypeError(f"planes must be a tuple of names, such as ('square',); got {self.planes!r}")
        planes = tuple(name for name in BLOCKS if name in self.planes)
        if not planes or len(planes) != len(self.planes):
            raise ValueError(f"planes must name one or more of {tuple(BLOCKS)}, each once; got {self.planes!r}")
        object.__setattr__(self, "planes", planes)
        if self.element not in (*ELEMENTS, E2M1):
            raise ValueError(
                "element must be torch.float8_e4m3fn or torch.float8_e5m2, or torch.float4_e2m1fn_x2 for four bits; "
                f"got {self.element!r}"
            )
        if self.element == E2M1 and planes not in (("rowwise",), ("square",)):
            raise ValueError(f"planes must be ('rowwise',) or ('square',) for four bits; got {planes}")
        if self.scale != E8M0 and (self.scale, self.element, self.rounding) != (E4M3, E2M1, "up"):
            raise ValueError(
                f"scale is {self.scale!r}; use {E8M0}, or {E4M3} with four-bit elements and the default rounding, "
                "as in mxshard.NVFP4"
            )
        if self.rounding not in ("up", "floor"):
            raise ValueError(f"rounding must be 'up' or 'floor'; got {self.rounding!r}")
        if self.round_through not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"round_through must be None, torch.bfloat16 or torch.float16; got {self.round_through!r}")

    @property
    def formats(self) -> tuple[Format, ...]:
        """One for each of `planes`."""
        return tuple([FORMATS[kind, self.element, self.scale == E4M3] for kind in self.planes])

    @property
    def format(self) -> Format:
        """That of the first plane. Any others differ only in their blocks."""
        return FORMATS[self.planes[0], self.element, self.scale == E4M3]


def recipe_for(format: Format) -> Recipe:
    """One that casts to `format`; or for block FP8, to the same elements and blocks."""
    return Recipe((format.kind,), format.element, scale=E8M0 if format.has_float_scales else format.scale)


DEFAULT = Recipe()
SQUARE = Recipe(planes=("square",))
MXFP4 = Recipe(("rowwise",), E2M1)
NVFP4 = Recipe(("rowwise",), E2M1, scale=E4M3)
NVFP4_SQUARE = Recipe(("square",), E2M1, scale=E4M3)

"""The gated activations that can be fused into a cast."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field


@dataclass(unsafe_hash=True)  # of a frozen one, torch 2.11's compiler would trace every number
class Gate:
    """`function(gate) * (up + offset)`, where the gate and up are the halves of a row.

    Attributes:
        function: "silu", "gelu" or "gelu_tanh".
        sharpness: What "silu" multiplies the argument of its sigmoid by.
        limit: Unless it is 0, the gate is first cut off above it, and up on both sides.
        is_interleaved: Whether the halves are a row's even and odd elements.
        name: The gate as an argument of a torch operator, which cannot take an object.
    """

    function: str
    sharpness: float = 1.0
    limit: float = 0.0
    offset: float = 0.0
    is_interleaved: bool = False
    name: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        numbers = self.sharpness, self.limit, self.offset, self.is_interleaved
        self.name = " ".join([self.function, *(str(float(each)) for each in numbers)])


@functools.cache
def gate_named(name: str) -> Gate | None:
    """An empty name stands for no gate."""
    if not name:
        return None
    function, *numbers = name.split()
    sharpness, limit, offset, is_interleaved = map(float, numbers)
    return Gate(function, sharpness, limit, offset, bool(is_interleaved))

"""The gated activations that can be fused into a cast."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Gate(NamedTuple):
    """`function(gate) * (up + offset)`, where the gate and up are the halves of a row.

    Attributes:
        function: "silu", "gelu" or "gelu_tanh".
        sharpness: What "silu" multiplies the argument of its sigmoid by.
        limit: Unless it is 0, the gate is first cut off above it, and up on both sides.
        is_interleaved: Whether the halves are a row's even and odd elements.
    """

    function: str
    sharpness: float = 1.0
    limit: float = 0.0
    offset: float = 0.0
    is_interleaved: bool = False

    @property
    def name(self) -> str:
        """An operator's argument cannot be a tuple of mixed types."""
        return " ".join([self.function, *(str(float(each)) for each in self[1:])])

    @staticmethod
    @functools.cache
    def named(name: str) -> Gate:
        """A function's name alone will do."""
        function, *numbers = name.split()
        return Gate(function, *map(float, numbers))  # type: ignore[arg-type]

"""What lies between the products of a decoder layer, as numbers."""

from __future__ import annotations

from typing import NamedTuple


class Norm(NamedTuple):
    """x / sqrt(mean(x * x) + eps) * (weight + offset)."""

    eps: float
    offset: float


class Heads(NamedTuple):
    """The queries, keys and values of attention, which a product gives in that order.

    Attributes:
        queries, keys: How many heads there are. The values have as many as the keys.
        rotated: How many of a head's first columns are rotated, in two halves.
        angles: The columns of the cosines and the sines: `rotated`, or half as many that serve both halves.
        norms_span_all: Whether a norm is over all heads together, with a weight for each of their columns.
    """

    queries: int
    keys: int
    size: int
    rotated: int
    angles: int
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norms_span_all: bool = False

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.queries * self.size, self.keys * self.size, self.keys * self.size

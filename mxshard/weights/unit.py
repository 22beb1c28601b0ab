"""The cast weights of one layer or bucket. Each way of sharding derives its own, and adds how the bytes travel."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection

from torch import Tensor

from mxshard.formats.recipe import Recipe
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.pipeline import CastPiece


class Unit(abc.ABC):
    recipe: Recipe
    transposed: Collection[str] = ()  # the masters whose pieces are those of their transposes

    @abc.abstractmethod
    def masters(self) -> dict[str, Tensor]:
        """This rank's part of each master that is trained, by name."""

    @abc.abstractmethod
    def pieces(self) -> dict[str, list[CastPiece]]:
        """The cast of those masters, with a piece for each of their equal parts. It communicates nothing."""

    def indexer(self, name: str, piece: CastPiece) -> Callable[[Tensor], Tensor]:
        """From indices in this rank's flattened part of a master, to those in the flattened weight."""
        return lambda indices: indices + piece.start


class FlatUnit(Unit):
    """Flat shards that are cut anywhere."""

    def __init__(self, caster: ShardCaster, names: list[str]) -> None:
        self.caster = caster
        self.recipe = caster.recipe
        self.names = names

    def masters(self) -> dict[str, Tensor]:
        masters = (shard.master for shard in self.caster.shards)
        return {name: master for name, master in zip(self.names, masters, strict=True) if master is not None}

    def pieces(self) -> dict[str, list[CastPiece]]:
        return {name: [self.caster.piece_of(index)] for index, name in enumerate(self.names)}

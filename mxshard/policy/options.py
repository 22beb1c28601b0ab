"""The keywords `gradients` and `ranks_per_node`."""

from __future__ import annotations

from mxshard.formats.recipe import Recipe
from mxshard.runtime.nodes import check_ranks_per_node


def check_gradients(gradients: object, ranks_per_node: object, recipe: Recipe | None) -> None:
    if gradients not in ("exact", "mxfp8"):
        raise ValueError(f'gradients must be "exact" or "mxfp8"; got {gradients!r}')
    if gradients == "mxfp8" and recipe is None:
        raise ValueError('gradients="mxfp8" needs cast weights, and recipe is None; pass a recipe')
    check_ranks_per_node(ranks_per_node)

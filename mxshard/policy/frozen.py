"""Which of the cast weights are held as bytes under `frozen="mxfp8"`."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import Weight


def check_frozen(frozen: object, recipe: Recipe | None) -> None:
    if frozen not in ("masters", "mxfp8"):
        raise ValueError(f'frozen must be "masters" or "mxfp8"; got {frozen!r}')
    if frozen == "mxfp8" and (recipe is None or len(recipe.planes) != 1):
        raise ValueError(f'frozen="mxfp8" keeps one plane of a weight, and recipe is {recipe}; use mxshard.SQUARE')


def choose_frozen(frozen: str, cast: Iterable[Weight]) -> tuple[str, ...]:
    return tuple(name for name, param, _ in cast if frozen == "mxfp8" and not param.requires_grad)


def frozen_notes(frozen: str, held_as_bytes: Collection[str]) -> list[str]:
    if frozen == "masters" or held_as_bytes:
        return []
    return ['frozen="mxfp8" changes nothing here, since no cast weight is frozen. Freeze the weights first.']


def unfrozen(name: str) -> str:
    return (
        f'{name} cannot be unfrozen: frozen="mxfp8" kept only its MXFP8 bytes. Load the original weights into a new '
        "model; or, to train on from the decoded values, call remove() first."
    )

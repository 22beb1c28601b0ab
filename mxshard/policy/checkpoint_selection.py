"""Which tensors of a checkpoint are cast: the rule of training, applied to names, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from mxshard.policy.default_rule import DefaultRule, why_it_cannot_be_cast
from mxshard.policy.patterns import describe_miss, excluded_names, matching
from mxshard.policy.selection import reasons_to_skip, tied_names


class Choice(NamedTuple):
    cast: dict[str, Tensor]  # tied tensors appear once, under their first name
    kept: dict[str, str]  # the reason for each name that is left as it is
    warnings: list[str]


def choose_tensors(
    tensors: Mapping[str, Tensor],
    keep: Sequence[str] | None,
    exclude: Sequence[str],
    modules: Mapping[str, nn.Module] | None = None,
    unknown: Collection[str] = (),
) -> Choice:
    """The globs of `keep` replace the default rule, and those of `exclude` add to it.

    A glob of `keep` that matches nothing gets only a warning, since one such list is written to serve many models.
    `modules` are those of the checkpoint's model, where that is known, and `unknown` the tensors that it lacks.
    """
    excluded = excluded_names("--exclude", tensors.keys(), exclude)
    warnings = []
    for pattern in keep or ():
        matched = matching(tensors.keys(), pattern)
        excluded |= matched
        if not matched:
            warnings.append(describe_miss("--keep", tensors.keys(), pattern))

    by_default = kept = reasons_to_skip(tensors, DefaultRule(tensors, modules).reason, excluded)
    if keep is not None:
        kept = reasons_to_skip(tensors, lambda _, tensor: why_it_cannot_be_cast(tensor), excluded)
    kept = kept | dict.fromkeys(unknown, "not in the model")
    choice = Choice({name: tensors[name] for name, *_ in tied_names(tensors) if name not in kept}, kept, warnings)
    if usually_kept := [f"{name} ({by_default[name]})" for name in choice.cast if name in by_default]:
        warnings.append(
            f"--keep replaces the default choice, which would keep {len(usually_kept)} of the cast weights, such as "
            f"{usually_kept[0]}; to add to that choice, pass --exclude instead"
        )
    if not choice.cast:
        examples = ", ".join(f"{name} ({reason})" for name, reason in list(choice.kept.items())[:6])
        raise ValueError(
            f"nothing to cast: all {len(tensors)} tensors are kept: {examples}. Pass --keep '' to cast every matrix."
        )
    return choice

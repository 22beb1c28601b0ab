"""Names of weights, and the globs that pick them: `exclude=`, `--exclude` and `--keep`."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Collection, Sequence

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}


def plain_name(name: str) -> str:
    """A dotted name without the parts that `torch.compile` and checkpoint wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def check_patterns(argument: str, patterns: object) -> list[str]:
    """The globs as a list. A bare string is one glob."""
    if isinstance(patterns, str):
        return [patterns]
    if not isinstance(patterns, Collection):
        raise TypeError(f"{argument} must be a list of globs, such as ['layers.0.*']; got {type(patterns).__name__}")
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must hold names or globs as strings; got a {type(pattern).__name__} in it")
    return list(patterns)


def matching(names: Collection[str], pattern: str) -> set[str]:
    """The names that a glob matches, as they are or by the name of a module around them."""
    matched = set()
    for name in names:
        modules_and_name = itertools.accumulate(plain_name(name).split("."), "{}.{}".format)
        if any(each == pattern or fnmatch.fnmatchcase(each, plain_name(pattern)) for each in modules_and_name):
            matched.add(name)
    return matched | set(fnmatch.filter(names, pattern))


def describe_miss(argument: str, names: Collection[str], pattern: str) -> str:
    """What to tell the user about a glob that matches none of `names`."""
    if matching(names, f"*.{pattern}"):
        fix = f"globs start at the root, so write '*.{pattern}'"
    else:
        fix = f"correct or remove it (names look like {next(iter(names), 'layers.0.weight')!r})"
    return f"{argument} has {pattern!r}, which matches no weight and no module that holds one; {fix}"


def excluded_names(argument: str, names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """The names that any of the globs matches. Each must match at least one."""
    excluded: set[str] = set()
    for pattern in check_patterns(argument, patterns):
        matched = matching(names, pattern)
        if not matched:
            raise ValueError(describe_miss(argument, names, pattern))
        excluded |= matched
    return excluded

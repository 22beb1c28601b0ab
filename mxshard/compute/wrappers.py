"""The wrappers that transformers and its `kernels` package put around a `forward`. None of them computes anything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from types import CellType, FunctionType
from typing import Any

# By package and name: the closure variable that holds the wrapped function.
_CHECKPOINTING = "transformers", "forward_with_checkpointing"
_WRAPPED = {
    _CHECKPOINTING: "forward",
    ("kernels", "new_forward"): "orig_forward",
    ("kernels", "forward"): "func",
    ("transformers", "wrapped_func"): "func",
}


def _kind(function: Any) -> tuple[str, str] | None:
    if type(function) is not FunctionType:
        return None
    return function.__globals__.get("__name__", "").partition(".")[0], function.__code__.co_name


def _cells(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def wrapped_by(function: Any, keywords: Collection[str]) -> Any:
    """None unless `function` is a wrapper, and passes on a call with these keywords as it is."""
    if (kind := _kind(function)) not in _WRAPPED or _WRAPPED[kind] not in (cells := _cells(function)):  # type: ignore[index]
        return None
    if "old_name" in cells and cells["old_name"].cell_contents in keywords:
        return None
    return cells[_WRAPPED[kind]].cell_contents  # type: ignore[index]


@functools.cache
def inside_checkpointing(class_forward: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, in the wrapper that applies gradient checkpointing if the class has one. It is given the plain one."""
    if _kind(class_forward) != _CHECKPOINTING:
        return functools.partial(forward, class_forward)
    cells = _cells(class_forward)
    cells["forward"] = CellType(functools.partial(forward, cells["forward"].cell_contents))
    return FunctionType(class_forward.__code__, class_forward.__globals__, None, None, tuple(cells.values()))


def is_idle_recorder(hook: Any) -> bool:
    """Once any extra output has been asked for, transformers leaves a hook for each kind of output on its modules."""
    if _kind(hook) != ("transformers", "output_capturing_hook"):
        return False
    return _cells(hook)["key"].cell_contents not in (hook.__globals__["_active_collector"].get() or ())

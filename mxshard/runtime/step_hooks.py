"""Calling a method before the step of any optimizer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


def before_any_step(method: Callable[[Optimizer], None]) -> Callable[[], object]:
    """Holds the bound method weakly. Returns the call that removes it, which is safe at any time."""
    key = object()
    remove = functools.partial(_hooks().pop, key, None)
    _hooks()[key] = weakref.WeakMethod(method, lambda _: remove())
    return remove


def parameter_ids(optimizer: Optimizer) -> Iterator[int]:
    return (id(param) for group in optimizer.param_groups for param in group["params"])


@functools.cache
def _hooks() -> dict[object, weakref.WeakMethod[Any]]:
    """In the order of registration. They share one hook that stays, since torch's cannot be removed while they run."""
    hooks: dict[object, weakref.WeakMethod[Any]] = {}

    def run(optimizer: Optimizer, *_: Any) -> None:
        for key, hook in hooks.copy().items():
            if key in hooks and (method := hook()) is not None:
                method(optimizer)

    register_optimizer_step_pre_hook(run)
    return hooks

"""What the callbacks share: `enable_fsdp`'s options, applied once to the model that a framework has sharded."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mxshard.core.handle import handles_of
from mxshard.fsdp.enable import enable_fsdp
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm


def sharded_modules(model: nn.Module) -> list[Any]:
    """The outermost comes first."""
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def attached_handle(model: nn.Module) -> Any:
    return next(iter(handles_of(model)), None)


class FSDPCallback:
    """A framework's callback derives from this, and calls `_enable` whenever the model is about to run."""

    _how_to_shard: str

    def __init__(self, **options: Any) -> None:
        names = [field.name for field in dataclasses.fields(Policy)]
        if unknown := [name for name in options if name not in names]:
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; use {', '.join(names)}")
        self._options = options
        self._handle: weakref.ref[Any] | None = None

    @property
    def handle(self) -> Any:
        """The handle of the latest model, or None. It is held weakly, so that a callback keeps no model alive."""
        return self._handle() if self._handle else None

    def _enable(self, model: nn.Module, enable: Callable[..., Any] = enable_fsdp) -> None:
        comm = Comm(None)
        handle = agree(comm, lambda: self._earlier_handle(model), lambda found: {"whether mxshard is on": bool(found)})
        if handle is None:
            with torch.inference_mode(False):  # evaluation may come first, and training reuses the buffers
                handle = enable(model, **self._options)
            if not comm.rank:
                print(handle, flush=True)
        self._handle = weakref.ref(handle)

    def _health_figures(self) -> dict[str, float]:
        """Collective."""
        summary = self.handle.health().summary() if self.handle and self.handle.is_attached else {}
        return {f"mxshard/{name}": value for name, value in summary.items()}

    def _check_sharded(self, model: nn.Module) -> None:
        if not sharded_modules(model):
            name = type(self).__name__
            raise ValueError(f"{name} needs a model under FSDP2, and this one is not; {self._how_to_shard}")

    def _earlier_handle(self, model: nn.Module) -> Any:
        self._check_sharded(model)
        if (handle := attached_handle(model)) is None:
            return None
        for name, value in vars(Policy(**self._options)).items():
            if value != (earlier := getattr(handle.policy, name)):
                raise ValueError(
                    f"{name} is {value!r}, but an earlier callback turned mxshard on for this model with "
                    f"{earlier!r}; use the same, or call remove() on that callback's handle first"
                )
        return handle

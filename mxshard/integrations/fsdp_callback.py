"""What the callbacks share: `enable_fsdp`'s options, applied once to the model that a framework has sharded."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from mxshard.fsdp.enable import FSDPHandle, enable_fsdp
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm

# The handle lies on the model, because a model outlives its trainer and that trainer's callbacks.
_RECORD = "_mxshard_enabled"


class FSDPCallback:
    """A framework's callback derives from this, and calls `_enable` whenever the model is about to run."""

    _how_to_shard: str

    def __init__(self, **options: Any) -> None:
        names = [field.name for field in dataclasses.fields(Policy)]
        if unknown := [name for name in options if name not in names]:
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}; use {', '.join(names)}")
        self._options = options
        self.handle: FSDPHandle | None = None

    def _enable(self, model: nn.Module) -> None:
        comm = Comm(None)
        handle = agree(comm, lambda: self._earlier_handle(model), lambda found: {"whether mxshard is on": bool(found)})
        if handle is None:
            with torch.inference_mode(False):  # evaluation may come first, and training reuses the buffers
                handle = enable_fsdp(model, **self._options)
            setattr(self._outermost_sharded(model), _RECORD, handle)
            if not comm.rank:
                print(handle, flush=True)
        self.handle = handle

    def _outermost_sharded(self, model: nn.Module) -> nn.Module:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                return module
        raise ValueError(f"{type(self).__name__} needs a model under FSDP2, and this one is not; {self._how_to_shard}")

    def _earlier_handle(self, model: nn.Module) -> FSDPHandle | None:
        """The handle that a callback made for this model, unless it has been removed."""
        handle = getattr(self._outermost_sharded(model), _RECORD, None)
        if handle is None or not handle.is_attached:
            return None
        for name, value in vars(Policy(**self._options)).items():
            if value != (earlier := getattr(handle.policy, name)):
                raise ValueError(
                    f"{name} is {value!r}, but an earlier callback turned mxshard on for this model with "
                    f"{earlier!r}; use the same, or call remove() on that callback's handle first"
                )
        return handle

"""What the callbacks share: the options of `enable`, applied once to the model that a framework has prepared."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from mxshard.core.handle import handles_of
from mxshard.integrations.enabling import enable, is_deepspeed_engine, is_sharded, obstacle_to_fp8
from mxshard.optim.adamw import adopt, check_kind
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm


def attached_handle(model: nn.Module) -> Any:
    return next(iter(handles_of(model)), None)


def enable_on_all_ranks(model: nn.Module, **options: Any) -> Any:
    """A framework keeps DDP's wrapper to itself, so the call on its model would not know of the other ranks."""
    with torch.inference_mode(False):  # evaluation may come first, and training reuses the buffers
        if is_sharded(model) or is_deepspeed_engine(model):
            return enable(model, **options)
        return agree(
            Comm(None), lambda: enable(model, **options), lambda handle: handle.policy.facts() | handle.plan.cast
        )


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `enable`, as a handle's `policy` holds them."""
    names = [field.name for field in dataclasses.fields(Policy)]
    if unknown := [name for name in options if name not in names]:
        raise TypeError(f"MXShardCallback has no option {unknown[0]!r}; use {', '.join(names)}, optimizer_state")
    policy = Policy(**options | {"compute": "decoded"} if options.get("compute") == "auto" else options)
    return options | {"exclude": policy.exclude} if "exclude" in options else options


class Callback:
    """A framework's callback derives from this, and calls `_enable` whenever the model is about to run."""

    def __init__(self, *, optimizer_state: str | None = None, **options: Any) -> None:
        self._options = checked_options(options)
        if optimizer_state is not None:
            check_kind("optimizer_state", optimizer_state)
        self._optimizer_state = optimizer_state
        self._handle: weakref.ref[Any] | None = None

    @property
    def handle(self) -> Any:
        """The handle of the latest model, or None. It is held weakly, so that a callback keeps no model alive."""
        return self._handle() if self._handle else None

    def is_needed_beside(self, callbacks: Iterable[Any]) -> bool:
        """For the callback of `mxshard run`, whose flags the script's own would not follow."""
        own = next((each for each in callbacks if isinstance(each, Callback)), self)
        flags_differ = any(own._options.get(name) != value for name, value in self._options.items())
        if flags_differ or self._optimizer_state not in (None, own._optimizer_state):
            raise ValueError("the script has its own MXShardCallback; give the options to that, and not to mxshard run")
        return own is self

    def _enable(self, model: nn.Module) -> None:
        comm = Comm(None)
        handle = agree(comm, lambda: self._earlier_handle(model), lambda found: {"whether mxshard is on": bool(found)})
        if handle is None:
            handle = enable_on_all_ranks(model, **self._options)
            if not comm.rank:
                print(handle, flush=True)
        self._handle = weakref.ref(handle)

    def _adopt(self, optimizers: Iterable[Any], *, under_deepspeed: bool) -> None:
        """Before a checkpoint is loaded into them."""
        assert self._optimizer_state is not None
        if under_deepspeed:
            raise ValueError("DeepSpeed keeps the optimizer's state itself; leave optimizer_state out, or use FSDP2")
        for optimizer in optimizers:
            adopt(optimizer, self._optimizer_state)

    def _check_resumed(self, optimizers: Iterable[Any]) -> None:
        """Collective. torch's AdamW takes a full state dict in 8 bits as moments of zero; rank 0 alone may see it."""
        groups = [group for each in optimizers if type(each) is torch.optim.AdamW for group in each.param_groups]

        def check() -> None:
            if any(group.get("state") == "8bit" for group in groups):
                raise ValueError('the checkpoint has its optimizer state in 8 bits; resume with optimizer_state="8bit"')

        agree(Comm(None), check)

    def _health_figures(self) -> dict[str, float]:
        """Collective."""
        summary = self.handle.health().summary() if self.handle and self.handle.is_attached else {}
        return {f"mxshard/{name}": value for name, value in summary.items()}

    def _earlier_handle(self, model: nn.Module) -> Any:
        """A model outlives its trainer and that trainer's callbacks."""
        if (handle := attached_handle(model)) is None:
            return None
        for name, value in self._options.items():
            earlier = getattr(handle.policy, name)
            is_decoded_anyway = (name, value) == ("compute", "auto") and obstacle_to_fp8(model, handle.policy.recipe)
            if value != earlier and not is_decoded_anyway:
                raise ValueError(
                    f"{name} is {value!r}, but mxshard is already on for this model with {earlier!r}; use the same, "
                    "or call remove() on its handle first"
                )
        return handle

"""What mxshard has done to a model. The modules hold their handle, so it lasts as long as they do."""

from __future__ import annotations

import abc
import contextlib
import warnings
from typing import Any, ClassVar

from torch import nn

from mxshard.compute.loss import FusedLoss, fused_losses
from mxshard.core.plan import Plan
from mxshard.policy.report import Report
from mxshard.weights.health import Health, HealthCheck
from mxshard.weights.masters import MasterView

HANDLE = "_mxshard_handle"


class Handle(abc.ABC):
    """`print(handle)` shows the report. A copy or a pickle of the model has no handle.

    Attributes:
        policy: The options that it was given.
        is_attached: False after `remove()`.
    """

    were_any_attached: ClassVar[bool] = False  # in this process

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model = model
        self.plan = plan
        self.policy = plan.policy
        self.is_attached = True
        self._health = HealthCheck()
        self._holders = [module for module in model.modules() if module._parameters]
        self._undo = contextlib.ExitStack()
        self._losses: list[FusedLoss] = []

    def _attach(self) -> None:
        """The last step of construction."""
        for module in self._holders:
            vars(module)[HANDLE] = self
            self._undo.callback(vars(module).pop, HANDLE)
        Handle.were_any_attached = True
        self.plan.choice.attach()
        self._undo.callback(self.plan.choice.detach)
        self._losses = fused_losses(self.model, self.policy.compute)
        for loss in self._losses:
            loss.attach()
            self._undo.callback(loss.detach)
        for note in self.report().notes:
            warnings.warn(note, stacklevel=4)

    @abc.abstractmethod
    def master_view(self) -> MasterView: ...

    def _traffic(self) -> dict[str, Any]:
        """The fields of the report that depend on how bytes travel."""
        return {}

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        loss = "; ".join(dict.fromkeys(each.path() for each in self._losses))
        return self.plan.report(loss=loss, **self._traffic())

    def health(self) -> Health:
        """Whether quantization is hurting: print it for the worst few weights. Call it on every rank, between steps.

        It samples up to 128×128 elements of each master.
        """
        if not self.is_attached:
            raise ValueError("this handle was removed, so nothing is cast; turn mxshard on again")
        return self._health(self.master_view(), self.policy.recipe)

    def remove(self) -> None:
        """Gives the model its masters back, and turns mxshard off. Call it on every rank, between steps.

        Weights of which it kept only bytes become plain tensors of their decoded values. Loaded bytes stay.
        """
        if self.is_attached:
            self._hand_back()
            self._undo.close()
            self.is_attached = False

    @abc.abstractmethod
    def _hand_back(self) -> None:
        """It may raise, before it changes anything."""

    def __str__(self) -> str:
        return str(self.report())

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def handles_of(model: nn.Module) -> list[Handle]:
    """Those that are attached to the model, to a part of it, or to a model that it is a part of."""
    return list(dict.fromkeys(filter(None, (vars(module).get(HANDLE) for module in model.modules()))))


def check_is_off(model: nn.Module) -> None:
    if handles_of(model):
        raise ValueError("mxshard is already on for this model; call remove() on its handle or optimizer first")

"""Rowwise weights in the forward pass and colwise weights in the backward pass.

A weight has one buffer, which holds one plane at a time. FSDP2's gathers usually bring the right one. Where they do
not, because FSDP2 skips a gather, reuses one from the other pass, or a checkpoint recomputes the forward during the
backward, the missing plane is gathered here.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.formats.recipe import Recipe
from mxshard.fsdp.gather import GroupGather, WeightHooks
from mxshard.fsdp.private import Group, Param, tracing_a_checkpoint

COMPILED_CHECKPOINT = (
    "rowwise with colwise cannot be exact where activation checkpointing meets torch.compile: the compiled backward "
    "recomputes the forward from the colwise weights. Use recipe=mxshard.SQUARE."
)


class _GuardedParameters(dict[str, Any]):
    """A module's parameters during the backward pass: catches a recomputation that no module hook has seen."""

    cast: dict[str, WeightHooks]

    def __getitem__(self, name: str) -> Any:
        if torch.is_grad_enabled() and name in self.cast and self.cast[name].plane == "colwise":
            raise RuntimeError(
                f"{self.cast[name].name} is read by a recomputed forward pass while it holds the colwise plane. "
                "Checkpoint a module that contains it, not a plain function, or use recipe=mxshard.SQUARE."
            )
        return super().__getitem__(name)


class _Recomputation:
    """Forward hooks that give a module its rowwise weights if it is called during the backward pass."""

    def __init__(self, owner: TwoPlaneGather, weights: list[WeightHooks]) -> None:
        self._owner, self._weights = owner, weights
        self._dtype, self._device_type = weights[0].param.compute_dtype, owner.group.device.type
        self._swapped: list[list[WeightHooks]] = []

    def before(self, *_: Any) -> None:
        copies = (
            torch.is_autocast_enabled(self._device_type) and torch.get_autocast_dtype(self._device_type) != self._dtype
        )
        if copies and torch.is_grad_enabled():
            raise ValueError(
                "under autocast the backward pass would use a copy of the rowwise weights. Set param_dtype in FSDP2's "
                "MixedPrecisionPolicy to the autocast dtype, or use recipe=mxshard.SQUARE."
            )
        if torch.compiler.is_compiling():
            if tracing_a_checkpoint():
                raise ValueError(COMPILED_CHECKPOINT)
            return
        stale = [hooks for hooks in self._weights if hooks.plane == "colwise"]
        self._swapped.append(stale)
        if stale:
            self._owner.switch_to(stale, "rowwise")
            self._owner.saw_recomputation()

    def after(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._swapped:
            self._owner.switch_to(self._swapped.pop(), "colwise")


class TwoPlaneGather(GroupGather):
    def __init__(self, group: Group, params: dict[str, Param], recipe: Recipe) -> None:
        super().__init__(group, params, recipe)
        self._gathered: dict[tuple[WeightHooks, str], tuple[Tensor, int]] = {}  # kept for one backward pass
        self._recomputes = False
        self._handles: list[Any] = []
        self._holders: dict[nn.Module, dict[str, WeightHooks]] = {}

    def attach(self) -> None:
        super().attach()
        self.group.observe(self._before_pass, self._after_backward)
        by_param = {id(getattr(*hooks.param.place)): hooks for hooks in self.hooks}
        for module in nn.ModuleList(self.group.modules).modules():
            if inside := [by_param[id(param)] for param in module.parameters() if id(param) in by_param]:
                recomputation = _Recomputation(self, inside)
                self._handles.append(module.register_forward_pre_hook(recomputation.before))
                # A checkpoint stops its recomputation early by raising.
                self._handles.append(module.register_forward_hook(recomputation.after, always_call=True))
            if own := {name: by_param[id(p)] for name, p in module._parameters.items() if id(p) in by_param}:
                self._holders[module] = own

    def detach(self) -> None:
        self.group.stop_observing()
        self._after_backward()
        for handle in self._handles:
            handle.remove()
        super().detach()

    def plane_needed(self) -> str:
        return "colwise" if self.group.in_backward else "rowwise"

    def release(self, hooks: WeightHooks, fragments: Tensor) -> None:
        if hooks.plane == "colwise" and self.group.in_backward:
            self._gathered[hooks, "colwise"] = fragments, len(fragments) // self._comm.size
        else:
            super().release(hooks, fragments)

    @torch.no_grad()
    def switch_to(self, weights: list[WeightHooks], plane: str) -> None:
        """Decodes `plane` into the weights, after gathering it for the whole group if it is not at hand."""
        if any((hooks, plane) not in self._gathered for hooks in weights):
            packets = self._comm.gather(self.cast(plane))
            self._gathered |= {(hooks, plane): (packets[hooks.place.start :], self._size) for hooks in self.hooks}
        for hooks in weights:
            hooks.decode(*self._gathered[hooks, plane], plane)

    def saw_recomputation(self) -> None:
        if not self._recomputes:
            self._recomputes = True
            warnings.warn(self.note() or "", stacklevel=1)

    def planes_sent(self) -> list[str]:
        return ["rowwise", "colwise"] + ["rowwise"] * self._recomputes

    def note(self) -> str | None:
        if not self.group.gathers_in_backward:
            return (
                "Weights that are not resharded after the forward pass need both planes where BF16 needs one gather, "
                "which saves nothing. Use recipe=mxshard.SQUARE, or reshard_after_forward=True."
            )
        if self._recomputes:
            return (
                "Activation checkpointing needs both planes in the backward pass, which saves nothing there. "
                "Use recipe=mxshard.SQUARE."
            )
        return None

    def _before_pass(self) -> None:
        if not self.group.is_unsharded:
            return
        plane = self.plane_needed()
        if plane == "rowwise":
            self._after_backward()  # in case that pass was cut short
        self.switch_to([hooks for hooks in self.hooks if hooks.plane != plane], plane)
        if plane == "rowwise":
            self._gathered.clear()
            return
        for module, cast in self._holders.items():
            module._parameters = guarded = _GuardedParameters(module._parameters)
            guarded.cast = cast

    def _after_backward(self) -> None:
        self._gathered.clear()
        for module in self._holders:
            if isinstance(module._parameters, _GuardedParameters):
                module._parameters = dict(module._parameters.items())

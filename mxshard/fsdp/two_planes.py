"""Rowwise weights in the forward pass and colwise weights in the backward pass.

A group has one buffer, which holds one plane at a time. FSDP2's gathers usually bring the right one. Where they do
not, because FSDP2 skips a gather, reuses one from the other pass, or a checkpoint recomputes the forward during the
backward, the missing plane is gathered here.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mxshard.fsdp.gather import GroupGather
from mxshard.fsdp.private.compiler import tracing_a_checkpoint

COMPILED_CHECKPOINT = (
    "rowwise with colwise cannot be exact where activation checkpointing meets torch.compile: the compiled backward "
    "recomputes the forward from the colwise weights. Use recipe=mxshard.SQUARE."
)


class _GuardedParameters(dict[str, Any]):
    """A module's parameters during the backward pass: catches a recomputation that no module hook has seen."""

    gather: GroupGather
    cast: dict[str, str]  # the full name of each cast weight

    def __getitem__(self, name: str) -> Any:
        if torch.is_grad_enabled() and name in self.cast and self.gather.plane_held == "colwise":
            raise RuntimeError(
                f"{self.cast[name]} is read by a recomputed forward pass while it holds the colwise plane. "
                "Checkpoint a module that contains it, not a plain function, or use recipe=mxshard.SQUARE."
            )
        return super().__getitem__(name)


class _Recomputation:
    """Forward hooks that bring back the rowwise weights while a module is called during the backward pass."""

    def __init__(self, gather: TwoPlaneGather, dtype: torch.dtype) -> None:
        self._gather, self._dtype, self._device_type = gather, dtype, gather.group.device.type
        self._switched: list[bool] = []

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
        self._switched.append(self._gather.plane_held == "colwise" and self._gather.group.is_unsharded)
        if self._switched[-1]:
            self._gather.switch_to("rowwise")
            self._gather.saw_recomputation()

    def after(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._switched and self._switched.pop():
            self._gather.switch_to("colwise")


class TwoPlaneGather(GroupGather):
    _recomputes = False

    def attach(self) -> None:
        super().attach()
        self._kept: dict[str, Tensor] = {}  # gathered packets, for one backward pass
        self._handles: list[Any] = []
        self._holders: dict[nn.Module, dict[str, str]] = {}
        names = {id(getattr(*param.place)): name for name, param in self.params.items()}
        for module in nn.ModuleList(self.group.modules).modules():
            if inside := [names[id(param)] for param in module.parameters() if id(param) in names]:
                recomputation = _Recomputation(self, self.params[inside[0]].compute_dtype)
                self._handles.append(module.register_forward_pre_hook(recomputation.before))
                # A checkpoint stops its recomputation early by raising.
                self._handles.append(module.register_forward_hook(recomputation.after, always_call=True))
            if own := {leaf: names[id(param)] for leaf, param in module._parameters.items() if id(param) in names}:
                self._holders[module] = own

    def detach(self) -> None:
        super().detach()
        self._leave_backward()
        for handle in self._handles:
            handle.remove()

    def plane_needed(self) -> str:
        return "colwise" if self.group.in_backward else "rowwise"

    def consume(self, packets: Tensor, plane: str) -> None:
        super().consume(packets, plane)
        if self.group.in_backward:
            self._kept[plane] = packets
            if packets.is_cuda:  # it was allocated on FSDP2's copy-in stream
                packets.record_stream(torch.cuda.current_stream(packets.device))

    @torch.no_grad()
    def switch_to(self, plane: str) -> None:
        if self.plane_held != plane:
            self.consume(self._kept[plane] if plane in self._kept else self.gather_now(plane), plane)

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

    def before_pass(self) -> None:
        if not self.group.is_unsharded:
            return
        if self.plane_needed() == "rowwise":
            self._leave_backward()  # in case that pass was cut short
            self.switch_to("rowwise")
            return
        self.switch_to("colwise")
        for module, cast in self._holders.items():
            module._parameters = guarded = _GuardedParameters(module._parameters)
            guarded.gather, guarded.cast = self, cast

    def before_reduction(self) -> None:
        super().before_reduction()
        self._leave_backward()
        if self.group.forward_is_unfinished:
            raise RuntimeError(
                f"the backward pass of {self.group.name} used the rowwise weights, because only some of the modules "
                "sharded with it had run, as under a chunked loss. Shard them apart, or use recipe=mxshard.SQUARE."
            )

    def _leave_backward(self) -> None:
        self._kept.clear()
        for module in self._holders:
            if isinstance(module._parameters, _GuardedParameters):
                module._parameters = dict(module._parameters.items())

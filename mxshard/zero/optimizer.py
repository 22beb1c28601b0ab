"""`ZeroOptimizer`: data parallelism with flat FP32 master shards and an MXFP8 all-gather."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.runtime.agreement import Facts, agree
from mxshard.runtime.checks import check_dtype, check_int
from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import MXTensor
from mxshard.training.adamw import FusedAdamW
from mxshard.training.report import Report
from mxshard.training.selection import Select, check_model, weights_of
from mxshard.zero import arguments
from mxshard.zero.buckets import Slot, make_buckets
from mxshard.zero.checkpoint import CheckpointState, options_of
from mxshard.zero.gradients import Gradients, Totals
from mxshard.zero.publisher import WeightPublisher

_MANY_PLANES = "Gathering more than one plane saves nothing against BF16, and the model holds only the first."
_CARRY_OVER = "To keep full precision, pass the old one's full_state_dict() to the new one's load_full_state_dict()."


class ZeroOptimizer(Optimizer):
    """Shards an elementwise optimizer over the ranks, and sends the updated weights as MXFP8.

    It takes the place of DistributedDataParallel too: it starts from rank 0's weights and averages the gradients.
    Those move out of `param.grad` during the backward pass, so clip with `clip_grad_norm_` here. From construction
    on, the model holds the decoded weights. Every method but `no_sync`, `report` and `state_dict` is collective.

    Args:
        model: A plain module, whole on every rank.
        optimizer_class: `torch.optim.AdamW` takes the fused kernel, unless an option asks for torch's own
            (`foreach`, `fused=False`, `amsgrad`, `capturable`).
        recipe: What to cast to. None sends every weight in its own dtype.
        select: `select(name, param)` says whether to cast a weight, as in `enable_fsdp`.
        group: The data-parallel ranks.
        params: Parameters or parameter groups, as for any optimizer. By default, all of the model's.
        param_dtype: Converts the model's parameters to this, after the masters have been taken from them.
        reduce_dtype: The dtype in which gradients are summed across ranks.
        bucket_size: Elements in each gradient collective, roughly.
        skip_nonfinite: Skips a step on all ranks if a gradient is NaN or Inf, and counts it in `skipped_steps`.
        keep_planes: Keeps each step's gathered planes, so that `planes()` costs nothing but their memory.
        defaults: Options of `optimizer_class`, such as `lr`.
    """

    _step_supports_amp_scaling = True  # GradScaler then shows itself to `step`, which refuses it

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[Optimizer],
        recipe: Recipe | None = SQUARE,
        select: Select | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        params: ParamsT | None = None,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype = torch.float32,
        bucket_size: int = 1 << 25,
        skip_nonfinite: bool = True,
        keep_planes: bool = False,
        **defaults: Any,
    ) -> None:
        check_model(model)
        self._comm = comm = Comm(group)
        weights = [w for w in weights_of(model) if w.param.is_floating_point() and w.param.numel()]
        self._device = weights[0].param.device if weights else torch.device("cpu")
        trial_step = functools.partial(arguments.trial_step, optimizer_class, defaults=defaults, device=self._device)

        def check() -> Facts:
            arguments.check_optimizer_class(optimizer_class)
            check_int("bucket_size", bucket_size, 1)
            check_dtype("reduce_dtype", reduce_dtype)
            check_dtype("param_dtype", param_dtype or torch.float32)
            groups = arguments.parameter_groups(model, params, weights)
            self._skipped = arguments.uncast_weights(model, weights, recipe, select)
            arguments.check_weights(model, weights, self._skipped, comm)
            Optimizer.__init__(self, groups, trial_step(groups).defaults)
            options = recipe, param_dtype, reduce_dtype, bucket_size, skip_nonfinite, keep_planes
            facts = {"the optimizer": optimizer_class.__name__, "the options": options}
            return facts | arguments.describe(model, weights, self._skipped, groups)

        agree(comm, check, lambda facts: facts, self._device)
        self.skip_nonfinite, self.skipped_steps = skip_nonfinite, 0

        for tensor in (*model.parameters(), *model.buffers()):
            comm.broadcast(tensor.data, self._device)
        listed = {id(param) for group in self.param_groups for param in group["params"]}
        trained = {name for name, param, _ in weights if param.requires_grad and id(param) in listed}
        self._frozen_params = [(name, p) for name, p, _ in weights if id(p) in listed and name not in trained]
        self._buckets = make_buckets(weights, self._skipped, trained, bucket_size, comm)
        for _, param, _ in weights:
            param.grad, param.data = None, param.data.to(param_dtype or param.dtype)
        stepping = [bucket for bucket in self._buckets if bucket.trained]
        self._gradients = Gradients(stepping, reduce_dtype, comm)
        self._trained = WeightPublisher(stepping, recipe, keep_planes, comm)
        self._frozen = WeightPublisher(
            [bucket for bucket in self._buckets if not bucket.trained], recipe, keep_planes, comm
        )
        self._inner = self._make_inner(optimizer_class, defaults)
        self._checkpoint = CheckpointState(
            model, [slot for bucket in self._buckets for slot in bucket.slots], self._inner, trial_step
        )
        self._publish()
        if self._gradients.inherited and recipe is not None:
            warnings.warn(
                f"This model holds the decoded weights of an earlier ZeroOptimizer. {_CARRY_OVER}", stacklevel=2
            )
        for note in self.report().notes:
            warnings.warn(note, stacklevel=2)

    @property
    def fused(self) -> bool:
        """Whether the step and the cast go through `FusedAdamW`."""
        return isinstance(self._inner, FusedAdamW)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates the masters, casts and gathers them, and fills the model's parameters. It uses up the gradients."""
        if hasattr(self, "found_inf"):
            raise ValueError("GradScaler cannot reach ZeroOptimizer's gradients; train in BF16, which needs no scaler")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        totals = self._finish()
        if self.skip_nonfinite and not math.isfinite(totals.norm):
            self.skipped_steps += 1
            warnings.warn(f"ZeroOptimizer skipped a step: the gradient norm is {totals.norm}", stacklevel=1)
        else:
            for slot, piece, used in zip(self._gradients.slots, self._gradients.pieces, totals.used, strict=True):
                slot.master.grad = piece if used else None
            for inner, outer in zip(self._inner.param_groups, self.param_groups, strict=True):
                inner.update(options_of(outer))
            self._inner.step()
            for inner, outer in zip(self._inner.param_groups, self.param_groups, strict=True):
                outer.update(options_of(inner))  # some optimizers count their steps there
            self._trained.publish(cast=not self.fused)
            self._expose_state()
        self._gradients.clear()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, averaged or not. If any rank has begun to average them, all must have."""
        self._gradients.clear()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all but the last backward pass of a step, so that only the last one communicates."""
        before, self._gradients.overlap = self._gradients.overlap, False
        try:
            yield
        finally:
            self._gradients.overlap = before

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the averaged gradients down to a global 2-norm of `max_norm`. Returns the norm before that."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be positive; got {max_norm}")
        norm = self._finish().norm
        if math.isfinite(norm) and (factor := max_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(self._gradients.shares, factor)
        return torch.tensor(norm)

    def planes(self) -> dict[str, MXTensor]:
        """The MXFP8 form of each cast weight, by name. Without `keep_planes` this gathers them again."""
        return self._trained.planes() | self._frozen.planes()

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        cast = {slot.name: tuple(slot.param.shape) for b in self._buckets[::-1] if b.cast for slot in b.slots[::-1]}
        if (caster := self._trained.caster) is None:
            return Report(cast, dict(self._skipped), 0, 0, 0)
        bf16 = 2 * sum(bucket.size for bucket in self._buckets if bucket.cast and bucket.trained)
        notes = (_MANY_PLANES,) * (len(caster.recipe.planes) > 1)
        return Report(cast, dict(self._skipped), caster.gather_bytes, bf16, caster.exchange_bytes, notes)

    def state_dict(self) -> dict[str, Any]:
        """This rank's masters and state, with the model's buffers, for `torch.distributed.checkpoint`."""
        return self._checkpoint.save(self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the masters and state, and from them the model."""
        agree(self._comm, lambda: self._checkpoint.check(state_dict, self.param_groups), device=self._device)
        self._checkpoint.load(state_dict, self.param_groups)
        self._publish()

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The model's state dict with the FP32 masters as its parameters, on the CPU; empty on ranks left out."""
        keep, masters = self._comm.rank == 0 or not rank0_only, {}
        for bucket in self._buckets:
            for slot, master in zip(bucket.slots, bucket.gather(torch.float32, self._comm), strict=True):
                masters[slot.name] = master.to("cpu", copy=True) if keep else None

        def whole(entry: Any) -> Any:
            if isinstance(entry, Slot):
                return masters[entry.name]
            return entry.detach().to("cpu", copy=True) if isinstance(entry, Tensor) else entry

        return {key: whole(entry) for key, entry in self._checkpoint.entries().items()} if keep else {}

    def load_full_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets the masters and the model from a plain state dict, which every rank passes. The state is kept."""
        values = self._checkpoint.with_ties(state_dict)
        agree(self._comm, lambda: self._checkpoint.check_model(values), device=self._device)
        self._checkpoint.load_model(values)
        self._publish()

    def remove(self) -> None:
        """Leaves the model's gradients alone from now on. The optimizer can still be saved, but not stepped."""
        self._gradients.detach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):
            raise ValueError("ZeroOptimizer's buckets are fixed; pass every group as params when you build it")
        super().add_param_group(param_group)

    def _make_inner(self, kind: type[Optimizer], defaults: dict[str, Any]) -> Optimizer:
        masters = {id(slot.param): slot.master for slot in self._gradients.slots if len(slot.master)}
        groups = [
            options_of(group) | {"params": [masters[id(param)] for param in group["params"] if id(param) in masters]}
            for group in self.param_groups
        ]
        fusable = kind is torch.optim.AdamW and not any(
            group["fused"] is False or any(group[key] for key in ("foreach", "amsgrad", "capturable", "differentiable"))
            for group in groups
        )
        if fusable and self._trained.caster:
            return FusedAdamW(groups, self._trained.caster)
        return kind(groups, **defaults)

    def _finish(self) -> Totals:
        if not self._gradients.attached:
            raise ValueError("this ZeroOptimizer was removed, or replaced by a newer one on the same model; use that")
        if thawed := [name for name, param in self._frozen_params if param.requires_grad]:
            raise ValueError(f"{thawed[0]} was frozen when the optimizer was built; build a new one. {_CARRY_OVER}")
        totals = self._gradients.finish(alarm=bool(self._trained.written() or self._frozen.written()))
        if totals.alarm:
            self._trained.check_unchanged()
            self._frozen.check_unchanged()
        return totals

    def _publish(self) -> None:
        self._trained.publish(cast=True)
        self._frozen.publish(cast=True)
        self._expose_state()

    def _expose_state(self) -> None:
        """`state[param]` is the state of this rank's piece of it."""
        self.state.clear()
        self.state.update((s.param, state) for s in self._gradients.slots if (state := self._inner.state.get(s.master)))

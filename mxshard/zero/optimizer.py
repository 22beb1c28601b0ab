"""`ZeroOptimizer`: data parallelism with flat FP32 master shards and a quantized all-gather."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from mxshard.compute.choice import Plan, fp8_gemms_of
from mxshard.compute.layers import unbind
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.optim.adamw import FusedAdamW
from mxshard.policy.options import Policy, check_compute
from mxshard.policy.report import Report
from mxshard.policy.selection import Select, check_model, weights_of
from mxshard.runtime.agreement import Facts, agree, refuse_together
from mxshard.runtime.checks import check_dtype, check_int
from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import MXTensor, quantize
from mxshard.weights.byte_backed import ByteBacked
from mxshard.weights.health import Health, HealthCheck
from mxshard.weights.masters import FlatCut, Master, MasterView, owners
from mxshard.zero import arguments
from mxshard.zero.buckets import Role, make_buckets
from mxshard.zero.gradients.averaging import Gradients, Totals
from mxshard.zero.gradients.backward import end_failed_passes
from mxshard.zero.gradients.communicator import SharedCommunicator
from mxshard.zero.gradients.stand_in import NO_GRAD_SCALER
from mxshard.zero.model_watch import CARRY_OVER, ModelWatch
from mxshard.zero.plane_parameters import FrozenPlanes, back_by_plane, make_plain
from mxshard.zero.publisher import BucketPublisher
from mxshard.zero.state.checkpoint import CheckpointState, options_of
from mxshard.zero.state.model_state import ModelState

_MANY_PLANES = (
    "Gathering more than one plane saves nothing against BF16, and the model holds only the first: rowwise, or else "
    "colwise. Decode that plane of planes() to get its values."
)
_OVERWRITTEN = (
    "was changed outside ZeroOptimizer, whose masters would overwrite it. Load weights before building the optimizer, "
    "or with optimizer.load_full_state_dict."
)


class ZeroOptimizer(Optimizer):
    """Shards an elementwise optimizer over the ranks, and sends the updated weights quantized.

    It takes the place of DistributedDataParallel too: it starts from rank 0's weights and averages the gradients.
    Those are sharded, and `param.grad` holds a stand-in that torch can clip and clear. From construction on, the
    model holds the decoded weights. Every method but `no_sync`, `report` and `state_dict` is collective.

    Args:
        model: A plain module, whole on every rank.
        optimizer_class: `torch.optim.AdamW` takes the fused kernel, unless an option asks for torch's own
            (`foreach`, `fused=False`, `amsgrad`, `capturable`).
        recipe: What to cast to, such as `SQUARE`, `NVFP4` or `MXFP4`. None sends every weight in its own dtype.
        select: `select(name, param)` says whether to cast a weight, as in `enable_fsdp`.
        group: The data-parallel ranks.
        params: Parameters or parameter groups, as for any optimizer. By default, all of the model's. Trainable
            ones that are left out are not cast, and their gradients are averaged for another optimizer.
        exclude: Globs of parameter or module names, taken out of the selection.
        compute: With "fp8", large linear layers hold only their MXFP8 bytes, and multiply them on FP8 tensor cores.
            With "auto" they hold decoded weights, and use FP8 where that pays.
        gradients: With "mxfp8", the cast weights' gradients travel as MXFP8, and are summed in FP32.
        frozen: With "mxfp8", "nvfp4" or "mxfp4", cast weights that need no gradient have no masters, and the model
            holds only their bytes.
        ranks_per_node: For the two hops of MXFP8 gradients, as in `enable_fsdp`.
        param_dtype: Converts the model to this, after the masters have been taken from it.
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
        exclude: Sequence[str] = (),
        compute: str = "decoded",
        gradients: str = "exact",
        frozen: str = "masters",
        ranks_per_node: int | None = None,
        param_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype = torch.float32,
        bucket_size: int = 1 << 25,
        skip_nonfinite: bool = True,
        keep_planes: bool = False,
        **defaults: Any,
    ) -> None:
        check_model(model)
        comm = Comm(group)
        weights = [w for w in weights_of(model) if w.param.is_floating_point() and w.param.numel()]
        self._device = weights[0].param.device if weights else torch.device("cpu")
        trial_step = functools.partial(arguments.trial_step, optimizer_class, defaults=defaults, device=self._device)

        def check() -> Facts:
            arguments.check_optimizer_class(optimizer_class)
            check_int("bucket_size", bucket_size, 1)
            check_dtype("reduce_dtype", reduce_dtype)
            check_dtype("param_dtype", param_dtype or torch.float32)
            groups = arguments.parameter_groups(model, params, weights)
            roles = arguments.roles_of(weights, groups)
            self.policy = policy = Policy(recipe, select, exclude, compute, gradients, frozen, ranks_per_node)
            check_compute(compute, recipe, [self._device])
            skipped = arguments.uncast_weights(model, weights, roles, policy)
            arguments.check_weights(model, weights, skipped, comm)
            self._planned = Plan(policy, weights, skipped, fp8_gemms_of(self._device))
            self._planned.check_scale_groups(roles.get, "freeze both or neither")
            Optimizer.__init__(self, groups, trial_step(groups).defaults)
            options = recipe, compute, frozen, param_dtype, reduce_dtype, bucket_size, skip_nonfinite, keep_planes
            facts: dict[str, object] = {"the optimizer": optimizer_class.__name__, "the options": options}
            return facts | policy.facts() | arguments.describe(model, weights, skipped, groups)

        agree(comm, check, lambda facts: facts, self._device)
        self.model, self.skip_nonfinite, self.skipped_steps = model, skip_nonfinite, 0

        end_failed_passes()
        shared = SharedCommunicator.of(comm, self._device)
        self._comm = comm = shared.comm
        reducer = shared.reducer(ranks_per_node) if gradients == "mxfp8" else None
        make_plain(model.parameters())
        unbind(model)
        for tensor in (*model.parameters(), *model.buffers()):
            comm.broadcast(tensor.data, self._device)
        roles = arguments.roles_of(weights, self.param_groups)
        held = set(self._planned.frozen)
        self._buckets = make_buckets(weights, self._planned, roles, bucket_size, comm)
        self._held = FrozenPlanes([weight for weight in weights if weight.name in held], self._planned, param_dtype)
        _convert(model, param_dtype)
        for weight in weights:
            if weight.name in self._planned.as_bytes and weight.name not in held:
                back_by_plane(
                    weight, quantize(weight.param.detach(), recipe or SQUARE), self._planned, weight.param.dtype
                )
        self._planned.attach()
        self._gradients = Gradients(self._buckets, reduce_dtype, shared, reducer)
        self._publishers = {role: BucketPublisher(self._buckets, role, recipe, keep_planes, comm) for role in Role}
        self._trained, self._frozen = self._publishers[Role.TRAINED], self._publishers[Role.FROZEN]
        self._write_watches = self._trained.writes, self._frozen.writes
        self._inner = self._make_inner(optimizer_class, defaults)
        self._watch = ModelWatch(model, weights, self.param_groups)
        self._model_state = ModelState(model, self._buckets, self._held, comm)
        self._checkpoint = CheckpointState(self._model_state, self._inner, trial_step, self._device)
        self._health = HealthCheck()
        self._publish()
        owners.add(self)
        if self._gradients.inherited and recipe is not None:
            warnings.warn(
                f"This model holds the decoded weights of an earlier ZeroOptimizer. {CARRY_OVER}", stacklevel=2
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
            for left_by_the_scaler in ("found_inf", "grad_scale"):
                vars(self).pop(left_by_the_scaler, None)
            raise ValueError(NO_GRAD_SCALER)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._trained.preparing_masters() if self._masters_were_loaded else contextlib.nullcontext():
            totals = self._finish("step()", compares_values=True)
        self._masters_were_loaded: bool = False
        if self.skip_nonfinite and not math.isfinite(totals.norm):
            self.skipped_steps += 1
            warnings.warn(f"ZeroOptimizer skipped a step: the gradient norm is {totals.norm}", stacklevel=1)
        else:
            shares = self._gradients.shares
            for slot, piece, used in zip(shares.slots, shares.pieces, totals.used, strict=True):
                slot.master.grad = piece if used else None
            for inner, outer in zip(self._inner.param_groups, self.param_groups, strict=True):
                inner.update(options_of(outer))
            self._inner.step()
            for inner, outer in zip(self._inner.param_groups, self.param_groups, strict=True):
                outer.update(options_of(inner))  # some optimizers count their steps there
            self._trained.publish(cast=not self.fused)
            self._expose_state()
        self._gradients.local.begin_step(totals.used)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, averaged or not. Without `set_to_none` they become zero, and are still stepped."""
        if self._gradients.attached:
            self._gradients.local.clear(set_to_none=set_to_none)
        else:
            super().zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """For all but the last backward pass of a step, so that only the last one communicates."""
        local = self._gradients.local
        before, local.overlap = local.overlap, False
        try:
            yield
        finally:
            local.overlap = before

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the averaged gradients down to a global 2-norm of `max_norm`. Returns the norm before that."""
        if not max_norm > 0:
            raise ValueError(f"max_norm must be positive; got {max_norm}")
        norm = self._finish("clip_grad_norm_()", compares_values=False).norm
        if math.isfinite(norm) and (factor := max_norm / (norm + 1e-6)) < 1:
            self._gradients.scale(factor)
        return torch.tensor(norm)

    def planes(self) -> dict[str, MXTensor]:
        """The quantized form of each cast weight, by name. Without `keep_planes` this gathers them again."""
        end_failed_passes()
        return self._trained.planes() | self._frozen.planes() | self._held.tensors

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        (gathered, exchanged), caster = self._trained.step_bytes(), self._trained.caster
        elements = sum(bucket.size for bucket in self._buckets if bucket.cast and bucket.role is Role.TRAINED)
        has_many_planes = caster is not None and len(caster.recipe.planes) > 1
        return self._planned.report(
            mxfp8_bytes=gathered,
            bf16_bytes=2 * elements if gathered else 0,
            exchange_bytes=exchanged,
            notes=(_MANY_PLANES,) * has_many_planes,
            **self._gradients.shares.step_bytes(),
        )

    def health(self) -> Health:
        """Whether quantization is hurting: print it for the worst few weights."""
        return self._health(self.master_view(), self.policy.recipe)

    def master_view(self) -> MasterView:
        """Raises, as a step would, if the model no longer holds what the masters stand for."""
        self._check_model_is_intact()
        self._model_state.follow_left_out()
        if any(self._comm.share(any(watch.written() for watch in self._write_watches), self._device)):
            self._check_values_are_unchanged()
        masters = {}
        for bucket in self._buckets:
            policy = self.policy if bucket.cast else None
            for slot in bucket.slots:
                cut = FlatCut.in_buffer(slot.whole.start, slot.shape.numel(), len(bucket.masters), self._comm)
                held = Master(slot.param, tuple(slot.shape), slot.param.dtype, policy)
                masters[id(slot.param)] = (
                    held if bucket.is_held_as_bytes else held._replace(values=slot.master, cut=cut)
                )
        return MasterView(self.model, [self._comm], self._device, masters)

    @property
    def is_attached(self) -> bool:
        """False after `remove()`, or once a newer optimizer has taken the model's gradients."""
        return self._gradients.attached

    def state_dict(self) -> dict[str, Any]:
        """This rank's masters and state, with the model's buffers, for `torch.distributed.checkpoint`."""
        self._warn_if_the_model_differs("state_dict()", self._watch.replaced())
        return self._checkpoint.save(self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the masters and state, and from them the model."""
        self._check_model_is_intact()
        self._checkpoint.load(state_dict, self.param_groups)
        self._publish()

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The model's state dict with the FP32 masters as its parameters, on the CPU; empty on ranks left out."""
        end_failed_passes()
        state = self._model_state.gather(keep=self._comm.rank == 0 or not rank0_only)
        self._warn_if_the_model_differs("full_state_dict()")  # it takes a replaced parameter from the model
        return state

    def load_full_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets the masters and the model from a plain state dict, which every rank passes. The state is kept."""
        self._check_model_is_intact()
        values = agree(self._comm, lambda: self._model_state.read_full(state_dict), device=self._device)
        self._model_state.load(values)
        self._publish()

    def remove(self) -> None:
        """Leaves the model's gradients alone from now on. The optimizer can still be saved, but not stepped."""
        if self._gradients.attached:
            self._gradients.detach()
            self._planned.detach()
            make_plain(weight.param for weight in self._watch.weights)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):
            raise ValueError("ZeroOptimizer's buckets are fixed; pass every group as params when you build it")
        super().add_param_group(param_group)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a ZeroOptimizer is tied to its model and ranks, and cannot be copied or pickled; use state_dict()"
        )

    def _make_inner(self, kind: type[Optimizer], defaults: dict[str, Any]) -> Optimizer:
        masters = {id(slot.param): slot.master for slot in self._gradients.shares.slots if len(slot.master)}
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

    def _finish(self, call: str, *, compares_values: bool) -> Totals:
        """Completes the averaged gradients, or raises on all ranks if the model has changed under the optimizer."""
        if not self._gradients.attached:
            raise ValueError("this ZeroOptimizer was removed, or replaced by a newer one on the same model; use that")
        fault = self._watch.fault(self.param_groups)
        changes = []
        if fault or any(watch.versions_or_addresses_differ() for watch in self._write_watches):
            changes = [torch.ones((), dtype=torch.bool, device=self._device)]
        elif compares_values:
            changes = [change for watch in self._write_watches for change in watch.values_differ()]
        totals = self._gradients.finish(call, changes)
        if totals.model_changed:
            refuse_together(self._comm, fault, self._device)
            agree(self._comm, lambda: arguments.check_no_shared_memory(self._watch.weights), device=self._device)
            self._check_values_are_unchanged()
        return totals

    def _warn_if_the_model_differs(self, call: str, replaced: Sequence[str] = ()) -> None:
        """Not an error: the masters may be just what is wanted, as while the model holds an average of its weights."""
        if not self._gradients.attached:
            return
        if names := replaced or [name for watch in self._write_watches for name in watch.with_other_values()]:
            warnings.warn(
                f"{names[0]} was changed outside ZeroOptimizer, and {call} holds its master, without that change. To "
                "restore weights, such as the best ones, pass them to optimizer.load_full_state_dict.",
                stacklevel=3,
            )

    def _check_model_is_intact(self) -> None:
        end_failed_passes()
        refuse_together(self._comm, self._watch.model_fault(), self._device)

    def _check_values_are_unchanged(self) -> None:
        for publisher in (each for each in (self._trained, self._frozen) if each.params):
            changed = publisher.changed_from_outside()
            refuse_together(self._comm, f"{changed[0]} {_OVERWRITTEN}" if changed else None, self._device)

    def _publish(self) -> None:
        self._masters_were_loaded = True
        for publisher in self._publishers.values():
            publisher.publish(cast=True)
        self._expose_state()

    def _expose_state(self) -> None:
        """`state[param]` is the state of this rank's piece of it."""
        self.state.clear()
        slots = self._gradients.shares.slots
        self.state.update((slot.param, state) for slot in slots if (state := self._inner.state.get(slot.master)))


def _convert(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Drops the gradients, and does what `model.to(dtype)` does, while every parameter stays the same object."""
    for param in model.parameters():
        if param.is_floating_point() and not isinstance(param, ByteBacked):
            param.grad, param.data = None, param.data.to(dtype or param.dtype)
    for name, buffer in model.named_buffers():
        # Rotary frequencies are multiplied by large positions, and only ever used in FP32.
        if dtype is not None and buffer.is_floating_point() and not name.endswith("inv_freq"):
            buffer.data = buffer.data.to(dtype)

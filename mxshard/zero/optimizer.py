"""`ZeroOptimizer`: data parallelism with flat FP32 master shards and a quantized all-gather."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from mxshard.compute.choice import fp8_gemms_of
from mxshard.core.handle import check_is_off, handles_of
from mxshard.core.plan import Plan, follow_the_checkpoint
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.optim.adamw import AdamW
from mxshard.optim.fused_adamw import FusedAdamW
from mxshard.policy.options import Policy, check_compute
from mxshard.policy.report import Report
from mxshard.policy.selection import Select, check_model, weights_of
from mxshard.runtime.agreement import Facts, agree, refuse_together
from mxshard.runtime.checks import check_dtype, check_int
from mxshard.runtime.comm import Comm
from mxshard.tensors.planes import MXTensor
from mxshard.weights.byte_backed import UNFROZEN
from mxshard.weights.health import Health
from mxshard.weights.starts.preparing import Starts
from mxshard.zero import arguments, trials
from mxshard.zero.buckets import Role
from mxshard.zero.gradients.averaging import Gradients, Totals
from mxshard.zero.gradients.backward import end_failed_passes
from mxshard.zero.gradients.communicator import SharedCommunicator
from mxshard.zero.gradients.stand_in import NO_GRAD_SCALER
from mxshard.zero.handle import ZeroHandle
from mxshard.zero.state.checkpoint import CheckpointState, options_of
from mxshard.zero.state.model_state import ModelState
from mxshard.zero.structure import are_the_same
from mxshard.zero.writes import OVERWRITTEN


class ZeroOptimizer(Optimizer):
    """Shards an elementwise optimizer over the ranks, and sends the updated weights quantized.

    It takes the place of DistributedDataParallel too: it starts from rank 0's weights and averages the gradients.
    Those are sharded, and `param.grad` holds a stand-in that torch can clip and clear. From construction on, the
    model holds the decoded weights. Every method but `no_sync`, `report` and `state_dict` is collective. A new
    ZeroOptimizer on the same model takes the masters over. The masters of frozen weights keep their dtype, until a
    checkpoint brings values that need FP32.

    Gradients are reduced during the backward pass, but wait for the clip or the step: in the first step; when the
    number of other collectives in a step changes; if the backward pass has collectives of its own; if a rank leaves it
    before another enters it; and for all but the first ZeroOptimizer that it reaches.

    Args:
        model: A plain module, whole on every rank.
        optimizer_class: `torch.optim.AdamW` takes the fused kernel, unless an option asks for torch's own
            (`foreach`, `fused=False`, `amsgrad`, `capturable`). `mxshard.AdamW` keeps its state in 8 bits.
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
        param_dtype: Converts the model to this, after the masters have been taken from it. Rotary frequencies,
            routers' biases and whatever `from_pretrained(dtype=...)` keeps in FP32 stay so.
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
        trial_step = functools.partial(trials.trial_step, optimizer_class, defaults=defaults, device=self._device)

        earlier = [handle for handle in handles_of(model) if isinstance(handle, ZeroHandle)]

        def check() -> tuple[Plan, Facts]:
            trials.check_optimizer_class(optimizer_class)
            check_int("bucket_size", bucket_size, 1)
            check_dtype("reduce_dtype", reduce_dtype)
            check_dtype("param_dtype", param_dtype or torch.float32)
            groups = arguments.parameter_groups(model, params, weights)
            roles = arguments.roles_of(weights, groups)
            policy = Policy(recipe, select, exclude, compute, gradients, frozen, ranks_per_node)
            check_compute(compute, recipe, [self._device])
            skipped = arguments.uncast_weights(model, weights, roles, policy)
            arguments.check_weights(model, weights, skipped, comm)
            plan = Plan(policy, weights, follow_the_checkpoint(policy, weights, skipped), fp8_gemms_of(self._device))
            plan.check_scale_groups(roles.get, "freeze both or neither")
            if not earlier:  # their model holds their cast, and not its own values
                check_is_off(model)
                plan.check_values({name: param for name, param, _ in weights})
            Optimizer.__init__(self, groups, trial_step(groups).defaults)
            is_known = optimizer_class.__module__.startswith("torch.optim.") or issubclass(optimizer_class, AdamW)
            for group in () if is_known else self.param_groups:
                trials.check_is_elementwise(optimizer_class, group, defaults, self._device)
            options = recipe, compute, frozen, param_dtype, reduce_dtype, bucket_size, skip_nonfinite, keep_planes
            facts = {"the optimizer": optimizer_class.__name__, "the options": options, "earlier ones": len(earlier)}
            return plan, facts | policy.facts() | arguments.describe(model, weights, skipped, groups)

        plan, _ = agree(comm, check, lambda checked: checked[1], self._device)
        self.model, self.policy = model, plan.policy
        self.skip_nonfinite = skip_nonfinite
        self.skipped_steps = 0

        end_failed_passes()
        shared = SharedCommunicator.of(comm, self._device)
        self._comm = shared.comm
        reducer = shared.reducer(ranks_per_node) if gradients == "mxfp8" else None
        roles = arguments.roles_of(weights, self.param_groups)
        sizes: dict[str, Any] = {"dtype": param_dtype, "bucket_size": bucket_size, "keep_planes": keep_planes}
        self.handle = handle = ZeroHandle(model, weights, plan, roles, earlier, shared.comm, **sizes)
        self._gradients = Gradients(handle.buckets, reduce_dtype, shared, reducer)
        self._listed = _listed(self.param_groups)
        listed = set(map(id, self._listed))
        self._frozen = {
            name: param
            for name, param, _ in weights
            if name in plan.frozen or (id(param) in listed and not param.requires_grad)
        }
        self._inner = self._make_inner(optimizer_class, defaults)
        self._model_state = ModelState(handle)
        self._checkpoint = CheckpointState(self._model_state, self._inner, trial_step, self._device)
        handle.attach(self._gradients)
        self._starts: Starts | None = None  # while the masters may have been loaded
        self._after_loading()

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
        totals = self._finish("step()", self.handle.suspected_writes)
        if self._starts is not None:
            self._starts.prepare_now()
            self._starts = None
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
            self.handle.publish([Role.TRAINED], cast=not self.fused)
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
        norm = self._finish("clip_grad_norm_()", list).norm
        if math.isfinite(norm) and (factor := max_norm / (norm + 1e-6)) < 1:
            self._gradients.scale(factor)
        return torch.tensor(norm)

    def planes(self) -> dict[str, MXTensor]:
        """The quantized form of each cast weight, by name. Without `keep_planes` this gathers them again."""
        end_failed_passes()
        return self.handle.planes()

    def report(self) -> Report:
        """Which weights are cast, which are not and why, and the bytes of a step against BF16."""
        return self.handle.report()

    def health(self) -> Health:
        """Whether quantization is hurting: print it for the worst few weights."""
        return self.handle.health()

    def state_dict(self) -> dict[str, Any]:
        """This rank's masters and state, with the model's buffers, for `torch.distributed.checkpoint`."""
        if self.handle.is_attached:
            if fault := self.handle.structure.replacement():
                raise ValueError(fault)
            if written := self.handle.written():
                raise ValueError(f"{written[0]} {OVERWRITTEN}")
        return self._checkpoint.save(self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the masters and state, and from them the model."""
        self._check_can_load()
        self._checkpoint.load(state_dict, self.param_groups)
        self.handle.publish()
        self._after_loading()

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The model's state dict with the FP32 masters as its parameters, on the CPU; empty on ranks left out."""
        end_failed_passes()
        if self.handle.is_attached:
            self.handle.refuse_writes()
        return self._model_state.gather(keep=self._comm.rank == 0 or not rank0_only)

    def load_full_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Sets the masters and the model from a plain state dict, which every rank passes. The state is kept."""
        self._check_can_load()
        values = agree(self._comm, lambda: self._model_state.read_full(state_dict), device=self._device)
        self._model_state.load(values)
        self.handle.publish()
        self._after_loading()

    def remove(self) -> None:
        """Gives the model its masters, in its own dtype, and leaves it alone. This can still be saved, but not used."""
        self.handle.remove()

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
        if fusable and (publisher := self.handle.publishers.get(Role.TRAINED)):
            fused = FusedAdamW(groups, publisher.caster)
            fused.preparation = None
            return fused
        inner = kind(groups, **defaults)
        if isinstance(inner, AdamW):
            inner.planner.flat_starts = {slot.master: slot.start for slot in self._gradients.shares.slots}
        return inner

    def _finish(self, call: str, suspected_writes: Callable[[], list[Tensor]]) -> Totals:
        """Completes the averaged gradients, or raises on all ranks if the model has changed under the optimizer."""
        self._check_is_attached()
        fault = self._fault_of_the_groups() or self.handle.structure.fault()
        changes = [torch.ones((), dtype=torch.bool, device=self._device)] if fault else suspected_writes()
        totals = self._gradients.finish(call, changes)
        if totals.model_changed:
            refuse_together(self._comm, fault, self._device)
            weights = self.handle.structure.weights
            agree(self._comm, lambda: arguments.check_no_shared_memory(weights), device=self._device)
            self.handle.refuse_writes()
        return totals

    def _fault_of_the_groups(self) -> str | None:
        if not are_the_same(_listed(self.param_groups), self._listed):
            return (
                "the parameters in optimizer.param_groups were replaced, as deepspeed.initialize does. ZeroOptimizer "
                "shards the optimizer itself: use it without that wrapper, or give the wrapper a plain optimizer."
            )
        for name, param in self._frozen.items():
            if param.requires_grad and name in self.handle.plan.frozen:
                return f"{name} {UNFROZEN}"
            if param.requires_grad:
                return f"{name} was frozen when the optimizer was built; build a new one."
        return None

    def _check_is_attached(self) -> None:
        if not self.handle.is_attached:
            raise ValueError("this ZeroOptimizer was removed, or replaced by a newer one on the same model; use that")

    def _check_can_load(self) -> None:
        self._check_is_attached()
        self.handle.check_is_intact()

    def _after_loading(self) -> None:
        publisher = self.handle.publishers.get(Role.TRAINED)
        self._starts = Starts([publisher], self.model) if publisher else None
        self._expose_state()

    def _expose_state(self) -> None:
        """`state[param]` is the state of this rank's piece of it."""
        self.state.clear()
        slots = self._gradients.shares.slots
        self.state.update((slot.param, state) for slot in slots if (state := self._inner.state.get(slot.master)))


def _listed(groups: Sequence[dict[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))

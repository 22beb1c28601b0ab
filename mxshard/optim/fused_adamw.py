"""`FusedAdamW`: AdamW whose step also casts, in the same pass over memory."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from mxshard.formats.recipe import INPUTS
from mxshard.kernels import adamw as adamw_kernel
from mxshard.optim.after_step import Preparation, check_caster
from mxshard.optim.planning import name_of
from mxshard.optim.reference import Options
from mxshard.runtime.agreement import agree
from mxshard.runtime.checks import check_same_shape, check_tensor
from mxshard.runtime.dispatch import uses_triton
from mxshard.sharded.caster import ShardCaster
from mxshard.sharded.pipeline import Pipeline
from mxshard.sharded.stages import Stages, TritonStages


class _Update(NamedTuple):
    """A flat piece of a parameter, and what its step needs."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: float  # steps taken, this one included
    group: dict[str, Any]


class AdamWStages(TritonStages):
    """The first pass of a cast, with the update in front."""

    job = "adamw"
    skews_loads = False
    kernel = staticmethod(adamw_kernel.adamw_kernel)

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.plan, pipeline.offsets, pipeline.recipe, pipeline.device)
        self._steps = self._masters.new_empty(len(self._masters), adamw_kernel.FIELDS.value)
        self._extra = (self._steps,)

    def bind_step(self, masters: Sequence[Tensor], updates: Sequence[_Update | None]) -> None:
        """A master whose update is None is only cast."""
        table = np.zeros(self._steps.shape, dtype=np.int64)
        coefficients = table[:, adamw_kernel.COEFFICIENTS.value :].view(np.float32)
        operands = []
        for row, (master, update) in enumerate(zip(masters, updates, strict=True)):
            if update is None:
                operands.append((master, master, master))  # never read
            else:
                operands.append((update.grad, update.exp_avg, update.exp_avg_sq))
                table[row, adamw_kernel.HAS_GRADIENT.value] = 1
                coefficients[row] = Options.of(update.group).coefficients(int(update.step))
        aligned = self._point_at(masters) % 16 == 0
        for field in (adamw_kernel.GRADIENT, adamw_kernel.FIRST_MOMENT, adamw_kernel.SECOND_MOMENT):
            origins = self._origins([tensors[field.value] for tensors in operands])
            table[:, field.value] = origins
            aligned &= origins % 16 == 0
        self._upload(self._steps, table)
        self._choose_schedule([grad.dtype for grad, _, _ in operands], aligned)


class FusedAdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` followed by `caster.cast()`, with one pass over the masters for both.

    The caster's masters must be FP32. Each is one of `params`, a view into one, or else frozen. Whatever in `params`
    is not a master takes torch's own AdamW, as does everything on the CPU. State dicts are those of
    `torch.optim.AdamW`. Construction and `step` are collective over the caster's group.
    """

    def __init__(
        self,
        params: ParamsT,
        caster: ShardCaster,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
    ) -> None:
        check_caster(caster)
        self.caster = caster
        self.preparation: Preparation | None = Preparation(caster)

        def set_up() -> None:
            torch.optim.AdamW.__init__(self, params, lr, betas, eps, weight_decay, maximize=maximize)
            self._check()

        agree(caster.pipeline.comm, set_up, device=caster.device)
        self._stages = AdamWStages(caster.pipeline) if uses_triton(caster.device) else None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates the parameters and casts the masters. `caster.gather()` then gives the new weights."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self.preparation is not None:
            self.preparation.before_step(self)
        self.caster.cast_with(self._first_pass)
        return loss

    def _check(self) -> None:
        if self.caster.is_capturing():
            raise ValueError("FusedAdamW cannot be captured in a CUDA graph; capture torch's AdamW and caster.cast()")
        for weight, master in zip(self.caster.pipeline.plan.owned, self.caster.masters, strict=True):
            if master.dtype != torch.float32:
                raise TypeError(f"shards[{weight}].master is {master.dtype}; use FP32, or mxshard.cast_after_step")
        for number, group in enumerate(self.param_groups):
            if group["amsgrad"]:
                raise ValueError("FusedAdamW has no amsgrad; use torch.optim.AdamW with mxshard.cast_after_step")
            for index, param in enumerate(group["params"]):
                self._check_parameter(name_of(number, index), param)

    def _check_parameter(self, name: str, param: Tensor) -> None:
        check_tensor(name, param, device=self.caster.device)
        state = self.state.get(param, {})
        for key in ("grad", "exp_avg", "exp_avg_sq"):
            value, dtypes = (param.grad, INPUTS) if key == "grad" else (state.get(key), (param.dtype,))
            if value is not None:
                check_tensor(f"{key} of {name}", value, dtypes, param.device)
                check_same_shape(f"{key} of {name}", value, param)

    def _first_pass(self) -> Stages | None:
        """Advances the state and updates all but the masters, whose update is left to the stages returned."""
        self._check()
        masters = self.caster.masters if self._stages else []
        stepping = [
            (param, group) for group in self.param_groups for param in group["params"] if param.grad is not None
        ]
        pieces = _split_at_masters([param for param, _ in stepping], masters)
        fused: list[_Update | None] = [None] * len(masters)
        plain: dict[int, list[_Update]] = {}
        for (param, group), parts in zip(stepping, pieces, strict=True):
            state = self.state[param]
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
            state["step"] = state["step"].cpu()  # torch's fused AdamW, whose state this may be, counts on the device
            step = state["step"].add_(1).item()
            tensors = param, param.grad, state["exp_avg"], state["exp_avg_sq"]
            for start, stop, master in parts:
                views = tensors if len(parts) == 1 else [tensor.view(-1)[start:stop] for tensor in tensors]
                update = _Update._make((*views, step, group))
                if master is None:
                    plain.setdefault(id(group), []).append(update)
                else:
                    fused[master] = update
        for updates in plain.values():
            _plain_adamw(updates)
        if self._stages:
            self._stages.bind_step(masters, fused)
            torch.autograd.graph.increment_version([param for param, _ in stepping])
        return self._stages


def _split_at_masters(params: Sequence[Tensor], masters: Sequence[Tensor]) -> list[list[tuple[int, int, int | None]]]:
    """Cuts each parameter into (start, stop, index of the master that is that memory, or None)."""
    placed = sorted((master.data_ptr(), master.numel(), index) for index, master in enumerate(masters))
    result = []
    for param in params:
        base = param.data_ptr()
        done = 0
        parts: list[tuple[int, int, int | None]] = []
        first, last = (bisect.bisect(placed, (address,)) for address in (base, base + param.nbytes))
        if first and param.numel():
            earlier_address, earlier_length, _ = placed[first - 1]
            if earlier_address + 4 * earlier_length > base:  # it starts before the parameter and ends inside it
                first -= 1
        for address, length, index in placed[first:last]:
            start = (address - base) // 4
            if start < done or start + length > param.numel():
                raise ValueError(
                    "a master overlaps another, or lies across parameters; give each master its own memory inside one "
                    "parameter, or use mxshard.cast_after_step"
                )
            parts += [(done, start, None), (start, start + length, index)]
            done = start + length
        result.append([part for part in (*parts, (done, param.numel(), None)) if part[0] < part[1]])
    return result


def _plain_adamw(updates: Sequence[_Update]) -> None:
    params, grads, exp_avgs, exp_avg_sqs, steps, (group, *_) = map(list, zip(*updates, strict=True))
    cuda = params[0].is_cuda
    before = torch.tensor(steps, dtype=torch.float32, device="cpu", pin_memory=cuda).sub_(1)
    adamw(
        params,
        [grad.to(param.dtype) for param, grad in zip(params, grads, strict=True)],
        exp_avgs,
        exp_avg_sqs,
        [],
        list(before.to(params[0].device, non_blocking=True).unbind()),
        fused=cuda,
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")},
    )

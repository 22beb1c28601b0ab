"""DeepSpeed's ZeRO stages 1 and 2. It has no hook for its all-gather, so some of its methods are wrapped."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mxshard.compute.choice import fp8_gemms_of
from mxshard.core.handle import check_is_off
from mxshard.core.plan import Plan, follow_the_checkpoint
from mxshard.core.publisher import Publisher
from mxshard.core.state_dicts import WholeWeightsHandle, Withheld, refuse_pickle
from mxshard.formats.ranges import clip_range
from mxshard.formats.recipe import SQUARE, Recipe
from mxshard.policy.options import Policy
from mxshard.policy.selection import Select, choose, weights_of
from mxshard.runtime.agreement import agree
from mxshard.runtime.checks import check_recipe
from mxshard.runtime.comm import Comm
from mxshard.runtime.guard import Guard
from mxshard.sharded.shards import Shard
from mxshard.weights.masters import FlatCut, Master, MasterView
from mxshard.weights.starts.preparing import Starts

_GATHER = "all_gather_dp_groups"
# What each optimizer calls its parameters, their flat BF16 buffers, and this rank's FP32 partitions. Stage 1 uses the
# second when it accumulates gradients in FP32.
_FIELDS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
}
# Options of `enable_fsdp` that can only have their default here.
_FIXED_OPTIONS = {
    "gradients": "DeepSpeed reduces the gradients itself",
    "frozen": "DeepSpeed has no masters of frozen weights, and never gathers them",
    "ranks_per_node": "it routes MXFP8 gradients, and DeepSpeed reduces the gradients itself",
}
_NO_BYTES = "DeepSpeed's parameters are views of its flat BF16 buffers, and cannot hold FP8"
_SAVE = "save inside `with handle.uncast_weights():` on every rank, or under Trainer use MXShardCallback"
_UNEVEN = (
    "Weights that are not cast fill much of some ranks' partitions, so the all-gather carries padding. Give the "
    "embeddings and the output head a parameter group of their own."
)


class _Placed(NamedTuple):
    """A parameter in one of DeepSpeed's flat buffers, with this rank's piece of its master."""

    name: str
    param: nn.Parameter
    master: Tensor
    cut: FlatCut


class DeepSpeedHandle(WholeWeightsHandle):
    """What `enable` did to an engine."""

    def __init__(self, engine: Any, plan: Plan, placed: list[_Placed]) -> None:
        super().__init__(engine.module, plan)
        self._optimizer, self._is_casting = engine.optimizer, True
        self._placed = {id(each.param): each for each in placed}
        self._guard = Guard(self._partitions())
        self._publishers: list[Publisher] = []
        # Each rank's pieces of the parameters that are not cast.
        self._uncast: list[tuple[Comm, int, list[Tensor]]] = []
        for group in dict.fromkeys(each.cut.comm.group for each in placed):
            self._add_ranks([each for each in placed if each.cut.comm.group is group])
        self._starts = Starts(self._publishers, self.model)
        for owner, name, wrapper in [
            (engine.optimizer, "step", self._step),
            (engine.optimizer, "update_lp_params", self._with_mxfp8_gather),
            (engine.optimizer, "_restore_from_bit16_weights", self._unless_decoded),
            (engine, "offload_states", self._refuse_offload),
        ]:
            self._undo.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))
        for name in ("save_checkpoint", "save_16bit_model", "load_checkpoint"):
            self._undo.enter_context(mock.patch.object(engine, name, self.uncast_weights()(getattr(engine, name))))
        self._optimizer.update_lp_params()
        self._attach()

    def _add_ranks(self, placed: Sequence[_Placed]) -> None:
        """For the parameters that one process group shares."""
        comm, cast = placed[0].cut.comm, [each for each in placed if each.name in self.plan.cast]
        shards = {name: Shard(master, param.shape, cut.of_rank(comm.rank).start) for name, param, master, cut in cast}
        if shards:
            self._publishers.append(Publisher({each.name: each.param for each in cast}, shards, self.plan, comm))
        for rank in range(comm.size if comm.size > 1 else 0):
            pieces = (param.data.view(-1)[cut.of_rank(rank)] for name, param, _, cut in placed if name not in shards)
            if held := [piece for piece in pieces if piece.numel()]:
                self._uncast.append((comm, rank, held))

    def master_view(self) -> MasterView:
        masters = {}
        for identity, (name, param, master, cut) in self._placed.items():
            policy = self.policy if name in self.plan.cast else None
            masters[identity] = Master(master, tuple(param.shape), param.dtype, policy, cut)
        return MasterView(self.model, [Comm(None)], self._partitions()[0].device, masters)

    def entry_of(self, param: nn.Parameter) -> Tensor | None:
        placed = self._placed.get(id(param))
        if placed is None or placed.name not in self.plan.cast or not self._is_casting:
            return None
        if placed.cut.comm.size == 1:
            return placed.master.view(param.shape).to(param.dtype)
        return Withheld(param, f"{placed.name} holds decoded values, and its master is cut across the ranks; {_SAVE}")

    @contextlib.contextmanager
    def uncast_weights(self) -> Iterator[None]:
        """Inside, the model holds its masters in BF16, as it does without mxshard. Enter it on every rank."""
        if not self._is_casting:
            yield
            return
        gathered = [publisher.gather() for publisher in self._publishers]
        self._is_casting = False
        self.plan.choice.detach()  # an FP8 product would cast the masters
        try:
            self._optimizer.update_lp_params()
            yield
        except BaseException:  # the other ranks may not have raised, so this must not communicate
            for publisher, planes in zip(self._publishers, gathered, strict=True):
                publisher.fill(planes)
            raise
        finally:
            self._is_casting = self.is_attached  # it may have been removed inside
            if self.is_attached:
                self.plan.choice.attach()
        del gathered
        self._optimizer.update_lp_params()

    def _traffic(self) -> dict[str, Any]:
        mxfp8, exchanged = map(sum, zip(*(publisher.step_bytes() for publisher in self._publishers), strict=True))
        bf16 = sum(param.nbytes for each in self._publishers if each.comm.size > 1 for param in each.params.values())
        notes = [_UNEVEN] if mxfp8 > 0.75 * bf16 else []
        return {"mxfp8_bytes": mxfp8, "bf16_bytes": bf16, "exchange_bytes": exchanged, "notes": notes}

    def _hand_back(self) -> None:
        self._is_casting = False
        self._optimizer.update_lp_params()

    def __reduce__(self) -> tuple[Any, ...]:
        return refuse_pickle(_SAVE) if self._is_casting else super().__reduce__()

    def _partitions(self) -> list[Tensor]:
        return getattr(self._optimizer, _FIELDS[type(self._optimizer).__name__][2])

    def _publish(self, *args: Any, **kwargs: Any) -> None:
        """Stands in for DeepSpeed's all-gather. This rank's partition of the BF16 buffers is current."""
        if self._guard.have_moved(self._partitions()):
            raise RuntimeError("DeepSpeed's masters have moved in memory; use an optimizer that updates them in place")
        for publisher in self._publishers:
            publisher.fill(publisher.gather(cast=True))
        # An embedding lies on a few ranks, so an all-gather of these would be mostly padding.
        for comm, owner, pieces in self._uncast:
            joined = torch.cat(pieces)
            dist.broadcast(joined.view(torch.uint8), group=comm.group, group_src=owner)
            torch._foreach_copy_(pieces, list(joined.split([piece.numel() for piece in pieces])))

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._starts.prepare_now()
        return self._with_mxfp8_gather(step, *args, **kwargs)

    def _with_mxfp8_gather(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_casting:
            return method(*args, **kwargs)
        with mock.patch.object(sys.modules[type(self._optimizer).__module__], _GATHER, self._publish):
            return method(*args, **kwargs)

    def _unless_decoded(self, rebuild_masters: Callable[[], None]) -> None:
        if self._is_casting:
            raise RuntimeError(
                "this would rebuild the FP32 masters from decoded weights; change the model and call "
                "refresh_fp32_params() inside `with handle.uncast_weights():`"
            )
        rebuild_masters()

    def _refuse_offload(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "offload_states would move the buffers that mxshard casts; call handle.remove() before it, and enable "
            "again after reload_states"
        )


def enable(
    engine: Any,
    recipe: Recipe = SQUARE,
    select: Select | None = None,
    exclude: Sequence[str] = (),
    compute: str = "decoded",
    **options: Any,
) -> DeepSpeedHandle:
    """Makes a ZeRO stage 1 or 2 engine gather its weights quantized. Call it on every rank, between steps.

    From then on the model holds the uncut cast of the FP32 masters, decoded to BF16.

    Args:
        engine: The first result of `deepspeed.initialize`, with BF16 enabled.
        recipe: One plane, which serves both passes.
        select: As for `enable_fsdp`.
        exclude: As for `enable_fsdp`.
        compute: "decoded" or "auto", under which stacks of experts stay decoded.
        options: `enable_fsdp`'s other options, which are refused unless they have their defaults.
    """

    def check_and_choose() -> tuple[Plan, list[_Placed]]:
        _check_options(recipe, compute, options)
        policy = Policy(recipe, select, exclude, compute)
        _check_engine(engine)
        weights = weights_of(engine.module)
        placed = _place(engine.optimizer, {weight.param: weight.name for weight in weights})
        stepped = {each.name for each in placed}
        skipped = choose(engine.module, [weight for weight in weights if weight.name in stepped], select, exclude)
        reason = "not in DeepSpeed's optimizer, so never gathered"
        skipped |= {weight.name: reason for weight in weights if weight.name not in stepped}
        skipped = follow_the_checkpoint(policy, weights, skipped)
        stacks = {name: _NO_BYTES for name, param, _ in weights if param.dim() > 2}
        plan = Plan(policy, weights, skipped, fp8_gemms_of(placed[0].param.device), not_in_fp8=stacks)
        plan.check_scale_groups({each.name: each.cut.comm.group for each in placed}.get, "give them the same ranks")
        plan.check_values({name: param for name, param, _ in weights})
        return plan, placed

    chosen = agree(Comm(None), check_and_choose, lambda chosen: chosen[0].policy.facts() | chosen[0].skipped)
    return DeepSpeedHandle(engine, *chosen)


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"mxshard does not know DeepSpeed {deepspeed.__version__} ({what}); use DeepSpeed 0.20")


def _check_options(recipe: Recipe, compute: str, options: dict[str, Any]) -> None:
    check_recipe(recipe)
    if compute == "fp8":
        raise ValueError(f'compute="fp8" does not apply: {_NO_BYTES}. For FP8 products, use compute="auto".')
    if len(recipe.planes) > 1:
        raise ValueError(f"recipe.planes is {recipe.planes}, but DeepSpeed keeps one copy of a weight; use one plane")
    for name, value in options.items():
        if name not in _FIXED_OPTIONS:
            raise TypeError(f"enable has no option {name!r}; use recipe, select, exclude or compute")
        if value != getattr(Policy, name):
            reason = _FIXED_OPTIONS[name]
            raise ValueError(f"{name}={value!r} does not apply: {reason}. Leave it out, or use mxshard.ZeroOptimizer.")


def _check_engine(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"engine must be the first result of deepspeed.initialize; got {type(engine).__name__}")
    check_is_off(engine.module)
    for method in ("save_checkpoint", "save_16bit_model", "load_checkpoint", "offload_states"):
        _expect(hasattr(type(engine), method), f"its engine has no {method}")
    stage = int(engine.zero_optimization_stage())
    if stage not in (1, 2):
        why = "gathers each weight inside the passes, not after the step" if stage else "never gathers weights"
        raise ValueError(f"zero_optimization.stage is {stage}, which {why}; use stage 1 or 2, or FSDP2 and enable_fsdp")
    if not engine.bfloat16_enabled():
        raise ValueError('the engine is not in BF16, to which weights are decoded; set "bf16": {"enabled": true}')
    if engine.zero_cpu_offload() or engine.zero_nvme_offload_optimizer():
        raise ValueError("zero_optimization.offload_optimizer takes the masters off the device that casts; remove it")
    if engine.pipeline_parallelism or engine.mp_world_size > 1:
        raise ValueError("the engine has tensor or pipeline parallelism, which also cuts the model; use data alone")
    if engine.checkpoint_engine.is_decoupled():
        raise ValueError("checkpoint.writer.decoupled would read the weights after they are cast again; turn it off")


def _place(optimizer: Any, names: dict[nn.Parameter, str]) -> list[_Placed]:
    """Offsets come from the addresses, so they follow any order or padding that DeepSpeed chose."""
    kind = type(optimizer)
    _expect(kind.__name__ in _FIELDS, f"its optimizer is a {kind.__name__}")
    fields = *_FIELDS[kind.__name__], "real_dp_process_group"
    for field in (*fields, "update_lp_params", "_restore_from_bit16_weights"):
        _expect(hasattr(optimizer, field), f"{kind.__name__} has no {field}")
    in_update, in_step = (set(inspect.unwrap(each).__code__.co_names) for each in (kind.update_lp_params, kind.step))
    _expect(_GATHER in in_update and bool({_GATHER, "update_lp_params"} & in_step), f"a step does not call {_GATHER}")
    placed = []
    for params, flat, partition, group in zip(*(getattr(optimizer, field) for field in fields), strict=True):
        comm, share = Comm(group), partition.numel()
        if partition.dtype != torch.float32:
            raise ValueError(f"the masters are {partition.dtype}, not FP32; turn bf16_master_weights_and_grads off")
        if partition.device != flat.device or getattr(optimizer, "offloaded_states", None):
            raise ValueError("the engine's states are offloaded; call engine.reload_states() first")
        _expect(flat.numel() == share * comm.size, "its partitions are not even")
        for param in params:
            if param not in names:
                raise ValueError("the optimizer has a parameter that engine.module lacks; add it to the model")
            offset = (param.data_ptr() - flat.data_ptr()) // flat.itemsize
            is_inside = 0 <= offset <= flat.numel() - param.numel() and param.is_contiguous()
            _expect(is_inside or not param.numel(), f"{names[param]} is not a view of its flat buffer")
            master = partition.detach()[clip_range(offset, offset + param.numel(), comm.rank * share, share)]
            placed.append(_Placed(names[param], param, master, FlatCut.in_buffer(offset, param.numel(), share, comm)))
    return placed

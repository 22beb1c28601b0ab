"""FSDP2's parameters and groups, as mxshard sees them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from mxshard.fsdp.private.all_gather import AllGather, Gather
from mxshard.fsdp.private.copy_in import with_own_copy_in
from mxshard.fsdp.private.params import Param, expect, expect_fields
from mxshard.fsdp.private.reduce_scatter import Reduce, ReduceScatter

_GROUP_FIELDS = (
    *("fsdp_params", "modules", "mesh_info", "post_forward_mesh_info", "device", "device_handle", "comm_ctx"),
    *("unshard", "wait_for_unshard", "post_backward", "is_sharded", "is_unsharded", "unshard_in_backward"),
    *("_to_sharded", "_to_unsharded", "_training_state", "_all_gather_comm", "_all_gather_result"),
    *("_reduce_scatter_comm", "reshard_after_backward"),
)
_STATE_FIELDS = (
    *("_auto_reshard_after_forward", "_root_pre_forward", "_state_ctx", "_modules", "_modules_to_run_forward"),
    "_training_state",
)
_RESULT_FIELDS = (
    *("all_gather_output", "all_gather_event", "all_gather_work"),
    *("param_all_gather_input_dtypes", "param_all_gather_input_numels", "all_gather_input_split_sizes"),
)
_COLLECTIVES = "_get_param_all_gather_inputs", "_get_all_gather_input_metadatas", "foreach_all_gather_copy_out"


class Group:
    """Parameters that FSDP2 gathers in one collective."""

    def __init__(self, name: str, state: Any, group: Any, is_root: bool) -> None:
        expect_fields(group, _GROUP_FIELDS)
        self.name, self._state, self._group, self._is_root = name or "the root", state, group, is_root
        self.modules: tuple[nn.Module, ...] = group.modules
        self.params = [Param(param) for param in group.fsdp_params]
        self.device: torch.device = group.device
        # None where parameters are only replicated, and so never gathered.
        self.process_group: dist.ProcessGroup | None = getattr(group.mesh_info, "shard_process_group", None)
        self.is_replicated: bool = getattr(group.mesh_info, "replicate_mesh_size", 1) > 1
        self.reshards_to_fewer_ranks = group.post_forward_mesh_info not in (None, group.mesh_info)
        self.has_default_reduce_scatter = type(group._reduce_scatter_comm) is collectives.DefaultReduceScatter
        self._reduce_scatter: ReduceScatter | None = None

    @property
    def in_backward(self) -> bool:
        return self._group._training_state == TrainingState.PRE_BACKWARD

    @property
    def is_unsharded(self) -> bool:
        return self._group.is_unsharded

    @property
    def gathers_in_backward(self) -> bool:
        kept_by_default = self._is_root and self._state._auto_reshard_after_forward
        return self._group.post_forward_mesh_info is not None and not kept_by_default

    @property
    def reshards_after_backward(self) -> bool:
        return self._group.reshard_after_backward

    @property
    def is_sharded(self) -> bool:
        return self._group.is_sharded

    @property
    def is_taken_over(self) -> bool:
        return "unshard" in vars(self._group)

    @property
    def forward_is_unfinished(self) -> bool:
        """Whether only some of the modules that were sharded together have run."""
        return self._group._training_state == TrainingState.FORWARD

    @property
    def is_in_a_pass(self) -> bool:
        return self._state._state_ctx.iter_forward_root is not None or _in_backward()

    def reshard_and_drop_buffers(self) -> None:
        self._group.wait_for_unshard()
        _end_unfinished_forward(self._state)
        self._group._to_sharded()
        for param in self.params:
            param.forget_unsharded()

    def take_over(self, gather: Gather, cast: Collection[Param]) -> None:
        self.reshard_and_drop_buffers()
        all_gather = AllGather(self._group, gather, [param for param in self.params if param not in cast])
        post_backward, to_sharded = self._group.post_backward, self._group._to_sharded

        def announce_and_reshard() -> None:
            gather.before_reshard()
            to_sharded()

        def announce_and_reduce(*args: Any) -> None:
            gather.before_reduction()
            if self._reduce_scatter is not None:
                self._reduce_scatter.before_reduction()
            with_own_copy_in(self._group, post_backward, *args)

        self._group.unshard = torch.compiler.disable(all_gather.start)
        self._group.wait_for_unshard = torch.compiler.disable(all_gather.finish)
        self._group.post_backward = torch.compiler.disable(announce_and_reduce)
        self._group._to_sharded = announce_and_reshard

    def take_over_copy_in(self) -> Callable[[], None]:
        """For a group with no cast weight. Returns a function that undoes it."""
        attributes, earlier = vars(self._group), vars(self._group).get("post_backward")
        ours = torch.compiler.disable(functools.partial(with_own_copy_in, self._group, self._group.post_backward))
        attributes["post_backward"] = ours

        def undo() -> None:
            if attributes.get("post_backward") is ours:
                attributes.update(post_backward=earlier) if earlier else attributes.pop("post_backward")

        return undo

    def take_over_reduction(self, reduce: Reduce) -> None:
        """After `take_over`."""
        self._reduce_scatter = ReduceScatter(self._group, self.params, reduce)

    def hand_back(self) -> None:
        self.reshard_and_drop_buffers()
        if self._reduce_scatter is not None:
            self._reduce_scatter.remove()
            self._reduce_scatter = None
        del self._group.unshard, self._group.wait_for_unshard, self._group.post_backward, self._group._to_sharded

    def compiles_a_checkpoint(self) -> bool:
        """Whether the modules show both; `tracing_a_checkpoint` finds the cases that do not show."""
        modules = [module for root in self.modules for module in root.modules()]
        compiled = any(m._compiled_call_impl or "_orig_mod" in m._modules for m in modules)
        return compiled and any(
            "_checkpoint_wrapped_module" in m._modules or vars(m).get("gradient_checkpointing") for m in modules
        )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _end_unfinished_forward(state: Any) -> None:
    """A fused loss skips the head. torch 2.11 then neither reshards what is sharded with it, nor gathers that again."""
    if state._modules_to_run_forward:
        state._modules_to_run_forward.clear()
        for each in (state, *_groups_in(state)):
            each._training_state = TrainingState.IDLE
        if state._state_ctx.iter_forward_root is state:  # a chunked loss calls the head alone
            state._state_ctx.iter_forward_root = None


def reshard(model: nn.Module) -> None:
    """Between passes, puts every master back in its module."""
    for _, state in _states_of(model):
        _end_unfinished_forward(state)
        for group in _groups_in(state):
            group.reshard()


def watch_passes(
    model: nn.Module, begin: Callable[[tuple[nn.Module, ...]], None], begun: Callable[[tuple[nn.Module, ...]], None]
) -> Callable[[], None]:
    """Calls `begin` with the outermost sharded modules of each forward pass. Returns a function that stops this.

    `begun` follows, once FSDP2 has found any masters that a loader replaced.
    """
    states = {id(state): state for _, state in _states_of(model)}.values()

    def watch(state: Any) -> None:
        root_pre_forward = state._root_pre_forward

        def announce_and_run(*args: Any) -> Any:
            # A forward pass that raised has left its root behind.
            if state._state_ctx.iter_forward_root not in (None, state) or _in_backward():
                return root_pre_forward(*args)
            begin(state._modules)
            inputs = root_pre_forward(*args)
            begun(state._modules)
            return inputs

        state._root_pre_forward = announce_and_run

    def stop() -> None:
        for state in states:
            del state._root_pre_forward

    for state in states:
        watch(state)
    return stop


def _states_of(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        (name, module._get_fsdp_state()) for name, module in model.named_modules() if isinstance(module, FSDPModule)
    ]


def _groups_in(state: Any) -> list[Any]:
    found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, found))


def groups_of(model: nn.Module) -> list[Group]:
    expect(collectives.AllGatherResult._fields == _RESULT_FIELDS, "AllGatherResult has other fields")
    expect_fields(collectives, _COLLECTIVES)
    groups: dict[int, Group] = {}
    outermost = None
    for name, state in _states_of(model):  # parents come before their children
        expect_fields(state, _STATE_FIELDS)
        if outermost is None or (outermost and not name.startswith(f"{outermost}.")):
            outermost = name
        for group in _groups_in(state):
            groups.setdefault(id(group), Group(name, state, group, name == outermost))
    return list(groups.values())

"""FSDP2's parameters and groups, as mxshard sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mxshard.formats.blocks import Block
from mxshard.formats.chunks import Chunks
from mxshard.formats.ranges import ceil_div
from mxshard.fsdp.private.all_gather import AllGather, Gather

_GROUP_FIELDS = (
    *("fsdp_params", "modules", "mesh_info", "post_forward_mesh_info", "device", "device_handle", "comm_ctx"),
    *("unshard", "wait_for_unshard", "post_backward", "is_unsharded", "unshard_in_backward"),
    *("_to_sharded", "_to_unsharded", "_training_state", "_all_gather_comm", "_all_gather_result"),
)
_PARAM_FIELDS = (
    *("sharded_param", "fsdp_placement", "mp_policy", "is_dtensor", "offload_to_cpu", "init_unsharded_param"),
    *("all_gather_outputs", "_orig_size", "_module_info", "_unsharded_inner_tensors"),
)
_STATE_FIELDS = "_auto_reshard_after_forward", "_root_pre_forward", "_state_ctx", "_modules"
_RESULT_FIELDS = (
    *("all_gather_output", "all_gather_event", "all_gather_work"),
    *("param_all_gather_input_dtypes", "param_all_gather_input_numels", "all_gather_input_split_sizes"),
)
_COLLECTIVES = "_get_param_all_gather_inputs", "_get_all_gather_input_metadatas", "foreach_all_gather_copy_out"


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(
            f"mxshard does not know the FSDP2 of torch {torch.__version__} ({what}); use torch 2.11 to 2.16"
        )


def _expect_fields(value: Any, fields: tuple[str, ...]) -> None:
    for field in fields:
        _expect(hasattr(value, field), f"{type(value).__name__} has no {field}")


class Param:
    """One parameter as FSDP2 holds it. Under tensor parallelism, `shape` is that of this rank's TP shard."""

    def __init__(self, param: Any) -> None:
        _expect_fields(param, _PARAM_FIELDS)
        _expect(type(param) is FSDPParam, f"a parameter is held by a {type(param).__name__}")
        self._param = param
        self.place: tuple[nn.Module, str] = param._module_info.module, param._module_info.param_name
        self.shape = tuple(param._orig_size)
        self.shard_dim: int = param.fsdp_placement.dim
        self.holders: list[nn.Module] = [param._module_info.module, *param._module_info.shared_modules]
        self.is_tensor_parallel: bool = param.is_dtensor
        self.offloaded: bool = param.offload_to_cpu

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._param.mp_policy.param_dtype or self._param.sharded_param.dtype

    @property
    def sharded(self) -> nn.Parameter:
        """The parameter that optimizers hold."""
        return self._param.sharded_param

    def master(self) -> Tensor:
        return self._param.sharded_param._local_tensor

    def holds_gradient(self) -> bool:
        """Whether a gradient that is not yet reduced sits on the unsharded parameter."""
        return getattr(getattr(self._param, "_unsharded_param", None), "grad", None) is not None

    def process_groups(self) -> list[dist.ProcessGroup]:
        return self._param.sharded_param.device_mesh.get_all_groups()

    def obstacle(self, block: Block, ranks: int) -> str | None:
        """Why the gathered bytes could not equal those of the uncut weight, with the fix."""
        param = self._param
        chunks = Chunks.of(self.shape, self.shard_dim, ranks)
        if chunks.by_columns and chunks.length % block[1]:
            return (
                f"FSDP2 shards its last dimension into pieces of {chunks.length}, which split blocks; make that a "
                f"multiple of {block[1]}, or shard it on another dimension"
            )
        if is_traceable_wrapper_subclass(self.master()):
            return f"it is wrapped in a {type(self.master()).__name__}; use a plain parameter"
        if not param.is_dtensor:
            return None
        spec = getattr(param, "_unsharded_dtensor_spec", None) or param._tp_spec
        sides = list(spec.shape)
        for placement, pieces in zip(spec.placements, spec.mesh.shape, strict=True):
            if isinstance(placement, Replicate) or pieces == 1:
                continue
            if type(placement) is not Shard:
                return f"its tensor-parallel placement is {placement!r}; use Shard or Replicate"
            dim = placement.dim - len(sides)
            sides[dim] = ceil_div(sides[dim], pieces)
            if dim >= -2 and sides[dim] % block[dim]:
                return (
                    f"its tensor-parallel shards are {sides[dim]} long on dimension {placement.dim}, so blocks would "
                    f"cross them; make that a multiple of {block[dim]}"
                )
        return None if math.prod(self.shape) else "a tensor-parallel shard of it is empty; use fewer such ranks"

    def forget_unsharded(self) -> None:
        """Drops the buffers of earlier gathers, so that the next one makes its own kind."""
        self._param.all_gather_outputs, self._param._unsharded_inner_tensors = [], []
        vars(self._param).pop("_unsharded_param", None)

    def set_unsharded(self, weight: Tensor, memory: Tensor) -> None:
        """Makes `weight` what modules see while the group is unsharded. FSDP2 frees `memory` when it reshards."""
        param = self._param
        param.all_gather_outputs = [weight]
        param.init_unsharded_param()
        param.all_gather_outputs, param._unsharded_inner_tensors = [], [memory]
        local = getattr(param._unsharded_param, "_local_tensor", param._unsharded_param)
        if not is_traceable_wrapper_subclass(weight):  # FSDP2 has viewed its storage from offset 0
            local.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())


class Group:
    """Parameters that FSDP2 gathers in one collective."""

    def __init__(self, name: str, state: Any, group: Any, is_root: bool) -> None:
        _expect_fields(group, _GROUP_FIELDS)
        self.name, self._state, self._group, self._is_root = name or "the root", state, group, is_root
        self.modules: tuple[nn.Module, ...] = group.modules
        self.params = [Param(param) for param in group.fsdp_params]
        self.device: torch.device = group.device
        # None where parameters are only replicated, and so never gathered.
        self.process_group: dist.ProcessGroup | None = getattr(group.mesh_info, "shard_process_group", None)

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
    def reshards_to_fewer_ranks(self) -> bool:
        return self._group.post_forward_mesh_info not in (None, self._group.mesh_info)

    def reshard(self) -> None:
        self._group.wait_for_unshard()
        self._group._to_sharded()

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

    def take_over(self, gather: Gather, cast: Collection[Param]) -> None:
        self.reshard()
        for param in cast:
            param.forget_unsharded()
        all_gather = AllGather(self._group, gather, [param._param for param in self.params if param not in cast])
        post_backward = self._group.post_backward

        def announce_and_reduce(*args: Any) -> None:
            gather.before_reduction()
            post_backward(*args)

        self._group.unshard = torch.compiler.disable(all_gather.start)
        self._group.wait_for_unshard = torch.compiler.disable(all_gather.finish)
        self._group.post_backward = torch.compiler.disable(announce_and_reduce)

    def hand_back(self, cast: Collection[Param]) -> None:
        self.reshard()
        del self._group.unshard, self._group.wait_for_unshard, self._group.post_backward
        for param in cast:
            param.forget_unsharded()

    def compiles_a_checkpoint(self) -> bool:
        """Whether the modules show both; `tracing_a_checkpoint` finds the cases that do not show."""
        modules = [module for root in self.modules for module in root.modules()]
        compiled = any(m._compiled_call_impl or "_orig_mod" in m._modules for m in modules)
        return compiled and any(
            "_checkpoint_wrapped_module" in m._modules or vars(m).get("gradient_checkpointing") for m in modules
        )


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def watch_passes(model: nn.Module, begin: Callable[[tuple[nn.Module, ...]], None]) -> Callable[[], None]:
    """Calls `begin` with the outermost sharded modules of each forward pass. Returns a function that stops this."""
    states = {id(state): state for _, state in _states_of(model)}.values()

    def watch(state: Any) -> None:
        root_pre_forward = state._root_pre_forward

        def announce_and_run(*args: Any) -> Any:
            # A forward pass that raised has left its root behind.
            if state._state_ctx.iter_forward_root in (None, state) and not _in_backward():
                begin(state._modules)
            return root_pre_forward(*args)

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


def groups_of(model: nn.Module) -> list[Group]:
    _expect(collectives.AllGatherResult._fields == _RESULT_FIELDS, "AllGatherResult has other fields")
    _expect_fields(collectives, _COLLECTIVES)
    groups: dict[int, Group] = {}
    for name, state in _states_of(model):
        _expect_fields(state, _STATE_FIELDS)
        found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, found):
            groups.setdefault(id(group), Group(name, state, group, name in ("", "_orig_mod")))
    return list(groups.values())

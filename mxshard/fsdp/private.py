"""Every use of torch's private FSDP2 and compiler API. `groups_of` checks that it is as expected.

FSDP2 looks for its all-gather hooks on `FSDPParam._sharded_local_tensor`. Overriding that property, in place of
wrapping the master in a tensor subclass, leaves parameters plain DTensors: optimizers and checkpoints see no change.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mxshard.formats.blocks import Block
from mxshard.formats.ranges import ceil_div

_GROUP_FIELDS = (
    *("fsdp_params", "modules", "mesh_info", "post_forward_mesh_info", "device", "is_unsharded"),
    *("wait_for_unshard", "post_backward", "_to_sharded", "_training_state"),
)
_PARAM_FIELDS = (
    *("sharded_param", "padded_sharded_param_size", "fsdp_placement", "mp_policy", "is_dtensor"),
    *("all_gather_outputs", "_orig_size", "_module_info", "_init_extensions"),
)


class _HookedParam(FSDPParam):
    mxshard_hooks: Any

    @property
    def _sharded_local_tensor(self) -> Any:
        return self.mxshard_hooks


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
        _expect(type(param) in (FSDPParam, _HookedParam), f"a parameter is held by a {type(param).__name__}")
        self._param = param
        self.place: tuple[nn.Module, str] = param._module_info.module, param._module_info.param_name
        self.shape = tuple(param._orig_size)
        self.chunk_rows = math.prod(param.padded_sharded_param_size[:-1])
        self.compute_dtype: torch.dtype = param.mp_policy.param_dtype or param.sharded_param.dtype

    @property
    def hooked(self) -> bool:
        return isinstance(self._param, _HookedParam)

    def master(self) -> Tensor:
        return self._param.sharded_param._local_tensor

    def holds_gradient(self) -> bool:
        """Whether a gradient that is not yet reduced sits on the unsharded parameter."""
        return getattr(getattr(self._param, "_unsharded_param", None), "grad", None) is not None

    def process_groups(self) -> list[dist.ProcessGroup]:
        return self._param.sharded_param.device_mesh.get_all_groups()

    def obstacle(self, block: Block) -> str | None:
        """Why the gathered bytes could not equal those of the uncut weight, with the fix."""
        param = self._param
        if param.fsdp_placement.dim != 0:
            return f"FSDP2 shards it on dimension {param.fsdp_placement.dim}; shard it on dimension 0"
        if is_traceable_wrapper_subclass(self.master()):
            return f"it is wrapped in a {type(self.master()).__name__}; use a plain parameter"
        if not param.is_dtensor:
            return None
        spec = getattr(param, "_unsharded_dtensor_spec", None) or param._tp_spec
        sides = list(spec.shape)
        for placement, ranks in zip(spec.placements, spec.mesh.shape, strict=True):
            if isinstance(placement, Replicate) or ranks == 1:
                continue
            if type(placement) is not Shard:
                return f"its tensor-parallel placement is {placement!r}; use Shard or Replicate"
            dim = placement.dim - len(sides)
            sides[dim] = ceil_div(sides[dim], ranks)
            if dim >= -2 and sides[dim] % block[dim]:
                return (
                    f"its tensor-parallel shards are {sides[dim]} long on dimension {placement.dim}, so blocks would "
                    f"cross them; make that a multiple of {block[dim]}"
                )
        return None if math.prod(self.shape) else "a tensor-parallel shard of it is empty; use fewer such ranks"

    def set_hooks(self, hooks: Any | None) -> None:
        param = self._param
        param.__class__ = FSDPParam if hooks is None else _HookedParam
        param.mxshard_hooks = hooks
        # An earlier gather has left buffers of the other kind.
        param.all_gather_outputs = []
        vars(param).pop("_unsharded_param", None)
        param._init_extensions()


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

    def observe(self, after_unshard: Callable[[], None], after_backward: Callable[[], None]) -> None:
        """`after_unshard` runs before each pass, whether or not FSDP2 gathered for it."""

        def then(method: Callable[..., None], callback: Callable[[], None]) -> Callable[..., None]:
            def both(*args: Any) -> None:
                method(*args)
                callback()

            return torch.compiler.disable(both)

        self._group.wait_for_unshard = then(self._group.wait_for_unshard, after_unshard)
        self._group.post_backward = then(self._group.post_backward, after_backward)

    def stop_observing(self) -> None:
        del self._group.wait_for_unshard, self._group.post_backward

    def compiles_a_checkpoint(self) -> bool:
        """Whether the modules show both; `tracing_a_checkpoint` finds the cases that do not show."""
        modules = [module for root in self.modules for module in root.modules()]
        compiled = any(m._compiled_call_impl or "_orig_mod" in m._modules for m in modules)
        return compiled and any(
            "_checkpoint_wrapped_module" in m._modules or vars(m).get("gradient_checkpointing") for m in modules
        )


def groups_of(model: nn.Module) -> list[Group]:
    _expect(isinstance(vars(FSDPParam).get("_sharded_local_tensor"), property), "no _sharded_local_tensor property")
    groups: dict[int, Group] = {}
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            _expect_fields(state, ("_auto_reshard_after_forward",))
            found = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, found):
                groups.setdefault(id(group), Group(name, state, group, name in ("", "_orig_mod")))
    return list(groups.values())


def tracing_a_checkpoint() -> bool:
    """Called from compiled code, it runs once, while that is traced: is the code inside `torch.utils.checkpoint`?"""
    frame = inspect.currentframe()
    while frame is not None:
        traced = type(frame.f_locals.get("self")).__name__ == "CheckpointHigherOrderVariable"
        if traced or frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


# What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler.
tracing_a_checkpoint._dynamo_marked_constant = True  # type: ignore[attr-defined]

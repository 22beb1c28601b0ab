"""One parameter as FSDP2 holds it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import Replicate, Shard
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mxshard.formats.chunks import Chunks
from mxshard.formats.format import Format
from mxshard.formats.ranges import ceil_div

_PARAM_FIELDS = (
    *("sharded_param", "fsdp_placement", "mp_policy", "is_dtensor", "offload_to_cpu", "init_unsharded_param"),
    *("all_gather_outputs", "_orig_size", "_module_info", "_unsharded_inner_tensors", "_sharded_param_data"),
    "padded_sharded_param_size",
    "reset_sharded_param",
)


def expect(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(
            f"mxshard does not know the FSDP2 of torch {torch.__version__} ({what}); use torch 2.11 to 2.16"
        )


def expect_fields(value: Any, fields: tuple[str, ...]) -> None:
    for field in fields:
        expect(hasattr(value, field), f"{type(value).__name__} has no {field}")


class Param:
    """Under tensor parallelism, `shape` is that of this rank's TP shard."""

    def __init__(self, param: Any) -> None:
        expect_fields(param, _PARAM_FIELDS)
        expect(type(param) is FSDPParam, f"a parameter is held by a {type(param).__name__}")
        self._param = param
        self.place: tuple[nn.Module, str] = param._module_info.module, param._module_info.param_name
        self.shape = tuple(param._orig_size)
        self.shard_dim: int = param.fsdp_placement.dim
        self.holders: list[nn.Module] = [param._module_info.module, *param._module_info.shared_modules]
        self.is_tensor_parallel: bool = param.is_dtensor
        self.offloaded: bool = param.offload_to_cpu
        self.is_transposed = False

    def transpose(self) -> None:
        """For a stack that is cut only between its matrices. `shape` is then that of the transpose, which is cast."""
        self.is_transposed, self.shape = True, (self.shape[0], self.shape[2], self.shape[1])

    def master_as_cast(self) -> Tensor:
        return self.master().detach().mT.contiguous() if self.is_transposed else self.master()

    def transpose_back(self) -> None:
        """Of the unsharded parameter, whose memory holds the decoded transpose."""
        unsharded = self._param._unsharded_param.data
        unsharded.copy_(unsharded.view(self.shape).clone().mT)

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._param.mp_policy.param_dtype or self._param.sharded_param.dtype

    @property
    def reduce_dtype(self) -> torch.dtype:
        follows_the_master = hasattr(self._param, "sharded_grad_dtype")  # as newer releases of torch do by default
        return self._param.mp_policy.reduce_dtype or (self.sharded.dtype if follows_the_master else self.compute_dtype)

    @property
    def padded_length(self) -> int:
        """The elements that each rank has of it in a collective."""
        return self._param.padded_sharded_param_size.numel()

    @property
    def sharded(self) -> nn.Parameter:
        """The parameter that optimizers hold."""
        return self._param.sharded_param

    @property
    def is_plain(self) -> bool:
        """Whether FSDP2's own gather would do no more than convert its shards, and lay them end to end."""
        master = self.master()
        return self.shard_dim == 0 and type(master) is Tensor and master.is_floating_point() and not self.offloaded

    def padded_shard(self) -> Tensor:
        """Flat, and of the same length on every rank."""
        return self._param._sharded_param_data

    def master(self) -> Tensor:
        return self._param.sharded_param._local_tensor

    def replace_master(self, stand_in: Tensor) -> None:
        """Frees the master. The sharded parameter stays the same object, with `stand_in` as its local tensor."""
        param = self._param
        param.sharded_param._local_tensor, param._sharded_param_data = stand_in, stand_in.new_empty(0)

        def follow_the_module() -> None:
            param.sharded_param = getattr(*self.place)

        # FSDP2's own method, which runs after every load and conversion, would pad a short shard into a plain tensor.
        param.reset_sharded_param = follow_the_module

    def restore_master(self, master: Tensor) -> None:
        """Undoes `replace_master`. The group must be sharded."""
        del self._param.reset_sharded_param
        self._param.sharded_param._local_tensor = master
        self._param.reset_sharded_param()

    def holds_gradient(self) -> bool:
        """Whether a gradient that is not yet reduced sits on the unsharded parameter."""
        return getattr(getattr(self._param, "_unsharded_param", None), "grad", None) is not None

    def process_groups(self) -> list[dist.ProcessGroup]:
        return self._param.sharded_param.device_mesh.get_all_groups()

    def obstacle(self, format: Format, ranks: int) -> str | None:
        """Why the gathered bytes could not equal those of the uncut weight, with the fix."""
        param, block = self._param, format.block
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
            if dim >= -2 and format.has_global_scale:
                return "tensor parallelism cuts a matrix that has one global scale in NVFP4; use MXFP4"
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

    def set_unsharded(self, weight: Tensor, memory: Tensor) -> Tensor:
        """Returns the parameter that modules see while the group is unsharded. FSDP2 frees `memory` at a reshard."""
        param = self._param
        weight = weight.view(param._orig_size) if self.is_transposed else weight
        param.all_gather_outputs = [weight]
        param.init_unsharded_param()
        param.all_gather_outputs, param._unsharded_inner_tensors = [], [memory]
        local = getattr(param._unsharded_param, "_local_tensor", param._unsharded_param)
        if not is_traceable_wrapper_subclass(weight):  # FSDP2 has viewed its storage from offset 0
            local.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        return param._unsharded_param


def read_sharded(params: Iterable[Param], attribute: str) -> Callable[[], Iterator[Any]]:
    """A function that reads an attribute of each current sharded parameter, with no loop in Python."""
    return functools.partial(map, operator.attrgetter(f"sharded_param.{attribute}"), [each._param for each in params])


def reallocate(memory: Tensor) -> None:
    """Gives a flat buffer new storage, if FSDP2 has freed it."""
    if (storage := memory.untyped_storage()).nbytes() == 0:
        storage.resize_(memory.nbytes)


def alias(memory: Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Part of a buffer. Unlike a view it has its own version, so autograd does not see the buffer refilled."""
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape)  # type: ignore[call-overload]

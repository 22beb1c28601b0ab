"""What stands in for a group's reduce-scatter, and tells it which parameters its input holds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxshard.fsdp.private.params import Param, expect

# (output, input, process group, op, the parameters in the input)
Reduce = Callable[[Tensor, Tensor, Any, Any, tuple[Param, ...]], None]

# Newer releases of torch choose and order the gradients in this method. Earlier ones do it inside `post_backward`.
_TAKE = "_take_unsharded_grads_to_reduce"


def _are_bf16(tensors: Iterable[Tensor | None]) -> bool:
    return all(each is None or each.dtype == torch.bfloat16 for each in tensors)


class ReduceScatter:
    """FSDP2 calls it on its reduce-scatter stream, with [ranks, n] elements and no word of what they are.

    Gradients that are all in BF16 stay so in its input, whatever the dtype of the reduction.
    """

    def __init__(self, group: Any, params: Sequence[Param], reduce: Reduce) -> None:
        self._group, self._reduce, self._default = group, reduce, group._reduce_scatter_comm
        self._params = dict(zip(map(id, group.fsdp_params), params, strict=True))
        self._reduced: list[Any] = []
        self._next_is_bf16 = False  # the next buffer, which is the input
        group._reduce_scatter_comm = self
        if take := getattr(group, _TAKE, None):

            def take_and_note() -> Any:
                self._reduced, gradients = take()
                self._next_is_bf16 = _are_bf16(gradients)
                return self._reduced, gradients

            setattr(group, _TAKE, take_and_note)

    def remove(self) -> None:
        if self._group._reduce_scatter_comm is self:
            self._group._reduce_scatter_comm = self._default
        vars(self._group).pop(_TAKE, None)

    def before_reduction(self) -> None:
        if self._group._reduce_scatter_comm is not self:
            raise RuntimeError(
                'set_custom_reduce_scatter has replaced the reduce-scatter of gradients="mxfp8"; use one or the other'
            )
        if not hasattr(self._group, _TAKE):
            self._reduced = list(filter(self._will_be_reduced, self._group.fsdp_params))
            # A gradient has the dtype of its parameter, unless FSDP2 has accumulated it or `grad_dtype` is set.
            sources = [
                (each._unsharded_param, each._unsharded_param.grad, each.unsharded_accumulated_grad)
                for each in self._reduced
            ]
            self._next_is_bf16 = _are_bf16(itertools.chain(*sources))

    def _will_be_reduced(self, param: Any) -> bool:
        if (unsharded := getattr(param, "_unsharded_param", None)) is None:
            return False
        if param.unsharded_accumulated_grad is not None or unsharded.grad is not None:
            return True
        return getattr(self._group, "reduce_scatter_unused_params", False) and unsharded.requires_grad

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._next_is_bf16 and dtype == torch.float32:
            dtype = torch.bfloat16
        self._next_is_bf16 = False
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        params = tuple(self._params[id(param)] for param in self._reduced)
        expect(sum(param.padded_length for param in params) == len(output_tensor), "it packs gradients in another way")
        self._reduce(output_tensor, input_tensor, group, op, params)

"""`load_state_dict` on a model whose frozen weights are held as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from mxshard.fsdp.private.params import Param
from mxshard.policy.patterns import plain_name
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm
from mxshard.weights.byte_backed import THAW, ByteBacked


def guard_loading(model: nn.Module, frozen: dict[str, Param], comms: Sequence[Comm]) -> RemovableHandle:
    """Makes all ranks refuse other values for the `frozen` weights, before anything is loaded.

    A state dict without them, such as an adapter's, loads with no collective.
    """

    def before_loading(state: dict[str, Any], prefix: str, *_: Any) -> None:
        names = {key: plain_name(key.removeprefix(prefix)) for key in state if key.startswith(prefix)}
        given = {key: frozen[name] for key, name in names.items() if name in frozen}
        if not given:
            return

        def check() -> None:
            for key, param in given.items():
                if not _is_held(state[key], param):
                    raise ValueError(
                        f'{key} in state_dict is not the sharded weight that frozen="mxfp8" holds as bytes. {THAW}'
                    )

        agree(comms, check)
        # The dict is torch's own copy. With `assign=True`, the given tensors would take the place of the bytes.
        state.update({key: param.sharded for key, param in given.items()})

    return model._register_load_state_dict_pre_hook(before_loading)


def _is_held(value: Tensor, param: Param) -> bool:
    shard, sharded = param.master(), param.sharded
    if not (isinstance(value, DTensor) and isinstance(sharded, DTensor) and isinstance(shard, ByteBacked)):
        return False
    return (value.shape, value.placements) == (sharded.shape, sharded.placements) and shard.holds(value.to_local())

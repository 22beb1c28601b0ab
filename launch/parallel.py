"""The two ways to spread training over the ranks. Both keep FP32 masters and compute in BF16."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from language_model import LanguageModel
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import mxshard as mx
from mxshard.cli.world import World


def _groups(module: nn.Module) -> list[dict[str, Any]]:
    """AdamW's parameter groups: only matrices decay."""
    matrices, others = ([p for p in module.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _adamw(state: str | None) -> tuple[type[torch.optim.AdamW], dict[str, Any]]:
    """The optimizer's class, and its options."""
    options = {"betas": (0.9, 0.95)}
    return (torch.optim.AdamW, options) if state is None else (mx.AdamW, options | {"state": state})


class FSDP:
    """Weights are sharded, and each block's are gathered as it runs."""

    def __init__(
        self, model: LanguageModel, mxfp8: bool, world: World, optimizer_state: str | None, **options: Any
    ) -> None:
        assert world.comm.group is not None
        self._module, mesh = model.module, DeviceMesh.from_group(world.comm.group, world.device.type)
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for unit in [*reversed(model.blocks), model.module]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.source: nn.Module = model.module  # of an export
        if mxfp8:
            world.say(str(mx.enable_fsdp(model.module, **options).report()))
        kind, defaults = _adamw(optimizer_state)
        self.optimizer = kind(_groups(model.module), **defaults)
        self._saved_keys: Collection[str] | None = None  # of the checkpoint that is being loaded

    def clip(self, max_norm: float) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self._module.parameters(), max_norm)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"training": self}

    def state_to_load(self, saved_keys: Collection[str]) -> dict[str, Any]:
        """What to load from a checkpoint that has these keys."""
        self._saved_keys = saved_keys
        return self.state()

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._module, self.optimizer)
        if self._saved_keys is not None:
            # torch makes state for every parameter to load into, but one that has had no gradient has saved none.
            states: Any = optimizer["state"]
            for name in states:
                if f"training.optimizer.state.{name}.step" not in self._saved_keys:
                    states[name] = {}
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optimizer = state["model"], state["optimizer"]
        set_state_dict(self._module, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)
        for parameter in [parameter for parameter, entries in self.optimizer.state.items() if not entries]:
            del self.optimizer.state[parameter]
        self._saved_keys = None


class Zero:
    """Every rank holds the whole BF16 model. Masters and optimizer state are sharded, and gathered after each step."""

    def __init__(
        self, model: LanguageModel, mxfp8: bool, world: World, optimizer_state: str | None, **options: Any
    ) -> None:
        module, recipe = model.module.to(world.device), mx.SQUARE if mxfp8 else None
        kind, defaults = _adamw(optimizer_state)
        self.optimizer = mx.ZeroOptimizer(
            module,
            kind,
            recipe,
            params=_groups(module),
            param_dtype=torch.bfloat16,
            **defaults,
            **options,
        )
        self.source = self.optimizer  # of an export
        if mxfp8:
            world.say(str(self.optimizer.report()))

    def clip(self, max_norm: float) -> Tensor:
        return self.optimizer.clip_grad_norm_(max_norm)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"optimizer": self.optimizer}

    def state_to_load(self, saved_keys: Collection[str]) -> dict[str, Any]:
        """What to load from a checkpoint that has these keys."""
        return self.state()

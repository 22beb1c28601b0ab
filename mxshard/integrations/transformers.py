"""The callback for transformers' `Trainer`."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import TrainerCallback

from mxshard.integrations.fsdp_callback import FSDPCallback


class MXShardCallback(FSDPCallback, TrainerCallback):
    """Calls `enable_fsdp(model, **options)` when training begins, and prints the report on rank 0.

    Attributes:
        handle: What `enable_fsdp` returned. None until the first `train()`.
    """

    _how_to_shard = (
        'pass fsdp=True and fsdp_config={"version": 2} to TrainingArguments, and start the ranks with torchrun. '
        "Accelerate applies that setting on GPUs only"
    )

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        """The first event after `Trainer` has sharded the model and loaded a checkpoint."""
        self._enable(model)

    def on_evaluate(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        """Evaluation leaves some modules unsharded, on which another `train()` fails in transformers 5.17."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **others: Any) -> None:
        self.on_evaluate(args, state, control, **others)

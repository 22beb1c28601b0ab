"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

from lightning.pytorch import Callback, LightningModule, Trainer

from mxshard.integrations.fsdp_callback import FSDPCallback


class MXShardCallback(FSDPCallback, Callback):
    """Calls `enable_fsdp(module, **options)` before the first batch of any stage, and prints the report on rank 0.

    Attributes:
        handle: What `enable_fsdp` returned. None until the first stage starts.
    """

    _how_to_shard = (
        "pass strategy=ModelParallelStrategy(...) to the Trainer, and call fully_shard in the module's "
        "configure_model. FSDPStrategy is FSDP1"
    )

    # `setup` comes before `configure_model`, and `on_fit_start` before a checkpoint is loaded. These follow both.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enable(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enable(pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enable(pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enable(pl_module)

"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from mxshard.integrations.fsdp_callback import FSDPCallback


class MXShardCallback(FSDPCallback, Callback):
    """Calls `enable_fsdp(module, **options)` before the first batch of any stage, and prints the report on rank 0.

    The loggers get the summary of `handle.health()` at every logging step of training.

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

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Only the count of steps decides: one rank alone may have a logger, or have set `should_stop`.
        step, every = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if every and (step + 1) % every == 0 and not trainer.fit_loop._should_accumulate():
            figures = self._health_figures()
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(figures, step=step)

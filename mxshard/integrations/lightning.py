"""The callback for Lightning's `Trainer`, whether that comes from `lightning` or from `pytorch_lightning`."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mxshard.integrations.callback import Callback

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# Each package has its own copy of every class, and takes only its own callbacks.
_INSTALLED = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
_PACKAGES = [import_module(name) for name in _INSTALLED or ["lightning.pytorch"]]
_DEEPSPEED_STRATEGIES = tuple(package.strategies.DeepSpeedStrategy for package in _PACKAGES)


class MXShardCallback(Callback, *(package.Callback for package in _PACKAGES)):  # type: ignore[misc]
    """Calls `mxshard.enable(module, **options)` before the first batch of any stage, and prints the report on rank 0.

    The loggers get the summary of `handle.health()` every `log_every_n_steps` steps of training.

    With `optimizer_state="8bit"` or `"fp32"`, the trainer's `torch.optim.AdamW` becomes an `mxshard.AdamW`.

    Attributes:
        handle: What the call returned. None until the first stage starts.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._optimizer_state is not None:
            self._adopt(trainer.optimizers, under_deepspeed=isinstance(trainer.strategy, _DEEPSPEED_STRATEGIES))
            trainer.optimizers = trainer.optimizers  # Lightning's wrappers derive from each one's class

    # `setup` comes before `configure_model`, and `on_fit_start` before a checkpoint is loaded. These follow both.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_resumed(trainer.optimizers)
        self._enable(getattr(trainer.strategy, "deepspeed_engine", None) or pl_module)

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # Only the count of steps decides: one rank alone may have a logger, or have set `should_stop`.
        step, every = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if every and (step + 1) % every == 0 and not trainer.fit_loop._should_accumulate():
            figures = self._health_figures()
            for logger in trainer.loggers if figures else ():
                logger.log_metrics(figures, step=step)


def add_to(trainer: Trainer, options: dict[str, Any]) -> None:
    """For `mxshard run`."""
    strategy: Any = trainer.strategy
    starts_scripts = type(strategy.launcher).__name__ == "_SubprocessScriptLauncher"
    if starts_scripts and trainer.world_size > 1 and not strategy.cluster_environment.creates_processes_externally:
        raise ValueError("Lightning would start its other ranks without mxshard; start all of them with torchrun")
    if (callback := MXShardCallback(**options)).is_needed_beside(trainer.callbacks):
        trainer.callbacks.append(callback)

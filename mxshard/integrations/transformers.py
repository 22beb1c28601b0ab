"""The callback for transformers' `Trainer`, and for TRL's trainers, which derive from it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import Trainer, TrainerCallback

from mxshard.core.handle import Handle
from mxshard.formats.recipe import SQUARE
from mxshard.fsdp.private.groups import reshard
from mxshard.integrations import references
from mxshard.integrations.callback import Callback, attached_handle
from mxshard.integrations.rollouts import send_cast_weights
from mxshard.optim.adamw import AdamW
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm


class MXShardCallback(Callback, TrainerCallback):
    """Calls `mxshard.enable(model, **options)` before the model first runs, and prints the report on rank 0.

    A trainer's `ref_model` is cast like its model, and vLLM is sent the cast weights. The log of each logging step
    gains the summary of `handle.health()`. For a reference of another architecture, `select` and `exclude` see its
    own names.

    With `optimizer_state="8bit"` or `"fp32"`, the trainer's `torch.optim.AdamW` becomes an `mxshard.AdamW`.

    Attributes:
        handle: What the call returned. None until the first `train()`, `evaluate()` or `predict()`.
        reference_handle: That of the trainer's `ref_model`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._reference_handle: weakref.ref[Handle] | None = None
        self._log = _HealthLog()
        self._served: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def reference_handle(self) -> Handle | None:
        """The handle of the trainer's `ref_model`, if it has one."""
        return self._reference_handle() if self._reference_handle else None

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if trainer := _calling_trainer():
            self._join(trainer)

    def _join(self, trainer: Any) -> None:
        references.check_settings(trainer.args)
        self._precede_evaluation(trainer)
        if self._optimizer_state is not None:
            self._follow_the_optimizers_creation(trainer)

    def _follow_the_optimizers_creation(self, trainer: Any) -> None:
        """No event comes between that and the loading of a checkpoint."""
        create_optimizer = trainer.create_optimizer

        @functools.wraps(create_optimizer)
        def create_and_adopt(*args: Any, **kwargs: Any) -> Any:
            created = create_optimizer(*args, **kwargs)
            if self in trainer.callback_handler.callbacks:
                self._adopt([_unwrapped(trainer.optimizer)], under_deepspeed=trainer.is_deepspeed_enabled)
            return created

        trainer.create_optimizer = create_and_adopt

    def _precede_evaluation(self, trainer: Any) -> None:
        """No event comes between the preparation of the model and its first batch of an evaluation."""
        prediction_step = trainer.prediction_step

        @functools.wraps(prediction_step)
        def enable_and_predict(*args: Any, **kwargs: Any) -> Any:
            if trainer.model not in self._served and self in trainer.callback_handler.callbacks:
                self._serve(trainer, trainer.model, trainer.args)
            return prediction_step(*args, **kwargs)

        trainer.prediction_step = enable_and_predict

    def on_prediction_step(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        if model not in self._served and not attached_handle(model):
            raise ValueError(
                "this evaluation is not cast, since MXShardCallback was added after the Trainer was built; pass it as "
                "Trainer(callbacks=[...]), or call train() first"
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        """The first event after `Trainer` has sharded the model and loaded a checkpoint."""
        if self._optimizer_state is not None and not isinstance(_unwrapped(others.get("optimizer")), AdamW):
            raise ValueError(
                "optimizer_state came too late, or DeepSpeed made the optimizer; pass MXShardCallback as "
                "Trainer(callbacks=[...]), or leave the option out"
            )
        self._check_resumed([_unwrapped(others.get("optimizer"))])
        self._serve(trainer := _calling_trainer(), model, args)
        if trainer and self._log not in (handler := trainer.callback_handler).callbacks:
            handler.callbacks = [self._log, *handler.callbacks]  # a new list, since this event is walking the old one

    def _serve(self, trainer: Any, model: nn.Module, args: Any) -> None:
        reference = getattr(trainer, "ref_model", None)
        references.check_settings(args)

        def check() -> None:
            if args.n_gpu > 1:
                raise ValueError(
                    "Trainer would use DataParallel; start a rank for each GPU with torchrun, or show it one"
                )
            if reference is not None and references.is_synchronized(args):
                references.check_sync_is_exact(model, reference, self._options.get("recipe", SQUARE))

        agree(Comm(None), check)
        if generation := getattr(trainer, "vllm_generation", None):
            send_cast_weights(generation)
        if trainer and trainer.is_deepspeed_enabled:
            self._enable(trainer.deepspeed)
            trainer.accelerator.get_state_dict = functools.partial(_uncast_state_dict, trainer.accelerator)
        else:
            self._enable(model)
        if reference is not None:
            self._reference_handle = weakref.ref(references.cast_like(reference, model, self.handle))
        self._served.add(model)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """TRL's sync comes next, and needs the reference's shards. No backward pass has put those back."""
        if references.is_synchronized(args) and (reference := getattr(_calling_trainer(), "ref_model", None)):
            reshard(reference)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Unlike `on_log`, this comes on every rank. They agree on `should_log`, since `Trainer` then gathers."""
        self._log.figures = self._health_figures() if control.should_log else {}

    on_epoch_end = on_step_end

    def on_evaluate(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        """Evaluation leaves some modules unsharded, on which another `train()` fails in transformers 5.17."""
        reshard(model)
        references.check_both_or_neither_cast(model, getattr(_calling_trainer(), "ref_model", None))

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **others: Any) -> None:
        self.on_evaluate(args, state, control, **others)


def add_to(trainer: Any, options: dict[str, Any]) -> None:
    """For `mxshard run`."""
    if (callback := MXShardCallback(**options)).is_needed_beside(trainer.callback_handler.callbacks):
        trainer.add_callback(callback)
        callback._join(trainer)


class _HealthLog(TrainerCallback):
    """Adds figures to the log of a training step. It must come first, and `Trainer` lists its loggers before ours."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **others: Any) -> None:
        if self.figures and "loss" in logs:
            logs.update(self.figures)
            state.log_history[-1].update(self.figures)
            self.figures = {}


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _calling_trainer() -> Any:
    """Events name neither the trainer, nor its reference, nor its engine. None if another loop sent the event."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    return None


def _uncast_state_dict(accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `save_model()` writes. Accelerate copies it from DeepSpeed's model, which holds decoded weights."""
    handle = attached_handle(model)
    with handle.uncast_weights() if handle else contextlib.nullcontext():
        return type(accelerator).get_state_dict(accelerator, model, *args, **kwargs)

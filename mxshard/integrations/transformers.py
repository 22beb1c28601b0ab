"""The callback for transformers' `Trainer`, and for TRL's trainers, which derive from it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any

from torch import nn
from transformers import Trainer, TrainerCallback

from mxshard.fsdp.enable import FSDPHandle
from mxshard.fsdp.private.groups import reshard
from mxshard.integrations import references
from mxshard.integrations.fsdp_callback import FSDPCallback, attached_handle
from mxshard.policy.options import Policy
from mxshard.runtime.agreement import agree
from mxshard.runtime.comm import Comm


class MXShardCallback(FSDPCallback, TrainerCallback):
    """Calls `enable_fsdp(model, **options)` when training begins, and prints the report on rank 0.

    A trainer's `ref_model` is cast like its model. Under DeepSpeed, the call is `enable(engine, **options)`. The log
    of each logging step gains the summary of `handle.health()`.

    Attributes:
        handle: What the call returned. None until the first `train()`.
    """

    _how_to_shard = (
        'pass fsdp=True and fsdp_config={"version": 2} to TrainingArguments, and start the ranks with torchrun. '
        "Accelerate applies that setting on GPUs only"
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._reference_handle: weakref.ref[FSDPHandle] | None = None
        self._log = _HealthLog()

    @property
    def reference_handle(self) -> FSDPHandle | None:
        """The handle of the trainer's `ref_model`, if it has one."""
        return self._reference_handle() if self._reference_handle else None

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        references.check_settings(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **others: Any) -> None:
        """The first event after `Trainer` has sharded the model and loaded a checkpoint."""
        trainer = _calling_trainer()
        reference = getattr(trainer, "ref_model", None)
        references.check_settings(args)

        def check_reference() -> None:
            references.check_sharded(reference)
            if reference is not None and references.is_synchronized(args):
                references.check_sync_is_exact(model, reference, Policy(**self._options))

        agree(Comm(None), check_reference)
        if trainer and trainer.is_deepspeed_enabled:
            from mxshard.integrations.deepspeed import enable

            self._enable(trainer.deepspeed, enable)
            trainer.accelerator.get_state_dict = functools.partial(_uncast_state_dict, trainer.accelerator)
        else:
            self._enable(model)
        if reference is not None:
            self._reference_handle = weakref.ref(references.cast_like(reference, model, self.handle))
        if trainer and self._log not in (handler := trainer.callback_handler).callbacks:
            handler.callbacks = [self._log, *handler.callbacks]  # a new list, since this event is walking the old one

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

    def _check_sharded(self, model: nn.Module) -> None:
        if not getattr(_calling_trainer(), "is_deepspeed_enabled", False):
            super()._check_sharded(model)


class _HealthLog(TrainerCallback):
    """Adds figures to the log of a training step. It must come first, and `Trainer` lists its loggers before ours."""

    def __init__(self) -> None:
        self.figures: dict[str, float] = {}

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **others: Any) -> None:
        if self.figures and "loss" in logs:
            logs.update(self.figures)
            state.log_history[-1].update(self.figures)
            self.figures = {}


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

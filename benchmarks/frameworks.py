"""The frameworks that own the training loop, on one device, as docs/frameworks.md uses them."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import tokenizers
import torch
import transformers
from torch import Tensor

import mxshard as mx

LEARNING_RATE = 1e-6
_GENERATIONS = 8
_NEW_TOKENS = 16


class Job(NamedTuple):
    model: Any
    options: dict[str, Any] | None  # of mxshard's callback; None leaves mxshard off
    batches: Sequence[Tensor]
    after_step: Callable[[], None]


def _train_with(kind: Any, arguments: Any, job: Job, settings: dict[str, Any], **keywords: Any) -> float:
    """`kind` is transformers' `Trainer`, or derives from it."""
    from mxshard.integrations.transformers import MXShardCallback

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            job.after_step()

    callbacks = [AfterStep()] if job.options is None else [MXShardCallback(**job.options), AfterStep()]
    settings |= {"bf16": True, "use_cpu": job.model.device.type == "cpu", "learning_rate": LEARNING_RATE}
    settings |= {"max_steps": len(job.batches), "train_sampling_strategy": "sequential"}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        trainer = kind(job.model, args=arguments(folder, **settings), callbacks=callbacks, **keywords)
        return trainer.train().training_loss


def _trainer(job: Job) -> float:
    dataset = [{"input_ids": row, "labels": row} for ids in job.batches for row in ids.cpu()]
    settings = {"per_device_train_batch_size": len(job.batches[0])}
    return _train_with(transformers.Trainer, transformers.TrainingArguments, job, settings, train_dataset=dataset)


def _trl(name: str, job: Job, examples: list[dict[str, Any]], settings: dict[str, Any], **keywords: Any) -> float:
    """A token is spelled as its number."""
    import datasets
    import trl

    numbers = {str(number): number for number in range(job.model.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    keywords["processing_class"] = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="0", split_special_tokens=True
    )
    keywords["train_dataset"] = datasets.Dataset.from_list(examples)
    return _train_with(getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"), job, settings, **keywords)


def _spelled(ids: Tensor) -> str:
    return "".join(f" {number}" for number in ids.tolist()) + " "


def _sft(job: Job) -> float:
    examples = [{"input_ids": row} for ids in job.batches for row in ids.tolist()]
    return _trl("SFT", job, examples, {"per_device_train_batch_size": len(job.batches[0]), "max_length": None})


def _dpo(job: Job) -> float:
    """Each sequence is cut in two, and its halves are a pair."""
    examples = [
        {"prompt": _spelled(chosen[:1]), "chosen": _spelled(chosen[2:]), "rejected": _spelled(rejected[2:])}
        for ids in job.batches
        for chosen, rejected in (row.chunk(2) for row in ids)
    ]
    settings = {"per_device_train_batch_size": len(job.batches[0]), "max_length": None}
    return _trl("DPO", job, examples, settings, ref_model=copy.deepcopy(job.model))


def _grpo(job: Job) -> float:
    """A step generates some completions of one prompt, which then have a batch's tokens together."""

    def reward(completion_ids: Iterable[list[int]], **_: Any) -> list[float]:
        return [float(ids[0]) for ids in completion_ids]

    job.model.generation_config.use_cache = True
    lengths = [max(ids.numel() // _GENERATIONS - _NEW_TOKENS, 1) for ids in job.batches]
    examples = [{"prompt": _spelled(ids.flatten()[:length])} for ids, length in zip(job.batches, lengths, strict=True)]
    settings = {"per_device_train_batch_size": _GENERATIONS, "num_generations": _GENERATIONS}
    settings |= {"max_completion_length": _NEW_TOKENS, "shuffle_dataset": False}
    return _trl("GRPO", job, examples, settings, reward_funcs=reward)


def _adamw(job: Job) -> torch.optim.Optimizer:
    return torch.optim.AdamW([each for each in job.model.parameters() if each.requires_grad], LEARNING_RATE, fused=True)


def _lightning(job: Job) -> float:
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from mxshard.integrations.lightning import MXShardCallback

    class LanguageModel(lightning.LightningModule):
        def training_step(self, ids: Tensor) -> Tensor:
            return self.model(input_ids=ids, labels=ids).loss

        def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
            self.loss = outputs["loss"]
            job.after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _adamw(job)

    module = LanguageModel()
    module.model = job.model
    trainer = lightning.Trainer(
        accelerator=job.model.device.type,
        devices=1,
        plugins=LightningEnvironment(),  # or else it starts MPI, to ask it
        precision="bf16-mixed",
        max_epochs=1,
        callbacks=[] if job.options is None else [MXShardCallback(**job.options)],
        barebones=True,
    )
    with mock.patch.object(trainer.strategy, "teardown"):  # which would copy the model and its state to the host
        trainer.fit(module, iter(job.batches))
    return module.loss.item()


def _deepspeed(job: Job) -> float:
    import deepspeed

    config: dict[str, Any] = {"train_micro_batch_size_per_gpu": len(job.batches[0])}
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    # It would keep its copy of the process group beyond that group's end.
    with mock.patch.dict(os.environ, LOCAL_RANK="0"), mock.patch("deepspeed.utils.groups._WORLD_GROUP", None):
        engine, *_ = deepspeed.initialize(model=job.model, optimizer=_adamw(job), config=config)
        if job.options is not None:
            mx.enable(engine, **job.options)
        for ids in job.batches:
            engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
            engine.step()
            job.after_step()
        engine.destroy()
    return loss.item()


# Each trains, and returns a loss.
FRAMEWORKS: dict[str, Callable[[Job], float]] = {
    "Trainer": _trainer,
    "SFT": _sft,
    "DPO": _dpo,
    "GRPO": _grpo,
    "Lightning": _lightning,
    "DeepSpeed": _deepspeed,
}

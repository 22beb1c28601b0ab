"""One model's training for a measurement of loss, through the calls that a user makes."""

from __future__ import annotations

import gc
import time
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

import mxshard as mx
from benchmarks.cases import Case
from benchmarks.corpus import Corpus
from benchmarks.ranks import first_rank_of
from benchmarks.set_ups import shard
from benchmarks.timing import Row
from mxshard.compute import choice

_PERTURBATION = 1e-3  # relative; a quarter of BF16's rounding
_UNTIMED_STEPS = 2  # they compile, so they count as two of the others


class SetUp(NamedTuple):
    keywords: dict[str, Any] | None = None  # of `enable`
    has_8_bit_state: bool = False
    is_perturbed: bool = False


# "everything" multiplies in FP8 however narrow the layer. On several ranks, it also casts the gradients.
SET_UPS = {
    "BF16": SetUp(),
    "noise": SetUp(is_perturbed=True),
    "AdamW": SetUp(has_8_bit_state=True),
    "auto": SetUp({"compute": "auto"}),
    "auto+AdamW": SetUp({"compute": "auto"}, True),
    "everything": SetUp({"compute": "fp8"}, True),
    "decoded": SetUp({"compute": "decoded"}),
    "gradients": SetUp({"compute": "decoded", "gradients": "mxfp8"}),
    "NVFP4": SetUp({"compute": "decoded", "recipe": mx.NVFP4}),
    "MXFP4": SetUp({"compute": "decoded", "recipe": mx.MXFP4}),
}


class Experiment(NamedTuple):
    """What the runs that are compared have in common. Masters are FP32, and products BF16 unless they are FP8."""

    model: Case | str  # one to train from scratch, or a pretrained one's name or folder
    steps: int
    warm_up: float  # the share of the steps in which the rate rises; it then falls to zero
    batch: tuple[int, int]  # the sequences of all ranks, and their length
    comparisons: dict[tuple[float, float], tuple[str, ...]]  # the set-ups for each peak rate and second beta
    seeds: int = 3
    evaluations: int = 1
    held_out_tokens: int = 2**17
    is_sharded: bool = False  # under FSDP2, or else under autocast
    is_compiled: bool = False  # wherever mxshard is off, to save time
    casts_afterwards: bool = False  # whether BF16's result is also evaluated in each format


class Choices(NamedTuple):
    seed: int
    rate: float
    beta2: float
    set_up: str


class Run:
    """Runs from one seed share their start and their batches."""

    def __init__(self, experiment: Experiment, choices: Choices, corpus: Corpus, device: torch.device) -> None:
        self._experiment = experiment
        self._choices = choices
        self._device = device
        self._set_up = SET_UPS[choices.set_up]
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._batches, self._held_out = self._cut(corpus)
        self._model = self._make_model()
        self._handle = None if self._set_up.keywords is None else self._enable(self._set_up.keywords)
        kind = mx.AdamW if self._set_up.has_8_bit_state else torch.optim.AdamW
        betas = 0.9, choices.beta2
        self._optimizer = kind(self._model.parameters(), choices.rate, betas, weight_decay=0.1, fused=True)

    def _cut(self, corpus: Corpus) -> tuple[Tensor, Tensor]:
        """This rank's batches for training, which repeat only once the text is used up, and all that are held out."""
        experiment = self._experiment
        sequences, length = experiment.batch
        training, held_out = (torch.from_numpy(part).unfold(0, length, length) for part in corpus)
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(self._choices.seed))
        order = order[torch.arange(experiment.steps * sequences) % len(order)].view(-1, sequences)
        spread = torch.linspace(0, len(held_out) - 1, experiment.held_out_tokens // length).long().view(-1, sequences)
        own = order[:, self._rank :: self._ranks]
        return training[own].to(self._device, torch.int64), held_out[spread].to(self._device, torch.int64)

    def _make_model(self) -> Any:
        start = self._experiment.model
        torch.manual_seed(self._choices.seed)
        if isinstance(start, str):
            model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32).to(self._device)
        else:
            with self._device:
                model = transformers.AutoModelForCausalLM.from_config(start.config(), dtype=torch.float32)
        model.config.use_cache = False
        for master in model.parameters() if self._set_up.is_perturbed else ():
            master.data *= 1 + _PERTURBATION * torch.randn_like(master)
        if self._experiment.is_compiled and self._set_up.keywords is None:
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
            for layer in model.base_model.layers:
                layer.compile(dynamic=False)
        if dist.is_initialized():
            shard(model, model.base_model.layers)
        return model.train()

    def _enable(self, keywords: dict[str, Any]) -> Any:
        if self._choices.set_up != "everything":
            return mx.enable(self._model, **keywords)
        with mock.patch.object(choice, "SHORTEST_SIDE", 1):
            return mx.enable(self._model, **keywords, gradients="mxfp8" if self._ranks > 1 else "exact")

    def _loss(self, ids: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=not isinstance(self._model, FSDPModule)):
            return self._model(input_ids=ids, labels=ids).loss

    def _step(self, step: int) -> None:
        steps = self._experiment.steps
        rising = max(round(self._experiment.warm_up * steps), 1)
        share = min((step + 1) / rising, (steps - step) / (steps - rising + 1))
        self._optimizer.param_groups[0]["lr"] = share * self._choices.rate
        self._loss(self._batches[step]).backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _seconds_for(self, steps: range) -> float:
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        began = time.perf_counter()
        for step in steps:
            self._step(step)
        synchronize()
        return time.perf_counter() - began

    def _held_out_loss(self) -> float:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            losses = torch.stack([self._loss(ids) for ids in self._held_out])
        if isinstance(self._model, FSDPModule):
            self._model.reshard()
        return round(losses.mean().item(), 5)

    def _loss_as_served(self, recipe: mx.Recipe) -> float:
        handle = mx.enable(self._model, recipe, compute="decoded")
        loss = self._held_out_loss()
        handle.remove()
        return loss

    def train(self) -> Row:
        """The curve is of the model as it trains, and its seconds are those of the steps alone."""
        steps, evaluations = self._experiment.steps, self._experiment.evaluations
        done = untimed = min(_UNTIMED_STEPS, steps)
        self._seconds_for(range(untimed))
        curve = []
        seconds = 0.0
        for mark in sorted({max(steps * (each + 1) // evaluations, untimed) for each in range(evaluations)}):
            seconds += self._seconds_for(range(done, mark))
            done = mark
            with_the_untimed = round(seconds * mark / max(mark - untimed, 1), 3)
            curve.append({"step": mark, "seconds": with_the_untimed, "loss": self._held_out_loss()})
        row = self._choices._asdict() | {"parameters": self._model.num_parameters(), "curve": curve}
        if self._handle is not None:
            report = self._handle.report()
            row |= {"fp8_weights": len(report.fp8), "layers": sorted(set(report.layers.values()))}
        return row | {"losses": self._final_losses(curve[-1]["loss"])}

    def _final_losses(self, as_trained: float) -> dict[str, float]:
        """A set-up's own is that of its weights as an export serves them: cast, and with BF16 products."""
        name = self._choices.set_up
        if self._handle is not None and self._handle.policy.compute != "decoded":
            self._handle.remove()
            return {name: self._loss_as_served(mx.SQUARE), f"{name}, with FP8 activations": as_trained}
        losses = {name: as_trained}
        if name == "BF16" and self._experiment.casts_afterwards:
            recipes = {"MXFP8": mx.SQUARE, "NVFP4": mx.NVFP4, "MXFP4": mx.MXFP4}
            losses |= {f"BF16, then {format}": self._loss_as_served(recipe) for format, recipe in recipes.items()}
        return losses


def train(experiment: Experiment, choices: Choices, corpus: Corpus, device: torch.device) -> Row:
    gc.collect()
    torch.cuda.empty_cache()
    with first_rank_of(int(experiment.is_sharded), device):
        return Run(experiment, choices, corpus, device).train()

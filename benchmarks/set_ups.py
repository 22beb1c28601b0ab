"""The ways to train one transformers model: with mxshard, or with what a user would pick in its place.

Only mxshard's public names are used, so that another release can be timed with the same code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

import mxshard as mx
from benchmarks import rival_stacks
from benchmarks.cases import Case
from benchmarks.frameworks import FRAMEWORKS, LEARNING_RATE, Job

# mxshard's keywords in each of its set-ups.
KEYWORDS: dict[str, dict[str, Any]] = {
    "decoded": {"compute": "decoded"},
    "gradients": {"compute": "decoded", "gradients": "mxfp8"},
    "fp8": {"compute": "fp8"},
    "auto": {"compute": "auto"},
    "frozen": {"compute": "decoded", "frozen": "mxfp8"},
    "frozen-auto": {"compute": "auto", "frozen": "mxfp8"},
    "frozen-fp8": {"compute": "fp8", "frozen": "mxfp8"},
    "frozen-nvfp4": {"compute": "decoded", "frozen": "nvfp4"},
    "frozen-nvfp4-auto": {"compute": "auto", "frozen": "nvfp4"},
    "frozen-mxfp4": {"compute": "decoded", "frozen": "mxfp4"},
}
# Gradients are reduced in FP32, except in "BF16-reduction". "+AdamW" takes mxshard's optimizer in place of torch's.
SET_UPS = "BF16", "BF16-reduction", "Liger", "best", *KEYWORDS, *(f"{name}+AdamW" for name in KEYWORDS)
INTERFACES = "loop", "graph", *FRAMEWORKS

# The ranks of each sharding, unless torchrun has started some. "plain" has BF16 parameters, and "autocast" FP32 ones.
RANKS = {"one-of-8": 8, "fsdp2": 1, "zero": 1, "plain": 0, "autocast": 0}


def shard(model: nn.Module, layers: nn.ModuleList, reduce_dtype: torch.dtype = torch.float32) -> None:
    mesh = dist.init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))


class Trainer:
    """A new model in one set-up. Whatever it changes outside of itself, it leaves to `undo`."""

    def __init__(
        self, case: Case, set_up: str, optimizer: str, device: torch.device, undo: contextlib.ExitStack
    ) -> None:
        set_up, _, own_optimizer = set_up.partition("+")
        self._case = case
        self._device = device
        self._keywords = KEYWORDS.get(set_up)
        self._has_8_bit_state = self._keywords is not None and (own_optimizer or optimizer) == "AdamW"
        self._gathers_fp8 = set_up == "best" and RANKS[case.sharding] > 1
        self._reduce_dtype = torch.bfloat16 if set_up == "BF16-reduction" else torch.float32
        self.model = self._make_model(set_up, undo)
        if case.interface not in FRAMEWORKS:
            self._optimizer = self._make_optimizer()

    def _make_model(self, set_up: str, undo: contextlib.ExitStack) -> Any:
        case = self._case
        torch.manual_seed(0)
        with self._device:
            dtype = torch.bfloat16 if case.lora or case.sharding == "plain" else torch.float32
            model = transformers.AutoModelForCausalLM.from_config(case.config(), dtype=dtype).train()
        layers = next(each for each in model.base_model.children() if isinstance(each, nn.ModuleList))
        if set_up == "Liger":
            rival_stacks.apply_liger(model, undo)
        if set_up == "best":
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=64))
            rival_stacks.apply_float8_and_chunked_loss(model, self._gathers_fp8)
            model.enable_input_require_grads()  # or else LoRA's first layer is compiled apart
        if case.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if case.lora:
            import peft

            with self._device:  # or else the adapters are initialised on the CPU
                config = peft.LoraConfig(r=case.lora, target_modules="all-linear")
                # With no mixed precision around them, FP32 adapters would slow PEFT's own layers by a third.
                model = peft.get_peft_model(model, config, autocast_adapter_dtype=case.sharding != "plain")
        for layer in layers if set_up == "best" else ():
            layer.compile(dynamic=False)
        if case.sharding in ("one-of-8", "fsdp2"):
            shard(model, layers, self._reduce_dtype)
            if case.lora:  # PEFT's generate() calls the model inside of the root
                register_fsdp_forward_method(model, "generate")
        return model

    def _make_optimizer(self) -> torch.optim.Optimizer:
        """Also turns mxshard on, in its set-ups."""
        kind = mx.AdamW if self._has_8_bit_state else torch.optim.AdamW
        options: dict[str, Any] = {"lr": LEARNING_RATE, "fused": True, "capturable": self._case.interface == "graph"}
        if self._case.sharding == "zero":
            options |= self._keywords or {"recipe": None}
            options |= {"param_dtype": torch.bfloat16, "reduce_dtype": self._reduce_dtype}
            return mx.ZeroOptimizer(self.model, kind, **options)
        if self._keywords:
            mx.enable(self.model, **self._keywords)
        return kind([param for param in self.model.parameters() if param.requires_grad], **options)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._case.sharding == "autocast")

    def train(self, batches: Sequence[Tensor], after_step: Callable[[], None]) -> float:
        """Returns a loss. Only the plain loop may be asked twice."""
        if self._case.interface in FRAMEWORKS:
            options = self._keywords
            if options and self._has_8_bit_state:
                options = options | {"optimizer_state": "8bit"}
            return FRAMEWORKS[self._case.interface](Job(self.model, options, batches, after_step))
        step = self._captured_step(batches[0]) if self._case.interface == "graph" else self.step
        for ids in batches:
            step(ids)
            after_step()
        return self.loss.item()

    def step(self, ids: Tensor) -> None:
        with self._autocast():
            loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        self.loss = loss.detach()
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._gathers_fp8:
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(self.model)

    def _captured_step(self, example: Tensor) -> Callable[[Tensor], None]:
        """As in docs/pretraining.md. A replay allocates nothing, so the peak that counts is the capture's."""
        tokens = example.clone()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            self.step(tokens)
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            self.step(tokens)

        def replay(ids: Tensor) -> None:
            tokens.copy_(ids)
            graph.replay()

        return replay

    def generate(self, batches: Sequence[Tensor], after_step: Callable[[], None], new_tokens: int) -> float:
        """Returns the loss of the last step before it."""
        for ids in batches:
            with self._autocast():
                self.model.generate(ids, min_new_tokens=new_tokens, max_new_tokens=new_tokens, use_cache=True)
            if isinstance(self.model, FSDPModule):
                self.model.reshard()
            after_step()
        return self.loss.item()

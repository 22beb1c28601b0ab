"""The ways to train one transformers model: with mxshard, or with what a user would pick in its place.

Only mxshard's public names are used, so that another release can be timed with the same code.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.modeling_outputs import CausalLMOutputWithPast

import mxshard as mx

# mxshard's keywords in each of its set-ups.
KEYWORDS: dict[str, dict[str, Any]] = {
    "decoded": {"compute": "decoded"},
    "fp8": {"compute": "fp8"},
    "auto": {"compute": "auto"},
    "frozen": {"compute": "decoded", "frozen": "mxfp8"},
    "frozen-auto": {"compute": "auto", "frozen": "mxfp8"},
    "frozen-fp8": {"compute": "fp8", "frozen": "mxfp8"},
    "frozen-nvfp4": {"compute": "decoded", "frozen": "nvfp4"},
    "frozen-nvfp4-auto": {"compute": "auto", "frozen": "nvfp4"},
}
# "best" is compiled blocks, torchao's float8 with its FP8 gather, and a chunked loss.
SET_UPS = "BF16", "Liger", "best", *KEYWORDS

# The ranks of each sharding. "plain" has BF16 parameters, and "autocast" FP32 ones.
RANKS = {"one-of-8": 8, "fsdp2": 1, "zero": 1, "plain": 0, "autocast": 0}

_LEARNING_RATE = 1e-6
_TOKENS_IN_A_CHUNK = 4096


def _gather_own_part(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> None:
    """An all-gather in which every rank has sent what this one did."""
    part = input_tensor.view(-1).view(torch.uint8)
    whole = output_tensor.view(-1).view(torch.uint8)
    # torch's broadcasting copy moves one element at a time, so it needs wide ones to be as fast as a link's writes.
    if all(number % 16 == 0 for number in (len(part), part.storage_offset(), whole.storage_offset())):
        part = part.view(torch.complex128)
        whole = whole.view(torch.complex128)
    rows = whole.view(-1, len(part))
    is_in_place = whole.data_ptr() == part.data_ptr()
    (rows[1:] if is_in_place else rows).copy_(part)


def _keep_own_part(output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> None:
    """A reduce-scatter to which no other rank adds."""
    output.view(-1).copy_(input.view(-1)[: output.numel()])


@contextlib.contextmanager
def first_rank_of(ranks: int, device: torch.device) -> Iterator[None]:
    """The other ranks are torch's fake process group. Stand-in collectives keep the values real, and send nothing."""
    with contextlib.ExitStack() as undo:
        if ranks == 1:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        elif ranks:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            stand_ins: dict[str, Any] = dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], _gather_own_part)
            stand_ins |= dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter_single"], _keep_own_part)
            undo.enter_context(mock.patch.multiple(dist, create=True, **stand_ins))
        if ranks:
            undo.callback(dist.destroy_process_group)
        yield


@torch.compile(dynamic=False)
def _summed_loss(logits: Tensor, labels: Tensor, cap: float | None) -> Tensor:
    logits = logits.float()
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    return nn.functional.cross_entropy(logits, labels, reduction="sum")


class _ChunkedHead(torch.autograd.Function):
    """Makes both gradients in the forward pass, so that only one chunk's logits exist at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None) -> Tensor:
        share = 1 / (labels >= 0).sum()
        loss = torch.zeros_like(share)
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for start in range(0, len(hidden), _TOKENS_IN_A_CHUNK):
            chunk = slice(start, start + _TOKENS_IN_A_CHUNK)
            logits = (hidden[chunk] @ weight.T).requires_grad_()
            with torch.enable_grad():
                summed = _summed_loss(logits, labels[chunk], cap)
            (of_logits,) = torch.autograd.grad(summed, logits, share)
            loss += summed * share
            del logits, summed
            torch.mm(of_logits, weight, out=of_hidden[chunk])
            if of_weight is not None:
                of_weight.addmm_(of_logits.T, hidden[chunk], beta=1 if start else 0)
            del of_logits
        ctx.gradients = [of_hidden, of_weight]
        return loss

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each if each is None else each.mul_(of_loss) for each in vars(ctx).pop("gradients")]
        return *scaled, None, None


def _forward_with_chunked_head(model: Any, input_ids: Tensor, labels: Tensor, **_: Any) -> CausalLMOutputWithPast:
    hidden = model.base_model(input_ids).last_hidden_state.flatten(0, 1)
    next_tokens = nn.functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    cap = getattr(model.config, "final_logit_softcapping", None)
    loss = _ChunkedHead.apply(hidden.bfloat16(), model.lm_head.weight.bfloat16(), next_tokens, cap)
    return CausalLMOutputWithPast(loss=loss)


def _convert_to_float8(layers: nn.Module, gathers_fp8: bool, device: torch.device) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_converted(layer: Any, name: str) -> bool:
        return layer.in_features % 16 == layer.out_features % 16 == 0 and not name.endswith(("gate", "router"))

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=gathers_fp8, emulate=device.type == "cpu")
    convert_to_float8_training(layers, module_filter_fn=is_converted, config=config)


class Trainer:
    """A new model in one set-up. Whatever it changes outside of itself, it leaves to `undo`."""

    def __init__(
        self, case: Any, set_up: str, optimizer: str, device: torch.device, undo: contextlib.ExitStack
    ) -> None:
        self._device = device
        self._uses_autocast = case.sharding == "autocast"
        self._gathers_fp8 = set_up == "best" and RANKS[case.sharding] > 1
        torch.manual_seed(0)
        with device:
            dtype = torch.bfloat16 if case.lora or case.sharding == "plain" else torch.float32
            model = transformers.AutoModelForCausalLM.from_config(case.config(), dtype=dtype).train()
        layers = model.base_model.layers
        if set_up == "Liger":
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            undo.enter_context(mock.patch.dict(vars(sys.modules[type(model).__module__])))
            _apply_liger_kernel_to_instance(model)
        if set_up == "best":
            undo.callback(torch.compiler.reset)
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=64))
            model.forward = functools.partial(_forward_with_chunked_head, model)
            _convert_to_float8(layers, self._gathers_fp8, device)
        if case.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if case.lora:
            import peft

            with device:  # or else the adapters are initialised on the CPU
                config = peft.LoraConfig(r=case.lora, target_modules="all-linear")
                # With no mixed precision around them, FP32 adapters would slow PEFT's own layers by a third.
                model = peft.get_peft_model(model, config, autocast_adapter_dtype=case.sharding != "plain")
        for layer in layers if set_up == "best" else ():
            layer.compile(dynamic=False)
        if case.sharding in ("one-of-8", "fsdp2"):
            mesh = dist.init_device_mesh(device.type, (RANKS[case.sharding],))
            for module in (*layers, model):
                fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
            if case.lora:  # PEFT's generate() calls the model inside of the root
                register_fsdp_forward_method(model, "generate")
        self.model = model
        self._optimizer = self._make_optimizer(case.sharding, KEYWORDS.get(set_up), optimizer)

    def _make_optimizer(self, sharding: str, keywords: dict[str, Any] | None, name: str) -> torch.optim.Optimizer:
        """Also turns mxshard on, if there are `keywords`."""
        kind = getattr(mx, name) if keywords and name != "torch" else torch.optim.AdamW
        if sharding == "zero":
            keywords = keywords or {"recipe": None}
            return mx.ZeroOptimizer(self.model, kind, param_dtype=torch.bfloat16, lr=_LEARNING_RATE, **keywords)
        if keywords:
            (mx.enable_fsdp if RANKS[sharding] else mx.enable)(self.model, **keywords)
        trained = [param for param in self.model.parameters() if param.requires_grad]
        options: dict[str, Any] = {"fused": True} if kind is torch.optim.AdamW else {}
        return kind(trained, lr=_LEARNING_RATE, **options)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._uses_autocast)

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

    def generate(self, ids: Tensor, new_tokens: int) -> None:
        with self._autocast():
            self.model.generate(ids, min_new_tokens=new_tokens, max_new_tokens=new_tokens, use_cache=True)
        if isinstance(self.model, FSDPModule):
            self.model.reshard()

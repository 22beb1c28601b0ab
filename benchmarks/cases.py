"""The models whose steps are timed, and the suites of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

SEQUENCE = 2048


class Case(NamedTuple):
    """A model that is cut to a part of its layers keeps that part of its vocabulary."""

    kind: str
    sizes: tuple[int, int, int, int, int]  # the width, the width inside an MLP, layers, heads and vocabulary
    tokens: tuple[int, ...]
    settings: Mapping[str, Any] = {}
    set_ups: tuple[str, ...] = ("BF16", "auto", "auto+AdamW")
    lora: int | None = None
    checkpointing: bool = False
    sharding: str = "fsdp2"
    interface: str = "loop"
    varies: bool = False  # whether each step has another count of tokens

    def config(self) -> Any:
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
        settings = {"num_key_value_heads": 8, "use_cache": False, "pad_token_id": 0, **self.settings}
        return getattr(transformers, f"{self.kind}Config")(**dict(zip(names, self.sizes, strict=True)), **settings)

    def shrunk(self) -> Case:
        heads = self.sizes[3]
        small = {"head_dim": 16, "moe_intermediate_size": 64, "num_experts": 16, "num_local_experts": 8}
        settings = {name: small.get(name, value) for name, value in self.settings.items()}
        return self._replace(sizes=(8 * heads, 64, 2, heads, 256), tokens=(32,), settings=settings)

    def cut_to(self, layers: int) -> Case:
        width, inner, all_layers, heads, vocabulary = self.sizes
        vocabulary = max(vocabulary * layers // all_layers // 128, 1) * 128
        return self._replace(sizes=(width, inner, layers, heads, vocabulary))

    def batches(self, tokens: int, count: int, device: torch.device) -> list[Tensor]:
        """If they vary, their sequences take steps down to about three quarters of the length."""
        length = min(tokens, SEQUENCE)
        generator = torch.Generator().manual_seed(tokens)
        ids = torch.randint(1, self.sizes[4], (tokens // length, length), generator=generator).to(device)
        shortening = (length // (4 * count)) | 1 if self.varies else 0
        return [ids[:, : length - step * shortening].contiguous() for step in range(count)]


_TIED = {"tie_word_embeddings": True}
_QWEN3_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_EXPERTS |= {"num_key_value_heads": 4, "head_dim": 128}
_PHI = {"num_key_value_heads": 10, "eos_token_id": 1}
_GPT_OSS = {"num_local_experts": 32}

_WITH_PEERS = {
    "Qwen3-8B": Case("Qwen3", (4096, 12288, 36, 32, 151936), (2048, 4096, 8192)),
    "Qwen3-1.7B": Case("Qwen3", (2048, 6144, 28, 16, 151936), (4096, 16384), _TIED),
    "Qwen3-30B-A3B/4": Case("Qwen3Moe", (2048, 768, 12, 32, 37984), (4096, 16384), _QWEN3_EXPERTS),
    "Llama-3-8B/4": Case("Llama", (4096, 14336, 8, 32, 32064), (8192,)),
    "Phi-4/4": Case("Phi3", (5120, 17920, 10, 40, 25088), (8192,), _PHI),
    # Tune nothing to these.
    "Gemma-2-9B/7": Case("Gemma2", (3584, 14336, 6, 16, 36608), (8192,)),
    "Gemma-3-12B/8": Case("Gemma3Text", (3840, 15360, 6, 16, 32776), (8192,), {"sliding_window": 1024}),
    "gpt-oss-20b/6": Case("GptOss", (2880, 2880, 4, 64, 33512), (8192,), _GPT_OSS),
}
_IN_FULL: dict[str, Any] = {"sharding": "one-of-8", "set_ups": ("BF16", "Liger", "best", "auto", "auto+AdamW")}
_LORA: dict[str, Any] = {
    "sharding": "plain",
    "lora": 16,
    "set_ups": ("BF16", "Liger", "best", "frozen-auto", "frozen-nvfp4-auto"),
}
PEERS = {name: case._replace(**_IN_FULL) for name, case in _WITH_PEERS.items()} | {
    "Qwen3-8B+LoRA": _WITH_PEERS["Qwen3-8B"]._replace(tokens=(4096, 8192), **_LORA),
    "Llama-3-8B/4+LoRA": _WITH_PEERS["Llama-3-8B/4"]._replace(**_LORA),
    "Llama-3-8B/4+checkpointing": _WITH_PEERS["Llama-3-8B/4"]._replace(checkpointing=True, sharding="one-of-8"),
}

_QUARTER = Case("Qwen3", (4096, 12288, 9, 32, 37984), (128, 1024, 4096), sharding="plain")
_SMALL: dict[str, Any] = {"tokens": (1024, 8192), "sharding": "autocast", "set_ups": ("BF16", "auto")}
FEW_TOKENS = {
    "Qwen3-8B/4": _QUARTER,
    "SmolLM2-135M": Case("Llama", (576, 1536, 30, 9, 49152), settings=_TIED | {"num_key_value_heads": 3}, **_SMALL),
    # These have LayerNorm, so their layers are not fused.
    "Pythia-410M": Case("GPTNeoX", (1024, 4096, 24, 16, 50304), **_SMALL),
    "GPT-2": Case("GPT2", (768, 3072, 12, 12, 50257), settings={"n_positions": SEQUENCE}, **_SMALL),
}

_ON_ONE_GPU = _QUARTER._replace(tokens=(4096,), sharding="autocast")
INTERFACES = {
    **{name: _ON_ONE_GPU._replace(interface=name) for name in ("loop", "Trainer", "SFT", "DPO", "GRPO", "Lightning")},
    "ZeroOptimizer": _ON_ONE_GPU._replace(sharding="zero"),
    "DeepSpeed": _ON_ONE_GPU._replace(interface="DeepSpeed", sharding="zero", set_ups=("BF16", "auto")),
}

# For several ranks. With so few tokens, the link bounds the step.
_LINK_SET_UPS = "BF16", "BF16-reduction", "decoded", "gradients"
_TINYLLAMA = Case("Llama", (2048, 5632, 4, 32, 256), (256,), {"num_key_value_heads": 4}, _LINK_SET_UPS)
LINK = {
    "FSDP2": _TINYLLAMA,
    "ZeRO": _TINYLLAMA._replace(sharding="zero"),
    "LoRA": _TINYLLAMA._replace(lora=16, set_ups=("BF16", "frozen", "frozen-nvfp4", "frozen-mxfp4")),
}
SUITES = {"peers": PEERS, "interfaces": INTERFACES, "few-tokens": FEW_TOKENS, "link": LINK}

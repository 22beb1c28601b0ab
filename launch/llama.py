"""A Llama-style language model: RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn


@dataclass(frozen=True)
class LlamaConfig:
    """The defaults train on a CPU. `LlamaConfig(32000, 2048, 22, 32, 4, 5632)` has 1.1B parameters."""

    vocab: int = 256
    dim: int = 128
    layers: int = 2
    heads: int = 4
    kv_heads: int = 4
    hidden: int = 352
    rope_base: float = 10_000.0

    def __post_init__(self) -> None:
        if self.dim % (2 * self.heads) or self.heads % self.kv_heads:
            raise ValueError(f"dim must be a multiple of 2 * heads, and heads a multiple of kv_heads; got {self}")

    @property
    def head_size(self) -> int:
        return self.dim // self.heads


def _rotate(x: Tensor, turn: Tensor) -> Tensor:
    (cos, sin), (first, second) = turn.to(x.dtype), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size, self.grouped = config.head_size, config.kv_heads != config.heads
        self.query = nn.Linear(config.dim, config.dim, bias=False)
        self.key = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.value = nn.Linear(config.dim, config.kv_heads * config.head_size, bias=False)
        self.out = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, turn: Tensor) -> Tensor:
        q, k, v = (
            rearrange(linear(x), "b s (h d) -> b h s d", d=self.head_size)
            for linear in (self.query, self.key, self.value)
        )
        q, k = _rotate(q, turn), _rotate(k, turn)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.grouped)
        return self.out(rearrange(mixed, "b h s d -> b s (h d)"))


class FeedForward(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.dim, config.hidden, bias=False)
        self.up_proj = nn.Linear(config.dim, config.hidden, bias=False)
        self.down_proj = nn.Linear(config.hidden, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(config.dim, 1e-5), Attention(config)
        self.mlp_norm, self.mlp = nn.RMSNorm(config.dim, 1e-5), FeedForward(config)

    def forward(self, x: Tensor, turn: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), turn)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """Maps [batch, seq] tokens to [batch, seq, vocab] logits."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.dim, 1e-5)
        self.lm_head = nn.Linear(config.dim, config.vocab, bias=False)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        size, device = self.config.head_size, tokens.device
        rates = self.config.rope_base ** -(torch.arange(0, size, 2, device=device) / size)
        angles = torch.arange(tokens.shape[1], device=device)[:, None] * rates
        x, turn = self.embed(tokens), torch.stack([angles.cos(), angles.sin()])
        for layer in self.layers:
            x = layer(x, turn)
        return self.lm_head(self.norm(x))

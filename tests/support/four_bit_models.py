"""A small model with the names of layers that engines fuse, and what it should compute with in four bits."""

import copy

import oracle_four_bits
import torch
from ranks import rank_device
from torch import nn

FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(96, rows, bias=False) for rows in (70, 35, 35))
        self.o_proj = nn.Linear(35, 96, bias=False)
        self.gate_proj, self.up_proj = nn.Linear(96, 64, bias=False), nn.Linear(96, 64, bias=False)
        self.experts = nn.Parameter(torch.randn(2, 96, 64) * torch.tensor([0.1, 0.03])[:, None, None])
        self.gain = nn.Parameter(torch.ones(96))
        self.k_proj.weight.data *= 1.7

    def forward(self, x):
        x = x + self.o_proj((self.q_proj(x)[:, ::2] * self.k_proj(x)).tanh() + self.v_proj(x)) * self.gain
        hidden = self.gate_proj(x).sigmoid() * self.up_proj(x)
        return x + hidden @ self.experts[0].T + hidden @ self.experts[1].T


def build(frozen=(), seed=0):
    """`frozen` names the layers of each block that need no gradient; True means all."""
    torch.manual_seed(seed)
    model = nn.Sequential(Block(), Block()).to(rank_device())
    for name, param in model.named_parameters():
        param.requires_grad_(param.dim() == 1 or not (frozen is True or name.split(".")[1] in frozen))
    return model


def partners(name, names):
    block, layer, *_ = name.split(".")
    group = next((group for group in FUSED if layer in group), ())
    return [other for each in group if (other := f"{block}.{each}.weight") in names]


def decoded(masters, recipe, dtype=torch.float32):
    """The matrices among `masters`, as training should see them."""
    return {
        name: oracle_four_bits.round_trip(value, recipe, dtype, [masters[each] for each in partners(name, masters)])
        for name, value in masters.items()
        if value.dim() > 1
    }


def output_under(values, x):
    twin = copy.deepcopy(build()).to(x.dtype)
    twin.load_state_dict(values)
    return twin(x)


def inputs(seed=0, dtype=torch.float32):
    return torch.randn(8, 96, generator=torch.Generator().manual_seed(seed)).to(rank_device(), dtype)

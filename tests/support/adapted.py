"""A small model with a frozen base and trained adapters, and what the tests of frozen="mxfp8" ask of it."""

import gc

import oracle
import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn
from torch.utils.checkpoint import checkpoint

import mxshard as mx
from mxshard.weights.stored_planes import stored_plane

FROZEN = tuple(f"{block}.{leaf}" for block in "01" for leaf in ("experts", "up.weight", "down.weight"))[:-1]


class Block(nn.Module):
    """No side is a multiple of 32, so every cut makes seams."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(2, 36, 80) / 8)
        self.up, self.down = nn.Linear(80, 100), nn.Linear(100, 80, bias=False)
        self.requires_grad_(False)
        self.lora_a, self.lora_b = nn.Linear(80, 4, bias=False), nn.Linear(4, 100, bias=False)
        self.recomputes = False

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.recomputes else self.compute(x)

    def compute(self, x):
        x = x + self.down((self.up(x) + self.lora_b(self.lora_a(x))).tanh())
        return x + (x @ self.experts[0].T).tanh() @ self.experts[1]


def build(seed=0, dtype=torch.float32):
    """The cast weights of the first block are all frozen. The second has a trained one too."""
    torch.manual_seed(seed)
    model = nn.Sequential(Block(), Block())
    model[1].down.requires_grad_(True)
    model[1].recomputes = True
    return model.to(rank_device(), dtype)


def loss_of(model, seed=0, dtype=torch.float32):
    x = torch.randn(2, 5, 80, generator=torch.Generator().manual_seed(10 * seed + dist.get_rank()))
    return model(x.to(rank_device(), dtype)).float().square().mean()


def train(model, optimizer, dtype=torch.float32, steps=2):
    losses = []
    for step in range(steps):
        (loss := loss_of(model, step, dtype)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_holds_the_cast(model, originals, recipe=mx.SQUARE):
    for name in FROZEN:
        plane = stored_plane(model.get_parameter(name))
        oracle.assert_exact(mx.MXTensor(**{plane.kind: plane}), originals[name], recipe)


def start_counting_bytes():
    gc.freeze()


def live_bytes():
    """Of the storages of all plain tensors made since `start_counting_bytes`, wherever they are kept."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def wide_base():
    """Returns a frozen BF16 base under a tiny trained layer, and the base's bytes."""
    base = nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(3))).requires_grad_(False)
    return nn.Sequential(nn.Linear(1, 500, bias=False), base).to(rank_device(), torch.bfloat16), 3 * 500 * 500 * 2

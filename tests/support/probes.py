"""A small model that records the weights that each pass really computes with."""

import oracle
import torch
from torch import nn

SEEN = []  # (name, "forward" or "backward", weight)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, name):
        SEEN.append((name, "forward", weight.clone()))
        ctx.save_for_backward(x, weight)
        ctx.name = name
        return x @ weight.flatten(0, -2).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        SEEN.append((ctx.name, "backward", weight.clone()))
        return grad @ weight.flatten(0, -2), (grad.T @ x).view_as(weight), None


class Probe(nn.Module):
    def __init__(self, name, *shape):
        super().__init__()
        self.name, self.weight = f"{name}.weight", nn.Parameter(torch.randn(shape) / 16)
        # Next to an outlier, rowwise and colwise decode to different values; elsewhere they rarely do.
        self.weight.data[..., 1, 2] = 6e3

    def forward(self, x):
        return _Matmul.apply(x, self.weight, self.name)


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.norm = nn.LayerNorm(48)
        self.up, self.down = Probe(f"{name}.up", 2, 35, 48), Probe(f"{name}.down", 48, 70)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.first = nn.Embedding(50, 48), Probe("first", 48, 48)
        self.blocks = nn.ModuleList(Block(f"blocks.{i}") for i in range(3))
        self.head = nn.Linear(48, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, run_block=lambda block, x: block(x)):
        x = self.first(self.embed(tokens)).tanh()
        for block in self.blocks:
            x = run_block(block, x)
        return self.head(x).float().square().mean()


def tokens(seed, device="cpu"):
    return torch.randint(50, (8,), generator=torch.Generator().manual_seed(seed)).to(device)


def assert_passes_saw(masters, recipe, dtype=torch.float32):
    """Every recorded weight is the uncut cast of its master, in the plane of its pass. Clears the record."""
    assert {name for name, _, _ in SEEN} == {
        name for name in masters if name.endswith(("first.weight", "up.weight", "down.weight"))
    }
    for name, phase, weight in SEEN:
        plane = recipe.planes[0 if phase == "forward" else -1]
        oracle.assert_same_bits(weight, oracle.round_trip(masters[name], plane, recipe, dtype))
    SEEN.clear()

"""Seeded weights, recipes and cuts."""

import itertools
import math

import torch

import mxshard as mx

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ELEMENTS = [torch.float8_e4m3fn, torch.float8_e5m2]
PLANES = ("rowwise", "colwise", "square")
ALL_PLANES = mx.Recipe(planes=PLANES)
FOUR_BITS = {
    "nvfp4": mx.NVFP4,
    "mxfp4": mx.MXFP4,
    "nvfp4-square": mx.NVFP4_SQUARE,
    "mxfp4-square-floor": mx.Recipe(("square",), torch.float4_e2m1fn_x2, "floor", torch.bfloat16),
}


def weight(shape, dtype=torch.float32, seed=0, wild=False):
    """Magnitudes vary widely within a block, so that a missed element changes its scale. `wild` adds NaN and Inf."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * torch.exp2(3 * torch.randn(shape, generator=generator) - 6)
    if wild:
        specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 9e-40, 3e38])
        x.view(-1)[torch.randint(x.numel(), (8,), generator=generator)] = specials
    return x.to(dtype)


def random_recipe(rng):
    planes = tuple(rng.sample(PLANES, rng.randint(1, 3)))
    through = rng.choice([None, None, torch.bfloat16, torch.float16])
    return mx.Recipe(planes, rng.choice(ELEMENTS), rng.choice(["up", "floor"]), through)


def random_shape(rng):
    def side(most):
        return rng.choice([rng.randint(1, 40), rng.randint(1, most), 16 * rng.randint(1, most // 16)])

    return (*rng.choice([(), (), (), (2,), (3,), (2, 2)]), side(100), side(320))


def random_intervals(rng, shape, world):
    """(start, stop) for each rank, in any order: cut anywhere, on boundaries, close together, or not at all."""
    total, cuts = math.prod(shape), []
    for _ in range(world - 1):
        step = rng.choice([1, 1, 16, 32, shape[-1], 32 * shape[-1]])
        near = cuts and rng.random() < 0.3
        cuts.append(
            min(cuts[-1] + rng.randint(0, 2 * shape[-1]), total) if near else rng.randint(0, total) // step * step
        )
    intervals = list(itertools.pairwise([0, *sorted(cuts), total]))
    rng.shuffle(intervals)
    return intervals


def even_interval(total, rank, world):
    return total * rank // world, total * (rank + 1) // world


def shard_of(whole, start, stop, device="cpu"):
    return mx.Shard(whole.reshape(-1)[start:stop].clone().to(device), whole.shape, start)


def normal_weight(shape, dtype=torch.float32, seed=0):
    """Like a trained one. Four bits would flush most of `weight`."""
    return (0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def reallocate(tensor, memory, values):
    """Gives `torch.from_numpy(memory)` a new storage at its old address, as an allocator may after it was freed."""
    tensor.share_memory_()  # the old storage moves away, with all views of it
    tensor.data = torch.from_numpy(memory).copy_(values)

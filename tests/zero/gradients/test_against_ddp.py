"""Random training loops give what DistributedDataParallel and the plain optimizers give."""

import contextlib
import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
from ranks import rank_device, run_ranks
from torch import nn
from zero_support import assert_masters_match, batch

import mxshard as mx

OPTIMIZERS = [
    (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    (torch.optim.AdamW, {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}),
]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branches = nn.Linear(64, 64), nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x, branches):
        x = self.trunk(x).tanh() * self.gain
        for index in branches:
            x = x + self.branches[index](x).tanh()
        return x


class Pair(nn.ModuleList):
    """Two models, with an optimizer each. The second one's gain belongs to a third, plain optimizer."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__([Branching(), Branching()])
        self.to(rank_device())

    def forward(self, seed, first=(), second=()):
        return self[1](self[0](batch(seed), first), second).square().mean()

    def params_of(self, index):
        return [param for param in self[index].parameters() if param is not self[1].gain]


class Side:
    """What the loop does alike to the reference and to mxshard."""

    def clear(self, how, set_to_none):
        for each in self.optimizers if how == "optimizers" else self.pair:
            each.zero_grad(set_to_none=set_to_none)

    def clip(self, how, order):
        params = list((self.pair if how == "all" else self.pair[1]).parameters())
        if how == "value":  # torch's function fails if there is no gradient at all
            return nn.utils.clip_grad_value_(params, 0.01) if any(p.grad is not None for p in params) else None
        return nn.utils.clip_grad_norm_(params, 0.05, order, foreach=False if how == "one by one" else None)


class Reference(Side):
    def __init__(self, seed):
        self.pair = Pair(seed)
        self.wrapped = nn.parallel.DistributedDataParallel(self.pair, find_unused_parameters=True)
        self.optimizers = [kind(self.pair.params_of(i), **options) for i, (kind, options) in enumerate(OPTIMIZERS)]
        self.optimizers.append(torch.optim.SGD([self.pair[1].gain], lr=0.1))

    def backward(self, passes):
        """Every rank must synchronize once, so one without a pass contributes zeros."""
        for index, (arguments, _) in enumerate(passes):
            with self.wrapped.no_sync() if index + 1 < len(passes) else contextlib.nullcontext():
                self.wrapped(*arguments).backward()
        if not passes:
            (0 * self.wrapped(0)).backward()


class Sharded(Side):
    def __init__(self, seed, bucket_size):
        self.pair = Pair(seed)
        self.optimizers = [
            mx.ZeroOptimizer(
                self.pair[i], kind, None, params=self.pair.params_of(i), bucket_size=bucket_size, **options
            )
            for i, (kind, options) in enumerate(OPTIMIZERS)
        ]
        self.optimizers.append(torch.optim.SGD([self.pair[1].gain], lr=0.1))

    def backward(self, passes):
        for index, (arguments, is_quiet) in enumerate(passes):
            with contextlib.ExitStack() as stack:
                for optimizer in self.optimizers[:2] if is_quiet and index + 1 < len(passes) else ():
                    stack.enter_context(optimizer.no_sync())
                self.pair(*arguments).backward()

    def resumed(self, seed, bucket_size):
        """A new model from another seed, with other buckets, loaded from this one's state."""
        other = Sharded(seed, bucket_size)
        for old, new in zip(self.optimizers[:2], other.optimizers, strict=False):
            torch.save(old.state_dict(), file := io.BytesIO())
            new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            old.remove()
        return other


def draw_passes(rng, least):
    """This rank's backward passes. Every rank draws those of all, and at least one rank has a pass."""
    counts = [rng.choice([least, 1, 1, 2, 3]) for _ in range(dist.get_world_size())]
    counts[rng.randrange(len(counts))] = rng.randint(1, 2)

    def draw():
        branches = [[index for index in range(2) if rng.random() < 0.4] for _ in range(2)]
        return (rng.randrange(10**6), *branches), rng.random() < 0.5

    return [[draw() for _ in range(count)] for count in counts][dist.get_rank()]


def one_loop(seed):
    rng, sizes = random.Random(seed), [100, 5000, 10**6]
    reference, sharded = Reference(seed), Sharded(seed, rng.choice(sizes))
    for step in range(8):
        note = f"seed {seed}, step {step}:"
        if rng.random() < 0.3:  # gradients that are thrown away, as a discriminator's are
            passes, clearing = draw_passes(rng, 1), (rng.choice(["optimizers", "models"]), rng.random() < 0.6)
            for side in (reference, sharded):
                side.backward(passes)
                side.clear(*clearing)
        passes = draw_passes(rng, 0)
        clipping = rng.choice([None, "all", "second", "one by one", "value"]), rng.choice([2, 2, 1, 3, math.inf])
        clips_itself, order = rng.random() < 0.3, rng.sample(range(3), 3)
        clearing = rng.choice(["optimizers", "models"]), rng.random() < 0.7
        resumes, norms = rng.random() < 0.15, []
        for side in (reference, sharded):
            side.backward(passes)
            dist.all_reduce(total := torch.ones(1, device=rank_device()))
            assert total.item() == dist.get_world_size()
            if clips_itself and side is sharded:
                side.optimizers[0].clip_grad_norm_(0.1)
            elif clips_itself:
                nn.utils.clip_grad_norm_(side.pair.params_of(0), 0.1)
            # A rank without a pass leaves clipping to its peers if earlier calls have left it some gradients.
            takes_part = passes or side is reference or all(param.grad is None for param in side.pair.parameters())
            norms.append(side.clip(*clipping) if clipping[0] and takes_part else None)
            for index in order:
                side.optimizers[index].step()
            side.clear(clearing[0], clearing[1] or resumes)
        if passes and norms[0] is not None:
            torch.testing.assert_close(norms[1], norms[0], rtol=1e-4, atol=0, msg=f"{note} {norms}")
        if resumes:
            sharded = sharded.resumed(seed + 1000, rng.choice(sizes))
        for optimizer, model, expected in zip(sharded.optimizers, sharded.pair, reference.pair, strict=False):
            assert_masters_match(optimizer, expected, note)
            torch.testing.assert_close(copy.deepcopy(model).state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    for optimizer in sharded.optimizers[:2]:
        optimizer.remove()


def loops(seeds):
    for seed in seeds:
        one_loop(seed)


@pytest.mark.parametrize(
    ("world", "seeds", "backend"),
    [
        pytest.param(2, range(12), "gloo", marks=pytest.mark.slow),
        (3, range(12, 16), "gloo"),
        pytest.param(2, range(12), "nccl", marks=pytest.mark.gpu),
        pytest.param(3, range(12, 16), "nccl", marks=pytest.mark.gpu),
    ],
)
def test_random_loops_match_ddp(world, seeds, backend):
    # Ranks that share a GPU take milliseconds for each collective.
    run_ranks(world, loops, seeds if backend == "gloo" else seeds[::4], backend=backend, timeout=120)

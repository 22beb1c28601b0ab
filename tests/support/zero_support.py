"""Shared by the tests of ZeroOptimizer."""

import time

import torch
import torch.distributed as dist
from ranks import rank_device
from torch import nn


def wait_for_all_ranks(name):
    """A barrier that is no collective. Inside a backward pass, it makes sure that the ranks' passes coincide."""
    store = dist.group.WORLD.get_group_store()
    store.add(name, 1)
    while store.add(name, 0) < dist.get_world_size():
        time.sleep(0.002)


def layers(count=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(count))).to(rank_device())


def batch(seed):
    return torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)).to(rank_device())


def assert_masters_match(optimizer, reference, note=""):
    expected = {name: value.cpu() for name, value in reference.state_dict().items()}
    torch.testing.assert_close(optimizer.full_state_dict(), expected, rtol=1e-4, atol=1e-5, msg=lambda m: f"{note} {m}")


def run_all(*bodies):
    """Starting ranks costs more than most bodies do, so several share them."""
    for body in bodies:
        body()

"""gradients="mxfp8" under ZeroOptimizer, on real ranks."""

import math

import oracle
import oracle_reduction
import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from zero_support import wait_for_all_ranks

import mxshard as mx

SHAPES = {"ragged": (37, 45), "bias": (50,), "whole": (48, 64)}


def given(name, rank, step):
    generator = torch.Generator().manual_seed(len(name) + 10 * rank + 100 * step)
    return torch.randint(-120, 121, SHAPES[name], generator=generator).float()


def build(**options):
    """After a step of SGD from zero, the masters are minus the gradients. Each parameter has a bucket of its own."""
    model = nn.ParameterDict({name: torch.zeros(shape, device=rank_device()) for name, shape in SHAPES.items()})
    options |= {"select": lambda _, param: param.dim() > 1, "bucket_size": 1, "lr": 1.0}
    return model, mx.ZeroOptimizer(model, torch.optim.SGD, **{"gradients": "mxfp8"} | options)


def backward(model, step, names=SHAPES, together=None):
    first, *others = ((model[name] * given(name, dist.get_rank(), step).to(rank_device())).sum() for name in names)
    loss = first + sum(others)
    if together:  # once the pass has begun, and before the last gradient
        first.register_hook(lambda _: wait_for_all_ranks(together))
    loss.backward()


def averaged(gradients, node_size):
    world = len(gradients)
    if gradients[0].dim() == 1:
        return sum(gradients) / world
    rows = [nn.functional.pad(each.flatten(), (0, -each.numel() % (32 * world))).view(world, -1) for each in gradients]
    shares = [oracle_reduction.reduced([each[owner] for each in rows], owner, node_size) for owner in range(world)]
    return (torch.cat(shares)[: gradients[0].numel()] / world).view_as(gradients[0])


def assert_step(optimizer, gradient_on, node_size):
    optimizer.step()
    optimizer.zero_grad()
    masters = optimizer.full_state_dict()
    for name, master in masters.items():
        gradients = [gradient_on(name, rank) for rank in range(dist.get_world_size())]
        oracle.assert_same_bits(0 - master, averaged(gradients, node_size) + 0)
    optimizer.load_full_state_dict({name: torch.zeros_like(master) for name, master in masters.items()})


def steps(node_size):
    model, optimizer = build(ranks_per_node=node_size)
    for step in range(3):
        backward(model, step, together=f"{node_size}/{step}")
        # From the second step on, gradients leave during the backward pass.
        assert bool(optimizer._gradients.shares.sent) == bool(step)
        assert_step(optimizer, lambda name, rank, step=step: given(name, rank, step), node_size)

    with optimizer.no_sync():
        backward(model, 0)
    backward(model, 1)
    assert_step(optimizer, lambda name, rank: given(name, rank, 0) + given(name, rank, 1), node_size)

    backward(model, 0, ["bias", "whole"] if dist.get_rank() else SHAPES)
    assert_step(optimizer, lambda name, rank: given(name, rank, 0) * (name != "ragged" or not rank), node_size)

    (model["whole"].sum() * (math.nan if dist.get_rank() == 1 else 1)).backward()
    with pytest.warns(UserWarning, match="skipped a step"):
        optimizer.step()
    report = optimizer.report()
    assert report.gradient_bytes / report.plain_gradient_bytes == pytest.approx(
        0.26 * (1.5 if node_size > 1 else 1), 0.03
    )
    with pytest.raises(ValueError, match='gradients="mxfp8" needs cast weights'):
        build(recipe=None)


def one_hop_and_two():
    steps(1)
    steps(2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_cast_weights_get_the_oracles_gradients_and_others_exact_ones(backend):
    run_ranks(4, one_hop_and_two, backend=backend)

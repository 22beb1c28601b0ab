"""Every rank starts all collectives, ours and the caller's, in one order. NCCL can deadlock on anything less."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from torch.utils.checkpoint import checkpoint
from traffic import Traffic
from zero_support import assert_masters_match, batch, layers, run_all, wait_for_all_ranks

import mxshard as mx
from mxshard.runtime import waiting


def all_reduce_and_wait(group=None):
    dist.all_reduce(total := torch.ones(3, device=rank_device()), group=group)
    assert total.tolist() == [dist.get_world_size(group)] * 3


def train(loss_of, models=1, group=None, same_order=True, after_backward=lambda: None):
    """Four steps against one process. `loss_of(models, step, rank, is_real)` is None for a rank without a pass."""
    ours, rank, world = [layers(4, seed) for seed in range(models)], dist.get_rank(group), dist.get_world_size(group)
    twins = copy.deepcopy(ours)
    optimizers = [mx.ZeroOptimizer(each, torch.optim.SGD, None, None, group, bucket_size=4000, lr=0.1) for each in ours]
    plain = torch.optim.SGD([param for twin in twins for param in twin.parameters()], lr=0.1)
    early, order = [], []
    for step in range(4):
        with Traffic() as traffic:
            if (loss := loss_of(ours, step, rank, True)) is not None:
                loss.backward()
            early.append(len(traffic.of("reduce_scatter")))
            after_backward()
            for optimizer in optimizers:
                optimizer.step()
        order += map(tuple, traffic.calls)
        for each in range(world):
            if (loss := loss_of(twins, step, each, False)) is not None:
                (loss / world).backward()
        plain.step()
        plain.zero_grad()
    dist.all_gather_object(orders := [None] * world, order, group)
    assert not same_order or orders == [order] * world
    for optimizer, twin in zip(optimizers, twins, strict=True):
        assert_masters_match(optimizer, twin)
        optimizer.remove()
    return early


def forward(model, x, name=None, skip=False, in_backward=None):
    """With a `name`, the ranks wait for each other once the backward pass has begun."""
    hidden = model[0](x)
    if name:
        hidden.register_hook(lambda _: wait_for_all_ranks(name))
    hidden = model[1](hidden)
    if in_backward:
        hidden.register_hook(lambda _: in_backward())
    hidden = model[2](hidden)
    return hidden if skip else model[3](hidden)


def an_ordinary_loop_overlaps_from_its_second_step():
    def loss_of(models, step, rank, is_real):
        return forward(models[0], batch(rank), is_real and f"ordinary {step}", skip=rank == step % 2).square().mean()

    assert train(loss_of, after_backward=all_reduce_and_wait) == [0, 4, 4, 4]


def a_first_gradient_inside_a_reentrant_checkpoint_is_sent_once():
    def loss_of(models, step, rank, is_real):
        hidden = models[0][0](batch(rank))
        if is_real:
            hidden.register_hook(lambda _: wait_for_all_ranks(f"reentrant {step}"))
        return checkpoint(models[0][1:], hidden, use_reentrant=True).square().mean()

    with Traffic() as traffic:
        assert train(loss_of) == [0, 4, 4, 4]
    assert len(traffic.of("reduce_scatter")) == 16


def two_models_in_one_pass():
    def loss_of(models, step, rank, is_real):
        hidden = forward(models[0], batch(rank), is_real and f"two {step}")
        return forward(models[1], hidden, skip=rank == 1 and step > 1).square().mean()

    assert train(loss_of, models=2) == [0, 4, 4, 4]


def a_collective_in_the_backward_pass(first_step=0):
    def loss_of(models, step, rank, is_real):
        collective = all_reduce_and_wait if is_real and step >= first_step else None
        if collective and first_step:  # a layer that is turned on late, and communicates in both directions
            collective()
        return forward(models[0], batch(rank), skip=rank == 1 and step > 1, in_backward=collective).square().mean()

    assert train(loss_of)[2:] == [0, 0]


def a_collective_that_begins_later():
    a_collective_in_the_backward_pass(first_step=2)


def a_rank_skips_its_pass_and_the_loss_is_reduced():
    def loss_of(models, step, rank, is_real):
        return None if (step, rank) in [(0, 0), (2, 1)] else forward(models[0], batch(rank)).square().mean()

    assert train(loss_of, after_backward=all_reduce_and_wait)[2] == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_ranks_start_collectives_in_one_order(backend):
    bodies = (
        an_ordinary_loop_overlaps_from_its_second_step,
        a_first_gradient_inside_a_reentrant_checkpoint_is_sent_once,
        two_models_in_one_pass,
        a_collective_in_the_backward_pass,
        a_collective_that_begins_later,
        a_rank_skips_its_pass_and_the_loss_is_reduced,
    )
    run_ranks(2, run_all, *bodies, backend=backend, timeout=90)


def an_unforeseen_collective():
    def loss_of(models, step, rank, is_real):
        collective = all_reduce_and_wait if is_real and step == 2 else None
        return forward(models[0], batch(rank), skip=rank == 1, in_backward=collective).square().mean()

    assert train(loss_of, same_order=False)[3] == 0


def test_an_unforeseen_collective_is_not_matched_with_ours():
    run_ranks(2, an_unforeseen_collective, timeout=90)


def a_lone_reader_says_why_it_waits():
    waiting.PATIENCE, store = 0.2, dist.group.WORLD.get_group_store()
    warnings.showwarning = lambda message, *_: store.set("warned", str(message))
    optimizer = mx.ZeroOptimizer(model := layers(), torch.optim.SGD)
    model(batch(0)).sum().backward()
    if dist.get_rank() == 0:
        model[0].weight.grad.norm()
    assert b"reading or clipping param.grad" in store.get("warned")  # rank 1 stays here until rank 0 has warned
    optimizer.step()


def test_a_lone_reader_says_why_it_waits():
    run_ranks(2, a_lone_reader_says_why_it_waits, timeout=90)


def on_a_subgroup():
    dist.new_group([0, 1])  # the subgroup's ranks now belong to different numbers of groups
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        train(lambda models, step, rank, _: forward(models[0], batch(rank + step)).square().mean(), group=group)
    all_reduce_and_wait(dist.new_group())


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_a_subgroups_ranks_take_part(backend):
    run_ranks(3, on_a_subgroup, backend=backend, timeout=90)

"""One seam exchange in a step, and never a stale scale."""

import probes
import pytest
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from sharding import masters_of, shard
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from traffic import Traffic

import mxshard as mx
from mxshard.fsdp import passes


def enabled():
    model = shard(probes.Model(), reshard_after_forward=True)
    return model, mx.enable_fsdp(model), probes.tokens(dist.get_rank(), rank_device())


def exchanges_in(action):
    with Traffic() as traffic:
        action()
    return len([call for call in traffic.of("allreduce") if call.dtype == torch.uint8])


def grow(module):
    for param in module.parameters():
        param.data.to_local().mul_(3)


def shrink(param):
    param.data.to_local().mul_(0.3)


def assert_saw_the_masters(model, masters=None):
    probes.assert_passes_saw(masters or masters_of(model), mx.SQUARE)


def foreseen_changes():
    model, handle, tokens = enabled()
    for reentrant in (None, False, True):

        def run(block, x, reentrant=reentrant):
            return block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)

        assert exchanges_in(lambda run=run: model(tokens, run).backward()) == 1
        assert_saw_the_masters(model)
        grow(model)

    # A pipeline stage: two forward passes, and a step before each backward pass.
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.7, foreach=True)
    losses = [model(tokens), model(tokens)]
    for loss in losses:
        probes.SEEN.clear()
        optimizer.step()
        masters = masters_of(model)
        assert exchanges_in(loss.backward) == 1
        assert_saw_the_masters(model, masters)

    # Blocks without their root, and a gather outside any pass.
    with torch.no_grad():
        model(tokens)
        probes.SEEN.clear()
        grow(model)
        for block in model.blocks:
            block(torch.ones(1, 48, device=rank_device()))
        grow(model.first)
        model.unshard()
        model.first(torch.ones(1, 48, device=rank_device()))
        model.reshard()
    assert_saw_the_masters(model)

    # An optimizer that steps inside the backward pass.
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(shrink)
    for most in (2, 1):  # the forward passes above make FSDP2 prefetch once in vain
        masters = masters_of(model)
        assert 1 <= exchanges_in(lambda: model(tokens).backward()) <= most
        assert_saw_the_masters(model, masters)
    assert not any(cast.exchanges_at_every_gather for cast in handle._passes._casts)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_makes_one_exchange_and_changes_between_passes_make_another(backend):
    run_ranks(3, foreseen_changes, backend=backend)


def change_inside_a_pass(model, tokens):
    """One rank changes a block's masters while the forward pass is on its way to it."""

    def run(block, x):
        if block is model.blocks[2] and dist.get_rank() == 1:
            grow(block)
            if x.is_cuda:
                torch.cuda.synchronize()  # FSDP2 gathers on streams of its own
        return block(x)

    loss = model(tokens, run)
    loss.backward()
    return loss


def unforeseen_changes():
    model, _, tokens = enabled()
    with pytest.warns(UserWarning, match="exchanged at every gather"):
        change_inside_a_pass(model, tokens)
    for _ in range(3):
        assert_saw_the_masters(model)
        change_inside_a_pass(model, tokens)

    # A change that is too small to move a scale is noticed too, before it has grown.
    model, _, tokens = enabled()
    loss = model(tokens)
    model.blocks[1].down.weight.data.to_local().mul_(1 + 2**-20)
    if loss.is_cuda:
        torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="exchanged at every gather"):
        loss.backward()

    # Blocks that are their own roots each have their first passes.
    passes._WAITING_DEVICES.clear()
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    blocks = nn.Sequential(*(fully_shard(nn.Linear(40, 40), mesh=mesh, reshard_after_forward=True) for _ in range(3)))
    mx.enable_fsdp(blocks)
    loss = blocks(torch.ones(40, device=rank_device())).sum()
    grow(blocks[2])
    if loss.is_cuda:
        torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="exchanged at every gather"):
        loss.backward()

    # After its first passes, a GPU's host no longer waits to learn of such a change.
    model, handle, tokens = enabled()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(tokens).backward()
    assert change_inside_a_pass(model, tokens).isnan()
    with pytest.raises(RuntimeError, match="call exchange_at_every_gather"):
        optimizer.step()
    loss = model(tokens)
    grow(model.blocks[0])  # the last that the backward pass gathers
    if loss.is_cuda:
        torch.cuda.synchronize()
    loss.backward()
    with pytest.raises(RuntimeError, match="call exchange_at_every_gather"):
        optimizer.step()
    probes.SEEN.clear()
    handle.exchange_at_every_gather()
    assert change_inside_a_pass(model, tokens).isfinite()
    assert_saw_the_masters(model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_change_inside_a_pass_is_followed_or_raises_before_the_step(backend):
    run_ranks(3, unforeseen_changes, backend=backend)


def a_bad_master(good_steps):
    passes._WAITING_DEVICES.clear()
    model = shard(nn.Sequential(nn.Linear(40, 40), nn.Linear(40, 40)))
    mx.enable_fsdp(model)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match=r"ranks \[1\] of the shard group could not cast") as raised:
        for step in range(good_steps + 1):
            if step == good_steps and dist.get_rank() == 1:
                model[1].weight._local_tensor = model[1].weight._local_tensor.T.contiguous().T
            model(torch.ones(40, device=rank_device())).sum().backward()
            optimizer.step()
    assert ("1.weight is not contiguous" in str(raised.value)) == (dist.get_rank() == 1)
    assert model[0].weight.isfinite().all()


@pytest.mark.parametrize("good_steps", [1, 3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_master_on_one_rank_raises_on_all(backend, good_steps):
    run_ranks(2, a_bad_master, good_steps, backend=backend)

"""Casting with the optimizer step: FusedAdamW and cast_after_step."""

import copy

import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks

import mxshard as mx
from mxshard.runtime import dispatch

SHAPES = [(64, 96), (2, 33, 50), (40, 64)]


def assert_cast_of(caster, masters):
    for result, master in zip(caster.gather(), masters, strict=True):
        oracle.assert_exact(result, master, caster.recipe)


@pytest.mark.parametrize("options", [{}, {"maximize": True, "eps": 0.0, "betas": (0.5, 0.9), "weight_decay": 0.3}])
@pytest.mark.parametrize("exchange", ["seams", "grids"])
def test_masters_match_torch_and_bytes_are_their_cast(device, exchange, options):
    ours = [torch.nn.Parameter(samples.weight(shape).to(device)) for shape in [*SHAPES, (7,)]]
    theirs = copy.deepcopy(ours)
    caster = mx.ShardCaster([mx.Shard(p, p.shape) for p in ours[:3]], samples.ALL_PLANES, exchange=exchange)

    def groups(params):
        return [{"params": params[:1], "lr": 0.1}, {"params": params[1:]}]

    fused, plain = mx.FusedAdamW(groups(ours), caster, **options), torch.optim.AdamW(groups(theirs), **options)
    for step in range(3):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if index == step else samples.weight(a.shape, seed=step + 1).to(device)
        for optimizer in (fused, plain):
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
        torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-7)
        torch.testing.assert_close(fused.state_dict()["state"], plain.state_dict()["state"], rtol=2e-6, atol=1e-7)
        assert_cast_of(caster, ours[:3])
        fused.load_state_dict(copy.deepcopy(fused.state_dict()))


def one_flat_buffer(fused):
    """Each rank's parameter is a third of a flat buffer, which has a vector between the weights."""
    dispatch.TRITON_DEVICES.add("cpu")
    rank, device, sizes = dist.get_rank(), rank_device(), [6144, 13, 3300, 2560]
    whole = samples.weight((sum(sizes),))
    start, stop = samples.even_interval(len(whole), rank, 3)
    own, shards, at = torch.nn.Parameter(whole[start:stop].to(device, copy=True)), [], 0
    for size, shape in zip(sizes, [SHAPES[0], None, *SHAPES[1:]], strict=True):
        if shape:
            shards.append(
                mx.Shard(own.detach()[max(at - start, 0) : max(at + size - start, 0)], shape, max(start - at, 0))
            )
        at += size
    caster = mx.ShardCaster(shards, mx.SQUARE)
    optimizer = mx.FusedAdamW([own], caster, lr=0.1) if fused else torch.optim.AdamW([own], lr=0.1)
    handle = None if fused else mx.cast_after_step(optimizer, caster)
    plain = torch.optim.AdamW([whole], lr=0.1)
    for step in range(2):
        whole.grad = samples.weight(whole.shape, seed=step + 1)
        own.grad = whole.grad[start:stop].to(device, copy=True)
        optimizer.step()
        plain.step()
        dist.all_gather_object(pieces := [None] * 3, own.detach().cpu())
        torch.testing.assert_close(torch.cat(pieces), whole, rtol=2e-6, atol=1e-6)
        first, _, *others = torch.cat(pieces).split(sizes)
        masters = [flat.view(shape) for flat, shape in zip([first, *others], SHAPES, strict=True)]
        assert_cast_of(caster, masters)
    if handle:
        handle.remove()
        optimizer.step()
        assert_cast_of(caster, masters)


@pytest.mark.parametrize("fused", [True, False], ids=["FusedAdamW", "cast_after_step"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_flat_buffer_across_ranks(backend, fused):
    if backend == "gloo" and torch.cuda.is_available():
        pytest.skip("runs the kernels under the interpreter")
    run_ranks(3, one_flat_buffer, fused, backend=backend)


def test_bad_input(kernel_device):
    master = torch.nn.Parameter(torch.ones(32, 32, device=kernel_device))
    caster = mx.ShardCaster([mx.Shard(master, (32, 32))])
    with pytest.raises(TypeError, match="use FP32"):
        mx.FusedAdamW([master], mx.ShardCaster([mx.Shard(master.bfloat16(), (32, 32))]))
    with pytest.raises(TypeError, match="caster must be"):
        mx.FusedAdamW([master], 1e-3)
    with pytest.raises(TypeError, match="optimizer must be"):
        mx.cast_after_step(caster, caster)

    optimizer = mx.FusedAdamW([master], caster)
    master.grad = torch.ones_like(master).T
    with pytest.raises(ValueError, match="grad of parameter 0 of group 0 is not contiguous"):
        optimizer.step()
    master.grad = torch.ones_like(master)
    with pytest.raises(ValueError, match="overlaps another"):
        mx.FusedAdamW([master], mx.ShardCaster([mx.Shard(master, (32, 32))] * 2)).step()
    assert (master == 1).all() and not optimizer.state


def test_a_compiled_step_leaves_the_cast_eager():
    master, graphs = torch.nn.Parameter(samples.weight((40, 64))), []
    optimizer, caster = torch.optim.SGD([master], lr=0.1), mx.ShardCaster([mx.Shard(master, master.shape)])
    mx.cast_after_step(optimizer, caster)
    master.grad = torch.ones_like(master)
    torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert_cast_of(caster, [master])
    assert not any("uint8" in graph.code for graph in graphs)

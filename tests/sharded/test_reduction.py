"""The MXFP8 reduce-scatter: its two kernels, and the whole on real ranks."""

import math
import random
import socket

import oracle
import oracle_reduction
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import BACKENDS, rank_device, run_ranks
from traffic import Traffic

import mxshard as mx
from mxshard.sharded.gradient_packets import PartLayout, Piece, cast_parts, sum_parts

SUM, AVG = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def gradient(shape, dtype, seed):
    """Its magnitudes differ widely from element to element."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(2).exp()).to(dtype)


def one_hop(inputs, owner, layout, out, factor=1.0, divisor=1.0):
    """`inputs` holds each rank's [peers, kept, length]."""
    others = [rank for rank in range(len(inputs)) if rank != owner]
    packets = torch.stack([cast_parts(inputs[rank], rank, layout)[owner - (owner > rank)] for rank in others])
    sum_parts(inputs[owner], owner, packets, layout, out, factor, divisor)


@pytest.mark.parametrize("seed", range(9))
def test_random_parts_are_cast_and_summed_as_defined(device, seed):
    rng, dtype, unit = random.Random(seed), samples.DTYPES[seed % 3], (1, 16, 32)[seed // 3]
    lengths = [unit * rng.choice([0, 1, 5, 70, 4500 // unit]) for _ in range(3)] + [3 * unit]
    pieces = [Piece(length, rng.random() < 0.7) for length in lengths[:-1]] + [Piece(lengths[-1], True)]
    layout, peers, kept = PartLayout(pieces), rng.randint(2, 3), rng.randint(1, 2)
    owner, is_cast = rng.randrange(peers), torch.tensor([p.is_cast for p in pieces for _ in range(p.length)])
    inputs = [gradient((kept, peers, layout.length), dtype, rank).to(device).transpose(0, 1) for rank in range(peers)]
    out = torch.full((kept, layout.length), 7, dtype=rng.choice([dtype, torch.float32]), device=device)
    one_hop(inputs, owner, layout, out, 0.3, 3.0)
    for part in range(kept):
        expected = oracle_reduction.reduced([each[owner, part] for each in inputs], owner, 1, lengths, 0.3, 3)
        oracle.assert_same_bits(out[part], torch.where(is_cast, expected, 7).to(out.dtype))


@pytest.mark.parametrize("owner", range(3))
def test_extreme_values(device, owner):
    largest = torch.finfo(torch.float32).max
    inputs = torch.ones(3, 3, 1, 8, 32)
    for block, value in enumerate([math.nan, math.inf, -math.inf, largest]):
        inputs[1, :, 0, block, 5] = value
    inputs[0, :, 0, 3, 5] = -largest / 2
    inputs[..., 4, :], inputs[..., 5, :], inputs[..., 6, :] = 0, -1e-42, 3e-38
    inputs, out = inputs.flatten(3).to(device), torch.empty(1, 256, device=device)
    one_hop(inputs, owner, PartLayout([Piece(256, True)]), out)
    oracle.assert_same_bits(out[0], oracle_reduction.reduced(list(inputs[:, owner, 0]), owner))
    assert not out.view(8, 32)[:3, 5].isfinite().any()


@pytest.mark.gpu
@pytest.mark.large
def test_parts_that_lie_beyond_two_to_the_31():
    length = 2**30 + 4096
    parts, layout = torch.zeros(3, 1, length, dtype=torch.bfloat16, device="cuda"), PartLayout([Piece(length, True)])
    parts[:, 0, -64:] = gradient((3, 64), torch.bfloat16, 0)
    expected = oracle_reduction.reduced(list(parts[:, 0, -64:]), 2)
    sum_parts(parts, 2, cast_parts(parts, 2, layout), layout, parts[2], 1.0, 1.0)
    oracle.assert_same_bits(parts[2, 0, -64:], expected.bfloat16())


def check_reduction(length, dtype, op, node_size, group=None, **options):
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    inputs = [gradient((ranks, length), dtype, seed) for seed in range(ranks)]
    if length > 100:
        inputs[-1][0, 40], inputs[0][-1, 99] = math.nan, math.inf
    parts, divisor = [each[rank] for each in inputs], ranks if op == AVG else 1
    expected = oracle_reduction.reduced(parts, rank, node_size, divisor=divisor).to(dtype)
    whole = inputs[rank].to(rank_device(), copy=True)
    for out in (whole.new_empty(length), whole[rank]):
        oracle.assert_same_bits(whole, inputs[rank])
        with Traffic() as traffic:
            mx.reduce_scatter(out, whole.view(-1), op, group, **options)
        oracle.assert_same_bits(out, expected)
    assert all(call.dtype == torch.uint8 for call in traffic.calls)
    return [call.nbytes for call in traffic.calls]


def reductions():
    world = dist.get_world_size()
    for index, length in enumerate([0, 1, 33, 1000, 9216]):
        check_reduction(length, samples.DTYPES[index % 3], (SUM, AVG)[index % 2], 1)
    assert check_reduction(1024, torch.float32, AVG, 1, ranks_per_node=1, check=False) == [(world - 1) * 1056]
    if world > 3:
        for index, length in enumerate([1, 1000]):
            check_reduction(length, samples.DTYPES[index], (SUM, AVG)[index], 2, ranks_per_node=2)
        sizes = check_reduction(1024, torch.float32, SUM, world // 2, ranks_per_node=world // 2)
        assert sizes == [(world - 2) * 1056, 1056] or dist.get_backend() == "nccl"  # which gathers, between two


@pytest.mark.parametrize(
    ("world", "backend"), [(3, "gloo"), (6, "gloo"), pytest.param(4, "nccl", marks=pytest.mark.gpu)]
)
def test_the_result_is_the_oracles(world, backend):
    run_ranks(world, reductions, backend=backend)


def on_hosts():
    rank, out, whole = dist.get_rank(), torch.zeros(8), torch.ones(32)
    socket.gethostname = lambda: "aabb"[rank]
    assert len(check_reduction(200, torch.float32, AVG, 2)) == 2
    assert len(check_reduction(200, torch.float32, AVG, 1, ranks_per_node=4)) == 1
    across = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    check_reduction(200, torch.float32, SUM, 1, across, ranks_per_node=2)
    for hosts, message in [("aaab", "a has 3 and b has 1"), ("abab", "take turns")]:
        socket.gethostname = lambda hosts=hosts: hosts[rank]
        with pytest.raises(ValueError, match=f"{message}.*ranks_per_node"):
            mx.reduce_scatter(out, whole, group=dist.new_group())
    with pytest.raises(ValueError, match="node 0 has 3 and node 1 has 1"):
        mx.reduce_scatter(out, whole, ranks_per_node=3)


def test_nodes_are_found_from_the_hosts():
    run_ranks(4, on_hosts)


def bad_calls():
    out, whole = torch.zeros(8, device=rank_device()), torch.ones(16, device=rank_device())
    for bad, message in [
        ({"input": whole[:15]}, "input has 15 elements"),
        ({"input": whole.double()}, "input has dtype"),
        ({"output": whole[::2]}, "output is not contiguous"),
        ({"output": whole[4:12]}, "output overlaps"),
        ({"output": out[:4], "input": whole[:8]}, "ranks disagree"),
        ({"op": AVG}, "ranks disagree"),
        ({"op": dist.ReduceOp.MAX}, "op must be"),
        ({"op": "sum"}, "op must be"),
        ({"ranks_per_node": 0}, "ranks_per_node must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mx.reduce_scatter(**{"output": out, "input": whole} | (bad if dist.get_rank() else {}))
    assert not out.any()
    mx.reduce_scatter(out, whole)
    assert out.eq(2).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_ranks_mistake_raises_on_all(backend):
    run_ranks(2, bad_calls, backend=backend)


def test_one_process_keeps_its_own_values(device):
    whole = gradient((70,), torch.float32, 0).to(device)
    mx.reduce_scatter(out := torch.empty_like(whole), whole, AVG)
    assert torch.equal(out, whole)

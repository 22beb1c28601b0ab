"""Seeded random weights, chunked along any dimension: cast under one seam exchange, and unpacked. Ranks take turns."""

import random

import numpy as np
import oracle
import oracle_products
import pytest
import samples
import torch
from turns import Turn

import mxshard as mx
from mxshard.formats.chunks import Chunks
from mxshard.sharded.exchange import STALE_SEAMS
from mxshard.sharded.packet import pack_evenly
from mxshard.sharded.pipeline import MasterLayout, Pipeline
from mxshard.sharded.unpack import Unpacker


class Rank:
    def __init__(self, rank, weights, packing, recipe, device):
        self.masters, layouts, ranks = [], [], packing.places[0].chunks.ranks
        for weight, (chunks, *_) in zip(weights, packing.places, strict=True):
            if rank < len(pieces := weight.chunk(ranks, chunks.dim)):
                self.masters.append(pieces[rank].contiguous().to(device, copy=True))
                layouts.append(MasterLayout("", pieces[rank].numel(), chunks.parts))
        comm = Turn(rank, {"declared": range(ranks)})
        self.pipeline = Pipeline(*packing.own(rank), recipe, "seams", comm, device, layouts)
        scratch = torch.empty(packing.scales_end, dtype=torch.uint8, device=device)
        self.pipeline.measure_seams(self.masters, scratch)


def packets_of(ranks, packing):
    agreed = torch.stack([rank.pipeline.exchange.buffer for rank in ranks]).amax(0)
    packets = agreed.new_full((len(ranks), packing.size + 128), 0xFF, dtype=torch.uint8)
    for rank, packet in zip(ranks, packets, strict=True):
        rank.pipeline.cast_with_seams(rank.masters, packet, agreed, may_be_stale=True)
    return packets


def random_chunks(rng, world):
    shape = samples.random_shape(rng)
    dim = rng.randrange(len(shape))
    if dim == len(shape) - 1:
        shape = (*shape[:-1], 32 * rng.randint(1, 2) * world - rng.choice([0, rng.randrange(world)]))
    return Chunks.of(shape, dim, world)


@pytest.mark.parametrize("recipe", samples.FOUR_BITS.values(), ids=samples.FOUR_BITS)
def test_chunks_of_four_bits(recipe, device):
    """The last chunks hold whole bands, which have a variant of their own."""
    rng = random.Random(len(str(recipe)))
    for chunks in ([random_chunks(rng, 3) for _ in range(3)], [Chunks((2, 96, 272), 1, 3), Chunks((160, 48), 0, 3)]):
        weights = [samples.weight(each.shape, seed=seed) for seed, each in enumerate(chunks)]
        packing = pack_evenly(chunks, recipe.formats)
        packets = packets_of([Rank(rank, weights, packing, recipe, device) for rank in range(3)], packing)
        assert not packets[:, 0].any()
        unpacker = Unpacker(packing.places, torch.bfloat16, device)
        unpacker(packets, recipe, out := packets.new_empty(unpacker.size, dtype=torch.bfloat16))
        for weight, slot in zip(weights, unpacker.slots, strict=True):
            expected = oracle.round_trip(weight, *recipe.planes, recipe, torch.bfloat16)
            oracle.assert_same_bits(out[slot.elements :][: weight.numel()].view(weight.shape), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_chunks(seed, device):
    rng = random.Random(seed)
    plane, world = ("rowwise", "colwise", "square", "square")[seed % 4], rng.randint(1, 5)
    recipe = mx.Recipe((plane,), samples.ELEMENTS[seed == 3])
    chunks = [random_chunks(rng, world) for _ in range(3)]
    weights = [samples.weight(each.shape, seed=seed, wild=rng.random() < 0.3) for each in chunks]
    packing = pack_evenly(chunks, recipe.formats)
    packets = packets_of([Rank(rank, weights, packing, recipe, device) for rank in range(world)], packing)
    assert not packets[:, 0].any()

    for dtype in [samples.DTYPES[seed % 3]] + [torch.uint8] * (plane == "square"):
        unpacker = Unpacker(packing.places, dtype, device)
        out = torch.full((unpacker.size,), 255, dtype=dtype, device=device)
        unpacker(packets, recipe, out)
        for weight, slot in zip(weights, unpacker.slots, strict=True):
            elements = out[slot.elements :][: weight.numel()].view(weight.shape)
            if dtype != torch.uint8:
                oracle.assert_same_bits(elements, oracle.round_trip(weight, plane, recipe, dtype))
                continue
            data, scales = oracle.quantize(weight, plane, recipe)
            np.testing.assert_array_equal(oracle.raw(elements), data)
            np.testing.assert_array_equal(oracle.raw(out[slot.scales :][: scales.size]), scales.ravel())


@pytest.mark.parametrize("seed", range(6))
def test_weights_leave_the_gather_ready_for_their_products(seed, device):
    rng, dtype = random.Random(seed), (torch.uint8, torch.bfloat16, torch.float32)[seed % 3]
    world, pair = rng.randint(1, 5), (32 * rng.randint(1, 4), 16 * rng.randint(2, 20))
    shapes = [pair, (50, 70), pair, (64, 32 * world), (4128 if seed == 0 else 96, 48), (32, 4144 if seed == 1 else 32)]
    shapes += [(64, 48), (32, 48), (32, 48)]
    chunks = [Chunks.of(shape, int(index == 3), world) for index, shape in enumerate(shapes)]
    weights = [samples.weight(shape, seed=seed + index) * 3**index for index, shape in enumerate(shapes)]
    weights[4][-1, -1] = weights[5][-1, -1] = weights[3][0, -1] = 1e5
    weights[6 + seed % 3][-1, -1] = 1e7
    packing = pack_evenly(chunks, mx.SQUARE.formats)
    packets = packets_of([Rank(rank, weights, packing, mx.SQUARE, device) for rank in range(world)], packing)
    unpacker = Unpacker(packing.places, dtype, device, [(5,), (1,), (4,), (2, 0), (6, 7, 8)])
    assert unpacker.products == [(5,), (4,), (2, 0), (6, 7, 8)]
    out = torch.empty(unpacker.size, dtype=dtype, device=device)
    for summed_dim, target in enumerate((out, None) if seed % 2 else (None, out)):
        ready = torch.full((unpacker.ready_size,), 0x55, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
        unpacker(packets, mx.SQUARE, target, ready, 0b1110, summed_dim)
        assert (oracle.raw(unpacker.ready_operand(ready, 0, summed_dim)[0]) == 0x55).all()
        for number, product in list(enumerate(unpacker.products))[1:]:
            data, scale = oracle_products.shifted(torch.cat([weights[index] for index in product]))
            codes, scales = unpacker.ready_operand(ready, number, summed_dim)
            np.testing.assert_array_equal(oracle.raw(codes), data.T if summed_dim else data, strict=True)
            assert scales.tolist() == [[scale] * codes.shape[1]]
    for weight, largest, bound in zip(weights, unpacker.largest, unpacker.bounds, strict=True):
        assert largest.item() == bound.item() / 448 == oracle_products.shifted(weight)[1]


def test_a_seam_scale_that_moved_after_the_exchange_gives_nan_and_sets_the_status(device):
    weight, packing = samples.weight((40, 64)), pack_evenly([Chunks((40, 64), 0, 2)], mx.SQUARE.formats)
    ranks = [Rank(rank, [weight], packing, mx.SQUARE, device) for rank in range(2)]
    ranks[1].masters[0][0, 40] = 1e6  # row 20, in a block that both ranks share
    ranks[1].masters[0][15, 0] = weight[35, 0] = 1e6  # in a block of its own
    packets, unpacker = packets_of(ranks, packing), Unpacker(packing.places, torch.float32, device)
    assert packets[:, 0].tolist() == [0, STALE_SEAMS]
    unpacker(packets, mx.SQUARE, out := torch.empty(unpacker.size, device=device))
    decoded, expected = out[: 40 * 64].view(40, 64).cpu(), oracle.round_trip(weight, "square", mx.SQUARE, torch.float32)
    assert decoded[20:32, 32:].isnan().all()
    assert torch.equal(decoded[32:], expected[32:]) and torch.equal(decoded[:, :32], expected[:, :32])

"""The move from MXFP8 to 128×128 blocks, against the oracle."""

import random

import numpy as np
import oracle
import pytest
import torch
from samples import weight

import mxshard as mx
from mxshard.formats.format import Format
from mxshard.tensors.block_fp8 import to_blocks


def assert_moves_exactly(data, scales, kind, device):
    plane = mx.Plane.of_bytes(*(torch.from_numpy(part).to(device) for part in (data, scales)), Format(kind))
    changed = torch.tensor(5, device=device)
    codes, block_scales = to_blocks(plane, changed)
    expected_codes, expected_scales, count = oracle.block_fp8(data, scales, kind)
    np.testing.assert_array_equal(oracle.raw(codes), expected_codes, strict=True)
    oracle.assert_same_bits(block_scales, torch.from_numpy(expected_scales))
    assert changed == 5 + count
    return count


@pytest.mark.parametrize("kind", ["square", "rowwise"])
def test_every_code_under_any_scales(kind, device):
    for seed, (lowest, highest) in enumerate([(110, 130), (0, 255), (0, 0), (250, 255), (127, 127)]):
        rng, shape = np.random.default_rng(seed), random.Random(seed).choice([(128, 128), (256, 384), (2, 128, 256)])
        scales = rng.integers(lowest, highest, Format(kind).scale_shape(shape), np.uint8, endpoint=True)
        assert_moves_exactly(rng.integers(0, 256, shape, np.uint8), scales, kind, device)


def test_few_values_of_a_weight_change(device):
    master = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    master[::128, ::128] = 30
    assert 0 < assert_moves_exactly(*oracle.quantize(master, "square", mx.SQUARE), "square", device) < 256**2 / 100


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_beyond_two_to_the_31():
    data, scales = oracle.quantize(weight((128, 4096)), "square", mx.SQUARE)
    stack = (torch.from_numpy(part).cuda().repeat(4097, 1, 1) for part in (data, scales))
    changed = torch.tensor(0, device="cuda")
    codes, _ = to_blocks(mx.Plane.of_bytes(*stack, Format("square")), changed)
    expected, _, count = oracle.block_fp8(data, scales, "square")
    np.testing.assert_array_equal(oracle.raw(codes[-1]), expected)
    assert changed == 4097 * count

"""However a loaded weight is chunked, each shard decodes to its rows, and the shards together give its bytes."""

import random

import oracle
import pytest
import torch

import mxshard as mx
from mxshard.tensors.block_fp8 import from_blocks
from mxshard.tensors.planes import plane_of
from mxshard.weights.loaded import LoadedWeight


def random_plane(draw):
    stack = draw.choice([(), (), (draw.randint(1, 5),)])
    x = torch.randn(*stack, draw.randint(1, 200), 2 * draw.randint(1, 100))
    if (recipe := draw.choice([None, mx.SQUARE, mx.Recipe(("rowwise",)), mx.NVFP4, mx.MXFP4])) is None:
        scales = torch.rand(*stack, *(-(-side // 128) for side in x.shape[-2:]))
        return from_blocks(x.to(torch.float8_e4m3fn), scales)
    return plane_of(x, recipe, is_transposed=bool(stack) and draw.random() < 0.5)


@pytest.mark.parametrize("seed", range(4))
def test_any_number_of_ranks(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    for _ in range(25):
        plane, ranks = random_plane(draw), draw.randint(1, 9)
        weight, values = LoadedWeight.holding(plane, torch.float32), plane.dequantize()
        length = -(-len(weight) // ranks)
        starts = range(0, ranks * length, length)
        shards = [weight._shard(start if start < len(weight) else None, length) for start in starts]
        for start, shard in zip(starts, shards, strict=True):
            expected = values[start : start + length]
            oracle.assert_same_bits(shard[: len(expected)].clone(), expected)
        sent = [shard.sent_among(ranks) for shard in shards]
        gathered = tuple(map(torch.cat, zip(*(parts for parts, _ in sent), strict=True)))
        whole, _ = shards[-1].fsdp_post_all_gather(gathered, sent[-1][1], torch.float32)
        assert whole.encoding == weight.encoding
        assert all(map(torch.equal, whole.plane().tensors(), plane.tensors()))

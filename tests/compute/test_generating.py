"""A step of `generate()` multiplies masters or planes in one launch."""

import oracle
import pytest
import samples
import torch
from decoders import assert_near, causal_model, plain_and_fused, tokens

import mxshard as mx
from mxshard.compute.decoders import projections
from mxshard.compute.decoders.generating import times_encoded
from mxshard.weights.byte_backed import ByteBacked


@pytest.mark.parametrize(
    ("stored", "rows", "cols", "count"),
    [("bfloat16", (64, 32, 96), 544, 19), ("float32", (32,), 64, 1), ("plane", (32, 64), 544, 3)],
)
def test_each_token_picks_a_column_of_the_decoded_weights(stored, rows, cols, count, kernel_device):
    dtype = getattr(torch, stored, torch.float32)
    masters = [(samples.weight((each, cols), seed=each) * each).to(dtype) for each in rows]
    expected = torch.cat([oracle.round_trip(each, "square", mx.SQUARE, torch.bfloat16) for each in masters])
    weights = [each.to(kernel_device) for each in masters]
    if stored == "plane":
        weights = [ByteBacked.of(mx.quantize(each, mx.SQUARE).square, torch.bfloat16) for each in weights]
    picked = torch.linspace(cols - 1, 0, count).long()
    x = torch.eye(cols, dtype=torch.bfloat16)[picked].to(kernel_device)
    oracle.assert_same_bits(times_encoded(x, weights, rows), expected[:, picked].T + 0)  # a sum of zeros has no sign


def test_what_the_kernel_cannot_read_is_left_to_torch(kernel_device):
    weight = torch.ones(32 * 32 + 1, dtype=torch.bfloat16, device=kernel_device)
    square = weight[:-1].view(32, 32)
    assert times_encoded(square, [square.T], (32,)) is None
    assert times_encoded(square, [weight[1:].view(32, 32)], (32,)) is None
    assert times_encoded(square.repeat(3, 1), [square], (32,)) is None


@pytest.mark.filterwarnings("ignore")
def test_a_model_takes_it_for_single_tokens(kernel_device, monkeypatch):
    launched = []
    monkeypatch.setattr(
        projections, "times_encoded", lambda *args: launched.append(times_encoded(*args)) or launched[-1]
    )
    plain, fused, _ = plain_and_fused(causal_model("qwen2", 1, torch.bfloat16).to(kernel_device))
    with torch.no_grad():
        fused(tokens(kernel_device, 1, 2))
        assert not launched
        found, expected = ({"": model(tokens(kernel_device, 3, 1)).logits} for model in (fused, plain))
    assert_near(found, expected, 0.03)
    assert [each is not None for each in launched] == [True] * 4

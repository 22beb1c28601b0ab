"""A step of `generate()` multiplies masters or planes in one launch."""

import contextlib
import copy

import oracle
import pytest
import samples
import torch
import torch.nn.functional as F
from decoders import assert_near, causal_model, plain_and_fused, tokens
from torch import nn
from torch.autograd import forward_ad
from transformers.pytorch_utils import Conv1D

import mxshard as mx
from mxshard.compute import generating
from mxshard.compute.decoders import projections
from mxshard.compute.generating import times_encoded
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
    oracle.assert_same_bits(
        times_encoded(x, weights, None, rows), expected[:, picked].T + 0
    )  # a sum of zeros has no sign


def test_what_the_kernel_cannot_read_is_left_to_torch(kernel_device):
    weight = torch.ones(32 * 32 + 1, dtype=torch.bfloat16, device=kernel_device)
    square = weight[:-1].view(32, 32)
    assert times_encoded(square, [square.T], None, (32,)) is None
    assert times_encoded(square, [weight[1:].view(32, 32)], None, (32,)) is None
    assert times_encoded(square, [square], weight[1:33], (32,)) is None
    assert times_encoded(square.repeat(3, 1), [square], None, (32,)) is None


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


@pytest.fixture
def launched(monkeypatch):
    """The results of the launches of layers that are not fused."""
    results = []
    monkeypatch.setattr(generating, "times_encoded", lambda *args: results.append(times_encoded(*args)) or results[-1])
    return results


def matrices(_, param):
    return param.dim() == 2


def lone_layer(device, kind="Linear", dtype=torch.bfloat16, **options):
    layer = nn.Linear(288, 96) if kind == "Linear" else Conv1D(96, 288)
    layer.weight.data = samples.weight(layer.weight.shape, seed=1)
    layer.bias.data = samples.weight((1, 96), seed=2)[0]
    return layer, mx.enable(nn.Sequential(layer).to(device, dtype), select=matrices, **options)


def picked_columns(layer, picked):
    decoded = oracle.round_trip(layer.weight.detach().cpu(), "square", mx.SQUARE, torch.bfloat16)
    columns = (decoded.T if isinstance(layer, nn.Linear) else decoded)[picked]
    return (columns.float() + layer.bias.detach().cpu().bfloat16().float()).bfloat16()[:, None]


@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_layer_that_is_not_fused_takes_it_and_keeps_no_copy(kind, dtype, kernel_device, launched):
    layer, _ = lone_layer(kernel_device, kind, dtype)
    picked = torch.tensor([287, 0, 40])
    x = (torch.eye(288) * 1.001)[picked, None].to(kernel_device, dtype)  # which BF16 rounds to 1
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.float32):
        for _ in range(2):
            y = layer(x)
            assert y.data_ptr() == launched[-1].data_ptr() and y.is_contiguous()
            oracle.assert_same_bits(y, picked_columns(layer, picked))
            layer.weight.data.mul_(1.3)


def test_a_layer_with_fp8_products_takes_it_for_frozen_bytes(kernel_device, launched, monkeypatch):
    monkeypatch.setattr("mxshard.compute.choice.SHORTEST_SIDE", 1)
    monkeypatch.setattr("mxshard.compute.choice.fewest_tokens", lambda *_, **__: 100)
    layer = nn.Linear(288, 96, device=kernel_device, dtype=torch.bfloat16).requires_grad_(False)
    expected = picked_columns(layer, torch.arange(3))
    assert mx.enable(nn.Sequential(layer), select=matrices, frozen="mxfp8").report().fp8
    with torch.inference_mode():
        oracle.assert_same_bits(layer(torch.eye(288)[:3, None].to(layer.bias)), expected)
    assert launched[0] is not None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", ["training", "a prompt", "FP32", "decoded", "a copy", "removed", "patched", "a mode"])
def test_any_other_call_is_left_to_torch(call, kernel_device, launched, monkeypatch):
    dtype = torch.float32 if call == "FP32" else torch.bfloat16
    layer, handle = lone_layer(kernel_device, dtype=dtype, compute="decoded" if call == "decoded" else "auto")
    weight = layer.weight.detach()
    if call not in ("a copy", "removed"):
        weight = oracle.round_trip(weight.cpu(), "square", mx.SQUARE, dtype).to(kernel_device)
    if call == "removed":
        handle.remove()
    x = torch.eye(288)[:4].view(-1, 2 if call == "a prompt" else 1, 288).to(weight)
    if call == "patched":
        monkeypatch.setattr(F, "linear", lambda x, weight, bias: torch._C._nn.linear(x, weight.clone(), bias))
    with torch.set_grad_enabled(call == "training"), x.device if call == "a mode" else contextlib.nullcontext():
        y = (copy.deepcopy(layer) if call == "a copy" else layer)(x)
    assert torch.equal(y, F.linear(x, weight, layer.bias)) and not launched


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_and_a_trace_are_not_lost(kernel_device):
    layer, _ = lone_layer(kernel_device)
    first, second = torch.eye(288)[:2, None, None].to(layer.bias)
    with torch.no_grad():
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(layer(forward_ad.make_dual(first, second))).tangent is not None
        if hasattr(torch.jit, "trace"):  # torch 2.16 has none
            assert torch.equal(torch.jit.trace(layer, first, check_trace=False)(second), layer(second))


def test_an_input_may_be_empty_but_not_of_another_width(kernel_device, launched):
    layer, _ = lone_layer(kernel_device)
    with torch.no_grad():
        for count in (0, 1, 0):
            assert layer(input=layer.bias.new_ones(count, 1, 288)).shape == (count, 1, 96)
        assert len(launched) == 1
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            layer(layer.bias.new_ones(1, 1, 320))

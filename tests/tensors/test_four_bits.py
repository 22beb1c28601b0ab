"""NVFP4 and MXFP4 of whole tensors, against the oracle."""

import dataclasses
import json
import math
import pickle
import random

import oracle
import oracle_four_bits
import pytest
import samples
import torch
from safetensors import safe_open

import mxshard as mx

each_recipe = pytest.mark.parametrize("recipe", samples.FOUR_BITS.values(), ids=samples.FOUR_BITS)


def check(x, recipe, device, dtypes=(torch.float32,)):
    result = mx.quantize(x.to(device), recipe)
    oracle.assert_exact(result, x, recipe)
    for dtype in dtypes:
        oracle.assert_same_bits(result.dequantize(dtype).cpu(), oracle_four_bits.round_trip(x, recipe, dtype))
    return result


@each_recipe
def test_random_shapes_and_values(recipe, device):
    rng = random.Random(0)
    for seed in range(8):
        shape, dtype = samples.random_shape(rng), samples.DTYPES[seed % 2]
        make = samples.normal_weight if seed < 4 else samples.weight
        check(make(shape, dtype, seed), recipe, device, [dtype])
    check(samples.weight((9, 40, 35), wild=True), recipe, device)
    check(samples.normal_weight((64, 512), torch.float16), recipe, device, [torch.float16])


@each_recipe
def test_every_tie_and_its_neighbours(recipe, device):
    """Under the amax 2688, the global scale is 1. Under 0.7, the products round before the elements do."""
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    blocks = torch.cat([ties, -ties, torch.tensor([6.0, -0.0])]).repeat(2)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    scales = torch.cat([scales, (scales[1:] + scales[:-1]) / 2])
    for amax in (2688, 0.7):
        bits = (scales[:, None] * blocks * (amax / 2688)).view(torch.int32)
        nearby = torch.cat([bits + shift * (blocks != 0) for shift in (-2, -1, 0, 1, 2)], 1).int().view(torch.float32)
        check(nearby.clamp(-amax, amax), recipe, device)


@each_recipe
def test_the_ends_of_the_range(recipe, device):
    sizes = torch.tensor([0, 1e-45, 3e-39, 1e-36, 8e-36, 1e-30, 1e30, 3e38])
    x = torch.rand(8, 16, 32, generator=torch.Generator().manual_seed(0)) * sizes[:, None, None]
    x[:, 0] *= -1e-7  # its blocks' scales underflow
    check(x, recipe, device)


def test_zero_nan_and_inf(device):
    x = torch.ones(4, 2, 32)
    x[0], x[1, 0, 0], x[2, 0, 0] = 0, math.nan, -math.inf
    nvfp4, mxfp4 = (check(x, recipe, device).rowwise for recipe in (mx.NVFP4, mx.MXFP4))
    oracle.assert_same_bits(nvfp4.global_scale, torch.tensor([1, math.nan, math.nan, 2688]))
    assert nvfp4.dequantize().isnan().flatten(1).sum(1).tolist() == [0, 64, 64, 0]
    assert mxfp4.dequantize().isnan().flatten(1).sum(1).tolist() == [0, 32, 32, 0]
    assert not nvfp4.bytes()[0][:3].any() and not nvfp4.dequantize()[0].any()
    under_a_finite_amax = mx.quantize(x.to(device), mx.NVFP4, amax=torch.ones(4, device=device))
    assert under_a_finite_amax.dequantize().isnan().flatten(1).sum(1).tolist() == [0, 16, 16, 0]


def test_a_given_amax_shares_the_global_scale(device):
    query, key = samples.normal_weight((40, 64)), 3 * samples.normal_weight((16, 64), seed=1)
    result = mx.quantize(query.to(device), mx.NVFP4, amax=key.abs().max().to(device))
    oracle_four_bits.assert_exact(result, query, mx.NVFP4, [key])


@each_recipe
def test_empty_and_unaligned_tensors(recipe, device):
    for shape in ((0, 32), (3, 0), (0, 4, 4)):
        assert mx.quantize(torch.empty(shape, device=device), recipe).dequantize().shape == shape
    x = samples.normal_weight((1 + 32 * 48,), torch.bfloat16).to(device)[1:].view(32, 48)
    oracle.assert_exact(mx.quantize(x, recipe), x, recipe)


@pytest.mark.parametrize("recipe", [mx.NVFP4, mx.MXFP4])
def test_compiled_calls_give_the_same_values(recipe):
    x = samples.normal_weight((2, 40, 35))
    compiled = torch.compile(lambda x: mx.quantize(x, recipe).dequantize(), backend="aot_eager", fullgraph=True)
    oracle.assert_same_bits(compiled(x), oracle_four_bits.round_trip(x, recipe, torch.float32))


def test_files_and_pickles_hold_four_bits_under_a_new_version(tmp_path):
    weights = {name: samples.normal_weight((2, 33, 47), seed=len(name)) for name in samples.FOUR_BITS}
    tensors = {name: mx.quantize(weights[name], recipe) for name, recipe in samples.FOUR_BITS.items()}
    in_eight_bits = {"eight": mx.quantize(weights["nvfp4"])}
    for version, contents in ((1, in_eight_bits), (2, tensors | in_eight_bits)):
        mx.save_quantized(tmp_path / "file", contents)
        assert json.loads(safe_open(tmp_path / "file", "pt").metadata()["mxshard"])["version"] == version
    torch.save(tensors, tmp_path / "torch")
    for loaded in (
        mx.load_quantized(tmp_path / "file"),
        pickle.loads(pickle.dumps(tensors)),
        torch.load(tmp_path / "torch"),
    ):
        for name, recipe in samples.FOUR_BITS.items():
            oracle.assert_exact(loaded[name], weights[name], recipe)


X = torch.ones(32, 32)
PLANE = mx.quantize(X, mx.NVFP4).rowwise


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dataclasses.replace(mx.MXFP4, planes=("colwise",)), "planes must be"),
        (lambda: dataclasses.replace(mx.NVFP4, planes=("rowwise", "square")), "planes must be"),
        (lambda: dataclasses.replace(mx.NVFP4, rounding="floor"), "default rounding"),
        (lambda: mx.Recipe(scale=torch.float8_e4m3fn), "scale is"),
        (lambda: mx.quantize(X, mx.MXFP4, amax=X[0, 0]), "leave amax out"),
        (lambda: mx.quantize(X, mx.NVFP4, amax=X[0]), "one for each matrix"),
        (lambda: mx.quantize_rows(X, recipe=mx.MXFP4), "recipe is MXFP4"),
        (lambda: mx.compute_scales(X, mx.NVFP4), "recipe is NVFP4"),
        (lambda: mx.partial_cast(X[0], None, None, None, None, 1, 32, 0, mx.MXFP4), "recipe is MXFP4"),
        (lambda: mx.matmul(PLANE, PLANE, transpose_b=True), "a is NVFP4"),
        (PLANE.swizzled_scales, "is NVFP4"),
        (PLANE.to_torchao, "is NVFP4"),
        (dataclasses.replace(PLANE, global_scale=None).dequantize, "scales has dtype"),
        (dataclasses.replace(PLANE, kind="colwise").dequantize, "no colwise plane"),
        (lambda: mx.ShardCaster([mx.Shard(X, X.shape)], mx.NVFP4, exchange="grids"), "use 'seams'"),
        (lambda: mx.ShardCaster([mx.Shard(X, X.shape, 0, 1)], mx.NVFP4), "scale_group must be"),
        (lambda: mx.ShardCaster([mx.Shard(X, s, 0, "a") for s in (X.shape, (2, 16, 32))], mx.NVFP4), "other matrices"),
    ],
)
def test_what_is_not_supported_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

"""Agreement with torchao, and its MXFP8 layers on top of the all-gather."""

import numpy as np
import oracle
import pytest
import samples
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from traffic import Traffic

import mxshard as mx
from mxshard.tensors.rows import quantize_rows

ao = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked

MODES = {"up": ao.ScaleCalculationMode.RCEIL, "floor": ao.ScaleCalculationMode.FLOOR}


def assert_same_bytes(actual, expected):
    np.testing.assert_array_equal(oracle.raw(actual), oracle.raw(expected), strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("element", samples.ELEMENTS)
@pytest.mark.parametrize("rounding", MODES)
def test_bytes_and_swizzle_equal_torchaos(device, rounding, element, dtype):
    x = samples.weight((160, 96), dtype)
    q = mx.quantize(x.to(device), mx.Recipe(element=element, rounding=rounding))
    scales, data = ao.to_mx(x.T.contiguous(), element, 32, MODES[rounding])
    assert_same_bytes(q.colwise.data.T, data)
    assert_same_bytes(q.colwise.swizzled_scales(), to_blocked(scales))

    scales, data = ao.to_mx(x, element, 32, MODES[rounding])
    assert_same_bytes(q.rowwise.data, data)
    assert_same_bytes(q.rowwise.scales, scales)
    assert_same_bytes(q.rowwise.swizzled_scales(), to_blocked(scales))
    ours = quantize_rows(x.to(device), recipe=mx.Recipe(("rowwise",), element, rounding))
    assert_same_bytes(ours[0], data)
    assert_same_bytes(ours[1], to_blocked(scales))


@pytest.mark.parametrize("rounding", MODES)
def test_of_all_finite_bfloat16_only_blocks_with_scale_byte_0_may_differ(rounding):
    x = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)[:, None] * torch.linspace(-1, 1, 32).bfloat16()
    plane = mx.quantize(x, mx.Recipe(("rowwise",), rounding=rounding)).rowwise
    scales, data = ao.to_mx(x, torch.float8_e4m3fn, 32, MODES[rounding])
    assert_same_bytes(plane.scales, scales)
    ordinary = oracle.raw(scales)[:, 0] > 0
    np.testing.assert_array_equal(oracle.raw(plane.data)[ordinary], oracle.raw(data)[ordinary])


@pytest.mark.parametrize(
    ("kind", "orientation", "shape"),
    [
        ("rowwise", None, (2, 40, 64)),
        ("colwise", None, (64, 40)),
        ("square", None, (40, 64)),
        ("square", "colwise", (64, 40)),
    ],
)
def test_planes_convert(kind, orientation, shape):
    x, recipe = samples.weight(shape), mx.Recipe((kind,))
    plane = mx.quantize(x, recipe).planes[kind]
    converted = plane.to_torchao(orientation)
    assert isinstance(converted, ao.MXTensor)
    oracle.assert_same_bits(converted.dequantize(), oracle.round_trip(x, kind, recipe, torch.bfloat16))
    assert (converted.qdata.data_ptr() == plane.data.data_ptr()) == ("colwise" not in (kind, orientation))


def test_converted_planes_multiply_forward_and_backward():
    x, w = (mx.quantize(samples.weight((64, 64), seed=seed), mx.SQUARE).square for seed in (0, 1))
    a, b = x.dequantize(torch.bfloat16), w.dequantize(torch.bfloat16)
    oracle.assert_same_bits(torch.mm(x.to_torchao(), w.to_torchao().t()), a @ b.T)
    oracle.assert_same_bits(torch.mm(x.to_torchao(), w.to_torchao("colwise")), a @ b.T.contiguous().T)


@pytest.mark.parametrize(
    ("shape", "kind", "message"), [((32, 40), "rowwise", "ragged"), ((2, 32, 32), "colwise", "stacks")]
)
def test_what_torchao_cannot_hold_is_refused(shape, kind, message):
    with pytest.raises(ValueError, match=message):
        mx.quantize(torch.ones(shape)).planes[kind].to_torchao()


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("element", samples.ELEMENTS)
def test_a_decoded_square_weight_requantizes_without_change(element, rounding):
    recipe = mx.Recipe(("square",), element, rounding)
    decoded = mx.quantize(samples.weight((256, 256)), recipe).dequantize(torch.bfloat16)
    for plane in mx.quantize(decoded, mx.Recipe(element=element)).planes.values():
        oracle.assert_same_bits(plane.dequantize(torch.bfloat16), decoded)
    for matrix in (decoded, decoded.T.contiguous()):
        oracle.assert_same_bits(ao.MXTensor.to_mx(matrix, element, 32, MODES["up"]).dequantize(), matrix)


def test_requantizing_with_floor_rounding_saturates():
    x = torch.zeros(32, 32)
    x[0, 0], x[1, 1] = 448, 240
    decoded = mx.quantize(x, mx.SQUARE).dequantize()
    assert decoded[1, 1] == 240
    assert mx.quantize(decoded, mx.Recipe(rounding="floor")).dequantize()[1, 1] == 224


def _mxfp8_linear_on_the_all_gather():
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

    def layer(weight):
        linear = MXFP8Linear(128, 96, bias=False, kernel_preference=ao.KernelPreference.EMULATED)
        linear.weight = torch.nn.Parameter(weight.clone())
        return linear

    # 48 rows on each rank: the cut runs through a band of square blocks.
    master = samples.weight((96, 128))
    model = torch.nn.Sequential(layer(master))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    mx.enable_fsdp(model, select=lambda name, param: True)

    def activations(rank):
        return [samples.weight((32, width), torch.bfloat16, seed=rank + width) for width in (128, 96)]

    x, dy = activations(dist.get_rank())
    with Traffic() as traffic:
        y = model(x.requires_grad_())
    assert master.numel() <= sum(call.nbytes for call in traffic.of("allgather")) < 1.1 * master.numel()
    y.backward(dy)

    # Both GEMMs saw the square plane of the uncut master, with no second rounding.
    weight = oracle.round_trip(master, "square", mx.SQUARE, torch.bfloat16)
    x8, dy8 = (oracle.round_trip(t, "rowwise", mx.Recipe(), torch.bfloat16) for t in (x, dy))
    oracle.assert_same_bits(y, x8 @ weight.T)
    oracle.assert_same_bits(x.grad, dy8 @ weight.T.contiguous().T)

    plain = layer(weight)
    grads = [torch.autograd.grad(plain(a), plain.weight, da)[0].float() for a, da in map(activations, range(2))]
    oracle.assert_same_bits(model[0].weight.grad.full_tensor(), (grads[0] + grads[1]) / 2)


def test_mxfp8_linear_on_top_of_the_all_gather():
    pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear")
    run_ranks(2, _mxfp8_linear_on_the_all_gather)

"""A weight that is backed by its plane: the three products of a linear layer, and every other use."""

import copy
import functools
import io
import math

import oracle
import oracle_products
import pytest
import samples
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from oracle_products import assert_is_product
from scaled_gemm import ScaledGemm
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mxshard as mx
from mxshard.compute import fp8_weight
from mxshard.compute.fp8_weight import FP8Weight
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.tensors import gemm

# How a layer may be written, and whether it stores its weight as [in, out].
LAYERS = {
    "linear": (F.linear, False),
    "keywords": (lambda x, w, b: F.linear(input=x, weight=w, bias=b), False),
    "Conv1D": (lambda x, w, b: torch.addmm(b, x.view(-1, x.shape[-1]), w).view(*x.shape[:-1], -1), True),
    "transposed": (lambda x, w, b: x @ w.T + b, False),
    "linear of a transpose": (lambda x, w, b: F.linear(x, w.t(), b), True),
}
BYTES = {torch.uint8, torch.float8_e4m3fn}


def plane_weight(master, device, dtype=torch.float32):
    data, scales = (
        torch.from_numpy(part).contiguous().to(device, copy=True)
        for part in oracle.quantize(master, "square", mx.SQUARE)
    )
    return nn.Parameter(FP8Weight.of(mx.Plane.of_bytes(data, scales, SQUARE_FORMAT), dtype))


def random_layer(tokens, inputs, outputs, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (*tokens, inputs), (outputs, inputs), (outputs,), (*tokens, outputs)
    x, master, bias, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    master[:32, :32] /= 256
    return x, master, bias, grad


def run(layer, x, weight, bias, grad):
    x, bias = (each.detach().to(weight.device).requires_grad_() for each in (x, bias))
    y = layer(x, weight, bias)
    return y, *torch.autograd.grad(y, (x, weight, bias), grad.to(y))


def assert_fp8_products(results, x, master, bias, grad):
    y, grad_x, grad_weight, grad_bias = results
    x = x.view(-1, x.shape[-1])
    forward, of_input, of_weight = oracle_products.products(x, master, grad.view(-1, grad.shape[-1]))
    assert_is_product(y.view(len(x), -1), *forward, bias.double())
    assert_is_product(grad_x.view(len(x), -1).to(y.dtype), *of_input)
    assert_is_product(grad_weight, *of_weight)
    torch.testing.assert_close(grad_bias.cpu(), grad.view(len(x), -1).sum(0).to(grad_bias.dtype))


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [((2, 24), 96, 64), ((37,), 70, 50), ((), 64, 33)])
@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_the_three_products(device, tokens, inputs, outputs, dtype):
    x, master, bias, grad = random_layer(tokens, inputs, outputs, dtype)
    results = run(F.linear, x, plane_weight(master, device, dtype), bias, grad)
    assert all(type(result) is torch.Tensor and result.dtype == dtype for result in results)
    assert_fp8_products(results, x, master, bias, grad)


@pytest.mark.parametrize("name", LAYERS)
def test_ways_to_write_a_layer(device, name):
    (layer, stores_transpose), (x, master, bias, grad) = LAYERS[name], random_layer((2, 9), 48, 70)
    y, grad_x, grad_weight, grad_bias = run(
        layer, x, plane_weight(master.T if stores_transpose else master, device), bias, grad
    )
    assert grad_weight.is_contiguous()
    assert_fp8_products(
        (y, grad_x, grad_weight.T if stores_transpose else grad_weight, grad_bias), x, master, bias, grad
    )


def small_integers():
    """No cast changes them, and every sum is exact."""
    x, master, bias, grad = (each.mul(3).round().clamp(-7, 7) for each in random_layer((37,), 70, 50))
    x[:, 0] = grad[:, 0] = 7
    return (x, master, bias, grad), run(F.linear, x, master.clone().requires_grad_(), bias, grad)


def test_products_of_small_integers_are_exact(device):
    (x, master, bias, grad), expected = small_integers()
    for ours, theirs in zip(run(F.linear, x, plane_weight(master, device), bias, grad), expected, strict=True):
        assert torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize("name", ["linear", "Conv1D"])
def test_blackwells_calls_on_meta_tensors_and_against_its_layout(name, monkeypatch):
    (layer, stores_transpose), (x, master, bias, grad) = LAYERS[name], random_layer((37,), 70, 50)
    stored = master.T if stores_transpose else master
    with ScaledGemm() as native:
        results = run(layer, x, plane_weight(stored, "meta", torch.float32), bias, grad)
    assert native.calls == 3 and [each.shape for each in results] == [grad.shape, x.shape, stored.shape, bias.shape]

    monkeypatch.setattr(gemm, "has_mxfp8_gemm", lambda device: True)
    monkeypatch.setattr(fp8_weight, "has_mxfp8_gemm", lambda device: True)
    weight = plane_weight(stored, "cpu")
    with ScaledGemm() as native:
        y, grad_x, grad_weight, _ = run(layer, x, weight, bias, grad)
    assert native.calls == 3

    def cast(tensor, plane):
        return oracle.round_trip(tensor, plane, mx.Recipe(), torch.float32).double()

    assert_is_product(y, cast(x, "rowwise"), cast(master, "square").T, bias.double())
    assert_is_product(grad_x, cast(grad, "rowwise"), cast(master, "square"))
    assert_is_product(grad_weight.T if stores_transpose else grad_weight, cast(grad, "colwise").T, cast(x, "colwise"))


def test_no_tokens_and_tokens_of_zero(device):
    for tokens in (0, 5):
        x, master, bias, grad = random_layer((tokens,), 64, 48)
        y, grad_x, grad_weight, _ = run(F.linear, x * 0, plane_weight(master, device), bias, grad * 0)
        assert torch.equal(y.cpu(), bias.expand(tokens, -1)) and grad_x.shape == x.shape
        assert grad_weight.shape == master.shape and not grad_weight.any() and not grad_x.any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("poisoned", "affected"), [(0, (0, 2)), (1, (0, 1)), (3, (1, 2))])
def test_nan_and_inf_stay_visible(device, value, poisoned, affected):
    x, master, bias, grad = tensors = random_layer((20,), 64, 48)
    tensors[poisoned][3, 40] = value
    results = run(F.linear, x, plane_weight(master, device), bias, grad)
    assert [index for index in range(3) if results[index].isnan().any()] == list(affected)


def test_autocast_and_checkpointing(device):
    x, master, bias, grad = random_layer((20,), 64, 48, torch.bfloat16)

    def layer(*operands):
        with torch.autocast(device.type, torch.bfloat16):
            return checkpoint(F.linear, *operands, use_reentrant=False)

    results = run(layer, x.float(), plane_weight(master, device), bias.float(), grad)
    assert [each.dtype for each in results] == [torch.bfloat16, *[torch.float32] * 3]
    assert_fp8_products((*results[:3], results[3].bfloat16()), x, master, bias, grad)


def test_only_fp8_is_saved_and_no_cast_is_stale():
    x, master, _, _ = random_layer((2, 16), 64, 48)
    weights, saved = [plane_weight(master, "cpu") for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        first = F.linear(activation := x.requires_grad_().clone(), weights[0])
    assert {tensor.dtype for tensor in saved if tensor.numel() > 32} == BYTES
    assert torch.equal(F.linear(activation.mul_(2), weights[1]), 2 * first)
    activation.data.mul_(2)
    assert torch.equal(F.linear(activation, weights[2]), 4 * first)


@pytest.mark.parametrize("dtype", samples.DTYPES)
def test_a_token_depends_on_no_other(device, dtype):
    x, master, bias, grad = random_layer((40,), 96, 64, dtype)
    weight = plane_weight(master, device, dtype)
    alone = run(F.linear, x[:9], weight, bias, grad[:9])
    x[20] *= 1e4
    x[21], x[22, 5], grad[23], grad[24] = torch.nan, torch.inf, torch.nan, grad[24] * 1e4
    for ours, expected in zip(run(F.linear, x, weight, bias, grad)[:2], alone[:2], strict=True):
        assert torch.equal(ours[:9], expected) and ours[25:].isfinite().all()


def test_what_needs_the_weights_memory_names_the_fix():
    weight, x = plane_weight(samples.weight((40, 64)), "cpu"), torch.ones(3, 2, 64)
    for use in (
        weight.data_ptr,
        lambda: torch.vmap(lambda each: F.linear(each, weight))(x),
        lambda: torch.func.grad(lambda each: F.linear(each, weight).sum())(x),
    ):
        with pytest.raises(RuntimeError, match=r"compute=.*exclude"):
            use()


@pytest.mark.parametrize("saved", [torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default], ids=str)
def test_selective_checkpointing_beside_a_layer_with_the_same_input(device, saved):
    x, master, _, _ = random_layer((16,), 64, 48)
    x, outside, inside = x.to(device), plane_weight(master, device), plane_weight(master, device)
    contexts = functools.partial(create_selective_checkpoint_contexts, [saved])

    def gradient(region):
        activation = x.requires_grad_().clone()
        return torch.autograd.grad((F.linear(activation, outside) * region(activation)).sum(), x)[0]

    def plain(activation):
        return F.linear(activation, inside).tanh()

    assert torch.equal(
        gradient(lambda a: checkpoint(plain, a, use_reentrant=False, context_fn=contexts)), gradient(plain)
    )


@pytest.mark.parametrize("tokens", [(5,), (2, 5)])
def test_the_hooks_of_an_output_survive_a_write_in_place(tokens):
    (x, master, _, _), seen = random_layer(tokens, 64, 48), []
    (y := F.linear(x, plane_weight(master, "cpu"))).register_hook(seen.append)
    y.relu_().sum().backward()
    assert len(seen) == 1


def test_any_other_use_decodes(device):
    master = samples.weight((40, 64))
    weight, plain = (
        plane_weight(master, device),
        oracle.round_trip(master, "square", mx.SQUARE, torch.float32).to(device),
    )
    plain.requires_grad_()
    for use in [
        lambda w: w * 2,
        lambda w: w.T[3:9].clone(),
        lambda w: F.linear(torch.eye(64, device=device), w[:32]),
        lambda w: w.view(2, -1).double(),
        lambda w: torch.cat([w, w]),
        lambda w: F.embedding(torch.tensor([1, 5], device=device), w),
        lambda w: w @ torch.eye(64, device=device),
    ]:
        ours, theirs = use(weight), use(plain)
        assert type(ours) is torch.Tensor and torch.equal(ours, theirs)
        assert torch.equal(*(torch.autograd.grad(y.sum(), w)[0] for y, w in ((ours, weight), (theirs, plain))))
    torch.save(weight, file := io.BytesIO())
    for duplicate in (copy.deepcopy(weight), torch.load(io.BytesIO(file.getvalue()))):
        assert type(duplicate) is nn.Parameter and torch.equal(duplicate, plain)


VIEWS = [
    *(torch.t, torch.detach, lambda w: w.data, lambda w: w.transpose(0, 1), lambda w: w[3], lambda w: w[:32]),
    *(lambda w: w.chunk(2)[1], lambda w: w.reshape(-1), lambda w: w.to(torch.bfloat16), lambda w: w.T.contiguous()),
]


@pytest.mark.parametrize("made_for_inference", [False, True])
@pytest.mark.parametrize("read_for_inference", [False, True])
def test_views_in_and_out_of_inference_mode(device, made_for_inference, read_for_inference):
    _, master, _, _ = random_layer((5,), 64, 96)
    with torch.inference_mode(made_for_inference):
        weight = plane_weight(master, device)
    decoded = weight.decoded()
    with torch.inference_mode(read_for_inference), torch.no_grad():
        for view in VIEWS:
            assert torch.equal(view(weight), view(decoded))


def test_inference_mode_leaves_nothing_behind_for_training(device):
    x, master, _, _ = random_layer((5,), 64, 96)
    first, second = (plane_weight(master, device).requires_grad_(False) for _ in range(2))
    activation = x.to(device).requires_grad_() * 2
    with torch.inference_mode():
        expected = F.linear(activation, first)
    y = F.linear(activation, second)
    assert y.requires_grad and torch.equal(y, expected)


def test_sharing_memory_is_refused():
    with pytest.raises(RuntimeError, match="share_memory_"):
        plane_weight(torch.ones(32, 32), "cpu").share_memory_()


def test_what_cannot_work_is_refused():
    weight, x = plane_weight(samples.weight((40, 64)), "cpu"), torch.ones(2, 64, requires_grad=True)
    for write in (
        lambda: weight.mul_(2),
        lambda: weight.__setitem__(0, 1),
        lambda: weight.data[:32].add_(1),
        lambda: weight[:5].zero_(),
        lambda: weight.view(-1).split(7)[1].masked_fill_(torch.tensor(True), 0),
        lambda: weight.T.unbind()[3].copy_(torch.ones(40)),
        lambda: torch.add(x[0], 1, out=weight[0]),
        lambda: torch._foreach_mul_([x.clone(), weight[1:]], 2),
        lambda: setattr(weight, "data", weight * 2),
    ):
        with pytest.raises(RuntimeError, match="Change its master"), torch.no_grad():
            write()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(F.linear(x, weight).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(x[:, :50], weight)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.linear(x.bfloat16(), weight)
    weight.codes.untyped_storage().resize_(0)
    assert torch.zeros_like(weight).shape == (40, 64)
    for use in (lambda: weight + 1, lambda: F.linear(x, weight)):
        with pytest.raises(ValueError, match="storage of the weight was freed"):
            use()


@pytest.mark.parametrize("name", LAYERS)
def test_compiled_with_no_graph_break_and_any_token_count(name):
    (layer, stores_transpose), device = LAYERS[name], "cuda" if torch.cuda.is_available() else "cpu"
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (16, 21, 40) if name == "linear" else (21,):
        x, master, bias, grad = random_layer((tokens,), 48, 70)
        y, grad_x, grad_weight, grad_bias = run(
            compiled, x, plane_weight(master.T if stores_transpose else master, device), bias, grad
        )
        assert_fp8_products(
            (y, grad_x, grad_weight.T if stores_transpose else grad_weight, grad_bias), x, master, bias, grad
        )


@pytest.mark.parametrize("tokens", [(), (3, 7)])
def test_compiled_bf16_evaluation_gives_the_eager_bytes(tokens):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.compiler.reset()
    compiled = torch.compile(F.linear, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    x, master, bias, _ = random_layer(tokens, 48, 70, torch.bfloat16)
    arguments = x.to(device), plane_weight(master, device, torch.bfloat16), bias.to(device)
    with torch.no_grad():
        assert torch.equal(compiled(*arguments), F.linear(*arguments))


def test_compiled_layers_share_a_cast_and_keep_only_fp8():
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record, bw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    x, master, _, _ = random_layer((32,), 64, 48)
    both = torch.compile(lambda x, a, b: F.linear(x, a) + F.linear(x, b), backend=backend, fullgraph=True)
    both(x.requires_grad_(), plane_weight(master, "cpu"), plane_weight(master, "cpu")).sum().backward()
    *nodes, output = graphs[0].graph.nodes
    ours = [str(node.target).split(".")[1] for node in nodes if str(node.target).startswith("mxshard")]
    assert ours == ["cast_tokens", *["shift_weights", "emulate_scaled_mm"] * 2]
    assert not any("shift_weights" in str(saved.target) for saved in output.args[0])
    assert {saved.meta["val"].dtype for saved in output.args[0][1:] if saved.meta["val"].numel() > 32} == BYTES

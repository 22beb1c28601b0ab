"""compute="fp8" under FSDP2, on real ranks."""

import copy
import importlib.util
import itertools

import oracle
import oracle_products
import pytest
import torch
import torch.distributed as dist
from oracle_products import assert_is_product
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, masters_of, mlp, shard
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mxshard as mx
from mxshard.compute import choice as compute
from mxshard.compute.fp8_weight import FP8Weight
from mxshard.formats.format import SQUARE_FORMAT
from mxshard.policy.options import check_compute


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(rank_device())


def one_large_layer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1030))
    master, bias = (param.detach().clone() for param in model.parameters())
    handle = mx.enable_fsdp(shard(model, mp_policy=BF16), compute="fp8")
    x, grad = randn(20, 1024).bfloat16().requires_grad_(), randn(20, 1030, seed=1).bfloat16()
    for _ in range(2):
        model.zero_grad()
        x.grad = None
        (y := model(x)).backward(grad)
    forward, of_input, of_weight = oracle_products.products(x, master, grad)
    assert_is_product(y, *forward, bias.bfloat16().double())
    assert_is_product(x.grad, *of_input)
    assert_is_product(model[0].weight.grad.full_tensor().bfloat16(), *of_weight)

    model[0].unshard()
    gathered = model[0].weight
    assert isinstance(gathered, FP8Weight) and gathered.codes.untyped_storage().nbytes() < 1.002 * master.numel()
    oracle.assert_same_bits(gathered * 1, oracle.round_trip(master, "square", mx.SQUARE, torch.bfloat16))
    model[0].reshard()
    assert gathered.codes.untyped_storage().nbytes() == 0 and torch.equal(masters_of(model)["0.weight"], master)
    assert handle.report().fp8 == ("0.weight",)
    handle.remove()
    assert torch.equal(model(x), nn.functional.linear(x, *(each.to(x) for each in (master, bias))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_layer_multiplies_its_bytes(backend):
    run_ranks(2, one_large_layer, backend=backend)


def whole_planes(model):
    """An unsharded twin, whose weights are backed by the oracle's planes."""
    twin = copy.deepcopy(model).to(rank_device())
    for module in twin.modules():
        if isinstance(module, nn.Linear):
            parts = oracle.quantize(module.weight, "square", mx.SQUARE)
            data, scales = (torch.from_numpy(part).contiguous().to(rank_device()) for part in parts)
            module.weight = nn.Parameter(FP8Weight.of(mx.Plane.of_bytes(data, scales, SQUARE_FORMAT), torch.float32))
    return twin


def assert_same_as_whole(model, twin, passes=1):
    """Both ranks have the same input, so averaging changes nothing."""
    twin.zero_grad()
    model.zero_grad()
    for index in range(passes):
        model.set_requires_gradient_sync(index == passes - 1)
        outputs = [each(randn(9, 80, seed=index)) for each in (model, twin)]
        assert torch.equal(*outputs)
        for output in outputs:
            output.square().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad.full_tensor(), theirs.grad)


def ways_of_running():
    compute.SHORTEST_SIDE = 32
    for wrap, options in [
        (lambda block: block, {"reshard_after_forward": True}),
        (lambda block: block, {"reshard_after_forward": False}),
        (checkpoint_wrapper, {"shard_placement_fn": lambda param: Shard(int(param.shape[1] == 128))}),
        (lambda block: torch.compile(block, backend="aot_eager", fullgraph=True), {}),
        (lambda block: torch.compile(checkpoint_wrapper(block), backend="aot_eager", fullgraph=True), {}),
    ]:
        model = mlp((80, 100), (80, 128))
        twin = whole_planes(model)
        model = shard(nn.Sequential(*(wrap(Block(inner)) for inner in model)), **options)
        mx.enable_fsdp(model, compute="fp8")
        assert_same_as_whole(model, twin)
        assert_same_as_whole(model, twin, passes=2)
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.autocast(rank_device().type, torch.bfloat16)):
        mx.enable_fsdp(model := shard(mlp((80, 100), (80, 128))), compute="fp8")
        with mode():
            assert torch.equal(model(randn(3, 80)), twin(randn(3, 80)))
        model.reshard()
        assert_same_as_whole(model, twin)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ways_of_running(backend):
    run_ranks(2, ways_of_running, backend=backend)


def tensor_parallel():
    """Integers up to 7 pass every cast unchanged if a 7 sets each scale, so the plain layer is the oracle."""
    compute.SHORTEST_SIDE, compute.fewest_tokens = 32, lambda *_: 16
    mesh = init_device_mesh(rank_device().type, (2, 2), mesh_dim_names=("dp", "tp"))

    def integers(*shape, seed):
        values = randn(*shape, seed=seed).mul(4).round().clamp(-7, 7)
        values[..., ::32] = 7
        return values

    gathered = ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
    scattered = RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate())
    for style in (gathered, scattered):
        for mode, compiled in itertools.product(("fp8", "auto"), (False, True)):
            plain = nn.Linear(64, 128, device=rank_device())
            plain.weight.data, plain.bias.data = integers(128, 64, seed=0), integers(128, seed=1)
            layer = parallelize_module(copy.deepcopy(plain), mesh["tp"], style)
            block = torch.compile(Block(layer), backend="aot_eager", fullgraph=True) if compiled else Block(layer)
            assert mx.enable_fsdp(fully_shard(block, mesh=mesh["dp"]), compute=mode).report().fp8
            x, grad = integers(2, 10, 64, seed=2), integers(2, 10, 128, seed=3)
            # FP8 rounds this off, so a product in any wider format would show.
            ours, theirs = (x + (x.abs() == 5) / 64).requires_grad_(), x.requires_grad_()
            outputs = block(ours), plain(theirs)
            outputs[0].backward(grad + (grad.abs() == 5) / 64)
            outputs[1].backward(grad)
            assert torch.equal(*outputs) and torch.equal(ours.grad, theirs.grad)
            assert torch.equal(layer.weight.grad.full_tensor(), plain.weight.grad)


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.slow), BACKENDS[1]])
def test_tensor_parallelism(backend):
    run_ranks(4, tensor_parallel, backend=backend)


def hugging_face_models():
    import transformers as hf

    compute.SHORTEST_SIDE = 32
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    moe = hf.MixtralConfig(**sizes, num_key_value_heads=2, intermediate_size=36, num_local_experts=4)
    for config, fp8, decoded in [(hf.GPT2Config(**sizes, n_positions=32), 4, 0), (moe, 4, 2)]:
        torch.manual_seed(0)
        model, tokens = hf.AutoModelForCausalLM.from_config(config).eval(), torch.arange(3, 11)[None]
        plain = model(tokens).logits
        report = mx.enable_fsdp(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), compute="fp8").report()
        assert (len(report.fp8), len(report.decoded)) == (fp8, decoded)
        assert "FP8 GEMMs" in str(report) and ("decoded: a side is not a multiple of 16" in str(report)) == bool(
            decoded
        )
        output = model(tokens, labels=tokens)
        output.loss.backward()
        assert 0 < (output.logits - plain).norm() < 0.1 * plain.norm()
        assert all(model.get_parameter(name).grad.full_tensor().any() for name in report.fp8)
        generated = model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False)
        assert generated.shape == (1, 11) and generated[0, 8] == output.logits[0, -1].argmax()


def test_hugging_face_models_train_and_generate():
    run_ranks(2, hugging_face_models)


def with_ligers_kernels():
    import transformers
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    compute.SHORTEST_SIDE, compute.fewest_tokens = 32, lambda *_, **__: 16
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 32}
    config, gradients = transformers.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2), {}
    ids = torch.arange(64, device=rank_device()).view(2, 32)
    for patches_swiglu, mode in itertools.product((False, True), ("decoded", "auto", "fp8")):
        torch.manual_seed(0)
        model = transformers.Qwen3ForCausalLM(config).to(rank_device())
        _apply_liger_kernel_to_instance(model, swiglu=patches_swiglu)
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        report = mx.enable_fsdp(fully_shard(model, mp_policy=policy), compute=mode).report()
        model(ids, labels=ids).loss.backward()
        gradients[mode] = torch.cat([param.grad.to_local().flatten() for param in model.parameters()])
        if mode != "decoded":
            assert len(report.fp8) == 7 and (patches_swiglu or "in a gated MLP" in str(report))
            assert 0 < (gradients[mode] - gradients["decoded"]).norm() < 0.15 * gradients["decoded"].norm()


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger")
def test_ligers_kernels():
    run_ranks(1, with_ligers_kernels, backend="nccl")


def refusals():
    for options, message in [
        ({"compute": "bf16"}, "compute must be"),
        ({"compute": "fp8", "recipe": mx.Recipe()}, "needs one square E4M3 plane"),
        ({"compute": ("decoded", "fp8")[dist.get_rank()]}, "disagree on compute"),
    ]:
        with pytest.raises(ValueError, match=message):
            mx.enable_fsdp(shard(mlp((64, 64))), **options)
    with pytest.warns(UserWarning, match="multiplies nothing in FP8 here.*a side is under 1024"):
        mx.enable_fsdp(shard(mlp((64, 2048))), compute="fp8")


def test_refusals():
    run_ranks(2, refusals)


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "an A100")
    with pytest.raises(ValueError, match="which an A100 is not"):
        check_compute("fp8", mx.SQUARE, [torch.device("cuda", 0)])

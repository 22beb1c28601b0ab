"""`enable` on a model that is not sharded: alone, and under DDP on real ranks."""

import copy
import ctypes
import gc
import operator
import pickle
import weakref

import four_bit_models
import oracle
import pytest
import samples
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exported import assert_same_entries
from ranks import BACKENDS, rank_device, run_ranks
from sharding import shard
from starts import Run, assert_equal, cast, movement, weights
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import mxshard as mx
from mxshard.compute import choice
from mxshard.plain.casts import Cast


class Model(nn.Module):
    """It reads its weights in every way that models do."""

    def __init__(self, checkpoints=None):
        super().__init__()
        torch.manual_seed(0)
        self.checkpoints = checkpoints
        self.called, self.read, self.tied = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.tied.weight = self.called.weight
        self.attention = nn.MultiheadAttention(64, 2)
        self.stack = nn.Parameter(torch.randn(3, 64, 64) / 8)

    def block(self, x):
        x = F.linear(self.tied(self.called(x).tanh()), self.read.weight)
        return sum(x @ self.stack[index] for index in range(3))

    def forward(self, x):
        x = self.block(x) if self.checkpoints is None else checkpoint(self.block, x, use_reentrant=self.checkpoints)
        return self.attention(x, x, x)[0].square().mean()


def inputs(device="cpu", seed=0):
    return torch.randn(5, 64, generator=torch.Generator().manual_seed(seed)).to(device).requires_grad_()


def twin_of(model, recipe=mx.SQUARE):
    """A plain model that holds the oracle's cast."""
    twin = copy.deepcopy(model)
    for param in twin.parameters():
        if param.dim() > 1:
            param.data = oracle.round_trip(param, recipe.planes[0], recipe, param.dtype).to(param.device)
    return twin


def assert_same_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.grad is theirs.grad is None or torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("checkpoints", [None, True, False])
@pytest.mark.parametrize("recipe", [mx.SQUARE, mx.MXFP4, mx.NVFP4], ids=["MXFP8", "MXFP4", "NVFP4"])
def test_every_read_in_a_pass_sees_the_cast_of_the_current_master(device, recipe, checkpoints):
    model = Model(checkpoints).to(device)
    mx.enable(model, recipe)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        twin = twin_of(model, recipe)
        losses = [each(inputs(device)) for each in (model, twin)]
        for loss in losses:
            loss.backward()
        assert torch.equal(*losses)
        assert_same_gradients(model, twin)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("recipe", "shape", "dtype"),
    [
        (mx.SQUARE, (70, 304), torch.bfloat16),
        (mx.SQUARE, (2, 33, 48), torch.float32),
        (mx.Recipe(("rowwise",), torch.float8_e5m2, "floor", torch.bfloat16), (40, 272), torch.float32),
        (mx.Recipe(("colwise",)), (40, 16), torch.float16),
        (mx.SQUARE, (33, 45), torch.float32),
    ],
)
def test_a_master_is_cast_and_decoded_in_one_pass_to_the_oracles_values(device, recipe, shape, dtype):
    for seed in range(3):
        master = samples.weight(shape, dtype, seed, wild=seed > 0)
        for wanted in {dtype, torch.bfloat16}:
            found = Cast(recipe, (), as_bytes=False).decoded(master.to(device), wanted)
            oracle.assert_same_bits(found, oracle.round_trip(master, recipe.planes[0], recipe, dtype).to(wanted))


def test_outside_a_pass_the_parameters_are_the_masters():
    model, original = Model(), Model()
    params = list(model.parameters())
    handle = mx.enable(model)
    assert model.called.weight is params[1] and all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert_equal(model.state_dict(), original.state_dict())
    assert torch.equal(model.called(inputs()), twin_of(model).called(inputs()))
    assert torch.equal(model.forward(inputs()), twin_of(model)(inputs()))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(inputs()), original(inputs()))
    assert b"mxshard." not in pickle.dumps(model)
    with pytest.raises(ValueError, match="already on"):
        mx.enable(model)
    with pytest.raises(ValueError, match="already on"):
        mx.ZeroOptimizer(model, torch.optim.SGD)
    handle.remove()
    assert torch.equal(model(inputs()), original(inputs())) and type(model.called._parameters) is dict


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_are_loaded_later_are_cast(assign):
    mx.enable(model := Model())
    model.load_state_dict({name: -value for name, value in Model().state_dict().items()}, assign=assign)
    with torch.inference_mode():
        assert torch.equal(model(inputs()), twin_of(model)(inputs()))


def test_frozen_bytes_cannot_be_replaced_by_a_load():
    (model := Model()).read.requires_grad_(False)
    mx.enable(model, frozen="mxfp8")
    expected, other = model(inputs()), {name: 2 * value for name, value in Model().state_dict().items()}
    with pytest.raises(ValueError, match=r"assign=True would replace read\.weight"):
        model.load_state_dict(other, assign=True)
    assert torch.equal(model(inputs()), expected)
    model.load_state_dict({"stack": other["stack"]}, strict=False, assign=True)
    assert not torch.equal(model(inputs()), expected)


def test_under_autocast_and_the_compiler():
    mx.enable(model := Model())
    twin = twin_of(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(inputs()), twin(inputs()))
    for each in (model, twin):
        torch.compile(each.block, backend="aot_eager", fullgraph=True)(inputs()).sum().backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("kind", ["Linear", "Conv1D"])
def test_a_linear_layer_has_the_derivatives_of_one_that_holds_the_cast(device, kind, autocasts):
    layer = nn.Linear if kind == "Linear" else pytest.importorskip("transformers.pytorch_utils").Conv1D
    model = nn.Sequential(layer(64, 64), nn.Tanh(), layer(64, 64), nn.Tanh(), layer(64, 64)).to(device)
    model[2].requires_grad_(False)
    mx.enable(model)
    for each in (model, twin := twin_of(model)):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
            loss = each(x := inputs(device)).float().square().sum()
        if not autocasts:  # under autocast, a weight's two terms would be summed in another dtype
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
    assert model[0].weight.grad.dtype == torch.float32
    assert_same_gradients(model, twin)


class Runs(nn.Linear):
    def forward(self, action):
        return action(self)


def zero_a_row(layer):
    layer.weight[0] = 0


def limit_the_norm(layer):
    layer.weight.data = layer.weight.data.renorm(2, 0, 0.1)


WRITES = {
    "in place": lambda layer: layer.weight.div_(2),
    "an initializer": lambda layer: nn.init.zeros_(layer.weight),
    "elements": zero_a_row,
    "detached": lambda layer: layer.weight.detach().clamp_(max=0),
    "through data": lambda layer: operator.isub(layer.weight.data, 1),
    "new data": limit_the_norm,
    "a view": lambda layer: layer.weight.view(-1).mul_(2),
    "a row": lambda layer: layer.weight[0].zero_(),
    "a view's data": lambda layer: layer.weight.T.data[1:].add_(1),
    "a chunk": lambda layer: layer.weight.chunk(2)[1].neg_(),
    "a list": lambda layer: torch._foreach_mul_([layer.weight], 2),
}
HIDDEN_WRITES = {
    "out": lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
    "a helper": lambda layer: F.relu(layer.weight[0], inplace=True),
}


def clear_memory(weight, count=8):
    """As a kernel does."""
    ctypes.memset(weight.data_ptr(), 0, count)


def replace_the_values(weight):
    weight.data = weight.data * 2


def after_a_graph_break(layer):
    row = layer.weight[0]
    torch._dynamo.graph_break()
    F.relu(row, inplace=True)


def in_place_after_a_graph_break(layer):
    weight = layer.weight
    torch._dynamo.graph_break()
    weight.mul_(2)


UNTRACED_WRITES = {
    "a kernel": lambda layer: clear_memory(layer.weight),
    "a kernel, in suspected code": lambda layer: clear_memory(layer.weight.data),
    "a helper's new data": lambda layer: replace_the_values(layer.weight),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "a graph break": after_a_graph_break,
    "in place, after a graph break": in_place_after_a_graph_break,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_a_pass_is_refused_and_not_lost(write, mode):
    mx.enable(layer := Runs(64, 64))
    with mode(), pytest.raises(RuntimeError, match="a forward pass writes to a weight"):
        layer(WRITES[write])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", HIDDEN_WRITES | UNTRACED_WRITES)
def test_a_write_that_the_code_does_not_show_is_refused_by_the_next_pass(write, mode):
    mx.enable(layer := Runs(64, 64))
    with mode(), pytest.raises(RuntimeError, match="a forward pass writes to a weight"):
        for _ in range(2):
            layer((HIDDEN_WRITES | UNTRACED_WRITES)[write])


@pytest.mark.parametrize("write", WRITES | HIDDEN_WRITES)
def test_a_write_in_compiled_code_is_refused(write):
    torch.compiler.reset()
    mx.enable(layer := Runs(64, 64))
    with torch.no_grad(), pytest.raises(RuntimeError, match="a forward pass writes to a weight"):
        torch.compile(layer, backend="eager")((WRITES | HIDDEN_WRITES)[write])


@pytest.mark.parametrize("write", UNTRACED_WRITES)
def test_a_write_outside_the_graph_that_read_the_weight_is_refused(write):
    torch.compiler.reset()
    mx.enable(layer := Runs(64, 64))
    compiled = torch.compile(layer, backend="aot_eager")
    with torch.no_grad(), pytest.raises(RuntimeError, match="a forward pass writes to a weight"):
        for _ in range(2):
            compiled(UNTRACED_WRITES[write])


@torch.compiler.disable
def multiply_by_pointer(x, weight):
    assert weight.data_ptr()
    return x @ weight


def doubled(weight):
    return 2 * weight


def uses_a_kernel(layer):
    weight = layer.weight
    return multiply_by_pointer(weight, weight) + doubled(weight)


def uses_a_kernel_and_looks_suspect(layer):
    weight = layer.weight
    return multiply_by_pointer(weight, weight).add_(doubled(weight))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("use", [uses_a_kernel, uses_a_kernel_and_looks_suspect])
def test_a_kernel_may_read_the_cast(device, use, is_compiled):
    torch.compiler.reset()
    mx.enable(layer := Runs(64, 64, device=device))
    model = torch.compile(layer, backend="aot_eager") if is_compiled else layer
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    for _ in range(3):
        layer.zero_grad()
        twin = twin_of(layer)
        for each in (model, twin):
            each(use).sum().backward()
        assert_same_gradients(layer, twin)
        optimizer.step()


def test_a_write_that_is_made_once_is_refused_by_the_next_step(device):
    mx.enable(layer := Runs(64, 64, device=device))
    layer(lambda layer: replace_the_values(layer.weight))
    torch.get_device_module(device).synchronize()
    with pytest.raises(RuntimeError, match="a forward pass writes to a weight"):
        torch.optim.SGD(layer.parameters()).step()


def test_a_pass_that_a_traceback_keeps_is_not_blamed_for_a_later_step():
    mx.enable(layer := Runs(64, 64))
    with pytest.raises(ZeroDivisionError) as kept:
        layer(lambda layer: layer.weight.data_ptr() / 0)
    layer(uses_a_kernel).sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()  # which counts no version
    del kept
    gc.collect()
    assert torch.equal(layer(uses_a_kernel), twin_of(layer)(uses_a_kernel))


READS = {
    "a copy that is changed": lambda layer: layer.weight.data.clone().mul_(1),
    "rows that are copied": lambda layer: layer.weight[torch.arange(64)].mul_(1),
    "deepcopy": lambda layer: copy.deepcopy(layer.weight.data),
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer.weight.data)),
    "compiled": lambda layer: torch.compile(lambda x: x * 1, backend="aot_eager", fullgraph=True)(layer.weight),
}


@pytest.mark.parametrize("read", READS)
def test_copies_that_are_made_in_a_pass_are_plain(read):
    mx.enable(layer := Runs(64, 64))
    values = layer(READS[read])
    assert type(values) is torch.Tensor and torch.equal(values, twin_of(layer).weight)


@pytest.mark.parametrize("change", [parametrizations.weight_norm, lambda layer: prune.identity(layer, "weight")])
def test_taking_a_cast_weight_away_is_refused(change):
    handle = mx.enable(model := Model())
    with pytest.raises(RuntimeError, match="pruned, parametrized or deleted"):
        change(model.read)
    assert torch.equal(model(inputs()), twin_of(Model())(inputs()))
    handle.remove()
    parametrizations.weight_norm(model.read)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has none")
def test_scripting_is_refused_until_mxshard_is_off():
    handle = mx.enable(model := nn.Sequential(nn.Linear(64, 64)))
    with pytest.raises(RuntimeError, match=r"torch\.jit\.script.*remove"):
        torch.jit.script(model)
    assert torch.equal(model(inputs()), twin_of(model)(inputs()))
    handle.remove()
    assert torch.equal(torch.jit.script(model)(inputs()), model(inputs()))


def test_lora_on_a_stack_sees_the_cast_and_leaves_the_master():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=["0.stack"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(Model()), config)
    twin, masters = copy.deepcopy(model), dict(model.named_parameters())
    cast = mx.enable(model).report().cast
    for name, param in twin.named_parameters():
        if name in cast:
            param.data = oracle.round_trip(param, "square", mx.SQUARE, param.dtype)
    for _ in range(2):
        losses = [each(inputs()) for each in (model, twin)]
        assert torch.equal(*losses)
        sum(losses).backward()
    assert all(model.get_parameter(name) is param for name, param in masters.items())
    assert all(
        torch.equal(model.get_parameter(name).grad, param.grad)
        for name, param in twin.named_parameters()
        if param.requires_grad
    )


def shares_global_scales():
    mx.enable(model := four_bit_models.build(), mx.NVFP4)
    (twin := copy.deepcopy(model)).load_state_dict(
        four_bit_models.decoded(
            {name: each for name, each in model.state_dict().items() if each.dim() > 1}, mx.NVFP4, torch.float32
        ),
        strict=False,
    )
    x = four_bit_models.inputs(0, torch.float32)
    assert torch.equal(model(x), twin(x))


def test_fused_layers_share_their_global_scale():
    run_ranks(1, shares_global_scales)


def starts_as_under_zero():
    for recipe in (mx.SQUARE, mx.NVFP4):
        for start in (weights(), {name: cast(each, recipe) for name, each in weights().items()}):
            plain, zero = (Run(kind, start, 1e-4, recipe) for kind in ("plain", "zero"))
            for _ in range(2):
                assert_equal(first := plain.step(), zero.step())
                assert_equal(plain.masters(), zero.masters())
                assert 0.7 < movement(first, plain.step(), 1e-4) < 1.3
                for run in (plain, zero):
                    run.load(start)
            assert plain.handle.health() == zero.handle.health()
            format = "nvfp4" if recipe is mx.NVFP4 else "mxfp8"
            assert_same_entries(*(dict(mx.export_weights(run.source, format=format)) for run in (plain, zero)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_loaded_masters_health_and_exports_are_as_under_zero(backend):
    run_ranks(1, starts_as_under_zero, backend=backend)


def multiplies_as_under_fsdp():
    from frameworks import llama

    choice.SHORTEST_SIDE = 32
    tokens, results = torch.arange(24, device=rank_device()).view(2, 12), []
    for is_sharded in (False, True):
        model = llama().to(rank_device(), torch.bfloat16)
        model.model.layers[0].mlp.requires_grad_(False)
        if is_sharded:
            model.blocks = [*model.model.layers]
            shard(model)
        assert len(mx.enable(model, compute="fp8", frozen="mxfp8").report().fp8) == 14
        (loss := model(tokens, labels=tokens).loss).backward()
        grads = [param.grad for param in model.parameters() if param.requires_grad]
        results.append([loss, *(grad.to_local() if is_sharded else grad for grad in grads)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("backend", BACKENDS)
def test_fp8_products_are_those_of_fsdp(backend):
    run_ranks(1, multiplies_as_under_fsdp, backend=backend)


@pytest.mark.parametrize("compute", ["decoded", "fp8"])
def test_frozen_bytes_follow_their_model(device, compute, monkeypatch):
    """Lightning moves a model to the CPU after each stage."""
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32)
    model, x = nn.Linear(64, 64, bias=False).requires_grad_(False).to(device), inputs(device).detach()
    mx.enable(model, compute=compute, frozen="mxfp8")
    weight, expected, codes = model.weight, model(x), weakref.ref(model.weight.codes)
    model.to("cpu", torch.float16).float()
    assert weight.codes.device.type == "cpu" and (codes() is None or codes() is weight.codes)
    assert torch.equal(model.to(device)(x), expected) and model.weight is weight


def trains_under_ddp():
    rank, device = dist.get_rank(), rank_device()
    for is_wrapped_first in (True, False):
        model = Model().to(device)
        model.read.requires_grad_(False)
        twin = DistributedDataParallel(twin_of(model))
        wrapped = DistributedDataParallel(model) if is_wrapped_first else None
        handle = mx.enable(wrapped or model, frozen="mxfp8")
        wrapped = wrapped or DistributedDataParallel(model)
        assert handle.report().frozen == ("read.weight",)
        for each in (wrapped, twin):
            each(inputs(device, rank)).backward()
        assert_same_gradients(model, twin)
        torch.optim.AdamW(model.parameters()).step()
        assert torch.equal(wrapped(inputs(device)), twin_of(model)(inputs(device)))
        handle.remove()
        assert torch.equal(model.read.weight, twin.module.read.weight)
    with pytest.raises(ValueError, match="on rank 1: exclude has 'nothing'"):
        mx.enable(wrapped, exclude=["nothing"] * rank)


@pytest.mark.parametrize("backend", BACKENDS)
def test_under_ddp(backend):
    run_ranks(2, trains_under_ddp, backend=backend)


REFUSALS = {
    "needs FSDP2 or ZeroOptimizer": {"gradients": "mxfp8"},
    "two planes need FSDP2": {"recipe": mx.Recipe()},
    "products of NVFP4 weights are decoded": {"recipe": mx.NVFP4, "compute": "fp8"},
    "no weight is selected": {"exclude": ["*"]},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        mx.enable(model := Model(), **REFUSALS[message])
    assert torch.equal(model(inputs()), Model()(inputs()))


def test_the_report_says_why_auto_decodes():
    assert "Products are decoded: FP8 products need" in str(mx.enable(Model(), mx.NVFP4))

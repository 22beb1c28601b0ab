"""Bound layers: the gated MLP as one node, weights that leave the gather ready, and compute="auto"."""

import copy
import functools
import io
import warnings

import oracle
import oracle_products
import pytest
import torch
import torch.nn.functional as F
from oracle_products import assert_is_product
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16, shard
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mxshard as mx
from mxshard.compute import arguments, choice, layers, products
from mxshard.formats.gates import Gate
from mxshard.tensors import operands

FUSED = "FP8 GEMMs in a gated MLP"


class MLP(nn.Module):
    def __init__(self, formula=None, width=64, inner=96, bias=False):
        super().__init__()
        self.b, self.c, self.a = (
            nn.Linear(*sides, bias=bias) for sides in ((width, inner), (inner, width), (width, inner))
        )
        self.formula, self.seen = formula or (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x))), []

    def forward(self, x):
        return self.formula(self, x)


class JoinedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down, self.act = nn.Linear(64, 192, bias=False), nn.Linear(96, 64, bias=False), nn.GELU("tanh")

    def forward(self, hidden_states):
        gate, up = self.both(hidden_states).chunk(2, dim=-1)
        return self.down(up * self.act(gate))


@pytest.fixture(autouse=True)
def small_layers_use_fp8(monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32)


def from_16_tokens(inputs, outputs, gemms, is_gated=False, joined=0):
    return 8 if is_gated else 16


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def zero_model(*modules, compute="fp8", **options):
    model = nn.Sequential(*modules)
    return model, mx.ZeroOptimizer(model, torch.optim.SGD, compute=compute, **options)


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma2", "Phi3", "Mistral"])
def test_transformers_mlps_are_fused(name):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, num_hidden_layers=1, vocab_size=50, pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: None)  # so that the layer is not fused
    paths = mx.ZeroOptimizer(model, torch.optim.SGD, compute="fp8").report().paths
    assert {(".mlp." in name, path) for name, path in paths.items()} == {(True, FUSED), (False, "FP8 GEMMs")}


@pytest.mark.parametrize("kind", [MLP, JoinedMLP])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_product_of_a_fused_mlp(device, kind, dtype, monkeypatch):
    """Each product is held to the oracle, given what the casts before it read; and those to their definition."""
    torch.manual_seed(0)
    mlp, casts = kind(), []
    inner, down = ((mlp.a, mlp.b), mlp.c) if kind is MLP else ((mlp.both,), mlp.down)
    inner[-1].weight.data *= 8
    masters = torch.cat([layer.weight.detach() for layer in inner]), down.weight.detach().clone()
    model, optimizer = zero_model(mlp.to(device), param_dtype=dtype)
    assert set(optimizer.report().paths.values()) == {FUSED}

    def recording(cast):
        return lambda *args: casts.append((args, cast(*args))) or casts[-1][1]

    def prepare(*args, **options):
        product = products.prepare(*args, **options)
        return product._replace(cast_input=recording(product.cast_input), cast_grad=recording(product.cast_grad))

    monkeypatch.setattr(layers, "prepare", prepare)
    x, grad = (randn(3, 7, 64, seed=seed).to(device, dtype) for seed in (0, 1))
    y = model(x.requires_grad_())
    grad_x, *grads = torch.autograd.grad(y, [x, down.weight, *(layer.weight for layer in inner)], grad)

    (_, cast_x), ((hidden,), product), (_, cast_grad), ((_, grad_product), grad_hidden) = casts
    assert mlp._mxshard_binding.form.gate == Gate("silu" if kind is MLP else "gelu_tanh") and y.shape == x.shape
    first, second = (oracle_products.value_of(*oracle_products.shifted(master)) for master in masters)

    def as_bytes(cast):
        return oracle.raw(cast[0]), oracle.values(cast[1])

    def value(cast):
        return oracle_products.value_of(*as_bytes(cast))

    def over_tokens(cast):
        return oracle_products.value_of(*oracle_products.over_tokens(*as_bytes(cast)))

    assert_is_product(hidden, value(cast_x), first.T)
    assert_is_product(y.view(21, 64), value(product), second.T)
    assert_is_product(grad_product, value(cast_grad), second)
    assert_is_product(grad_x.view(21, 64), value(grad_hidden), first)
    assert_is_product(grads[0], over_tokens(cast_grad).T, over_tokens(product))
    assert_is_product(torch.cat(grads[1:]), over_tokens(grad_hidden).T, over_tokens(cast_x))
    optimizer.remove()
    (plain,) = torch.autograd.grad(model(x), x, grad)
    assert len(casts) == 4 and (plain - grad_x).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize("compute", ["fp8", "decoded"])
def test_three_weights_of_unequal_rows_are_one_product_of_an_operand_that_is_already_cast(device, compute):
    torch.manual_seed(0)
    qkv = [nn.Linear(64, rows, bias=False) for rows in (96, 32, 32)]
    qkv[1].weight.data *= 8
    master = torch.cat([layer.weight.detach() for layer in qkv])
    zero_model(*(layer.to(device) for layer in qkv), compute=compute)
    weights, x, grad = [layer.weight for layer in qkv], randn(21, 64), randn(21, 160, seed=1)
    assert arguments.can_join(weights) and not arguments.can_join([weights[0], torch.empty(24, 64, device=device)])
    product, matrices = products.prepare(x.to(device), weights, torch.float32), products.matrices_of(weights)
    of_x, of_grad = oracle_products.per_token(x), oracle_products.per_token(grad)
    cast_x, cast_grad = (
        operands.Operand(torch.from_numpy(codes).view(operands.E4M3).to(device), torch.from_numpy(scales).to(device))
        for codes, scales in (of_x, of_grad)
    )
    value_of = oracle_products.value_of
    joined = value_of(*oracle_products.shifted(master))
    assert_is_product(products.times_weights(product, cast_x, matrices, 1), value_of(*of_x), joined.T)
    assert_is_product(products.times_weights(product, cast_grad, matrices, 0), value_of(*of_grad), joined)
    grads = products.weight_gradients(product, cast_grad, cast_x)
    assert [each.shape for each in grads] == [each.shape for each in weights]
    over_tokens = [value_of(*oracle_products.over_tokens(*each)) for each in (of_grad, of_x)]
    assert_is_product(torch.cat(grads), over_tokens[0].T, over_tokens[1])


def test_blackwells_joined_product_equals_those_of_its_weights():
    weights, x = [randn(rows, 64, seed=rows) * rows for rows in (96, 32, 64)], randn(21, 64)

    def times(weights):
        product = products.prepare(x, weights, torch.float32, native=True)
        return products.times_weights(product, product.cast_input(x), products.matrices_of(weights), 1)

    torch.testing.assert_close(times(weights), torch.cat([times([each]) for each in weights], 1))


@pytest.mark.parametrize("rows", [40, 96])
def test_weights_that_were_replaced_and_no_longer_fit_together_are_not_fused(rows):
    """The gate is still held as bytes, or the sides are no longer multiples of 16."""
    zero_model(mlp := MLP())
    mlp.b.weight, mlp.c.weight = nn.Parameter(randn(rows, 64)), nn.Parameter(randn(64, rows))
    if rows != 96:
        mlp.a.weight = nn.Parameter(randn(rows, 64, seed=1))
    assert torch.equal(mlp(x := randn(5, 64)), MLP.forward(mlp, x))


def test_hooks_adapters_and_patches_take_the_plain_path():
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(0)
    x, start, calls = randn(5, 64), MLP(), []
    unfused = copy.deepcopy(start)
    unfused.formula = lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) * 1
    plain, optimizer = zero_model(unfused)
    assert set(optimizer.report().paths.values()) == {"FP8 GEMMs; not fused: its forward computes something else"}

    model, optimizer = zero_model(mlp := copy.deepcopy(start))
    fused = model(x)
    assert type(fused.grad_fn).__name__ == "GatedMLPBackward"

    def assert_plain(reason):
        assert torch.equal(y := model(x), plain(x)) and type(y.grad_fn).__name__ != "GatedMLPBackward"
        assert set(optimizer.report().paths.values()) == {f"FP8 GEMMs; not fused: {reason}"} and reason in str(
            optimizer.report()
        )

    for register in (mlp.a.register_forward_hook, nn.modules.module.register_module_forward_pre_hook):
        with register(lambda *_: calls.append(1)):
            assert_plain("hooks")
        assert calls and torch.equal(model(x), fused)
    mlp.c.forward = functools.partial(bound := mlp.c.forward)
    assert_plain("a patched forward")
    mlp.c.forward, mlp.formula = bound, unfused.formula
    assert_plain("changed since mxshard was turned on")

    biased = zero_model(MLP(bias=True))[1].report()
    assert set(biased.paths.values()) == {"FP8 GEMMs; not fused: biases"}
    adapted = inject_adapter_in_model(LoraConfig(target_modules=["a"], init_lora_weights=False), copy.deepcopy(start))
    expected = adapted(x)
    model, optimizer = zero_model(adapted, frozen="mxfp8")
    assert FUSED not in str(optimizer.report()) and (model(x) - expected).norm() < 0.1 * expected.norm()


def test_what_auto_leaves_to_torch_and_what_it_refuses(monkeypatch):
    monkeypatch.setattr(choice, "fewest_tokens", from_16_tokens)
    (model, _), x = zero_model(JoinedMLP(), nn.Linear(64, 64), compute="auto"), randn(20, 64).requires_grad_()
    plain = copy.deepcopy(model)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(model(x), plain(x))
    assert torch.equal(model(AsyncCollectiveTensor(x.detach())), model(x))
    scripted = torch.jit.script(plain) if hasattr(torch.jit, "script") else plain  # torch 2.16 has none
    assert torch.equal(torch.fx.symbolic_trace(model)(x[:2]), scripted(x[:2]))
    with pytest.raises(RuntimeError, match='is_grads_batched=True, use compute="decoded"'):
        torch.autograd.grad(model(x), x, randn(2, 20, 64), is_grads_batched=True)
    with pytest.raises(RuntimeError, match=r"only quantized bytes.*frozen"):
        zero_model(plain[1].requires_grad_(False), plain[0], compute="auto", frozen="mxfp8")[0][0].weight.data_ptr()


@pytest.mark.parametrize("compute", ["fp8", "auto"])
def test_copies_are_plain_and_removal_unbinds(compute, monkeypatch):
    monkeypatch.setattr(choice, "fewest_tokens", from_16_tokens)
    model, optimizer = zero_model(JoinedMLP(), nn.Linear(64, 64), compute=compute)
    x, copied = randn(20, 64), copy.deepcopy(model)
    in_fp8 = model(x)
    saved = [module.forward for module in model]
    del model[1].forward  # as whoever undoes a patch of their own does
    copy.deepcopy(model)
    optimizer.remove()
    assert all(torch.equal(forward(x), module(x)) for forward, module in zip(saved, model, strict=True))
    copied.load_state_dict(model.state_dict())  # removal restores the masters
    assert not any("forward" in vars(module) for module in model.modules())
    assert not torch.equal(model(x), in_fp8) and torch.equal(copied(x), model(x))


def test_a_pickle_of_a_bound_layer_is_plain():
    layer, x = nn.Linear(64, 64), randn(20, 64)
    expected = layer(x)
    layers.Binding(layer, 0, False).attach()
    torch.save(layer, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), expected) and not torch.equal(layer(x), expected)


def test_where_fp8_pays_on_a_hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    gpu, cpu = choice.fp8_gemms_of(torch.device("cuda", 0)), choice.fp8_gemms_of(torch.device("cpu"))
    assert choice.fewest_tokens(4096, 4096, gpu) < 4096 < choice.fewest_tokens(2048, 2048, gpu) < 16384
    assert 64 < choice.fewest_tokens(4096, 12288, gpu, is_gated=True) < 2048
    assert choice.fewest_tokens(512, 512, gpu) is None and choice.fewest_tokens(8192, 8192, cpu) is None
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert choice.fp8_gemms_of(torch.device("cuda", 0)) == "none"


def test_auto_decodes_on_a_device_without_fp8():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, optimizer = zero_model(MLP(), compute="auto")
    report = optimizer.report()
    assert not report.fp8 and set(report.decoded.values()) == {"FP8 does not pay for it on this device"}
    assert not any("forward" in vars(module) for module in model.modules())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.mlp = nn.Linear(64, 64), MLP()

    def forward(self, x):
        return x + self.mlp(self.mix(x))


def build(wrap=lambda block: block):
    torch.manual_seed(0)
    model = nn.Sequential(wrap(Block()), wrap(Block()))
    for param in (param for param in model.parameters() if param.dim() == 2):
        param.data[3, 3] = 0.7  # values and scales then give the same largest scale
    return model.to(rank_device())


def enabled(kind, compute, wrap=lambda block: block, frozen="masters", **options):
    model = build(wrap)
    if frozen != "masters":
        model.requires_grad_(False)
        next(param for param in model.parameters() if param.dim() == 1).requires_grad_(True)
    if kind == "zero":
        model.handle = mx.ZeroOptimizer(
            model, torch.optim.SGD, compute=compute, frozen=frozen, param_dtype=torch.bfloat16
        )
    else:
        model.handle = mx.enable_fsdp(shard(model, mp_policy=BF16, **options), compute=compute, frozen=frozen)
    return model


def both_passes(model, *counts):
    """The outputs of as many forward passes, and the inputs' gradients of one backward pass."""
    inputs = [randn(count, 64, seed=count).to(rank_device(), torch.bfloat16).requires_grad_() for count in counts]
    outputs = [model(x) for x in inputs]
    sum(y.float().square().sum() for y in outputs).backward()
    results = [*outputs, *(x.grad for x in inputs)]
    if not isinstance(model.handle, mx.ZeroOptimizer):
        results += [param.grad.to_local().clone() for param in model.parameters() if param.grad is not None]
    model.zero_grad()
    return results


def assert_same(ours, theirs):
    for each, expected in zip(ours, theirs, strict=True):
        oracle.assert_same_bits(each, expected)


def auto_by_token_count():
    choice.SHORTEST_SIDE, choice.fewest_tokens = 32, from_16_tokens
    for kind, options in [
        ("fsdp", {}),
        ("fsdp", {"reshard_after_forward": False}),
        ("fsdp", {"wrap": checkpoint_wrapper}),
        ("fsdp", {"frozen": "mxfp8"}),
        ("zero", {"wrap": checkpoint_wrapper}),
        ("zero", {"frozen": "mxfp8"}),
    ]:
        auto, fp8, decoded = (enabled(kind, compute, **options) for compute in ("auto", "fp8", "decoded"))
        assert set(auto.handle.report().paths.values()) == {"FP8 GEMMs, from 16 tokens", f"{FUSED}, from 8 tokens"}
        first = both_passes(fp8, 21)
        for tokens in (21, 21, 7, 21, 7, 7, 21, 21):
            assert_same(both_passes(auto, tokens), first if tokens == 21 else both_passes(decoded, tokens))
        assert_same(both_passes(fp8, 21), first)
        assert_same(both_passes(auto, 21, 7)[:4:2], first[:2])
        with torch.inference_mode():
            assert torch.equal(auto(randn(21, 64, seed=21).to(rank_device(), torch.bfloat16)), first[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_auto_is_fp8_for_many_tokens_and_decoded_for_few_whatever_came_before(backend):
    run_ranks(2, auto_by_token_count, backend=backend)


def ready_weights():
    choice.SHORTEST_SIDE, choice.fewest_tokens = 32, from_16_tokens
    shifts, field = [], products.Product.shift
    products.Product.shift = property(lambda product: shifts.append(1) or field.__get__(product))
    for compute in ("fp8", "auto"):
        model = enabled("fsdp", compute)
        first = both_passes(model, 21)
        both_passes(model, 33)
        assert not shifts
    both_passes(model, 7)  # it decodes, so the next gathers leave nothing ready
    assert_same(both_passes(model, 21), first)
    assert len(shifts) == 12

    def mask_rows(module, _):
        module.weight.data[:5].zero_()
        module.bias.data[:5].zero_()

    model[0].mix.register_forward_pre_hook(mask_rows)
    model[0].mix.register_forward_hook(lambda module, _, y: shifts.append(y))
    with torch.no_grad():
        model(first[0])
    assert not shifts[-1][:, :5].any() and shifts[-1][:, 5:].all()
    both_passes(model, 21, 7)  # autograd is not told of a write through .data
    (model := enabled("fsdp", "fp8"))[0].mix.register_forward_pre_hook(mask_rows)
    with pytest.raises(RuntimeError, match="Change its master"):
        model(first[0])

    model, x = enabled("zero", "auto"), first[0].detach()
    model[0].mix.weight.data.mul_(64), model[0].mix.bias.data.zero_()
    expected = F.linear(x, model[0].mix.weight)
    assert 0 < (model[0].mix(x) - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(torch.vmap(model[0].mix)(x[None])[0], expected + 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_leave_the_gather_ready_and_no_write_is_dropped(backend):
    run_ranks(2, ready_weights, backend=backend)


def compiled():
    choice.SHORTEST_SIDE, choice.fewest_tokens = 32, from_16_tokens
    for kind, compute in (("fsdp", "fp8"), ("fsdp", "auto"), ("zero", "auto")):
        torch.compiler.reset()
        model, eager, graphs = enabled(kind, compute), enabled(kind, compute), []

        def record(graph, inputs, graphs=graphs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        for block in model:
            block.forward = torch.compile(block.forward, backend=record, fullgraph=True)
        assert_same(both_passes(model, 21), both_passes(eager, 21))
        assert len(graphs) == 1
        for tokens in (40, 7, 35) if kind == "fsdp" else ():
            assert_same(both_passes(model, tokens), both_passes(eager, tokens))
        assert len(graphs) <= 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_blocks_share_one_graph_and_give_the_eager_bytes(backend):
    run_ranks(1, compiled, backend=backend)

"""Fused decoder layers: with adapters, in each way of calling a model, and where they must take the plain path."""

import contextlib
import copy
import functools
import pickle
import threading

import oracle
import peft
import pytest
import torch
import transformers
from decoders import assert_near, causal_model, fused_nodes, plain_and_fused, results, tokens
from ranks import BACKENDS, rank_device, run_ranks
from scaled_gemm import ScaledGemm
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import mxshard as mx
from mxshard.compute import choice
from mxshard.compute.decoders import forms
from mxshard.core import plan
from mxshard.integrations.references import cast_like
from mxshard.tensors import gemm

pytestmark = pytest.mark.filterwarnings("ignore")

EXACT = 2e-4  # FP32 sums in another order
BOTH_LAYERS = ["AfterMixerBackward"] * 2 + ["BeforeMixerBackward"] * 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def products_are_decoded(monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 1 << 20)


@pytest.fixture
def products_are_fp8(monkeypatch, products_are_decoded):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 128)  # which k and v only reach together with q


def paths(handle):
    return set(handle.report().layers.values())


def nodes_of(model, **inputs):
    return fused_nodes(model(tokens(model.device), **inputs).logits)


def with_lora(model, **settings):
    torch.manual_seed(0)
    defaults = {"target_modules": "all-linear", "r": 4, "lora_alpha": 12, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | settings)).train()


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        oracle.assert_same_bits(found[name], each)


@pytest.mark.parametrize(
    ("model_type", "settings", "frozen"),
    [
        ("qwen3", {}, "masters"),
        ("qwen3", {"lora_dropout": 0.3}, "mxfp8"),
        ("qwen2", {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"}, "nvfp4"),
        ("llama", {"rank_pattern": {"k_proj": 8}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True}, "mxfp4"),
        ("phi3", {"lora_dropout": 0.1, "modules_to_save": ["lm_head"]}, "mxfp8"),
    ],
)
def test_lora_is_inside_the_nodes(model_type, settings, frozen):
    """On the CPU, dropout draws the same masks as in PEFT's own layers."""
    plain, fused, handle = plain_and_fused(with_lora(causal_model(model_type), **settings), frozen=frozen)
    assert_near(results(fused), results(plain), EXACT)
    assert paths(handle) == {"fused"} and nodes_of(fused) == BOTH_LAYERS


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("frozen", ["masters", "mxfp8"])
def test_lora_beside_fp8_products(frozen, dropout, products_are_fp8):
    model = with_lora(causal_model(dtype=torch.bfloat16), lora_dropout=dropout).to(DEVICE)
    if dropout:  # a GPU's masks depend on the dtype
        model.bfloat16()
    plain, fused, handle = plain_and_fused(model, frozen=frozen)
    found, expected = results(fused), results(plain)
    assert set(handle.report().paths.values()) == {"FP8 GEMMs in a fused layer"} and len(handle.report().fp8) == 14
    assert_near(found, expected, 0.3)


def test_adapters_that_are_disabled_merged_rescaled_or_exchanged():
    model = with_lora(causal_model(), lora_dropout=0.2)
    model.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    plain, fused, handle = plain_and_fused(model)

    def check(path="fused"):
        assert_near({"": fused(tokens()).logits}, {"": plain(tokens()).logits}, EXACT)
        assert all(each.startswith(path) for each in paths(handle))

    for change in (
        lambda model: model.eval(),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.get_base_model().model.layers[0].mlp.up_proj.set_scale("default", 3),
        lambda model: model.set_adapter("other"),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
    ):
        change(plain), change(fused)
        check()
    for each in (plain, fused):
        each.base_model.set_adapter(["default", "other"])
    check("fused; not its self_attn, which uses several active adapters")


def test_another_kind_of_adapter_keeps_its_own_code():
    plain, fused, handle = plain_and_fused(with_lora(causal_model(), use_dora=True, target_modules=["up_proj"]))
    assert_near(results(fused), results(plain), EXACT)
    assert paths(handle) == {"fused; not its mlp, which uses a variant of LoRA"}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_padded_and_packed_batches(batch, attention):
    model = causal_model("gemma3_text", sliding_window=4)
    model.set_attn_implementation(attention)
    plain, fused, _ = plain_and_fused(model)
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    positions = torch.stack([torch.arange(12) % 5, torch.arange(12) % 7])
    inputs = {"attention_mask": mask} if batch == "padded" else {"position_ids": positions, "use_cache": False}
    assert_near(results(fused, **inputs), results(plain, **inputs), EXACT)
    assert nodes_of(fused, **inputs) == BOTH_LAYERS


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_changes_no_bit_and_keeps_nothing(lora, reentrant, products_are_fp8):
    model = causal_model(dtype=torch.bfloat16, use_cache=False)
    model.set_attn_implementation("eager")  # whose backward pass is deterministic on a GPU too
    model.enable_input_require_grads()
    model = (with_lora(model, lora_dropout=0.1) if lora else model).to(DEVICE)
    mx.enable(model, compute="fp8")
    expected, before = results(model), saved_bytes(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_bits(results(model), expected)
    assert saved_bytes(model) < before / 2


def saved_bytes(model):
    """Of the activations that a forward pass keeps, in whole storages."""
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = model(tokens(model.device, length=64))
    weights = {param.untyped_storage().data_ptr() for param in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights and output is not None)


def test_a_fused_model_keeps_under_half_for_its_backward_pass(products_are_fp8):
    model = causal_model(depth=4, dtype=torch.bfloat16, use_cache=False)
    before = saved_bytes(model)
    mx.enable(model, compute="fp8")
    assert saved_bytes(model) < before / 2


def test_a_hook_that_comes_between_the_passes_does_not_change_the_recomputation():
    model = causal_model(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plain, fused, _ = plain_and_fused(model)
    for each in (plain, fused):
        loss = each(tokens(), labels=tokens()).loss
        each.model.layers[0].input_layernorm.register_forward_hook(lambda *_: None)
        loss.backward()
    assert_near(*({name: param.grad for name, param in each.named_parameters()} for each in (fused, plain)), EXACT)


def test_a_cache_and_generate():
    plain, fused, handle = plain_and_fused(causal_model().eval())
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (dict(enumerate(each.generate(tokens(), **options).logits)) for each in (fused, plain))
    assert_near(found, expected, EXACT)
    assert paths(handle) == {"fused"}


def test_a_routers_loss_and_other_extra_outputs():
    model = causal_model("qwen3_moe", router_aux_loss_coef=1.0)
    model.set_attn_implementation("eager")
    plain, fused, _ = plain_and_fused(model)
    assert_near(results(fused, output_router_logits=True), results(plain, output_router_logits=True), EXACT)
    assert nodes_of(fused, output_router_logits=True, output_hidden_states=True) == BOTH_LAYERS
    found, expected = (each(tokens(), output_attentions=True).attentions for each in (fused, plain))
    assert len(found) == 2 and all(map(torch.equal, found, expected))
    assert nodes_of(fused) == BOTH_LAYERS


def test_autocast_with_fp32_masters(products_are_fp8):
    plain, fused, handle = plain_and_fused(causal_model().to(DEVICE))
    found = []
    for model in (fused, plain):
        model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
        found.append(results(model))
    assert_near(*found, 0.3)
    assert paths(handle) == {"fused"}


@pytest.mark.parametrize("sides", [(100, 200, 20), (144, 136, 48)])
@pytest.mark.parametrize("shortest", [32, 1 << 20])
def test_any_width(sides, shortest, monkeypatch, device):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", shortest)
    sizes = dict(zip(("hidden_size", "intermediate_size", "head_dim"), sides, strict=True))
    plain, fused, _ = plain_and_fused(causal_model("phi3", depth=1, **sizes).to(device))
    ids = tokens(device, 1, 4)
    assert_near(results(fused, input_ids=ids), results(plain, input_ids=ids), 0.3 if shortest == 32 else EXACT)
    assert len(fused_nodes(fused(ids).logits)) == 2


def test_blackwells_products_against_the_emulation(products_are_fp8, monkeypatch):
    model = with_lora(causal_model("qwen2", dtype=torch.bfloat16), lora_alpha=1).requires_grad_()
    given, emulation = plan.Choice, ScaledGemm()

    def scaled_mm(*args, **kwargs):
        with emulation:
            return torch.nn.functional.scaled_mm(*args, **kwargs).to(kwargs["output_dtype"])

    monkeypatch.setattr(plan, "Choice", lambda *args: given(*args[:4], "mxfp8", args[5]))
    monkeypatch.setattr(gemm, "has_mxfp8_gemm", lambda device: True)
    monkeypatch.setattr(gemm, "scaled_mm", scaled_mm)
    plain, fused, handle = plain_and_fused(model, exclude=["*lora_*"])
    assert_near(results(fused), results(plain), 0.3)
    assert emulation.calls == 2 * 4 * 3  # layers, projections, and products of each
    assert set(handle.report().paths.values()) == {"FP8 GEMMs in a fused layer"}


class DoubledNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return 2 * modeling_llama.LlamaRMSNorm.forward(self, x)


class ClampedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return modeling_llama.LlamaRMSNorm.forward(self, x.clamp(max=1e4))


def hook_on(name):
    return lambda layer, _: layer.get_submodule(name).register_forward_hook(lambda _, __, result: result * 2)


def turned_back(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.cat([x[..., 32:], -x[..., :32]], -1))


def clipped(layer, monkeypatch):
    def interface(module, q, *args, **kwargs):
        return modeling_llama.eager_attention_forward(module, q.clamp(-0.1, 0.1), *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", interface)


def parametrized_bias(layer, _):
    layer.mlp.down_proj.bias = nn.Parameter(torch.ones(128))
    nn.utils.parametrize.register_parametrization(layer.mlp.down_proj, "bias", nn.Tanh())


CHANGES = {
    "a hook on a norm": (hook_on("input_layernorm"), "not fused: hooks"),
    "a hook on a linear layer": (hook_on("self_attn.k_proj"), "not fused: hooks"),
    "a hook on the MLP": (hook_on("mlp"), "not fused: hooks"),
    "a hook on the layer": (hook_on(""), "fused"),
    "a patched MLP": (lambda layer, _: setattr(layer.mlp, "forward", torch.tanh), "not fused: a patched forward"),
    "another activation": (lambda layer, _: setattr(layer.mlp, "act_fn", nn.Tanh()), "fused; not its mlp"),
    "another epsilon": (lambda layer, _: setattr(layer.input_layernorm, "variance_epsilon", 0.5), "fused"),
    "another scale": (lambda layer, _: setattr(layer.self_attn, "scaling", 0.9), "fused"),
    "a doubled norm": (lambda layer, _: setattr(layer, "input_layernorm", DoubledNorm(128)), "not fused: it is not"),
    "a clamped norm": (lambda layer, _: setattr(layer, "input_layernorm", ClampedNorm(128)), "not fused: it is not"),
    "a new bias": (
        lambda layer, _: setattr(layer.mlp.up_proj, "bias", nn.Parameter(torch.ones(256))),
        "not fused: it has",
    ),
    "parametrized biases": (parametrized_bias, "not fused: it has a weight or a bias that is not a parameter"),
    "a wrapped forward": (lambda layer, _: setattr(layer, "forward", functools.partial(layer.forward)), "fused"),
    "another rotation": (turned_back, "fused; not its self_attn, which uses another rotation"),
    "another attention": (clipped, "fused"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step_is_followed_and_reported(change, monkeypatch):
    plain, fused, handle = plain_and_fused(causal_model("llama"))
    results(fused)
    apply, path = CHANGES[change]
    for model in (plain, fused):
        apply(model.model.layers[1], monkeypatch)
    assert_near(results(fused), results(plain), EXACT)
    found = handle.report().layers["model.layers.1"]
    assert found == path or (found.startswith(path) and path != "fused")
    assert found in str(handle)


def test_adapters_that_are_cast_are_multiplied_as_cast():
    model = with_lora(causal_model(depth=1), r=32)
    plain, fused, handle = plain_and_fused(model, select=lambda name, _: "_proj" in name)
    assert_near(results(fused), results(plain), EXACT)
    assert paths(handle) == {"not fused: it has adapters that are cast"}


def test_autocast_around_only_the_backward_pass_changes_no_gradient_of_a_node():
    _, fused, _ = plain_and_fused(causal_model(depth=1))
    found = []
    for is_enabled in (False, True):
        total = fused.model(tokens()).last_hidden_state.sum()
        with torch.autocast("cpu", enabled=is_enabled):
            found += torch.autograd.grad(total, fused.model.layers[0].mlp.up_proj.weight)
    oracle.assert_same_bits(*found)


def test_a_call_in_another_thread_does_not_take_the_cache_away(monkeypatch):
    _, fused, _ = plain_and_fused(causal_model(depth=1))
    other = threading.Thread(target=fused, args=[tokens()], kwargs={"use_cache": False})

    def interrupted(modules):
        if other.ident is None:
            other.start()
            other.join()

    monkeypatch.setattr(forms, "obstacle_inside", interrupted)
    assert fused(tokens(), use_cache=True).past_key_values.get_seq_length() == 12


def with_a_hook(model):
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    return model


def with_a_patched_layer(model):
    model.model.layers[0].forward = functools.partial(model.model.layers[0].forward)
    return model


def with_two_adapters(model):
    model = with_lora(model, init_lora_weights=True)
    model.add_adapter("other", peft.LoraConfig(target_modules=["up_proj"]))
    model.base_model.set_adapter(["default", "other"])
    return model


POLICIES = {
    "LoRA": lambda model: with_lora(model, init_lora_weights=True),
    "two adapters on the MLP": with_two_adapters,
    "LoRA with a bias": lambda model: with_lora(model, init_lora_weights=True, lora_bias=True),
    "IA3 on attention": lambda model: peft.get_peft_model(
        model, peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    ),
    "a saved norm": lambda model: with_lora(model, init_lora_weights=True, modules_to_save=["input_layernorm"]),
    "a hook": with_a_hook,
    "a patched layer": with_a_patched_layer,
}


@pytest.mark.parametrize("shortest", [128, 1 << 20])
@pytest.mark.parametrize("kind", POLICIES)
def test_a_reference_rounds_like_its_untrained_policy(kind, shortest, monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", shortest)
    reference = causal_model(depth=1, dtype=torch.bfloat16)
    policy = POLICIES[kind](copy.deepcopy(reference))
    handle = cast_like(reference, policy, mx.enable(policy, compute="fp8"))
    with torch.no_grad():
        expected = reference(tokens()).logits
    oracle.assert_same_bits(policy(tokens()).logits.detach(), expected)
    assert (paths(handle) == {"fused"}) == (kind == "LoRA")


@pytest.mark.parametrize("kind", ["LoRA", "two adapters on the MLP", "LoRA with a bias"])
def test_a_base_rounds_like_its_untrained_adapters(kind):
    """Without a `ref_model`, TRL's reference is the policy with its adapters disabled."""
    policy = POLICIES[kind](causal_model(depth=1, dtype=torch.bfloat16))
    mx.enable(policy, compute="fp8")
    with torch.no_grad(), policy.disable_adapter():
        expected = policy(tokens()).logits
    oracle.assert_same_bits(policy(tokens()).logits.detach(), expected)


@pytest.mark.parametrize("holder", ["a storage", "a hook for saved tensors"])
def test_logits_that_can_still_be_read_are_not_overwritten(holder):
    _, fused, _ = plain_and_fused(causal_model(depth=1))
    logits = torch.randn(1, 4, 8, requires_grad=True) * 2
    expected, held = logits.detach().clone(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x)
    if holder == "a storage":
        held.append(logits.untyped_storage())
    with contextlib.nullcontext() if held else hooks:
        loss = fused.loss_function(logits, torch.arange(4)[None], 8)
    del logits
    loss.backward()
    found = torch.empty(0).set_(held[0]) if holder == "a storage" else held[0].detach()
    oracle.assert_same_bits(found.view_as(expected), expected)


def test_learned_angles_get_their_gradient():
    plain, fused, _ = plain_and_fused(causal_model("llama"))
    for model in (plain, fused):
        model.gain = nn.Parameter(torch.ones(()))
        model.model.rotary_emb.register_forward_hook(lambda _, __, pair, model=model: (pair[0] * model.gain, pair[1]))
    found = results(fused)
    assert "gain" in found
    assert_near(found, results(plain), EXACT)


def test_the_compiler_and_dispatch_modes_see_the_plain_layer():
    plain, fused, handle = plain_and_fused(causal_model(depth=1, use_cache=False))
    expected = results(plain)
    assert paths(handle) == {"fused once it is called outside of torch.compile"}
    with FlopCounterMode(display=False):
        assert nodes_of(fused) == []
    fused.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_near(results(fused), expected, EXACT)
    assert paths(handle) == {"not fused: it is traced, as by torch.compile"}


def test_a_copy_a_pickle_and_a_removed_model_are_plain():
    model = causal_model()
    expected = results(model)
    handle = mx.enable(model, compute="fp8")
    results(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    handle.remove()
    for each in (*copies, model):
        assert_same_bits(results(each), expected)


def test_a_second_derivative_is_refused():
    _, fused, _ = plain_and_fused(causal_model(depth=1))
    with pytest.raises(RuntimeError, match=r'no second derivative.*compute="decoded"'):
        torch.autograd.grad(fused(tokens()).logits.sum(), [*fused.parameters()], create_graph=True)


def on_each_transport():
    choice.SHORTEST_SIDE = 128
    mesh = init_device_mesh(rank_device().type, (2,))
    given = plan.Choice
    plan.Choice = lambda *args: given(*args[:4], "fp8", args[5])
    for compute, fewest, lora in [("fp8", 1, False), ("auto", 1, False), ("auto", 999, False), ("auto", 1, True)]:
        choice.fewest_tokens = lambda *_, fewest=fewest, **__: fewest
        found = {}
        for transport in ("plain", "fsdp", "zero"):
            model = causal_model(dtype=torch.bfloat16, use_cache=False)
            model.set_attn_implementation("eager")
            model = (with_lora(model) if lora else model).to(rank_device(), torch.bfloat16)
            options = {"compute": compute, "frozen": "mxfp8" if lora else "masters"}
            if transport == "fsdp":
                for module in (*(each for each in model.modules() if "DecoderLayer" in type(each).__name__), model):
                    fully_shard(module, mesh=mesh)
            handle = (
                mx.ZeroOptimizer(model, torch.optim.SGD, **options)
                if transport == "zero"
                else mx.enable(model, **options)
            )
            for _ in range(1 if transport == "zero" else 2):  # the second finds its weights ready
                step = results(model)
            assert paths(handle) == {"fused"}
            found[transport] = {
                name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in step.items()
            }
        oracle.assert_same_bits(found["zero"]["logits"], found["plain"]["logits"])
        oracle.assert_same_bits(found["fsdp"]["logits"], found["plain"]["logits"])
        assert_near(found["fsdp"], found["plain"], 0.02)  # a first backward pass spreads the masters


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_transport_gives_the_same_logits(backend):
    run_ranks(2, on_each_transport, backend=backend)

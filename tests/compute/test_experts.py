"""Stacks of experts in FP8: transformers' blocks as one node, and `torch._grouped_mm`."""

import copy
import functools
import io
import types

import oracle
import oracle_products
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle_products import assert_is_product, per_token, value_of
from ranks import BACKENDS, rank_device, run_ranks
from sharding import BF16
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

import mxshard as mx
from mxshard.compute import choice, stacks
from mxshard.compute.reading import Reading
from mxshard.compute.recognition import experts_gate
from mxshard.formats.gates import Gate
from mxshard.fsdp import enable
from mxshard.integrations.references import cast_like

FUSED, GROUPED = "grouped FP8 GEMMs in a block of experts", "grouped FP8 GEMMs"
SIDES = {"hidden_size": 96, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50, "num_experts_per_tok": 2}
SIDES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
KINDS = {
    "Qwen3Moe": {"moe_intermediate_size": 48, "num_experts": 4},
    "Mixtral": {"num_local_experts": 4},
    "DeepseekV3": {"moe_intermediate_size": 48, "n_routed_experts": 4, "n_group": 1, "topk_group": 1},
    "GptOss": {"num_local_experts": 4, "head_dim": 16},
}
KINDS["DeepseekV3"] |= {"first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32}


def use_fp8_for_small_layers(set_attribute=setattr):
    set_attribute(choice, "SHORTEST_SIDE", 128)  # stacks, and no linear layer
    set_attribute(choice, "fewest_tokens", lambda *_, **__: 16)


@pytest.fixture(autouse=True)
def small_stacks_use_fp8(monkeypatch):
    use_fp8_for_small_layers(monkeypatch.setattr)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def on_the_grid(module):
    """Its weights then equal their cast."""
    for name, param in module.named_parameters():
        if param.dim() > 2:
            param.data = oracle.round_trip(param.data, "square", mx.SQUARE, torch.float32).contiguous()
        elif "proj_bias" in name:
            param.data.normal_()
    return module


def model_of(kind, **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIDES | KINDS[kind] | changes)
    return on_the_grid(transformers.AutoModelForCausalLM.from_config(config))


def experts_of(kind):
    return model_of(kind).model.layers[0].mlp.experts


def zero(module, compute="fp8", **options):
    return mx.ZeroOptimizer(module, torch.optim.SGD, compute=compute, **options)


def routed(tokens, device="cpu", dtype=torch.float32):
    """Expert 2 gets no token."""
    weights, index = randn(tokens, 4, seed=1).index_fill(1, torch.tensor(2), -9).softmax(1).topk(2)
    return randn(tokens, 96).to(device, dtype), index.to(device), weights.to(device, dtype)


def both_passes(module, x, index, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y, trained = module(x, index, weights), [param for param in module.parameters() if param.requires_grad]
    return y, *torch.autograd.grad(y, [x, weights, *trained], randn(*y.shape, seed=2).to(y))


def assert_near(ours, theirs, share=0.09):
    """FP8's own error is about half of that, and is noise: it leaves the part along `theirs` as it is."""
    for each, expected in zip(ours, theirs, strict=True):
        assert (each.cpu() - expected).norm() < share * expected.norm()
        along = (each.cpu().double() * expected).sum() / expected.double().square().sum()
        assert abs(along - 1) < share / 3


def assert_same(ours, theirs):
    for each, expected in zip(ours, theirs, strict=True):
        oracle.assert_same_bits(each, expected)


@pytest.mark.parametrize("kind", ["Qwen3Moe", "GptOss"])
def test_a_block_and_all_its_derivatives_against_transformers_own_loop(device, kind):
    plain, dtype = experts_of(kind), torch.bfloat16 if kind == "GptOss" else torch.float32
    plain.config._experts_implementation = "eager"
    ours = copy.deepcopy(plain).to(device)
    assert set(zero(ours, param_dtype=dtype).report().paths.values()) == {FUSED}
    results = both_passes(ours, *routed(14, device, dtype))
    assert_near(
        results, both_passes(plain, *routed(14)), 0.2 if kind == "GptOss" else 0.09
    )  # a gate may cross its limit
    assert not any(grad[2].any() for grad in results[3:])
    if device.type == "cuda":
        assert_same(both_passes(ours, *routed(14, device, dtype)), results)


def test_the_forward_pass_against_the_oracle():
    """On the CPU the sums are exact."""
    experts, (x, index, weights) = experts_of("Mixtral"), routed(30)
    matrices = [[value_of(*oracle_products.shifted(each)) for each in stack] for stack in experts.parameters()]
    zero(experts)
    y = experts(x, index, weights)
    for token, (chosen, own) in enumerate(zip(index, weights, strict=True)):
        hidden = [(value_of(*per_token(x[token, None])) @ matrices[0][each].T).float().chunk(2, 1) for each in chosen]
        activated = [
            value_of(*per_token(F.silu(gate) * up)) * weight for (gate, up), weight in zip(hidden, own, strict=True)
        ]
        assert_is_product(y[token, None], torch.cat(activated, 1), torch.cat([matrices[1][each].T for each in chosen]))


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
def test_skipped_tokens_and_other_tokens_change_nothing(kind, device):
    zero(experts := experts_of(kind).to(device))
    x, index, weights = routed(9, device)
    index[4], index[5, 1] = 4, 7
    clean = both_passes(experts, x, index, weights)
    x[4] = weights[4] = weights[5, 1] = torch.nan
    assert_same(both_passes(experts, x, index, weights), clean)
    assert not (clean[0][4].any() or clean[1][4].any() or clean[2][4].any() or clean[2][5, 1]) and clean[0][5].all()
    if kind == "Mixtral":
        x[:3] *= 1e5
        x[3] = torch.nan
        assert torch.equal(experts(x, index, weights)[5:], clean[0][5:])
        nothing = both_passes(experts, x[:0], index[:0], weights[:0])
        assert nothing[0].shape == (0, 96) and not any(each.any() for each in nothing)


@pytest.mark.parametrize("kind", ["Mixtral", "GptOss"])
def test_auto_decodes_for_inference_on_a_few_tokens(kind, device):
    plain = experts_of(kind)
    plain.config._experts_implementation = "eager"
    zero(ours := copy.deepcopy(plain).to(device), "auto")
    x, index, weights = routed(3, device)
    expected = plain(x.cpu(), index.cpu(), weights.cpu().index_fill(0, torch.tensor(1), 0))
    index[1], weights[1] = 4, torch.nan
    with torch.no_grad():
        assert_near([ours(x, index, weights)], [expected], 1e-5)
    in_fp8 = ours(x.requires_grad_(), index, weights)
    assert (in_fp8.cpu() - expected).norm() > 0.01 * expected.norm()
    assert torch.equal(checkpoint(ours, x, index, weights, use_reentrant=True), in_fp8)


@pytest.mark.gpu
def test_the_host_never_waits():
    zero(experts := experts_of("GptOss").cuda(), param_dtype=torch.bfloat16)
    x, index, weights = routed(300, "cuda", torch.bfloat16)
    inputs = x.requires_grad_(), weights.requires_grad_(), *experts.parameters()
    torch.cuda.set_sync_debug_mode("error")
    try:
        grads = torch.autograd.grad(experts(x, index, weights).sum(), inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(grad.any() for grad in grads)


def custom_experts(gate=None, **options):
    @use_experts_implementation(**options)
    class Custom(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.limit = 4, nn.SiLU(), 2.0
            name, rows = ("gate_up_proj", 96) if options.get("has_gate", True) else ("up_proj", 48)
            setattr(self, name, nn.Parameter(randn(4, rows, 96) / 10))
            self.down_proj = nn.Parameter(randn(4, 96, 48) / 7)

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise NotImplementedError

    if gate:
        Custom._apply_gate = lambda self, both: gate(self, *both.chunk(2, dim=-1))
    return on_the_grid(Custom(types.SimpleNamespace(_experts_implementation="grouped_mm")))


def clamped(m, gate, up):
    return F.gelu(gate.clamp(max=m.limit)) * torch.clamp(up, -m.limit, m.limit)


def gate_of(experts):
    return experts_gate(Reading(experts, "_apply_gate").expression)


def test_a_gate_is_recognised_by_what_it_computes():
    assert gate_of(experts_of("GptOss")) == Gate("silu", 1.702, 7, 1, True)
    assert gate_of(custom_experts(clamped)) == Gate("gelu", limit=2)


@pytest.mark.parametrize(
    "gate",
    [
        lambda m, gate, up: F.silu(up) * gate,
        lambda m, gate, up: F.silu(gate).clamp(max=2) * up.clamp(-2, 2),
        lambda m, gate, up: F.silu(gate.clamp(max=2)) * up,
        lambda m, gate, up: F.silu(gate.clamp(max=2)) * up.clamp(-3, 3),
        lambda m, gate, up: F.silu(gate) * torch.add(up, 1, alpha=2),
        lambda m, gate, up: gate * torch.sigmoid(up * 2) * up,
        lambda m, gate, up: F.silu(gate) * up * 2,
    ],
)
def test_another_gate_is_not_recognised(gate):
    assert gate_of(custom_experts(gate)) is None


def scaled_experts(implementation):
    loop = type(experts := experts_of("Mixtral")).forward.__wrapped__

    @use_experts_implementation
    class Scaled(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.SiLU()
            self.gate_up_proj, self.down_proj = experts.gate_up_proj, experts.down_proj

        def forward(self, hidden_states, top_k_index, top_k_weights):
            return 3 * loop(self, hidden_states, top_k_index, top_k_weights)

    return Scaled(types.SimpleNamespace(_experts_implementation=implementation))


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("is_chosen_later", [False, True])
def test_a_users_experts_give_their_own_forwards_result(implementation, is_chosen_later):
    expected = both_passes(scaled_experts(implementation), *routed(30))
    optimizer = zero(experts := scaled_experts("grouped_mm" if is_chosen_later else implementation))
    experts.config._experts_implementation = implementation
    assert_same(both_passes(experts, *routed(30)), expected)
    assert ("decoded at each call" if is_chosen_later else "its own forward") in str(optimizer.report())


def halved(module, both):
    return both.chunk(2, dim=-1)[1] / 2


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("change", ["the instance's gate", "the class's gate", "the activation"])
def test_a_replaced_part_of_transformers_experts_takes_effect(implementation, is_later, change, monkeypatch):
    """Mixtral's own loop does not call `_apply_gate`."""
    plain, ours = experts_of("Mixtral"), experts_of("Mixtral")
    plain.config._experts_implementation = ours.config._experts_implementation = implementation
    optimizer = zero(ours) if is_later else None
    for module in (plain, ours):
        if change == "the instance's gate":
            module._apply_gate = types.MethodType(halved, module)
        elif change == "the class's gate":
            monkeypatch.setattr(type(module), "_apply_gate", halved)
        else:
            module.act_fn = nn.Tanh()
    assert FUSED not in str((optimizer or zero(ours)).report())
    assert_near([ours(*routed(30))], [plain(*routed(30))], 0.12)


def test_a_replaced_implementation_takes_effect(monkeypatch):
    (experts := experts_of("Mixtral")).config._experts_implementation = "grouped_mm"
    zero(experts)
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", lambda module, x, index, weights: -x)
    assert torch.equal(experts(*routed(30)), -routed(30)[0])


def test_a_release_of_transformers_that_reads_more_is_not_fused(monkeypatch):
    grouped = ALL_EXPERTS_FUNCTIONS["grouped_mm"]

    def newer(module, *inputs):
        return grouped(module, *inputs) * module.output_scale

    newer.__module__ = grouped.__module__
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", newer)
    plain, ours = custom_experts(), custom_experts()
    plain.output_scale = ours.output_scale = 3
    assert "not fused: this release of transformers also reads output_scale" in str(zero(ours).report())
    assert_near([ours(*routed(30))], [plain(*routed(30))])


@pytest.mark.parametrize("case", ["another gate", "no gate", "one stack", "a hook", "a new limit"])
def test_a_block_that_cannot_be_fused_still_multiplies_in_fp8(case):
    gates = {"another gate": lambda m, gate, up: gate.tanh() * up, "a new limit": clamped}
    plain, ours = (custom_experts(gates.get(case), has_gate=case != "no gate") for _ in range(2))
    optimizer = zero(ours, exclude=["down_proj"] * (case == "one stack"))
    for module in (plain, ours):
        module.limit = 0.5
        if case == "a hook":
            module.act_fn.register_forward_hook(lambda module, _, y: y * 2)
    assert all(path.startswith(f"{GROUPED}; not fused: ") for path in optimizer.report().paths.values())
    results, expected = both_passes(ours, *routed(30)), both_passes(plain, *routed(30))
    assert_near(results, expected, 0.3 if case == "a new limit" else 0.09)
    assert (results[0] - expected[0]).norm() > 0.01 * expected[0].norm()


def own_kernel(module, x, index, weights):
    assert type(module.down_proj) in (torch.Tensor, nn.Parameter) and module.down_proj.data_ptr()
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, x, index, weights)


@pytest.mark.parametrize("case", ["chosen", "patched", "patched above", "chosen later"])
def test_another_librarys_kernel_gets_plain_tensors(case, monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "theirs", own_kernel)
    experts = custom_experts()
    config, expected = experts.config, both_passes(experts, *routed(30))
    if case == "patched":
        experts.forward = types.MethodType(own_kernel, experts)
    block = nn.Sequential(experts)
    if case == "patched above":
        block.forward = functools.partial(own_kernel, experts)
    config._experts_implementation = "theirs" if case == "chosen" else "grouped_mm"
    optimizer = zero(block)
    experts.config._experts_implementation = "theirs"
    assert_same(both_passes(experts, *routed(30)), expected)
    assert ("decoded at each call" if case == "chosen later" else "another library's kernel") in str(optimizer.report())


def test_an_adapter_on_a_stack_keeps_it_decoded():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules=[], target_parameters=["mlp.experts.down_proj"], init_lora_weights=False)
    report = zero(get_peft_model(model_of("Qwen3Moe"), lora), "auto").report()
    assert not report.fp8 and sum("an adapter" in reason for reason in report.decoded.values()) == 2


def reference_of_adapted_experts():
    from peft import LoraConfig, get_peft_model

    use_fp8_for_small_layers()
    policy = get_peft_model(
        model_of("Qwen3Moe"), LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    )
    reference, mesh = model_of("Qwen3Moe"), init_device_mesh("cpu", (1,))
    handle = mx.enable_fsdp(fully_shard(policy, mesh=mesh), compute="auto")
    cast_like(fully_shard(reference, mesh=mesh), policy, handle)
    assert torch.equal(policy(ids := torch.arange(1, 20)[None]).logits, reference(ids).logits)


def test_the_reference_of_a_policy_with_adapters_on_its_experts_is_decoded_too():
    run_ranks(1, reference_of_adapted_experts)


def test_keywords_and_results_of_collectives(kernel_device):
    zero(experts := experts_of("GptOss").to(kernel_device))
    x, index, weights = routed(3, kernel_device)
    y = experts(x, routing_weights=AsyncCollectiveTensor(weights), router_indices=index)
    assert torch.equal(y, experts(x, index, weights))


def test_the_config_copies_and_removal_show_nothing_of_the_binding(tmp_path):
    model, ids = model_of("Qwen3Moe"), torch.arange(1, 20)[None]
    saved, implementation = model.config.to_json_string(), model.config._experts_implementation
    zero(model)
    optimizer = zero(model, "auto")
    assert set(optimizer.report().paths.values()) == {FUSED}
    assert (model.config.to_json_string(), model.config._experts_implementation) == (saved, implementation)
    copied, in_fp8 = copy.deepcopy(model), model(ids)
    optimizer.remove()
    copied.load_state_dict(model.state_dict())  # removal restores the masters
    for each in (model, copied):
        assert each.model.layers[0].mlp.experts.config is each.config
        assert torch.equal(each(ids).logits, model(ids).logits) and not torch.equal(each(ids).logits, in_fp8.logits)


def test_a_pickle_of_bound_experts_has_the_models_config():
    config = (experts := experts_of("Qwen3Moe")).config
    stacks.ExpertsBinding(experts, casts_both=True, is_auto=False).attach()
    torch.save([config, experts], file := io.BytesIO())
    config, loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.config is config and loaded._mxshard_binding is None


def multiply_by_expert(x, stack, ends):
    return torch._grouped_mm(x, stack.bfloat16().transpose(-2, -1), offs=ends)


class Grouped(nn.Module):
    """A gate and an up in one stack of four dimensions, and a stack that is stored with its input first."""

    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Parameter(randn(4, 2, 32, 96) / 10), nn.Parameter(randn(4, 32, 96, seed=1) / 6)

    def forward(self, x, ends):
        both, down = (each.to_local() if isinstance(each, DTensor) else each for each in (self.both, self.down))
        gate, up = multiply_by_expert(x, both.flatten(1, -2), ends).chunk(2, 1)
        return F.grouped_mm(F.silu(gate) * up, down.to(x.dtype), offs=ends)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_grouped_product_of_a_whole_stack(dtype):
    master, ends = (module := Grouped()).both.detach().clone().flatten(1, 2), torch.tensor([5, 5, 20, 21]).int()
    assert set(zero(module, param_dtype=dtype).report().paths.values()) == {GROUPED}
    x, grad = randn(24, 96).bfloat16(), randn(24, 64).bfloat16()
    x[21:] = grad[21:] = torch.nan
    y = multiply_by_expert(x.requires_grad_(), module.both.flatten(1, 2), ends)
    grad_x, grad_stack = torch.autograd.grad(y, [x, module.both], grad)
    for expert, rows in ((0, slice(5)), (2, slice(5, 20)), (3, slice(20, 21))):
        weight, of_x, of_grad = (
            value_of(*oracle_products.shifted(master[expert])),
            per_token(x[rows]),
            per_token(grad[rows]),
        )
        assert_is_product(y[rows], value_of(*of_x), weight.T)
        assert_is_product(grad_x[rows], value_of(*of_grad), weight)
        assert_is_product(
            grad_stack[expert].flatten(0, 1).bfloat16(), *oracle_products.gradient_operands(of_grad, of_x)
        )
    batches, even = randn(4, 6, 32).to(dtype), torch.arange(6, 25, 6).int()
    in_batches = torch._grouped_mm(batches, module.down)
    assert torch.equal(in_batches.flatten(0, 1), torch._grouped_mm(batches.flatten(0, 1), module.down, even))
    with pytest.raises(RuntimeError, match="int32"):
        torch._grouped_mm(batches.flatten(0, 1), module.down, even.long())
    with pytest.raises(RuntimeError, match="Change its master"):
        module.down.data[1].zero_()


def test_a_narrowed_stack_is_a_copy():
    optimizer = zero(module := Grouped(), lr=1.0)
    copies, before = [module.down.bfloat16(), module.down.detach().bfloat16().mul_(1)], module.down.detach().clone()
    module(randn(8, 96).bfloat16(), torch.tensor([2, 4, 6, 8]).int()).sum().backward()
    optimizer.step()
    assert all(torch.equal(each.float(), before) for each in copies) and not torch.equal(module.down, before)


def test_a_stack_that_is_decoded_for_a_product_warns():
    zero(module := Grouped())
    with pytest.warns(UserWarning, match="decoded for a product"):
        randn(8, 32) @ module.down[1]


def test_which_stacks_stay_plain():
    class WithMethod(Grouped):
        def forward(self, x, ends):
            return self._grouped_mm(x, ends)

        def _grouped_mm(self, x, ends):
            return torch._grouped_mm(x, self.down, ends)

    class Adapted(WithMethod):
        def _grouped_mm(self, x, ends):
            return super()._grouped_mm(x, ends) + 1

    class WithOwnKernel(WithMethod):
        def _grouped_mm(self, x, ends):
            return x @ self.down.to(torch.bfloat16)

    assert [bool(zero(kind()).report().fp8) for kind in (WithMethod, Adapted, WithOwnKernel)] == [True, True, False]

    class Batched(Grouped):
        def forward(self, x):
            return x @ self.down

    assert set(zero(module := Batched()).report().decoded.values()) == {
        "a stack whose module does not call torch._grouped_mm"
    }
    assert type(module.down) is nn.Parameter
    (module := Grouped()).both, module.down = nn.Parameter(randn(4, 2, 48, 96)), nn.Parameter(randn(4, 40, 96))
    assert [*zero(module).report().decoded.values()] == [f"a side is not a multiple of {each}" for each in (32, 16)]


def sharded(model, compute="auto", wrap=lambda block: block, frozen="masters", **options):
    model, mesh = model.to(rank_device()), init_device_mesh(rank_device().type, (torch.distributed.get_world_size(),))
    model.model.layers[0] = wrap(model.model.layers[0])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=BF16, **options)
    model.handle = mx.enable_fsdp(model, compute=compute, frozen=frozen)
    return model


def step(model):
    """Every rank has the same tokens, so an average over two is exact."""
    ids = torch.arange(1, 41, device=rank_device()).view(2, 20)
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    grads = {name: param.grad.full_tensor() for name, param in model.named_parameters() if param.requires_grad}
    model.zero_grad()
    return output.logits, *(grad for name, grad in grads.items() if ".mlp." in name)


def whole_models():
    use_fp8_for_small_layers()
    enable.fp8_gemms_of = lambda device: "fp8"  # so that "auto" fuses layers on the CPU too, as "fp8" does
    for kind in KINDS:
        ours, theirs = sharded(model := model_of(kind)), step(sharded(model_of(kind), "decoded"))
        assert [path for name, path in ours.handle.report().paths.items() if ".experts." in name] == [FUSED] * 2
        results = step(ours)
        assert_near(results, [each.cpu() for each in theirs], 0.25)
        assert not torch.equal(results[0], theirs[0])
        ids = torch.arange(1, 21, device=rank_device())[None]
        generated = model.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False)
        assert generated[0, 20] == results[0][0, -1].argmax()
    inside_experts = functools.partial(lambda dim, param: Shard(dim if param.dim() > 2 else 0), 1)
    for options in ({"wrap": checkpoint_wrapper}, {"shard_placement_fn": inside_experts}, {"compute": "fp8"}):
        assert_same(step(sharded(model_of(kind), **options)), results)
    for param in (model := model_of(kind)).parameters():
        param.requires_grad_(param.dim() < 3)
    expected = [each for each in results if each.dim() < 3 or each is results[0]]
    assert_same(step(sharded(model, frozen="mxfp8")), expected)
    mx.ZeroOptimizer(
        model := model_of(kind).to(rank_device()), torch.optim.SGD, compute="auto", param_dtype=torch.bfloat16
    )
    inputs, block = routed(30, rank_device(), torch.bfloat16), ours.model.layers[0]
    block.unshard()
    assert torch.equal(model.model.layers[0].mlp.experts(*inputs), block.mlp.experts(*inputs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_whole_models_however_they_are_sharded(backend):
    run_ranks(2, whole_models, backend=backend)


def expert_parallel():
    """Each rank has half of the experts, as a DTensor."""
    use_fp8_for_small_layers()
    device, rank = rank_device(), torch.distributed.get_rank()
    mesh, module, whole = init_device_mesh(device.type, (1, 2), mesh_dim_names=("dp", "ep")), Grouped(), Grouped()
    for name, param in list(module.to(device).named_parameters()):
        setattr(module, name, nn.Parameter(distribute_tensor(param.detach(), mesh["ep"], [Shard(0)])))
    mx.enable_fsdp(fully_shard(module, mesh=mesh["dp"], mp_policy=BF16), compute="auto")
    mx.enable_fsdp(fully_shard(whole.to(device), mesh=mesh["dp"], mp_policy=BF16), compute="auto")
    x, ends = randn(20, 96).to(device, torch.bfloat16), torch.tensor([7, 18], device=device).int()
    padded = torch.cat([ends, ends[1:].repeat(2)] if rank == 0 else [ends * 0, ends])
    outputs = module(x, ends)[:18], whole(x, padded)[:18]
    for y in outputs:
        y.float().square().sum().backward()
    assert torch.equal(*outputs)
    assert torch.equal(module.both.grad.to_local(), whole.both.grad.to_local().chunk(2)[rank])
    assert (outputs[0] - on_the_grid(Grouped()).to(device)(x, padded)[:18]).norm() > 0.01 * outputs[0].norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_expert_parallelism(backend):
    run_ranks(2, expert_parallel, backend=backend)


def transformers_expert_parallel(folder):
    from transformers.distributed import DistributedConfig

    use_fp8_for_small_layers()
    config, ids = DistributedConfig(fsdp_size=2, ep_size=2), torch.arange(1, 21)[None]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    assert set(mx.enable_fsdp(model, compute="auto").report().paths.values()) == {FUSED}
    output = model(ids, labels=ids)
    output.loss.backward()
    zero(whole := model_of("Qwen3Moe"))
    expected = whole(ids, labels=ids)
    (grad,) = torch.autograd.grad(expected.loss, whole.model.layers[0].mlp.experts.down_proj)
    ours = output.logits, model.model.layers[0].mlp.experts.down_proj.grad.full_tensor()
    assert_near(ours[:1], [expected.logits], 1e-4)
    assert_near(ours[1:], [grad])


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would put the ranks on GPUs")
def test_transformers_own_expert_parallelism(tmp_path):
    from transformers.distributed import DistributedConfig

    if not hasattr(DistributedConfig, "ep_size"):
        pytest.skip("needs a newer transformers")
    model_of("Qwen3Moe").save_pretrained(tmp_path)
    run_ranks(2, transformers_expert_parallel, tmp_path)


def compiled():
    use_fp8_for_small_layers()
    device, dtype = rank_device(), torch.bfloat16
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    zero(
        modules := nn.ModuleList([experts_of("Mixtral"), experts_of("Mixtral"), Grouped()]).to(device),
        param_dtype=dtype,
    )
    zero(with_biases := experts_of("GptOss").to(device), param_dtype=dtype)
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    for experts in (*modules[:2], with_biases):
        inputs = [routed(tokens, device, dtype) for tokens in ((30, 41, 200) if experts is not with_biases else (30,))]
        eager = [both_passes(experts, *each) for each in inputs]
        experts.compile(backend=record, fullgraph=True)
        for each, expected in zip(inputs, eager, strict=True):
            if experts is with_biases:  # the compiler rounds the sum of the biases less often
                assert_near(both_passes(experts, *each), [each.cpu() for each in expected], 0.01)
            else:
                assert_same(both_passes(experts, *each), expected)
    assert len(graphs) == 3
    assert set(zero(nn.Sequential(torch.compile(experts_of("Mixtral").to(device)))).report().paths.values()) == {FUSED}
    x, ends, module = randn(20, 96).to(device, dtype), torch.tensor([7, 7, 9, 20], device=device).int(), modules[2]
    results = []
    for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        y = run(x.requires_grad_(), ends)
        results.append([y, *torch.autograd.grad(y.sum(), [x, *module.parameters()])])
    assert_same(*results)
    zero(unfused := custom_experts(has_gate=False).to(device))
    eager = both_passes(unfused, *routed(30, device))
    unfused.compile(backend="aot_eager", fullgraph=True)
    assert_same(both_passes(unfused, *routed(30, device)), eager)
    model, eager = (sharded(model_of("Qwen3Moe")) for _ in range(2))
    model.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    assert_same(step(model), step(eager))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_experts_give_the_eager_bytes_and_share_a_graph(backend):
    run_ranks(1, compiled, backend=backend)

"""Exports of models with PEFT's adapters."""

import copy
import importlib.util
import warnings

import oracle
import pytest
import torch
from exported import (
    BLOCK_SIDES,
    FORMATS,
    FOUR_BITS,
    assert_same_entries,
    block_matrices,
    expected_of_projections,
    in_four_bits,
    load,
    small_model,
)
from ranks import BACKENDS, rank_device, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import mxshard as mx
from mxshard.exporting import merging

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft"),
    pytest.mark.filterwarnings("ignore"),
]

TARGETS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(base, size=2.0**-9, **options):
    """The factors are small multiples of a power of two, so their products are exact in any order."""
    import peft

    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    for param in model.parameters():
        if param.requires_grad:
            param.data.copy_(torch.randint(-3, 4, param.shape) * size)
    return model


def mixture(is_quantized=False):
    base = small_model("moe", **BLOCK_SIDES, num_hidden_layers=1, num_experts=2)
    for name in block_matrices(base) if is_quantized else ():
        param = base.get_parameter(name)
        param.data = oracle.round_trip(param, "square", mx.SQUARE, torch.float32)
    return adapted(base, **TARGETS)


def merged_by_peft(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def fully_sharded(model, ranks):
    """Copies that are cut by rows, and on two ranks by columns too."""
    model, mesh = model.to(rank_device()), init_device_mesh(rank_device().type, (ranks,))
    for place in (None, lambda param: Shard(param.dim() - 1) if param.shape[-1] == 128 else None)[: 1 + (ranks == 2)]:
        yield fully_shard(copy.deepcopy(model), mesh=mesh, shard_placement_fn=place)


def sharded_sources(model, ranks, **options):
    yield mx.ZeroOptimizer(copy.deepcopy(model).to(rank_device()), torch.optim.SGD, bucket_size=20_001, **options)
    for sharded in fully_sharded(model, ranks):
        mx.enable_fsdp(sharded, **options)
        yield sharded


def merge_on_shards(ranks):
    warnings.simplefilter("ignore")
    merging._MERGED_AT_ONCE = 5000
    expected = expected_of_projections(merged_by_peft(mixture()), "fp8-block")
    for source in fully_sharded(mixture(), ranks):
        assert_same_entries(dict(mx.export_weights(source, format="fp8-block")), expected)
    expected = dict(mx.export_weights(llama_from_bf16(2.0**-10).to(rank_device())))
    for source in fully_sharded(llama_from_bf16(2.0**-10), ranks):
        assert_same_entries(dict(mx.export_weights(source)), expected)

    # Training sees the cast of the base, so that is what the adapters are added to, whatever is kept of it.
    expected = dict(mx.export_weights(mixture(is_quantized=True).to(rank_device()), format="mxfp8"))
    for source in (*sharded_sources(mixture(), ranks), *sharded_sources(mixture(), ranks, frozen="mxfp8")):
        model = source.model if isinstance(source, mx.ZeroOptimizer) else source
        logits = []
        for _ in range(2):  # an export leaves the model and its masters as they were
            with torch.no_grad():
                logits.append(model(input_ids=torch.arange(8, device=rank_device())[None]).logits)
            assert_same_entries(dict(mx.export_weights(source, format="mxfp8", bucket_size=40_000)), expected)
        assert torch.equal(*logits)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_merge_does_not_depend_on_the_cut(ranks, backend):
    run_ranks(ranks, merge_on_shards, ranks, backend=backend)


def share_kept(moved, update):
    return float((moved * update).sum() / update.square().sum())


def updates_of(model):
    """By PEFT's own arithmetic."""
    layers = model.get_base_model().named_modules()
    return {f"{name}.weight": each.get_delta_weight("default") for name, each in layers if hasattr(each, "lora_A")}


def served(source, folder, **options):
    mx.export(source, folder, overwrite=True, **options)
    return {name: x.float() for name, x in load(folder).state_dict().items()}


def joined(tensors, names):
    return torch.cat([tensors[name].detach().float().flatten() for name in names])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_default_frozen_exports_the_live_model(dtype, format, tmp_path):
    model = llama_from_bf16(2.0**-11, dtype)
    update, base = updates_of(model), copy.deepcopy(model).unload().state_dict()
    live_base = {name: oracle.round_trip(base[name], "square", mx.SQUARE, torch.float32) for name in update}
    default, frozen = (
        mx.ZeroOptimizer(copy.deepcopy(model), torch.optim.SGD, frozen=each) for each in ("masters", "mxfp8")
    )
    moved = joined(served(default, tmp_path / "out", format=format), update) - joined(live_base, update)
    assert 0.85 < share_kept(moved, joined(update, update)) < 1.15
    for exclude in ((), "*.down_proj"):
        assert_same_entries(
            *(dict(mx.export_weights(each, None, exclude, format=format)) for each in (default, frozen))
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_plain_base_of_16_bits_does_not_amplify_its_adapters(dtype, tmp_path):
    base = small_model("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=1).to(dtype).float()
    size = 2.0**-12 if dtype == torch.bfloat16 else 2.0**-13
    model = adapted(copy.deepcopy(base), size, target_modules=["gate_proj", "up_proj", "down_proj"])
    update, merged = updates_of(model), merged_by_peft(model)
    untuned, nearest = (
        joined({name: oracle.round_trip(each[name], "square", mx.SQUARE, torch.float32) for name in update}, update)
        for each in (base.state_dict(), merged)
    )
    tuned = joined(served(model, tmp_path / "out"), update)
    assert 0.75 < share_kept(tuned - untuned, joined(update, update)) < 1.25
    assert share_kept(nearest - untuned, joined(update, update)) > 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_base_keeps_an_update_that_would_round_back(format, tmp_path):
    model = mixture(is_quantized=True)
    mx.export(model, tmp_path / "out", format=format)
    loaded, merged, base = load(tmp_path / "out"), merged_by_peft(model), copy.deepcopy(model).unload().state_dict()
    loaded(torch.arange(8)[None])
    for name in block_matrices(loaded) & merged.keys():
        update, moved = merged[name] - base[name], loaded.get_parameter(name).detach().float() - base[name]
        if update.any():
            nearest = oracle.round_trip(merged[name], "square", mx.SQUARE, torch.float32) - base[name]
            kept, kept_by_nearest = ((each * update).sum() / update.square().sum() for each in (moved, nearest))
            assert 0.85 < kept < 1.15 and kept_by_nearest < 0.3, name
        elif format != "fp8-block":
            assert not moved.any(), name
    with pytest.raises(ValueError, match=r"a cast would round away.* pass the PEFT model"):
        mx.export(model.merge_and_unload(), tmp_path / "merged", format=format)


def merge_into_four_bits():
    warnings.simplefilter("ignore")
    merging._MERGED_AT_ONCE = 5000
    for source in sharded_sources(mixture(), 2, frozen="mxfp8"):
        with pytest.raises(ValueError, match='train them with frozen="mxfp4"'):
            mx.export_weights(source, format="mxfp4")
    for name, recipe in FOUR_BITS.items():
        sources = [*sharded_sources(mixture(), 2, frozen=name), *sharded_sources(mixture(), 2, recipe=recipe)]
        for format in (name, "fp8-block"):
            first, *others = (dict(mx.export_weights(source, format=format)) for source in sources)
            for entries in others:
                assert_same_entries(entries, first)
        with pytest.raises(ValueError, match=f'use format="{name}"'):
            mx.export_weights(sources[0], format=min(FOUR_BITS.keys() - {name}))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_merge_into_four_bits_does_not_depend_on_the_cut(backend):
    run_ranks(2, merge_into_four_bits, backend=backend)


def llama_in(base_format, size=2.0**-10):
    """With adapters, on a plain base that was quantized before."""
    base = small_model("llama", **BLOCK_SIDES, num_hidden_layers=1)
    values, cast = base.state_dict(), block_matrices(base)
    if base_format in FOUR_BITS:
        base.load_state_dict(in_four_bits(values, cast, FOUR_BITS[base_format], torch.float32))
    else:
        base.load_state_dict(
            values | {name: oracle.round_trip(values[name], "square", mx.SQUARE, torch.float32) for name in cast}
        )
    return adapted(base, size, target_modules=["q_proj", "up_proj", "down_proj"])


@pytest.mark.parametrize("is_frozen", [False, True], ids=["plain", "frozen"])
@pytest.mark.parametrize(
    ("base_format", "format"),
    [("nvfp4", "nvfp4"), ("nvfp4", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp4", "mxfp8")],
)
def test_a_small_update_is_kept_in_and_from_four_bits(base_format, format, is_frozen, tmp_path):
    model = llama_in(base_format, 2.0**-8)
    merged, base = merged_by_peft(model), copy.deepcopy(model).unload()
    source = mx.ZeroOptimizer(model, torch.optim.SGD, frozen=base_format) if is_frozen else model
    mx.export(source, tmp_path / "tuned", format=format)
    mx.export(base, tmp_path / "base", format=format)
    tuned, untuned = (load(tmp_path / name).state_dict() for name in ("tuned", "base"))
    update, moved = (
        torch.cat([(new[name].float() - old[name]).flatten() for name in sorted(block_matrices(base))])
        for new, old in ((merged, base.state_dict()), (tuned, untuned))
    )
    assert 0.85 < share_kept(moved, update) < 1.15
    name = "model.layers.0.self_attn.k_proj.weight"  # it shares a global scale with one that has an adapter
    assert torch.equal(tuned[name], untuned[name])


EDITS = {
    "zero": lambda weight: weight.zero_(),
    "pruned": lambda weight: weight[:, :128].zero_(),
    "tiny rows": lambda weight: weight[::2].mul_(2.0**-12),
    "tiny": lambda weight: weight.mul_(2.0**-12),
    "all at the largest": lambda weight: weight.sign_().mul_(6 * 2.0**-7),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("recipe", [mx.NVFP4, mx.NVFP4_SQUARE, mx.MXFP4], ids=["nvfp4", "square", "mxfp4"])
def test_blocks_that_cannot_hold_their_update_get_new_scales(recipe, edit, tmp_path):
    base, format = small_model("llama", **BLOCK_SIDES, num_hidden_layers=1), recipe.format.name.lower()
    for layer in (base.model.layers[0].mlp.down_proj, base.model.layers[0].mlp.up_proj):
        EDITS[edit](layer.weight.data)
    live_base = in_four_bits(copy.deepcopy(base.state_dict()), block_matrices(base), recipe)
    model = adapted(base, 2.0**-7, target_modules=["up_proj", "down_proj"])
    updates = updates_of(model)
    tuned = served(mx.ZeroOptimizer(model, torch.optim.SGD, recipe, frozen=format), tmp_path / "out", format=format)
    for name in block_matrices(load(tmp_path / "out")):
        moved = tuned[name] - live_base[name]
        if name not in updates:  # gate_proj shares a global scale with up_proj
            assert not moved.any(), name
            continue
        assert 0.9 < share_kept(moved, updates[name]) < 1.1, name
        if edit in ("zero", "tiny") and "down_proj" in name:  # the error is that of four bits of the update itself
            assert (moved - updates[name]).norm() < 0.25 * updates[name].norm()


@pytest.mark.parametrize("recipe", [mx.SQUARE, mx.NVFP4, mx.NVFP4_SQUARE, mx.MXFP4], ids=["fp8", "nv", "square", "mx"])
def test_a_merge_into_ragged_blocks_does_not_depend_on_its_bands(recipe, monkeypatch):
    torch.manual_seed(0)
    model = adapted(torch.nn.Sequential(torch.nn.Linear(101, 75, bias=False)), 2.0**-6, target_modules=["0"])
    update, source = updates_of(model)["0.weight"], mx.ZeroOptimizer(model, torch.optim.SGD, recipe)
    options = {"format": recipe.format.name.lower()}
    whole = dict(mx.export_weights(source, **options))
    moved = whole["0.weight"].float() - model.get_base_model()[0].weight
    assert 0.9 < share_kept(moved, update) < 1.1
    monkeypatch.setattr(merging, "_MERGED_AT_ONCE", 1)
    assert_same_entries(dict(mx.export_weights(source, **options)), whole)


@pytest.mark.parametrize("format", FOUR_BITS)
def test_an_update_far_above_one_expert_is_kept(format):
    model = adapted(small_model("moe", num_hidden_layers=1, num_experts=2), 2.0**-7, **TARGETS)
    stack = next(param for name, param in model.named_parameters() if name.endswith("down_proj"))
    stack.data[1] *= 2.0**-20
    update = merged_by_peft(model)["model.layers.0.mlp.experts.down_proj"][1] - stack[1]
    source = mx.ZeroOptimizer(model, torch.optim.SGD, frozen=format)
    entries = dict(mx.export_weights(source, format=format, experts=format))
    name, recipe = "model.layers.0.mlp.experts.1.down_proj.weight", FOUR_BITS[format]
    codes, scales = (entries[f"{name}_{part}"].view(torch.uint8) for part in ("packed", "scale"))
    global_scale = entries[f"{name}_global_scale"][0] if format == "nvfp4" else None
    decoded = mx.Plane.of_bytes(codes, scales, recipe.format, global_scale).dequantize()
    assert (decoded - update).norm() < 0.25 * update.norm()


@pytest.mark.parametrize(
    ("frozen", "format"), [(None, "mxfp8"), ("masters", "mxfp8"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")]
)
def test_an_untrained_adapter_changes_no_value(frozen, format, tmp_path):
    model = llama_from_bf16(0)
    expected = served(copy.deepcopy(model).unload(), tmp_path / "out", format=format)
    source = model if frozen is None else mx.ZeroOptimizer(model, torch.optim.SGD, frozen=frozen)
    # An update of zero turns -0 into +0.
    torch.testing.assert_close(served(source, tmp_path / "out", format=format), expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", FOUR_BITS)
def test_a_module_that_trains_in_eight_bits_keeps_them_beside_a_base_in_four(format, tmp_path):
    model = small_model("llama", num_hidden_layers=1).requires_grad_(False)
    trained = model.model.layers[0].mlp.down_proj.weight.requires_grad_()
    expected = oracle.round_trip(trained, "square", mx.SQUARE, torch.float32)
    tuned = served(mx.ZeroOptimizer(model, torch.optim.SGD, frozen=format), tmp_path / "out", format=format)
    assert torch.equal(tuned["model.layers.0.mlp.down_proj.weight"], expected)


@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_merge_that_four_bits_would_round_back_is_refused(format, dtype):
    for base_format, size in ((format, 2.0**-8), (format, 2.0**-7.5), ("mxfp8", 2.0**-9)):
        model = llama_in(base_format, size).to(dtype)
        for other in (*FORMATS, format):
            mx.export_weights(copy.deepcopy(model).unload(), format=other)
        with pytest.raises(ValueError, match=r"a cast would round away.* pass the PEFT model"):
            mx.export_weights(model.merge_and_unload(), format=format)


def test_a_four_bit_export_of_a_run_in_eight_bits_names_the_recipe():
    model = llama_in("nvfp4").unload().requires_grad_()
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, lr=1e-5)
    model(torch.arange(8)[None]).logits.sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match=r"recipe=mxshard\.NVFP4,") as refusal:
        mx.export_weights(optimizer, format="nvfp4")
    assert "spread_masters" not in str(refusal.value) and "--" not in str(refusal.value)


def llama_from_bf16(size, dtype=torch.float32):
    base = small_model("llama", **BLOCK_SIDES, num_hidden_layers=1).bfloat16().to(dtype)
    return adapted(base, size, target_modules=["q_proj", "up_proj", "down_proj"])


def export_after_a_merge():
    mesh = init_device_mesh(rank_device().type, (2,))
    cases = [
        (lambda: llama_in("mxfp8", 2.0**-9), mx.SQUARE, "mxfp8", "round away"),
        (lambda: llama_in("nvfp4", 2.0**-8), mx.NVFP4, "nvfp4", "round away"),
        (lambda: llama_from_bf16(2.0**-11), mx.SQUARE, "fp8-block", "amplify"),
    ]
    for make, recipe, format, outcome in cases:
        for merge in ("merge_and_unload", "merge_adapter"):
            model = fully_shard(make().to(rank_device()), mesh=mesh)
            handle = mx.enable_fsdp(model, recipe)
            mx.export_weights(model, format=format).close()
            merged = getattr(model, merge)() or model
            for _ in range(2):  # while mxshard is on, and afterwards
                with pytest.raises(ValueError, match=f"a cast would {outcome}.* pass the PEFT model"):
                    mx.export_weights(merged, format=format)
                handle.remove()
            model = make().to(rank_device())
            optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, recipe)
            getattr(model, merge)()
            with pytest.raises(ValueError, match="ZeroOptimizer"):
                mx.export_weights(optimizer, format=format)


def export_after_a_merge_into_gathered_weights():
    mesh = init_device_mesh(rank_device().type, (2,))
    for recipe, format in ((mx.SQUARE, "mxfp8"), (mx.NVFP4, "nvfp4")):
        model = fully_shard(llama_from_bf16(2.0**-9).to(rank_device()), mesh=mesh)
        mx.enable_fsdp(model, recipe)
        with torch.no_grad():  # the root stays gathered
            model(input_ids=torch.arange(8, device=rank_device())[None])
        with model.disable_adapter():
            mx.export_weights(model, format=format).close()
        with pytest.raises(ValueError, match=r"gathered copy.* pass the PEFT model"):
            mx.export_weights(model.merge_and_unload(), format=format)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_merge_that_misses_the_shards_is_refused(backend):
    run_ranks(2, export_after_a_merge_into_gathered_weights, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_merge_that_the_cast_would_lose_or_amplify_is_refused_while_mxshard_is_on(backend):
    run_ranks(2, export_after_a_merge, backend=backend)


@pytest.mark.parametrize(("size", "dtype"), [(2.0**-7, torch.float32), (2.0**-11, torch.bfloat16), (0, torch.float32)])
def test_a_merge_that_flips_no_more_ties_than_it_should_is_exported(size, dtype):
    merged = llama_from_bf16(size, dtype).merge_and_unload()
    expected = expected_of_projections(merged.state_dict(), "mxfp8")
    assert_same_entries(dict(mx.export_weights(merged, format="mxfp8")), expected)


def test_adapters_of_another_base_are_refused_in_four_bits():
    models = {name: llama_in(name) for name in ("mxfp8", *FOUR_BITS)}
    models["plain"] = adapted(small_model("llama"), target_modules=["q_proj"])
    for format in FOUR_BITS:
        for name in models.keys() - {format}:
            fix = f'"{name}" as any' if name in FOUR_BITS else f'train them with frozen="{format}", or export in 8 bits'
            with pytest.raises(ValueError, match=fix):
                mx.export_weights(models[name], format=format)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 16}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"], "modules_to_save": ["norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_export_is_that_of_pefts_own_merge(kind, options):
    model = adapted(small_model(kind), **options)
    expected = dict(mx.export_weights(copy.deepcopy(model).merge_and_unload()))
    for source in (model, model.get_base_model()):
        assert_same_entries(dict(mx.export_weights(source)), expected)
    with model.disable_adapter():
        assert_same_entries(dict(mx.export_weights(model)), dict(mx.export_weights(small_model(kind))))
    model.merge_adapter()
    assert_same_entries(dict(mx.export_weights(model)), expected)


def test_only_the_active_adapters_are_merged():
    import peft

    model = adapted(small_model("llama"), target_modules=["q_proj"])
    for name in ("second", "idle"):
        model.add_adapter(name, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert_same_entries(dict(mx.export_weights(model)), dict(mx.export_weights(model.merge_and_unload())))


def test_a_trained_copy_of_a_tied_head_is_untied(tmp_path):
    model = adapted(
        small_model("llama", tie_word_embeddings=True), target_modules=["q_proj"], modules_to_save=["lm_head"]
    )
    mx.export(model, tmp_path / "out")
    loaded = load(tmp_path / "out")
    assert not loaded.config.tie_word_embeddings and model.config.tie_word_embeddings
    assert torch.equal(loaded.lm_head.weight, model.get_base_model().lm_head.weight.bfloat16())


def test_weights_that_were_quantized_in_another_way_are_not_taken_for_a_lost_update():
    layer = torch.nn.Linear(128, 128, bias=False)
    codes = (100 * torch.randn(128, 128, generator=torch.Generator().manual_seed(0))).to(torch.float8_e4m3fn)
    layer.weight.data = (codes.float() * 1.01).bfloat16()
    assert mx.export_weights(layer).report.mxfp8 == ("weight",)


def test_what_cannot_be_merged_is_refused():
    import peft

    refusals = [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "such as DoRA"),
        (peft.LoraConfig(target_modules=["lm_head"]), "embed_tokens.weight is tied"),
        (peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9), "only plain LoRA"),
        (peft.IA3Config(target_modules=["up_proj"], feedforward_modules=[]), "IA3Model"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "only plain LoRA"),
    ]
    for config, message in refusals:
        with pytest.raises(ValueError, match=message):
            mx.export_weights(peft.get_peft_model(small_model("llama", tie_word_embeddings=True), config))


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["mxfp8", "masters", *FOUR_BITS])
def test_smollm2_keeps_its_fine_tune(frozen, tmp_path, record_property):
    import pydoc_data.topics

    import peft
    import transformers

    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", " ".join(pydoc_data.topics.topics["types"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :256].view(4, 64)

    def loss_of(model):
        return model(input_ids=tokens, labels=tokens).loss

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, frozen=frozen, lr=2e-4)
    before = loss_of(model).item()
    for _ in range(12):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = loss_of(model).item()
    assert after < before - 0.5
    own = [frozen] if frozen in FOUR_BITS else []
    for format in (*FORMATS, *own):
        mx.export(optimizer, tmp_path / "out", format=format, overwrite=True)
        loss = loss_of(load(tmp_path / "out").float()).item()
        record_property(format, f"{before:.3f} trains to {after:.3f}, and is served as {loss:.3f}")
        assert 0.85 < (before - loss) / (before - after) < 1.05
    optimizer.remove()
    merged, format = model.merge_and_unload(), (*own, "compressed-tensors")[0]
    if frozen == "masters":  # an update this large flips few more ties than it should
        mx.export(merged, tmp_path / "merged", format=format)
        assert 0.85 < (before - loss_of(load(tmp_path / "merged").float()).item()) / (before - after) < 1.15
    else:
        with pytest.raises(ValueError, match="pass the PEFT model"):
            mx.export(merged, tmp_path / "merged", format=format)


def test_a_lost_update_is_found_in_any_layer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(40)))
    for layer in model:
        layer.weight.data = oracle.round_trip(layer.weight.data, "square", mx.SQUARE, torch.float32).contiguous()
    for layer in model[19:21]:
        layer.weight.data += 1e-4 * torch.randn(128, 128)
    with pytest.raises(ValueError, match="a cast would round away"):
        mx.export_weights(model)

"""A folder is right in each loader, or that loader raises. What engines need is as their sources have it."""

import copy
import json
import re

import pytest
import torch
import transformers
from exported import (
    BLOCK_SIDES,
    FORMATS,
    FOUR_BITS,
    assert_loads_as_decoded,
    assert_same_entries,
    block_matrices,
    expected_of_projections,
    load,
    read_folder,
    small_model,
)
from programs import forked
from safetensors.torch import load_file, save_file
from tiny_models import auto_class, tiny_model
from torch import nn

import mxshard as mx

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")

each_format = pytest.mark.parametrize("format", [*FORMATS, *FOUR_BITS])


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def cast(source, folder, format="mxfp8"):
    forked(1, "mxshard.cast_checkpoint", source, "--format", format, "--output", folder).ok()


def assert_same_values(loaded, model):
    theirs = loaded.state_dict()
    assert [name for name, x in model.state_dict().items() if not torch.equal(theirs[name].float(), x.float())] == []


def is_left_out(layer, quantization):
    """By SGLang's rules, for its name of a layer."""
    if "ignored_layers" in quantization:
        return any(f".{name}." in f".{layer}." for name in quantization["ignored_layers"])
    return any(
        re.match(name[3:], layer) if name.startswith("re:") else f".{layer}".endswith(f".{name}")
        for name in quantization["ignore"]
    )


@each_format
def test_the_text_only_class_loads_a_multimodal_folder(format, tmp_path):
    model = tiny_model("qwen3_5", depth=4)
    assert mx.export(model, tmp_path / "out", exclude="*.0.mlp.down_proj", format=format).quantized
    for kind in (transformers.AutoModelForCausalLM, transformers.Qwen3_5ForCausalLM):
        assert_same_values(kind.from_pretrained(tmp_path / "out").model, model.model.language_model)
    whole = type(model).from_pretrained(tmp_path / "out")
    assert_same_values(whole, model)
    # transformers would save this copy with the decoded weights. Engines need these keys, and raise without them.
    inner = config_of(tmp_path / "out")["text_config"]["quantization_config"]
    assert "activation_scheme" not in inner
    assert inner["quant_method"] == "fp8" or any("weights" not in each for each in inner["config_groups"].values())


def test_a_reloaded_multimodal_model_forgets_its_earlier_export(tmp_path):
    model = tiny_model("qwen3_5", depth=4)
    mx.export(model, tmp_path / "first", format="mxfp8")
    mx.export(type(model).from_pretrained(tmp_path / "first"), tmp_path / "second", format="fp8-block")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second")
    assert_same_values(loaded.model, model.model.language_model)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    ("model_type", "layers_in_engines"),
    [
        ("qwen3_vl", ["visual.blocks.0.attn.qkv_proj", "model.visual.merger.mlp.0"]),
        ("llava", ["vision_tower.vision_model.encoder.layers.0.self_attn.proj", "multi_modal_projector.linear_1"]),
        ("qwen2_audio", ["audio_tower.layers.0.fc1", "multi_modal_projector.linear"]),
        ("idefics3", ["model.connector.modality_projection.proj"]),
    ],
)
def test_towers_and_projectors_are_stored_decoded_and_listed(model_type, layers_in_engines, format):
    model = tiny_model(model_type, depth=2)
    report = mx.export_weights(model, format=format).report
    matrices = [name for name, param in model.named_parameters() if param.dim() == 2]
    assert list(report.quantized) == [name for name in matrices if re.search(r"(language|text)_model\.layers", name)]
    assert report.decoded and all("towers" in reason for reason in report.decoded.values())
    assert all(is_left_out(layer, report.quantization_config) for layer in layers_in_engines)
    for parent in ("model", "language_model.model", "model.language_model"):
        assert not is_left_out(f"{parent}.layers.0.self_attn.o_proj", report.quantization_config)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_what_is_left_out_of_gemma_4_is_listed_under_sglangs_names(format):
    config = tiny_model("gemma4", depth=2).config
    config.text_config.update({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1})
    config.text_config.moe_intermediate_size = 32
    model = auto_class("gemma4").from_config(config)
    quantization = mx.export_weights(model, exclude="*.1.mlp.down_proj", format=format).report.quantization_config
    for parent in ("model", "model.language_model"):
        assert is_left_out(f"{parent}.layers.0.moe.experts.0.up_proj", quantization)
        assert is_left_out(f"{parent}.layers.1.mlp.down_proj", quantization)
        assert not is_left_out(f"{parent}.layers.0.mlp.down_proj", quantization)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "llava"])
def test_block_fp8_of_a_llama_has_no_scales_that_sglang_skips(model_type, tmp_path):
    model = tiny_model(model_type, depth=2)
    report = mx.export(model, tmp_path / "out", format="fp8-block")
    scales = [name for name in read_folder(tmp_path / "out", version=2) if "_scale" in name]
    assert len(scales) == len(report.quantized) > 0 and all(name.endswith(".weight_scale") for name in scales)
    (group,) = config_of(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert (group["weights"]["strategy"], group["weights"]["block_structure"]) == ("block", [128, 128])
    assert group["format"] == "float-quantized" and group["input_activations"]["dynamic"]
    loaded = auto_class(model_type).from_pretrained(tmp_path / "out")
    assert_same_values(loaded, model)
    assert loaded(torch.arange(8)[None]).logits.isfinite().all()


def test_block_fp8_of_a_llama_has_the_oracles_bytes():
    model = small_model("llama", **BLOCK_SIDES)
    expected = expected_of_projections(model.state_dict(), "fp8-block")
    for name in [name for name in expected if name.endswith("_inv")]:
        expected[name.removesuffix("_inv")] = expected.pop(name).bfloat16()
    assert_same_entries(dict(mx.export_weights(model, format="fp8-block")), expected)


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_sglang_is_made_to_refuse_mxfp8_only_for_a_llama(kind, tmp_path):
    model = small_model(kind)
    report = mx.export(model, tmp_path / "out", format="mxfp8")
    assert ("activation_scheme" in report.quantization_config) == (kind != "llama")
    assert_loads_as_decoded(tmp_path / "out", model.config, model.state_dict(), block_matrices(model))


@pytest.mark.parametrize("experts", [None, "decoded"])
def test_sglang_is_made_to_refuse_experts_in_mxfp4(experts):
    report = mx.export_weights(small_model("moe"), format="mxfp4", experts=experts).report
    groups = report.quantization_config["config_groups"].values()
    bits = [group["weights"]["num_bits"] for group in groups if group["targets"] == ["FusedMoE"]]
    assert bits == ([] if experts else [8])


@pytest.mark.parametrize(("format", "experts"), [("nvfp4", "nvfp4"), ("compressed-tensors", "mxfp8")])
def test_transformers_raises_for_experts_that_it_would_misread(format, experts, tmp_path):
    assert not mx.export(small_model("moe"), tmp_path / "moe", format=format, experts=experts).decoded
    with pytest.raises(OSError, match="would-misread-these-experts"):
        load(tmp_path / "moe")
    mx.export(small_model("llama"), tmp_path / "dense", format=format, experts=experts)
    load(tmp_path / "dense")


def qwen3_vl_moe(inner_size):
    """Its hidden size is 128. The experts' values are exact in MXFP8."""
    config = tiny_model("qwen3_vl_moe", depth=1).config
    config.text_config.moe_intermediate_size = inner_size
    model = auto_class("qwen3_vl_moe").from_config(config, dtype=torch.bfloat16)
    for param in model.parameters():
        param.data = torch.randint_like(param, -4, 5) / 64
    stacks = {name: x.mT.contiguous() for name, x in model.state_dict().items() if ".experts." in name}
    return model, stacks


@pytest.mark.parametrize("inner_size", [96, 64, 128], ids=["oblong", "square gate_up", "square down"])
def test_qwen3_vl_moe_has_its_experts_transposed(inner_size, tmp_path):
    model, stacks = qwen3_vl_moe(inner_size)
    mx.export(model, tmp_path / "out", format="mxfp8")
    for entries in (read_folder(tmp_path / "out", version=2), dict(mx.export_weights(model, format="mxfp8"))):
        assert_same_entries({name: entries[name] for name in stacks}, stacks)
    for loader in (type(model), mx):
        assert_same_values(loader.from_pretrained(tmp_path / "out"), model)


@pytest.mark.slow
@pytest.mark.parametrize("is_transposed", [False, True], ids=["as saved", "as published"])
def test_the_cast_transposes_those_experts_once(is_transposed, tmp_path):
    model, stacks = qwen3_vl_moe(96)
    model.save_pretrained(tmp_path / "source")
    save_file(model.state_dict() | (stacks if is_transposed else {}), tmp_path / "source/model.safetensors")
    cast(tmp_path / "source", tmp_path / "out")
    entries = read_folder(tmp_path / "out", version=2)
    assert_same_entries({name: entries[name] for name in stacks}, stacks)


@pytest.mark.parametrize(
    ("model_type", "count"),
    [("qwen3_5", "mtp_num_hidden_layers"), ("glm4_moe", "num_nextn_predict_layers"), ("minimax_m2", "num_mtp_modules")],
)
def test_the_config_counts_no_draft_layer_that_the_folder_lacks(model_type, count, tmp_path):
    model = tiny_model(model_type, depth=4)
    setattr(model.config.get_text_config(), count, 1)
    mx.export(model, tmp_path / "out", format="mxfp8")
    assert getattr(transformers.AutoConfig.from_pretrained(tmp_path / "out").get_text_config(), count) == 0
    assert getattr(model.config.get_text_config(), count) == 1


@pytest.mark.parametrize("layer", ["mtp.layers.0", "model.layers.2"])
def test_the_cast_carries_draft_layers_over(layer, tmp_path):
    small_model("llama", num_nextn_predict_layers=1).save_pretrained(tmp_path / "source")
    file = tmp_path / "source/model.safetensors"
    draft = {f"{layer}.self_attn.o_proj.weight": torch.randn(64, 64).bfloat16()}
    save_file({name: x.bfloat16() for name, x in load_file(file).items()} | draft, file)
    cast(tmp_path / "source", tmp_path / "out")
    entries = read_folder(tmp_path / "out")
    assert_same_entries({name: entries[name] for name in entries if layer in name}, draft)
    config = config_of(tmp_path / "out")
    assert config["num_nextn_predict_layers"] == 1
    assert is_left_out(f"{layer}.self_attn.o_proj", config["quantization_config"])


def test_the_cast_refuses_a_source_that_lacks_a_norm(tmp_path):
    model = small_model("llama")
    model.config.save_pretrained(tmp_path)
    save_file(
        {name: x for name, x in model.state_dict().items() if name != "model.norm.weight"},
        tmp_path / "model.safetensors",
    )
    result = forked(1, "mxshard.cast_checkpoint", tmp_path, "--format", "mxfp8", "--output", tmp_path / "out")
    assert "lacks model.norm.weight" in result.refusal()


@pytest.mark.parametrize("is_zero", [False, True], ids=["plain", "zero"])
def test_a_value_head_is_stored_beside_the_model(is_zero, tmp_path):
    model = small_model("llama")
    source = nn.ModuleDict({"policy": copy.deepcopy(model), "v_head": nn.Linear(64, 1)})
    head = {name: x.clone() for name, x in source.state_dict().items() if name.startswith("v_head")}
    source = mx.ZeroOptimizer(source, torch.optim.SGD, param_dtype=torch.bfloat16) if is_zero else source
    mx.export(source, tmp_path / "out")
    assert_loads_as_decoded(tmp_path / "out", model.config, model.state_dict(), block_matrices(model))
    assert_same_entries(load_file(tmp_path / "out/wrapper.safetensors"), head)
    assert_same_entries(dict(mx.export_weights(source)), read_folder(tmp_path / "out"))


def test_two_models_keep_their_own_names_and_no_loader_takes_them_for_one(tmp_path):
    mx.export(nn.ModuleDict({"policy": small_model("llama"), "critic": small_model("llama")}), tmp_path / "out")
    assert {"policy.lm_head.weight", "critic.lm_head.weight"} <= read_folder(tmp_path / "out").keys()
    with pytest.raises(ValueError, match="model_type"):
        load(tmp_path / "out")


@pytest.mark.parametrize("is_zero", [False, True], ids=["plain", "zero"])
@pytest.mark.parametrize(
    ("model_type", "state"),
    [
        ("qwen3_5_text", "A_log|dt_bias"),
        ("mamba", r"A_log|\.D$"),
        ("ernie4_5_moe", "e_score_correction_bias"),
        ("hunyuan_v1_moe", r"gate\.wg"),
    ],
)
def test_state_that_needs_fp32_is_not_rounded(model_type, state, is_zero):
    model = tiny_model(model_type, depth=4).float()
    expected = {
        name: x.data.uniform_(6.95, 7.05).clone() for name, x in model.named_parameters() if re.search(state, name)
    }
    source = mx.ZeroOptimizer(model, torch.optim.SGD, param_dtype=torch.bfloat16) if is_zero else model
    stored = [x for name, x in mx.export_weights(source) if re.search(state, name)]
    assert len(stored) == len(expected) > 0
    assert all(torch.equal(ours.flatten(), x.flatten()) for ours, x in zip(stored, expected.values(), strict=True))

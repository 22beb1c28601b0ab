"""What `from_pretrained` makes of each kind of checkpoint, and what it refuses."""

import json

import oracle
import pytest
import torch
import transformers
from checkpoints import assert_same_values, edit_config, held_as_bytes, source_model, with_lora, write_checkpoint
from exported import (
    FORMATS,
    FOUR_BITS,
    assert_same_entries,
    block_matrices,
    expected_entries,
    in_four_bits,
    load,
    read_folder,
    small_model,
)
from safetensors.torch import load_file, save_file

import mxshard as mx

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")
TOKENS = torch.arange(24).view(2, 12)


@pytest.mark.parametrize("frozen", [None, *FOUR_BITS])
def test_sixteen_bits_are_cast_as_the_oracle_casts(frozen, tmp_path):
    source = small_model("moe").bfloat16()
    source.save_pretrained(tmp_path, max_shard_size="100KB")
    model, masters, cast = mx.from_pretrained(tmp_path, frozen), source.state_dict(), block_matrices(source)
    assert type(model) is type(source) and held_as_bytes(model) == cast
    assert {name for name, param in model.named_parameters() if not param.requires_grad} == cast
    expected = in_four_bits(masters, cast, FOUR_BITS[frozen]) if frozen else expected_entries(masters, (), cast)
    assert_same_values(model, expected)


@pytest.mark.parametrize("kind", ["llama", "moe"])
@pytest.mark.parametrize("format", [*FORMATS, *FOUR_BITS])
def test_an_export_keeps_its_bytes_through_a_load_and_an_untrained_adapter(format, kind, tmp_path):
    source, first, second = source_model(kind), tmp_path / "first", tmp_path / "second"
    options = {"format": format, "experts": format if format in FOUR_BITS else "mxfp8"}
    mx.export(source, first, **options)
    model = mx.from_pretrained(first)
    assert held_as_bytes(model) == block_matrices(source)
    if kind == "llama" or format not in ("compressed-tensors", "nvfp4"):  # the others are only for engines
        theirs = load(first)
        theirs(TOKENS)  # transformers 5.17 decodes at the first pass
        assert_same_values(model, {name: theirs.get_parameter(name) for name in model.state_dict()})
    mx.export(with_lora(model), second, **options)
    version = 2 if (format, kind) == ("fp8-block", "llama") else 1
    assert_same_entries(read_folder(second, version), read_folder(first, version))
    assert json.loads((second / "config.json").read_text()) == json.loads((first / "config.json").read_text())


@pytest.mark.parametrize("layout", ["block", "nvfp4", "modelopt", "gpt-oss"])
def test_a_downloaded_checkpoint_decodes_by_its_definition(layout, device, tmp_path):
    source = source_model("gpt-oss" if layout == "gpt-oss" else "moe", num_hidden_layers=1)
    values = write_checkpoint(source, tmp_path, layout)
    model = mx.from_pretrained(tmp_path, device_map={"": device})
    held = {name for name in block_matrices(source) if layout != "gpt-oss" or name.endswith("_proj")}
    assert held_as_bytes(model) == held
    assert_same_values(model, values)


@pytest.mark.parametrize(("layout", "kind"), [("block", "moe"), ("nvfp4", "llama"), ("gpt-oss", "gpt-oss")])
def test_a_downloaded_checkpoint_decodes_as_in_transformers(layout, kind, tmp_path):
    write_checkpoint(source_model(kind), tmp_path, layout)
    model = mx.from_pretrained(tmp_path)
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=declared | {"dequantize": True})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_values(model, {name: theirs.get_parameter(name) for name in model.state_dict()})


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_block_fp8_keeps_its_values_through_an_export(kind, tmp_path):
    """A Llama's is declared as compressed-tensors."""
    values = write_checkpoint(source_model(kind, num_hidden_layers=1), tmp_path / "base", "block")
    mx.export(mx.from_pretrained(tmp_path / "base"), tmp_path / "export", format="fp8-block")
    ours, theirs = mx.from_pretrained(tmp_path / "export"), load(tmp_path / "export")
    assert_same_values(ours, values)
    assert theirs(TOKENS).logits.dtype == torch.bfloat16
    if kind == "moe" or not transformers.__version__.startswith("5.17."):  # that rounds a Llama's scales to BF16
        assert_same_values(ours, {name: theirs.get_parameter(name) for name in ours.state_dict()})


def test_experts_whose_gate_and_up_have_their_own_global_scales_are_exported_decoded(tmp_path):
    values = write_checkpoint(source_model(num_hidden_layers=1), tmp_path / "base", "nvfp4")
    mx.export(mx.from_pretrained(tmp_path / "base"), tmp_path / "export", format="nvfp4")
    assert_same_values(mx.from_pretrained(tmp_path / "export"), values)


@pytest.mark.parametrize("format", [*FORMATS, *FOUR_BITS])
@pytest.mark.filterwarnings("ignore:.*stored decoded")
def test_an_export_without_bytes_is_not_rounded_again(format, tmp_path):
    assert not mx.export(small_model("gpt2"), tmp_path, format=format).quantized
    with pytest.raises(ValueError, match=r"stores every weight decoded.*transformers' own from_pretrained"):
        mx.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, stored in read_folder(tmp_path).items():
        oracle.assert_same_bits(model.get_parameter(name).detach(), stored)


def test_a_checkpoint_that_quantizes_only_its_cache_is_cast(tmp_path):
    (source := small_model("llama").bfloat16()).save_pretrained(tmp_path)
    edit_config(
        tmp_path, quantization_config={"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    )
    assert held_as_bytes(mx.from_pretrained(tmp_path)) == block_matrices(source)


def test_ragged_blocks_are_128_wide(tmp_path):
    values = write_checkpoint(source_model("llama", intermediate_size=192), tmp_path, "block")
    assert_same_values(mx.from_pretrained(tmp_path), values)


def test_ragged_blocks_keep_their_bytes_through_an_export(tmp_path):
    """transformers would take 192 rows with two scales for blocks of 96."""
    source = source_model(num_hidden_layers=1, mlp_only_layers=[0], intermediate_size=192)
    values = write_checkpoint(source, tmp_path / "base", "block")
    mx.export(with_lora(mx.from_pretrained(tmp_path / "base")), tmp_path / "export", format="fp8-block")
    assert_same_entries(read_folder(tmp_path / "export"), load_file(tmp_path / "base/model.safetensors"))
    ours, theirs = mx.from_pretrained(tmp_path / "export"), load(tmp_path / "export")
    assert held_as_bytes(ours) == block_matrices(source)
    assert_same_values(ours, values)
    assert_same_values(ours, {name: theirs.get_parameter(name) for name in ours.state_dict()})


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["bf16", "block", "nvfp4", "gpt-oss"])
def test_tensors_that_are_read_to_the_gpu_are_the_same(layout, tmp_path):
    source = source_model("gpt-oss" if layout == "gpt-oss" else "moe", num_hidden_layers=1)
    source.save_pretrained(tmp_path) if layout == "bf16" else write_checkpoint(source, tmp_path, layout)
    expected = {name: each.clone() for name, each in mx.from_pretrained(tmp_path).state_dict().items()}
    assert_same_values(mx.from_pretrained(tmp_path, device_map={"": "cuda"}), expected)


def test_rowwise_scales_are_kept(tmp_path):
    source = source_model("llama")
    mx.export(source, tmp_path / "first", format="mxfp8", recipe=mx.Recipe(("rowwise",)))
    model = with_lora(mx.from_pretrained(tmp_path / "first"))
    assert not mx.enable(model).report().fp8
    mx.export(model, tmp_path / "second", format="mxfp8")
    assert_same_entries(read_folder(tmp_path / "second"), read_folder(tmp_path / "first"))
    oracle.assert_same_bits(load(tmp_path / "second")(TOKENS).logits, load(tmp_path / "first")(TOKENS).logits)


def test_keywords_go_to_transformers(tmp_path):
    small_model("llama").bfloat16().save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "dtype": torch.float32, "attn_implementation": "eager", "num_labels": 3}
    classifier = transformers.AutoModelForSequenceClassification
    model = mx.from_pretrained(tmp_path, exclude=["*.mlp"], model_class=classifier, **options)
    assert (model.dtype, model.config._attn_implementation, model.score.out_features) == (torch.float32, "eager", 3)
    assert held_as_bytes(model) == {name for name in block_matrices(model) if "self_attn" in name}
    assert model.name_or_path == str(tmp_path) and not hasattr(model.config, "quantization_config")


Q, EXPERT = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.3.up_proj.weight"


def _without(*names):
    return lambda entries: {name: each for name, each in entries.items() if name not in names}


def _with(name, change):
    return lambda entries: entries | {name: change(entries.get(name)).contiguous()}


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        ("block", _without(f"{Q}_scale_inv"), f"lacks {Q}_scale_inv"),
        ("block", _without(f"{EXPERT}_scale_inv"), f"lacks {EXPERT}_scale_inv"),
        ("block", _without(Q), f"holds {Q}_scale_inv, which belongs to no"),
        ("block", _without(Q, f"{Q}_scale_inv"), f"lacks {Q}, or"),
        ("block", _without(EXPERT, f"{EXPERT}_scale_inv"), "experts.gate_up_proj cannot be made from its parts"),
        ("block", _with(f"{Q}_scale_inv", lambda x: x.repeat(2, 1)), rf"{Q}_scale_inv has shape \(2, 1\)"),
        ("block", _with(Q, lambda x: x[:96]), rf"{Q} has shape \(96, 128\) in the checkpoint"),
        ("block", _with("model.norm.weight", lambda x: x[:1]), r"model.norm.weight has shape \(1,\)"),
        ("block", _with(Q, lambda x: x.view(torch.float8_e5m2)), f"holds {Q} as F8_E5M2"),
        ("nvfp4", _without(f"{Q}_global_scale"), f"lacks {Q}_global_scale"),
        ("nvfp4", _with(f"{Q}_global_scale", lambda x: x.repeat(3)), rf"{Q}_global_scale has shape \(3,\)"),
        ("nvfp4", _with(f"{Q}_global_scale", torch.neg), f"{Q}_global_scale is negative"),
        ("nvfp4", _with(f"{Q}_g_idx", lambda _: torch.arange(128)), f"holds {Q}_g_idx"),
        ("modelopt", _without(f"{Q}_scale_2"), f"lacks {Q}_scale_2"),
    ],
)
def test_damage_is_named(layout, damage, message, tmp_path):
    write_checkpoint(source_model(num_hidden_layers=1), tmp_path, layout)
    save_file(damage(load_file(tmp_path / "model.safetensors")), tmp_path / "damaged")
    (tmp_path / "damaged").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        mx.from_pretrained(tmp_path)


def test_a_16_bit_checkpoint_under_other_names_is_refused(tmp_path):
    model = small_model("llama")
    model.config.save_pretrained(tmp_path)
    save_file(
        {f"_orig_mod.{name}": x.clone() for name, x in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match="holds it under an unknown name"):
        mx.from_pretrained(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    small_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        mx.from_pretrained(tmp_path)


def test_an_adapters_folder_is_refused(tmp_path):
    with_lora(small_model("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="for an adapter, load its base"):
        mx.from_pretrained(tmp_path, model_class=transformers.LlamaForCausalLM)


def test_transformers_is_left_as_it_was(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    before = dict(vars(transformers.PreTrainedModel))
    mx.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="by its config"):
        mx.from_pretrained(tmp_path, vocab_size=7)
    assert vars(transformers.PreTrainedModel) == before
    assert vars(transformers.PreTrainedModel)["_load_pretrained_model"].__module__ == "transformers.modeling_utils"


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, {}, "quantized as gptq"),
        ({"quant_method": "fp8"}, {}, "fp8 with weight_block_size None"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, {}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": INT4}}}, {}, "int4 by group"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "with a transform_config"),
        (None, {}, "declares no layout"),
        ("as it is", {"frozen": "nvfp4"}, "a second time"),
        ("as it is", {"frozen": "masters"}, "frozen must be"),
        ("as it is", {"tp_plan": "auto"}, "takes no tp_plan"),
    ],
)
def test_refusals(declared, options, message, tmp_path):
    write_checkpoint(source_model("llama", num_hidden_layers=1), tmp_path, "block")
    if declared != "as it is":
        edit_config(tmp_path, quantization_config=declared)
    with pytest.raises(ValueError, match=message):
        mx.from_pretrained(tmp_path, **options)

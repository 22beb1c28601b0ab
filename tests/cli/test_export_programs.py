"""The exports of the checkpoint cast, and `--export` of train.py."""

import json
import os
import runpy
import shutil

import oracle_four_bits
import pytest
import torch
from exported import (
    BLOCK_SIDES,
    assert_loads_as_decoded,
    assert_same_entries,
    block_matrices,
    expected_entries,
    expected_in_four_bits,
    expected_of_projections,
    fused_with,
    load,
    read_folder,
    small_model,
)
from oracle import assert_exact
from programs import ROOT, forked, zero_a_part
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import mxshard as mx

CAST, TRAIN = "mxshard.cast_checkpoint", ROOT / "launch/train.py"
COMPRESSED = "--format", "compressed-tensors"
SMALL = "--batch", 2, "--seq-len", 8, "--steps", 1
RELEASED = ROOT / "tests/data/release-0.1"
ROWWISE = mx.Recipe(("rowwise",))


def masters_in(step, scratch):
    dcp_to_torch_save(step, scratch / "whole.pt")
    (state,) = torch.load(scratch / "whole.pt", weights_only=False).values()
    return state["model"]


def test_a_run_and_its_checkpoint_export_the_same_llama(tmp_path):
    import transformers

    forked(2, TRAIN, *SMALL, "--checkpoint", tmp_path / "run", "--export", tmp_path / "trained").ok()
    forked(1, CAST, tmp_path / "run", *COMPRESSED, "--output", tmp_path / "cast", "--verify").ok()
    entries, masters = read_folder(tmp_path / "trained"), masters_in(tmp_path / "run/step-1", tmp_path)
    assert_same_entries(read_folder(tmp_path / "cast"), entries)
    name, cast = (
        "model.layers.1.self_attn.k_proj.weight",
        {name for name in masters if "layers" in name and "norm" not in name},
    )
    expected = expected_entries({name: masters["layers.1.attention.key.weight"]}, {name})
    assert_same_entries({key: entries[key] for key in expected}, expected)

    llama = runpy.run_path(str(ROOT / "launch/llama.py"))
    ours, tokens = llama["Llama"](llama["LlamaConfig"]()), torch.arange(24).view(2, 12)
    ours.load_state_dict(expected_entries(masters, (), cast))
    loaded = load(tmp_path / "trained")
    loaded(tokens)  # decodes the weights
    config = transformers.AutoConfig.from_pretrained(tmp_path / "trained")
    theirs = transformers.LlamaForCausalLM(config).float()
    theirs.load_state_dict({name: loaded.get_parameter(name) for name in theirs.state_dict()})
    # Two implementations of one model, which round in different places.
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_released_checkpoints_are_cast_in_both_formats(tmp_path):
    step = RELEASED / "train-zero/step-2"
    forked(2, CAST, step, "--output", tmp_path / "file", "--batch-elements", 3000).ok()
    tensors, masters = mx.load_quantized(tmp_path / "file"), masters_in(step, tmp_path)
    assert tensors.keys() == masters.keys() and torch.equal(tensors["embed.weight"], masters["embed.weight"])
    assert_exact(tensors["layers.0.mlp.up_proj.weight"], masters["layers.0.mlp.up_proj.weight"], mx.SQUARE)
    forked(1, CAST, step, *COMPRESSED, "--output", tmp_path / "out", "--dynamic-activations").ok()
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (
        config["hidden_size"] == 32 and config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    )
    assert "pass --overwrite" in forked(1, CAST, step, *COMPRESSED, "--output", tmp_path / "out").refusal()
    damaged = shutil.copytree(step, tmp_path / "step-2")
    zero_a_part(damaged / "__1_0.distcp")
    line = forked(2, CAST, damaged, *COMPRESSED, "--output", tmp_path / "out", "--overwrite").refusal()
    assert "__1_0.distcp is damaged" in line and sorted(os.listdir(tmp_path)) == ["file", "out", "step-2", "whole.pt"]


@pytest.mark.parametrize("kind", ["moe", *(pytest.param(each, marks=pytest.mark.slow) for each in ("llama", "gpt2"))])
def test_a_hugging_face_folder_is_cast_with_its_tokenizer(kind, tmp_path):
    model, source = small_model(kind, tie_word_embeddings=True), tmp_path / "source"
    model.save_pretrained(source)
    if kind == "gpt2":  # as on the hub
        tensors = {name.removeprefix("transformer."): x for name, x in load_file(source / "model.safetensors").items()}
        save_file(tensors, source / "model.safetensors", {"format": "pt"})
    carried = {"merges.txt", "modeling_x.py", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"}
    carried |= {"additional_chat_templates/tools.jinja", "spk_dict.pt"}
    for name in (*carried, "optimizer.pt", "onnx/model.onnx", "onnx/config.json", "data/train.jsonl"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "data/latest").symlink_to("gone")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"architectures": [f"FSDP{type(model).__name__}"]}))
    out = forked(1, CAST, source, *COMPRESSED, "--output", tmp_path / "out", "--batch-elements", 20_000).ok()
    assert ("stored decoded" in out) == (kind != "llama")
    files = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*") if path.is_file()}
    weights = {"model-00001-of-00001.safetensors", "model.safetensors.index.json"}
    assert files == carried | weights | {"config.json", "generation_config.json"}
    assert_loads_as_decoded(tmp_path / "out", model.config, model.state_dict(), block_matrices(model), ROWWISE)

    tensors = load_file(source / "model.safetensors")
    del tensors[missing := max(name for name in tensors if ".mlp." in name and "gate.w" not in name)]
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert missing in forked(1, CAST, source, *COMPRESSED, "--output", tmp_path / "incomplete").refusal()


@pytest.mark.parametrize(("format", "is_stacked"), [("fp8-block", False), ("mxfp8", True)])
def test_the_cast_stores_experts_in_8_bits(format, is_stacked, tmp_path):
    model = small_model("moe", **BLOCK_SIDES)
    model.model.layers[0].self_attn.q_proj.weight.data[0, 0] = 9.0  # its neighbours lose bits in a larger block
    model.save_pretrained(tmp_path / "source", save_original_format=not is_stacked)
    out = forked(2, CAST, tmp_path / "source", "--format", format, "--output", tmp_path / "out", "--verify").ok()
    assert_same_entries(read_folder(tmp_path / "out"), expected_of_projections(model.state_dict(), format))
    assert ("values differ from MXFP8's" in out) == (format == "fp8-block")


@pytest.mark.parametrize(
    ("recipe", "is_stacked", "args"),
    [
        (mx.NVFP4, False, "--format nvfp4 --experts nvfp4"),
        (mx.NVFP4_SQUARE, True, "--format nvfp4 --experts nvfp4 --planes square"),
        (mx.MXFP4, False, "--format mxfp4"),
    ],
    ids=["nvfp4", "square", "mxfp4"],
)
def test_the_cast_exports_four_bits_whatever_the_batches(recipe, is_stacked, args, tmp_path):
    model = small_model("moe", num_hidden_layers=1, num_experts=2)
    model.save_pretrained(tmp_path / "source", save_original_format=not is_stacked)
    args = *args.split(), "--verify", "--batch-elements", 1
    forked(3 if is_stacked else 2, CAST, tmp_path / "source", *args, "--output", tmp_path / "out").ok()
    assert_same_entries(read_folder(tmp_path / "out"), expected_in_four_bits(model.state_dict(), recipe))
    assert "already quantized" in forked(1, CAST, tmp_path / "out").refusal()


def test_the_cast_writes_four_bits_into_its_own_file(tmp_path):
    (model := small_model("llama")).save_pretrained(tmp_path / "source")
    args = "--element", "nvfp4", "--verify", "--batch-elements", 5000, "--output", tmp_path / "file"
    forked(2, CAST, tmp_path / "source", *args).ok()
    tensors, masters = mx.load_quantized(tmp_path / "file"), model.state_dict()
    for name in block_matrices(model):
        oracle_four_bits.assert_exact(tensors[name], masters[name], mx.NVFP4, fused_with(name, masters))


def test_a_run_and_its_checkpoint_export_the_same_four_bits(tmp_path):
    forked(2, TRAIN, *SMALL, "--checkpoint", tmp_path / "run", "--export", tmp_path / "out", "--format", "nvfp4").ok()
    forked(1, CAST, tmp_path / "run", "--format", "nvfp4", "--output", tmp_path / "cast", "--batch-elements", 1).ok()
    entries, masters = read_folder(tmp_path / "out"), masters_in(tmp_path / "run/step-1", tmp_path)
    assert_same_entries(read_folder(tmp_path / "cast"), entries)
    attention = {
        f"model.layers.1.self_attn.{part[0]}_proj.weight": masters[f"layers.1.attention.{part}.weight"]
        for part in ("query", "key", "value", "out")
    }
    expected = expected_in_four_bits(attention, mx.NVFP4)
    assert_same_entries({key: entries[key] for key in expected}, expected)


def test_a_run_exports_in_another_format(tmp_path):
    forked(
        1, TRAIN, *SMALL, "--checkpoint", tmp_path / "run", "--export", tmp_path / "out", "--format", "fp8-block"
    ).ok()
    master = masters_in(tmp_path / "run/step-1", tmp_path)["layers.1.attention.out.weight"]
    name, entries = "model.layers.1.self_attn.o_proj.weight", read_folder(tmp_path / "out", version=2)
    expected = expected_entries({name: master}, {name}, format="fp8-block")
    expected[f"{name}_scale"] = expected.pop(f"{name}_scale_inv").bfloat16()  # as for every Llama
    assert_same_entries({key: entries[key] for key in expected}, expected)
    assert load(tmp_path / "out")(torch.arange(8)[None]).logits.isfinite().all()


def test_old_names_and_a_missing_vector_are_read_as_from_pretrained_reads_them(tmp_path):
    import transformers

    sides = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sides, conv_dim=[32] * 7))
    model.save_pretrained(tmp_path / "source")
    tensors = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): x
        for name, x in load_file(tmp_path / "source/model.safetensors").items()
        if "masked_spec_embed" not in name
    }
    save_file(tensors, tmp_path / "source/model.safetensors", {"format": "pt"})
    out = forked(1, CAST, tmp_path / "source", "--format", "mxfp8", "--output", tmp_path / "out").ok()
    assert "the source lacks wav2vec2.masked_spec_embed" in out
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path / "out")
    ours, theirs = (
        each.wav2vec2.encoder.pos_conv_embed.conv.parametrizations.weight.original1 for each in (loaded, model)
    )
    assert torch.equal(ours, theirs.bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parallel"), [("llama", "zero"), ("moe", "fsdp"), ("gpt2", "fsdp")])
def test_a_run_of_a_hugging_face_model_and_its_checkpoint(kind, parallel, tmp_path):
    import tokenizers
    import transformers

    model, source = small_model(kind, tie_word_embeddings=True), tmp_path / "source"
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 1, "e": 2, "t": 3}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    model.save_pretrained(source)
    args = *SMALL, "--model", source, "--parallel", parallel, "--checkpoint", tmp_path / "run"
    forked(2, TRAIN, *args, "--export", tmp_path / "trained").ok()
    source = source.rename(tmp_path / "moved")
    args = tmp_path / "run", *COMPRESSED, "--output", tmp_path / "cast"
    assert "pass --config" in forked(1, CAST, *args).refusal()
    forked(2, CAST, *args, "--config", source).ok()
    assert_same_entries(read_folder(tmp_path / "cast"), read_folder(tmp_path / "trained"))
    for folder in (tmp_path / "trained", tmp_path / "cast"):
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("tea", add_special_tokens=False) == [3, 2, 1]
        assert_loads_as_decoded(
            folder, model.config, masters_in(tmp_path / "run/step-1", tmp_path), block_matrices(model)
        )


@pytest.mark.slow
def test_a_finished_run_exports_without_training(tmp_path):
    args = *SMALL, "--parallel", "zero", "--checkpoint", tmp_path / "run", "--export", tmp_path / "out"
    forked(2, TRAIN, *args).ok()
    first = {name: tensor.clone() for name, tensor in read_folder(tmp_path / "out").items()}
    assert "pass --overwrite" in forked(1, TRAIN, *args).refusal()
    assert "done already" in forked(1, TRAIN, *args, "--overwrite").ok()
    assert_same_entries(read_folder(tmp_path / "out"), first)


@pytest.mark.parametrize(
    ("program", "args", "message"),
    [
        (CAST, "--format compressed-tensors", "name it with --output"),
        (CAST, "--format compressed-tensors --output {}/out", "the built-in model has no config.json"),
        (CAST, "{} --format compressed-tensors --output {}/out", "has no config.json"),
        (CAST, "--format compressed-tensors --output {}/out --element e5m2", "holds one plane in e4m3"),
        (CAST, "--experts mxfp8", "pass --format fp8-block, or another"),
        (CAST, "--format nvfp4 --output {}/out --element mxfp4", "holds one plane in nvfp4"),
        (CAST, "--element nvfp4 --exchange grids", "leave --rounding and --exchange out"),
        (TRAIN, "--export {}/out --format nvfp4 --dynamic-activations", "from a calibration"),
        (TRAIN, "--export {}", "is not an earlier export"),
        (TRAIN, "--export {}/out --checkpoint {}/out/run", "is inside --export"),
        (CAST, "--format fp8-block --output s3://bucket/x", "is not a local path"),
        (TRAIN, "--checkpoint s3://bucket/x", "is not a local path"),
        (TRAIN, "--format mxfp8", "pass --export FOLDER too"),
        (TRAIN, "--overwrite", "pass --export FOLDER too"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_bad_options_are_refused_at_the_start(program, args, message, tmp_path):
    save_file({"a.weight": torch.ones(32, 32)}, tmp_path / "a.safetensors")
    assert message in forked(1, program, *(word.replace("{}", str(tmp_path)) for word in args.split())).refusal()
    assert os.listdir(tmp_path) == ["a.safetensors"]

"""What an export must hold, by the oracle, and what transformers must make of it."""

import copy
import json
import re

import oracle
import oracle_four_bits
import pytest
import torch
from safetensors.torch import load_file

import mxshard as mx

# For tests that take long on CPU ranks, and are not to be left out where there is a GPU.
SLOW_ON_GLOO = [pytest.param("gloo", marks=pytest.mark.slow), pytest.param("nccl", marks=pytest.mark.gpu)]

FORMATS = "compressed-tensors", "fp8-block", "mxfp8"
FOUR_BITS = {"nvfp4": mx.NVFP4, "mxfp4": mx.MXFP4}
SIDES = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIDES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
BLOCK_SIDES = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}  # for block FP8


def expected_entries(masters, mxfp8, decoded=(), recipe=mx.SQUARE, fp32=(), format=None):
    plane, entries = recipe.planes[0], {}
    for name, master in masters.items():
        if name in mxfp8 and format == "fp8-block":
            data, scales, _ = oracle.block_fp8(*oracle.quantize(master, plane, recipe), plane)
            entries[name] = torch.from_numpy(data).view(torch.float8_e4m3fn)
            entries[f"{name}_scale_inv"] = torch.from_numpy(scales)
        elif name in mxfp8:
            data, scales = oracle.quantize(master, plane, recipe)
            entries[name] = torch.from_numpy(data).view(torch.float8_e4m3fn)
            entries[f"{name}_scale"] = torch.from_numpy(oracle.spread(scales, plane, data.shape)[..., ::32].copy())
        elif name in decoded:
            entries[name] = oracle.round_trip(master, plane, recipe, torch.bfloat16)
        else:
            entries[name] = master.bfloat16() if master.is_floating_point() and name not in fp32 else master
    return entries


def fused_with(name, masters):
    """The masters that an engine joins with this one."""
    kinds = (kind for kind in (r"[qkv]_proj", r"(gate|up)_proj") if re.search(rf"\.{kind}\.weight", name))
    kind = next(kinds, "$")
    return [master for other, master in masters.items() if re.sub(kind, "*", other) == re.sub(kind, "*", name)]


def in_four_bits(masters, cast, recipe, dtype=torch.bfloat16):
    """The masters, with those that are cast as their decoded values."""
    shared = {name: masters[name] for name in cast}
    return masters | {
        name: oracle_four_bits.round_trip(x, recipe, dtype, fused_with(name, shared)) for name, x in shared.items()
    }


def expected_in_four_bits(masters, recipe, decoded=None):
    """Of Llama or Qwen3-MoE. `decoded` is a pattern for the projections that are stored so."""
    masters, entries = with_experts_apart(masters), {}
    values = in_four_bits(masters, [name for name in masters if "_proj" in name], recipe)
    for name, master in masters.items():
        if "_proj" not in name or (decoded and re.search(decoded, name)):
            entries[name] = values[name].bfloat16()
            continue
        codes, scales, global_scale = oracle_four_bits.quantize(master, recipe, fused_with(name, masters))
        scales = oracle_four_bits.spread(scales, recipe, codes.shape)[:, :: oracle_four_bits.block_of(recipe)[1]]
        entries[f"{name}_packed"] = torch.from_numpy(oracle_four_bits.packed(codes))
        entries[f"{name}_scale"] = torch.from_numpy(scales.copy())
        if global_scale is not None:
            entries[f"{name}_scale"] = entries[f"{name}_scale"].view(torch.float8_e4m3fn)
            entries[f"{name}_global_scale"] = torch.from_numpy(global_scale.reshape(1))
    return entries


def assert_same_entries(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        if tensor.dtype == torch.bfloat16:
            oracle.assert_same_bits(actual[name], tensor)
        else:
            assert oracle.raw(actual[name].flatten()).tobytes() == oracle.raw(tensor.flatten()).tobytes(), name


def read_folder(folder, version=1):
    """The entries, each from the file that the index gives for it."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    paths = [path for path in folder.glob("*.safetensors") if not path.name.startswith(("transformers-", "wrapper"))]
    files = {path.name: load_file(path) for path in paths}
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    entries = {name: files[file][name] for name, file in index["weight_map"].items()}
    size = sum(x.nbytes for x in entries.values())
    assert index["metadata"] == {"total_size": size, "mxshard_export_version": version}
    return entries


def small_model(kind, **options):
    import transformers

    configs = {
        "llama": lambda: transformers.LlamaConfig(**SIDES | options),
        "moe": lambda: transformers.Qwen3MoeConfig(
            **SIDES | {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2} | options
        ),
        "mixtral": lambda: transformers.MixtralConfig(**SIDES, num_local_experts=3),
        "gpt-oss": lambda: transformers.GptOssConfig(
            **SIDES | {"head_dim": 64, "num_local_experts": 3, "num_experts_per_tok": 2} | options
        ),
        "gpt2": lambda: transformers.GPT2Config(
            vocab_size=100, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        ),
    }
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(configs[kind]())


def block_matrices(model):
    """What the default rule casts in these models."""
    names = (name for name, param in model.named_parameters() if param.dim() > 1 and "_scale" not in name)
    return {name for name in names if (".layers." in name or ".h." in name) and not name.endswith(".gate.weight")}


def with_experts_apart(masters):
    """Those of Qwen3-MoE, under their stored names."""
    apart = {name: master for name, master in masters.items() if ".experts." not in name}
    for name in masters.keys() - apart.keys():
        prefix, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, expert in enumerate(masters[name]):
            names = (f"{prefix}.{number}.{part}.weight" for part in parts)
            apart |= zip(names, expert.chunk(len(parts)), strict=True)
    return apart


def expected_of_projections(masters, format, recipe=mx.SQUARE):
    masters = with_experts_apart(masters)
    return expected_entries(masters, {name for name in masters if "_proj" in name}, recipe=recipe, format=format)


def load(folder):
    """By the real loader, which must find every key and no other. It fails inside a process group."""
    pytest.importorskip("compressed_tensors")
    import transformers

    model, findings = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(findings.values()), findings
    return model


@torch.no_grad()
def assert_loads_as_decoded(folder, config, masters, cast, recipe=mx.SQUARE):
    """Its logits equal, bit for bit, those of a model that holds the oracle's decoded weights."""
    import transformers

    loaded = load(folder)
    twin = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16).eval()
    has_four_bits = recipe.format.has_four_bits
    twin.load_state_dict(
        in_four_bits(masters, cast, recipe) if has_four_bits else expected_entries(masters, (), cast, recipe)
    )
    assert type(loaded) is type(twin) and loaded.config.architectures == [type(twin).__name__]
    tokens = torch.arange(24).view(2, 12)
    oracle.assert_same_bits(loaded(tokens).logits, twin(tokens).logits)

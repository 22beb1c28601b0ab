"""Exports against the real loader: transformers with compressed-tensors."""

import json
import types
import warnings

import pytest
import torch
from exported import (
    BLOCK_SIDES,
    FORMATS,
    SLOW_ON_GLOO,
    assert_loads_as_decoded,
    assert_same_entries,
    block_matrices,
    expected_entries,
    expected_of_projections,
    load,
    read_folder,
    small_model,
)
from ranks import rank_device, run_ranks
from sharding import BF16
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import mxshard as mx
from mxshard.policy.patterns import plain_name

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")

MODELS = {"llama": {"tie_word_embeddings": True}, "moe": {}, "gpt2": {}}


def assert_loads_as(folder, model, masters=None, cast=None):
    assert_loads_as_decoded(folder, model.config, masters or model.state_dict(), cast or block_matrices(model))


def train_and_export(folder):
    """Each model under FSDP2 and under ZeRO. Returns the masters that were exported."""
    warnings.simplefilter("ignore")
    mesh, masters = init_device_mesh(rank_device().type, (2,)), {}
    tokens = torch.arange(16, device=rank_device())[None]
    for kind, options in MODELS.items():
        model = small_model(kind, **options).to(rank_device())
        layers = model.transformer.h if kind == "gpt2" else model.model.layers
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
            on_rows = (lambda param: Shard(param.dim() // 3)) if index else None  # cuts inside each expert
            fully_shard(layers[index], mesh=mesh, mp_policy=BF16, shard_placement_fn=on_rows)
        mx.enable_fsdp(fully_shard(model, mesh=mesh, mp_policy=BF16))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        mx.export(model, folder / f"{kind}-fsdp", file_size=50_000)
        assert_same_entries(dict(mx.export_weights(model)), read_folder(folder / f"{kind}-fsdp"))
        masters[kind, "fsdp"] = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}

        model = small_model(kind, **options).to(rank_device())
        optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, param_dtype=torch.bfloat16, lr=0.1)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        mx.export(optimizer, folder / f"{kind}-zero", bucket_size=30_000)
        masters[kind, "zero"] = optimizer.full_state_dict()
    return masters


@pytest.mark.parametrize("backend", SLOW_ON_GLOO)
def test_trained_models_load_with_the_logits_of_their_decoded_weights(backend, tmp_path):
    trained = run_ranks(2, train_and_export, tmp_path, backend=backend)[0]
    for (kind, mode), masters in trained.items():  # this part needs no loader
        attention = {plain_name(name): master for name, master in masters.items() if "q_proj" in name}
        expected, entries = expected_entries(attention, attention), read_folder(tmp_path / f"{kind}-{mode}")
        assert_same_entries({name: entries[name] for name in expected}, expected)
    for (kind, mode), masters in trained.items():
        assert_loads_as(tmp_path / f"{kind}-{mode}", small_model(kind, **MODELS[kind]), masters)


@pytest.mark.parametrize(("kind", "scales"), [("llama", 14), ("moe", 8), ("gpt2", 0)])
def test_plain_models_load_with_the_logits_of_their_decoded_weights(kind, scales, tmp_path):
    model = small_model(kind, **MODELS[kind])
    mx.export(model, tmp_path / "out", file_size=50_000)
    entries = read_folder(tmp_path / "out")
    assert sum(name.endswith("_scale") for name in entries) == scales
    assert ("lm_head.weight" not in entries) == model.config.tie_word_embeddings
    assert_loads_as(tmp_path / "out", model)


def test_wrappers_exclusions_ragged_sides_and_renamed_weights(tmp_path):
    model = small_model("llama", intermediate_size=80, attention_bias=True)
    report = mx.export(
        checkpoint_wrapper(nn.ModuleDict({"net": model})), tmp_path / "llama", exclude="*.0.self_attn.k_proj"
    )
    assert len(report.mxfp8) == 9 and len(report.decoded) == 4 and model.config.architectures is None
    assert_loads_as(tmp_path / "llama", model, cast=block_matrices(model) - {"model.layers.0.self_attn.k_proj.weight"})
    model = small_model("mixtral")
    mx.export(model, tmp_path / "mixtral")
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in read_folder(tmp_path / "mixtral")
    assert_loads_as(tmp_path / "mixtral", model)


def test_experts_as_mxfp8_are_named_one_by_one():
    model = small_model("moe")
    stream = mx.export_weights(model, experts="mxfp8")
    assert_same_entries(dict(stream), expected_of_projections(model.state_dict(), "compressed-tensors"))
    assert "model.layers.0.mlp.gate" in stream.report.quantization_config["ignore"]
    partly = mx.export_weights(model, exclude="*.0.mlp.experts.down_proj", experts="mxfp8").report
    assert list(partly.decoded) == ["model.layers.0.mlp.experts.gate_up_proj"]


def test_dynamic_activations_and_weights_that_transformers_keeps_in_fp32(tmp_path):
    model = small_model("llama")
    model._keep_in_fp32_modules = ["o_proj", "norm"]
    mx.export(model, tmp_path / "weights")
    kept = {name for name, entry in read_folder(tmp_path / "weights").items() if entry.dtype == torch.float32}
    assert kept == {"model.norm.weight", *(f"model.layers.{index}.self_attn.o_proj.weight" for index in range(2))}
    mx.export(model, tmp_path / "activations", dynamic_activations=True)
    assert json.loads((tmp_path / "activations/config.json").read_text())["dtype"] == "bfloat16"
    loaded = load(tmp_path / "activations")
    assert loaded.model.layers[0].mlp.up_proj.quantization_scheme.input_activations.dynamic is True
    assert loaded(torch.arange(8)[None]).logits.isfinite().all()
    with pytest.raises(ValueError, match="already quantized"):
        mx.export_weights(loaded)


@pytest.mark.parametrize("format", FORMATS)
def test_another_auto_class_reads_the_folder_as_it_would_a_plain_one(format, tmp_path):
    import transformers

    model = small_model("llama", **BLOCK_SIDES, tie_word_embeddings=True)
    for source, kind in ((model, transformers.AutoModel), (model.model, transformers.AutoModelForCausalLM)):
        report = mx.export(source, tmp_path / kind.__name__, exclude="*.0.mlp.down_proj", format=format)
        left_out = report.quantization_config.get("ignore") or report.quantization_config["ignored_layers"]
        assert {"layers.0.mlp.down_proj", "model.layers.0.mlp.down_proj"} <= set(left_out)
        loaded, same_class = (each.from_pretrained(tmp_path / kind.__name__) for each in (kind, type(source)))
        ours, theirs = (each.base_model(torch.arange(8)[None])[0] for each in (loaded, same_class))
        assert torch.equal(ours, theirs) and loaded(torch.arange(8)[None])[0].isfinite().all()


def test_a_model_of_diffusers_is_refused(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=32, num_layers=1)
    with pytest.raises(ValueError, match="diffusers cannot load DiTTransformer2DModel"):
        mx.export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_models_that_would_not_load_are_refused(tmp_path):
    stage = small_model("llama")
    stage.config.distributed_config = types.SimpleNamespace(pp_size=2)
    with pytest.raises(ValueError, match="one stage of a pipeline"):
        mx.export(stage, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def export_under_tensor_parallelism(source, folder, sizes):
    import transformers
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(**sizes)
    mx.export(transformers.AutoModelForCausalLM.from_pretrained(source, distributed_config=config), folder)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would put the ranks on GPUs")
@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", {"tp_size": 2}), ("moe", {"tp_size": 2}), ("moe", {"fsdp_size": 2, "ep_size": 2})]
)
def test_transformers_own_tensor_and_expert_parallelism(kind, sizes, tmp_path):
    model = small_model(kind)
    model.save_pretrained(tmp_path / "source")
    run_ranks(2, export_under_tensor_parallelism, tmp_path / "source", tmp_path / "out", sizes)
    assert_loads_as(tmp_path / "out", model)


def export_smol(source, folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), mp_policy=BF16)
    mx.enable_fsdp(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return mx.export(model, folder, tokenizer=tokenizer, bucket_size=1 << 24, file_size=1 << 26)


@pytest.mark.slow
def test_smollm2(tmp_path):
    import huggingface_hub
    import transformers

    patterns = ["*.json", "*.txt", "model.safetensors"]
    source = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=patterns)
    report = run_ranks(2, export_smol, source, tmp_path / "out")[0]
    assert len(report.mxfp8) == 210 and not report.decoded
    assert_loads_as(tmp_path / "out", transformers.AutoModelForCausalLM.from_pretrained(source))
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in (tmp_path / "out", source))
    assert ours.encode("The café opens") == theirs.encode("The café opens")

"""Models whose checkpoints hold stacks of experts. Engines get those quantized, with their blocks along the inputs."""

import copy
import json

import oracle
import oracle_four_bits
import pytest
import torch
import torch.distributed as dist
from checkpoints import assert_same_values, held_as_bytes, source_model, with_lora
from exported import (
    FORMATS,
    FOUR_BITS,
    assert_same_entries,
    expected_entries,
    expected_in_four_bits,
    read_folder,
    with_experts_apart,
)
from programs import forked
from ranks import rank_device, run_ranks
from tiny_models import STACKED_EXPERTS, model_with_stacks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mxshard as mx

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")
TOKENS = torch.arange(3, 11)[None]
BY_DEFAULT = {("llama4_text", "nvfp4"), ("llama4_text", "fp8-block"), ("qwen3_vl_moe", "mxfp4")}
BY_DEFAULT |= {("gemma4_text", "mxfp8"), ("granitemoe", "fp8-block")}
CASES = [
    pytest.param(*case, marks=[pytest.mark.slow] * (case not in BY_DEFAULT))
    for case in ((kind, format) for kind in STACKED_EXPERTS for format in (*FORMATS, *FOUR_BITS))
]


def stacks_of(model):
    return {
        name: param.detach() for name, param in model.named_parameters() if ".experts." in name and param.dim() == 3
    }


def expected_experts(model, format, recipe=mx.SQUARE):
    """By the ends of their names."""
    stacks = stacks_of(model)
    if model.config.get_text_config().model_type == "llama4_text":
        stacks = {name: stack.mT.contiguous() for name, stack in stacks.items()}
    if format in FOUR_BITS:
        return by_layer(expected_in_four_bits(stacks, FOUR_BITS[format]))
    apart = with_experts_apart(stacks)
    return by_layer(expected_entries(apart, apart, recipe=recipe, format=format))


def by_layer(entries):
    return {name.partition(".layers.")[2]: x for name, x in entries.items() if ".experts." in name}


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_each_expert_is_stored_apart_and_every_loader_gets_the_same_values(kind, format, tmp_path):
    model = model_with_stacks(kind)
    is_asked_for = kind != "llama4_text" or format in ("fp8-block", "mxfp8")
    options = {"format": format, "experts": (format if format in FOUR_BITS else "mxfp8") if is_asked_for else None}
    report = mx.export(model, tmp_path / "first", **options)
    assert stacks_of(model).keys() <= {*report.quantized}
    stored = read_folder(tmp_path / "first", version=3)
    assert_same_entries(by_layer(stored), expected_experts(model, format))
    assert_same_entries(dict(mx.export_weights(model, **options)), stored)

    if is_asked_for:
        with pytest.raises(OSError, match="would-misread-these-experts"):
            type(model).from_pretrained(tmp_path / "first")
        by_default = mx.export(model, tmp_path / "default", format=format)
        assert all(f'experts="{options["experts"]}"' in by_default.decoded[name] for name in stacks_of(model))
        theirs = type(model).from_pretrained(tmp_path / "default")
        assert all(torch.equal(theirs.get_parameter(name), stack) for name, stack in stacks_of(model).items())
    else:
        theirs, findings = type(model).from_pretrained(tmp_path / "first", output_loading_info=True)
        assert not any(findings.values())
        # Llama 4's modules for each expert sum in another order than its stacks do.
        torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS).logits, atol=2e-3, rtol=0.02)
        matrices = with_experts_apart({name: stack.mT for name, stack in stacks_of(model).items()})
        assert all(torch.equal(theirs.get_parameter(name), each) for name, each in matrices.items())

    ours = mx.from_pretrained(tmp_path / "first")
    assert stacks_of(model).keys() <= held_as_bytes(ours)
    assert_same_values(ours, model.state_dict())
    assert_same_entries(by_layer(dict(mx.export_weights(ours, **options))), by_layer(stored))


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen3_vl_moe", "mxfp8"), ("llama4_text", "mxfp4"), ("gpt_oss", "mxfp4")]
)
def test_experts_are_decoded_if_one_stack_is_left_out(kind, format, tmp_path):
    model = model_with_stacks(kind)
    experts = "mxfp8" if format == "mxfp8" else None
    report = mx.export(model, tmp_path, exclude="*.1.*.experts.down_proj", format=format, experts=experts)
    assert not any(".1." in name for name in stacks_of(model).keys() & report.quantized)
    assert kind == "llama4_text" or stacks_of(model).keys().isdisjoint(report.quantized)
    theirs = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS).logits, atol=2e-3, rtol=0.02)
    assert_same_values(mx.from_pretrained(tmp_path), model.state_dict())


def test_tiles_of_four_bits_are_turned(tmp_path):
    model = model_with_stacks("llama4_text")
    for param in model.parameters():
        param.data.normal_()
    mx.export(model, tmp_path, format="nvfp4", recipe=mx.NVFP4_SQUARE)
    stacks = {name: stack.mT.contiguous() for name, stack in stacks_of(model).items()}
    assert_same_entries(by_layer(read_folder(tmp_path, 3)), by_layer(expected_in_four_bits(stacks, mx.NVFP4_SQUARE)))


def test_queries_and_keys_of_llama_4_are_stored_decoded():
    report = mx.export_weights(model_with_stacks("llama4_text"), format="mxfp8", experts="mxfp8").report
    assert {name.split(".")[-2] for name in report.decoded} == {"q_proj", "k_proj", "v_proj"}


def expected_of_gpt_oss(masters):
    entries = {name: x.float() if "norm" in name else x.bfloat16() for name, x in masters.items()}
    for name in [name for name in masters if ".experts." in name and name.endswith("_proj")]:
        codes, scales, _ = oracle_four_bits.quantize(masters[name].mT, mx.MXFP4)
        entries[f"{name}_blocks"] = torch.from_numpy(oracle_four_bits.packed(codes)).unflatten(-1, (-1, 16))
        entries[f"{name}_scales"] = torch.from_numpy(scales)
        del entries[name]
    return entries


def test_gpt_oss_is_stored_as_published(tmp_path):
    model = source_model("gpt-oss", num_hidden_layers=1)
    assert not mx.export(model, tmp_path, format="mxfp4").decoded
    assert_same_entries(read_folder(tmp_path, version=3), expected_of_gpt_oss(model.state_dict()))
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    theirs = type(model).from_pretrained(tmp_path)
    assert_same_values(theirs, as_cast(model).state_dict())
    mx.enable(copy.deepcopy(theirs).requires_grad_(False), frozen="mxfp4", exclude=["*.self_attn"])
    with pytest.raises(ValueError, match=r"holds the values of a cast with mxshard\.MXFP4"):
        mx.enable(theirs.requires_grad_(False), frozen="nvfp4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "format"),
    [("gpt_oss", "mxfp4"), ("llama4_text", "compressed-tensors"), ("qwen3_vl_moe", "mxfp4"), ("granitemoe", "mxfp8")],
)
def test_the_checkpoint_cast_stores_the_same(kind, format, tmp_path):
    model = model_with_stacks(kind)
    model.save_pretrained(tmp_path / "source")
    experts = "mxfp4" if format == "mxfp4" else "mxfp8"
    arguments = "--format", format, "--experts", experts, "--output", tmp_path / "out"
    forked(1, "mxshard.cast_checkpoint", tmp_path / "source", *arguments).ok()
    recipe = mx.Recipe(("rowwise",)) if format == "compressed-tensors" else None
    expected = dict(mx.export_weights(model, format=format, recipe=recipe, experts=experts))
    assert_same_entries(by_layer(read_folder(tmp_path / "out", version=3)), by_layer(expected))
    assert_same_values(mx.from_pretrained(tmp_path / "out"), model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1e-5, 3e-4, 1e-3])
def test_a_small_update_to_decoded_experts_of_gpt_oss_is_refused(size, dtype):
    model = as_cast(source_model("gpt-oss", num_hidden_layers=1)).to(dtype)
    for stack in stacks_of(model).values():
        stack += size * torch.randn_like(stack)
    with pytest.raises(ValueError, match="small update, which a cast would round away"):
        mx.export_weights(model, format="mxfp4")


def as_cast(model, recipe=mx.MXFP4):
    twin = copy.deepcopy(model)
    for name, stack in stacks_of(model).items():
        twin.get_parameter(name).data = oracle_four_bits.round_trip(stack.mT, recipe, stack.dtype).mT.contiguous()
    return twin


def check_training(sharding, is_frozen, recipe=mx.MXFP4):
    """Returns the masters after a step that changes nothing but their ties."""
    model = source_model("gpt-oss", num_hidden_layers=1).float().to(rank_device())
    for stack in stacks_of(model):
        model.get_parameter(stack).requires_grad_(not is_frozen)
    masters, twin, tokens = copy.deepcopy(model.state_dict()), as_cast(model, recipe), TOKENS.to(rank_device())
    options = {
        "recipe": recipe,
        "exclude": ["*.self_attn"],
        "frozen": recipe.format.name.lower() if is_frozen else "masters",
    }
    if sharding == "fsdp":
        fully_shard(model, mesh=init_device_mesh(rank_device().type, (dist.get_world_size(),)))
    if sharding == "zero":
        source = optimizer = mx.ZeroOptimizer(model, torch.optim.SGD, lr=0.0, **options)
    else:
        handle, source, optimizer = mx.enable(model, **options), model, torch.optim.SGD(model.parameters(), lr=0.0)
        assert handle.report().cast == {name: stack.shape for name, stack in stacks_of(twin).items()}
    for _ in range(2):
        ours, theirs = (each(tokens, labels=tokens) for each in (model, twin))
        oracle.assert_same_bits(ours.logits, theirs.logits)
        (ours.loss + theirs.loss).backward()
        optimizer.step()
    if recipe == mx.MXFP4:
        assert_same_entries(dict(mx.export_weights(source, format="mxfp4")), expected_of_gpt_oss(masters))
    if is_frozen:
        return None
    whole = (lambda x: x.full_tensor()) if sharding == "fsdp" else (lambda x: x)
    for name in stacks_of(twin):
        torch.testing.assert_close(whole(model.get_parameter(name).grad), twin.get_parameter(name).grad)
        error = (twin.get_parameter(name) - masters[name]).norm() / masters[name].norm()
        assert handle.health().weights[name].error == pytest.approx(error.item(), rel=0.1)
    return {name: whole(stack) for name, stack in stacks_of(model).items()}


def check_each_sharding():
    for sharding in ("plain", "fsdp", "zero"):
        check_training(sharding, is_frozen=True)
    for recipe in (mx.MXFP4, mx.NVFP4):
        plain, sharded = (check_training(sharding, False, recipe) for sharding in ("plain", "fsdp"))
        assert all(torch.equal(plain[name], sharded[name]) for name in plain)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_gpt_oss_trains_with_its_blocks_along_the_inputs(backend):
    run_ranks(2, check_each_sharding, backend=backend)


def test_a_16_bit_gpt_oss_is_loaded_with_its_blocks_along_the_inputs(tmp_path):
    source = source_model("gpt-oss", num_hidden_layers=1)
    source.save_pretrained(tmp_path)
    model = with_lora(mx.from_pretrained(tmp_path, "mxfp4", exclude=["*.self_attn"]))
    assert_same_entries(dict(mx.export_weights(model, format="mxfp4")), expected_of_gpt_oss(source.state_dict()))

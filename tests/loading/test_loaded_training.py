"""A loaded model computes what a plain one does with its decoded values, and keeps its bytes while it trains."""

import copy
import gc
import io

import oracle
import peft
import pytest
import torch
import torch.distributed as dist
from checkpoints import assert_same_values, held_as_bytes, source_model, with_lora, write_checkpoint
from decoders import assert_near, causal_model, fused_nodes, results
from exported import assert_same_entries, read_folder
from ranks import BACKENDS, rank_device, run_ranks
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_init import _move_states_to_device
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import mxshard as mx
from mxshard.compute import choice

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")
TOKENS = torch.arange(24).view(2, 12)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
EXPORTS = {"block": {"format": "fp8-block"}, "gpt-oss": {"format": "mxfp4"}, "16 bits": {"format": "mxfp8"}}
EXPORTS |= {layout: {"format": "nvfp4", "experts": "nvfp4"} for layout in ("nvfp4", "modelopt")}


def write(folder, layout, **options):
    source = source_model("gpt-oss" if layout == "gpt-oss" else "moe", **{"num_hidden_layers": 1} | options)
    source.save_pretrained(folder) if layout == "16 bits" else write_checkpoint(source, folder, layout)
    return folder


def decoded_twin(folder):
    return mx.from_pretrained(folder).dequantize()


def assert_same_results(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        oracle.assert_same_bits(found[name], each)


@pytest.mark.parametrize("layout", EXPORTS)
def test_lora_gives_what_it_gives_on_the_decoded_values(layout, tmp_path):
    write(tmp_path, layout)
    options = {"is_trained": True, "target_parameters": EXPERTS}
    model, twin = with_lora(mx.from_pretrained(tmp_path), **options), with_lora(decoded_twin(tmp_path), **options)
    held, expected = held_as_bytes(model), results(twin, input_ids=TOKENS)
    assert held and not held_as_bytes(twin)
    assert_same_results(results(model, input_ids=TOKENS), expected)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=2, do_sample=False) for each in (model, twin)))

    handle = mx.enable(model, compute="decoded")
    assert {*handle.report().cast} == {*handle.report().frozen} == held
    model.gradient_checkpointing_enable()
    assert_same_results(results(model.train(), input_ids=TOKENS), expected)
    handle.remove()
    assert held_as_bytes(model) == held


def test_a_module_that_an_adapter_saves_is_cast_again_when_that_is_loaded(tmp_path):
    causal_model("llama", 1).save_pretrained(base := tmp_path / "base")
    trained = with_lora(mx.from_pretrained(base), is_trained=True, modules_to_save=["down_proj"])
    for name, param in trained.named_parameters():
        if "modules_to_save" in name:
            param.data *= 1.03
    trained.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(mx.from_pretrained(base), tmp_path / "adapter")
    reports = [mx.enable(model.eval()).report() for model in (trained, loaded)]
    assert reports[0].cast == reports[1].cast and any("modules_to_save" in name for name in reports[0].cast)
    oracle.assert_same_bits(*(model(TOKENS).logits.detach() for model in (trained, loaded)))


@pytest.mark.parametrize("frozen", ["mxfp8", "nvfp4"])
def test_fused_layers_give_what_they_give_on_weights_that_enable_froze(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32)
    causal_model("qwen3_moe", 1).save_pretrained(tmp_path)
    model, twin = mx.from_pretrained(tmp_path, frozen), causal_model("qwen3_moe", 1)
    model, twin = with_lora(model.train(), is_trained=True), with_lora(twin, is_trained=True)
    reports = mx.enable(model, compute="fp8").report(), mx.enable(twin, compute="fp8", frozen=frozen).report()
    assert reports[0].fp8 == reports[1].fp8 and bool(reports[0].fp8) == (frozen == "mxfp8")
    assert fused_nodes(model(TOKENS).logits)
    assert_same_results(results(model, input_ids=TOKENS), results(twin, input_ids=TOKENS))


def test_block_fp8_is_decoded_inside_fused_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32)
    write_checkpoint(causal_model("qwen3", 1), tmp_path, "block")
    model, twin = (with_lora(load(tmp_path), is_trained=True) for load in (mx.from_pretrained, decoded_twin))
    with pytest.warns(UserWarning, match="not powers of two"):
        assert "Cast to block FP8: 7" in str(mx.enable(model, compute="fp8"))
    assert fused_nodes(model(TOKENS).logits)
    assert_near(results(model, input_ids=TOKENS), results(twin, input_ids=TOKENS), 1e-4)


def test_conversions_keep_the_bytes_and_writes_are_refused(tmp_path):
    model = mx.from_pretrained(write(tmp_path / "base", "block"))
    held, twin = held_as_bytes(model), decoded_twin(tmp_path / "base")
    assert model.float().dtype == torch.float32 and held_as_bytes(model) == held
    assert peft.prepare_model_for_kbit_training(model.bfloat16()).dtype == torch.float32
    assert all(model.get_parameter(name).dtype == torch.float32 for name in held)
    with torch.device("cpu"):
        assert held_as_bytes(model.to("cpu", torch.bfloat16)) == held
    assert_same_values(model, twin.state_dict())
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert {type(each) for each in (weight.float(), weight.new_zeros(3), weight.clone())} == {torch.Tensor}
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_same_values(other, twin.state_dict())

    model.save_pretrained(tmp_path / "decoded")
    assert_same_values(type(model).from_pretrained(tmp_path / "decoded"), twin.state_dict())
    with pytest.raises(ValueError, match="cpu_ram_efficient_loading"):
        model.model.layers[0].self_attn.to("meta")
    with pytest.raises(ValueError, match="cannot be trained"):
        mx.enable(mx.from_pretrained(tmp_path / "base").requires_grad_())
    with pytest.raises(ValueError, match='use format="fp8-block"'):
        mx.export(model, tmp_path / "refused")
    with pytest.raises(RuntimeError, match="loaded as block FP8 bytes"):
        weight.data = weight.float() * 1.0001
    adapted = with_lora(model, is_trained=True)
    with pytest.raises(RuntimeError, match=r"dequantize\(\)"):
        adapted.merge_and_unload()
    adapted.dequantize()
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = with_lora(twin, is_trained=True).merge_and_unload()
    assert_same_values(type(model).from_pretrained(tmp_path / "merged"), merged.state_dict())


@pytest.mark.parametrize("layout", ["block", "nvfp4", "modelopt", "gpt-oss"])
def test_an_untrained_adapter_exports_the_checkpoints_bytes(layout, tmp_path):
    model = with_lora(mx.from_pretrained(write(tmp_path / "base", layout)), target_parameters=EXPERTS)
    mx.enable(model)
    config = mx.export(model, tmp_path / "export", **EXPORTS[layout]).quantization_config
    assert "scale_fmt" not in config
    expected = {}
    for name, each in load_file(tmp_path / "base/model.safetensors").items():
        if name.endswith("_scale_2"):  # compressed-tensors has a divisor in its place
            name, each = name.replace("scale_2", "global_scale"), 1 / each.view(1)
        each = each.float() if layout == "gpt-oss" and "norm" in name else each  # as the model declares them
        if "input_" not in name or "norm" in name:
            expected[f"{name}_packed" if layout == "modelopt" and each.dtype == torch.uint8 else name] = each
    assert_same_entries(read_folder(tmp_path / "export", 3 if layout == "gpt-oss" else 1), expected)


@pytest.mark.parametrize("layout", EXPORTS)
def test_an_export_keeps_a_small_update_on_average(layout, tmp_path):
    model = with_lora(mx.from_pretrained(write(tmp_path / "base", layout)), target_parameters=EXPERTS)
    for name, param in model.named_parameters():
        param.data.normal_(std=0.01) if "lora_B" in name else None
    mx.export(model, tmp_path / "export", **EXPORTS[layout])
    base, stored = (
        mx.from_pretrained(tmp_path / name, dtype=torch.float32).state_dict() for name in ("base", "export")
    )
    model.float().dequantize()
    merged = model.merge_and_unload().state_dict()
    for name in [name for name in base if name.endswith((*EXPERTS, "q_proj.weight"))]:
        update, kept = merged[name] - base[name], stored[name] - base[name]
        assert (kept * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1), name


def sharded(model, **options):
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def storage_of(model):
    """The bytes that this rank keeps of the weights which are held so."""
    shards = [getattr(param, "_local_tensor", param) for param in map(model.get_parameter, held_as_bytes(model))]
    return sum(each.codes.untyped_storage().nbytes() + each.scales.untyped_storage().nbytes() for each in shards)


def stream_of(source, layout):
    return dict(mx.export_weights(source, **EXPORTS[layout]))


def check_fsdp(folder, layout, options):
    """All ranks have the same batch, and a sum of equal gradients is rounded."""
    tokens = TOKENS.to(rank_device())
    twin = with_lora(mx.from_pretrained(folder, dtype=torch.float32), is_trained=True).to(rank_device())
    model = sharded(with_lora(mx.from_pretrained(folder, dtype=torch.float32), is_trained=True), **options)
    assert held_as_bytes(model) == held_as_bytes(twin)
    share = 2 / 3 if layout == "gpt-oss" else 0.52  # it has three experts
    assert storage_of(model) <= share * storage_of(twin) or dist.get_world_size() == 1
    for name in held_as_bytes(twin) if not options else ():
        oracle.assert_same_bits(model.get_parameter(name).full_tensor(), twin.get_parameter(name).clone())
    for compute in (None, "fp8"):
        handles = [mx.enable(each, compute=compute) for each in (model, twin) if compute]
        for _ in range(2):
            found, expected = results(model, input_ids=tokens), results(twin, input_ids=tokens)
            oracle.assert_same_bits(found["logits"], expected["logits"])
            if not options:
                assert_near({name: whole(each) for name, each in found.items()}, expected, 1e-6)
        assert_same_entries(stream_of(model, layout), stream_of(twin, layout))
    reports = [handle.report() for handle in handles]
    assert (reports[0].fp8, reports[0].cast) == (reports[1].fp8, reports[1].cast)
    assert bool(reports[0].fp8) == (layout == "16 bits")
    model.load_state_dict(model.state_dict())
    handles[0].remove()
    assert held_as_bytes(model) == held_as_bytes(twin)


def check_replicas(folder, layout):
    tokens = TOKENS.to(rank_device())
    twin, replica, model = (with_lora(mx.from_pretrained(folder), True).to(rank_device()) for _ in range(3))
    expected, wrapper = twin(tokens, labels=tokens).loss, DistributedDataParallel(replica)
    mx.enable(wrapper, compute="decoded")
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, lr=0.0)
    for each in (wrapper, model):
        (loss := each(tokens, labels=tokens).loss).backward()
        assert torch.equal(loss, expected)
    optimizer.step()
    optimizer.load_full_state_dict(optimizer.full_state_dict())
    for source in (wrapper, optimizer):
        assert_same_entries(stream_of(source, layout), stream_of(twin, layout))


def check_all(folders):
    choice.SHORTEST_SIDE = 32
    for layout, folder in folders.items():
        check_fsdp(folder, layout, {})
        gc.collect()
    layout, folder = next(iter(folders.items()))
    check_fsdp(folder, layout, {"offload_policy": CPUOffloadPolicy(pin_memory=rank_device().type == "cuda")})
    check_replicas(folder, layout)
    if dist.get_world_size() == 2:
        with pytest.raises(ValueError, match="only on its first dimension"):
            sharded(with_lora(mx.from_pretrained(folder)), shard_placement_fn=lambda param: Shard(param.dim() - 1))


@pytest.mark.parametrize("ranks", [*(pytest.param(count, marks=pytest.mark.slow) for count in (1, 2)), 3])
def test_ranks_keep_their_share_and_give_the_same_results(ranks, tmp_path, pytestconfig):
    """On three ranks, chunks end inside blocks, and the last rank has no expert."""
    layouts = ["block", "16 bits", "nvfp4", "gpt-oss"][: 4 if pytestconfig.getoption("slow") else 2]
    run_ranks(ranks, check_all, {each: write(tmp_path / each, each) for each in layouts})


def test_weights_stay_frozen_bytes_as_fully_shard_moves_them(tmp_path):
    """To torch, a CPU with an index is another device."""
    model = mx.from_pretrained(write(tmp_path, "block"))
    held = held_as_bytes(model)
    _move_states_to_device(list(model.parameters()), [], torch.device("cpu", 1))
    assert held_as_bytes(model) == held == {name for name, each in model.named_parameters() if not each.requires_grad}
    assert_same_values(model, decoded_twin(tmp_path).state_dict())
    with pytest.raises(ValueError, match="cannot be trained"):
        _move_states_to_device(list(model.requires_grad_().parameters()), [], torch.device("cpu", 1))


def check_on_the_device(folders):
    """One model is cast on the device. The other is loaded on the CPU, and moved by `fully_shard`."""
    for folder in folders:
        twin = with_lora(mx.from_pretrained(folder, device_map={"": rank_device()}), is_trained=True)
        model = sharded(with_lora(mx.from_pretrained(folder), is_trained=True))
        assert held_as_bytes(model) == held_as_bytes(twin) != set()
        for name in held_as_bytes(twin):
            oracle.assert_same_bits(model.get_parameter(name).full_tensor(), twin.get_parameter(name).clone())
        found, expected = (results(each, input_ids=TOKENS.to(rank_device())) for each in (model, twin))
        assert_near({name: whole(each) for name, each in found.items()}, expected, 0.02)


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.slow), BACKENDS[1]])
def test_bytes_reach_the_device_and_are_gathered_there(backend, tmp_path):
    folders = [write(tmp_path / layout, layout) for layout in ("block", "16 bits")]
    run_ranks(2, check_on_the_device, folders, backend=backend)

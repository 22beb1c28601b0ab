"""NVFP4 and MXFP4: their bytes against the oracle from every source, and what transformers makes of them."""

import copy
import dataclasses
import warnings

import oracle
import oracle_four_bits
import pytest
import torch
from exported import (
    FOUR_BITS,
    SLOW_ON_GLOO,
    assert_loads_as_decoded,
    assert_same_entries,
    block_matrices,
    expected_in_four_bits,
    in_four_bits,
    load,
    read_folder,
    small_model,
)
from ranks import BACKENDS, rank_device, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import mxshard as mx
from mxshard.weights.starts.earlier_casts import check_not_rounded_again

pytestmark = pytest.mark.filterwarnings("ignore:Of the cast weights")

each_format = pytest.mark.parametrize("format", FOUR_BITS)
TOKENS = torch.arange(8)[None]


def mixture():
    """Each matrix has an amax of its own, and the cuts of three ranks cross blocks."""
    model = small_model("moe", num_hidden_layers=1)
    for param in map(model.get_parameter, sorted(block_matrices(model))):
        param.data *= 0.5 + torch.rand(*param.shape[:-2], 1, 1)
    return model.to(rank_device())


def under_fsdp(model, ranks, place=None, offloads=False, **options):
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=rank_device().type == "cuda")} if offloads else {}
    fully_shard(model, mesh=init_device_mesh(rank_device().type, (ranks,)), shard_placement_fn=place, **offload)
    mx.enable_fsdp(model, **options)
    return model


def under_zero(model, **options):
    return mx.ZeroOptimizer(model, torch.optim.SGD, bucket_size=10_001, **options)


def with_frozen_base(model):
    for name in block_matrices(model):
        model.get_parameter(name).requires_grad_(False)
    return model


def scattered(mesh, *placements):
    """The cast weights take these placements in turn, so that those which are fused lie differently."""
    model = mixture()
    for number, name in enumerate(sorted(block_matrices(model))):
        module, _, leaf = name.rpartition(".")
        cut = distribute_tensor(model.get_parameter(name), mesh, placements[number % len(placements)])
        setattr(model.get_submodule(module), leaf, nn.Parameter(cut))
    return model


def assert_streams(source, recipe, masters=None):
    format = recipe.format.name.lower()
    expected = expected_in_four_bits(masters or mixture().cpu().state_dict(), recipe)
    for bucket_size in (1, 1 << 20)[recipe != mx.NVFP4 :]:
        stream = mx.export_weights(source, format=format, experts=format, bucket_size=bucket_size, recipe=recipe)
        assert_same_entries(dict(stream), expected)
        assert stream.report.total_bytes == sum(x.nbytes for x in expected.values())


def export_every_source(folder):
    warnings.simplefilter("ignore")
    mesh = init_device_mesh(rank_device().type, (3,))
    for recipe in (mx.NVFP4, mx.NVFP4_SQUARE, mx.MXFP4):
        for source in (under_fsdp(mixture(), 3, recipe=recipe), under_zero(mixture(), recipe=recipe)):
            assert_streams(source, recipe)
        in_fp8 = under_fsdp(mixture(), 3), under_zero(mixture())
        for source in (mixture(), *in_fp8, scattered(mesh, [Shard(0)], [Shard(1)], [Shard(-1)])):
            assert_streams(source, recipe)
    in_fp8 = mixture().cpu().state_dict()
    in_fp8 |= {
        name: oracle.round_trip(in_fp8[name], "square", mx.SQUARE, torch.float32) for name in block_matrices(mixture())
    }
    for frozen, recipe, masters in [("nvfp4", mx.NVFP4, None), ("mxfp4", mx.MXFP4, None), ("mxfp8", mx.NVFP4, in_fp8)]:
        assert_streams(under_fsdp(with_frozen_base(mixture()), 3, frozen=frozen), recipe, masters)
        assert_streams(under_zero(with_frozen_base(mixture()), frozen=frozen), recipe, masters)

    assert_streams(under_fsdp(mixture(), 3, offloads=True, recipe=mx.NVFP4), mx.NVFP4)
    assert_streams(under_fsdp(with_frozen_base(mixture()), 3, offloads=True, frozen="nvfp4"), mx.NVFP4)

    source, masters = under_fsdp(mixture(), 3, recipe=mx.NVFP4), mixture().cpu().state_dict()
    for leaf in ("q_proj", "k_proj", "v_proj"):  # one of them sets the global scale that training gave the others
        report = mx.export(source, folder / leaf, exclude=f"*.{leaf}", format="nvfp4", file_size=1)
        expected, name = (
            expected_in_four_bits(masters, mx.NVFP4, r"experts|[qkv]_proj"),
            f"model.layers.0.self_attn.{leaf}.weight",
        )
        assert_same_entries(read_folder(folder / leaf), expected | {name: masters[name].bfloat16()})
        assert "1 weights as NVFP4, 4 decoded" in str(report) and "FP8" not in str(report)
    for format in ("compressed-tensors", "fp8-block", "mxfp4"):
        with pytest.raises(ValueError, match=r'a second time; use format="nvfp4"'):
            mx.export_weights(source, format=format)
    with pytest.raises(ValueError, match="but source trains with"):
        mx.export_weights(source, format="nvfp4", recipe=mx.NVFP4_SQUARE)

    partly = mixture()
    partly.model.layers[0].self_attn.q_proj.requires_grad_(False)
    source = under_zero(partly, frozen="nvfp4")
    stream, name = mx.export_weights(source, format="nvfp4"), "model.layers.0.self_attn.o_proj.weight"
    assert "training casts it to 8 bits" in stream.report.decoded[name]
    oracle.assert_same_bits(dict(stream)[name], oracle.round_trip(masters[name], "square", mx.SQUARE, torch.bfloat16))
    entries = dict(mx.export_weights(source, format="mxfp8"))
    assert (oracle.raw(entries[name]) == oracle.quantize(masters[name], "square", mx.SQUARE)[0]).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_source_exports_the_uncut_cast(backend, tmp_path):
    run_ranks(3, export_every_source, tmp_path, backend=backend)


def export_from_a_grid():
    mesh = init_device_mesh(rank_device().type, (2, 2))
    source = scattered(mesh, [Shard(0), Shard(-1)], [Shard(1), Shard(1)], [Shard(-1), Shard(0)])
    for recipe in (mx.NVFP4_SQUARE, dataclasses.replace(mx.NVFP4, round_through=torch.bfloat16), mx.MXFP4):
        assert_streams(source, recipe)


@pytest.mark.parametrize("backend", SLOW_ON_GLOO)
def test_a_mesh_of_two_dimensions(backend):
    run_ranks(4, export_from_a_grid, backend=backend)


@pytest.mark.parametrize("recipe", [mx.NVFP4, mx.NVFP4_SQUARE, mx.MXFP4], ids=["nvfp4", "square", "mxfp4"])
@pytest.mark.parametrize("kind", ["llama", "moe", "mixtral"])
def test_transformers_loads_the_values_that_training_saw(kind, recipe, tmp_path):
    model, format = small_model(kind, tie_word_embeddings=True), recipe.format.name.lower()
    report = mx.export(model, tmp_path / "out", format=format, recipe=recipe, file_size=10_000)
    assert bool(report.decoded) == (kind != "llama" and format == "nvfp4")
    assert load(tmp_path / "out").generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (1, 10)
    assert_loads_as_decoded(tmp_path / "out", model.config, model.state_dict(), block_matrices(model), recipe)


@pytest.mark.parametrize("options", [{"experts": "decoded"}, {"exclude": "*.0.mlp.experts"}], ids=["all", "some"])
def test_transformers_loads_experts_that_are_not_in_mxfp4(options, tmp_path):
    model = small_model("moe")
    report = mx.export(model, tmp_path / "out", format="mxfp4", **options)
    assert_loads_as_decoded(
        tmp_path / "out", model.config, model.state_dict(), [*report.quantized, *report.decoded], mx.MXFP4
    )


@each_format
def test_another_auto_class_reads_the_folder(format, tmp_path):
    import transformers

    model = small_model("llama", tie_word_embeddings=True)
    for source, kind in ((model, transformers.AutoModel), (model.model, transformers.AutoModelForCausalLM)):
        mx.export(source, tmp_path / kind.__name__, exclude="*.0.mlp.down_proj", format=format)
        loaded, same_class = (each.from_pretrained(tmp_path / kind.__name__) for each in (kind, type(source)))
        ours, theirs = (each.base_model(TOKENS)[0] for each in (loaded, same_class))
        assert torch.equal(ours, theirs) and loaded(TOKENS)[0].isfinite().all()


def test_mxfp4_declares_dynamic_activations(tmp_path):
    model = small_model("llama")
    for name, is_dynamic in (("weights", False), ("activations", True)):
        mx.export(model, tmp_path / name, format="mxfp4", dynamic_activations=is_dynamic)
    plain, cast = (load(tmp_path / name)(TOKENS).logits.float() for name in ("weights", "activations"))
    assert 0 < (cast - plain).norm() < 0.5 * plain.norm()


def test_a_reloaded_model_trains_again(tmp_path):
    mx.export(small_model("llama").bfloat16(), tmp_path / "out", format="nvfp4")
    model = load(tmp_path / "out").float()
    loaded, cast = copy.deepcopy(model.state_dict()), block_matrices(small_model("llama"))
    for name in cast:  # transformers 5.17 freezes them, and leaves their scales in the model
        model.get_parameter(name).requires_grad_()
    optimizer = mx.ZeroOptimizer(model, torch.optim.AdamW, mx.NVFP4, lr=1e-4)
    assert all(torch.equal(model.get_parameter(name).bfloat16(), loaded[name].bfloat16()) for name in cast)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    assert all(((model.get_parameter(name) - loaded[name]).abs() > 1e-3).float().mean() > 0.002 for name in cast)
    mx.export(optimizer, tmp_path / "again", format="nvfp4")
    masters = {name: x for name, x in optimizer.full_state_dict().items() if not name.endswith("_scale")}
    assert_same_entries(read_folder(tmp_path / "again"), expected_in_four_bits(masters, mx.NVFP4))


def loaded_from(recipe, kind="llama", dtype=torch.bfloat16, apart=None):
    """A frozen base with the values of a cast. Those that end in `apart` were cast alone, a stack in two halves."""
    model = small_model(kind)
    masters, cast = model.state_dict(), block_matrices(model)
    if recipe.format.has_four_bits:
        values = in_four_bits(masters, cast, recipe, dtype)
    else:
        values = masters | {name: oracle.round_trip(masters[name], "square", recipe, dtype) for name in cast}
    for name in cast if apart else ():
        if name.endswith(apart):
            parts = masters[name].chunk(masters[name].dim() - 1, dim=-2)
            values[name] = torch.cat([oracle_four_bits.round_trip(part, recipe, dtype) for part in parts], dim=-2)
    model.load_state_dict(values)
    return with_frozen_base(model.to(dtype))


def refusals_of_casting(model, recipe, **options):
    """Of an export, and of holding the model as a frozen base."""
    format, refusals = recipe.format.name.lower(), []
    for cast in (
        lambda: mx.export_weights(model, format=format, recipe=recipe, **options),
        lambda: under_zero(copy.deepcopy(model), recipe=recipe, frozen=format, **options),
    ):
        try:
            cast()
        except ValueError as error:
            refusals.append(str(error))
    return refusals


@pytest.mark.parametrize("earlier", ["NVFP4", "NVFP4_SQUARE", "MXFP4", "SQUARE"])
def test_four_bits_that_another_recipe_would_round_again_are_refused(earlier):
    for name in ("NVFP4", "NVFP4_SQUARE", "MXFP4"):
        caught = refusals_of_casting(loaded_from(getattr(mx, earlier)), getattr(mx, name))
        assert len(caught) == (0 if earlier in (name, "SQUARE") else 2)
        assert all(f"pass recipe=mxshard.{earlier}, " in each for each in caught)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind, apart", [("llama", ("q_proj.weight", "k_proj.weight")), ("moe", "gate_up_proj")])
def test_nvfp4_under_other_global_scales_is_refused(kind, apart, dtype):
    assert not refusals_of_casting(loaded_from(mx.NVFP4, kind, dtype), mx.NVFP4)
    model = loaded_from(mx.NVFP4, kind, dtype, apart)
    caught = refusals_of_casting(model, mx.NVFP4)
    assert len(caught) == 2 and all("under several global scales" in each for each in caught)
    assert not refusals_of_casting(model, mx.NVFP4, exclude=["*.[qkv]_proj", "*.gate_up_proj"][kind == "moe"])


def test_nvfp4_that_is_cast_without_the_rest_of_its_layer_is_refused():
    caught = refusals_of_casting(loaded_from(mx.NVFP4), mx.NVFP4, exclude="*.q_proj")
    assert len(caught) == 2 and all("q_proj.weight, so a cast without" in each for each in caught)
    assert not refusals_of_casting(loaded_from(mx.MXFP4), mx.MXFP4, exclude="*.q_proj")

    model = small_model("llama")  # in which q never had four bits
    model.load_state_dict(
        in_four_bits(model.state_dict(), [x for x in block_matrices(model) if "q_proj" not in x], mx.NVFP4)
    )
    assert not refusals_of_casting(with_frozen_base(model), mx.NVFP4, exclude="*.q_proj")


def test_a_saved_copy_of_a_layer_is_not_missed_from_its_nvfp4_base():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        loaded_from(mx.NVFP4), peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["q_proj"])
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        under_zero(model, frozen="nvfp4")
    assert not caught


def test_several_global_scales_are_found_in_flat_masters():
    optimizer = under_zero(loaded_from(mx.NVFP4, apart=("q_proj.weight", "k_proj.weight")))
    with pytest.raises(ValueError, match="under several global scales"):
        mx.export_weights(optimizer, format="nvfp4")


def test_several_global_scales_are_found_among_thousands_of_experts():
    torch.manual_seed(0)
    values = {leaf: oracle_four_bits.round_trip(torch.randn(16, 64), mx.NVFP4, torch.bfloat16) for leaf in ("w1", "w3")}
    weights = {f"experts.{number}.{leaf}.weight": x for number in range(4200) for leaf, x in values.items()}
    shapes = {name: x.shape for name, x in weights.items()}
    with pytest.raises(ValueError, match="under several global scales"):
        check_not_rounded_again(weights, shapes, mx.NVFP4)


def test_a_saved_copy_of_a_block_does_not_share_global_scales_with_its_original():
    peft = pytest.importorskip("peft")
    model = small_model("llama")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]))
    optimizer = under_zero(model, recipe=mx.NVFP4)
    block = model.base_model.model.model.layers[0].mlp
    for layer in ("gate_proj", "up_proj"):  # so the model without its adapter is an exact reference
        copies = (each.get_submodule(layer).weight for each in (block.original_module, block.modules_to_save.default))
        assert torch.equal(*copies)
    masters = optimizer.full_state_dict()
    saved = {name.replace(".modules_to_save.default", ""): x for name, x in masters.items() if "to_save" in name}
    saved = {name.removeprefix("base_model.model."): x for name, x in saved.items()}
    entries, expected = dict(mx.export_weights(optimizer, format="nvfp4")), expected_in_four_bits(saved, mx.NVFP4)
    assert_same_entries({name: entries[name] for name in expected}, expected)


@each_format
def test_a_model_that_is_still_packed_is_refused(format, tmp_path):
    import transformers

    mx.export(small_model("llama"), tmp_path / "out", format=format)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    config.quantization_config["dequantize"] = False
    with pytest.raises(ValueError, match="already quantized"):
        mx.export_weights(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", config=config), format=format
        )


def test_each_format_needs_whole_blocks():
    model = nn.ModuleDict({str(cols): nn.Linear(cols, 40, bias=False) for cols in (32, 48, 35)})
    for format, packed in (("nvfp4", ("32.weight", "48.weight")), ("mxfp4", ("32.weight",))):
        stream = mx.export_weights(model, format=format)
        entries, values = dict(stream), in_four_bits(model.state_dict(), ["35.weight"], FOUR_BITS[format])
        assert stream.report.quantized == packed and torch.equal(entries["35.weight"], values["35.weight"])
        assert stream.report.total_bytes == sum(x.nbytes for x in entries.values())

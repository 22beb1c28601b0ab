"""`python -m mxshard.estimate`, and the benchmarks that check it."""

import itertools
import json
import sys

import pytest
import torch
import transformers
from programs import ROOT, command

import mxshard as mx
from benchmarks import estimates, whole_models
from mxshard.cli.estimate_program import BF16, main
from mxshard.cli.layer_costs import layers_of
from mxshard.cli.model_trace import Trace, build, config_fields, config_of
from mxshard.cli.step_model import Options, Workload, estimate

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": None,
    "vocab_size": 128256,
}
LLAMA_3_70B = LLAMA_3_8B | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_3_70B |= {"num_attention_heads": 64, "model_type": "llama"}
FOUR_LAYERS = LLAMA_3_8B | {"num_hidden_layers": 4, "vocab_size": 256}
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 4, "vocab_size": 128, "pad_token_id": 0}


@pytest.fixture
def saved(tmp_path):
    def save(fields, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(fields), encoding)
        return str(tmp_path)

    return save


@pytest.fixture
def run(saved, capsys):
    def lines(fields, flags=""):
        main([saved(fields), *flags.split()])
        return capsys.readouterr().out.splitlines()

    return lines


@pytest.fixture
def layers(saved):
    def costs(fields, tokens=4096, compute="decoded", lora=None):
        return layers_of(Trace(build(read_config(saved(fields)), lora), tokens, 1024), compute)

    return costs


def read_config(model):
    return config_of(config_fields(model))


def total(layers, name):
    return sum(getattr(layer, name) for layer in layers)


def test_a_config_with_only_llamas_keys_is_read_however_it_is_saved(saved, run):
    assert run(LLAMA_3_8B)[0] == "8,030,261,248 weights: 8,030,261,248 trained, and 6,979,321,856 cast."
    for encoding in ("utf-8-sig", "utf-16"):
        assert read_config(saved({"text_config": LLAMA_3_8B}, encoding)) == read_config(saved(LLAMA_3_8B))


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": kind} for kind in ("phi", "gpt_neox", "starcoder2", "gemma2", "mixtral", "jetmoe")),
        {"model_type": "zamba2", "num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
        {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 32},
        {"model_type": "gpt_oss", "num_local_experts": 8, "quantization_config": {"quant_method": "mxfp4"}},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_weights_are_those_of_the_real_model(run, fields):
    real = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SMALL | fields))
    first, *_, last = run(SMALL | fields, "--tokens 256")
    assert first.startswith(f"{real.num_parameters():,} weights") and "mx" in last


def test_a_text_config_may_omit_its_defaults(run):
    vision = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "image_size": 336}
    vision |= {"num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14}
    llava_7b = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
    assert run(llava_7b | {"vision_config": vision}, "--tokens 1024")[0].startswith("7,063,427,072 weights")


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_a_token_pays_for_its_own_experts_only(saved, implementation):
    fields = SMALL | {"model_type": "mixtral", "num_local_experts": 8, "experts_implementation": implementation}
    calls = Trace(build(read_config(saved(fields))), 256, 256).calls
    products = [call.product for call in calls if call.product and "Experts" in type(call.stack[-1]).__name__]
    assert sum(rows * summed * columns for rows, summed, columns in products) == 2 * 256 * 2 * 3 * 64 * 96


def test_gpt_oss_has_its_experts_in_fp8_and_its_attention_noted(layers, run):
    fields = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32}
    assert total(layers(fields, 128, "auto"), "in_fp8") == 2 * 32 * 3 * 2880 * (2880 + 1)
    assert "eager attention is counted" in run(fields)[-2]


def test_fp8_starts_where_auto_starts_it(layers, run):
    in_fp8 = [total(layers(FOUR_LAYERS, tokens, "auto"), "in_fp8") for tokens in (256, 768, 3072)]
    qkv, outer, gate_and_up, down = (4 * 4096 * rows for rows in (6144, 4096, 2 * 14336, 14336))
    assert in_fp8 == [0, qkv + gate_and_up, qkv + outer + gate_and_up + down]
    narrow = FOUR_LAYERS | {"hidden_size": 576, "num_attention_heads": 8}
    assert 'compute="auto" can only fuse here' in run(narrow)[-2]


@pytest.mark.parametrize(("kind", "lora"), [("llama", None), ("qwen3", None), ("gemma3_text", None), ("llama", 4)])
def test_kept_bytes_are_those_of_a_real_fused_pass(saved, kind, lora):
    config = read_config(saved(SMALL | {"model_type": kind, "head_dim": 16, "vocab_size": 1024}))
    real = build(config, lora).to_empty(device="cpu")
    for tensor in (*real.parameters(), *real.buffers()):
        tensor.detach().fill_(0.01)
    with pytest.warns(UserWarning, match="multiplies nothing in FP8"):
        mx.enable(real, compute="fp8")
    kept = {}
    ids = torch.ones(4, 64, dtype=torch.int64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.untyped_storage(), x), lambda x: x):
        real(input_ids=ids, labels=ids)
    of_tokens = sum(storage.nbytes() for storage, x in kept.items() if x.shape[:1] in ((4,), (256,)))
    assert total(layers_of(Trace(build(config, lora), 256, 64), "fp8"), "kept") == pytest.approx(of_tokens, 0.05)


def test_kept_bytes_are_those_of_a_real_pass(saved):
    config, kept = read_config(saved(SMALL)), {}
    real = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.ones(2, 64, dtype=torch.int64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.untyped_storage(), x), lambda x: x):
        real(ids, labels=ids, use_cache=False)
    expected = sum(each.nbytes() for each in kept.keys() - {param.untyped_storage() for param in real.parameters()})
    assert total(layers_of(Trace(build(config), 128, 64), "decoded"), "kept") == pytest.approx(expected, 0.02)


def test_checkpointing_trades_a_forward_pass_for_activations(layers):
    costs = layers(FOUR_LAYERS, 65536)
    plain, recomputed = (estimate(costs, Workload(checkpointing=each), BF16) for each in (False, True))
    assert recomputed.gpu - plain.gpu == pytest.approx(total(costs[1:], "forward"))
    assert recomputed.memory < plain.memory / 2


def test_lora_trains_adapters_and_holds_the_base_in_fewer_bytes(layers):
    costs = layers(FOUR_LAYERS, lora=16)
    assert total(costs, "trained") == 4 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    assert total(costs, "frozen") == total(layers(FOUR_LAYERS), "trained")
    set_ups = BF16, Options(frozen="mxfp8"), Options(frozen="nvfp4")
    plain, eight, four = (estimate(costs, Workload(latency=0), options) for options in set_ups)
    assert (eight.link / plain.link, four.link / plain.link) == pytest.approx((1 / 2, 0.5625 / 2), 0.05)
    assert four.memory < eight.memory < plain.memory


def test_lora_on_experts_leaves_them_decoded(layers):
    fields = {"model_type": "mixtral", "num_hidden_layers": 1}
    full, adapted = (layers(fields, 1024, "auto", lora) for lora in (None, 4))
    assert (total(full, "nodes"), total(adapted, "nodes")) == (1, 0)


def test_a_slow_link_gains_what_the_bytes_say(layers):
    costs, job = layers(FOUR_LAYERS, 256), Workload(8, 8, 1e8, 1e8, 0, 0)
    set_ups = BF16, Options(), Options(gradients="mxfp8")
    plain, weights, both = (estimate(costs, job, options).expected for options in set_ups)
    assert (plain / weights, plain / both) == pytest.approx((8 / 6, 8 / 3.03), 0.01)


@pytest.mark.parametrize(
    ("flags", "bound", "keywords"),
    [
        ("--tokens 16384", "GPU", ', compute="auto"'),
        ("--tokens 128 --sequence 64 --host 50", "host", ""),
        ("--ranks 64 --ranks-per-node 4 --network 5 --node-link 100 --latency 5", "link", ', gradients="mxfp8"'),
    ],
)
def test_it_prints_what_bounds_each_option_and_the_line_to_paste(run, flags, bound, keywords):
    lines = run(FOUR_LAYERS, flags)
    assert all(row.endswith(bound) for row in lines[2:8]) and " 1.00 " in lines[2]
    assert lines[-1] == f"handle = mx.enable_fsdp(model{keywords})"


def test_host_is_the_time_of_one_layer(layers):
    assert estimate(layers(FOUR_LAYERS), Workload(host=0.009), BF16).host == pytest.approx(4 * 0.009)


def test_it_says_when_mxshard_gains_nothing(run):
    unfused = SMALL | {"model_type": "gpt_neox"}
    assert run(unfused, "--tokens 1000000 --sequence 65536")[-1].startswith("# Leave mxshard off")


def test_llama_70b_does_not_fit_on_8_gpus_and_what_it_names_does(run):
    lines = run(LLAMA_3_70B)
    assert all(row.endswith("no") and float(row.split()[-2]) * 8 * 2**30 > 1.1e12 for row in lines[2:8])
    assert lines[-1].startswith("Nothing fits") and lines[-1].endswith("--checkpointing and --ranks 24 or --lora 16.")
    assert run(LLAMA_3_70B, "--checkpointing --ranks 24")[-1].startswith("handle = ")


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--tokens 65536 --memory 24", "It would with --checkpointing."),
        ("--tokens 65536 --memory 12 --checkpointing", "It would with --tokens 32768."),
    ],
)
def test_it_says_what_would_fit(run, flags, ending):
    assert run(FOUR_LAYERS, flags)[-1].endswith(ending)


def test_as_a_last_resort_it_names_the_memory(run):
    *_, flag, size = run(FOUR_LAYERS, "--memory 0.1 --checkpointing")[-1].removesuffix(".").split()
    enough, less = (run(FOUR_LAYERS, f"--checkpointing {flag} {int(size) - short}")[-1] for short in (0, 1))
    assert flag == "--memory" and enough.startswith("handle = ") and less.startswith("Nothing fits")


@pytest.mark.parametrize(("flags", "fewest"), [("--ranks 1 --memory 14", 2), ("--ranks 1 --memory 7", 3)])
def test_it_names_the_fewest_ranks_that_fit(run, flags, fewest):
    flags += " --tokens 256 --checkpointing"
    assert f"with --ranks {fewest} " in run(FOUR_LAYERS, flags)[-1]
    enough, less = (run(FOUR_LAYERS, f"{flags} --ranks {ranks}")[-1] for ranks in (fewest, fewest - 1))
    assert enough.startswith("handle = ") and less.startswith("Nothing fits")


def test_a_base_must_fit_in_bf16_before_it_is_cast(run):
    """The base takes 15 GiB, and the embedding and the head 2 more while they are sharded."""
    *lines, last = run(LLAMA_3_8B, "--lora 8 --ranks 1 --tokens 256 --checkpointing --memory 14")
    assert last.startswith("Nothing fits") and last.endswith("--ranks 2.")
    assert "Loading takes 17.0 GiB, since the base is in BF16 until it is cast." in lines


@pytest.mark.parametrize(("memory", "ending"), [(80, '"auto")'), (3.2, 'frozen="mxfp8")'), (2.5, 'frozen="nvfp4")')])
def test_four_bits_are_chosen_only_if_nothing_else_fits(run, memory, ending):
    assert run(FOUR_LAYERS, f"--lora 8 --ranks 1 --tokens 4096 --checkpointing --memory {memory}")[-1].endswith(ending)


def test_four_bits_are_not_chosen_for_speed(run):
    *_, eight, four, last = run(FOUR_LAYERS, "--lora 8 --ranks 16 --network 1")
    assert float(four.split()[1]) < 0.7 * float(eight.split()[2]) and last == "handle = mx.enable_fsdp(model)"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (json.dumps(SMALL), "--ranks 12", "multiple of --ranks-per-node"),
        (json.dumps(SMALL), "--network nan", "--network: must be a number above zero"),
        (json.dumps(SMALL), "--memory 0", "--memory: must be a number above zero"),
        (json.dumps(SMALL), "--lora 0", "--lora: must be a whole number"),
        (json.dumps({"n_layer": 12}), "", "no model_type"),
        (json.dumps({"model_type": "unheard_of"}), "", "does not know its model_type"),
        (json.dumps({"model_type": "vit"}), "", "pass the config of a language model"),
        ("[]", "", "no JSON object"),
        ("{", "", "config.json is not valid JSON (Expecting property name"),
        ("", "", "is not valid JSON"),
        (json.dumps(SMALL | {"num_attention_heads": 0}), "", "num_attention_heads is 0; make it at least 1"),
        (json.dumps(SMALL | {"dtype": "bf16"}), "", "dtype is 'bf16'"),
        (json.dumps(SMALL | {"hidden_act": "SILU"}), "", "hidden_act is 'SILU', which transformers does not know"),
        (json.dumps(SMALL | {"rope_parameters": {"rope_type": "own"}}), "", "rope_parameters.rope_type is 'own'"),
        (json.dumps(SMALL | {"model_type": "internlm2"}), "", "does not know its model_type, 'internlm2'"),
        (json.dumps(SMALL | {"num_local_experts": 8}), "", "no model_type"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, text, flags, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit) as stop:
        main([str(tmp_path / "config.json"), *flags.split()])
    assert stop.value.code and message in capsys.readouterr().err


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_package_is_named_in_one_line(run, capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit):
        run(SMALL, "--lora 4")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"pip install {package}")


def test_steps_that_it_was_not_fitted_to_are_estimated_well():
    jobs = itertools.takewhile(lambda steps: "launch" not in steps.group, estimates.measured_steps())
    rows = [row for steps in jobs if "fitted" not in steps.group for row in estimates.errors(steps)]
    assert rows and all(abs(row["time_error"]) < 0.1 and abs(row["memory_error"]) < 0.03 for row in rows)


def test_fused_steps_are_compared_by_speed_up_and_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(estimates, "MEASURED", tmp_path)
    assert not list(estimates.errors_of_fused_steps())
    bf16, auto = {"ms": 473.6, "peak_bytes": 59.0e9}, {"ms": 182.3, "peak_bytes": 28.1e9}  # measured on an H200
    jobs = {"16384 tokens": {"BF16": bf16, "best": bf16, "auto": auto}, "4096 tokens": {"BF16": bf16, "auto": {}}}
    measured = {"version": 1, "Qwen3-30B-A3B/4": jobs, "Qwen3-30B-A3B/4, plain": jobs}
    (tmp_path / "whole-models-peers.json").write_text(json.dumps(measured))
    (row,) = estimates.errors_of_fused_steps()
    assert abs(row["speed_up_error"]) < 0.15 and abs(row["memory_error"]) < 0.05


def test_the_docs_name_the_card_and_keep_to_nvlinks_limit():
    page = (ROOT / "docs/estimator.md").read_text()
    sizes = [int(line.split()[1].replace(",", "")) for line in page.splitlines() if "| NVLink |" in line]
    assert "H100 SXM" in page and max(sizes) <= 256


@pytest.mark.slow
def test_the_held_out_benchmark_writes_what_the_check_reads(tmp_path, monkeypatch):
    flags = "--suite", "held-out", "--steps", "1", "--shrink", "--device", "cpu", "--output", tmp_path
    command(sys.executable, "-m", "benchmarks.whole_models", *flags, cwd=ROOT).ok()
    monkeypatch.setattr(estimates, "MEASURED", tmp_path)
    cases = {name: case.shrunk() for name, case in whole_models.HELD_OUT.items()}
    jobs = estimates.whole_model_steps("whole-models-held-out-shrunk", estimates.jobs_of(cases), "")
    checked = [len(estimates.OPTIONS.keys() & case.set_ups) for case in cases.values()]
    assert [len(list(estimates.errors(job))) for job in jobs] == checked and all(checked)


@pytest.mark.parametrize(
    "fields",
    [
        SMALL | {"model_type": "mixtral", "output_router_logits": True},
        SMALL | {"model_type": "llama", "attn_implementation": "flash_attention_2"},
        SMALL | {"model_type": "bert"},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_configs_as_the_hub_has_them(run, fields):
    assert run(fields)[-1].startswith(("handle = mx.enable_fsdp(", "# Leave mxshard off"))

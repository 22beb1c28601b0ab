"""`mxshard estimate`, and the benchmark that checks it."""

import json
import sys

import pytest
import torch
import transformers
from decoders import causal_model
from programs import ROOT

import mxshard as mx
from benchmarks import estimates
from mxshard.cli.estimate_program import Estimator, main, parse
from mxshard.cli.layer_costs import layers_of
from mxshard.cli.model_trace import Trace, build
from mxshard.cli.step_model import SetUp
from mxshard.compute import choice, costs

BF16, ON, IN_8_BITS = SetUp(), SetUp("masters"), SetUp("masters", has_8_bit_state=True)
LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": None,
    "vocab_size": 128256,
}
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


def estimator(fields, flags=""):
    return Estimator(fields, parse(["model", *flags.split()]))


def total(layers, name):
    return sum(getattr(layer, name) for layer in layers)


def test_a_config_with_only_llamas_keys_is_read_however_it_is_saved(saved, run, capsys):
    assert run(LLAMA_3_8B | {"num_hidden_layers": 1})[0] == "1,268,789,248 weights, of which 1,268,789,248 are trained."
    expected = run(SMALL)
    for encoding in ("utf-8-sig", "utf-16"):
        main([saved({"text_config": SMALL}, encoding)])
        assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": kind} for kind in ("phi", "gpt_neox", "gemma2", "jetmoe")),
        {"model_type": "zamba2", "num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
        {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 32, "output_router_logits": True},
        {"model_type": "gpt_oss", "num_local_experts": 8, "quantization_config": {"quant_method": "mxfp4"}},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_weights_are_those_of_the_real_model(run, fields):
    real = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SMALL | fields))
    first, *_, last = run(SMALL | fields, "--tokens 256")
    assert first.startswith(f"{real.num_parameters():,} weights") and "mx" in last


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "llama", "attn_implementation": "flash_attention_2"},
        {"model_type": "bert"},
        {"model_type": "mamba2", "num_heads": 2, "n_groups": 1, "time_step_limit": [0.0, {"__float__": "Infinity"}]},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_configs_as_the_hub_has_them(run, fields):
    assert run(SMALL | fields)[-1].startswith(("handle = mx.enable(", "# Leave mxshard off"))


def test_a_text_config_may_omit_its_defaults():
    vision = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096, "image_size": 336}
    vision |= {"num_attention_heads": 16, "num_hidden_layers": 24, "patch_size": 14}
    llava_7b = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
    assert build(llava_7b | {"vision_config": vision}).num_parameters() == 7_063_427_072


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_a_token_pays_for_its_own_experts_only(implementation):
    fields = SMALL | {"model_type": "mixtral", "num_local_experts": 8, "experts_implementation": implementation}
    calls = Trace(build(fields), 256, 256).calls
    products = [call.product for call in calls if call.product and "Experts" in type(call.place[1]).__name__]
    assert sum(rows * summed * columns for rows, summed, columns in products) == 2 * 256 * 2 * 3 * 64 * 96


def test_attention_in_plain_torch_is_noted(run):
    assert "plain torch" in run(SMALL | {"model_type": "gpt_oss"})[-2] and "plain torch" not in run(SMALL)[-2]


def saved_for_backward(model, sequences):
    kept = {}
    ids = torch.ones(sequences, 32, dtype=torch.int64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.untyped_storage(), x), lambda x: x):
        model(input_ids=ids, labels=ids, use_cache=False)
    return sum(each.nbytes() for each in kept.keys() - {param.untyped_storage() for param in model.parameters()})


@pytest.mark.filterwarnings("ignore:.*multiplies nothing in FP8")
@pytest.mark.parametrize(
    ("kind", "lora", "products"),
    [
        ("llama", None, "BF16"),
        ("qwen3", None, "decoded"),
        *((kind, None, "FP8") for kind in ("llama", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "qwen3_moe")),
        *((kind, None, "FP8") for kind in ("deepseek_v3", "gpt_neox", "stablelm")),  # fused in part, or not at all
        ("qwen3", 4, "FP8"),
    ],
)
def test_kept_bytes_are_those_of_a_real_pass(monkeypatch, kind, lora, products):
    """Two more sequences add activations, and no casts of weights."""
    if products == "FP8":
        monkeypatch.setattr(choice, "SHORTEST_SIDE", 16)
        monkeypatch.setattr(choice, "fewest_tokens", lambda *_, **__: 1)
    fields = causal_model(kind, **{"num_key_value_heads": 2} if kind == "deepseek_v3" else {}).config.to_dict()
    real = build(fields, lora).to_empty(device="cpu")
    for tensor in (*real.parameters(), *real.buffers()):
        tensor.detach().fill_(0.01)
    frozen = None if products == "BF16" else "mxfp8" if lora else "masters"
    if frozen:
        mx.enable(real, compute="fp8", frozen=frozen)
    few, more = (layers_of(Trace(build(fields, lora), 32 * sequences, 32), frozen, 1) for sequences in (2, 4))
    expected = saved_for_backward(real, 4) - saved_for_backward(real, 2)
    if frozen and any(name.endswith("self_attn.q_norm") for name, _ in real.named_modules()):
        expected -= fields["num_hidden_layers"] * 64 * 2 * 64  # the CPU copies v, where the kernel gives a view
    assert total(more, "kept") - total(few, "kept") == pytest.approx(expected, 0.025)


@pytest.mark.parametrize(("set_up", "optimizer"), [(ON, torch.optim.AdamW), (IN_8_BITS, mx.AdamW)])
def test_with_few_tokens_a_plain_model_peaks_at_its_real_optimizers_step(set_up, optimizer):
    param = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    (real := optimizer([param])).step()
    held = [param, param.grad, *(each for each in real.state[param].values() if torch.is_tensor(each))]
    job = estimator(FOUR_LAYERS, "--ranks 1 --tokens 16")
    expected = job.trace.model.num_parameters() * sum(each.nbytes for each in held) / param.numel()
    assert job.steps()[set_up].memory == pytest.approx(expected, 0.02)


def test_each_sharding_holds_and_sends_its_own_bytes():
    """For each weight, on so many ranks that shares are nothing, and with a link of 1 GB/s."""
    job = estimator(FOUR_LAYERS | {"num_hidden_layers": 16}, "--ranks 1024 --tokens 16 --network 1 --latency 1e-9")
    weights = job.trace.model.num_parameters()
    for sharding, held, sent, sent_by_mxshard in ("ddp", 10, 4, 4), ("zero", 2.4, 6, 5), ("fsdp2", 0.6, 8, 6):
        steps = job.steps(sharding=sharding)
        assert steps[BF16].memory / weights == pytest.approx(held, abs=0.1)
        assert [1e9 * steps[each].link / weights for each in (BF16, ON)] == pytest.approx([sent, sent_by_mxshard], 0.01)
        assert (SetUp("masters", "mxfp8") in steps) == (sharding != "ddp")
    assert steps[BF16].expected / steps[SetUp("masters", "mxfp8")].expected == pytest.approx(8 / 3.03, 0.02)


def test_a_fused_layer_leaves_python_only_its_attention():
    (_, plain, *_), (_, fused, *_) = map(estimator(FOUR_LAYERS).layers.get, (None, "masters"))
    assert fused.host - costs.HOST_FOR_A_FUSED_LAYER < 0.05 * plain.host


def test_checkpointing_trades_a_forward_pass_for_activations():
    job = estimator(FOUR_LAYERS, "--tokens 65536")
    plain, recomputed = (job.steps(checkpointing=each)[BF16] for each in (False, True))
    assert recomputed.gpu - plain.gpu == pytest.approx(total(job.layers[None][1:], "forward"))
    assert recomputed.memory < plain.memory / 2


def test_a_loaded_base_is_never_whole_in_bf16():
    job = estimator(FOUR_LAYERS, "--lora 16 --ranks 1 --tokens 16")
    assert total(job.layers[None], "trained") == 4 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    peaks = [step.loading / layer for step in job.steps().values()]
    assert peaks == pytest.approx([4 * 2, 4 * 1 + 2, 4 * 0.5625 + 2], abs=0.1)


def test_lora_on_experts_leaves_them_decoded():
    fields = {"model_type": "mixtral", "num_hidden_layers": 1}
    full, adapted = (estimator(fields, f"--ranks 1 {flags}").steps() for flags in ("", "--lora 4"))
    assert full[BF16].gpu / full[ON].gpu > 1.4 > adapted[BF16].gpu / adapted[SetUp("mxfp8")].gpu


def test_host_is_the_time_of_one_layer():
    assert estimator(FOUR_LAYERS, "--host 9").steps()[BF16].host == pytest.approx(4 * 0.009)


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ("", "handle = mx.enable(model)"),
        ("--ranks 64 --ranks-per-node 4 --network 5 --node-link 100", 'handle = mx.enable(model, gradients="mxfp8")'),
        ("--ranks 1 --tokens 256 --memory 7", "handle = mx.enable(model)\noptimizer = mx.AdamW(model.parameters())"),
        ("--sharding zero", 'mx.ZeroOptimizer(model, torch.optim.AdamW, param_dtype=torch.bfloat16, compute="auto")'),
        ("--lora 8 --ranks 16 --network 1", 'frozen="mxfp8")  # then add the adapters\nhandle = mx.enable(model)'),
        (
            "--lora 8 --ranks 1 --tokens 256 --memory 1.2",
            '"nvfp4")  # then add the adapters\nhandle = mx.enable(model)',
        ),
    ],
)
def test_it_ends_with_the_calls_to_paste(run, flags, calls):
    lines = run(FOUR_LAYERS, flags)
    assert "\n".join(lines).endswith(calls) and lines[2].split()[:2] == ["BF16", "1.00"]


def test_it_says_when_mxshard_gains_nothing(run):
    unfused = SMALL | {"model_type": "gpt_neox"}
    assert run(unfused, "--tokens 1000000 --sequence 65536")[-1].startswith("# Leave mxshard off")


def test_it_says_when_checkpointing_is_enough(run):
    assert run(FOUR_LAYERS, "--tokens 65536 --memory 20")[-1].endswith("It would with --checkpointing.")


@pytest.mark.parametrize(("flags", "options"), [("--ranks 1 --memory 4", 2), ("--sharding ddp --memory 4", 1)])
def test_what_it_names_is_the_least_that_fits(run, flags, options):
    flags += " --tokens 256"
    *rows, last = run(FOUR_LAYERS, flags)
    ways = last.removesuffix(".").partition("It would with --checkpointing and ")[2].split(" or ")
    assert len(ways) == options and all(row.endswith("no") for row in rows[2:])
    for flag, least in map(str.split, ways):
        enough, less = (run(FOUR_LAYERS, f"{flags} --checkpointing {flag} {int(least) - short}") for short in (0, 1))
        assert "mx." in enough[-1] and less[-1].startswith("Nothing fits")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (json.dumps(SMALL), "--ranks 12", "multiple of --ranks-per-node"),
        (json.dumps(SMALL), "--network nan", "--network: must be a number above zero"),
        (json.dumps(SMALL), "--memory 0", "--memory: must be a number above zero"),
        (json.dumps(SMALL), "--lora 0", "--lora: must be a whole number"),
        (json.dumps(SMALL), "--sharding fsdp", "--sharding: invalid choice"),
        (json.dumps(SMALL), "--gpu A100", "--gpu: invalid choice"),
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
    assert stop.value.code and message in f"{stop.value.code}{capsys.readouterr().err}"


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_package_is_named(run, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=f"pip install {package}$"):
        run(SMALL, "--lora 4")


def test_the_benchmark_holds_it_to_measured_steps_and_rewrites_the_page(tmp_path):
    """These two steps were measured on an H200."""
    experts = {"16384 tokens": {"auto": {"ms": 180.1, "peak_bytes": 28437822976}, "best": {"ms": 1}}, "generate": {}}
    plain = {"4096 tokens": {"auto+AdamW": {"ms": 268.9, "peak_bytes": 57450652160}}}
    measured = {"version": 1, "environment": {"gpu": "NVIDIA H200"}, "optimizer": "torch"}
    (tmp_path / "steps.json").write_text(json.dumps(measured | {"Qwen3-30B-A3B/4": experts, "Qwen3-8B, plain": plain}))
    (page := tmp_path / "page.md").write_text((ROOT / "docs/estimator.md").read_text())
    estimates.main(["--measured", str(tmp_path / "steps.json"), "--output", str(tmp_path), "--page", str(page)])
    rows = json.loads((tmp_path / "estimates.json").read_text())["errors"]
    assert len(rows) == 2 and all(abs(row["time"]) < 0.15 and abs(row["memory"]) < 0.02 for row in rows)
    assert "|---|\n| Qwen3, fitted | mxshard | 2 |" in page.read_text() and "| Held out" not in page.read_text()

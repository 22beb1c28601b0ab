"""Each format in vLLM's own loader, from a folder and from a stream. vLLM is no dependency: install it to run these."""

import importlib.util
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from exported import FORMATS, FOUR_BITS
from programs import ROOT

import mxshard as mx

pytestmark = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")

TOKENS = list(range(3, 35))
SMALL_ENGINE = {"enforce_eager": True, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 28}


def in_a_new_process(body, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(body, *args).result()


def import_vllm():
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    import vllm

    if not torch.cuda.is_available():
        importlib.import_module("vllm_on_cpu").install()
    return vllm


def log_probabilities(model):
    logits = model(torch.tensor([TOKENS])).logits[0, :-1].detach().float()
    return logits.log_softmax(-1)[range(len(logits)), TOKENS[1:]]


def load_and_reload(model_type, format, exclude, folder, experts=None):
    """Returns vLLM's distance from transformers, before and after an update, over the size of that update."""
    from tiny_models import model_with_stacks

    vllm, model = import_vllm(), model_with_stacks(model_type)
    report = mx.export(model, folder, exclude=exclude, format=format, experts=experts)
    engine = vllm.LLM(str(folder), skip_tokenizer_init=True, language_model_only=True, **SMALL_ENGINE)

    def served():
        (result,) = engine.generate({"prompt_token_ids": TOKENS}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
        return torch.tensor([result.prompt_logprobs[at][TOKENS[at]].logprob for at in range(1, len(TOKENS))])

    before = log_probabilities(model)
    errors = [served() - before]
    # Where experts are quantized only they change, since the other weights would hide them.
    for name in [name for name in report.mxfp8 if "experts" in name] or report.mxfp8:
        model.get_parameter(name).data *= -2
    stream = mx.export_weights(model, exclude=exclude, format=format, experts=experts)
    engine.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
    after = log_probabilities(model)
    return [float(error.abs().median() / (after - before).abs().median()) for error in (*errors, served() - after)]


@pytest.mark.parametrize("format", [*FORMATS, *FOUR_BITS])
@pytest.mark.parametrize(
    ("model_type", "exclude"),
    [
        ("llama", ["*.0.self_attn.k_proj"]),
        ("qwen3_moe", []),
        ("mixtral", ["*.0.mlp.experts"]),
        ("granitemoe", []),
        ("gpt_oss", []),
        ("llama4_text", []),
        ("gemma4_text", []),
        ("qwen3_vl_moe", []),
    ],
)
def test_vllm_loads_a_folder_and_then_a_stream(model_type, exclude, format, tmp_path, record_property):
    from tiny_models import STACKED_EXPERTS

    experts = {"fp8-block": "mxfp8", "mxfp8": "mxfp8", "mxfp4": "mxfp4"}.get(format)
    experts = experts if model_type in STACKED_EXPERTS else None
    errors = in_a_new_process(load_and_reload, model_type, format, exclude, tmp_path / "out", experts)
    record_property("errors", errors)
    # With experts, the two differ by about 0.05 at most, alike in every format. On a GPU, activations are cast too.
    assert max(errors) < (0.3 if torch.cuda.is_available() else 0.1)


def test_vllm_loads_experts_in_nvfp4(tmp_path):
    errors = in_a_new_process(load_and_reload, "qwen3_moe", "nvfp4", [], tmp_path / "out", "nvfp4")
    assert max(errors) < (0.3 if torch.cuda.is_available() else 0.1)


def run_the_example(folder):
    import functools

    import tokenizers
    import transformers
    from tiny_models import tiny_model

    os.chdir(folder)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 1, "e": 2, "t": 3}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("source")
    transformers.AutoModelForCausalLM.from_config(tiny_model("qwen3", depth=2).config).save_pretrained("source")
    vllm, names = import_vllm(), {}
    vllm.LLM = functools.partial(vllm.LLM, **SMALL_ENGINE)
    scripts = re.findall(r"<<'END'\n(.*?)^END", (ROOT / "docs/serving.md").read_text(), re.DOTALL | re.MULTILINE)
    (script,) = (each for each in scripts if "vllm" in each)
    exec(script.replace("Qwen/Qwen3-0.6B", "source"), names)
    return names["engine"].generate("tea", vllm.SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids


def test_the_example_of_the_docs(tmp_path):
    assert len(in_a_new_process(run_the_example, tmp_path)) == 3

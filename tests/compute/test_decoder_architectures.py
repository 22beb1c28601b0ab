"""In every causal architecture that transformers can build small, fused layers give the plain ones' results."""

import pytest
import torch
from decoders import assert_near, causal_model, plain_and_fused, results, tokens
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from mxshard.compute import choice

pytestmark = pytest.mark.filterwarnings("ignore")

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "granite", "olmo2"]
# The bodies that each calls as they are.
FUSED = {name: set() for name in DENSE} | {name: {"mlp"} for name in ("qwen3_moe", "mixtral", "olmoe", "gpt_oss")}
FUSED |= {"deepseek_v3": {"self_attn", "mlp"}, "qwen3_5_text": {"self_attn", "linear_attn"}}
FUSED["llama4_text"] = {"self_attn", "feed_forward"}
SETTINGS = {
    # With Granite's default attention_multiplier of 1, the softmax magnifies any rounding.
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.3, "attention_bias": True, "mlp_bias": True},
    "granite_swa": {"attention_multiplier": 0.2},
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.75}},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}


def models(model_type, dtype, device="cpu", **inputs):
    try:
        model = causal_model(model_type, dtype=dtype, **SETTINGS.get(model_type, {})).to(device)
        plain, fused, handle = plain_and_fused(model)
        return results(plain, **inputs), fused, handle
    except Exception:
        if model_type in FUSED:
            raise
        pytest.skip("it cannot be built small, or trained on tokens alone")


def bodies_left_out(handle):
    paths = handle.report().layers.values()
    assert len(paths) == 2 and all(path.startswith("fused") for path in paths), paths
    return {part.split()[2].rstrip(",") for path in paths for part in path.split("; ")[1:]}


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=[pytest.mark.slow] * (each not in FUSED)) for each in CAUSAL]
)
def test_the_formulas_agree_where_no_rounding_hides_them(model_type, monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 1 << 20)
    expected, fused, handle = models(model_type, torch.float32)
    assert_near(results(fused), expected, 2e-4)
    if model_type in FUSED:
        assert bodies_left_out(handle) == FUSED[model_type]


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=[pytest.mark.slow] * (each not in DENSE[2:5])) for each in CAUSAL]
)
@pytest.mark.parametrize("products", ["BF16", "FP8"])
def test_bf16_and_fp8_are_as_near_as_their_rounding_allows(model_type, products, monkeypatch):
    """A token may choose another expert, so a model that has some is only held to the loss, over many tokens."""
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 32 if products == "FP8" else 1 << 20)
    ids = tokens("cuda" if torch.cuda.is_available() else "cpu", sequences=16)
    expected, fused, handle = models(model_type, torch.bfloat16, ids.device, input_ids=ids)
    if not any(path.startswith("fused") for path in handle.report().layers.values()):
        pytest.skip("its layers are not fused")
    found = results(fused, input_ids=ids)
    # These have one number for a head or a layer, whose terms cancel. The test above checks them.
    for name in [name for name in expected if name.endswith(("sinks", "alpha_p", "alpha_n"))]:
        del found[name], expected[name]
    assert abs(found["loss"] - expected["loss"]) < 0.01 * expected["loss"]
    if not any("expert" in name or "moe" in name for name in expected):
        assert_near(found, expected, 0.35 if products == "FP8" else 0.08)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "phi3", "granite", "olmo2", "gpt_oss"])
def test_the_kernels_compute_the_same(model_type, kernel_device, monkeypatch):
    monkeypatch.setattr(choice, "SHORTEST_SIDE", 1 << 20)
    model = causal_model(model_type, depth=1, **SETTINGS.get(model_type, {})).to(kernel_device)
    plain, fused, _ = plain_and_fused(model, select=lambda name, _: "o_proj.weight" in name)
    ids = torch.arange(3, 9, device=kernel_device).view(2, 3)
    assert_near(results(fused, input_ids=ids), results(plain, input_ids=ids), 2e-4)

"""Each of transformers' architectures, in each format, loads as its plain checkpoint does, or is refused by name."""

import contextlib

import pytest
import torch
from exported import FORMATS, FOUR_BITS
from tiny_models import MODEL_TYPES, auto_class, tiny_model

import mxshard as mx

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = {"t5", "gemma3", "qwen2_5_vl", "dinov2", "granitemoe", "gpt_oss", "qwen3_5_moe_text", "ergo", "deimv2"}
NEVER_REFUSED = {"t5", "gemma3", "qwen2_5_vl", "granitemoe", "gpt_oss", "qwen3_5_moe_text"}


def generated(model):
    """None for a model that does not generate from tokens alone."""
    start = {"decoder_start_token_id": 0} if getattr(model.config, "is_encoder_decoder", False) else {}
    try:
        return model.generate(torch.arange(3, 11)[None], **start, max_new_tokens=2, do_sample=False).tolist()
    except Exception:
        return None


def differences(model, expected, names):
    state = model.state_dict()
    return [
        name for name in names if name not in state or not torch.equal(state[name].double(), expected[name].double())
    ]


def model_and_plain_checkpoint(model_type, folder):
    """Some need more layers to have each kind of layer."""
    usable = None
    for depth in (2, 4, 1000):
        if (model := tiny_model(model_type, depth)) is not None:
            try:
                model.save_pretrained(folder)
                plain, found = auto_class(model_type).from_pretrained(
                    folder, dtype="bfloat16", output_loading_info=True
                )
            except Exception:
                continue
            if found["missing_keys"]:
                continue
            usable = model, plain, generated(plain)
            if usable[2] or not plain.can_generate():
                break
    return usable or pytest.skip("transformers cannot build, save and load it at this size")


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=[pytest.mark.slow] * (each not in SAMPLE)) for each in MODEL_TYPES]
)
def test_an_export_loads_and_generates_or_is_refused(model_type, tmp_path, record_property):
    model, plain, tokens = model_and_plain_checkpoint(model_type, tmp_path / "plain")
    if model.config.get_text_config().model_type == "llama4_text":
        pytest.skip("transformers builds other modules for its experts; test_stacked_experts.py checks those")
    ours, theirs = model.state_dict(), plain.state_dict()
    kept = [name for name, tensor in theirs.items() if name in ours and torch.equal(tensor, ours[name].to(tensor))]
    for format in (*FORMATS, *FOUR_BITS):
        try:
            report = mx.export(model, tmp_path / format, format=format)
        except ValueError as error:
            assert any(
                name in str(error) for name in (type(model).__name__, "for the scales of", "no weight is selected")
            )
            assert not (tmp_path / format).exists()
            assert model_type not in NEVER_REFUSED or "in four bits; upgrade it" in str(error)
            record_property(format, f"refused: {error}")
            continue
        assert report.mxfp8 or model_type not in NEVER_REFUSED, format
        loaded = auto_class(model_type).from_pretrained(tmp_path / format)
        assert tokens is None or generated(loaded) in (tokens, generated(model) or tokens), format
        with contextlib.suppress(Exception):
            loaded()  # whatever it then misses, a model that has not decoded its weights does so first
        assert not differences(loaded, theirs, kept), format
        if format in ("fp8-block", "nvfp4"):
            as_bytes = mx.from_pretrained(tmp_path / format, model_class=auto_class(model_type))
            assert not differences(as_bytes, theirs, kept), format
        record_property(format, f"{'generates' if tokens else 'loads'}: {report}")

"""Checkpoints as people download them, written from each layout's definition. It shares no code with mxshard."""

import json
import re

import numpy as np
import oracle
import oracle_four_bits
import torch
from exported import BLOCK_SIDES, small_model, with_experts_apart
from safetensors.torch import load_file, save_file

import mxshard as mx

E4M3 = torch.float8_e4m3fn
_NVFP4_SCHEME = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "tensor_group", "group_size": 16}


def source_model(kind="moe", **options):
    """In BF16, with sides that every layout holds."""
    return small_model(kind, **BLOCK_SIDES | options).bfloat16()


def _block_fp8(name, x):
    rows, cols = x.shape
    amax = torch.nn.functional.max_pool2d(x.float().abs()[None], 128, ceil_mode=True)[0]
    scales = amax / 448
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    codes = (x.float() / each).to(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def _nvfp4(name, x, is_modelopt):
    """Each matrix has a global scale of its own, so an expert's gate and up differ."""
    codes, scales, divisor = oracle_four_bits.quantize(x, mx.NVFP4)
    pairs, grid = torch.from_numpy(oracle_four_bits.packed(codes)), torch.from_numpy(scales).view(E4M3)
    elements = torch.from_numpy(codes.view(oracle_four_bits.E2M1).astype(np.float32))
    each, module = grid.float().repeat_interleave(16, -1), name.removesuffix("weight")
    if is_modelopt:
        factor = x.float().abs().max() / 2688
        entries = {name: pairs, f"{name}_scale_2": factor, f"{module}input_scale": torch.ones(())}
        return entries | {f"{name}_scale": grid}, elements * (each * factor)
    divisor = torch.from_numpy(divisor.reshape(1))
    entries = {f"{name}_packed": pairs, f"{name}_global_scale": divisor, f"{module}input_global_scale": torch.ones(1)}
    return entries | {f"{name}_scale": grid}, elements * (each / divisor)


def _gpt_oss(name, x):
    codes, scales, _ = oracle_four_bits.quantize(x.mT, mx.MXFP4)
    blocks = torch.from_numpy(oracle_four_bits.packed(codes)).unflatten(-1, (-1, 16))
    values = oracle_four_bits.dequantize(codes, scales, None, mx.MXFP4, torch.float32).mT
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.from_numpy(scales)}, values


LAYOUTS = {
    "block": (_block_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "nvfp4": (
        lambda name, x: _nvfp4(name, x, False),
        {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "quantization_status": "compressed",
            "ignore": ["lm_head"],
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _NVFP4_SCHEME}},
        },
    ),
    "modelopt": (lambda name, x: _nvfp4(name, x, True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "gpt-oss": (_gpt_oss, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}),
}


def write_checkpoint(model, folder, layout):
    """Returns the values that each stored weight stands for, in BF16."""
    encode, config = LAYOUTS[layout]
    model.save_pretrained(folder)
    entries, values = {}, {}
    for name, x in load_file(folder / "model.safetensors").items():
        if re.search(r"experts\.\w+_proj$" if layout == "gpt-oss" else r"_proj\.weight$", name):
            stored, x = encode(name, x)
            entries |= {key: each.contiguous() for key, each in stored.items()}
        else:
            entries[name] = x
        values[name] = x.bfloat16()
    save_file(entries, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return values


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def held_as_bytes(model):
    return {
        name for name, param in model.named_parameters() if hasattr(getattr(param, "_local_tensor", param), "codes")
    }


def assert_same_values(model, values):
    """`values` may have the stored names of Qwen3-MoE's experts."""
    ours = {name: each.clone() for name, each in model.state_dict().items()}
    ours = with_experts_apart(ours) if any(".experts.0." in name for name in values) else ours
    assert ours.keys() == values.keys()
    for name, each in values.items():
        oracle.assert_same_bits(ours[name], each)


def with_lora(model, is_trained=False, **options):
    import peft

    torch.manual_seed(1)
    options = {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": not is_trained} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

"""Stand-ins for the GPU kernels that vLLM would run on quantized weights. Its config, layers and loader stay."""

import types

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization import mxfp4 as gpt_oss
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_mxfp8 as mxfp8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_mxfp4 as mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4 as nvfp4
from vllm.platforms import PlatformEnum


def decoded(weight, scales, multiplier=1):
    factors = (torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()) * multiplier
    if weight.dtype == torch.uint8:
        codes = torch.stack([weight % 16, weight // 16], -1).flatten(-2).long()
        weight = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)[codes % 8] * (1 - codes // 8 * 2)
    for dim in (-2, -1):
        factors = factors.repeat_interleave(weight.shape[dim] // scales.shape[dim], dim)
    return (weight.float() * factors).bfloat16()


class BlockKernel(linear.CPUFp8BlockScaledMMKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None, **_):
        return F.linear(x, decoded(layer.weight, layer.weight_scale_inv), bias)


class FourBitKernel:
    def __init__(self, **_):
        pass

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x, decoded(layer.weight, layer.weight_scale, getattr(layer, "weight_global_scale", 1)), bias)


def decoded_experts(method, layer, part):
    """vLLM's kernels take the first of an expert's global scales."""
    weight = getattr(layer, f"{part}_weight_packed" if hasattr(layer, f"{part}_weight_packed") else f"{part}_weight")
    scales = getattr(layer, f"{part}_{getattr(method, 'weight_scale_name', 'weight_scale')}")
    divisors = getattr(layer, f"{part}_weight_global_scale", torch.ones(len(weight)))
    return decoded(weight, scales, 1 / divisors.view(len(weight), 1, -1)[..., :1])


def run_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    gate_up, down = (decoded_experts(method, layer, part) for part in ("w13", "w2"))
    is_gpt_oss, weights = isinstance(method, gpt_oss.GptOssMxfp4MoEMethod), topk_weights[..., None]
    inner = torch.einsum("th,tkih->tki", x, gate_up[topk_ids])
    if layer.apply_router_weight_on_input:
        inner, weights = (inner * weights).to(x), 1
    if is_gpt_oss:
        inner = inner + layer.w13_bias[topk_ids]
        gate, up = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        gate, up = inner.chunk(2, -1)
        hidden = (F.gelu(gate, approximate="tanh") if "gelu" in str(layer.activation).lower() else F.silu(gate)) * up
    outer = torch.einsum("tki,tkhi->tkh", hidden, down[topk_ids]) + (layer.w2_bias[topk_ids] if is_gpt_oss else 0)
    return (outer * weights).sum(1).to(x)


def set_up_afresh(method, layer, set_up=UnquantizedFusedMoEMethod.process_weights_after_loading):
    """vLLM 0.32 packs BF16 experts for its CPU kernel only once, and so misreads them after any reload."""
    method.moe_kernel = None
    set_up(method, layer)


def install():
    UnquantizedFusedMoEMethod.process_weights_after_loading = set_up_afresh
    linear._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [linear.EmulationMxfp8LinearKernel]
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [BlockKernel]
    backend = None, types.SimpleNamespace(is_monolithic=lambda: False)
    fp8.select_fp8_moe_backend = modelopt.select_mxfp8_moe_backend = lambda **_: backend
    mxfp8_experts.select_mxfp8_moe_backend = lambda **_: backend
    gpt_oss.select_mxfp4_moe_backend = lambda *_: backend
    gpt_oss.mxfp4_round_up_hidden_size_and_intermediate_size = lambda _, *sides: sides
    nvfp4_experts.select_nvfp4_moe_backend = lambda **_: backend
    nvfp4.init_nvfp4_linear_kernel = mxfp4.init_mxfp4_linear_kernel = FourBitKernel
    in_four_bits = nvfp4_experts.CompressedTensorsW4A4Nvfp4MoEMethod, mxfp4_experts.CompressedTensorsW4A4Mxfp4MoEMethod
    in_eight_bits = fp8.Fp8MoEMethod, modelopt.ModelOptMxFp8FusedMoE, mxfp8_experts.CompressedTensorsW8A8Mxfp8MoEMethod
    for method in (*in_eight_bits, *in_four_bits, gpt_oss.GptOssMxfp4MoEMethod):
        method.apply, method.process_weights_after_loading = run_experts, lambda *_: None
        method.get_fused_moe_quant_config = lambda *_: None

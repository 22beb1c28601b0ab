"""Stand-ins for the GPU kernels that vLLM would run on 8-bit weights. Its config, layers and loader stay its own."""

import types

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.platforms import PlatformEnum


def decoded(weight, scales):
    factors = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales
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


def run_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    scales = getattr(method, "weight_scale_name", "weight_scale")
    gate_up, down = (decoded(getattr(layer, f"{w}_weight"), getattr(layer, f"{w}_{scales}")) for w in ("w13", "w2"))
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[topk_ids]).chunk(2, -1)
    return (torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, down[topk_ids]) * topk_weights[..., None]).sum(1).to(x)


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
    for method in (fp8.Fp8MoEMethod, modelopt.ModelOptMxFp8FusedMoE):
        method.apply, method.process_weights_after_loading = run_experts, lambda *_: None
        method.get_fused_moe_quant_config = lambda *_: None

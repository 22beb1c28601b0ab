"""Exact MXFP8, NVFP4 and MXFP4 weights for PyTorch FSDP2 and ZeRO, however they are sharded."""

from mxshard.exporting.exports import export, export_weights
from mxshard.exporting.report import ExportReport
from mxshard.formats.recipe import MXFP4, NVFP4, NVFP4_SQUARE, SQUARE, Recipe
from mxshard.fsdp.enable import FSDPHandle, enable_fsdp
from mxshard.integrations.enabling import enable
from mxshard.loading.pretrained import from_pretrained
from mxshard.optim.adamw import AdamW
from mxshard.optim.after_step import cast_after_step
from mxshard.optim.fused_adamw import FusedAdamW
from mxshard.policy.report import Report
from mxshard.sharded.caster import Fragment, MXShard, ShardCaster
from mxshard.sharded.reduction import reduce_scatter
from mxshard.sharded.shards import Shard
from mxshard.sharded.three_steps import all_reduce_amax, amax_grids, compute_scales, partial_amax, partial_cast
from mxshard.sources.spreading import spread_masters
from mxshard.storage.pickles import register_stored_names
from mxshard.storage.quantized_file import load_quantized, save_quantized
from mxshard.tensors.gemm import matmul, matmul_path
from mxshard.tensors.per_head import dequantize_per_head, quantize_per_head
from mxshard.tensors.per_tensor import dequantize_per_tensor, quantize_per_tensor
from mxshard.tensors.planes import MXTensor, Plane, quantize
from mxshard.tensors.rows import dequantize_rows, quantize_rows
from mxshard.weights.health import Health, WeightHealth
from mxshard.zero.optimizer import ZeroOptimizer
from mxshard.zero.state.flat_slice import FlatSlice

register_stored_names()

__version__ = "0.3.0"

__all__ = [
    "MXFP4",
    "NVFP4",
    "NVFP4_SQUARE",
    "SQUARE",
    "AdamW",
    "ExportReport",
    "FSDPHandle",
    "FlatSlice",
    "Fragment",
    "FusedAdamW",
    "Health",
    "MXShard",
    "MXTensor",
    "Plane",
    "Recipe",
    "Report",
    "Shard",
    "ShardCaster",
    "WeightHealth",
    "ZeroOptimizer",
    "all_reduce_amax",
    "amax_grids",
    "cast_after_step",
    "compute_scales",
    "dequantize_per_head",
    "dequantize_per_tensor",
    "dequantize_rows",
    "enable",
    "enable_fsdp",
    "export",
    "export_weights",
    "from_pretrained",
    "load_quantized",
    "matmul",
    "matmul_path",
    "partial_amax",
    "partial_cast",
    "quantize",
    "quantize_per_head",
    "quantize_per_tensor",
    "quantize_rows",
    "reduce_scatter",
    "save_quantized",
    "spread_masters",
]

"""Exact MXFP8 weights for PyTorch FSDP2 and ZeRO, however they are sharded."""

from mxshard.adamw import FusedAdamW
from mxshard.caster import Fragment, MXShard, ShardCaster
from mxshard.fsdp.enable import FSDPHandle, enable_fsdp
from mxshard.matmul import matmul, matmul_path
from mxshard.partial import all_reduce_amax, amax_grids, compute_scales, partial_amax, partial_cast
from mxshard.per_head import dequantize_per_head, quantize_per_head
from mxshard.per_tensor import dequantize_per_tensor, quantize_per_tensor
from mxshard.recipe import SQUARE, Recipe
from mxshard.report import Report
from mxshard.rows import dequantize_rows, quantize_rows
from mxshard.shards import Shard
from mxshard.step import cast_after_step
from mxshard.storage import load_quantized, save_quantized
from mxshard.tensor import MXTensor, Plane, quantize
from mxshard.zero.optimizer import ZeroOptimizer

__version__ = "0.1.0"

__all__ = [
    "SQUARE",
    "FSDPHandle",
    "Fragment",
    "FusedAdamW",
    "MXShard",
    "MXTensor",
    "Plane",
    "Recipe",
    "Report",
    "Shard",
    "ShardCaster",
    "ZeroOptimizer",
    "all_reduce_amax",
    "amax_grids",
    "cast_after_step",
    "compute_scales",
    "dequantize_per_head",
    "dequantize_per_tensor",
    "dequantize_rows",
    "enable_fsdp",
    "load_quantized",
    "matmul",
    "matmul_path",
    "partial_amax",
    "partial_cast",
    "quantize",
    "quantize_per_head",
    "quantize_per_tensor",
    "quantize_rows",
    "save_quantized",
]

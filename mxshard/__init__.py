"""Exact MXFP8 weights for PyTorch FSDP2 and ZeRO, however they are sharded."""

from mxshard.adamw import FusedAdamW
from mxshard.caster import Fragment, MXShard, ShardCaster
from mxshard.fsdp.enable import FSDPHandle, enable_fsdp
from mxshard.partial import all_reduce_amax, amax_grids, compute_scales, partial_amax, partial_cast
from mxshard.recipe import SQUARE, Recipe
from mxshard.report import Report
from mxshard.shards import Shard
from mxshard.step import cast_after_step
from mxshard.tensor import MXTensor, Plane, quantize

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
    "all_reduce_amax",
    "amax_grids",
    "cast_after_step",
    "compute_scales",
    "enable_fsdp",
    "partial_amax",
    "partial_cast",
    "quantize",
]

"""`MasterLayout` is defined beside the pipeline that checks it."""

from mxshard.sharded.pipeline import MasterLayout

__all__ = ["MasterLayout"]

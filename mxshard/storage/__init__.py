"""mxshard's own file, and the readers of checkpoints."""

from mxshard.storage.quantized_file import load_quantized, save_quantized

__all__ = ["load_quantized", "save_quantized"]  # release 0.1.0 defined them in a module of this name

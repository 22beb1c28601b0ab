"""The layouts of an export, behind the interface of `layout.py`."""

from __future__ import annotations

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.four_bits import MXFP4Layout, NVFP4Layout
from mxshard.exporting.layouts.fp8_block import BlockLayout
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, Layout, LayoutOptions
from mxshard.exporting.layouts.mxfp8 import MXFP8Layout

LAYOUTS: dict[str, type[Layout]] = {
    DEFAULT_FORMAT: CompressedLayout,
    "fp8-block": BlockLayout,
    "mxfp8": MXFP8Layout,
    "nvfp4": NVFP4Layout,
    "mxfp4": MXFP4Layout,
}


def check_options(options: LayoutOptions) -> None:
    if not isinstance(options.format, str) or options.format not in LAYOUTS:
        raise ValueError(f"format must be one of {', '.join(map(repr, LAYOUTS))}; got {options.format!r}")
    if not isinstance(options.dynamic_activations, bool):
        raise TypeError(f"dynamic_activations must be True or False; got {options.dynamic_activations!r}")
    layout, where = LAYOUTS[options.format], f'in format "{options.format}"'
    if options.dynamic_activations and layout.why_activations_stay:
        raise ValueError(f"dynamic_activations is refused {where}: {layout.why_activations_stay}; leave it out")
    if options.experts not in (None, "decoded", packed := layout.default_recipe.format.name.lower()):
        raise ValueError(f"experts must be 'decoded', {packed!r} or None {where}; got {options.experts!r}")

"""One file for each layout of an export, behind the interface of `layout.py`."""

from __future__ import annotations

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.layouts.fp8_block import BlockLayout
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, EXPERTS, Layout, LayoutOptions
from mxshard.exporting.layouts.mxfp8 import MXFP8Layout

LAYOUTS: dict[str, type[Layout]] = {DEFAULT_FORMAT: CompressedLayout, "fp8-block": BlockLayout, "mxfp8": MXFP8Layout}


def check_options(options: LayoutOptions) -> None:
    if not isinstance(options.format, str) or options.format not in LAYOUTS:
        raise ValueError(f"format must be one of {', '.join(map(repr, LAYOUTS))}; got {options.format!r}")
    if not isinstance(options.dynamic_activations, bool):
        raise TypeError(f"dynamic_activations must be True or False; got {options.dynamic_activations!r}")
    if options.experts not in (None, *EXPERTS):
        raise ValueError(f"experts must be 'decoded', 'mxfp8' or None; got {options.experts!r}")

"""The options of an export, which the checkpoint cast and `train.py` share."""

from __future__ import annotations

import argparse

from mxshard.exporting.layouts import LAYOUTS, check_options
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, EXPERTS, LayoutOptions


def add_export_options(parser: argparse.ArgumentParser, own_format: str | None = None) -> None:
    """`own_format` is a further `--format` of the program's, which is no export, and is its default."""
    add, formats = parser.add_argument, [own_format, *LAYOUTS] if own_format else list(LAYOUTS)
    uses = "fp8-block is for engines on Hopper, and mxfp8 on Blackwell; nvfp4 and mxfp4 have four bits"
    add("--format", choices=formats, default=own_format, help=f"{uses} (default: {own_format or DEFAULT_FORMAT})")
    add("--overwrite", action="store_true", help="let the exported folder replace an earlier export")
    add("--dynamic-activations", action="store_true", help="declare in the export that activations are cast too")
    add(
        "--experts",
        choices=EXPERTS,
        help="in BF16, or as --format has it (default: decoded where transformers needs that)",
    )


def first_export_option(args: argparse.Namespace) -> str | None:
    """One of those that were passed, if any."""
    given = (name for name in ("overwrite", "dynamic_activations", "experts") if getattr(args, name))
    return next((f"--{name.replace('_', '-')}" for name in given), "--format" if args.format in LAYOUTS else None)


def layout_options(args: argparse.Namespace) -> LayoutOptions:
    check_options(options := LayoutOptions(args.dynamic_activations, args.experts, args.format or DEFAULT_FORMAT))
    return options

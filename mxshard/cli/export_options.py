"""The options of an export, which the checkpoint cast and `train.py` share."""

from __future__ import annotations

import argparse

from mxshard.exporting.layouts.compressed_tensors import EXPERTS, LayoutOptions


def add_export_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--overwrite", action="store_true", help="let the exported folder replace an earlier export")
    add("--dynamic-activations", action="store_true", help="declare in the export that activations are cast too")
    add("--experts", choices=EXPERTS, help="how an export stores them; transformers loads only decoded, the default")


def first_export_option(args: argparse.Namespace) -> str | None:
    """One of those that were passed, if any."""
    given = (name for name in ("overwrite", "dynamic_activations", "experts") if getattr(args, name))
    return next((f"--{name.replace('_', '-')}" for name in given), None)


def layout_options(args: argparse.Namespace) -> LayoutOptions:
    return LayoutOptions(args.dynamic_activations, args.experts or LayoutOptions().experts)

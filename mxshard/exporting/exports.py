"""`export` and `export_weights`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from mxshard.exporting.exporter import BUCKET_SIZE, Exporter, Request
from mxshard.exporting.folder_writer import FILE_SIZE
from mxshard.exporting.layouts.layout import DEFAULT_FORMAT, LayoutOptions
from mxshard.exporting.report import ExportReport
from mxshard.exporting.weight_stream import WeightStream
from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import Select
from mxshard.zero.optimizer import ZeroOptimizer


def export(
    source: nn.Module | ZeroOptimizer,
    folder: str | os.PathLike[str],
    select: Select | None = None,
    exclude: Sequence[str] = (),
    *,
    format: str = DEFAULT_FORMAT,
    recipe: Recipe | None = None,
    dynamic_activations: bool = False,
    experts: str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    file_size: int = FILE_SIZE,
    bucket_size: int = BUCKET_SIZE,
    group: dist.ProcessGroup | None = None,
) -> ExportReport:
    """Writes a Hugging Face folder with the cast weights quantized. Call it on every rank, between steps.

    Args:
        source: A model, sharded or not, or a `ZeroOptimizer`. PEFT's LoRA adapters are merged into what is written;
            in a weight that is exported uncast, to nearest. A module that holds several of transformers' models is
            stored under its own names.
        folder: The first rank writes it. It appears whole or not at all. A NaN or Inf in a weight is refused.
        select: `select(name, param)` says whether to cast a weight. By default, those that training casts are cast; if
            it casts none, those of the default rule.
        exclude: Globs of parameter or module names, taken out of that selection.
        format: "fp8-block" for engines on Hopper or Ada, "mxfp8" for Blackwell, or "compressed-tensors"; in four bits,
            "nvfp4" or "mxfp4". A source in four bits needs its own format, or one of 8 bits if it has adapters.
        recipe: For a source that trains with none that the format holds. By default `SQUARE`, `NVFP4` or `MXFP4`.
        dynamic_activations: Under "compressed-tensors" and "mxfp4", declares that activations are cast too. "nvfp4"
            refuses it, and the others always do. It changes transformers' logits; engines choose for themselves.
        experts: "decoded" stores stacked experts in BF16; "mxfp8" in the format's 8 bits, and "nvfp4" or "mxfp4" in its
            four. The first is the default wherever transformers needs it, as under "compressed-tensors" and "nvfp4".
        tokenizer: It, or a processor, is saved into the folder.
        overwrite: Lets the folder replace an earlier export, with all that is in its folder. It is refused if a
            file with a checkpoint's suffix, such as `.pt`, was added there.
        file_size: Bytes in each safetensors file, roughly. The first rank holds one file in memory.
        bucket_size: Elements that are gathered at a time. A larger weight is not split, nor are those that share a
            global scale. A rank holds a few buckets, or copies of a larger weight.
        group: The ranks that make the call. By default those that share the source, or all for a plain model.
            To export a plain model on one rank, pass a group of that rank alone.
    """
    options = LayoutOptions(dynamic_activations, experts, format)
    exporter = _plan_and_warn(source, Request(select, exclude, recipe, options, bucket_size, group))
    exporter.write(folder, overwrite, file_size, tokenizer)
    return exporter.report


def export_weights(
    source: nn.Module | ZeroOptimizer,
    select: Select | None = None,
    exclude: Sequence[str] = (),
    *,
    format: str = DEFAULT_FORMAT,
    recipe: Recipe | None = None,
    dynamic_activations: bool = False,
    experts: str | None = None,
    bucket_size: int = BUCKET_SIZE,
    group: dist.ProcessGroup | None = None,
) -> WeightStream:
    """The entries that `export` would write, as (name, tensor) on the device. Read it on every rank, between steps.

    The tensors share no memory with the model, and may be kept. The arguments are those of `export`.
    """
    options = LayoutOptions(dynamic_activations, experts, format)
    return WeightStream(_plan_and_warn(source, Request(select, exclude, recipe, options, bucket_size, group)))


def _plan_and_warn(source: nn.Module | ZeroOptimizer, request: Request) -> Exporter:
    exporter = Exporter(source, request)
    for note in exporter.report.notes():
        warnings.warn(f"Of the cast weights, {note}", stacklevel=3)
    return exporter

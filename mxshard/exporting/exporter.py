"""One export of a model: planned on all ranks together, and then gathered a bucket at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from mxshard.exporting.casting import Casting
from mxshard.exporting.contents import Contents
from mxshard.exporting.finite import check_finite
from mxshard.exporting.folder_writer import FolderWriter
from mxshard.exporting.gathering import split_into_buckets
from mxshard.exporting.layouts import check_options
from mxshard.exporting.layouts.layout import LayoutOptions
from mxshard.exporting.live_model import read_source
from mxshard.exporting.models.architecture import Architecture, Member, plain_architecture
from mxshard.exporting.models.transformers_models import is_pretrained, pretrained_architecture
from mxshard.exporting.report import ExportReport
from mxshard.formats.recipe import Recipe
from mxshard.policy.selection import Select
from mxshard.runtime.agreement import Facts
from mxshard.runtime.checks import check_int
from mxshard.sources.view import Source, view_of
from mxshard.storage.quantized_file import local_path
from mxshard.tensors.planes import Plane
from mxshard.weights.masters import Master, local_part

Describe = Callable[[nn.Module, Mapping[str, Member]], Architecture]  # as `architecture_of`

BUCKET_SIZE = 1 << 27
_QUIET_SECONDS = 2  # an export that ends sooner shows no progress bar


class Request(NamedTuple):
    """The arguments that `export` and `export_weights` share."""

    select: Select | None = None
    exclude: Sequence[str] = ()
    recipe: Recipe | None = None
    options: LayoutOptions = LayoutOptions()
    bucket_size: int = BUCKET_SIZE
    group: dist.ProcessGroup | None = None


def architecture_of(model: nn.Module, members: Mapping[str, Member]) -> Architecture:
    if is_pretrained(model):
        return pretrained_architecture(model, members)
    return plain_architecture(model, members)


class Exporter:
    """Construction and every method are collective."""

    report: ExportReport
    buckets: list[dict[str, Master]]

    def __init__(self, source: Source, request: Request, describe: Describe = architecture_of) -> None:
        self.view = view_of(source, request.group)
        self.view.together(lambda: self._plan(request, describe), lambda facts: facts)
        self._casting = Casting(self.model, self.contents.dtypes, self.contents.transposed, self.view)

    def start(self, bucket: Mapping[str, Master]) -> Callable[[], Iterator[tuple[str, Tensor]]]:
        """Starts to gather the bucket, and returns the call that finishes it. Iterating communicates nothing."""
        finish = self._casting.start(bucket)
        return lambda: self._entries_of(finish())

    def write(self, folder: str | os.PathLike[str], overwrite: bool, file_size: int, tokenizer: Any) -> None:
        """The first rank writes. The ranks agree after each bucket, so all raise if its disk fails."""
        with contextlib.ExitStack() as cleanup:
            writer = self.view.together(
                lambda: self._start_folder(folder, overwrite, file_size, tokenizer, cleanup),
                lambda _: {"folder": os.fspath(folder)},
            )
            title = f"Exporting {folder}"
            for bucket in tqdm(self.buckets, title, leave=False, disable=not writer, delay=_QUIET_SECONDS):
                self.view.together(functools.partial(_add, writer, self.start(bucket)()))
            self.view.together(lambda: writer.finish() if writer else None)
        changed_values = self.contents.final_report().changed_values
        for comm in self.view.comms:  # only the writer has seen the entries
            changed_values = comm.share(changed_values, self.view.device)[0]
        self.report = dataclasses.replace(self.report, changed_values=changed_values)

    def _plan(self, request: Request, describe: Describe) -> Facts:
        check_options(request.options)
        bucket_size = check_int("bucket_size", request.bucket_size, 1)
        format = request.options.format
        self.model = model = read_source(self.view, request.select, request.exclude, request.recipe, format)
        dtypes = {name: tensor.dtype for name, tensor in model.masters.items()}
        self._buffers = buffers = model.buffers()
        self._check_masters()
        architecture, cast = describe(model.root, model.members), dict.fromkeys(model.cast)
        architecture = architecture.with_obstacle(model.left_in_fp8(), "training casts it to 8 bits, and not to four")
        groups = model.scale_groups()
        options = request.options._replace(with_float_scales=model.with_float_scales())
        self.contents = Contents(
            architecture, dtypes, cast, buffers, model.recipe, options, groups, model.as_they_are()
        )
        self.model = model._replace(cast=list(self.contents.cast))
        self.report, self.buckets = self.contents.report, split_into_buckets(model.masters, bucket_size, groups)
        stored = {name: self.contents.dtypes.get(name, "cast") for name in model.masters}
        facts: dict[str, object] = {"the recipe": model.recipe, "the options": (request.options, bucket_size)}
        facts["the adapters"] = {name: [each.scaling for each in model.adapters[name]] for name in model.adapters}
        return facts | {name: f"{tensor.shape} {stored[name]}" for name, tensor in model.masters.items()}

    def _check_masters(self) -> None:
        """Before the first entry, since an engine that has taken a part of a stream holds parts of two models."""
        masters = dict(self.model.masters)
        for name, adapters in self.model.adapters.items():
            for number, adapter in enumerate(adapters):
                masters[f"lora_A of adapter {number} of {name}"] = adapter.a
                masters[f"lora_B of adapter {number} of {name}"] = adapter.b
        check_finite({name: local_part(master.values) for name, master in masters.items()}, self._buffers)

    def _entries_of(self, gathered: dict[str, Plane | Tensor]) -> Iterator[tuple[str, Tensor]]:
        check_finite(gathered, self._buffers)  # a merge, or a narrower dtype, can overflow
        for name in list(gathered):
            yield from self.contents.entries(name, gathered.pop(name))

    def _start_folder(
        self, folder: Any, overwrite: bool, file_size: int, tokenizer: Any, cleanup: contextlib.ExitStack
    ) -> FolderWriter | None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"folder must be a path; got {type(folder).__name__}")
        if not isinstance(overwrite, bool):
            raise TypeError(f"overwrite must be True or False; got {overwrite!r}")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise TypeError(f"tokenizer must have save_pretrained, as AutoTokenizer's do; got {tokenizer!r}")
        check_int("file_size", file_size, 1)
        if any(comm.rank for comm in self.view.comms):
            return None
        writer = FolderWriter(local_path("folder", folder), self.contents, overwrite, file_size, cleanup)
        if tokenizer is not None:
            tokenizer.save_pretrained(writer.draft)
        return writer


def _add(writer: FolderWriter | None, entries: Iterator[tuple[str, Tensor]]) -> None:
    if writer:
        writer.add(entries)

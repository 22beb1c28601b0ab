"""The two forms of the checkpoint cast's `--output`. All ranks build one, and only rank 0 calls its methods."""

from __future__ import annotations

import argparse
import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from mxshard.cli.export_options import layout_options
from mxshard.cli.weight_batches import groups_in, quantized_bytes
from mxshard.exporting.contents import Contents
from mxshard.exporting.finite import check_finite
from mxshard.exporting.folder_writer import FILE_SIZE, FolderWriter, check_destination
from mxshard.exporting.models.checkpoint_model import CheckpointModel
from mxshard.formats.recipe import Recipe
from mxshard.policy.checkpoint_selection import Choice
from mxshard.storage.checkpoint import Checkpoint
from mxshard.storage.checkpoint_files import WHOLE_FILE
from mxshard.storage.quantized_file import is_cast, load_quantized, save_quantized, scratch_beside
from mxshard.tensors.planes import MXTensor, Plane
from mxshard.weights.starts.earlier_casts import check_that_no_update_rounds_back


class FileOutput:
    """mxshard's own format. Each batch waits in a file of its own, and they are joined at the end."""

    def __init__(self, path: Path, source: Checkpoint, choice: Choice, recipe: Recipe) -> None:
        self._path, self._source, self._choice, self._recipe = path, source, choice, recipe
        self._kept = {name: source.tensors[name] for name in choice.kept}
        self._parts: list[Path] = []

    def prepare(self, cleanup: contextlib.ExitStack) -> None:
        self._check_path()
        self._scratch = Path(cleanup.enter_context(scratch_beside(self._path)))
        needed = 2 * quantized_bytes(self._choice.cast, self._recipe) + sum(x.nbytes for x in self._kept.values())
        if needed > (free := shutil.disk_usage(self._scratch).free):
            raise OSError(
                f"--output {self._path} needs {needed:,} bytes while it is written, and {free:,} are free there"
            )

    def add(self, tensors: Mapping[str, MXTensor]) -> None:
        for kind in self._recipe.planes:
            check_finite({name: tensor.planes[kind] for name, tensor in tensors.items()})
        self._parts.append(self._scratch / f"batch {len(self._parts)}")
        save_quantized(self._parts[-1], tensors)

    def finish(self) -> str:
        """Returns what to print."""
        source = self._source
        kept = source.load(self._kept)
        check_finite(kept, {name for name, x in kept.items() if _is_mask_or_bound(name, x)})
        done: dict[int, MXTensor | Tensor] = {id(self._kept[name]): x for name, x in kept.items()}
        for part in self._parts:
            done.update({id(source.tensors[name]): x for name, x in load_quantized(part).items()})
        save_quantized(self._path, {name: done[id(x)] for name, x in source.tensors.items()}, source.metadata)
        return f"wrote     {self._path}, {self._path.stat().st_size:,} bytes"

    def _check_path(self) -> None:
        """Of the files in the source's folder, only an earlier cast may be replaced."""
        output, source = self._path, self._source
        is_beside_source = source.folder and output.parent.is_dir() and output.parent.samefile(source.folder)
        is_read = output.exists() and any(map(output.samefile, source.files))
        if is_read or (is_beside_source and output.is_file() and not is_cast(output)):
            raise ValueError(f"--output {output} is a file of the source; name another")
        if is_beside_source and output.name == WHOLE_FILE:
            raise ValueError(f"--output {output} would be loaded in place of the source beside it; name another")


def _is_mask_or_bound(name: str, tensor: Tensor) -> bool:
    """A file does not say which tensors are buffers. These hold nothing but zeros and infinities."""
    if name.endswith(("weight", "bias")) or tensor.itemsize == 1:
        return False
    return bool((tensor.isinf() | (tensor == 0)).all())


class FolderOutput:
    """An export. It takes out of `choice` what the layout has no use for, and expects `transposed` to be cast so."""

    def __init__(
        self, args: argparse.Namespace, source: Checkpoint, model: CheckpointModel, choice: Choice, recipe: Recipe
    ) -> None:
        self._folder, self._overwrite, self._source, self._plane = args.output, args.overwrite, source, recipe.planes[0]
        inputs = {name: model.tensors[name] for route in model.architecture.routes for name in route.inputs}
        dtypes, options = {name: tensor.dtype for name, tensor in inputs.items()}, layout_options(args)
        groups = groups_in(choice.cast, recipe)
        self._buffers = model.buffers
        self._contents = Contents(model.architecture, dtypes, choice.cast, model.buffers, recipe, options, groups)
        self.transposed = self._contents.transposed
        for name in choice.cast.keys() - set(self._contents.cast):
            del choice.cast[name]
            choice.kept[name] = "not in the layout"
        self._kept = {name: tensor for name, tensor in inputs.items() if name not in choice.cast}
        if not (source.training or args.accept_rounding):
            shapes = {name: weight.shape for name, weight in choice.cast.items()}
            try:
                check_that_no_update_rounds_back({**self._kept, **choice.cast}, shapes, recipe)
            except ValueError as error:
                raise ValueError(f"{str(error).rstrip('.')}. To cast it anyway, pass --accept-rounding.") from error

    def prepare(self, cleanup: contextlib.ExitStack) -> None:
        if any(path.resolve().is_relative_to(self._folder.resolve()) for path in self._source.files):
            raise ValueError(f"--output {self._folder} holds the source; name a new folder")
        check_destination(self._folder, self._overwrite, "--output", "--overwrite")
        self._writer = FolderWriter(self._folder, self._contents, self._overwrite, FILE_SIZE, cleanup)

    def add(self, tensors: Mapping[str, MXTensor]) -> None:
        for name, tensor in tensors.items():
            plane = tensor.planes[self._plane]
            self._add(name, plane.transposed() if name in self.transposed else plane)

    def finish(self) -> str:
        """Returns what to print."""
        for name, tensor in self._kept.items():
            values = self._source.load({name: tensor})[name]
            self._add(name, values.to(self._contents.dtypes[name]))
        self._writer.finish()
        report = self._contents.final_report()
        notes = [f"note      {note}" for note in (*report.notes(), *report.findings())]
        return "\n".join([*notes, f"wrote     {self._folder}, {report.total_bytes:,} bytes of weights"])

    def _add(self, name: str, whole: Plane | Tensor) -> None:
        check_finite({name: whole}, self._buffers)
        self._writer.add(self._contents.entries(name, whole))

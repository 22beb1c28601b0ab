"""Writes a Hugging Face folder, one file at a time. It appears whole or not at all.

It holds `model-0000k-of-0000n.safetensors`, their index, and a `config.json` with a `quantization_config`. The index's
metadata holds the layout's version, under "mxshard_export_version". Where transformers needs other tensors than engines
do, each kind has files of its own, and the config names a second index for transformers. What a module around the model
holds is in `wrapper.safetensors`, which no index lists.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxshard.exporting.contents import Contents, check_loadable
from mxshard.exporting.folder_config import export_config
from mxshard.exporting.models.architecture import CONFIG, WRAPPER
from mxshard.storage.checkpoint_files import (
    INDEX_SUFFIX,
    SPEAKERS,
    WEIGHTS,
    WHOLE_FILE,
    further_modules_of,
    visible_files,
)
from mxshard.storage.quantized_file import sync

VERSION_KEY = "mxshard_export_version"
INDEX = WHOLE_FILE + INDEX_SUFFIX
TRANSFORMERS_INDEX = "transformers.safetensors" + INDEX_SUFFIX
WRAPPER_FILE = "wrapper.safetensors"
# No such file is written. transformers raises when it looks for it, with this name in its message.
ONLY_FOR_ENGINES = "transformers-would-misread-these-experts.export-with-experts=decoded.safetensors"
_VERSION_WITH_TRANSPOSES = 2
_VERSION_WITH_SPLIT_STACKS = 3
FILE_SIZE = 1 << 31
_SHARED, _FOR_ENGINES, _FOR_TRANSFORMERS = "model", "scales", "transformers-scales"  # how the files' names start
_CHECKPOINTS = *WEIGHTS, "*.tar", "*.pkl"


def _is_export(folder: Path) -> bool:
    try:
        return VERSION_KEY in json.loads((folder / INDEX).read_bytes())["metadata"]
    except (KeyError, OSError, TypeError, ValueError):
        return False


def _checkpoint_inside(export: Path) -> Path | None:
    """A file of weights or of training state that someone has added to it."""
    own = [f"{stem}-?????-of-?????.safetensors" for stem in (_SHARED, _FOR_ENGINES, _FOR_TRANSFORMERS)]
    own += WRAPPER_FILE, SPEAKERS, *further_modules_of(export)
    for path in visible_files(export, "**/*"):
        outermost = Path(path.relative_to(export).parts[0])
        if any(map(path.match, _CHECKPOINTS)) and not any(map(outermost.match, own)):
            return path
    return None


def check_destination(folder: Path, overwrite: bool, argument: str = "folder", flag: str = "overwrite=True") -> None:
    """Only an empty folder is ever replaced, or else on request an earlier export."""
    place = folder.resolve()
    nearest = next(parent for parent in (*place.parents, place) if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise NotADirectoryError(
            f"{argument} {folder} cannot be made, as {nearest} is no writable folder; name another"
        )
    if not place.exists():
        return
    if not place.is_dir():
        raise FileExistsError(f"{argument} {folder} is a file; name a new folder")
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise FileExistsError(f"{argument} {folder} is in use, and cannot be replaced whole; name a new folder in it")
    if any(place.iterdir()) and not _is_export(place):
        raise FileExistsError(f"{argument} {folder} holds files, and is not an earlier export; name a new folder")
    if added := _checkpoint_inside(place):
        raise FileExistsError(f"replacing the export in {argument} {folder} would delete {added}; move that out of it")
    if any(place.iterdir()) and not overwrite:
        raise FileExistsError(f"{argument} {folder} holds an earlier export; name a new folder, or pass {flag}")


class FolderWriter:
    """Fills a hidden draft beside `folder`, which `cleanup` removes. `finish` moves it into place.

    Attributes:
        draft: Other files, such as a tokenizer's, can be put here until `finish`.
    """

    def __init__(
        self, folder: Path, contents: Contents, overwrite: bool, file_size: int, cleanup: contextlib.ExitStack
    ) -> None:
        report = contents.report
        dequantizes = report.quantization_config.get("dequantize", False)
        check_loadable(contents.architecture, report.format, set(report.quantized), dequantizes)
        check_destination(folder, overwrite)
        self._folder, self._overwrite, self._file_size = folder.resolve(), overwrite, file_size
        parent = self._folder.parent
        parent.mkdir(parents=True, exist_ok=True)
        if report.total_bytes > (free := shutil.disk_usage(parent).free):
            raise OSError(f"{folder} needs {report.total_bytes:,} bytes, and {free:,} are free there; make room")
        scratch = tempfile.TemporaryDirectory(".partial", f".{self._folder.name}.", parent)
        self.draft = Path(cleanup.enter_context(scratch), "new")
        self.draft.mkdir()
        self._contents = contents
        self._scale_names = contents.scale_names()
        contents.architecture.write_configs(self.draft)
        self._outside: dict[str, Tensor] = {}
        # By how their names start: the entries that wait for a file, and the size of each entry of each written file.
        self._waiting: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        self._files: defaultdict[str, list[dict[str, int]]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, entries: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in entries:
            # A scale is written with its weight, so that each file can be decoded alone where they share one.
            is_scale = name in self._scale_names
            if self._waiting[_SHARED] and not is_scale and self._waiting_bytes + tensor.nbytes > self._file_size:
                self._write_files()
            if name in self._contents.outside:
                self._outside[name.removeprefix(WRAPPER)] = _copy_on_the_host(tensor)
            elif other := self._for_transformers(name, tensor):
                self._keep(_FOR_ENGINES, name, tensor)
                self._keep(_FOR_TRANSFORMERS, *other)
            else:
                self._keep(_SHARED, name, tensor)

    def finish(self) -> None:
        self._write_files()
        for stem, files in self._files.items():
            for number in range(len(files)):
                (self.draft / f"{stem}-{number}.safetensors").rename(self.draft / self._file_name(stem, number))
        self._write_index(INDEX, _FOR_ENGINES)
        if self._outside:
            self._save(self._outside, WRAPPER_FILE)
        transformers_weights = ONLY_FOR_ENGINES if self._contents.is_only_for_engines else None
        if _FOR_TRANSFORMERS in self._files and not transformers_weights:
            self._write_index(TRANSFORMERS_INDEX, _FOR_TRANSFORMERS)
            transformers_weights = TRANSFORMERS_INDEX
        source_config = json.loads((self.draft / CONFIG).read_bytes())
        _write_json(self.draft / CONFIG, export_config(source_config, self._contents, transformers_weights))
        for path in (*self.draft.rglob("*"), self.draft):
            sync(path)
        self._publish()

    def _for_transformers(self, name: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        """The entry that transformers needs in place of this one, if any."""
        if name in self._contents.architecture.transposed and tensor.shape == tensor.mT.shape:
            return name, tensor.mT  # it tells a transposed stack only by its shape
        shape = self._scale_names.get(name)
        return None if shape is None else self._contents.layout.scales_for_transformers(name, tensor, shape)

    def _keep(self, stem: str, name: str, tensor: Tensor) -> None:
        self._waiting[stem][name] = _copy_on_the_host(tensor)
        self._waiting_bytes += tensor.nbytes

    def _write_files(self) -> None:
        for stem, entries in self._waiting.items():
            self._save(entries, f"{stem}-{len(self._files[stem])}.safetensors")
            self._files[stem].append({name: tensor.nbytes for name, tensor in entries.items()})
        self._waiting.clear()
        self._waiting_bytes = 0

    def _save(self, entries: dict[str, Tensor], file_name: str) -> None:
        path = self.draft / file_name
        try:
            save_file(entries, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {self._folder} ({error})") from error
        shutil.copymode(self.draft / CONFIG, path)  # as the umask has it; safetensors leaves a file private

    def _file_name(self, stem: str, number: int) -> str:
        return f"{stem}-{number + 1:05}-of-{len(self._files[stem]):05}.safetensors"

    def _write_index(self, index: str, scales: str) -> None:
        places: dict[str, str] = {}
        size = 0
        for stem in (_SHARED, scales):
            for number, sizes in enumerate(self._files.get(stem, ())):
                places |= dict.fromkeys(sizes, self._file_name(stem, number))
                size += sum(sizes.values())
        version = _VERSION_WITH_TRANSPOSES if self._contents.architecture.transposed else self._contents.layout.version
        version = _VERSION_WITH_SPLIT_STACKS if self._contents.stacks else version
        metadata = {"total_size": size, VERSION_KEY: version}
        _write_json(self.draft / index, {"metadata": metadata, "weight_map": places})

    def _publish(self) -> None:
        check_destination(self._folder, self._overwrite)  # something may have appeared there meanwhile
        if not self._folder.exists():
            self.draft.rename(self._folder)
        else:
            shutil.copymode(self._folder, self.draft)
            # In plain sight, and outside the draft's folder, which whoever finds it after a kill may delete.
            earlier = self._folder.with_name(f"{self._folder.name}.earlier-{uuid.uuid4().hex[:8]}")
            try:
                self._folder.rename(earlier)
                self.draft.rename(self._folder)
            finally:
                if earlier.exists():
                    earlier.rename(self.draft.with_name("earlier") if self._folder.exists() else self._folder)
        sync(self._folder.parent)


def _copy_on_the_host(tensor: Tensor) -> Tensor:
    """A view would keep its whole bucket alive."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")

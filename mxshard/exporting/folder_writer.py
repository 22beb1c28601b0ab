"""Writes a Hugging Face folder, one file at a time. It appears whole or not at all.

Version 1 of the folder: `model-0000k-of-0000n.safetensors`, their index, and a `config.json` with a
`quantization_config`. The index's metadata holds the version, under "mxshard_export_version".
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mxshard.exporting.layouts.compressed_tensors import CompressedLayout
from mxshard.exporting.models.architecture import CONFIG
from mxshard.storage.checkpoint_files import INDEX_SUFFIX, WHOLE_FILE
from mxshard.storage.quantized_file import sync

VERSION = 1
VERSION_KEY = "mxshard_export_version"
INDEX = WHOLE_FILE + INDEX_SUFFIX
FILE_SIZE = 1 << 31


def _is_export(folder: Path) -> bool:
    try:
        return VERSION_KEY in json.loads((folder / INDEX).read_bytes())["metadata"]
    except (KeyError, OSError, TypeError, ValueError):
        return False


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
    if any(place.iterdir()) and not overwrite:
        raise FileExistsError(f"{argument} {folder} holds an earlier export; name a new folder, or pass {flag}")


class FolderWriter:
    """Fills a hidden draft beside `folder`, which `cleanup` removes. `finish` moves it into place.

    Attributes:
        draft: Other files, such as a tokenizer's, can be put here until `finish`.
    """

    def __init__(
        self, folder: Path, layout: CompressedLayout, overwrite: bool, file_size: int, cleanup: contextlib.ExitStack
    ) -> None:
        check_destination(folder, overwrite)
        self._folder, self._overwrite, self._file_size = folder.resolve(), overwrite, file_size
        parent, report = self._folder.parent, layout.report()
        parent.mkdir(parents=True, exist_ok=True)
        if report.total_bytes > (free := shutil.disk_usage(parent).free):
            raise OSError(f"{folder} needs {report.total_bytes:,} bytes, and {free:,} are free there; make room")
        scratch = tempfile.TemporaryDirectory(".partial", f".{self._folder.name}.", parent)
        self.draft = Path(cleanup.enter_context(scratch), "new")
        self.draft.mkdir()
        layout.architecture.write_configs(self.draft)
        config = _in_bf16(json.loads((self.draft / CONFIG).read_bytes())) | {"dtype": "bfloat16"}
        _write_json(self.draft / CONFIG, config | {"quantization_config": report.quantization_config})
        self._files: dict[Path, list[str]] = {}  # the names in each file that has been written
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = self._total_bytes = 0

    def add(self, entries: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in entries:
            # A scale stays with its weight, so that each file can be decoded alone.
            is_scale = tensor.dtype == torch.uint8 and name.removesuffix("_scale") in self._waiting
            if self._waiting and not is_scale and self._waiting_bytes + tensor.nbytes > self._file_size:
                self._write_file()
            self._waiting[name] = tensor.to("cpu", copy=True)  # a view would keep its whole bucket alive
            self._waiting_bytes += tensor.nbytes
            self._total_bytes += tensor.nbytes

    def finish(self) -> None:
        self._write_file()
        places = {}
        for number, (unnumbered, names) in enumerate(self._files.items(), 1):
            file_name = f"model-{number:05}-of-{len(self._files):05}.safetensors"
            unnumbered.rename(self.draft / file_name)
            places.update(dict.fromkeys(names, file_name))
        metadata = {"total_size": self._total_bytes, VERSION_KEY: VERSION}
        _write_json(self.draft / INDEX, {"metadata": metadata, "weight_map": places})
        for path in (*self.draft.rglob("*"), self.draft):
            sync(path)
        self._publish()

    def _write_file(self) -> None:
        path = self.draft / f"{len(self._files)}.safetensors"
        self._files[path] = list(self._waiting)
        try:
            save_file(self._waiting, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {self._folder} ({error})") from error
        shutil.copymode(self.draft / CONFIG, path)  # as the umask has it; safetensors leaves a file private
        self._waiting, self._waiting_bytes = {}, 0

    def _publish(self) -> None:
        check_destination(self._folder, self._overwrite)  # something may have appeared there meanwhile
        earlier = self.draft.with_name("earlier")
        try:
            if self._folder.exists():
                self._folder.rename(earlier)
            self.draft.rename(self._folder)
        finally:
            if earlier.exists() and not self._folder.exists():
                earlier.rename(self._folder)
        sync(self._folder.parent)


def _in_bf16(config: dict[str, Any]) -> dict[str, Any]:
    """A config, and those of a composite model's parts, with BF16 wherever a dtype is given."""
    changed = {key: "bfloat16" for key in ("dtype", "torch_dtype") if config.get(key)}
    return config | changed | {key: _in_bf16(part) for key, part in config.items() if isinstance(part, dict)}


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")

"""A training checkpoint's `run.json`, and the checks that its files are still those that were written.

Version 1 holds `run` and `files` (their sizes). Version 2 adds `step` and `sha256` (each file's checksum).
"""

from __future__ import annotations

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from mxshard.storage.quantized_file import sync

VERSION = 2
NAME = "run.json"
STEP = re.compile(r"step-([1-9]\d*)")


class Damaged(ValueError):
    """A file is not as it was written. The message ends with a fix, to which a program may add its own."""


def steps_in(folder: Path) -> list[int]:
    return [int(match[1]) for path in folder.glob("step-*") if (match := STEP.fullmatch(path.name))]


@dataclass(frozen=True)
class Manifest:
    """`step` and `checksums` are None in version 1."""

    run: dict[str, Any]
    sizes: dict[str, int]
    step: int | None = None
    checksums: dict[str, str] | None = None

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            stored = json.loads((folder / NAME).read_bytes())
            version = stored["version"]
            if version in (1, VERSION):
                run, sizes = dict(stored["run"]), dict(stored["files"])
                if ".metadata" not in sizes:
                    raise ValueError("it does not list the checkpoint's files")
                if version == 1:
                    return cls(run, sizes)
                return cls(run, sizes, stored["step"], {name: stored["sha256"][name] for name in sizes})
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise Damaged(f"{folder / NAME} is missing or damaged ({error}); restore it") from error
        raise ValueError(f"{folder} has format version {version!r}, and this program reads up to {VERSION}; upgrade")

    def write(self, folder: Path) -> None:
        stored = {"version": VERSION, "step": self.step, "run": self.run, "files": self.sizes, "sha256": self.checksums}
        (folder / NAME).write_text(json.dumps(stored, indent=2))
        sync(folder / NAME)

    def check_sizes(self, folder: Path) -> None:
        for name, size in self.sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise Damaged(f"{folder / name} is missing or truncated; restore it")

    def check_contents(self, folder: Path, names: Collection[str]) -> None:
        """Reads the named files whole."""
        if self.checksums is None:
            _check_archives(folder, names)
            return
        for name in names:
            if checksum(folder / name) != self.checksums[name]:
                raise _damaged(folder / name, "its checksum has changed")


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            digest.update(piece)
    return digest.hexdigest()


def read_metadata(folder: Path) -> Any:
    """torch.distributed.checkpoint's own description of the checkpoint."""
    try:
        return dcp.FileSystemReader(folder).read_metadata()
    except Exception as error:  # a damaged pickle can raise anything
        raise _damaged(folder / ".metadata", repr(error)) from error


def _check_archives(folder: Path, names: Collection[str]) -> None:
    """Version 1 has no checksums of its own, but torch stores each item as a zip archive, which has them."""
    for item in read_metadata(folder).storage_data.values():
        if item.relative_path in names:
            with (folder / item.relative_path).open("rb") as file:
                file.seek(item.offset)
                archive = io.BytesIO(file.read(item.length))
            try:
                intact = zipfile.ZipFile(archive).testzip() is None
            except Exception:  # damaged headers can raise anything
                intact = False
            if not intact:
                raise _damaged(folder / item.relative_path, f"the item at byte {item.offset:,} fails its checksum")


def _damaged(path: Path, evidence: str) -> Damaged:
    return Damaged(f"{path} is damaged ({evidence}); restore it")

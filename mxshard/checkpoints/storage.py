"""MXFP8 tensors in a safetensors file.

Version 1 of the format: a plane of the tensor NAME is the two entries `NAME:PLANE.data` and `NAME:PLANE.scales`, and a
plain tensor is the entry `NAME`. The metadata key "mxshard" holds JSON with

    version     1
    quantized   the planes of each quantized tensor, by its name
    tied        for each name that has no entries of its own, the name whose tensor it shares
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mxshard.tensors.planes import MXTensor, Plane

VERSION = 1
KEY = "mxshard"


def open_safetensors(path: Path) -> Any:
    """Maps a file into memory: its tensors are read as they are touched."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is not a file; check the path")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error}); get a whole copy") from error
    except (OSError, RuntimeError, MemoryError) as error:
        raise OSError(f"{path} cannot be mapped into memory ({error})") from error


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def scratch_beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder on the file system of `path`."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as {path / 'mxfp8.safetensors'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} is missing; create it")
    return tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent)


def _keys(name: str, plane: str) -> tuple[str, str]:
    return f"{name}:{plane}.data", f"{name}:{plane}.scales"


def _entries(name: str, tensor: MXTensor | Tensor) -> dict[str, Tensor]:
    if not isinstance(name, str):
        raise TypeError(f"the keys of tensors must be strings; got {name!r}")
    if type(tensor) in (Tensor, torch.nn.Parameter):
        assert isinstance(tensor, Tensor)
        return {name: tensor.detach()}
    if not isinstance(tensor, MXTensor) or not tensor.planes:
        raise TypeError(
            f"tensors[{name!r}] must be an MXTensor with a plane, or a plain torch.Tensor; got {type(tensor).__name__}"
        )
    entries: dict[str, Tensor] = {}
    for kind, plane in tensor.planes.items():
        Plane(plane.data, plane.scales, kind)._check()
        entries.update(zip(_keys(name, kind), (plane.data, plane.scales), strict=True))
    return entries


def save_quantized(
    path: str | os.PathLike[str], tensors: Mapping[str, MXTensor | Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes quantized and plain tensors to one safetensors file. Tied tensors are stored once.

    The file appears whole or not at all: if the process dies, whatever was at `path` is still there.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of names and tensors; got {type(tensors).__name__}")
    path, quantized, tied = Path(path), {}, {}
    entries: dict[str, Tensor] = {}
    owners: dict[Any, str] = {}
    for name, tensor in tensors.items():
        own = _entries(name, tensor)
        memory = tuple((x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) for x in own.values())
        if (owner := owners.setdefault(memory, name)) != name:
            tied[name] = owner
            continue
        if clash := own.keys() & entries.keys():
            raise ValueError(f"two of tensors would be stored as {min(clash)!r}; rename one")
        entries.update({key: x.contiguous() for key, x in own.items()})
        if isinstance(tensor, MXTensor):
            quantized[name] = list(tensor.planes)
    contents = json.dumps({"version": VERSION, "quantized": quantized, "tied": tied})
    with scratch_beside(path) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = draft.stat().st_mode  # as the umask has it; safetensors leaves a file private
        try:
            save_file(entries, draft, {**(metadata or {}), KEY: contents})
        except SafetensorError as error:
            raise OSError(f"cannot write {path} ({error})") from error
        draft.chmod(mode)
        sync(draft)
        draft.replace(path)
    sync(path.parent)


def load_quantized(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> dict[str, MXTensor | Tensor]:
    """The tensors that `save_quantized` wrote. On the CPU they are mapped from the file, and read as they are used."""
    file = open_safetensors(Path(path))
    if KEY not in (file.metadata() or {}):
        raise ValueError(f"{path} was not written by mxshard; read it with safetensors.torch.load_file")
    entries = {key: file.get_tensor(key).to(device) for key in file.offset_keys()}
    try:
        contents = json.loads(file.metadata()[KEY])
        if (version := contents["version"]) == VERSION:
            return _assemble(entries, contents["quantized"], contents["tied"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}); cast its source again") from error
    raise ValueError(f"{path} has format version {version}, and this mxshard reads version {VERSION}; upgrade mxshard")


def _assemble(
    entries: dict[str, Tensor], quantized: dict[str, list[str]], tied: dict[str, str]
) -> dict[str, MXTensor | Tensor]:
    tensors: dict[str, MXTensor | Tensor] = {}
    for name, kinds in quantized.items():
        planes = {}
        for kind in kinds:
            data, scales = map(entries.pop, _keys(name, kind))
            planes[kind] = Plane(data, scales, kind)
            planes[kind]._check()
        tensors[name] = MXTensor(**planes)
    tensors.update(entries)
    return tensors | {name: tensors[owner] for name, owner in tied.items()}

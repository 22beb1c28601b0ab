"""Quantized tensors in a safetensors file.

Version 1 of the format: a plane of the tensor NAME is the two entries `NAME:PLANE.data` and `NAME:PLANE.scales`, and a
plain tensor is the entry `NAME`. The metadata key "mxshard" holds JSON with

    version     1
    quantized   the planes of each quantized tensor, by its name
    tied        for each name that has no entries of its own, the name whose tensor it shares

A file with a tensor of four bits has version 2. There `data` is uint8, NVFP4 adds `NAME:PLANE.global_scale`, and
the JSON has

    four_bits   the length of a row of each such tensor, by its name
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from mxshard.formats.format import E2M1
from mxshard.tensors.planes import MXTensor, Plane

VERSION, FOUR_BIT_VERSION = 1, 2
KEY = "mxshard"


def open_safetensors(path: Path, **options: Any) -> Any:
    """By default it maps the file into memory: its tensors are read as they are touched."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is not a file; check the path")
    try:
        return safe_open(path, "pt", **options)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or is not a file that this release of safetensors reads ({error}); get a whole "
            "copy, or upgrade safetensors if it does not know a dtype"
        ) from error
    except (OSError, RuntimeError, MemoryError) as error:
        raise OSError(f"{path} cannot be mapped into memory ({error})") from error


def read_tensor(file: Any, path: Path, name: str) -> Tensor:
    """One tensor of `file`, which `open_safetensors(path)` returned."""
    try:
        return file.get_tensor(name)
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{path} holds {name} as {file.get_slice(name).get_dtype()}, which torch cannot read ({error}); pass a "
            "checkpoint in FP32, BF16 or FP16"
        ) from error


def is_cast(path: Path) -> bool:
    """Whether `save_quantized` wrote this file."""
    try:
        return KEY in (open_safetensors(path).metadata() or {})
    except (OSError, ValueError):
        return False


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def local_path(argument: str, path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. An address would become a local folder with a name such as `s3:`."""
    if re.match(r"\w{2,}:/", os.fspath(path)):
        raise ValueError(f"{argument} {path} is not a local path; write to a local disk, and upload the result")
    return Path(os.path.expanduser(path))


def scratch_beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder on the file system of `path`."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as {path / 'mxfp8.safetensors'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} is missing; create it")
    return tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent)


def _keys(name: str, plane: str) -> tuple[str, str, str]:
    return f"{name}:{plane}.data", f"{name}:{plane}.scales", f"{name}:{plane}.global_scale"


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
        dataclasses.replace(plane, kind=kind)._check()
        has_parts = plane.global_scale is not None and plane.global_scale.dim() > plane.data.dim() - 2
        if plane.is_transposed or plane.format.has_float_scales or has_parts:
            raise ValueError(f"tensors[{name!r}] has a checkpoint's own layout; store its model with mxshard.export")
        data = plane.bytes()[0] if plane.data.dtype == E2M1 else plane.data
        entries.update(zip(_keys(name, kind), (data, plane.scales, *plane.tensors()[2:]), strict=False))
    return entries


def _check_storable(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_meta:
        kind = "on the meta device" if tensor.is_meta else f"of layout {tensor.layout}"
        raise TypeError(f"tensors[{name!r}] is {kind}; pass a dense tensor that holds its values")
    if not _is_storable(tensor.dtype):
        raise TypeError(f"tensors[{name!r}] has dtype {tensor.dtype}, which safetensors cannot store; convert it")


@functools.cache
def _is_storable(dtype: torch.dtype) -> bool:
    try:
        save({"sample": torch.empty(2, dtype=dtype)})
    except (KeyError, RuntimeError, SafetensorError, ValueError):
        return False
    return True


def _without_overlaps(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors whose memory overlaps, such as a fused weight and its parts. Those are copied."""
    separate = dict(entries)
    ends: dict[torch.device, int] = {}
    for key, tensor in sorted(entries.items(), key=lambda entry: entry[1].data_ptr()):
        if tensor.data_ptr() < ends.get(tensor.device, 0):
            separate[key] = tensor.clone()
        else:
            ends[tensor.device] = tensor.data_ptr() + tensor.nbytes
    return separate


def save_quantized(
    path: str | os.PathLike[str], tensors: Mapping[str, MXTensor | Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes quantized and plain tensors to one safetensors file. Tied tensors are stored once.

    The file appears whole or not at all: if the process dies, whatever was at `path` is still there.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict of names and tensors; got {type(tensors).__name__}")
    if metadata is not None and not (
        isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)
    ):
        raise TypeError(f"metadata must be a dict whose keys and values are strings; got {metadata!r}")
    path, quantized, tied = Path(path), {}, {}
    four_bits: dict[str, int] = {}
    entries: dict[str, Tensor] = {}
    owners: dict[Any, str] = {}
    for name, tensor in tensors.items():
        own = _entries(name, tensor)
        for entry in own.values():
            _check_storable(name, entry)
        memory = tuple((x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) for x in own.values())
        if (owner := owners.setdefault(memory, name)) != name:
            tied[name] = owner
            continue
        if clash := own.keys() & entries.keys():
            raise ValueError(f"two of tensors would be stored as {min(clash)!r}; rename one")
        entries.update({key: x.contiguous() for key, x in own.items()})
        if isinstance(tensor, MXTensor):
            quantized[name] = list(tensor.planes)
            for plane in tensor.planes.values():
                if plane.format.has_four_bits:
                    four_bits[name] = plane.shape[-1]
    version = {"version": FOUR_BIT_VERSION, "four_bits": four_bits} if four_bits else {"version": VERSION}
    contents = json.dumps(version | {"quantized": quantized, "tied": tied})
    with scratch_beside(path) as folder:
        draft = Path(folder, path.name)
        draft.touch()
        mode = draft.stat().st_mode  # as the umask has it; safetensors leaves a file private
        try:
            save_file(_without_overlaps(entries), draft, {**(metadata or {}), KEY: contents})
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
    entries = {key: read_tensor(file, Path(path), key).to(device) for key in file.offset_keys()}
    try:
        contents = json.loads(file.metadata()[KEY])
        if (version := contents["version"]) in (VERSION, FOUR_BIT_VERSION):
            return _assemble(entries, contents["quantized"], contents["tied"], contents.get("four_bits", {}))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}: {error}); cast its source again") from error
    raise ValueError(f"{path} has format version {version}, and this mxshard reads 1 and 2; upgrade mxshard")


def _assemble(
    entries: dict[str, Tensor], quantized: dict[str, list[str]], tied: dict[str, str], four_bits: dict[str, int]
) -> dict[str, MXTensor | Tensor]:
    tensors: dict[str, MXTensor | Tensor] = {}
    for name, kinds in quantized.items():
        planes = {}
        for kind in kinds:
            *keys, global_key = _keys(name, kind)
            data, scales = map(entries.pop, keys)
            if name in four_bits and data.dtype == torch.uint8:
                data = data.view(E2M1)
            planes[kind] = Plane(data, scales, kind, entries.pop(global_key, None), four_bits.get(name, 0) % 2 == 1)
            planes[kind]._check()
        tensors[name] = MXTensor(**planes)
    tensors.update(entries)
    return tensors | {name: tensors[owner] for name, owner in tied.items()}

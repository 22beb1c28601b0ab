"""The checkpoint to cast: a safetensors file, a folder of them, a model on the Hugging Face hub, or a built-in one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import torch
from torch import Tensor

from mxshard.checkpoints.storage import KEY, open_safetensors

_INDEX = "*.safetensors.index.json"


class Source(NamedTuple):
    """Tensors from files are mapped into memory, so a rank reads only the elements that it touches."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    files: list[Path]


def open_source(name: str | None) -> Source:
    if name is None:
        return Source(_built_in(), {}, [])
    path = fetch(name, ["*.safetensors", _INDEX])
    if not path.is_dir():
        return _read_index(path) if path.suffix == ".json" else _read([path])
    indexes, files = (sorted(p for p in path.glob(kind) if p.name[0] != ".") for kind in (_INDEX, "*.safetensors"))
    if len(indexes) > 1:
        raise ValueError(f"{name} holds several indexes ({', '.join(p.name for p in indexes)}); pass one of them")
    if not indexes and not files:
        raise FileNotFoundError(f"{name} holds no .safetensors file; save the checkpoint in that format")
    return _read_index(indexes[0]) if indexes else _read(files)


def fetch(name: str, patterns: list[str]) -> Path:
    """A local path; or else a hub model's folder, with its top-level files that match `patterns` downloaded."""
    path = Path(name)
    if name and path.exists():
        return path
    if name.startswith((".", "/")) or name.count("/") > 1 or path.suffix in (".safetensors", ".json"):
        raise FileNotFoundError(f"{name} is missing; check the path")
    try:
        # Some models hold their weights twice, the second time as consolidated.safetensors.
        folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*", "consol*"])
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is no local path, and the Hugging Face hub did not supply it ({cause})") from error
    return Path(folder)


def _read_index(index: Path) -> Source:
    try:
        places = {name: index.parent / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{index} is truncated, or is not an index with a weight_map ({error})") from error
    return _read(sorted(set(places.values())), places)


def _read(files: list[Path], places: dict[str, Path] | None = None) -> Source:
    """`places`, from an index, says which file each tensor is to come from."""
    source = Source({}, {}, files)
    for path in files:
        file = open_safetensors(path)
        source.metadata.update(file.metadata() or {})
        if KEY in source.metadata:
            raise ValueError(f"{path} is already cast; pass the checkpoint that it was cast from")
        for name in file.offset_keys():
            if places and places.get(name, path) != path:
                continue
            if name in source.tensors:
                raise ValueError(f"{name} is in {path} and in another file beside it; pass one file, or an index")
            source.tensors[name] = file.get_tensor(name)
    for name, path in (places or {}).items():
        if name not in source.tensors:
            raise ValueError(f"{path} lacks {name}, which the index places there; get a whole copy")
    # safetensors stores tied tensors once, and its save_model notes the names that it dropped in the metadata.
    tied = {name: owner for name, owner in source.metadata.items() if owner in source.tensors}
    for name in sorted(tied.keys() - source.tensors.keys()):
        source.tensors[name] = source.tensors[tied[name]]
    return source


def _built_in() -> dict[str, Tensor]:
    """Two transformer layers of random weights. The second has a stack of experts, with ragged edges."""
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (1000, 256)}
    for layer, (up, down) in enumerate([((704, 256), (256, 704)), ((4, 200, 256), (4, 256, 200))]):
        parts = {"norm": (256,), "qkv": (768, 256), "out": (256, 256), "up": up, "down": down}
        shapes.update({f"layers.{layer}.{part}.weight": shape for part, shape in parts.items()})
    generator = torch.Generator().manual_seed(0)
    return {name: (0.02 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}

"""The tensors of the checkpoint to cast: from files, or those of a built-in model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxshard.storage.checkpoint_files import INDEX_SUFFIX, SourceFiles, fetch, find_files
from mxshard.storage.quantized_file import KEY, open_safetensors, read_tensor
from mxshard.storage.training_checkpoint import TrainingCheckpoint, find_step

_PACKED_DTYPES = {torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32}
_PACKED_NAME = re.compile(r"weight|_blocks$|^W_q$")
_QUANTIZER_STATE = re.compile(r"(^|\.)(qzeros|weight_scale_inv|weight\.absmax|weight\.quant_state\..*)$")


class Checkpoint(NamedTuple):
    """Tensors from files are mapped into memory, so a rank reads only the elements that it touches."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    files: list[Path]  # all that were read, the index too
    folder: Path | None = None  # unless the source is a single file
    training: TrainingCheckpoint | None = None  # its `tensors` are on the meta device

    def load(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some of `tensors`, with their values."""
        return self.training.load(tensors) if self.training else dict(tensors)


def open_source(name: str | None) -> Checkpoint:
    """Refuses a checkpoint that is incomplete or already quantized."""
    if name is None:
        return Checkpoint(_built_in(), {}, [])
    path = fetch(name, ["*.safetensors", f"*.safetensors{INDEX_SUFFIX}", "config.json", "adapter_config.json"])
    if (path / "adapter_config.json").is_file():  # transformers would apply it, even beside a whole model
        raise ValueError(
            f"{name} holds an adapter, which would be left out; load it with PEFT, and pass that model to "
            "mxshard.export. For the base alone, move adapter_config.json away."
        )
    if step := find_step(path):
        training = TrainingCheckpoint(step)
        return Checkpoint(training.tensors, {}, training.files, step, training)
    found = find_files(path)
    tensors, metadata = _read(found)
    _check_not_quantized(name, tensors)
    _restore_ties(tensors, metadata)
    if found.index_file:
        return Checkpoint(tensors, metadata, [*found.files, found.index_file], found.index_file.parent)
    return Checkpoint(tensors, metadata, found.files, path if path.is_dir() else None)


def _read(found: SourceFiles) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    places = found.places or {}
    for path in found.files:
        file = open_safetensors(path)
        metadata.update(file.metadata() or {})
        if KEY in metadata:
            raise ValueError(f"{path} is already cast; pass the checkpoint that it was cast from")
        for name in file.offset_keys():
            if places.get(name, path) != path:
                continue
            if name in tensors:
                raise ValueError(f"{name} is in {path} and in another file beside it; pass one file, or an index")
            tensors[name] = read_tensor(file, path, name)
    for name, path in places.items():
        if name not in tensors:
            raise ValueError(f"{path} lacks {name}, which the index places there; get a whole copy")
    return tensors, metadata


def _check_not_quantized(source_name: str, tensors: dict[str, Tensor]) -> None:
    """Casting a quantized checkpoint would leave its weights alone, and round the scales that give them meaning."""
    for name, tensor in tensors.items():
        leaf = name.rpartition(".")[2]
        has_scales = any(name.removesuffix(leaf) + scales in tensors for scales in ("scales", f"{leaf}_scale"))
        packed = tensor.dtype in _PACKED_DTYPES and tensor.dim() > 1 and (has_scales or _PACKED_NAME.search(leaf))
        if packed or (tensor.is_floating_point() and tensor.itemsize == 1) or _QUANTIZER_STATE.search(name):
            raise ValueError(
                f"{source_name} is already quantized: it holds {name}, of dtype {tensor.dtype}; pass the FP32, BF16 or "
                "FP16 checkpoint that it was made from"
            )


def _restore_ties(tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """safetensors' `save_model` stores tied tensors once, and maps each dropped name to the kept one in the metadata.

    Other metadata may have a tensor's name as its value too, so the key must end as a parameter's name does.
    """
    stored = set(tensors)
    leaves = {"weight", "bias"} | {name.rpartition(".")[2] for name in stored}
    for name, owner in sorted(metadata.items()):
        module, _, leaf = name.rpartition(".")
        if owner in stored and name not in stored and module and leaf in leaves:
            tensors[name] = tensors[owner]


def _built_in() -> dict[str, Tensor]:
    """Two transformer layers of random weights. The second has a stack of experts, with ragged edges."""
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (1000, 256)}
    for layer, (up, down) in enumerate([((704, 256), (256, 704)), ((4, 200, 256), (4, 256, 200))]):
        parts = {"norm": (256,), "qkv": (768, 256), "out": (256, 256), "up": up, "down": down}
        shapes.update({f"layers.{layer}.{part}.weight": shape for part, shape in parts.items()})
    generator = torch.Generator().manual_seed(0)
    return {name: (0.02 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}

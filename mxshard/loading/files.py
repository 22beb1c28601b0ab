"""A checkpoint's files as a state dict that is read on demand. A quantized weight is one entry, under its own name."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mxshard.exporting.layouts.layout import Layout
from mxshard.formats.format import E4M3, E8M0
from mxshard.loading.stored import StoredWeight
from mxshard.storage.quantized_file import open_safetensors, read_tensor
from mxshard.weights.byte_backed import with_bytes

# As safetensors names them.
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "U8": torch.uint8}
_DTYPES |= {"F8_E4M3": E4M3, "F8_E8M0": E8M0}
_WEIGHT = re.compile(r"(weight(_packed)?|_proj(_blocks)?)$")
_QUANTIZER_STATE = re.compile(
    r"(weight|_proj)_(global_)?scale(s|_inv|_2)?$|weight_(zero_point|g_idx)$|pre_quant_scale$"
)
_NOT_ABOUT_VALUES = re.compile(r"\.(input_(global_)?scale|activation_scale|[kv]_scale|weight_shape)$")


class Reader:
    """Reads matrices straight to a GPU, from one mapped file at a time, since such a file stays resident."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._mapped = functools.lru_cache(1)(open_safetensors)

    @contextlib.contextmanager
    def reading_to(self, device: torch.device) -> Iterator[None]:
        self.device = device
        try:
            yield
        finally:
            self._mapped.cache_clear()

    def file_for(self, entry: Entry) -> Any:
        if self.device.type != "cuda" or not entry.is_matrix():
            return entry.file
        return self._mapped(entry.path, device=str(self.device))


@dataclass(frozen=True)
class Entry:
    """A tensor in a file. transformers reads one as `entry[...]`."""

    name: str
    path: Path
    file: Any
    reader: Reader

    def __getitem__(self, _: Any) -> Tensor:
        return read_tensor(self.reader.file_for(self), self.path, self.name)

    def stored_dtype(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    def is_matrix(self) -> bool:
        return len(self.file.get_slice(self.name).get_shape()) > 1


@dataclass(frozen=True)
class QuantizedEntry:
    layout: type[Layout]
    parts: list[Entry]

    def __getitem__(self, _: Any) -> Tensor:
        plane = self.layout.decode({part.name: part[...] for part in self.parts})
        weight, device = StoredWeight.holding(plane, torch.bfloat16), self.parts[0].reader.device
        return with_bytes(weight, lambda inner: inner.to(device, non_blocking=True))


def entries_of(
    paths: Iterable[Path], layouts: Sequence[type[Layout]], is_declared: bool, reader: Reader
) -> dict[str, Any]:
    """Refuses codes without their scales, and scales without their codes. `is_declared` if a config named `layouts`."""
    plain: dict[str, Entry] = {}
    for path in paths:
        file = open_safetensors(path, backend="pread")  # a mapped file would stay resident until all are read
        plain |= {name: Entry(name, path, file, reader) for name in file.offset_keys()}
    quantized: dict[str, QuantizedEntry] = {}
    for layout in layouts:
        for weight in [name.removesuffix(layout.suffixes[0]) for name in plain if name.endswith(layout.suffixes[0])]:
            if _fault(weight, layout, plain) is None:
                quantized[weight] = QuantizedEntry(layout, [plain.pop(weight + each) for each in layout.suffixes])
    if quantized or is_declared:
        plain = {name: entry for name, entry in plain.items() if not _NOT_ABOUT_VALUES.search(name)}
    _check_no_codes_are_left(plain, layouts if quantized or is_declared else ())
    if (quantized or is_declared) and (name := next(filter(_QUANTIZER_STATE.search, plain), None)):
        raise ValueError(
            f"the checkpoint holds {name}, which belongs to no quantized weight that mxshard can keep; get a sound "
            "copy, or load the 16-bit model that it was made from"
        )
    return plain | quantized


def _fault(weight: str, layout: type[Layout], entries: dict[str, Entry]) -> str | None:
    """Why the entries do not hold that weight in `layout`."""
    for suffix, dtypes in zip(layout.suffixes, layout.dtypes, strict=True):
        if (entry := entries.get(weight + suffix)) is None:
            return f"lacks {weight + suffix}"
        if _DTYPES.get(entry.stored_dtype()) not in dtypes:
            return f"holds {entry.name} as {entry.stored_dtype()}, in place of {dtypes[0]}"
    return None if entries[weight + layout.suffixes[0]].is_matrix() else f"holds {weight} with too few dimensions"


def _check_no_codes_are_left(entries: dict[str, Entry], layouts: Sequence[type[Layout]]) -> None:
    """transformers would take them for values."""
    for name in filter(_WEIGHT.search, entries):
        dtype = entries[name].stored_dtype()
        if dtype.startswith(("F8", "F6", "F4")) or (dtype.startswith(("U", "I")) and entries[name].is_matrix()):
            fitting = [each for each in layouts if name.endswith(each.suffixes[0])]
            fitting.sort(key=lambda each: _DTYPES.get(dtype) not in each.dtypes[0])
            faults = (_fault(name.removesuffix(each.suffixes[0]), each, entries) for each in fitting)
            fault = next(faults, "declares no layout for it in its quantization_config")
            raise ValueError(f"{name} is quantized, and the checkpoint {fault}; get a sound copy")
